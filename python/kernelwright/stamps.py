"""The one answer to "has this file changed?", given without reading the file.

A stamp is a file's size, mtime, ctime and inode. The ctime counts most, as no program can set it:
`cp -p`, `tar` and `touch -d` all move it. So does a new hard link, which errs on the safe side.

Two races would hide a change from a stamp that is stored: a file may be written after a build read
it and before its stamp is taken, or twice within one tick of the file system's clock. So a stamp
that is to be stored comes from `stamps_as_read` or `settled_stamp`.

This module imports next to nothing, as a JIT load and an editable's import both wait for it.
"""

from __future__ import annotations

import os
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

#: None stands for no file. It is a list so that it comes back from JSON as it went in.
Stamp = list[int] | None

#: Equals no file's stamp, so a file that is recorded with it always counts as changed.
UNSETTLED: Stamp = []

_SECOND_NS = 10**9
#: Files are dated by a clock that lags `time.time_ns()` by up to a tick of the kernel, or 10 ms.
_TICK_NS = 20 * 10**6
#: The step of the coarsest file system that keeps whole seconds.
_COARSE_TICK_NS = 2 * _SECOND_NS


def stamp_of(path: str | os.PathLike[str], *, follow_symlinks: bool = True) -> Stamp:
    """Return the stamp that a file or folder has now."""
    try:
        status = os.stat(path, follow_symlinks=follow_symlinks)
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


def is_settled(stamp: Stamp, moment_ns: int) -> bool:
    """Tell whether a file was last changed before a `time.time_ns()`, beyond doubt.

    Only then does the stamp describe what was read after that moment, and move with the next write.
    """
    if not stamp:
        return stamp is None
    _, _, changed_ns, _ = stamp
    tick_ns = _TICK_NS if changed_ns % _SECOND_NS else _COARSE_TICK_NS
    return changed_ns + tick_ns < moment_ns


def stamps_of(paths: Iterable[str]) -> dict[str, Stamp]:
    """Return the stamp that each path has now."""
    return {path: stamp_of(path) for path in paths}


def stamps_as_read(paths: Iterable[str], started_ns: int) -> dict[str, Stamp]:
    """Return the stamps to store for files that were read after a `time.time_ns()`.

    A file that may have changed since that moment gets UNSETTLED.
    """
    stamps = stamps_of(paths)
    for path, stamp in stamps.items():
        if not is_settled(stamp, started_ns):
            stamps[path] = UNSETTLED
    return stamps


def settled_stamp(path: str) -> Stamp:
    """Return the stamp to store for a file that is about to be read. A fresh one costs a tick."""
    moment_ns, stamp = time.time_ns(), stamp_of(path)
    if is_settled(stamp, moment_ns):
        return stamp
    time.sleep(_TICK_NS / _SECOND_NS)
    return stamps_as_read([path], time.time_ns())[path]


def first_changed(stamps: Mapping[str, Stamp]) -> str | None:
    """Return the first path that no longer has its stamp, if there is one."""
    for path, stamp in stamps.items():
        if stamp_of(path) != stamp:
            return path
    return None
