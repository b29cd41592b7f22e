"""Give ptxas threads without changing its cubin, where only a note of its options counts them."""

import re
from collections.abc import Callable, Sequence

#: A ptxas step that has this option is given further threads.
ONE_THREAD = "--split-compile=1"
BYTES_PER_THREAD = 200 << 20

MOST_WITH_ONE_DIGIT, _MOST = 9, 16
_NOTE = re.compile(rb" -split-compile (\d\d?)( [^\0]*)")
_PTX_HEADER = re.compile(rb"\.address_size \d+\n")


def with_threads(words: Sequence[str], count: int) -> list[str]:
    return [f"--split-compile={count}" if word == ONE_THREAD else word for word in words]


def as_from_one_thread(cubin: bytes) -> bytes:
    """Return the cubin with a note that says 1, and whose padding takes up a second digit."""
    return _NOTE.sub(
        lambda note: (b" -split-compile 1" + note[2]).ljust(len(note[0]), b"\0"), cubin, count=1
    )


def most_threads(cores: int, ptx: bytes, assemble: Callable[[bytes, int], list[bytes]]) -> int:
    """Return how many threads ptxas may have. `assemble` runs it on some PTX with so many.

    With some options, a second digit makes the note longer than its padding, which moves all that
    follows. An empty module shows whether it does.
    """
    header = _PTX_HEADER.search(ptx)
    if cores > MOST_WITH_ONE_DIGIT and header:
        few, many = (assemble(ptx[: header.end()], it) for it in (MOST_WITH_ONE_DIGIT, _MOST))
        if list(map(as_from_one_thread, few)) == list(map(as_from_one_thread, many)):
            return min(cores, _MOST)
    return min(cores, MOST_WITH_ONE_DIGIT)
