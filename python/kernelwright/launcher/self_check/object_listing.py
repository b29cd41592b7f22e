"""What an object holds, as lines to compare, without what depends on paths or on the layout.

A listing has an entry for each function, variable or table. It gives the bytes, the symbols, and
the target of each relocation.
"""

from __future__ import annotations

import bisect
import itertools
import re
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from kernelwright.files import digest
from kernelwright.launcher.nvcc.fatbin_section import FATBIN_SECTIONS
from kernelwright.launcher.self_check.object_file import ObjectFile, Relocation, Section, Symbol

Listing = dict[str, list[str]]

#: nvcc's module id stands in the names of private symbols. It can end in the name of one of the
#: file's functions, so only the length before it tells where it ends.
_SIZED_ID = re.compile(r"(\d+)((?:_GLOBAL__N_|_INTERNAL)_[0-9a-f]{8}_\w+)")
_STATIC_ID = re.compile(r"__nv_static_(\d+)_(_[0-9a-f]{8}_\w+)")
#: An id starts with a hash and the length of the file's name, which follows.
_ID_HEAD = re.compile(r"_[0-9a-f]{8}_(\d+)_")
#: In other names, and in the string that registers relocatable code, the id runs to the end.
_FINAL_ID = re.compile(
    r"(?:^|(?<=Binary)|(?<=__fatbinwrap)|(?<=_GLOBAL__N_)|(?<=_INTERNAL))_[0-9a-f]{8}_\d+_\w+"
)
#: A launch stub's name holds its kernel's, and so its length depends on the id's.
_STUB_LENGTH = re.compile(r"\d+(?=__device_stub__|__wrapper__device_stub_)")
#: GCC names the function that runs a file's initialisers after the file or its first symbol.
_UNIT_NAME = re.compile(r"(_GLOBAL__sub_[ID](?:[._]\d{5})?)_.*")
#: ptxas names a function's shared variable after its line in the PTX, where comments count too.
_PTX_LINE = re.compile(r"(\$___Z\w+)__\d+$")
#: GCC numbers unnamed types and some private variables through the whole file.
_SERIAL_NUMBER = re.compile(r"\d+\._anon_\d+|(?<=\w)\.\d+(?:\.\d+)?$")
#: A constructor or destructor has two names, and its section takes the one that was needed first.
_BASE_CONSTRUCTOR = re.compile(r"(C|CI|D)2(?=[EIB\d])")
#: These labels start a constant or a function's exception table, which share their sections.
_POOL_LABEL = re.compile(r"\.L(?:C|LSDAC?)\d+")
#: The unwind tables repeat what the code says. Only they refer to the personality routine.
_UNWIND_TABLE, _PERSONALITY = ".eh_frame", re.compile(r"DW\.ref\.__g\w+_personality_v0$")
_ROW_BYTES = 32

_IS_KERNEL = 0x10
_ATTRIBUTE = struct.Struct("<BBH")
_HAS_PAYLOAD, _PARAMETER_BANK, _EXTERNS = 4, 0x0A, 0x0F

_PTX_NOISE = re.compile(
    r"//.*|^\s*\.(?:loc|file)\s.*|^\s*\.section\s+\.debug\w+\s*\{[^}]*\}", re.MULTILINE
)
_PTX_FUNCTION_NUMBER = re.compile(r"(\$L__BB|__local_depot|\$L__func_begin|\$L__func_end)\d+")
_PTX_START = re.compile(r"\.(?:visible|weak|extern|common|entry|func|global|const|shared)\b")
_PTX_NAME = re.compile(r"(?<![.\w])([A-Za-z_$][\w$]*)\s*(?:[\[(=;]|$)")


