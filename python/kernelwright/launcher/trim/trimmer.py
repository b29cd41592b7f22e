"""Write a preprocessed translation unit again, without its dead library declarations."""

import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from kernelwright.launcher.cache.store import Store
from kernelwright.launcher.trim import bodies, lexing
from kernelwright.launcher.trim.declaration import Kind
from kernelwright.launcher.trim.interference import ProjectCode
from kernelwright.launcher.trim.likely import likely_used
from kernelwright.launcher.trim.lookup import Mentions
from kernelwright.launcher.trim.reach import Closure
from kernelwright.launcher.trim.remnant import Remnant
from kernelwright.launcher.trim.splitting import SplitMemory, Stretch, stretches_of
from kernelwright.launcher.trim.symbol_table import Declaration, SymbolTable

_MARKER = re.compile(rb'# (\d+) (".*)')
_ALLOWING_UNUSED_PARAMETERS = b"""
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wunused-parameter"%s
#pragma GCC diagnostic pop"""


class Trimmed(NamedTuple):
    text: bytes
    #: The files of which something is left.
    live_files: set[str]


class Trimmer:
    """Serves all passes over one source, which have most of their text in common."""

    def __init__(
        self,
        libraries: Sequence[str],
        system: Sequence[str],
        store: Store | None = None,
        vendors: Sequence[str] = (),
    ) -> None:
        """Each path is the start of others, and so a folder ends in a slash.

        `system` is where the compiler's and the toolkit's own headers are. They are read as the
        project's are, but apart from them. `store` saves time, and never changes a result.
        `vendors` have further headers that are not the project's own.
        """
        self._libraries = tuple(map(os.fsencode, libraries))
        self._system = tuple(map(os.fsencode, system))
        self._vendors = (*self._system, *map(os.fsencode, vendors))
        self._memory = SplitMemory(store, libraries)
        self._remnant = functools.cache(Remnant)
        self._code_only = functools.cache(lexing.code_only)
        self._mentions_of = functools.cache(Mentions.of)
        #: The declarations that got traps in the last host pass.
        self._trapped: set[bytes] = set()

    def trim(self, text: bytes, *, loose: bool = False, for_device: bool = False) -> Trimmed:
        """Trim one pass. With `loose`, each declaration that is kept is kept whole.

        A device pass that follows a host pass also empties what that one trapped. So its result
        may only be used if the host pass's result compiles.

        Raises NotUnderstood if the text can't be cut safely, or Interference if it mustn't be.
        """
        table, project, system = self._read(lexing.protect_raw_strings(text))
        self._memory.save()

        def remnant_of(declaration: Declaration, by: bodies.Replacement | None = None) -> Remnant:
            if loose or declaration in table.initialisers:
                return self._remnant(declaration.text, declaration.shape, False, None)
            return self._remnant(declaration.text, declaration.shape, True, by)

        def remnant_for_device(declaration: Declaration) -> Remnant:
            return remnant_of(declaration, self._device_bodies(declaration))

        def remnant_for_host(declaration: Declaration) -> Remnant:
            return remnant_of(declaration, None if declaration in likely else bodies.TRAP)

        if loose or for_device:
            kept = Closure(table, project, system, remnant_for_device).texts()
        else:
            likely = likely_used(table, project, system, remnant_of)
            kept = Closure(table, project, system, remnant_for_host).texts()
        if not for_device:
            self._trapped = {each.text for each in kept if bodies.has_trap(kept[each])}
            # Another namespace may have the same text, and use it.
            self._trapped -= {each.text for each in kept if not bodies.has_trap(kept[each])}
        live = {each.stretch.file for each in kept}
        live.update(stretch.file for stretch, pieces in table.contents if pieces is None)
        text = lexing.restore_raw_strings(b"".join(_write(table, kept)))
        return Trimmed(text, set(map(os.fsdecode, live)))

    def _device_bodies(self, declaration: Declaration) -> bodies.Replacement | None:
        if declaration.text in self._trapped:
            return bodies.EMPTY_EVERYWHERE
        if bodies.HOST_HEADER.fullmatch(declaration.stretch.file, len(declaration.library)):
            return bodies.EMPTY
        return None

    def _read(self, text: bytes) -> tuple[SymbolTable, Mentions, Mentions]:
        """Index the libraries' declarations, and gather what all other text mentions."""
        table = SymbolTable()
        own = ProjectCode(table)
        project: list[bytes] = []
        system: list[bytes] = []
        open_braces = 0
        for stretch in stretches_of(text):
            # A library file that is included between the braces of other text is part of that text.
            # So is one whose code may find the project's declarations.
            is_library = stretch.file.startswith(self._libraries)
            if is_library and open_braces == 0 and not own.changes_lookup():
                library = next(filter(stretch.file.startswith, self._libraries))
                table.add_pieces(stretch, self._memory.split(stretch.text), library)
                continue
            code = self._code_only(stretch.text)
            open_braces += code.count(b"{") - code.count(b"}")
            table.add_whole(stretch, code)
            if not is_library and not stretch.file.startswith(self._vendors):
                own.add(code)
            elif not is_library and b"/c++/" not in stretch.file and b"namespace" not in code:
                own.add_c_header(code)
            codes = system if stretch.file.startswith(self._system) else project
            codes.append(lexing.with_pragmas(code, stretch.text))
            if table.namespace:
                codes.append(b"namespace %s {" % b" ".join(table.namespace))
        table.finish()
        own.refuse_interference()
        if own.tests_completeness():
            project.append(b"PyObject;")  # If torch alone names it, it would stay incomplete.
        return table, self._mentions_in(project), self._mentions_in(system)

    def _mentions_in(self, codes: list[bytes]) -> Mentions:
        """Read the codes as one text, but in parts that the next pass will find again.

        No mention spans a semicolon or a brace, so a part may end at one.
        """
        parts, unended = [], []
        for code in codes:
            unended.append(code)
            if code.rstrip().endswith((b";", b"{", b"}")):
                parts.append(b" ".join(unended))
                unended = []
        return Mentions.of_all([*map(self._mentions_of, {*parts, b" ".join(unended)})])


