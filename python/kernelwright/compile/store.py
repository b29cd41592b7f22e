"""The cache: named blobs under content keys. Whatever is wrong with an entry, it is a miss."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from kernelwright.files import locked, write_atomically

STORE_FOLDER = "compile-1"

_MAGIC = b"kernelwright-entry-1\n"
_CHECKSUM_END = len(_MAGIC) + hashlib.sha256().digest_size

Entry = dict[str, bytes]


class Store:
    def __init__(self, cache_dir: str | Path) -> None:
        self.folder = Path(cache_dir, STORE_FOLDER)

    def path_of(self, key: str) -> Path:
        return self.folder / key[:2] / key

    def get(self, key: str) -> Entry | None:
        try:
            entry = unpack(key, self.path_of(key).read_bytes())
        except OSError:
            return None
        with contextlib.suppress(OSError):
            os.utime(self.path_of(key))  # pruning takes the least recently used
        return entry

    def put(self, key: str, entry: Mapping[str, bytes]) -> None:
        with contextlib.suppress(OSError):  # a full or read-only cache only costs time
            write_atomically(self.path_of(key), pack(key, entry))

    @contextlib.contextmanager
    def making(self, key: str) -> Iterator[None]:
        """Lets one process make an entry while others that want it wait."""
        lock = self.folder / "locks" / key
        with locked(lock):
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    lock.unlink()


def pack(key: str, entry: Mapping[str, bytes]) -> bytes:
    sizes = json.dumps({name: len(data) for name, data in entry.items()}).encode()
    body = zlib.compress(b"".join([sizes, b"\n", *entry.values()]), 1)
    return _MAGIC + _checksum(key, body) + body


def unpack(key: str, stored: bytes) -> Entry | None:
    body = stored[_CHECKSUM_END:]
    if stored[:_CHECKSUM_END] != _MAGIC + _checksum(key, body):
        return None
    sizes, _, data = zlib.decompress(body).partition(b"\n")
    entry, start = {}, 0
    for name, size in json.loads(sizes).items():
        entry[name] = data[start : start + size]
        start += size
    return entry


def _checksum(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).digest()
