"""Carry the cache to another machine, as a tar file with one member for each entry."""

import io
import os
import tarfile
import zlib
from pathlib import Path

from kernelwright.environment import Environment
from kernelwright.errors import InputError
from kernelwright.files import replacing, write_atomically
from kernelwright.launcher.cache.maintenance import LIBRARY_NAME, is_entry_name, stored_files
from kernelwright.launcher.cache.store import KEY, MOST_ENTRY_BYTES, Store, read_stored, unpack
from kernelwright.ownership import ForeignFilesError

_UNREADABLE = (OSError, EOFError, ValueError, tarfile.TarError, zlib.error)
#: A tar file ends with two blocks of zeros, and is then padded to a whole record.
_END_BYTES = 2 * tarfile.BLOCKSIZE
_MOST_END_BYTES = _END_BYTES + tarfile.RECORDSIZE


def export_entries(env: Environment, archive: Path) -> tuple[int, int]:
    """Write every sound entry. Returns how many were written, and how many were damaged."""
    if archive.exists() and not _is_export(archive):
        raise ForeignFilesError(
            f"{archive} exists, and is not an exported cache.", "Choose another name."
        )
    written = damaged = 0
    with replacing(archive) as scratch, tarfile.open(scratch, "w") as tar:
        for stored in stored_files(env):
            name, content = stored.path.name, read_stored(stored.path)
            if _is_sound(name, content):
                member = tarfile.TarInfo(name)
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))
                written += 1
            elif is_entry_name(name) and stored.path.exists():
                damaged += 1
    return written, damaged


def import_entries(env: Environment, archive: Path) -> int:
    """Take every sound entry, and return their number. If any is lost, raise afterwards."""
    store, taken, damaged = Store(env.cache_dir), 0, 0
    try:
        with tarfile.open(archive) as tar:
            for member in tar:
                if member.isdir():
                    continue
                name, content = os.path.basename(member.name), _content_of(member, tar)
                if _is_sound(name, content):
                    write_atomically(store.path_of(name), content)
                    taken += 1
                else:
                    damaged += 1
            _require_proper_end(tar)
    except _UNREADABLE as error:
        reason = str(error).partition("\n")[0]
        raise InputError(
            f"{archive} could not be imported after {taken} entries: {reason}",
            "It should be a whole file that `kernelwright cache export` wrote.",
            code="damaged-export",
        ) from None
    if damaged:
        raise InputError(
            f"{archive} is damaged. Imported {taken} entries. Left out {damaged} damaged ones.",
            "Export or copy it again.",
            code="damaged-export",
        )
    return taken


def _is_sound(name: str, content: bytes) -> bool:
    if library := LIBRARY_NAME.fullmatch(name):
        return library["checksum"] == f"{zlib.crc32(content):08x}{len(content):x}"
    return bool(KEY.fullmatch(name)) and unpack(name, content) is not None


def _content_of(member: tarfile.TarInfo, tar: tarfile.TarFile) -> bytes:
    if not member.isfile() or member.size > MOST_ENTRY_BYTES:
        return b""
    file = tar.extractfile(member)
    return file.read() if file else b""


def _require_proper_end(tar: tarfile.TarFile) -> None:
    """Raise unless the members are followed by an end mark and nothing else.

    tarfile takes a damaged or missing header for the end of the archive, and says nothing.
    """
    assert tar.fileobj is not None
    tar.fileobj.seek(tar.offset)
    rest = tar.fileobj.read(_MOST_END_BYTES + 1)
    if any(rest) or not _END_BYTES <= len(rest) <= _MOST_END_BYTES:
        raise tarfile.ReadError(f"it is damaged or cut short at byte {tar.offset}.")


def _is_export(path: Path) -> bool:
    """Whether the file is empty, as mktemp leaves it, or holds entries and nothing else."""
    if not path.is_file():
        return False
    if path.stat().st_size == 0:
        return True
    try:
        with tarfile.open(path) as tar:
            names = tar.getnames()
            if not names:
                _require_proper_end(tar)
    except _UNREADABLE:
        return False
    return all(map(is_entry_name, names))
