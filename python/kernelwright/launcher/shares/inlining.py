"""Find the functions that cicc might inline otherwise if it saw the callers in other shares too.

It inlines a large function at its last remaining call, and nowhere else. So a share can inline what
the whole compile would call. With `OPTION`, cicc reports the cost on which each decision rests.
"""

import re
from collections.abc import Sequence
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
    #: The cost of each call that cicc chose to inline, in order, by the function.
    costs: dict[bytes, list[int]]
    #: The functions that it refused at some call, or inlined only thanks to the bonus.
    large: set[bytes]

    @property
    def judged(self) -> set[bytes]:
        return self.costs.keys() | self.large


def read_remarks(messages: bytes) -> tuple[Inlining, bytes]:
    """Return what the remarks say, and the other messages."""
    found = Inlining({}, set())
    for remark in _REMARK.findall(messages):
        if _IS_FORCED.search(remark) or not (decision := _DECISION.search(remark)):
            continue
        callee, is_refused, reason = decision.groups()
        measured = _COST.search(reason)
        if is_refused or not measured:
            found.large.add(callee)
            continue
        cost, threshold = map(int, measured.groups())
        found.costs.setdefault(callee, []).append(cost)
        if cost + (_LAST_CALL_BONUS if cost < _WITH_BONUS else 0) >= threshold:
            found.large.add(callee)
    others = _REMARK.sub(b"", messages)
    return found, others if others.strip() else b""


def doubtful_in(shares: Sequence[Inlining]) -> set[bytes]:
    """Return the functions for which the number of callers may have counted in some share."""
    doubtful = {callee for share in shares for callee in share.large}
    calls = [each for share in shares for each in share.costs.items()]
    without_bonus = {(callee, cost) for callee, costs in calls for cost in costs[:-1]}
    for callee, costs in calls:
        # An ordinary cost at the last call may be a huge one less the bonus, unless a call that
        # can't have had the bonus cost just as much.
        if min(costs) >= _WITH_BONUS and (callee, costs[-1]) not in without_bonus:
            doubtful.add(callee)
    return doubtful
