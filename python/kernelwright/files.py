"""File operations that survive kills, concurrent writers and awkward paths."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import hashlib
import json
import os
import re
import stat
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from kernelwright.errors import InputError
from kernelwright.process import StrPath
from kernelwright.process_table import all_processes, describe, locked_files
from kernelwright.reporting import notify

# nvcc hands paths to a shell and splits them at commas; PATH and run paths split at colons.
_PLAIN_PATH = re.compile(r"[A-Za-z0-9_./+-]*")
#: The name of a file that `replacing` is writing, or that a killed writer left.
PARTIAL_NAME = re.compile(r"\.[0-9a-f]{16}\.part")

#: A cell hands its choice of temporary folder to its launchers, as it gives them another TMPDIR.
TEMP_VARIABLE = "KERNELWRIGHT_CELL_TEMP"
#: Where a temporary folder is tried, before and after TMPDIR.
_USUAL_TEMP, _SPARE_TEMPS = "/tmp", ("/var/tmp", "/dev/shm")
#: A file system with less room than this counts as full.
_ROOM_BYTES = 256 << 20
#: How long we wait for a lock before we say who holds it.
_PATIENCE_SECONDS = 3.0


def digest(*parts: str | bytes) -> str:
    """Returns a SHA-256 over `parts` that tells ("ab", "c") from ("a", "bc")."""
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
    """Write the file unless it already has this content, which keeps its time stamp."""
    with contextlib.suppress(OSError):
        if path.read_bytes() == _encoded(content):
            return
    write_atomically(path, content, executable=executable)


def write_json(path: Path, value: object) -> None:
    write_if_changed(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Path) -> Any:
    """Returns the value in a JSON file, or None if the file is missing or damaged."""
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
def locked(path: Path, *, quiet: bool = False, required: bool = False) -> Iterator[None]:
    """Hold an exclusive lock on `path` during the block. The lock ends with its process.

    Where the file system has no locks or is read-only, the block runs without one, unless it is
    `required`. Unless `quiet`, a long wait is explained on stderr.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.nullcontext() if required else contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(path.open("ab"))
            if quiet:
                fcntl.flock(file, fcntl.LOCK_EX)
            else:
                _lock_and_explain(file, path)
        yield


def _lock_and_explain(file: IO[bytes], path: Path) -> None:
    notice = threading.Timer(_PATIENCE_SECONDS, _name_holder, [path.resolve()])
    notice.start()
    try:
        fcntl.flock(file, fcntl.LOCK_EX)
    finally:
        notice.cancel()


def _name_holder(lock: Path) -> None:
    holders = [describe(process) for process in all_processes() if lock in locked_files(process)]
    holder = holders[0] if holders else "a process of another user or machine"
    notify(f"waiting for {holder}. It holds {lock}.")


def is_plain(path: StrPath) -> bool:
    """Whether every compiler and shell takes this path as it is."""
    return _PLAIN_PATH.fullmatch(os.fspath(path)) is not None


def plain_alias(folder: Path) -> Path:
    """Returns a path to `folder` that has no character which nvcc or a shell would misread.

    That is `folder` itself if it can be, and otherwise a link whose name is the same on every call.
    """
    folder = folder.absolute()
    if is_plain(folder):
        return folder
    alias = private_temp_folder() / "links" / digest(str(folder))[:16]
    link(alias, folder)
    return alias


def private_temp_folder() -> Path:
    """Returns a folder with a plain name that only this user can write to.

    It lies in /tmp if that has room and can run programs, and otherwise in TMPDIR.
    """
    if chosen := os.environ.get(TEMP_VARIABLE):
        return Path(chosen)
    folder = _choose_temp_folder((_USUAL_TEMP, os.environ.get("TMPDIR", ""), *_SPARE_TEMPS))
    folder.mkdir(mode=0o700, exist_ok=True)  # A long-lived process may outlast a sweep of /tmp.
    return folder


def meeting_folder() -> Path:
    """Returns a private folder for small files through which a user's processes coordinate.

    Its place does not depend on TMPDIR, so that all of them find the same one.
    """
    for folder in _private_folders((_USUAL_TEMP, *_SPARE_TEMPS)):
        if _free_bytes(folder):
            return folder
    return private_temp_folder()


@functools.cache
def _choose_temp_folder(parents: tuple[str, ...]) -> Path:
    """Returns the first private folder that can run programs and has plenty of room.

    Failing that, it returns the first that has any room.
    """
    second_best = []
    for folder in _private_folders(parents):
        runs_programs = not os.statvfs(folder).f_flag & os.ST_NOEXEC
        room = _free_bytes(folder)
        if runs_programs and room >= _ROOM_BYTES:
            return folder
        if room:
            second_best.append(folder)
    if second_best:
        return second_best[0]
    raise InputError(
        f"No private folder can be made in {', '.join(filter(None, parents))}.",
        "Set TMPDIR to a writable folder whose path has only letters, digits and _./+-.",
    )


def _private_folders(parents: Sequence[str]) -> Iterator[Path]:
    """Yields our folder in each parent where one can be made that nobody else can write to."""
    for parent in parents:
        if not (os.path.isabs(parent) and is_plain(parent)):
            continue
        folder = Path(parent, f"kernelwright-{os.getuid()}")
        try:
            folder.mkdir(mode=0o700, exist_ok=True)
            found = folder.lstat()
        except OSError:
            continue
        is_private = found.st_uid == os.getuid() and not found.st_mode & 0o022
        if stat.S_ISDIR(found.st_mode) and is_private and os.access(folder, os.W_OK):
            yield folder


def _free_bytes(folder: Path) -> int:
    space = os.statvfs(folder)
    is_out_of_inodes = space.f_files > 0 and space.f_favail == 0
    return 0 if is_out_of_inodes else space.f_bavail * space.f_frsize


def _encoded(content: str | bytes) -> bytes:
    return content.encode("utf-8", "surrogateescape") if isinstance(content, str) else content
