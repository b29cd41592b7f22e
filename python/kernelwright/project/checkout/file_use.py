"""Learn from Linux which of some files a build opens, whichever of its programs does so."""

import contextlib
import ctypes
import os
import struct
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from kernelwright.stamps import stamp_of

_IN_OPEN, _IN_Q_OVERFLOW, _IN_ONESHOT = 0x20, 0x4000, 0x8000_0000
#: An event has a watch, a mask, a cookie and the length of the name that follows.
_EVENT = struct.Struct("iIII")
#: Watches are scarce, so more files than this are watched through their folders.
_MOST_WATCHES = 4_000


class FileUse(NamedTuple):
    #: Where Linux can't tell, every file counts as opened.
    opened: set[str]
    #: The files that were written, moved, linked or deleted.
    changed: set[str]


@contextlib.contextmanager
def noting_use(top: Path, names: Collection[str]) -> Iterator[FileUse]:
    """Watch these files below `top`. The result is filled in when the block ends, however."""
    use = FileUse(set(), set())
    if not names:
        yield use
        return
    stamps = {name: stamp_of(top / name) for name in names}
    targets, mask = set(names), _IN_OPEN | _IN_ONESHOT
    if len(targets) > _MOST_WATCHES:
        targets, mask = set(map(os.path.dirname, names)), _IN_OPEN
    libc = ctypes.CDLL(None)
    queue = libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
    watches: dict[int, list[str]] = {}
    for target in targets:
        if os.path.exists(top / target):
            watch = libc.inotify_add_watch(queue, os.fsencode(top / target), ctypes.c_uint32(mask))
            watches.setdefault(watch, []).append(target)
    try:
        yield use
    finally:
        opened = _opened(queue, watches) if queue >= 0 else None
        use.opened.update(names if opened is None else opened.intersection(names))
        use.changed.update(name for name in names if stamp_of(top / name) != stamps[name])


def _opened(queue: int, watches: dict[int, list[str]]) -> set[str] | None:
    """Read and close the queue. Return what was opened, or None if events were lost."""
    with open(queue, "rb", buffering=0) as file:
        events = b"".join(iter(lambda: file.read(1 << 16), None))
    if -1 in watches:
        return None
    opened: set[str] = set()
    offset = 0
    while offset < len(events):
        watch, mask, _, length = _EVENT.unpack_from(events, offset)
        offset += _EVENT.size + length
        if mask & _IN_Q_OVERFLOW:
            return None
        if mask & _IN_OPEN:
            name = os.fsdecode(events[offset - length : offset].rstrip(b"\0"))
            opened.update(os.path.normpath(os.path.join(each, name)) for each in watches[watch])
    return opened
