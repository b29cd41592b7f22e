"""Take the fatbins out of a linked library, so that several builds can share one copy.

Host code reaches a fatbin only through a wrapper, whose pointer the dynamic linker fills in. That
relocation is changed to name a symbol in the library of shared kernels, plus an offset. No table
has to grow, because the symbol takes the row of a weak one that GCC adds to every library.
"""

import hashlib
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from kernelwright.binary.fatbin import FATBINS
from kernelwright.binary.fatbin_layout import FATBIN_HEADER, FATBIN_MAGIC
from kernelwright.binary.tables import (
    ELF64_LITTLE_ENDIAN,
    SECTION,
    SYMBOL,
    Section,
    read_sections,
    read_symbols,
    section_named,
)
from kernelwright.combine.layout import Edits

#: From the file's header: its machine, and the place and the number of its segments.
_HEADER = struct.Struct("<18xH12xQ16xH")
#: The places in that header of the two tables' offsets, and of the number of segments.
_TABLES_AT, _SEGMENT_COUNT_AT = 32, 56
_SEGMENT = struct.Struct("<IIQQQQQQ")
#: Its address, type, symbol and addend.
_RELOCATION = struct.Struct("<QIIq")
_TAG = struct.Struct("<qQ")

_DT_NEEDED = 1
#: NEEDED, SONAME, RPATH and RUNPATH.
_TAGS_WITH_TEXT = (_DT_NEEDED, 14, 15, 29)
#: GCC's start-up code calls this, if it exists, when a library with transactional memory unloads.
SPARE_SYMBOL = "_ITM_deregisterTMCloneTable"

_WRAPPERS = ".nvFatBinSegment"
_WRAPPER = struct.Struct("<II16x")
_WRAPPER_START = (0x466243B1, 1)
_POINTER_IN_WRAPPER = 8
_PT_LOAD, _PT_PHDR = 1, 6
_DT_RELACOUNT = 0x6FFFFFF9
_GLOBAL_OBJECT = 0x11
#: The types of relocation, by machine.
_RELATIVE, _ABSOLUTE, _GOT_ENTRY = {62: 8, 183: 1027}, {62: 1, 183: 257}, {62: 6, 183: 1025}


class UnusualLibraryError(Exception):
    """The library is not laid out as an edit needs it to be."""


class Segment(NamedTuple):
    type: int
    flags: int
    offset: int
    address: int
    physical_address: int
    file_size: int
    memory_size: int
    alignment: int


