"""Read a wheel without trusting it, and write one reproducibly."""

from __future__ import annotations

import base64
import contextlib
import csv
import functools
import hashlib
import io
import re
import stat
import time
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, NamedTuple

from packaging.utils import parse_wheel_filename

from kernelwright.binary.tables import ELF_MAGIC
from kernelwright.environment import Environment
from kernelwright.errors import InputError
from kernelwright.files import replacing

MAX_MEMBERS = 200_000
MAX_UNPACKED_BYTES = 32 << 30
#: Beyond its first 256 MiB, a wheel may unpack to this many times its size.
MAX_RATIO = 100
MAX_METADATA_BYTES = 64 << 20
MAX_BINARIES = 2000

_RATIO_FREE_BYTES = 256 << 20
_CHUNK = 1 << 20
_ZIP_EPOCH, _ZIP_END = 315532800, 4354819198  # a zip can hold the years 1980 to 2107
_SITE_PREFIX = re.compile(r"[^/]+\.data/(?:platlib|purelib)/")
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OSError)


class Member(NamedTuple):
    """A file to be packed."""

    chunks: Callable[[], Iterable[bytes]]
    size: int
    executable: bool = False

    @classmethod
    def of(cls, content: bytes) -> Member:
        return cls(lambda: [content], len(content))

    def read(self) -> bytes:
        return b"".join(self.chunks())


class Archive:
    """An open wheel whose names and sizes were found harmless."""

    def __init__(self, path: Path, file: zipfile.ZipFile) -> None:
        self.path = path
        self._file = file
        self._sha256: dict[str, str] = {}
        self.name, self.version, _, self.tags = parse_wheel_filename(path.name)
        entries = [entry for entry in file.infolist() if not entry.filename.endswith("/")]
        _check_entries(entries, path.stat().st_size)
        self.members = {
            entry.filename: Member(
                functools.partial(self._chunks, entry),
                entry.file_size,
                bool(entry.external_attr >> 16 & 0o111),
            )
            for entry in entries
        }
        self.dist_info = _find_dist_info(self.members)

    def read_metadata(self, name: str) -> bytes | None:
        """Read a file in the .dist-info folder. Return None if there is no such file."""
        member = self.members.get(f"{self.dist_info}/{name}")
        if member and member.size > MAX_METADATA_BYTES:
            raise _refusal(self.path, f"its {name} has over {MAX_METADATA_BYTES} bytes")
        return member.read() if member else None

    def is_elf(self, name: str) -> bool:
        start = self._chunks(self._file.getinfo(name), len(ELF_MAGIC))
        return next(start, b"") == ELF_MAGIC

    def extract(self, name: str, target: Path) -> Path:
        member = self.members[name]
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("wb") as file:
                # Hashed on the way, as inflating a large library again takes seconds.
                self._sha256[name] = record_hash(_copied(member.chunks(), file))
        except OSError as error:
            raise InputError(f"Could not unpack {name} of {self.path}: {error.strerror}.") from None
        target.chmod(0o755 if member.executable else 0o644)
        return target

    def extract_binaries(self, folder: Path) -> dict[str, Path]:
        names = [name for name in self.members if self.is_elf(name)]
        if len(names) > MAX_BINARIES:
            raise _refusal(self.path, f"it has {len(names)} binaries; the limit is {MAX_BINARIES}")
        return {name: self.extract(name, folder / name) for name in names}

    def install(self, site: Path) -> dict[str, Path]:
        """Unpack what an installer would put in site-packages. Return the files by member."""
        return {
            member: self.extract(member, site / installed)
            for member in self.members
            if (installed := installed_name(member))
        }

    def hash_of(self, name: str, algorithm: str) -> str:
        known = self._sha256.get(name) if algorithm == "sha256" else None
        return known or record_hash(self.members[name].chunks(), algorithm)

    def _chunks(self, entry: zipfile.ZipInfo, size: int = _CHUNK) -> Iterator[bytes]:
        try:
            with self._file.open(entry) as file:
                while chunk := file.read(size):
                    yield chunk
        except _ZIP_ERRORS as error:
            raise _refusal(self.path, f"{entry.filename} is damaged ({error})") from None


class _BoundedReader(io.BufferedReader):
    """Refuse huge reads, as zipfile loads its list of members before anyone can count them."""

    def read(self, size: int | None = -1) -> bytes:
        if size and size > MAX_METADATA_BYTES:
            raise ValueError(f"its list of members has over {MAX_METADATA_BYTES} bytes")
        return super().read(size)


