"""File operations that survive kills, concurrent writers and awkward paths."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kernelwright.errors import InputError
from kernelwright.process import StrPath

# nvcc hands paths to a shell and splits them at commas; PATH and run paths split at colons.
_PLAIN_PATH = re.compile(r"[A-Za-z0-9_./+-]*")


def digest(*parts: str | bytes) -> str:
    """A SHA-256 over `parts` that tells ("ab", "c") from ("a", "bc")."""
    hasher = hashlib.sha256()
    for part in parts:
        data = part.encode("utf-8", "surrogateescape") if isinstance(part, str) else part
        hasher.update(b"%d:" % len(data))
        hasher.update(data)
    return hasher.hexdigest()


def sha256_of(path: StrPath) -> str:
    hasher = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:
        while block := file.read(1 << 18):
            hasher.update(block)
    return hasher.hexdigest()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a scratch name that becomes `path` in one step, or vanishes on failure."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{os.urandom(8).hex()}.part")
    try:
        yield scratch
        os.replace(scratch, path)
    finally:
        scratch.unlink(missing_ok=True)


def write_atomically(path: Path, content: str | bytes, *, executable: bool = False) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(_encoded(content))
        if executable:
            scratch.chmod(0o755)


def write_if_changed(path: Path, content: str | bytes, *, executable: bool = False) -> None:
    """Leave an equal file, and so its time stamp, alone."""
    with contextlib.suppress(OSError):
        if path.read_bytes() == _encoded(content):
            return
    write_atomically(path, content, executable=executable)


def write_json(path: Path, value: object) -> None:
    write_if_changed(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Path) -> Any:
    """The file's value, or None if it is missing or damaged."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


def link(path: Path, target: StrPath) -> None:
    """Make `path` a symbolic link to `target`, in one step."""
    with contextlib.suppress(OSError):
        if os.readlink(path) == os.fspath(target):
            return
    with replacing(path) as scratch:
        scratch.symlink_to(target)


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Wait for a lock that ends with its process. Where locks can't be had, go on without."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            fcntl.flock(stack.enter_context(path.open("ab")), fcntl.LOCK_EX)
        yield


def is_plain(path: StrPath) -> bool:
    """Whether every compiler and shell takes this path as it is."""
    return _PLAIN_PATH.fullmatch(os.fspath(path)) is not None


def plain_alias(folder: Path) -> Path:
    """`folder` if its name is plain, else a link to it that is. The same on every call."""
    folder = folder.absolute()
    if is_plain(folder):
        return folder
    alias = private_temp_folder() / "links" / digest(str(folder))[:16]
    link(alias, folder)
    return alias


def private_temp_folder() -> Path:
    """A folder with a plain, fixed name that only this user can write to."""
    folder = Path(f"/tmp/kernelwright-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o022:
        raise InputError(
            f"{folder} is not a folder that only you can write to.", "Remove it and try again."
        )
    return folder


def _encoded(content: str | bytes) -> bytes:
    return content.encode("utf-8", "surrogateescape") if isinstance(content, str) else content
