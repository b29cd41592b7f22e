"""What an ELF file needs from the machine that loads it, and what it offers."""

from __future__ import annotations

import hashlib
import itertools
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from kernelwright.binary.tables import (
    ELF64_LITTLE_ENDIAN,
    ELF_MAGIC,
    DamagedBinaryError,
    Section,
    read_at,
    read_sections,
    read_symbols,
)

_MACHINES = {3: "i686", 21: "ppc64le", 22: "s390x", 62: "x86_64", 183: "aarch64", 243: "riscv64"}
_GPU_MACHINES = {190: "cuda", 224: "amdgpu"}
_EXECUTABLE, _SHARED = 2, 3
_LOCAL, _WEAK = 0, 2
_CODE_SECTIONS = (".text", ".rodata", ".nv_fatbin", "__nv_relfatbin", ".hip_fatbin")
_CHUNK = 1 << 20
_MOST_VERSIONS = 1000


@dataclass(frozen=True)
class Elf:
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
    exported: frozenset[str] = frozenset()


def read_elf(path: Path) -> Elf:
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
        tags, versions = _read_linkage(file, sections)
        symbols = list(read_symbols(file, sections, ".dynsym"))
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
        undefined=frozenset(s.name for s in symbols if not s.defined and s.binding != _WEAK),
        exported=frozenset(s.name for s in symbols if s.defined and s.binding != _LOCAL),
    )


def code_fingerprint(path: Path) -> str:
    """A digest of the code and constants, which neither strip nor patchelf changes."""
    hasher = hashlib.sha256()
    with open(path, "rb") as file:
        if read_at(file, 0, len(ELF64_LITTLE_ENDIAN)) != ELF64_LITTLE_ENDIAN:
            raise DamagedBinaryError(f"{path} is not a 64-bit little-endian ELF file.")
        for section in sorted(read_sections(file)):
            if section.name in _CODE_SECTIONS:
                hasher.update(f"{section.name}:{section.size}:".encode())
                end = section.offset + section.size
                for start in range(section.offset, end, _CHUNK):
                    hasher.update(read_at(file, start, min(_CHUNK, end - start)))
    return hasher.hexdigest()


def _read_linkage(
    file: IO[bytes], sections: list[Section]
) -> tuple[dict[str, list[str]], frozenset[tuple[str, str]]]:
    from elftools.elf.elffile import ELFFile

    tags: dict[str, list[str]] = {"needed": [], "soname": [], "rpath": [], "runpath": []}
    versions: set[tuple[str, str]] = set()
    try:
        elf: Any = ELFFile(file)
        for index, section in enumerate(sections):
            if section.name == ".dynamic":
                for tag in elf.get_section(index).iter_tags():
                    for name in tags.keys() & vars(tag).keys():
                        tags[name].append(getattr(tag, name))
            elif section.name == ".gnu.version_r":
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
