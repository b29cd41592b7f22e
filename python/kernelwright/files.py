"""File operations that survive kills, concurrent writers and awkward paths."""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import stat
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from kernelwright.errors import InputError
from kernelwright.process import StrPath
from kernelwright.reporting import masked, notify

# nvcc hands paths to a shell and splits them at commas; PATH and run paths split at colons.
_PLAIN_PATH = re.compile(r"[A-Za-z0-9_./+-]*")
#: The name of a file that `replacing` is writing, or that a killed writer left.
PARTIAL_NAME = re.compile(r"\.[0-9a-f]{16}\.part")

#: A cell hands its choice of temporary folder to its launchers, as it gives them another TMPDIR.
TEMP_VARIABLE = "KERNELWRIGHT_CELL_TEMP"
#: Where a temporary folder is tried, before and after TMPDIR.
_USUAL_TEMP, _SPARE_TEMPS = "/tmp", ("/var/tmp", "/dev/shm")
#: How long a wait lasts before we say whom it is for.
PATIENCE_SECONDS = 3.0
_NAME_LENGTH = 100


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
    except OSError as error:
        if error.errno and not error.filename:  # A write that fails names no file.
            error.filename = str(path)
        raise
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


def process_name() -> str:
    """Return this process's id and program, by which a user can find it."""
    words = [os.path.basename(masked(word).partition("=")[0]) for word in sys.orig_argv[:4]]
    return f"process {os.getpid()} ({' '.join(filter(str.isprintable, words))[:_NAME_LENGTH]})"


@contextlib.contextmanager
def locked(
    path: Path,
    *,
    required: bool = False,
    transient: bool = False,
    holder: str = "",
    on_long_wait: Callable[[str], object] | None = None,
) -> Iterator[None]:
    """Hold an exclusive lock on `path` during the block. The lock ends with its process.

    Where the file system has no locks or is read-only, the block runs without one, unless it is
    `required`. A `transient` file is deleted afterwards. Meanwhile the file names its `holder`,
    by default this process. A long wait is explained on stderr, or `on_long_wait` gets that name.
    """

    def explain() -> None:
        name = "another process"
        with contextlib.suppress(OSError):
            name = path.read_text(errors="replace") or name
        if on_long_wait:
            on_long_wait(name)
        else:
            notify(f"waiting for {name}. It holds {path}.")

    with contextlib.ExitStack() as stack:
        with contextlib.nullcontext() if required else contextlib.suppress(OSError):
            file = stack.enter_context(_wait_for_lock(path, explain))
            stack.callback(_release, file, transient)
            with contextlib.suppress(OSError):  # A full disk only costs the name.
                file.truncate(0)
                file.write(_encoded(holder or process_name()))
        yield


def try_lock(file: IO[bytes], mode: int = fcntl.LOCK_EX) -> bool:
    """Lock an open file unless another process holds it, and return whether that worked."""
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _wait_for_lock(path: Path, explain: Callable[[], None]) -> IO[bytes]:
    """Return the file once it is locked. If its holder deleted it, start again with a new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    notice = threading.Timer(PATIENCE_SECONDS, explain)
    try:
        while True:
            with contextlib.ExitStack() as stack:
                file = stack.enter_context(path.open("ab", buffering=0))
                if not try_lock(file):
                    if notice.ident is None:
                        notice.start()
                    fcntl.flock(file, fcntl.LOCK_EX)
                with contextlib.suppress(FileNotFoundError):
                    if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                        stack.pop_all()
                        return file
    finally:
        notice.cancel()


def _release(file: IO[bytes], transient: bool) -> None:
    with contextlib.suppress(OSError):
        if transient:
            os.unlink(file.name)
        else:
            file.truncate(0)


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
    """Return a folder with a plain name that only this user can write to.

    It lies in /tmp if it can, so that all of a user's builds find the same links and budget there.
    """
    if chosen := os.environ.get(TEMP_VARIABLE):
        return Path(chosen)
    parents = (_USUAL_TEMP, os.environ.get("TMPDIR", ""), *_SPARE_TEMPS)
    for parent in parents:
        folder = Path(parent, f"kernelwright-{os.getuid()}")
        with contextlib.suppress(OSError):
            if folder.is_absolute() and is_plain(folder):
                folder.mkdir(mode=0o700, exist_ok=True)
                if _is_usable(folder):
                    return folder
    raise InputError(
        f"No private folder can be made in {', '.join(filter(None, parents))}.",
        "Set TMPDIR to a writable folder whose path has only letters, digits and _./+-.",
        code="no-temp-folder",
    )


def _is_usable(folder: Path) -> bool:
    found, mount = folder.lstat(), os.statvfs(folder)
    is_private = found.st_uid == os.getuid() and not found.st_mode & 0o022
    takes_programs = mount.f_bavail > 0 and not mount.f_flag & (os.ST_NOEXEC | os.ST_RDONLY)
    return stat.S_ISDIR(found.st_mode) and is_private and takes_programs


def _encoded(content: str | bytes) -> bytes:
    return content.encode("utf-8", "surrogateescape") if isinstance(content, str) else content
