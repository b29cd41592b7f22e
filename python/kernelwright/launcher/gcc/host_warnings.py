"""Tell when GCC would warn differently about preprocessed text than about the source itself.

Preprocessed text no longer shows which tokens came from a macro, or how a line was spaced. Where
that could change a warning, the source is compiled from its own file.
"""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kernelwright.launcher.dependency_files import content_of
from kernelwright.launcher.prefix_map import marker_path

#: Distributions put these two among Python's own flags. Library headers never cause them.
_HARMLESS_ERRORS = {"-Werror=format-security", "-Werror=implicit-function-declaration"}
_STRICT_FLAGS = (
    *("-Werror", "-pedantic-errors", "--promote_warnings", "--diag_error"),
    *("-fno-exceptions", "-fno-rtti"),
)
_LAYOUT_WARNINGS = ("-Wall", "-Wmisleading-indentation", "-Wmultistatement-macros")

_MARKER = re.compile(rb'^# (\d+) "(.*)"([ \d]*)\n', re.MULTILINE)
_LOCATED_MESSAGE = re.compile(r"^(.+?):(\d+):(?:\d+:)? (?:warning|error): ", re.MULTILINE)
_TOKEN = re.compile(rb""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|\w+|\S""")
_GUARDS = (b"if", b"else", b"for", b"while")
_BEFORE_BLOCK = (b"{", b"switch", b"try", *_GUARDS)
_OPENING, _CLOSING = (b"(", b"[", b"{"), (b")", b"]", b"}")

#: The preprocessed lines of each file, by their number in it.
OwnLines = dict[str, dict[int, bytes]]


class _Token(NamedTuple):
    text: bytes
    line: int
    #: Of the first token on its line.
    indent: int


def may_fail_in_unused_code(words: Iterable[str]) -> bool:
    """Tell whether these flags make errors of things that a library's unused code may have."""
    return any(word.startswith(_STRICT_FLAGS) for word in set(words) - _HARMLESS_ERRORS)


def own_lines(text: bytes, foreign: tuple[str, ...]) -> OwnLines:
    """The lines of preprocessed text that come from files whose paths don't start as `foreign`."""
    lines: OwnLines = {}
    fields = iter(_MARKER.split(text)[1:])
    for first, name, _, stretch in zip(fields, fields, fields, fields, strict=True):
        path = marker_path(name)
        if path.startswith(foreign) or stretch.isspace():
            continue
        of_file = lines.setdefault(path, {})
        for number, line in enumerate(stretch.split(b"\n"), int(first)):
            # A system header's macro splits a line into several, each under a marker.
            if line.strip() and not line.startswith(b"#"):
                of_file[number] = of_file.get(number, b"") + line
    return lines


def may_lose_layout_warning(lines: OwnLines, flags: list[str]) -> bool:
    """Whether -Wmisleading-indentation or -Wmultistatement-macros could have something to say.

    GCC gives neither on preprocessed text. Both are about an `if` or a loop without braces, whose
    statement is followed by one that only looks as if it belonged there too.
    """
    if "-w" in flags or not any(flag in _LAYOUT_WARNINGS for flag in flags):
        return False
    for path, of_file in lines.items():
        for guard in _guards_with_a_stray_statement(list(_tokens(of_file))):
            # A guard that the line doesn't spell is part of a macro, as is the rest.
            if guard.text in _TOKEN.findall(_source_line(path, guard.line)):
                return True
    return False


def points_elsewhere(messages: str, lines: OwnLines) -> bool:
    """Tell whether a message is about one of the user's lines that the preprocessor changed."""
    for path, number in _LOCATED_MESSAGE.findall(messages):
        expanded = lines.get(path, {}).get(int(number), b"").rstrip(b" ")
        if not _source_line(path, int(number)).replace(b"\t", b" ").startswith(expanded):
            return True
    return False


def _source_line(path: str, number: int) -> bytes:
    lines = _source_lines(path)
    return lines[number - 1] if 0 < number <= len(lines) else b""


@functools.cache
def _source_lines(path: str) -> list[bytes]:
    return content_of(path).split(b"\n")


def _tokens(lines: dict[int, bytes]) -> Iterator[_Token]:
    for number, line in sorted(lines.items()):
        indent = len(line) - len(line.lstrip())
        for text in _TOKEN.findall(line):
            yield _Token(text, number, indent)


def _guards_with_a_stray_statement(tokens: list[_Token]) -> Iterator[_Token]:
    for index, guard in enumerate(tokens):
        if guard.text not in _GUARDS:
            continue
        body = index + 1
        if guard.text != b"else":
            body = _after(tokens, body, b")")
        end = _after(tokens, body, b";")
        if end >= len(tokens) or tokens[body].text == b"{" or tokens[end].text in (b"}", b"else"):
            continue
        if tokens[body].text == b";" and guard.text == b"while":
            continue  # This one ends a do-while loop.
        following = tokens[end]
        if following.line == tokens[end - 1].line or following.indent > guard.indent:
            yield guard


def _after(tokens: list[_Token], start: int, last: bytes) -> int:
    """The index after the next `last` outside brackets. A block ends the search with no result."""
    depth = 0
    for index in range(start, len(tokens)):
        text = tokens[index].text
        if depth == 0 and text == b"{" and tokens[start].text in _BEFORE_BLOCK:
            break
        depth += (text in _OPENING) - (text in _CLOSING)
        if depth < 0:
            break
        if depth == 0 and text == last:
            return index + 1
    return len(tokens)