class EditedLibrary:
    """A library in memory. Its headers and symbols stay as they were before any edit."""

    def __init__(self, path: Path) -> None:
        self.data = bytearray(path.read_bytes())
        #: The offset of each change, and the earlier bytes in hexadecimal.
        self.patches: list[tuple[int, str]] = []
        if not self.data.startswith(ELF64_LITTLE_ENDIAN):
            raise UnusualLibraryError("it is not a 64-bit little-endian library")
        self.machine, segments_at, count = _HEADER.unpack_from(self.data)
        self.segments = [Segment(*row) for _, row in self._rows(_SEGMENT, segments_at, count)]
        with path.open("rb") as file:
            self.sections = read_sections(file)
            self.symbols = list(read_symbols(file, self.sections, ".dynsym"))

    def has_section(self, name: str) -> bool:
        return section_named(self.sections, name) is not None

    def section(self, name: str) -> Section:
        if section := section_named(self.sections, name):
            return section
        raise UnusualLibraryError(f"it has no {name} section")

    def table(self, name: str, row: struct.Struct) -> Iterator[tuple[int, tuple[int, ...]]]:
        """Yield the offset and the fields of each row of a section."""
        section = self.section(name)
        return self._rows(row, section.offset, section.size // row.size)

    def name(self, name_at: int) -> str:
        start = self.section(".dynstr").offset + name_at
        return self.data[start : self.data.find(0, start)].decode(errors="replace")

    def patch(self, offset: int, new: bytes) -> None:
        self.patches.append((offset, self.data[offset : offset + len(new)].hex()))
        self.data[offset : offset + len(new)] = new

    def change_name(self, name_at: int, new: str) -> None:
        """Overwrite a name with one of the same length, unless another name shares its bytes."""
        start, length = self.section(".dynstr").offset + name_at, len(new.encode())
        assert length == len(self.name(name_at).encode())
        used = [symbol.name_at for symbol in self.symbols]
        used += [
            value for _, (tag, value) in self.table(".dynamic", _TAG) if tag in _TAGS_WITH_TEXT
        ]
        is_tail = self.data[start - 1] != 0
        if is_tail or sum(name_at <= each < name_at + length for each in used) != 1:
            raise UnusualLibraryError(f"the name {self.name(name_at)} is part of another")
        self.patch(start, new.encode())

    def change_needed(self, new_names: dict[str, str]) -> None:
        for _, (tag, name_at) in self.table(".dynamic", _TAG):
            if tag == _DT_NEEDED and self.name(name_at) in new_names:
                self.change_name(name_at, new_names[self.name(name_at)])

    def _rows(
        self, row: struct.Struct, start: int, count: int
    ) -> Iterator[tuple[int, tuple[int, ...]]]:
        if start + count * row.size > len(self.data):
            raise UnusualLibraryError("one of its tables is cut short")
        for offset in range(start, start + count * row.size, row.size):
            yield offset, row.unpack_from(self.data, offset)


class Fatbin(NamedTuple):
    offset: int
    size: int
    sha256: str
    #: The offset of the relocation that points its wrapper at it.
    relocation_at: int


def movable_fatbins(library: EditedLibrary) -> list[Fatbin]:
    """List the library's fatbins. Raise if anything but their wrappers might use them."""
    if library.has_section("__nv_relfatbin"):
        raise UnusualLibraryError("it has relocatable device code")
    if library.machine not in _RELATIVE:
        raise UnusualLibraryError("it is for neither x86-64 nor aarch64")
    section = library.section(FATBINS)
    if any(symbol.home and section.holds(symbol.value) for symbol in library.symbols):
        raise UnusualLibraryError("it exports its device code")
    fatbins, position = [], section.offset
    for address, relocation_at in sorted(_pointers_into(library, section)):
        offset = address - section.address + section.offset
        _require_padding(library, position, offset)
        magic, header_bytes, body_bytes = FATBIN_HEADER.unpack_from(library.data, offset)
        if magic != FATBIN_MAGIC:
            raise UnusualLibraryError("a wrapper points at something other than a fatbin")
        position = offset + header_bytes + body_bytes
        digest = hashlib.sha256(library.data[offset:position]).hexdigest()
        fatbins.append(Fatbin(offset, position - offset, digest, relocation_at))
    _require_padding(library, position, section.offset + section.size)
    return fatbins


def move_out(
    library: EditedLibrary, fatbins: Sequence[Fatbin], places: Sequence[int], symbol_name: str
) -> Edits:
    """Point each wrapper at `symbol_name` plus its place, and cut the fatbins out of the file."""
    symbol = _take_spare_symbol(library, symbol_name)
    absolute = _ABSOLUTE[library.machine]
    for fatbin, place in zip(fatbins, places, strict=True):
        address = _RELOCATION.unpack_from(library.data, fatbin.relocation_at)[0]
        library.patch(fatbin.relocation_at, _RELOCATION.pack(address, absolute, symbol, place))
    # The dynamic linker takes this many rows for relative ones without looking at them.
    first_changed = min(fatbin.relocation_at for fatbin in fatbins)
    still_relative = (first_changed - library.section(".rela.dyn").offset) // _RELOCATION.size
    for offset, (tag, count) in library.table(".dynamic", _TAG):
        if tag == _DT_RELACOUNT:
            library.patch(offset, _TAG.pack(tag, min(count, still_relative)))
    section = library.section(FATBINS)
    cut = _cut_out(library, section)
    moved = [(each.offset, place, each.size) for each, place in zip(fatbins, places, strict=True)]
    return Edits(library.patches, (section.offset, section.size), cut, moved)


def _pointers_into(library: EditedLibrary, section: Section) -> list[tuple[int, int]]:
    """Return the address that each wrapper points at, and the offset of its relocation."""
    wrappers = library.section(_WRAPPERS)
    expected = set()
    for offset, start in library.table(_WRAPPERS, _WRAPPER):
        if start != _WRAPPER_START:
            raise UnusualLibraryError("it has a fatbin wrapper of an unknown kind")
        expected.add(offset - wrappers.offset + wrappers.address + _POINTER_IN_WRAPPER)
    found = {}
    for offset, (address, kind, _, addend) in library.table(".rela.dyn", _RELOCATION):
        if kind == _RELATIVE[library.machine] and section.holds(addend):
            found[address] = (addend, offset)
    if library.has_section(".relr.dyn") or not found or found.keys() != expected:
        raise UnusualLibraryError("its pointers to device code are not just those of its wrappers")
    return list(found.values())


def _require_padding(library: EditedLibrary, start: int, end: int) -> None:
    if end < start or library.data.count(0, start, end) != end - start:
        raise UnusualLibraryError("its fatbins and their wrappers don't pair up")


def _take_spare_symbol(library: EditedLibrary, name: str) -> int:
    """Rename the spare symbol and make it a required one. Return its row."""
    spare = next((each for each in library.symbols if each.name == SPARE_SYMBOL), None)
    if spare is None or spare.defined or library.has_section(".tm_clone_table"):
        raise UnusualLibraryError("it has no spare symbol")
    for offset, (_, kind, symbol, _) in library.table(".rela.dyn", _RELOCATION):
        if symbol == spare.row:
            if kind != _GOT_ENTRY[library.machine]:
                raise UnusualLibraryError("it uses its spare symbol")
            # The entry stays zero, as it does for a weak symbol that nothing defines.
            library.patch(offset, bytes(_RELOCATION.size))
    library.change_name(spare.name_at, name)
    required = SYMBOL.pack(spare.name_at, _GLOBAL_OBJECT, spare.other, 0, 0, 0)
    library.patch(library.section(".dynsym").offset + spare.row * SYMBOL.size, required)
    return spare.row


def _cut_out(library: EditedLibrary, section: Section) -> tuple[int, int]:
    """Remove most of a section's bytes, and return their offset and size. No address changes.

    The segment that held them is split in two. The tables of segments and sections are written
    anew, at the start of the freed space.
    """
    holder = _segment_holding(library, section)
    segments_at = section.offset + -section.offset % 8
    sections_at = segments_at + (len(library.segments) + 1) * _SEGMENT.size
    start = sections_at + len(library.sections) * SECTION.size
    # What follows keeps its alignment, and at least one byte is left for the second segment.
    room = section.offset + section.size - start - 1
    size = room - room % max(each.alignment for each in library.segments)
    if size <= 0:
        raise UnusualLibraryError("its device code is too small to cut out")

    segments = []
    for segment in library.segments:
        if segment is holder:
            segments += _split(segment, start, size)
        elif segment.type == _PT_PHDR:
            address = segments_at - holder.offset + holder.address
            length = sections_at - segments_at
            segments.append(
                Segment(_PT_PHDR, segment.flags, segments_at, address, address, length, length, 8)
            )
        elif segment.offset >= start:
            segments.append(segment._replace(offset=segment.offset - size))
        else:
            segments.append(segment)
    sections = []
    for each in library.sections:
        if each is section:
            sections.append(each._replace(size=0))
        elif each.offset >= start:
            sections.append(each._replace(offset=each.offset - size))
        else:
            sections.append(each)

    library.patch(_TABLES_AT, struct.pack("<QQ", segments_at, sections_at))
    library.patch(_SEGMENT_COUNT_AT, struct.pack("<H", len(segments)))
    tables = [_SEGMENT.pack(*each) for each in segments] + [each.packed() for each in sections]
    kept = bytes(segments_at - section.offset) + b"".join(tables)
    end = section.offset + section.size
    library.data[section.offset : end] = kept.ljust(section.size - size, b"\0")
    return start, size


def _segment_holding(library: EditedLibrary, section: Section) -> Segment:
    end = section.offset + section.size
    touching = [
        each
        for each in library.segments
        if each.offset < end and section.offset < each.offset + each.file_size
    ]
    if len(touching) == 1:
        (holder,) = touching
        is_whole = holder.offset <= section.offset and end <= holder.offset + holder.file_size
        if holder.type == _PT_LOAD and is_whole:
            return holder
    raise UnusualLibraryError("its device code does not lie in one segment")


def _split(segment: Segment, start: int, size: int) -> list[Segment]:
    before = start - segment.offset
    skipped = before + size
    return [
        segment._replace(file_size=before, memory_size=before),
        segment._replace(
            offset=start,
            address=segment.address + skipped,
            physical_address=segment.physical_address + skipped,
            file_size=segment.file_size - skipped,
            memory_size=segment.memory_size - skipped,
        ),
    ]