def _write(table: SymbolTable, kept: Mapping[Declaration, bytes]) -> Iterator[bytes]:
    """Put the unit together again, from the declarations that are kept."""
    blocks = _Blocks()
    for stretch, declarations in table.contents:
        if declarations is None:
            if not stretch.file:
                yield stretch.text
            elif not _is_blank(stretch.text):
                yield from blocks.flush()
                yield b'\n# %d "%s"%s%s' % stretch
            continue
        for declaration in declarations:
            kind = declaration.shape.kind
            if kind is Kind.OPEN:
                yield from blocks.open(declaration.text)
            elif kind is Kind.CLOSE:
                yield from blocks.close()
            elif kind is Kind.PRAGMA and b" diagnostic " in declaration.text:
                yield b"\n" + declaration.text
            elif declaration in kept:
                yield from blocks.flush()
                text = _marker_at(stretch, declaration.start) + kept[declaration]
                yield _ALLOWING_UNUSED_PARAMETERS % text if bodies.has_trap(text) else text
    yield b"\n"


class _Blocks:
    """Opens a block once something is written into it, and a namespace also the first time.

    Empty `extern "C"` blocks would make the text differ between Pythons.
    """

    def __init__(self) -> None:
        self._open: list[bytes] = []
        self._written = 0
        self._seen: set[tuple[bytes, ...]] = {()}

    def open(self, opening: bytes) -> Iterator[bytes]:
        self._open.append(b" ".join(_MARKER.sub(b"", opening).split()))
        namespaces = tuple(each for each in self._open if not each.startswith(b"extern"))
        if namespaces not in self._seen:
            self._seen.add(namespaces)
            yield from self.flush()

    def close(self) -> Iterator[bytes]:
        self._open.pop()
        if self._written > len(self._open):
            self._written -= 1
            yield b"\n}"

    def flush(self) -> Iterator[bytes]:
        for opening in self._open[self._written :]:
            yield b"\n" + opening
        self._written = len(self._open)


def _marker_at(stretch: Stretch, offset: int) -> bytes:
    """A line marker that puts what follows where it stood."""
    start = stretch.text.rfind(b"\n# ", 0, offset)
    found = _MARKER.match(stretch.text, start + 1) if start >= 0 else None
    if found:
        line, place, after = int(found[1]), found[2], found.end()
    else:
        line, place, after = stretch.line, b'"%s"%s' % (stretch.file, stretch.flags), 0
    return b"\n# %d %s\n" % (line + stretch.text.count(b"\n", after, offset) - 1, place)


def _is_blank(text: bytes) -> bool:
    return len(text) < 4096 and not _MARKER.sub(b"", text).strip()
