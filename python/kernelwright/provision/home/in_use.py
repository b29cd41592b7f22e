"""Shared locks that keep an install from being removed while any process uses it."""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path

from kernelwright.environment import Environment

#: The open lock file of each held folder. The default is for holds that last as long as we run.
_holds: ContextVar[dict[Path, int]] = ContextVar("holds", default={})  # noqa: B039


@contextlib.contextmanager
def using_installs() -> Iterator[None]:
    """Let go, at the end of the block, of every install that this thread took up within it."""
    holds: dict[Path, int] = {}
    token = _holds.set(holds)
    try:
        yield
    finally:
        _holds.reset(token)
        for descriptor in holds.values():
            _touch(descriptor)
            os.close(descriptor)


def hold(folder: Path) -> None:
    """Mark the folder as in use, until `using_installs` ends or else until this process does."""
    holds = _holds.get()
    # Nobody can remove anything from a home that is read-only or has no locks.
    with contextlib.suppress(OSError):
        if folder not in holds:
            folder.parent.mkdir(parents=True, exist_ok=True)
            holds[folder] = os.open(use_lock_of(folder), os.O_RDONLY | os.O_CREAT, 0o666)
        fcntl.flock(holds[folder], fcntl.LOCK_SH)
        _touch(holds[folder])


@contextlib.contextmanager
def using_downloads(env: Environment) -> Iterator[None]:
    """Keep the downloads during the block, as an installer links them only after unpacking."""
    with using_installs():
        if not env.read_only:
            hold(env.home / "downloads")
        yield


@contextlib.contextmanager
def unless_in_use(folder: Path) -> Iterator[bool]:
    """Yield whether nobody holds the folder. If so, nobody can until the block ends."""
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(use_lock_of(folder).open("ab"))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_free = True
        except OSError:
            is_free = False
        yield is_free


def last_used(folder: Path) -> float:
    """Return when the folder was last held, or else when it was installed."""
    for path in (use_lock_of(folder), folder):
        with contextlib.suppress(OSError):
            return path.stat().st_mtime
    return 0


def use_lock_of(folder: Path) -> Path:
    return Path(f"{folder}.in-use")


def _touch(descriptor: int) -> None:
    with contextlib.suppress(OSError):
        os.utime(descriptor)
