"""The section and symbol tables of a 64-bit little-endian ELF, on the host or the device.

This is their one reader. It uses only the standard library, as the launcher needs it too, and
pyelftools takes seconds over tables of the size that CUDA libraries have.
"""

import os
import struct
from collections.abc import Container, Iterator, Sequence
from typing import IO, Any, NamedTuple

from kernelwright.errors import InputError

ELF_MAGIC = b"\x7fELF"
ELF64_LITTLE_ENDIAN = ELF_MAGIC + b"\x02\x01"
#: The most that is held in memory at once: one table, or one image of device code.
MAX_BLOCK_BYTES = 512 << 20
MAX_TABLE_ROWS = 2_000_000

_HEADER = struct.Struct("<40xQ12xHH")
SECTION = struct.Struct("<IIQQQQIIQQ")
SYMBOL = struct.Struct("<IBBHQQ")
_EXTENDED_INDEX = 0xFFFF
_CHUNK = 1 << 20
# Names may share their tails, but a table whose names overlap more than this is an attack.
_MOST_OVERLAP = 4


class DamagedBinaryError(InputError):
    """A binary is cut short, or contradicts itself."""

    code = "damaged-binary"


class Section(NamedTuple):
    """The fields of a section's header in their order, then its name and that header's place."""

    name_at: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    row_size: int
    name: str = ""
    header_at: int = 0

    def holds(self, address: int) -> bool:
        return self.address <= address < self.address + self.size

    def packed(self) -> bytes:
        """Return the header as a file stores it."""
        return SECTION.pack(*self[:-2])


_BLANK = Section(*SECTION.unpack(bytes(SECTION.size)))


class Symbol(NamedTuple):
    name: str
    binding: int
    type: int
    #: The visibility. A cubin also marks kernels and memory spaces here.
    other: int
    #: The index of its section, or 0 if it is undefined.
    home: int
    value: int
    size: int
    #: Its row in the table, and the place of its name in the string table.
    row: int
    name_at: int

    @property
    def defined(self) -> bool:
        return self.home != 0


def read_at(file: IO[bytes], offset: int, size: int) -> bytes:
    """Return exactly `size` bytes from `offset`, or raise DamagedBinaryError."""
    if size > MAX_BLOCK_BYTES:
        raise DamagedBinaryError(f"it has a block of {size} bytes; the limit is {MAX_BLOCK_BYTES}")
    if offset + size > file.seek(0, os.SEEK_END):
        raise DamagedBinaryError(f"it ends before byte {offset + size}, which it refers to")
    file.seek(offset)
    return file.read(size)


def read_chunks(file: IO[bytes], section: Section, overlap: int = 0) -> Iterator[bytes]:
    """Yield a section's content in pieces.

    The pieces overlap so that any run of `overlap` bytes lies whole in one of them.
    """
    end = section.offset + section.size
    for start in range(section.offset, end, _CHUNK):
        yield read_at(file, start, min(_CHUNK + overlap, end - start))


def skip_padding(file: IO[bytes], position: int, end: int) -> int:
    """Return the position of the next byte that isn't zero, or `end` if there is none."""
    step = 64
    while position < end:
        block = read_at(file, position, min(step, end - position))
        if block.count(0) < len(block):
            return position + len(block) - len(block.lstrip(b"\0"))
        position, step = position + len(block), min(2 * step, _CHUNK)
    return end


def read_sections(file: IO[bytes], types: Container[int] | None = None) -> list[Section]:
    """Return the section table.

    With `types`, sections of other types are left blank. That saves time in a cubin, which has
    several sections for each kernel.
    """
    start, count, names_index = _HEADER.unpack(read_at(file, 0, _HEADER.size))
    if not start:
        return []
    # Numbers too large for the file header stand in the first section.
    first = Section(*SECTION.unpack(read_at(file, start, SECTION.size)))
    rows: list[Any] = list(_rows(file, start, (count or first.size) * SECTION.size, SECTION))
    names_index = first.link if names_index == _EXTENDED_INDEX else names_index
    if names_index >= len(rows):
        raise DamagedBinaryError("its section names are missing")
    of_names = Section(*rows[names_index])
    names = _StringTable(read_at(file, of_names.offset, of_names.size))
    sections = []
    for index, row in enumerate(rows):
        if types is None or row[1] in types:
            sections.append(Section._make((*row, names.at(row[0]), start + index * SECTION.size)))
        else:
            sections.append(_BLANK)
    return sections


def section_named(sections: Sequence[Section], name: str) -> Section | None:
    return next((section for section in sections if section.name == name), None)


def read_symbols(
    file: IO[bytes], sections: Sequence[Section], table: str, flags: int = 0
) -> Iterator[Symbol]:
    """Yield the symbols of a table that have all of `flags` in their st_other field."""
    section = section_named(sections, table)
    if section is None:
        return
    if section.link >= len(sections) or section.size % SYMBOL.size:
        raise DamagedBinaryError(f"its {table} section is malformed")
    names = _StringTable(read_at(file, sections[section.link].offset, sections[section.link].size))
    rows = _rows(file, section.offset, section.size, SYMBOL)
    for row, (name, info, other, home, value, size) in enumerate(rows):
        if other & flags == flags:
            yield Symbol(names.at(name), info >> 4, info & 15, other, home, value, size, row, name)


def _rows(file: IO[bytes], start: int, size: int, row: struct.Struct) -> Iterator[tuple[int, ...]]:
    if size > MAX_TABLE_ROWS * row.size:
        raise DamagedBinaryError(f"it has a table of over {MAX_TABLE_ROWS} rows")
    return row.iter_unpack(read_at(file, start, size))


class _StringTable:
    """A string table, which refuses to yield much more text than it holds."""

    def __init__(self, table: bytes) -> None:
        self._table = table
        self._allowance = _CHUNK + _MOST_OVERLAP * len(table)

    def at(self, start: int) -> str:
        end = self._table.find(b"\0", start)
        if end < 0:
            raise DamagedBinaryError("a name lies outside its string table")
        self._allowance -= end - start
        if self._allowance < 0:
            raise DamagedBinaryError("its names overlap each other many times")
        return self._table[start:end].decode("utf-8", "replace")