@dataclass(eq=False)
class _Piece:
    """A section, or one constant of a section that holds many."""

    #: Empty for a piece that is known only by what it holds.
    name: str
    section: Section
    start: int
    end: int
    symbols: list[Symbol] = field(default_factory=list)
    relocations: list[Relocation] = field(default_factory=list)
    exception_tables: list[_Piece] = field(default_factory=list)

    @property
    def entries(self) -> dict[str, list[Symbol]]:
        """The names to list it under, with their symbols. A function has one for each alias."""
        is_function = self.section.name.startswith(".text.") and self.name and self.symbols
        if is_function and all(each.value == self.start for each in self.symbols):
            return {f".text.{fixed_name(each.name)}": [each] for each in self.symbols}
        return {self.name: self.symbols}


class Contents:
    """What an object or a cubin loads. A host object needs a section for each symbol."""

    def __init__(self, file: ObjectFile) -> None:
        self._file = file
        self._pieces_of = {
            index: _split(section)
            for index, section in enumerate(file.sections)
            if _is_compared(section)
        }
        self._named = [
            piece
            for pieces in self._pieces_of.values()
            for piece in pieces
            if piece.name and (piece.end > piece.start or piece.symbols)
        ]
        self._summaries: dict[_Piece, str] = {}
        self._attach_exception_tables()

    def listing(self) -> Listing:
        listing: Listing = {}
        for piece in self._named:
            for name, symbols in piece.entries.items():
                listing.setdefault(name, []).extend(self._lines(piece, symbols))
        for symbol in self._file.symbols:
            if symbol.home < 0 and not symbol.is_local:
                listing[fixed_name(symbol.name)] = [_definition(symbol, 0, with_size=True)]
        return listing

    def functions(self) -> set[str]:
        return {name for piece in self._named if piece.section.is_code for name in piece.entries}

    def spare_aliases(self, absent: set[str]) -> set[str]:
        """Returns those of `absent` that are only a further name of a function which isn't."""
        return {
            name
            for piece in self._named
            if not piece.entries.keys() <= absent
            for name, symbols in piece.entries.items()
            if name in absent and not any(each.is_strong for each in symbols)
        }

    def needed_only_by_unused_functions(self, absent: set[str], unused: set[str]) -> set[str]:
        """Returns `unused`, the static functions among `absent`, and all that these refer to.

        Without optimisation, GCC emits the headers' unused static functions, and what those call.
        """
        waiting = []
        for piece in itertools.chain(*self._pieces_of.values()):
            is_static = piece.symbols and all(symbol.is_local for symbol in piece.symbols)
            is_absent = piece.entries.keys() <= absent or not piece.name
            if (piece.section.is_code and is_static and is_absent) or unused & piece.entries.keys():
                waiting.append(piece)
        reached = set(waiting)
        while waiting:
            piece = waiting.pop()
            targets = [self._target(each, piece.section) for each in piece.relocations]
            for target in filter(None, [*targets, *piece.exception_tables]):
                if target not in reached:
                    reached.add(target)
                    waiting.append(target)
        optional = [each for each in reached if not any(s.is_strong for s in each.symbols)]
        return {name for each in optional for name in each.entries}

    def _attach_exception_tables(self) -> None:
        """A function's unwind entry refers first to the function, and then to its table."""
        for section in self._file.sections:
            function = None
            for relocation in section.relocations if section.name == _UNWIND_TABLE else ():
                target = self._target(relocation, section)
                if target and target.section.is_code:
                    function = target
                elif target and function:
                    function.exception_tables.append(target)

    def _target(self, relocation: Relocation, source: Section) -> _Piece | None:
        pieces = self._pieces_of.get(relocation.symbol.home)
        if not pieces:
            return None
        place = self._file.place_meant_by(relocation, source)
        return pieces[max(0, bisect.bisect_right(pieces, place, key=lambda each: each.start) - 1)]

    def _lines(self, piece: _Piece, symbols: list[Symbol]) -> list[str]:
        section = piece.section
        stored = section.content[piece.start : piece.end]
        content = stored if section.is_code else _with_fixed_strings(stored)
        # A string that holds the module id has another size, and so another alignment.
        has_own_size = content == stored
        lines = [f"flags {section.flags:#x}"] if piece.name or piece.symbols else []
        if has_own_size and piece.end - piece.start == section.size and piece.name:
            lines.append(f"{section.size} bytes, aligned to {section.alignment}")
        lines += sorted(_definition(each, piece.start, has_own_size) for each in symbols)
        lines += [self._reference(each, piece) for each in piece.relocations]
        lines += [f"on exceptions: {self._summary(each)}" for each in piece.exception_tables]
        # The zeros at the end may be padding before the next constant.
        return lines + list(_rows(content.rstrip(b"\0")))

    def _reference(self, relocation: Relocation, piece: _Piece) -> str:
        symbol, addend = relocation.symbol, relocation.addend
        target = self._target(relocation, piece.section)
        if target and symbol.is_local:
            name = target.name or self._summary(target)
            if target.name and target.section.is_code:
                name = _BASE_CONSTRUCTOR.sub(r"\g<1>1", name)
            addend += symbol.value - target.start
        elif symbol.home > 0 and self._file.sections[symbol.home].name in FATBIN_SECTIONS:
            name = "the fatbin"
        else:
            name = f"{fixed_name(symbol.name)} (binding {symbol.binding})"
        place = relocation.offset - piece.start
        return f"{place:#x}: refers to {name}{addend:+} by type {relocation.type}"

    def _summary(self, piece: _Piece) -> str:
        """Stands for a piece without a name: its first bytes, and a digest of all of it."""
        if piece not in self._summaries:
            self._summaries[piece] = "itself"  # It may be part of a cycle.
            content = _with_fixed_strings(piece.section.content[piece.start : piece.end])
            beginning = content.rstrip(b"\0")[:_ROW_BYTES]
            lines = self._lines(piece, piece.symbols[:1])
            self._summaries[piece] = f"{beginning!r}#{digest(*lines)[:16]}"
        return self._summaries[piece]


