"""Libraries that hold only another's symbols, and serve the linker in its place."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kernelwright import process
from kernelwright.environment import Environment
from kernelwright.files import write_atomically
from kernelwright.ownership import scratch_folder
from kernelwright.wheel.libraries import is_within

#: ELF's types of symbols.
_NO_TYPE, _OBJECT, FUNCTION, _THREAD_LOCAL = 0, 1, 2, 6
_TYPES = {"STT_NOTYPE": _NO_TYPE, "STT_OBJECT": _OBJECT, "STT_TLS": _THREAD_LOCAL}
_VERSION_INDEX = 0x7FFF


class Export(NamedTuple):
    name: str
    kind: int
    #: A program that uses a variable gets a copy of this size.
    size: int = 0
    version: str = ""


def write_stub(
    path: Path,
    soname: str,
    exports: Iterable[Export],
    cc: Sequence[str],
    env: Environment,
    needed: Sequence[Path] = (),
) -> None:
    """Write a library with these exports and no code, for the platform that `cc` compiles for."""
    lines = ['.section .note.GNU-stack,"",%progbits']
    by_version: dict[str, list[str]] = {}
    for name, kind, size, version in sorted(exports):
        # Those without a type, such as _end, are the linker's own.
        if kind == _NO_TYPE or not re.fullmatch(r"[\w.$]+", name, re.ASCII):
            continue
        section, word = (".text", "function") if kind == FUNCTION else (".bss", "object")
        if kind == _THREAD_LOCAL:
            section, word = '.section .tbss,"awT",%nobits', "tls_object"
        lines.append(f"{section}; .balign 32; .globl {name}; .type {name},%{word}")
        lines.append(f".size {name},{size}; {name}: .zero {size or 4}")
        if version:
            by_version.setdefault(version, []).append(f"{name};")
    with scratch_folder(path.parent, "stub-") as scratch:
        source, versions = scratch / f"{path.name}.s", scratch / "versions"
        write_atomically(source, "\n".join([*lines, ""]))
        command = [*cc, "-shared", "-nostdlib", "-s", f"-Wl,-soname,{soname}", source.name]
        if by_version:
            blocks = [f"{version} {{ {' '.join(its)} }};" for version, its in by_version.items()]
            write_atomically(versions, "\n".join(blocks))
            command.append(f"-Wl,--version-script={versions.name}")
        linked: process.Command = [*command, "-Wl,--no-as-needed", *needed, "-o", path]
        process.capture(linked, env=env.variables, cwd=scratch)


def exports_within(library: Path, platform_tag: str) -> list[Export]:
    """Return what the library exported when it was as old as a manylinux tag allows."""
    from elftools.elf.elffile import ELFFile

    with library.open("rb") as file:
        section: Any = ELFFile(file).get_section_by_name
        definitions = section(".gnu.version_d").iter_versions()
        versions = {each["vd_ndx"]: next(names).name for each, names in definitions}
        allowed = {index for index, name in versions.items() if is_within(name, platform_tag)}
        rows = zip(
            section(".dynsym").iter_symbols(), section(".gnu.version").iter_symbols(), strict=True
        )
        found: dict[str, tuple[int, Export]] = {}
        for symbol, row in rows:
            index = row["ndx"] & _VERSION_INDEX if isinstance(row["ndx"], int) else 0
            if index in allowed and isinstance(symbol["st_shndx"], int):
                kind = _TYPES.get(symbol["st_info"]["type"], FUNCTION)
                size = 0 if kind == FUNCTION else symbol["st_size"]
                export = (index, Export(symbol.name, kind, size, versions[index]))
                # Versions are listed oldest first, and a symbol may have several.
                found[symbol.name] = max(export, found.get(symbol.name, export))
    return [export for _, export in found.values()]
