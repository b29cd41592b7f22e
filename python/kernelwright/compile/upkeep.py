"""Keep the cache within its size, and carry it to another machine."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import tarfile
import time
from pathlib import Path
from typing import NamedTuple

from kernelwright.compile.store import Store, unpack
from kernelwright.environment import Environment
from kernelwright.errors import InputError
from kernelwright.files import replacing, write_atomically

DEFAULT_CAP = 10 << 30

_KEY = re.compile(r"[0-9a-f]{64}")
#: Folders that builds work in. They hold nothing that the store can't give again.
_WORK_FOLDERS = ("work", "builds")
_IDLE_SECONDS = 7 * 24 * 3600
_PRUNE_EVERY_SECONDS = 30


class Stored(NamedTuple):
    used: float
    size: int
    path: Path


def size_cap(env: Environment) -> int:
    stated = env.size("KERNELWRIGHT_CACHE_SIZE")
    return DEFAULT_CAP if stated is None else stated


def stored_files(env: Environment) -> list[Stored]:
    """Least recently used first. What a killed writer left is among them."""
    found = []
    for path in Store(env.cache_dir).folder.glob("??/*"):
        with contextlib.suppress(OSError):
            status = path.stat()
            found.append(Stored(status.st_mtime, status.st_size, path))
    return sorted(found)


def prune(env: Environment, cap: int) -> int:
    """Returns how many bytes of entries were freed."""
    files = stored_files(env)
    total = left = sum(each.size for each in files)
    for each in files:
        if left <= cap:
            break
        with contextlib.suppress(OSError):
            each.path.unlink()
            left -= each.size
    for name in _WORK_FOLDERS:
        for folder in env.cache_dir.glob(f"{name}/*/"):
            with contextlib.suppress(OSError):
                if time.time() - folder.stat().st_mtime > _IDLE_SECONDS:
                    shutil.rmtree(folder)
    return total - left


def prune_if_due(env: Environment) -> None:
    cap, stamp = size_cap(env), Store(env.cache_dir).folder / "pruned"
    with contextlib.suppress(OSError):
        if time.time() - stamp.stat().st_mtime < _PRUNE_EVERY_SECONDS and stamp.read_text() == str(
            cap
        ):
            return
    with contextlib.suppress(OSError):
        write_atomically(stamp, str(cap))
        prune(env, cap)


def export_entries(env: Environment, archive: Path) -> int:
    count = 0
    with replacing(archive) as scratch, tarfile.open(scratch, "w") as tar:
        for each in stored_files(env):
            if _KEY.fullmatch(each.path.name):
                with contextlib.suppress(FileNotFoundError):
                    tar.add(each.path, each.path.name)
                    count += 1
    return count


def import_entries(env: Environment, archive: Path) -> tuple[int, int]:
    """How many entries were taken, and how many members were no sound entry."""
    store, taken, refused = Store(env.cache_dir), 0, 0
    try:
        with tarfile.open(archive) as tar:
            for member in tar:
                key = os.path.basename(member.name)
                file = tar.extractfile(member) if member.isfile() and _KEY.fullmatch(key) else None
                content = file.read() if file else b""
                if unpack(key, content) is None:
                    refused += 1
                    continue
                write_atomically(store.path_of(key), content)
                taken += 1
    except (OSError, EOFError, tarfile.TarError) as error:
        reason = str(error).splitlines()[0]
        raise InputError(
            f"{archive} could not be imported after {taken} entries: {reason}",
            "It should be a file that `kernelwright cache export` wrote.",
        ) from None
    return taken, refused