def cubin_listing(cubin: ObjectFile) -> Listing:
    """Lists the machine code, the data of each memory space, and the kernels' attributes."""
    listing = Contents(cubin).listing()
    listing["the header"] = [f"flags {cubin.flags:#x}"]
    for section in cubin.sections:
        if section.name.startswith(".nv.info"):
            listing[fixed_name(section.name)] = sorted(_attributes(section, cubin.symbols))
    return listing


def kernels_in_cubin(cubin: ObjectFile) -> set[str]:
    kernels = (each for each in cubin.symbols if each.defined and each.other & _IS_KERNEL)
    return {fixed_name(each.name) for each in kernels}


def ptx_listing(ptx: str) -> Listing:
    """Lists each function and variable of PTX text, without comments and line numbers."""
    text = _PTX_FUNCTION_NUMBER.sub(r"\1", fixed_name(_PTX_NOISE.sub("", ptx)))
    listing: Listing = {"the header": []}
    entry, depth = listing["the header"], 0
    for line in filter(None, map(str.strip, text.splitlines())):
        if depth == 0 and _PTX_START.match(line):
            name = _PTX_NAME.search(line.rpartition(") ")[2])
            entry = listing.setdefault(name[1] if name else line, [])
        entry.append(line)
        depth += line.count("{") - line.count("}")
    return listing


def kernels_in_ptx(ptx: str) -> set[str]:
    return set(map(fixed_name, re.findall(r"\.entry\s+([\w$]+)", ptx)))


def fixed_name(text: str) -> str:
    """Removes the parts of names that tell one compile of a source from another."""
    for pattern in (_SIZED_ID, _STATIC_ID):
        while (shorter := pattern.sub(_without_sized_id, text)) != text:
            text = shorter
    text = _STUB_LENGTH.sub("", _FINAL_ID.sub("_PRIVATE", text))
    return _UNIT_NAME.sub(r"\1", _PTX_LINE.sub(r"\1", text))


