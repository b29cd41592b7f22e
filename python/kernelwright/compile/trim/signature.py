"""The types that a function or specialisation can't be used without."""

from __future__ import annotations

import re
from collections.abc import Iterator

from kernelwright.compile.trim.declaration import undecorated
from kernelwright.compile.trim.lexing import BRACES, PARENS, outline_of, words

_PARENS = re.compile(PARENS)
_BRACES = re.compile(BRACES)
_TEMPLATE_PARAMETER = re.compile(rb"\b(?:class|typename)\b[\s.]*(\w+)\s*[,>=]")
_BY_VALUE_OR_REFERENCE = re.compile(
    rb"\s*(?:const\s+)?(?:[\w\s:]*::\s*)?(\w+)\s*@?\s*(?:const\s*)?&*\s*\w*\s*"
)
_PLAIN_ARGUMENTS = re.compile(rb"[\w\s:,*&.<>]*")
_CONDITION = re.compile(rb"enable_if|conditional|void_t|_v\b|_t\s*<|::\s*(?:value|type)\b")
_PURE_VIRTUAL = re.compile(rb"\)\s*(?:const\s*)?=\s*0\s*;")
_INHERITED_CONSTRUCTORS = re.compile(rb"\busing\s+[^=;]*;")
_ALIAS = re.compile(rb"\busing\s+\w+\s*=(.*);", re.DOTALL)
_CALLABLE = re.compile(rb"\b(\w+)\s*(%s)" % PARENS)
_FRIEND = re.compile(rb"\bfriend\b[^;{}()]*?\b(operator\b[^(]*|\w+)\s*(%s)[^;{}]*;" % PARENS)


def required_types(head: bytes, name: bytes) -> set[bytes]:
    """The outermost type of each parameter that is no pointer and has no default."""
    start = b"operator" if name.startswith(b"operator") else re.escape(name) + rb"\s*(?=\()"
    bare = undecorated(head)
    declarator = re.search(rb"\b" + start, bare)
    parameters = _PARENS.search(bare, declarator.end()) if declarator else None
    if not parameters:
        return set()
    matches = map(_BY_VALUE_OR_REFERENCE.fullmatch, _split(parameters[0]))
    return {found[1] for found in matches if found} - _template_parameters(head)


def specialised_types(head: bytes, name: bytes) -> set[bytes]:
    """The words in a specialisation's arguments, unless these hold a condition."""
    found = re.search(rb"\b%s\s*<(.*?)>\s*(?:$|final\b|:(?!:)|\(|=)" % name, head, re.DOTALL)
    return _plain_types(found[1], head) if found else set()


def all_aliased_types(code: bytes) -> set[bytes]:
    found = _ALIAS.search(code)
    return _plain_types(found[1], code) if found else set()


def outer_aliased_types(code: bytes) -> set[bytes]:
    found = _ALIAS.search(code)
    if not found or b"*" in found[1]:
        return set()
    return all_aliased_types(code) & words(outline_of(found[1]))


def converts_implicitly(class_code: bytes, name: bytes) -> bool:
    """Whether a value of another type may turn into this class by itself."""
    if _PURE_VIRTUAL.search(class_code):
        return False
    if _INHERITED_CONSTRUCTORS.search(class_code):
        return True
    constructor = rb"(\bexplicit\b[^;{}()]*|~\s*)?\b%s\s*(%s)" % (name, PARENS)
    for found in re.finditer(constructor, class_code):
        parameters = _split(found[2])
        takes_one = parameters[0].strip() and all(
            b"=" in rest or b"..." in rest for rest in parameters[1:]
        )
        if takes_one and not found[1] and name not in words(parameters[0]):
            return True
    return False


def functions_taking(code: bytes, class_name: bytes) -> set[bytes]:
    """The functions declared in `code` that have the class among their parameters."""
    mention = re.compile(rb"\b%s\b" % class_name)
    return {
        found[1]
        for statement in code.split(b";")
        if class_name in statement
        for found in _CALLABLE.finditer(statement)
        if mention.search(found[2])
    }


def befriended_functions(class_code: bytes) -> Iterator[tuple[bytes, set[bytes]]]:
    """The name and parameter words of each friend that the class declares without a body."""
    for found in _FRIEND.finditer(class_code) if b"friend" in class_code else ():
        yield b"".join(found[1].split()).removesuffix(b"<>"), words(found[2])


def _plain_types(arguments: bytes, head: bytes) -> set[bytes]:
    if not _PLAIN_ARGUMENTS.fullmatch(arguments) or _CONDITION.search(arguments):
        return set()
    return words(arguments) - _template_parameters(head)


def _split(parenthesised: bytes) -> list[bytes]:
    return outline_of(_BRACES.sub(b"{}", parenthesised[1:-1])).split(b",")


def _template_parameters(head: bytes) -> set[bytes]:
    return set(_TEMPLATE_PARAMETER.findall(head)) if b"template" in head else set()
