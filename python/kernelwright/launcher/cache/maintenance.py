"""Keep the cache within its size."""

import contextlib
import re
import stat
import time
from pathlib import Path
from typing import NamedTuple

from kernelwright.environment import Environment
from kernelwright.files import PARTIAL_NAME, write_atomically
from kernelwright.launcher.cache.store import KEY, Store
from kernelwright.ownership import (
    BUILD_FOLDER,
    CELL_FOLDER,
    FolderKind,
    ForeignFilesError,
    files_in,
    remove_recognised,
)

DEFAULT_CAP = 10 << 30

#: A JIT library lies among the entries. Its name has its key, then its CRC-32 and its size.
LIBRARY_NAME = re.compile(KEY.pattern + r"\.(?P<checksum>[0-9a-f]{9,})\.so")

_IDLE_SECONDS = 7 * 24 * 3600
_PRUNE_EVERY_SECONDS = 30
_VIEW = FolderKind("view of a toolkit", recognise=lambda folder: (folder / ".view.json").is_file())
_RESULT_NAME = re.compile(r"[^/]+/[^/]+\.whl|logs/.+|manifest\.json|\.[^/]+")
#: It holds the wheel and the logs of one `install`, unless the user has put something beside them.
_INSTALL_RESULTS = FolderKind(
    "folder of an install",
    recognise=lambda folder: all(map(_RESULT_NAME.fullmatch, files_in(folder))),
)


class Stored(NamedTuple):
    """One file of the cache, with the time of its last use."""

    used: float
    size: int
    path: Path


def size_cap(env: Environment) -> int:
    stated = env.size("KERNELWRIGHT_CACHE_SIZE")
    return DEFAULT_CAP if stated is None else stated


def stored_files(env: Environment) -> list[Stored]:
    """List the cache's files, least recently used first, with those that killed writers left."""
    found = []
    for path in Store(env.cache_dir).folder.glob("[0-9a-f][0-9a-f]/*"):
        with contextlib.suppress(OSError):
            status = path.lstat()
            if stat.S_ISREG(status.st_mode) and _has_our_name(path):
                found.append(Stored(status.st_mtime, status.st_size, path))
    return sorted(found)


def is_entry_name(name: str) -> bool:
    return bool(KEY.fullmatch(name) or LIBRARY_NAME.fullmatch(name))


def _has_our_name(path: Path) -> bool:
    if PARTIAL_NAME.fullmatch(path.name):
        return True
    return is_entry_name(path.name) and path.name.startswith(path.parent.name)


def prune(env: Environment, cap: int) -> int:
    """Shrink the cache to `cap` and remove idle work folders. Returns the bytes freed."""
    files = stored_files(env)
    total = left = sum(each.size for each in files)
    for each in files:
        if left <= cap:
            break
        if remove_recognised(each.path, _has_our_name):
            left -= each.size
    for folders, kind in (
        (env.cache_dir.glob("work/*/"), CELL_FOLDER),
        (env.cache_dir.glob("builds/*/"), BUILD_FOLDER),
        (env.cache_dir.glob("views/*/"), _VIEW),
        (env.home.glob("installs/*/"), _INSTALL_RESULTS),
    ):
        for folder in folders:  # The cache can give all of an idle folder again.
            with contextlib.suppress(OSError, ForeignFilesError):
                if time.time() - folder.stat().st_mtime > _IDLE_SECONDS and kind.owns(folder):
                    kind.remove(folder)
    return total - left


def prune_if_due(env: Environment) -> None:
    """Prune the cache, unless that was just done with the same cap."""
    cap, stamp = size_cap(env), Store(env.cache_dir).folder / "pruned"
    with contextlib.suppress(OSError):
        is_recent = time.time() - stamp.stat().st_mtime < _PRUNE_EVERY_SECONDS
        if is_recent and stamp.read_text() == str(cap):
            return
    with contextlib.suppress(OSError):
        write_atomically(stamp, str(cap))
        prune(env, cap)