def _without_sized_id(found: re.Match[str]) -> str:
    digits, rest = found[1], found[2]
    head = _ID_HEAD.search(rest)
    # The first digits may be the end of the name before, as in "3ns134_GLOBAL__N_...".
    for start in reversed(range(len(digits))):
        length = int(digits[start:])
        if head and length > head.end() + int(head[1]):
            return f"{digits[:start]}_PRIVATE{rest[length:]}"
    return found[0]


def _with_fixed_strings(content: bytes) -> bytes:
    """Kernels are registered, and types are known at run time, by their names."""
    if b"_" not in content or not re.fullmatch(rb"[\w*$][\w*$\0]*", content):
        return content
    return fixed_name(content.decode()).encode()


def _is_compared(section: Section) -> bool:
    is_unwinding = section.name == _UNWIND_TABLE or _PERSONALITY.search(section.name)
    return section.is_loaded and not is_unwinding and section.name not in FATBIN_SECTIONS


def _split(section: Section) -> list[_Piece]:
    """Divides a section at its constants. Any other section stays whole, as its order may count."""
    symbols = [each for each in section.symbols if each.names_something]
    names = {each.value: "" for each in section.symbols if _POOL_LABEL.fullmatch(each.name)}
    first_constant = min(names, default=None)
    if first_constant is not None:
        names |= {each.value: each.name for each in symbols if each.value > first_constant}
    starts = sorted({0, *names})
    pieces = []
    for start, end in zip(starts, [*starts[1:], section.size], strict=True):
        pieces.append(_Piece(fixed_name(names.get(start, section.name)), section, start, end))
    for symbol in symbols:
        pieces[bisect.bisect_right(starts, symbol.value) - 1].symbols.append(symbol)
    for relocation in section.relocations:
        pieces[bisect.bisect_right(starts, relocation.offset) - 1].relocations.append(relocation)
    for piece in pieces:
        is_named_after_symbol = any(piece.name.endswith(fixed_name(s.name)) for s in piece.symbols)
        if is_named_after_symbol and all(map(_has_serial_number, piece.symbols)):
            piece.name = ""
    return pieces


def _has_serial_number(symbol: Symbol) -> bool:
    return symbol.is_local and _SERIAL_NUMBER.search(symbol.name) is not None


def _definition(symbol: Symbol, start: int, with_size: bool) -> str:
    name = "a private symbol" if _has_serial_number(symbol) else fixed_name(symbol.name)
    size = f", {symbol.size} bytes" if with_size else ""
    kind = f"binding {symbol.binding}, type {symbol.type}, visibility {symbol.other}"
    return f"{symbol.value - start:#x}: defines {name} ({kind}{size})"


def _rows(content: bytes) -> Iterable[str]:
    for start in range(0, len(content), _ROW_BYTES):
        yield f"{start:#x}: {content[start : start + _ROW_BYTES].hex(' ', -4)}"


def _attributes(section: Section, symbols: list[Symbol]) -> Iterator[str]:
    """Reads launch bounds, parameters, registers and the like, with symbols by name."""
    position = 0
    while position < len(section.content):
        form, code, value = _ATTRIBUTE.unpack_from(section.content, position)
        position += _ATTRIBUTE.size
        if form != _HAS_PAYLOAD:
            yield f"attribute {code:#x}: {value}"
            continue
        payload = section.content[position : position + value]
        position += value
        # In the section for the whole file, each attribute starts with its function.
        starts_with_symbol = code == _PARAMETER_BANK or (section.name == ".nv.info" and value == 8)
        symbol_bytes = value if code == _EXTERNS else 4 * starts_with_symbol
        rows = struct.iter_unpack("<I", payload[:symbol_bytes])
        names = [fixed_name(symbols[row].name) for (row,) in rows]
        yield " ".join([f"attribute {code:#x}:", *names, payload[symbol_bytes:].hex(" ", -4)])
