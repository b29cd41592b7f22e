"""What one namespace-level declaration declares. Whatever is not recognised is always kept."""

from __future__ import annotations

import enum
import re
from typing import NamedTuple

from kernelwright.compile.trim.lexing import BRACES, PARENS, outline_of, words


class Kind(enum.Enum):
    #: Has an effect though nothing names it, or was not understood.
    ROOT = enum.auto()
    CLASS = enum.auto()
    FORWARD = enum.auto()
    #: An alias, plain enum or constant.
    NAME = enum.auto()
    FUNCTION = enum.auto()
    OPERATOR = enum.auto()
    #: Defined outside its class, which is `Shape.owner`.
    MEMBER = enum.auto()
    SPECIALISATION = enum.auto()


class Shape(NamedTuple):
    kind: Kind
    names: tuple[bytes, ...] = ()
    owner: bytes = b""


ROOT = Shape(Kind.ROOT)

_DECORATION = re.compile(
    rb"(?:__attribute__|alignas|decltype|noexcept|__typeof__|__asm__|__asm)\s*%s"
    rb"|\[\[[^\]]*\]\]|__extension__" % PARENS
)
_PARENS = re.compile(PARENS)
_BRACES = re.compile(BRACES)
_EMITS_CODE = re.compile(
    rb"__attribute__\s*\(\((?:[^()]*,)?\s*_*"
    rb"(?:global|constructor|destructor|used|managed|constant|section|alias|init_priority)_*\b"
)
_TEMPLATE = re.compile(rb"\s*(?:template\s*@\s*)+")
_INSTANTIATION = re.compile(rb"\s*extern\s+template\s+(?:class|struct)\s+[\w\s:]*?(\w+)\s*@\s*")
_MEMBER_INSTANTIATION = re.compile(rb"\s*extern\s+template\b[^(]*?(\w+)::(\w+)\s*@\s*\(")
_CLASS = re.compile(
    rb"\s*(?:struct|class|union|enum\s+class|enum\s+struct)\s+(?:::)?(?:(\w+)\s*@?\s*::\s*)*(\w+)"
    rb"\s*(@?)\s*(?:final\s*)?(?::(?!:).*)?",
    re.DOTALL,
)
_ENUM = re.compile(rb"\s*enum\b\s*(\w*)\s*(?::(?!:)[\w\s:]*)?")
_ENUMERATOR = re.compile(rb"[{,]\s*(\w+)")
_ALIAS = re.compile(rb"\s*(?:using|concept)\s+(\w+)\s*=")
_USING = re.compile(rb"\s*using\s+(?!namespace\b|enum\b)[\w\s:]*::\s*(?!operator\b)(\w+)\s*")
_TYPEDEF = re.compile(rb"\s*typedef\b[^,()]*?\b(\w+)\s*(?:\[[^\]]*\]\s*)*(?:\(\)\s*)?")
_POINTER = re.compile(rb"\s*(?:typedef|extern)\b[^,()<]*\(\s*\*?\s*(\w+)\s*\)\s*%s[\s;]*" % PARENS)
_EXTERN_LIST = re.compile(rb"\s*extern\s[\w\s*,]*")
_TAG = re.compile(rb"\b(?:struct|union|enum|class)\s+(\w+)\s*[{:]")
_DECLARATOR = re.compile(rb"(?:\b(\w+)\s*@?\s*::\s*)?(~\s*)?\b(\w+)\s*(@?)\s*(?:\[[^\]]*\]\s*)*$")
_OPERATOR = re.compile(rb"\boperator\b\s*(\(\)|[^(]*)")
_OWNER = re.compile(rb"\b(\w+)\s*@?\s*::\s*$")
_PARAMETERS = re.compile(rb"\(\s*(?:void\s*)?\)|\w\s+\w|[\w>]\s*[&*]+\s*[\w,)]")
_UNSURE = re.compile(rb"[<>,]|\brequires\b")
_LOCAL_DEFINITION = {b"inline", b"__inline", b"__inline__", b"static", b"constexpr", b"consteval"}
_TYPE_WORDS = {b"void", b"int", b"char", b"long", b"bool", b"float", b"double", b"auto", b"const"}
_PLAIN_DATA = re.compile(
    rb"\s*(?:(?:static|const|inline|unsigned|signed|long|short|int|char|bool|float|double"
    rb"|(?:std::)?(?:u?int\d+|size)_t)\b[\s*]*)+\w+\s*(?:\[\s*\d*\s*\]\s*)?"
    rb"=(?!.*(?:\+\+|--|\bnew\b))[^(){}=]*"
    # pybind11's tables for Python's C API, which have no constructors.
    rb"|\s*static\s+Py(?:MethodDef|Type_Slot|Type_Spec)\s.*",
    re.DOTALL,
)
_TAKES_PARAMETERS = re.compile(rb"(?:\s*template\s*<\s*>)*\s*template\s*<\s*[^\s>]")
_INLINE_MEMBER = re.compile(
    rb"(?:static|inline)\s+(?:(?:const|volatile|thread_local)\s+)*(?:static|inline)\b"
    rb"(?=(([^={;]*)[^;]*))"
)


