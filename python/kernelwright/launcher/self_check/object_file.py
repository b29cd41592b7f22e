"""The sections, symbols and relocations of an ELF object or a cubin, as our compilers wrote it."""

import io
import struct
from dataclasses import dataclass, field
from typing import NamedTuple

from kernelwright.binary import tables

#: The machine and the flags in the file's header.
_HEADER = struct.Struct("<18xH28xI")
_SYMTAB, _RELA, _NOTE, _NOBITS, _REL, _SYMTAB_SHNDX = 2, 4, 7, 8, 9, 18
_RELOCATIONS = {_RELA: struct.Struct("<QIIq"), _REL: struct.Struct("<QII")}
#: A relocatable cubin has types of its own for uninitialised global, local and shared memory.
_DEVICE_NOBITS = (0x70000007, 0x70000009, 0x7000000A, 0x70000015)
_FIRST_RESERVED_INDEX, _EXTENDED_INDEX = 0xFF00, 0xFFFF
_ALLOC, _EXECUTABLE = 0x2, 0x4
_SECTION_SYMBOL, _FILE_SYMBOL = 3, 4
_X86_64 = 62
_X86_64_PC_RELATIVE = (2, 4)


class UnreadableObject(Exception):
    pass


class Symbol(tables.Symbol):
    """Its `home` is negative if it is absolute or common."""

    __slots__ = ()

    @property
    def is_local(self) -> bool:
        return self.binding == 0

    @property
    def is_strong(self) -> bool:
        """Whether no other object may define it too."""
        return self.binding == 1

    @property
    def names_something(self) -> bool:
        """False for sections, files, and labels that the assembler would usually drop."""
        is_label = self.name.startswith(".L") or self.name in ("", "$d", "$x")
        return not is_label and self.type not in (_SECTION_SYMBOL, _FILE_SYMBOL)


class Relocation(NamedTuple):
    offset: int
    type: int
    symbol: Symbol
    addend: int


@dataclass
class Section:
    name: str
    type: int
    flags: int
    alignment: int
    size: int
    #: Empty for a section that is all zeros and takes no room in the file.
    content: bytes
    symbols: list[Symbol] = field(default_factory=list)
    relocations: list[Relocation] = field(default_factory=list)

    @property
    def is_loaded(self) -> bool:
        """Whether the program has it in memory. The tools' notes about themselves don't count."""
        is_tools_note = self.type == _NOTE and self.name.startswith((".note.gnu.", ".note.nv."))
        return bool(self.flags & _ALLOC) and not is_tools_note

    @property
    def is_code(self) -> bool:
        return bool(self.flags & _EXECUTABLE)


class ObjectFile:
    def __init__(self, content: bytes) -> None:
        if not content.startswith(tables.ELF64_LITTLE_ENDIAN):
            raise UnreadableObject("it is no 64-bit little-endian ELF file")
        self._machine, self.flags = _HEADER.unpack_from(content)
        file = io.BytesIO(content)
        headers = tables.read_sections(file)
        self.sections = []
        for each in headers:
            takes_room = each.type not in (0, _NOBITS, *_DEVICE_NOBITS)
            stored = content[each.offset : each.offset + each.size] if takes_room else b""
            section = Section(each.name, each.type, each.flags, each.alignment, each.size, stored)
            self.sections.append(section)
        self.symbols: list[Symbol] = []
        large_indices = b"".join(s.content for s in self.sections if s.type == _SYMTAB_SHNDX)
        for symbol in map(Symbol._make, tables.read_symbols(file, headers, ".symtab")):
            if symbol.home == _EXTENDED_INDEX:
                (home,) = struct.unpack_from("<I", large_indices, 4 * symbol.row)
                symbol = symbol._replace(home=home)
            elif symbol.home >= _FIRST_RESERVED_INDEX:
                symbol = symbol._replace(home=-1)
            self.symbols.append(symbol)
            if symbol.home > 0:
                self.sections[symbol.home].symbols.append(symbol)
        for index, each in enumerate(headers):
            if each.type in _RELOCATIONS and headers[each.link].type == _SYMTAB:
                self._read_relocations(self.sections[index], self.sections[each.info])

    def place_meant_by(self, relocation: Relocation, source: Section) -> int:
        """Returns an offset within the thing that a relocation in `source` refers to."""
        if relocation.symbol.type != _SECTION_SYMBOL:
            return relocation.symbol.value
        if self._machine == _X86_64 and source.is_code and relocation.type in _X86_64_PC_RELATIVE:
            return relocation.addend + 4  # The processor counts from the end of the operand.
        return relocation.addend

    def _read_relocations(self, table: Section, patched: Section) -> None:
        for offset, kind, row, *addend in _RELOCATIONS[table.type].iter_unpack(table.content):
            patched.relocations.append(Relocation(offset, kind, self.symbols[row], sum(addend)))
        patched.relocations.sort(key=lambda each: each.offset)
