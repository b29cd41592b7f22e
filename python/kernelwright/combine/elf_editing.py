"""Change a few bytes of a shared library in place, and remember what they were."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kernelwright.binary.tables import (
    ELF64_LITTLE_ENDIAN,
    Section,
    Symbol,
    read_sections,
    read_symbols,
    section_named,
)

HEADER = struct.Struct("<16sHHIQQQIHHHHHH")
SEGMENT = struct.Struct("<IIQQQQQQ")
RELOCATION = struct.Struct("<QIIq")
TAG = struct.Struct("<qQ")

_DT_NEEDED = 1
#: NEEDED, SONAME, RPATH and RUNPATH.
_TAGS_WITH_TEXT = (_DT_NEEDED, 14, 15, 29)


class UnusualLibraryError(Exception):
    """The library is not laid out as an edit needs it to be."""


class Header(NamedTuple):
    identity: bytes
    type: int
    machine: int
    version: int
    entry: int
    segments_at: int
    sections_at: int
    flags: int
    size: int
    segment_size: int
    segment_count: int
    section_size: int
    section_count: int
    names_index: int


class Segment(NamedTuple):
    type: int
    flags: int
    offset: int
    address: int
    physical_address: int
    file_size: int
    memory_size: int
    alignment: int


class Relocation(NamedTuple):
    address: int
    type: int
    symbol: int
    addend: int


class EditedLibrary:
    """A library in memory. Its headers and symbols stay as they were before any edit."""

    def __init__(self, path: Path) -> None:
        self.data = bytearray(path.read_bytes())
        #: The offset of each change, and the earlier bytes in hexadecimal.
        self.patches: list[tuple[int, str]] = []
        if not self.data.startswith(ELF64_LITTLE_ENDIAN):
            raise UnusualLibraryError("it is not a 64-bit little-endian library")
        self.header = header = Header(*HEADER.unpack_from(self.data))
        segments = self._rows(SEGMENT, header.segments_at, header.segment_count)
        self.segments = [Segment(*row) for _, row in segments]
        with path.open("rb") as file:
            self.sections = read_sections(file)
            self.symbols: list[Symbol] = list(read_symbols(file, self.sections, ".dynsym"))

    def has_section(self, name: str) -> bool:
        return section_named(self.sections, name) is not None

    def section(self, name: str) -> Section:
        if section := section_named(self.sections, name):
            return section
        raise UnusualLibraryError(f"it has no {name} section")

    def table(self, name: str, row: struct.Struct) -> Iterator[tuple[int, tuple[int, ...]]]:
        """Yields the offset and the fields of each row of a section."""
        section = self.section(name)
        return self._rows(row, section.offset, section.size // row.size)

    def name(self, name_at: int) -> str:
        start = self.section(".dynstr").offset + name_at
        return self.data[start : self.data.find(0, start)].decode(errors="replace")

    def patch(self, offset: int, new: bytes) -> None:
        self.patches.append((offset, self.data[offset : offset + len(new)].hex()))
        self.data[offset : offset + len(new)] = new

    def change_name(self, name_at: int, new: str) -> None:
        """Overwrites a name with one of the same length, unless another name shares its bytes."""
        start, length = self.section(".dynstr").offset + name_at, len(new.encode())
        assert length == len(self.name(name_at).encode())
        used = [symbol.name_at for symbol in self.symbols]
        used += [value for _, (tag, value) in self.table(".dynamic", TAG) if tag in _TAGS_WITH_TEXT]
        is_tail = self.data[start - 1] != 0
        if is_tail or sum(name_at <= each < name_at + length for each in used) != 1:
            raise UnusualLibraryError(f"the name {self.name(name_at)} is part of another")
        self.patch(start, new.encode())

    def change_needed(self, new_names: dict[str, str]) -> None:
        for _, (tag, name_at) in self.table(".dynamic", TAG):
            if tag == _DT_NEEDED and self.name(name_at) in new_names:
                self.change_name(name_at, new_names[self.name(name_at)])

    def _rows(
        self, row: struct.Struct, start: int, count: int
    ) -> Iterator[tuple[int, tuple[int, ...]]]:
        if start + count * row.size > len(self.data):
            raise UnusualLibraryError("one of its tables is cut short")
        for offset in range(start, start + count * row.size, row.size):
            yield offset, row.unpack_from(self.data, offset)