def undecorated(head: bytes) -> bytes:
    return _DECORATION.sub(b" ", head)


def opens_function_body(head: bytes) -> bool:
    """Whether a brace after `head` opens a body that needs no semicolon."""
    bare = undecorated(head)
    if _operator_in(bare):
        return True
    before, parameters, _ = outline_of(bare).partition(b"(")
    return bool(parameters) and b"=" not in before and b"typedef" not in before


def shape_of(code: bytes, head: bytes) -> Shape:
    """`code` is the whole declaration, and `head` its part before the first brace or semicolon."""
    if b"<<<" in code or (b"__attribute__" in code and _EMITS_CODE.search(code)):
        return ROOT
    bare = undecorated(head)
    if operator := _operator_in(bare):
        return _operator(operator, bare, code)
    outline = outline_of(bare)
    template = _TEMPLATE.match(outline)
    outline = outline[template.end() :] if template else outline
    first = b"".join(outline.split(b"(", 1)[0].split(None, 1)[:1])
    if first == b"static_assert":
        return Shape(Kind.NAME)  # a library's check on itself, which nothing can mention
    recognise = _BY_FIRST_WORD.get(first)
    if recognise and (shape := recognise(outline, code)):
        return shape
    if first in (b"", b"template", b"using", b"namespace", b"asm") or b"typedef" in outline:
        return ROOT
    is_template = bool(_TAKES_PARAMETERS.match(bare))
    return _function_or_variable(outline, bare, code, has_body(code, head), is_template)


def initialises_member(code: bytes, head: bytes) -> bool:
    """Whether a class has an inline static member that may run code when the library loads."""
    if b"inline" not in code or _TAKES_PARAMETERS.match(undecorated(head)):
        return False
    for member in _INLINE_MEMBER.finditer(code, len(head)):
        outline = outline_of(undecorated(member[2]))
        is_pointer = re.match(rb"[^(]*\(\)\s*[(\[]", outline)
        is_method = b"(" in outline and not is_pointer
        is_constant = b"constexpr" in outline or _PLAIN_DATA.fullmatch(member[1])
        if not (is_method or is_constant or re.search(rb"\boperator\b", outline)):
            return True
    return False


def has_body(code: bytes, head: bytes) -> bool:
    return code[len(head) : len(head) + 1] == b"{"


def _operator_in(head: bytes) -> re.Match[bytes] | None:
    return _OPERATOR.search(_PARENS.sub(b"()", head)) if b"operator" in head else None


def _operator(found: re.Match[bytes], head: bytes, code: bytes) -> Shape:
    before = outline_of(found.string[: found.start()])
    if b"using" in before.split() or (b"{" in code and _defines_symbol(before)):
        return ROOT
    if owner := _OWNER.search(before):
        return Shape(Kind.MEMBER, (), owner[1])
    return Shape(Kind.OPERATOR, (b"operator" + b"".join(found[1].split()),))


