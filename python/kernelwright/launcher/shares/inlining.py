"""Find the functions that cicc might inline otherwise if it saw the callers in other shares too.

It inlines a large function at its last remaining call, and nowhere else. So a share can inline what
the whole compile would call. With `OPTION`, cicc reports the cost on which each decision rests.
"""

import collections
import re
from typing import NamedTuple

OPTION = "-inline-info"

_REMARK = re.compile(rb"^remark: .*\n\n?", re.MULTILINE)
_DECISION = re.compile(rb" '?([\w$.]+)'? (not )?inlined into (.*)")
_COST = re.compile(rb"cost=(-?\d+),? \(?threshold=(-?\d+)")
_IS_FORCED = re.compile(rb"will not be inlined|cost=always")
#: LLVM takes this off the cost of a function's last call.
_LAST_CALL_BONUS = 15_000
#: A reported cost below this is taken to include the bonus.
_WITH_BONUS = -5_000


class Inlining(NamedTuple):
    #: The functions about which cicc decided by itself.
    judged: set[bytes]
    #: Those of them for which the number of callers may have counted.
    doubtful: set[bytes]


def read_remarks(messages: bytes) -> tuple[Inlining, bytes]:
    """Return what the remarks say, and the other messages."""
    costs: dict[bytes, list[int]] = collections.defaultdict(list)
    doubtful = set()
    for remark in _REMARK.findall(messages):
        if _IS_FORCED.search(remark) or not (decision := _DECISION.search(remark)):
            continue
        callee, is_refused, reason = decision.groups()
        measured = _COST.search(reason)
        if is_refused or not measured:
            doubtful.add(callee)
            continue
        cost, threshold = map(int, measured.groups())
        costs[callee].append(cost)
        if cost + (_LAST_CALL_BONUS if cost < _WITH_BONUS else 0) >= threshold:
            doubtful.add(callee)
    # Each function has a last call. If no cost shows the bonus, it may have hidden a huge one.
    doubtful.update(callee for callee, seen in costs.items() if min(seen) >= _WITH_BONUS)
    others = _REMARK.sub(b"", messages)
    return Inlining({*costs, *doubtful}, doubtful), others if others.strip() else b""
