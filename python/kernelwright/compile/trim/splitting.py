"""Cut preprocessed text into pieces: whole stretches of other files, and library declarations."""

from __future__ import annotations

import enum
import functools
import re

from kernelwright.compile.trim import declaration, signature
from kernelwright.compile.trim.lexing import code_only, nested, words

#: A namespace, such as (b"at", b"cuda"). Inline and unnamed ones count as their parent.
Namespace = tuple[bytes, ...]
#: The open braces around a declaration, each with the namespaces that it enters.
Nesting = tuple[Namespace, ...]

_HEAD = re.compile(rb"\s*([^{};()]*(?:%s[^{};()]*)*)" % nested(b"(", b")", 24))
_BRACES = re.compile(nested(b"{", b"}", 40))
_BLOCK = re.compile(rb"(inline\s+)?namespace\b([^=]*)|extern\s*")
_STARTS_DECLARATION = re.compile(rb"\s*(?:$|(?!catch\b)[\w};~]|::|\[\[)")
_PRAGMA = re.compile(rb"^#pragma[^\n]*", re.MULTILINE)
_PRAGMA_FOR_NEXT = re.compile(rb"#pragma\s+(?:nv_exec_check_disable|hd_warning_disable|omp)\b")


class NotUnderstood(Exception):
    """The text has a structure that we can't cut safely."""


class Role(enum.Enum):
    DECLARATION = enum.auto()
    OPEN = enum.auto()
    CLOSE = enum.auto()
    PRAGMA = enum.auto()


class Piece:
    """A part of one stretch of a library file. Equal stretches share their pieces."""

    def __init__(
        self, role: Role, namespace: Namespace, offset: int, text: bytes, code: bytes, head: bytes
    ) -> None:
        self.role = role
        self.namespace = namespace
        self.offset = offset
        self.text = text
        self.code = code
        self.head = head
        is_declaration = role is Role.DECLARATION and not _changes_pragma_state(text)
        self.shape = declaration.shape_of(code, head) if is_declaration else declaration.ROOT

    @functools.cached_property
    def words(self) -> set[bytes]:
        return words(self.code)

    @functools.cached_property
    def head_words(self) -> set[bytes]:
        return words(self.head)

    @functools.cached_property
    def converts_implicitly(self) -> bool:
        return signature.converts_implicitly(self.code, self.shape.names[0])


def split(text: bytes, nesting: Nesting) -> tuple[list[Piece], Nesting]:
    """The pieces of one stretch, and the nesting that it leaves."""
    code = code_only(text)
    has_pragmas = b"#pragma" in text
    pieces: list[Piece] = []
    done = 0
    namespace = sum(nesting, ())
    while True:
        found = _HEAD.match(code, done)
        assert found is not None
        (start, end), head = found.span(1), found[1]
        first = start
        for pragma in _PRAGMA.finditer(text, done, start) if has_pragmas else ():
            if _PRAGMA_FOR_NEXT.match(pragma[0]):
                first = pragma.start()
                break
            pieces.append(Piece(Role.PRAGMA, namespace, pragma.start(), pragma[0], b"", b""))
        if start == len(code):
            return pieces, nesting
        role, done, nesting = _next_piece(code, head, end, nesting)
        namespace = sum(nesting, ())
        if head or role is not Role.DECLARATION:
            pieces.append(Piece(role, namespace, first, text[first:done], code[start:done], head))


def _next_piece(code: bytes, head: bytes, end: int, nesting: Nesting) -> tuple[Role, int, Nesting]:
    stop = code[end : end + 1]
    if stop == b"}" and not head and nesting:
        return Role.CLOSE, end + 1, nesting[:-1]
    if stop == b"{" and (block := _BLOCK.fullmatch(head)):
        name = b"" if block[1] else declaration.undecorated(block[2] or b"")
        return Role.OPEN, end + 1, (*nesting, tuple(re.findall(rb"\w+", name)))
    return Role.DECLARATION, _end_of_declaration(code, head, end), nesting


def _end_of_declaration(code: bytes, head: bytes, end: int) -> int:
    is_function = code[end : end + 1] == b"{" and declaration.opens_function_body(head)
    while braces := _BRACES.match(code, end):
        if is_function and _STARTS_DECLARATION.match(code, braces.end()):
            return braces.end()
        rest = _HEAD.match(code, braces.end())
        assert rest is not None
        # Outside a function, more than a declarator after a brace means we misread the head.
        if not is_function and rest[1][:1].isalpha() and code[rest.end() : rest.end() + 1] == b"{":
            break
        end = rest.end()
    if code[end : end + 1] != b";":
        raise NotUnderstood(b" ".join(head.split())[:80].decode(errors="replace"))
    return end + 1


def _changes_pragma_state(text: bytes) -> bool:
    if b"#pragma" not in text:
        return False
    pragmas = b" ".join(_PRAGMA.findall(text))
    return pragmas.count(b"push") != pragmas.count(b"pop") or b"pack" in pragmas
