"""What is left of a kept declaration: its text, and the methods that only a mention keeps."""

import re
from collections.abc import Container
from typing import NamedTuple

from kernelwright.launcher.trim.bodies import Replacement, replace_bodies
from kernelwright.launcher.trim.declaration import Kind, Shape
from kernelwright.launcher.trim.lexing import (
    blanked,
    code_only,
    outline_of,
    undecorated,
    with_pragmas,
    words,
)
from kernelwright.launcher.trim.lookup import Mentions
from kernelwright.launcher.trim.statements import (
    declarator_in,
    head_at,
    members_of,
    without_template_head,
)

_METHOD = re.compile(rb"([\w\s:@*&]*)\(\)[\w\s:@*&]*")
_MATTERS_ANYWAY = re.compile(
    rb"\b(?:virtual|override|final|friend|operator|using|typedef|static_assert|requires)\b"
)


class Method(NamedTuple):
    name: bytes
    start: int
    end: int


def optional_methods(text: bytes, code: bytes, head: bytes, class_name: bytes) -> list[Method]:
    """The ordinary methods of a class. `code` is `text` with literals and directives blanked.

    An override that doesn't say so is among them: its base class's declaration names it.
    """
    methods: list[Method] = []
    if not code.startswith(b"{", len(head)):
        return methods
    for member in members_of(code, head):
        name = _method_name(member.head)
        if name and name != class_name and b"#pragma" not in text[member.start : member.end]:
            methods.append(Method(name, member.start, member.end))
    return methods


def _method_name(head: bytes) -> bytes | None:
    if b"(" not in head:
        return None
    bare = undecorated(head)
    if _MATTERS_ANYWAY.search(bare):
        return None
    found = _METHOD.fullmatch(without_template_head(outline_of(bare)))
    declarator = declarator_in(found[1]) if found else None
    if not declarator or not declarator.has_type or declarator.owner or declarator.is_destructor:
        return None
    return declarator.name


#: Such a declaration may belong to a namespace that its head names, and look names up from there.
_MAY_BELONG_ELSEWHERE = (Kind.MEMBER, Kind.SPECIALISATION, Kind.ROOT)
_CLASS_OR_LAMBDA = re.compile(
    rb"(?:struct|union|enum|class(?![\s.]*\w*\s*[,>=]))\b|\]\s*(?:[({<]|->|mutable)"
)
_SIMPLE_ENUM = re.compile(rb"\s*enum\b[^(<]*")
_ENUMERATOR = re.compile(rb"(?<=[{,])\s*\w+\s*(?=[,}=])")


class Remnant:
    """It depends on nothing but its arguments, so that passes can share it."""

    def __init__(
        self, text: bytes, shape: Shape, trim_methods: bool, bodies: Replacement | None
    ) -> None:
        code = code_only(text)
        head = code[: head_at(code, 0).end()]
        edited = replace_bodies(text, code, head, shape, bodies) if bodies else text
        if edited != text:
            code = code_only(edited)
        self._text, self._code = edited, code
        self._method_mentions: dict[Method, Mentions] = {}
        #: Even a function can bring a type to its namespace.
        self.may_declare_type = bool(_CLASS_OR_LAMBDA.search(code))
        self.methods: list[Method] = []
        # A template has no method to spare, as an explicit instantiation uses all without a name.
        if trim_methods and shape.kind is Kind.CLASS and b"template" not in head:
            self.methods = optional_methods(edited, code, head, shape.names[0])
        rest = _without(code, self.methods)
        if shape.kind is Kind.CLASS and _SIMPLE_ENUM.fullmatch(undecorated(rest)):
            rest = _ENUMERATOR.sub(b"", undecorated(rest))  # they are declared, and only in here
        #: What it mentions outside those methods.
        self.mentions = Mentions.of(with_pragmas(rest, edited))
        if shape.kind in _MAY_BELONG_ELSEWHERE:
            self.mentions.namespaces |= words(head) & self.mentions.qualifiers

    def mentions_of(self, method: Method) -> Mentions:
        if method not in self._method_mentions:
            self._method_mentions[method] = Mentions.of(self._code[method.start : method.end])
        return self._method_mentions[method]

    def text_with_only(self, names: Container[bytes]) -> bytes:
        """The text without the optional methods of other names."""
        return _without(self._text, [each for each in self.methods if each.name not in names])


def _without(text: bytes, methods: list[Method]) -> bytes:
    kept, done = [], 0
    for _, start, end in methods:
        kept += [text[done:start], blanked(text[start:end])]
        done = end
    return b"".join([*kept, text[done:]])