def _class(outline: bytes, code: bytes) -> Shape | None:
    found = _CLASS.fullmatch(outline) or _ENUM.fullmatch(outline)
    if not found:
        return None
    if b"{" in code and not code.rstrip(b"; \t\n").endswith(b"}"):
        return ROOT  # it also declares a variable
    if found.re is _ENUM:
        return Shape(Kind.NAME, (found[1], *_ENUMERATOR.findall(code)))
    owner, name, arguments = found.groups()
    if arguments:
        return Shape(Kind.SPECIALISATION, (name,), owner or b"")
    if owner:
        return Shape(Kind.MEMBER, (), owner)
    return Shape(Kind.CLASS if b"{" in code else Kind.FORWARD, (name,))


def _alias(outline: bytes, code: bytes) -> Shape | None:
    found = _ALIAS.match(outline) or _USING.fullmatch(outline)
    return Shape(Kind.NAME, (found[1],)) if found else None


def _typedef(outline: bytes, code: bytes) -> Shape | None:
    flat = _BRACES.sub(b" ", undecorated(code)).rstrip(b"; \t\n")
    found = _POINTER.fullmatch(flat) or _TYPEDEF.fullmatch(outline_of(flat))
    if not found:
        return None
    enumerators = _ENUMERATOR.findall(code) if b"enum" in outline else ()
    return Shape(Kind.NAME, (found[1], *_TAG.findall(code), *enumerators))


def _extern(outline: bytes, code: bytes) -> Shape | None:
    if found := _INSTANTIATION.fullmatch(outline):
        return Shape(Kind.SPECIALISATION, (found[1],))
    if found := _POINTER.fullmatch(undecorated(code)):
        return Shape(Kind.NAME, (found[1],))
    if b"," in outline and b"{" not in code and _EXTERN_LIST.fullmatch(outline):
        return Shape(Kind.NAME, tuple(re.findall(rb"(\w+)\s*(?:,|$)", outline)))
    if found := _MEMBER_INSTANTIATION.match(outline):
        return Shape(Kind.MEMBER, (found[2],), found[1])
    return ROOT if b"template" in outline else None


_BY_FIRST_WORD = {
    **dict.fromkeys((b"struct", b"class", b"union", b"enum"), _class),
    **dict.fromkeys((b"using", b"concept"), _alias),
    b"typedef": _typedef,
    b"extern": _extern,
}


def _function_or_variable(
    outline: bytes, head: bytes, code: bytes, is_defined: bool, is_template: bool
) -> Shape:
    before, is_function, after = outline.split(b"=", 1)[0].partition(b"(")
    found = _DECLARATOR.search(before)
    if not found or found[3] in _TYPE_WORDS or _UNSURE.search(before):
        return ROOT
    if is_function and after[1:].lstrip()[:1] in (b"(", b"[", b","):
        return ROOT  # the name is inside the parentheses, or there are several
    if not is_template:
        if not is_function and not _is_inert_variable(outline, code):
            return ROOT
        is_deleted = b"delete" in outline.partition(b"=")[2].split()
        if (is_function and not is_deleted) and (
            _defines_symbol(before) if is_defined else _may_be_object(before, head)
        ):
            return ROOT
    owner, tilde, name, arguments = found.groups()
    if owner:
        is_implicit = tilde or name == owner or not is_function
        return Shape(Kind.MEMBER, () if is_implicit else (name,), owner)
    if arguments:
        return Shape(Kind.SPECIALISATION, (name,))
    return Shape(Kind.FUNCTION if is_function else Kind.NAME, (name,))


def _defines_symbol(specifiers: bytes) -> bool:
    return b"template" not in specifiers and _LOCAL_DEFINITION.isdisjoint(words(specifiers))


def _may_be_object(specifiers: bytes, head: bytes) -> bool:
    """`static T x(y);` may run a constructor."""
    return (
        not re.search(rb"[*&]|constexpr", specifiers)
        and not {b"static", b"inline", b"const"}.isdisjoint(specifiers.split())
        and not _PARAMETERS.search(head, head.find(b"("))
    )


def _is_inert_variable(outline: bytes, code: bytes) -> bool:
    if b"," in outline or b"((device))" in code:
        return False
    specifiers = outline.split(b"=", 1)[0].split()
    if b"extern" in specifiers:
        return b"=" not in outline and b"{" not in code
    is_private = b"const" in specifiers or b"static" in specifiers
    return b"constexpr" in specifiers or (is_private and bool(_PLAIN_DATA.fullmatch(code)))
