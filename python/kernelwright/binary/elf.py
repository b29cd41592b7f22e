"""What an ELF file needs from the machine that loads it, and what it offers."""

import hashlib
import itertools
import re
import struct
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

from kernelwright.binary.tables import (
    ELF64_LITTLE_ENDIAN,
    ELF_MAGIC,
    DamagedBinaryError,
    Section,
    Symbol,
    read_at,
    read_chunks,
    read_sections,
    read_symbols,
    section_named,
)

_MACHINES = {3: "i686", 21: "ppc64le", 22: "s390x", 62: "x86_64", 183: "aarch64", 243: "riscv64"}
_GPU_MACHINES = {190: "cuda", 224: "amdgpu"}
_EXECUTABLE, _SHARED = 2, 3
_LOCAL, _WEAK = 0, 2
_NO_BITS = 8
_CODE_SECTIONS = (".text", ".rodata", ".nv_fatbin", "__nv_relfatbin", ".hip_fatbin")
_FUNCTIONS = (2, 10)  # plain, and chosen at load time
_MOST_VERSIONS = _MOST_TAGS = 1000
_LONGEST_NAME = 1 << 16
_MANGLED = re.compile(rb"_Z[\w$.]+")
#: The function through which Python enters a module starts so. The last two are new in 3.15.
MODULE_ENTRIES = ("PyInit_", "PyInitU_", "PyModExport_", "PyModExportU_")


@dataclass(frozen=True)
class Elf:
    """The linkage of one ELF file: its machine, its libraries and its dynamic symbols."""

    path: Path
    #: As in a platform tag, such as "x86_64".
    machine: str
    #: A program or shared library for a CPU, as opposed to an object file or a cubin.
    is_linked: bool
    is_program: bool = False
    sections: tuple[Section, ...] = ()
    soname: str | None = None
    needed: tuple[str, ...] = ()
    run_paths: tuple[str, ...] = ()
    #: Pairs such as ("libc.so.6", "GLIBC_2.28").
    versions: frozenset[tuple[str, str]] = frozenset()
    #: Symbols that must be found for it to load, so not the weak ones.
    undefined: frozenset[str] = frozenset()
    #: Those of them that are bound to a library by a version, such as memcpy@GLIBC_2.14.
    versioned: frozenset[str] = frozenset()
    exported: frozenset[str] = frozenset()
    #: The ELF type of each export that is not a function.
    data_types: Mapping[str, int] = field(default_factory=dict)


def read_elf(path: Path) -> Elf:
    """Read a file's linkage. Of a 32-bit or big-endian file, only the header is read."""
    with path.open("rb") as file:
        head = read_at(file, 0, 20)
        if not head.startswith(ELF_MAGIC):
            raise DamagedBinaryError("it is not an ELF file")
        kind, number = struct.unpack_from("<HH" if head[5] == 1 else ">HH", head, 16)
        machine = (_MACHINES | _GPU_MACHINES).get(number, f"machine {number}")
        linked = kind in (_EXECUTABLE, _SHARED) and number not in _GPU_MACHINES
        if not head.startswith(ELF64_LITTLE_ENDIAN):
            return Elf(path, machine, linked)
        sections = read_sections(file)
        if not linked:
            return Elf(path, machine, linked, sections=tuple(sections))
        if not sections:
            raise DamagedBinaryError("it has no section table")
        for section in sections:
            if section.name in _CODE_SECTIONS and section.type != _NO_BITS:
                read_at(file, section.offset + section.size, 0)  # raises if it is cut short
        tags, versions = _read_linkage(file, sections)
        symbols = [each for each in read_symbols(file, sections, ".dynsym") if each.name]
        undefined = [each for each in symbols if not each.defined and each.binding != _WEAK]
        versioned = _versioned(file, sections, undefined)
    exported = [each for each in symbols if each.defined and each.binding != _LOCAL]
    soname = next(iter(tags["soname"]), None)
    has_interpreter = any(section.name == ".interp" for section in sections)
    return Elf(
        path,
        machine,
        linked,
        is_program=kind == _EXECUTABLE or (has_interpreter and not soname),
        sections=tuple(sections),
        soname=soname,
        needed=tuple(tags["needed"]),
        run_paths=tuple(
            entry for text in tags["rpath"] + tags["runpath"] if text for entry in text.split(":")
        ),
        versions=versions,
        undefined=frozenset(each.name for each in undefined),
        versioned=versioned,
        exported=frozenset(each.name for each in exported),
        data_types={each.name: each.type for each in exported if each.type not in _FUNCTIONS},
    )


