"""The section and symbol tables of a 64-bit little-endian ELF, on the host or the device.

pyelftools takes seconds over tables of the size that CUDA libraries have.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

from kernelwright.errors import InputError

ELF_MAGIC = b"\x7fELF"
ELF64_LITTLE_ENDIAN = ELF_MAGIC + b"\x02\x01"
#: The most that is held in memory at once: one table, or one image of device code.
MAX_BLOCK_BYTES = 512 << 20

_HEADER = struct.Struct("<40xQ12xHH")
_SECTION = struct.Struct("<II16xQQI20x")
_SYMBOL = struct.Struct("<IBBH16x")
_EXTENDED_INDEX = 0xFFFF


class DamagedBinaryError(InputError):
    """A binary is cut short, or contradicts itself."""


class Section(NamedTuple):
    name: str
    type: int
    offset: int
    size: int
    link: int


class Symbol(NamedTuple):
    name: str
    binding: int
    other: int
    defined: bool


def read_at(file: IO[bytes], offset: int, size: int) -> bytes:
    if size > MAX_BLOCK_BYTES:
        raise DamagedBinaryError(f"it has a block of {size} bytes; the limit is {MAX_BLOCK_BYTES}")
    if offset + size > file.seek(0, os.SEEK_END):
        raise DamagedBinaryError(f"it ends before byte {offset + size}, which it refers to")
    file.seek(offset)
    return file.read(size)


def read_sections(file: IO[bytes]) -> list[Section]:
    start, count, names_index = _HEADER.unpack(read_at(file, 0, _HEADER.size))
    if not start:
        return []
    # Numbers too large for the file header stand in the first section.
    *_, large_count, large_index = _SECTION.unpack(read_at(file, start, _SECTION.size))
    rows = list(_SECTION.iter_unpack(read_at(file, start, (count or large_count) * _SECTION.size)))
    names_index = large_index if names_index == _EXTENDED_INDEX else names_index
    if names_index >= len(rows):
        raise DamagedBinaryError("its section names are missing")
    names = read_at(file, *rows[names_index][2:4])
    return [Section(_string(names, name), *rest) for name, *rest in rows]


def read_symbols(file: IO[bytes], sections: Sequence[Section], table: str) -> Iterator[Symbol]:
    for section in sections:
        if section.name != table:
            continue
        if section.link >= len(sections) or section.size % _SYMBOL.size:
            raise DamagedBinaryError(f"its {table} section is malformed")
        names = read_at(file, sections[section.link].offset, sections[section.link].size)
        rows = read_at(file, section.offset, section.size)
        for name, info, other, home in _SYMBOL.iter_unpack(rows):
            if name:
                yield Symbol(_string(names, name), info >> 4, other, home != 0)


def _string(strings: bytes, start: int) -> str:
    end = strings.find(b"\0", start)
    if end < 0:
        raise DamagedBinaryError("a name lies outside its string table")
    return strings[start:end].decode("utf-8", "replace")
