"""The device code in a host binary, read one image at a time and without a toolkit.

Each compiled source leaves one fatbin: a header, then an image per arch and kind. NVIDIA doesn't
document the layout, so the tests compare this reading with cuobjdump's.
"""

from __future__ import annotations

import io
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal

from kernelwright.arch import Arch, ArchSet
from kernelwright.binary.tables import (
    ELF64_LITTLE_ENDIAN,
    MAX_BLOCK_BYTES,
    DamagedBinaryError,
    Section,
    read_at,
    read_sections,
    read_symbols,
)

Kind = Literal["sass", "ptx", "lto"]
Compression = Literal["none", "lz4", "zstd", "unknown"]

_LINKED, _RELOCATABLE = ".nv_fatbin", "__nv_relfatbin"
_MAGIC = 0xBA55ED50
_FATBIN = struct.Struct("<I2xHQ")
_IMAGE = struct.Struct("<H2xIQI4xHHI8xQ8xQ")
_ALIGNMENT = 8
_KINDS: dict[int, Kind] = {1: "ptx", 2: "sass", 8: "lto"}
_COMPRESSIONS: dict[int, Compression] = {0x2000: "lz4", 0x8000: "zstd"}
_SUFFIXES = {0x100000: "a", 0x200000: "f"}
_IS_KERNEL = 0x10  # in a cubin symbol's st_other
_PTX_KERNEL = re.compile(rb"\.entry\s+([\w$%]+)")


@dataclass(frozen=True)
class Image:
    """One source's code for one arch."""

    kind: Kind
    arch: Arch
    #: For PTX, the version of the language, which decides the oldest driver that can compile it.
    version: tuple[int, int]
    compression: Compression
    stored_bytes: int
    unpacked_bytes: int
    path: Path
    offset: int

    def read(self) -> bytes:
        with self.path.open("rb") as file:
            stored = read_at(file, self.offset, self.stored_bytes)
        return _unpack(stored, self.compression, self.unpacked_bytes)

    def kernels(self) -> frozenset[str]:
        """The mangled names, read anew on each call. LTO images don't show theirs."""
        if self.kind == "lto":
            return frozenset()
        if self.kind == "ptx":
            return frozenset(name.decode() for name in _PTX_KERNEL.findall(self.read()))
        cubin = io.BytesIO(self.read())
        if read_at(cubin, 0, len(ELF64_LITTLE_ENDIAN)) != ELF64_LITTLE_ENDIAN:
            raise DamagedBinaryError(f"its image for {self.arch} is not a cubin")
        symbols = read_symbols(cubin, read_sections(cubin), ".symtab")
        return frozenset(each.name for each in symbols if each.defined and each.other & _IS_KERNEL)


@dataclass(frozen=True)
class Fatbin:
    """The images of one compiled source, or the output of one device link."""

    images: tuple[Image, ...]
    #: Compiled with -rdc=true: the input of a device link.
    relocatable: bool

    @property
    def archs(self) -> ArchSet:
        return ArchSet(self.archs_of("sass"), self.archs_of("ptx"))

    def archs_of(self, kind: Kind) -> frozenset[Arch]:
        return frozenset(image.arch for image in self.images if image.kind == kind)

    def some_kernels(self) -> frozenset[str]:
        """Those of the first image that has any, which spares unpacking the others."""
        return next(filter(None, (image.kernels() for image in self.images)), frozenset())


def read_fatbins(path: Path) -> Iterator[Fatbin]:
    """Every fatbin in a library, program or object file. Only headers are read."""
    with path.open("rb") as file:
        for section in read_sections(file):
            if section.name in (_LINKED, _RELOCATABLE):
                yield from _walk(file, path, section)


def _walk(file: IO[bytes], path: Path, section: Section) -> Iterator[Fatbin]:
    position, end = section.offset, section.offset + section.size
    while position + _FATBIN.size <= end:
        magic, header_bytes, body_bytes = _FATBIN.unpack(read_at(file, position, _FATBIN.size))
        if not magic:  # the linker's padding
            position += _ALIGNMENT - (position - section.offset) % _ALIGNMENT
            continue
        start = position + header_bytes
        if magic != _MAGIC or header_bytes < _FATBIN.size or start + body_bytes > end:
            raise DamagedBinaryError(f"{section.name} has no valid fatbin at byte {position}")
        position = start + body_bytes
        yield Fatbin(tuple(_images(file, path, start, position)), section.name == _RELOCATABLE)


def _images(file: IO[bytes], path: Path, position: int, end: int) -> Iterator[Image]:
    while position < end:
        kind, header_bytes, padded, packed, minor, major, number, flags, unpacked = _IMAGE.unpack(
            read_at(file, position, _IMAGE.size)
        )
        start = position + header_bytes
        if header_bytes < _IMAGE.size or start + padded > end or packed > padded:
            raise DamagedBinaryError(f"a fatbin has no valid image at byte {position}")
        position = start + padded
        if kind not in _KINDS:  # an index, or another form of an image that is listed too
            continue
        suffix = next((letter for bit, letter in _SUFFIXES.items() if flags & bit), "")
        compression: Compression = "unknown" if packed else "none"
        compression = next((how for bit, how in _COMPRESSIONS.items() if flags & bit), compression)
        yield Image(
            _KINDS[kind],
            Arch(number // 10, number % 10, suffix),
            (major, minor),
            compression,
            stored_bytes=packed or padded,
            unpacked_bytes=unpacked if packed else padded,
            path=path,
            offset=start,
        )


def _unpack(stored: bytes, compression: Compression, size: int) -> bytes:
    if compression == "none":
        return stored
    if compression == "unknown" or size > MAX_BLOCK_BYTES:
        raise DamagedBinaryError(f"it has an image of {size} bytes ({compression} compression)")
    import cramjam

    # A buffer of the stated size bounds what a lying image can take.
    unpacked = bytearray(size)
    try:
        if compression == "zstd":
            length = cramjam.zstd.decompress_into(stored, unpacked)
        else:
            length = cramjam.lz4.decompress_block_into(stored, unpacked, output_len=size)
    except (cramjam.DecompressionError, OSError) as error:
        raise DamagedBinaryError(f"an image can't be decompressed ({error})") from None
    return bytes(memoryview(unpacked)[:length])
