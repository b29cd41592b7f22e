"""Compile the small libraries that a combined wheel adds: its loaders and its shared kernels."""

import posixpath
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from kernelwright import process
from kernelwright.binary.elf import MODULE_ENTRIES
from kernelwright.binary.fatbin import FATBINS
from kernelwright.binary.tables import read_sections, read_symbols
from kernelwright.combine.layout import Build, Layout, advice
from kernelwright.environment import Environment
from kernelwright.toolchain.host import HostCompiler
from kernelwright.versions import Release
from kernelwright.wheel.archive import installed_name

_HERE = Path(__file__).parent
_COMPILE = ("-O2", "-fPIC", f"-I{_HERE}")
_LINK = ("-shared", "-s", "-Wl,-z,noexecstack", "-Wl,--build-id=none")
# The loader counts its symbols by the older hash table, and writes to pages that hold no code.
# Python keeps pointers to its functions, so it is never unloaded.
_LINK_LOADER = ("-Wl,--hash-style=both", "-Wl,-z,separate-code", "-Wl,-z,nodelete", "-ldl")
_PLAIN_SYMBOL = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_FROM_THE_LINKER = {"_init", "_fini", "_edata", "_end", "__bss_start"}


class LoaderCompiler:
    def __init__(self, host: HostCompiler, folder: Path, env: Environment) -> None:
        self._host, self._folder = host, folder
        # The linker would write LD_RUN_PATH into each library.
        self._variables = {k: v for k, v in env.variables.items() if k != "LD_RUN_PATH"}
        self._count = 0
        self._run("-c", _HERE / "loader.c", "-o", "loader.o")
        with (folder / "loader.o").open("rb") as file:
            symbols = read_symbols(file, read_sections(file), ".symtab")
            self._reserved = {each.name for each in symbols if each.binding} | _FROM_THE_LINKER

    def kernels(self, content: Path, symbol: str) -> Path:
        """Make a library of `content`, in the section where cuobjdump and `verify` look."""
        lines = [
            f'.section {FATBINS},"a"',
            ".balign 64",
            f".globl {symbol}",
            f".type {symbol}, %object",
            f"{symbol}:",
            f".incbin {_c_text(str(content))}",
        ]
        return self._link("s", lines, "-nostdlib")

    def loader(
        self, member: str, exports: Iterable[str], layout: Layout, name: str, version: str
    ) -> Path:
        """Make the library that stands in for `member`, and offers its `exports`."""
        rows = [f"    {{{', '.join(_row(each, member, layout))}}}," for each in layout.builds]
        lines = [
            '#include "loader.h"',
            f"const char kernelwright_wheel[] = {_c_text(f'{name} {version}')};",
            f"const char kernelwright_advice[] = {_c_text(advice(name, layout.records))};",
            "const struct build kernelwright_builds[] = {",
            *rows,
            "    {0},",
            "};",
        ]
        symbols = sorted(set(filter(_PLAIN_SYMBOL.fullmatch, exports)) - self._reserved)
        lines.append("void kernelwright_unforwarded(void) { kernelwright_abort(); }")
        for each in symbols:
            if each.startswith(MODULE_ENTRIES):
                lines.append(f"void *{each}(void) {{ return kernelwright_init_module(__func__); }}")
            else:
                lines.append(f'__asm__(".globl {each}; .set {each}, kernelwright_unforwarded");')
        return self._link("c", lines, "loader.o", *_LINK_LOADER)

    def _link(self, suffix: str, lines: Sequence[str], *more: str) -> Path:
        self._count += 1
        source, library = f"generated.{suffix}", f"generated-{self._count}.so"
        (self._folder / source).write_text("\n".join(lines) + "\n")
        self._run(*_LINK, source, *more, "-o", library)
        return self._folder / library

    def _run(self, *arguments: str | Path) -> None:
        command = [*self._host.cc, *_COMPILE, *arguments]
        process.capture(command, env=self._variables, cwd=self._folder)


def _row(build: Build, member: str, layout: Layout) -> list[str]:
    """The fields of a `struct build`."""
    record, stored = build.record, build.libraries.get(member)
    is_stable = record.torch_abi == "stable"
    torch = Release.of(record.stable_abi or record.torch)
    cuda = Release.of(record.cuda) if record.backend == "cuda" else Release(0, 0)
    abi = -1 if is_stable or record.cxx11_abi is None else int(record.cxx11_abi)
    library = _path_from(member, stored.file) if stored else ""
    kernels = _path_from(member, layout.kernels) if layout.kernels else ""
    numbers = map(str, (*torch, int(is_stable), *cuda, abi))
    return [_c_text(record.label), *numbers, _c_text(library), _c_text(kernels)]


def _path_from(member: str, other: str) -> str:
    """The way from one member's folder to another member, once both are installed."""
    folder = posixpath.dirname(f"/{installed_name(member)}")
    return posixpath.relpath(f"/{installed_name(other)}", folder)


def _c_text(text: str) -> str:
    """A string literal for C or the assembler, in which no character has a meaning."""
    spelled = (
        chr(byte) if bytes([byte]).isalnum() else f"\\{byte:03o}"
        for byte in text.encode("utf-8", "surrogateescape")
    )
    return f'"{"".join(spelled)}"'
