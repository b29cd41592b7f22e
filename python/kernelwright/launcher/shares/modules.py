"""A PTX module as its declarations and functions, and the one text that those are written as.

cicc numbers labels, calls, files and the names of inlined functions through the whole module. Here
each function is held without those numbers, so that it is the same in whichever module it stands.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from kernelwright.launcher.shares import MustBeWhole

_FUNCTION_START = re.compile(
    rb"\n\.(?:visible \.|weak \.)?(?:entry|func) +(?:\([^()]*\) )?([\w$]+)\("
)
_PREAMBLE = re.compile(rb".*?\n\.address_size \d+\n\n", re.DOTALL)
_STATEMENT = re.compile(rb"[^;]*;\n")
_IDLE_LINE = re.compile(
    rb"\n(?:// \S+ has been demoted(?=\n)|\t// \.(?:globl|weak)\t\S+(?=\n)"
    rb"|(?=\n\t(?:\.file\t|\}\n\Z)))"
)
_TABLES_START = re.compile(rb"\n\}\n(?=\t\.(?:file|section)\t)")
_FILE = re.compile(rb"\t\.file\t(\d+) (.*)\n")
_STRING = re.compile(rb"\$L__info_string(\d+):\n((?:\.b8 .*\n)+)")
# Patterns that begin with plain text are far faster, and a module can have 100 MB.
_LOCAL_NAMES = {
    name: re.compile(re.escape(name) + rb"\d+") for name in (b"$L__BB", b"__local_depot")
}
_CALL_NUMBER = re.compile(rb" // callseq (\d+)")
_POSITION = re.compile(rb"\t\.loc\t[^\n]*")
_POSITION_PARTS = re.compile(
    rb"\t\.loc\t(\d+)( \d+ \d+)"
    rb"(?:, function_name \$L__info_string(\d+), inlined_at (\d+)( \d+ \d+))?"
)
#: These are numbered through the module too, in ways that no share shows.
_OTHER_NUMBERED = (rb"\$L__(?!BB|info_string)", rb"prototype_\d", rb"__T\d")


class Function(NamedTuple):
    text: bytes
    #: The tables to which its `.loc` lines refer, by number.
    files: Mapping[bytes, bytes]
    strings: Mapping[bytes, bytes]


class Module(NamedTuple):
    preamble: bytes
    declarations: list[bytes]
    functions: dict[bytes, Function]


def tidied(ptx: bytes) -> bytes:
    """The PTX without the comments and blank lines that depend on more than its content.

    They would reach the wheel, as shipped PTX and line information keep the count of lines.
    """
    return _IDLE_LINE.sub(b"", ptx).rstrip(b"\n") + b"\n"


def read_module(ptx: bytes) -> Module:
    """Raises MustBeWhole for a module that `write_module` would not give back."""
    ptx = tidied(ptx)
    tables = _TABLES_START.search(ptx)
    end = tables.end() if tables else len(ptx)
    files, strings = dict(_FILE.findall(ptx, end)), dict(_STRING.findall(ptx, end))
    starts = list(_FUNCTION_START.finditer(ptx, 0, end))
    preamble = _PREAMBLE.match(ptx)
    if not (preamble and starts):
        raise MustBeWhole("it has no kernels")
    offsets = [*(each.start() + 1 for each in starts), end]
    functions = {
        start[1]: Function(ptx[offsets[index] : offsets[index + 1]], files, strings)
        for index, start in enumerate(starts)
    }
    declarations = _STATEMENT.findall(ptx, preamble.end(), offsets[0])
    module = Module(preamble[0], declarations, functions)
    if any(re.compile(each).search(ptx, 0, end) for each in _OTHER_NUMBERED):
        raise MustBeWhole("its PTX has names that are numbered through the whole source")
    if write_module(module) != ptx:
        raise MustBeWhole("its PTX is not understood")
    return module


def write_module(module: Module) -> bytes:
    numbering = _Numbering()
    functions = numbering.texts_of(module.functions.values())
    return b"".join([module.preamble, *module.declarations, b"\n", *functions, numbering.tables()])


def are_equal(first: Function, second: Function) -> bool:
    one, other = (write_module(Module(b"", [], {b"": each})) for each in (first, second))
    return one == other


class _Numbering:
    """Gives out numbers as cicc does: in the order of first use."""

    def __init__(self) -> None:
        self._files: dict[bytes, int] = {}
        self._strings: dict[bytes, int] = {}
        self._calls = 0
        #: The new form of each `.loc` line, for each module's tables.
        self._positions: dict[int, dict[bytes, bytes]] = {}

    def texts_of(self, functions: Iterable[Function]) -> list[bytes]:
        texts = []
        for number, function in enumerate(functions):
            text = function.text
            for name, numbered in _LOCAL_NAMES.items():
                text = numbered.sub(b"%s%d" % (name, number), text)
            texts.append(_POSITION.sub(self._position_in(function), self._with_calls(text)))
        return texts

    def tables(self) -> bytes:
        lines = [b"\t.file\t%d %s\n" % (number, name) for name, number in self._files.items()]
        if self._strings:
            lines.append(b"\t.section\t.debug_str\n\t{\n")
            lines += [b"$L__info_string%d:\n%s" % (n, text) for text, n in self._strings.items()]
            lines.append(b"\t}\n")
        return b"".join(lines)

    def _with_calls(self, text: bytes) -> bytes:
        numbers = sorted({int(each) for each in _CALL_NUMBER.findall(text)})
        if not numbers:
            return text
        shift = self._calls - numbers[0]
        self._calls += len(numbers)
        return _CALL_NUMBER.sub(lambda found: b" // callseq %d" % (int(found[1]) + shift), text)

    def _position_in(self, function: Function) -> Callable[[re.Match[bytes]], bytes]:
        known = self._positions.setdefault(id(function.files), {})

        def file(old: bytes) -> int:
            return self._files.setdefault(function.files.get(old, b""), len(self._files) + 1)

        def renumbered(line: bytes) -> bytes:
            parts = _POSITION_PARTS.fullmatch(line)
            if parts is None:
                raise MustBeWhole("its line information is not understood")
            own_file, place, name, outer_file, outer_place = parts.groups()
            outer = b""
            if name:
                string = self._strings.setdefault(
                    function.strings.get(name, b""), len(self._strings)
                )
                outer = b", function_name $L__info_string%d, inlined_at %d%s"
                outer %= (string, file(outer_file), outer_place)
            return b"\t.loc\t%d%s%s" % (file(own_file), place, outer)

        def replace(found: re.Match[bytes]) -> bytes:
            return known.get(found[0]) or known.setdefault(found[0], renumbered(found[0]))

        return replace