@contextlib.contextmanager
def open_wheel(path: Path) -> Iterator[Archive]:
    with contextlib.ExitStack() as stack:
        try:
            if not stat.S_ISREG(path.stat().st_mode):
                raise ValueError("it is not a regular file")
            file = stack.enter_context(_BoundedReader(io.FileIO(path)))
            archive = Archive(path, stack.enter_context(zipfile.ZipFile(file)))
        except _ZIP_ERRORS as error:
            raise _refusal(path, getattr(error, "strerror", None) or str(error)) from None
        yield archive


def installed_name(member: str) -> str | None:
    """Return a member's path in site-packages, or None for scripts and data."""
    if prefix := _SITE_PREFIX.match(member):
        return member[prefix.end() :]
    return None if member.partition("/")[0].endswith(".data") else member


def file_member(path: Path) -> Member:
    """Return a member whose content is read from `path` when the wheel is packed."""

    def chunks() -> Iterator[bytes]:
        with path.open("rb") as file:
            while chunk := file.read(_CHUNK):
                yield chunk

    found = path.stat()
    return Member(chunks, found.st_size, bool(found.st_mode & 0o111))


def record_hash(chunks: Iterable[bytes], algorithm: str = "sha256") -> str:
    """Hash the chunks, and spell the digest as RECORD does."""
    hasher = hashlib.new(algorithm)
    for chunk in chunks:
        hasher.update(chunk)
    return f"{algorithm}={base64.urlsafe_b64encode(hasher.digest()).decode().rstrip('=')}"


def pack(
    target: Path, members: Mapping[str, Member], env: Environment, *, compress: bool = True
) -> Path:
    """Write a wheel with a fresh RECORD. The same members give the same bytes."""
    dist_info = _find_dist_info(members)
    record = f"{dist_info}/RECORD"
    names = members.keys() - {record, f"{record}.jws", f"{record}.p7s"}
    moment = _timestamp(env)
    listing = io.StringIO()
    rows = csv.writer(listing, lineterminator="\n")
    with replacing(target) as scratch, zipfile.ZipFile(scratch, "w") as file:

        def write(name: str, member: Member) -> str:
            """Add one member to the zip, and return its hash."""
            entry = zipfile.ZipInfo(name, moment)
            entry.external_attr = (stat.S_IFREG | (0o755 if member.executable else 0o644)) << 16
            entry.compress_type = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
            entry.file_size = member.size  # decides whether the entry needs zip64
            with file.open(entry, "w") as stream:
                return record_hash(_copied(member.chunks(), stream))

        for name in sorted(names, key=lambda name: (name.startswith(f"{dist_info}/"), name)):
            rows.writerow((name, write(name, members[name]), members[name].size))
        rows.writerow((record, "", ""))
        write(record, Member.of(listing.getvalue().encode()))
    return target


def _copied(chunks: Iterable[bytes], file: IO[bytes]) -> Iterator[bytes]:
    for chunk in chunks:
        file.write(chunk)
        yield chunk


def _timestamp(env: Environment) -> tuple[int, int, int, int, int, int]:
    given = env.get("SOURCE_DATE_EPOCH") or "0"
    if not (given.isascii() and given.isdigit()):
        raise InputError(f"SOURCE_DATE_EPOCH={given!r} is not a whole number of seconds.")
    return time.gmtime(min(max(int(given), _ZIP_EPOCH), _ZIP_END))[:6]


def _check_entries(entries: list[zipfile.ZipInfo], wheel_bytes: int) -> None:
    if len(entries) > MAX_MEMBERS:
        raise ValueError(f"it has {len(entries)} members, and the limit is {MAX_MEMBERS}")
    unpacked = sum(entry.file_size for entry in entries)
    limit = min(MAX_UNPACKED_BYTES, _RATIO_FREE_BYTES + MAX_RATIO * wheel_bytes)
    if unpacked > limit:
        raise ValueError(f"it unpacks to {unpacked} bytes, and the limit for its size is {limit}")
    seen = set()
    for entry in entries:
        name = entry.filename
        if "\\" in name or not name.isprintable() or {"", ".", ".."} & set(name.split("/")):
            raise ValueError(f"the member {name!r} is not a plain path inside the wheel")
        if name in seen:
            raise ValueError(f"it holds {name} twice")
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ValueError(f"{name} is neither stored nor deflated")
        seen.add(name)


def _find_dist_info(names: Iterable[str]) -> str:
    folders = {name.partition("/")[0] for name in names if "/" in name}
    found = [folder for folder in folders if folder.endswith(".dist-info")]
    if len(found) != 1:
        raise ValueError(f"it has {len(found)} .dist-info folders instead of one")
    return found[0]


def _refusal(path: Path, reason: str) -> InputError:
    return InputError(
        f"{path} is not a usable wheel: {reason}.",
        "Build or download it again.",
        code="damaged-wheel",
    )