def texts_among(elf: Elf, texts: Iterable[str]) -> set[str]:
    """Return those of `texts` that occur in the file's read-only data.

    Each text is searched for in turn, so this suits only a few.
    """
    wanted = [text.encode() for text in texts]
    chunks = _constants(elf, max(map(len, wanted)))
    return {text.decode() for chunk in chunks for text in wanted if text in chunk}


def mangled_among(elf: Elf, names: Iterable[str]) -> set[str]:
    """Return those of the mangled C++ `names` that occur in the file's read-only data.

    One pass finds them all, so this suits any number.
    """
    wanted = {name.encode() for name in names}
    found = (wanted.intersection(_MANGLED.findall(each)) for each in _constants(elf, _LONGEST_NAME))
    return {name.decode() for names in found for name in names}


def code_fingerprint(path: Path) -> str:
    """Return a digest of a binary's code and constants, which strip and patchelf don't change."""
    hasher = hashlib.sha256()
    with open(path, "rb") as file:
        if read_at(file, 0, len(ELF64_LITTLE_ENDIAN)) != ELF64_LITTLE_ENDIAN:
            raise DamagedBinaryError(f"{path} is not a 64-bit little-endian ELF file.")
        for section in sorted(read_sections(file), key=lambda each: each.name):
            if section.name in _CODE_SECTIONS:
                hasher.update(f"{section.name}:{section.size}:".encode())
                for chunk in read_chunks(file, section):
                    hasher.update(chunk)
    return hasher.hexdigest()


def _constants(elf: Elf, overlap: int) -> Iterator[bytes]:
    section = section_named(elf.sections, ".rodata")
    if section and section.type != _NO_BITS:
        with elf.path.open("rb") as file:
            yield from read_chunks(file, section, overlap)


def _versioned(file: IO[bytes], sections: list[Section], symbols: list[Symbol]) -> frozenset[str]:
    """Return the names of those `symbols` that ask for a symbol version."""
    section = section_named(sections, ".gnu.version")
    table = read_at(file, section.offset, section.size) if section else b""
    numbers = ((each.name, table[2 * each.row : 2 * each.row + 2]) for each in symbols)
    # 0 and 1 stand for no version.
    return frozenset(name for name, number in numbers if int.from_bytes(number, "little") > 1)


def _read_linkage(
    file: IO[bytes], sections: list[Section]
) -> tuple[dict[str, list[str]], frozenset[tuple[str, str]]]:
    """Return the dynamic section's text entries by tag, and the symbol versions needed."""
    from elftools.elf.elffile import ELFFile

    tags: dict[str, list[str]] = {"needed": [], "soname": [], "rpath": [], "runpath": []}
    versions: set[tuple[str, str]] = set()
    try:
        elf: Any = ELFFile(file)
        indexes = {section.name: index for index, section in enumerate(sections)}
        for section, index in indexes.items():
            if section == ".dynamic":
                for tag in itertools.islice(elf.get_section(index).iter_tags(), _MOST_TAGS):
                    for name in tags.keys() & vars(tag).keys():
                        tags[name].append(getattr(tag, name))
            elif section == ".gnu.version_r":
                pairs = (
                    (library.name, version.name)
                    for library, wanted in elf.get_section(index).iter_versions()
                    for version in wanted
                )
                # A damaged count would have pyelftools go round for hours.
                versions.update(itertools.islice(pairs, _MOST_VERSIONS))
                if next(pairs, None):
                    raise ValueError(f"it lists over {_MOST_VERSIONS} symbol versions")
    except Exception as error:  # pyelftools lets many kinds through on bad input
        raise DamagedBinaryError(f"its dynamic section can't be read ({error})") from None
    return tags, frozenset(versions)
