"""Take out the bodies of host functions, while their declarations stay as they are.

Lookup, overload resolution and traits never depend on a body, unless it is constexpr or gives the
return type. So only code that is emitted can miss one:

- A device pass emits no host function, and so it needs no body that can't lead to a kernel.
- In a host pass, a body that is probably unused becomes a trap. If the compiler emits it after all,
  the compile fails, and is repeated with every body. A wrong guess costs time and nothing else.
"""

import re
from typing import NamedTuple

from kernelwright.launcher.trim.declaration import Kind, Shape
from kernelwright.launcher.trim.lexing import PARENS, blanked, outline_of, undecorated, words
from kernelwright.launcher.trim.statements import (
    Member,
    declarator_in,
    is_one_block,
    members_of,
    opens_function_body,
    operator_in,
    without_template_head,
)

#: These headers are also for plain C++ compilers, so they launch no kernel. And a function that is
#: no template can use only what was declared before it.
HOST_HEADER = re.compile(
    rb"(?:(?:c10|pybind11|ATen/(?:core|detail|ops)|torch/(?:csrc|headeronly))/.*|ATen/\w+)\.h"
)


class Replacement(NamedTuple):
    body: bytes
    #: What ends the declaration of a constructor, in place of its initialisers and body.
    constructor: bytes
    in_templates: bool


_MESSAGE = b"incomplete: trimming took out a function body that is needed"
TRAP = Replacement(
    b'{__asm__(".error \\"%s\\"");for(;;);}' % _MESSAGE,
    b' __attribute__((__error__("%s")));' % _MESSAGE,
    in_templates=True,
)
#: A template keeps its body, as it may call back into code that launches a kernel.
EMPTY = Replacement(b"{for(;;);}", b";", in_templates=False)
#: Unless the host pass has shown that it is never used.
EMPTY_EVERYWHERE = EMPTY._replace(in_templates=True)

_NEEDS_ITS_BODY = re.compile(rb"\b(?:constexpr|consteval|auto|device|global|try|requires)\b")
_FOR_DEVICE = re.compile(rb"\(\(\s*device\s*\)\)|#pragma")
_INITIALISERS = re.compile(rb"\)\s*(?:noexcept\s*)?(?=:(?!:))")
_STATIC = re.compile(rb"\bstatic\b")
_INLINE = {b"inline", b"__inline", b"__inline__", b"always_inline", b"__always_inline__"}


def has_trap(text: bytes) -> bool:
    return _MESSAGE in text


def replace_bodies(text: bytes, code: bytes, head: bytes, shape: Shape, by: Replacement) -> bytes:
    """Edit one declaration. `code` is `text` with its literals and directives blanked."""
    if b"{" not in code or not _may_lose_body(head, by):
        return text
    if shape.kind in (Kind.ROOT, Kind.ALIAS, Kind.ENUM, Kind.VARIABLE):
        return text
    if opens_function_body(head):
        return _free_function(text, code, head, shape, by)
    if not shape.names or not re.search(rb"\b(?:class|struct)\b", outline_of(head)):
        return text
    parts, done = [], 0
    for member in members_of(code, head):
        if edit := _edit_of_method(text, code, member, shape.names[0], by):
            start, replacement = edit
            parts += [text[done:start], replacement, blanked(text[start : member.end])]
            done = member.end
    return b"".join([*parts, text[done:]])


def _may_lose_body(head: bytes, by: Replacement) -> bool:
    return not _NEEDS_ITS_BODY.search(head) and (by.in_templates or b"template" not in head)


def _free_function(text: bytes, code: bytes, head: bytes, shape: Shape, by: Replacement) -> bytes:
    """Edit a function that is defined outside any class."""
    start = len(head)
    is_special = shape.kind is Kind.MEMBER and not shape.names and b"operator" not in head
    must_stay = _FOR_DEVICE.search(text) or (is_special and by is not TRAP)
    if must_stay or not is_one_block(code[start:]):
        return text
    declaration = text[:start]
    static = _STATIC.search(head)
    if static and _INLINE.isdisjoint(words(head)):
        # Without optimisation GCC emits an unused static function, unless it is inline.
        declaration = b"%sinline %s" % (text[: static.start()], text[static.start() : start])
    return declaration + by.body + blanked(text[start:])


def _edit_of_method(
    text: bytes, code: bytes, member: Member, class_name: bytes, by: Replacement
) -> tuple[int, bytes] | None:
    """From where the rest of a member is replaced, and by what."""
    head, start, head_end, end = member
    if not code.startswith(b"{", head_end) or not opens_function_body(head):
        return None
    if not _may_lose_body(head, by) or _FOR_DEVICE.search(text, start, end):
        return None
    bare = undecorated(head)
    before, _, after = without_template_head(outline_of(bare)).partition(b"(")
    declarator = declarator_in(before)
    is_plain = declarator and declarator.has_type and declarator.name != class_name
    if operator_in(bare) or (is_plain and not after[1:].lstrip().startswith((b"(", b"["))):
        return (head_end, by.body) if is_one_block(code[head_end:end]) else None
    if not declarator or declarator.name != class_name or declarator.has_type:
        return None  # it may be a data member, such as `void (*hook)(){};`
    # The type of a device variable needs its empty constructor and destructor.
    if not code[head_end:end].strip(b"{} \t\n") and by is not TRAP:
        return None
    if declarator.is_destructor:
        return (head_end, by.body) if is_one_block(code[head_end:end]) else None
    if _INLINE & words(head):
        return None  # GCC would warn that it is never defined
    flat = PARENS.sub(lambda found: b")".rjust(len(found[0])), head)
    initialisers = _INITIALISERS.search(flat)
    if initialisers:
        return head_end - len(head) + initialisers.end(), by.constructor
    return None if b":" in flat.rpartition(b")")[2] else (head_end, by.constructor)
