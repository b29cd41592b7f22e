"""The cache: named blobs under content keys. Whatever is wrong with an entry, it is a miss."""

import contextlib
import hashlib
import json
import os
import re
import stat
import zlib
from collections.abc import Mapping
from pathlib import Path

from kernelwright.files import locked, write_atomically
from kernelwright.launcher.journal import Journal

STORE_FOLDER = "compile-1"
KEY = re.compile(r"[0-9a-f]{64}")
#: A larger result is not cached, so a larger file is damaged and is never read into memory.
MOST_ENTRY_BYTES = 1 << 30

_MAGIC = b"kernelwright-entry-1\n"
_CHECKSUM_END = len(_MAGIC) + hashlib.sha256().digest_size
_PIECE_BYTES, _ZLIB_HEADER = 8 << 20, b"\x78\x01"
_MOST_HEADER_BYTES = 1 << 16

Entry = dict[str, bytes]


class Store:
    """A folder of checksummed entries, each of which appears in one step."""

    def __init__(self, cache_dir: str | Path, journal: Journal | None = None) -> None:
        """With a `journal`, long waits are noted there, and not on stderr."""
        self.folder = Path(cache_dir, STORE_FOLDER)
        self._journal = journal

    def path_of(self, key: str) -> Path:
        return self.folder / key[:2] / key

    def has(self, key: str) -> bool:
        """Whether `get` is likely to find something."""
        return self.path_of(key).exists()

    def get(self, key: str) -> Entry | None:
        entry = unpack(key, read_stored(self.path_of(key)))
        if entry is None:
            return None
        with contextlib.suppress(OSError):
            os.utime(self.path_of(key))  # pruning takes the least recently used
        return entry

    def put(self, key: str, entry: Mapping[str, bytes]) -> None:
        if sum(map(len, entry.values())) > MOST_ENTRY_BYTES:
            return
        with contextlib.suppress(OSError):  # a full or read-only cache only costs time
            write_atomically(self.path_of(key), pack(key, entry))

    def making(self, key: str) -> contextlib.AbstractContextManager[None]:
        """Let one process make an entry while others that want it wait."""
        lock, journal = self.folder / "locks" / key, self._journal
        if journal is None:
            return locked(lock, transient=True)
        return locked(lock, transient=True, holder=journal.build, on_long_wait=journal.note_wait)


def read_stored(path: Path) -> bytes:
    """The content of a file in the store. It is empty if that is missing, too large or no file."""
    try:
        status = path.stat()
        if stat.S_ISREG(status.st_mode) and status.st_size <= MOST_ENTRY_BYTES:
            return path.read_bytes()
    except (OSError, MemoryError):
        pass
    return b""


def pack(key: str, entry: Mapping[str, bytes]) -> bytes:
    sizes = json.dumps({name: len(data) for name, data in entry.items()}).encode()
    body = _compressed(b"".join([sizes, b"\n", *entry.values()]))
    return _MAGIC + _checksum(key, body) + body


def _compressed(data: bytes) -> bytes:
    """Return one zlib stream. A large one is made in pieces side by side, as a build waits."""
    if len(data) <= _PIECE_BYTES:
        return zlib.compress(data, 1)
    from concurrent.futures import ThreadPoolExecutor

    def piece(start: int) -> bytes:
        deflater = zlib.compressobj(1, wbits=-zlib.MAX_WBITS)
        packed = deflater.compress(memoryview(data)[start : start + _PIECE_BYTES])
        is_last = start + _PIECE_BYTES >= len(data)
        return packed + deflater.flush(zlib.Z_FINISH if is_last else zlib.Z_SYNC_FLUSH)

    with ThreadPoolExecutor(8) as pool:
        pieces = pool.map(piece, range(0, len(data), _PIECE_BYTES))
        return b"".join([_ZLIB_HEADER, *pieces, zlib.adler32(data).to_bytes(4, "big")])


def unpack(key: str, stored: bytes) -> Entry | None:
    """The blobs that `pack` was given, or None if `stored` is anything else."""
    if not stored.startswith(_MAGIC):
        return None
    body = stored[_CHECKSUM_END:]
    if stored[len(_MAGIC) : _CHECKSUM_END] != _checksum(key, body):
        return None
    try:
        return _blobs_in(body)
    except (zlib.error, ValueError, RecursionError, MemoryError):
        return None


def _blobs_in(body: bytes) -> Entry | None:
    """Inflate the line of sizes, and then no more than it announces."""
    header = zlib.decompressobj().decompress(body, _MOST_HEADER_BYTES).partition(b"\n")[0]
    sizes = json.loads(header)
    if not isinstance(sizes, dict):
        return None
    if not all(isinstance(size, int) and size >= 0 for size in sizes.values()):
        return None
    start, total = len(header) + 1, sum(sizes.values())
    if total > MOST_ENTRY_BYTES:
        return None
    inflater = zlib.decompressobj()
    data = inflater.decompress(body, start + total + 1)
    if not inflater.eof or len(data) != start + total:
        return None
    entry = {}
    for name, size in sizes.items():
        entry[name] = data[start : start + size]
        start += size
    return entry


def _checksum(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).digest()
