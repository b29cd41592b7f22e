"""What one namespace-level declaration declares, and whether it may run though nothing names it.

In doubt, it may. Whatever is not recognised is always kept.
"""

import enum
import re
from typing import NamedTuple

from kernelwright.launcher.trim import statements
from kernelwright.launcher.trim.lexing import BRACES, PARENS, outline_of, undecorated, words
from kernelwright.launcher.trim.statements import (
    BUILTIN_TYPES,
    Declarator,
    Path,
    declarator_in,
    head_at,
    is_one_block,
    operator_in,
)


class Kind(enum.Enum):
    #: It has an effect though nothing names it, or was not understood.
    ROOT = enum.auto()
    #: A class or a scoped enum, or the forward declaration of one.
    CLASS = enum.auto()
    #: An alias or typedef.
    ALIAS = enum.auto()
    #: A plain enum. Its first name is the type's, and the others are its enumerators.
    ENUM = enum.auto()
    VARIABLE = enum.auto()
    FUNCTION = enum.auto()
    #: A using-declaration, which can stand for any of the above.
    USING = enum.auto()
    OPERATOR = enum.auto()
    #: It is defined outside its class.
    MEMBER = enum.auto()
    SPECIALISATION = enum.auto()
    ASSERTION = enum.auto()
    #: A using-directive or namespace alias.
    REDIRECTION = enum.auto()
    # These three are no declarations: the two ends of a namespace or `extern` block, and a pragma.
    OPEN = enum.auto()
    CLOSE = enum.auto()
    PRAGMA = enum.auto()


class Shape(NamedTuple):
    kind: Kind
    names: tuple[bytes, ...] = ()
    #: A member's class, or a specialisation's template and then those arguments that are types.
    about: tuple[Path, ...] = ()
    #: Set for `T x(y);`, which defines an object unless one of these is a type.
    deciding_types: tuple[Path, ...] | None = None
    #: Whether it is a template, and instantiating it may add an initialiser to the program.
    registers: bool = False


ROOT = Shape(Kind.ROOT)

_TAKES_PARAMETERS = re.compile(rb"(?:\s*template\s*<\s*>)*\s*template\s*<\s*[^\s>]")
_INSTANTIATION = re.compile(rb"\s*extern\s+template\s+(?:class|struct)\s+([\w\s:]*\w)\s*@\s*")
_MEMBER_INSTANTIATION = re.compile(rb"\s*extern\s+template\b([^(]*)\(")
_CLASS = re.compile(
    rb"\s*(?:struct|class|union|enum\s+class|enum\s+struct)\s+(?:::)?((?:\w+\s*@?\s*::\s*)*)(\w+)"
    rb"\s*(@?)\s*(?:final\s*)?(?::(?!:).*)?",
    re.DOTALL,
)
_ENUM = re.compile(rb"\s*enum\b\s*(\w*)\s*(?::(?!:)[\w\s:]*)?")
_ENUMERATOR = re.compile(rb"[{,]\s*(\w+)")
_ALIAS = re.compile(rb"\s*(?:using|concept)\s+(\w+)\s*=")
_USING = re.compile(rb"\s*using\s+(?!enum\b)[\w\s:]*::\s*(?!operator\b)(\w+)\s*")
_REDIRECTION = re.compile(rb"\s*(?:using\s+namespace\b|namespace\s+(\w+)\s*=)[\w\s:]+")
_TYPEDEF = re.compile(rb"\s*typedef\b([^,()]*)(\(\)\s*)?")
_POINTER = re.compile(
    rb"\s*(?:typedef|extern)\b[^,()<]*\(\s*\*?\s*(\w+)\s*\)\s*%s[\s;]*" % PARENS.pattern
)
_EXTERN_LIST = re.compile(rb"\s*extern\s[\w\s*,]*")
_TAG = re.compile(rb"\b(?:struct|union|enum|class)\s+(\w+)\s*[{:]")
_UNSURE = re.compile(rb"[<>,]|\brequires\b")
#: What follows the parameters of a function, if it is the only thing that is declared.
_AFTER_PARAMETERS = re.compile(rb"\)\s*(?:$|[\w:&=])")
_LOCAL_DEFINITION = {b"inline", b"__inline", b"__inline__", b"static", b"constexpr", b"consteval"}


def shape_of(code: bytes, head: bytes) -> Shape:
    """Classify the declaration `code`. `head` is its part before the first brace or semicolon."""
    if _is_emitted_unnamed(code):
        return ROOT
    bare = undecorated(head)
    is_template = bool(_TAKES_PARAMETERS.match(bare))
    shape = _recognise(code, head, bare, is_template)
    if shape.kind is Kind.ROOT and not is_template:
        return ROOT
    if has_initialised_member(code, head):
        return shape._replace(registers=True) if is_template else ROOT
    return shape


def _recognise(code: bytes, head: bytes, bare: bytes, is_template: bool) -> Shape:
    has_body = code[len(head) : len(head) + 1] == b"{"
    if operator := operator_in(bare):
        return _operator(operator, bare, has_body)
    outline = statements.without_template_head(outline_of(bare))
    first = b"".join(outline.split(b"(", 1)[0].split(None, 1)[:1])
    if first == b"static_assert":
        return Shape(Kind.ASSERTION)
    recognise = _BY_FIRST_WORD.get(first)
    if recognise and (shape := recognise(outline, code, bare)):
        return shape
    if first in (b"", b"template", b"using", b"namespace", b"asm") or b"typedef" in outline:
        return ROOT
    before, parenthesis, after = outline.split(b"=", 1)[0].partition(b"(")
    declarator = declarator_in(before)
    if not declarator or _UNSURE.search(before):
        return ROOT
    if not parenthesis:
        return _variable(declarator, outline, code, bare, is_template)
    if not _AFTER_PARAMETERS.match(after):
        return ROOT
    is_defined = has_body or b"=" in outline
    if is_defined and not is_template:
        is_deleted = outline.split()[-1].endswith(b"delete")
        if not is_deleted and _LOCAL_DEFINITION.isdisjoint(declarator.specifiers):
            return ROOT  # other sources may link to it
    return _function(declarator, bare, is_defined, is_template)


def _operator(found: re.Match[bytes], head: bytes, has_body: bool) -> Shape:
    before = outline_of(found.string[: found.start()])
    specifiers = words(before)
    if b"using" in specifiers or b"=" in before:
        return ROOT
    if has_body and not _TAKES_PARAMETERS.match(head) and _LOCAL_DEFINITION.isdisjoint(specifiers):
        return ROOT  # other sources may link to it
    declarator = declarator_in(statements.without_template_head(before) + b"operator")
    if not declarator or b"template" in declarator.specifiers:
        return ROOT  # an explicit instantiation
    if declarator.owner:
        return Shape(Kind.MEMBER, about=(declarator.owner,))
    return Shape(Kind.OPERATOR)


def _function(declarator: Declarator, head: bytes, is_defined: bool, is_template: bool) -> Shape:
    name, owner = declarator.name, declarator.owner
    is_special = declarator.is_destructor or owner[-1:] == (name,)
    if is_special and owner:
        return Shape(Kind.MEMBER, about=(owner,))
    if not declarator.has_type:
        return ROOT  # a deduction guide, or a name in parentheses
    if owner:
        shape = Shape(Kind.MEMBER, (name,), (owner,))
    elif declarator.has_template_arguments:
        shape = _specialisation((name,), head)
    else:
        shape = Shape(Kind.FUNCTION, (name,))
    returns_nothing = b"void" in declarator.specifiers and b"*" not in head.partition(b"(")[0]
    if is_defined or returns_nothing or b"constexpr" in declarator.specifiers:
        return shape  # and if it is an object after all, it runs no code
    parameters = statements.parameters_after(name, head)
    deciding_types = statements.deciding_types(parameters, head) if parameters else ()
    if deciding_types is None:
        return shape
    return shape._replace(deciding_types=deciding_types, registers=is_template)


def _variable(
    declarator: Declarator, outline: bytes, code: bytes, head: bytes, is_template: bool
) -> Shape:
    name, owner = declarator.name, declarator.owner
    if b"," in outline or not declarator.has_type:
        return ROOT
    if not is_template and not _is_inert_variable(declarator.specifiers, code):
        return ROOT
    registers = is_template and _may_run_code(declarator.specifiers, code)
    if owner:
        return Shape(Kind.MEMBER, (name,), (owner,), registers=registers)
    if declarator.has_template_arguments:
        return _specialisation((name,), head)._replace(registers=registers)
    return Shape(Kind.VARIABLE, (name,), registers=registers)


def _specialisation(template: Path, head: bytes) -> Shape:
    arguments = statements.specialised_types(head, template[-1])
    return Shape(Kind.SPECIALISATION, template[-1:], (template, *arguments))


def _class(outline: bytes, code: bytes, head: bytes) -> Shape | None:
    found = _CLASS.fullmatch(outline) or _ENUM.fullmatch(outline)
    if not found:
        return None
    after_head = code[head_at(code, 0).end() :].rstrip(b"; \t\n")
    if after_head and not is_one_block(after_head):
        return ROOT  # it also declares a variable
    if found.re is _ENUM:
        return Shape(Kind.ENUM, (found[1], *_ENUMERATOR.findall(code)))
    owner, name, arguments = found.groups()
    if arguments:
        return _specialisation((*statements.path_of(owner), name), head)
    if owner:
        return Shape(Kind.MEMBER, (name,), (statements.path_of(owner),))
    return Shape(Kind.CLASS, (name,))


def _alias(outline: bytes, code: bytes, head: bytes) -> Shape | None:
    if found := _REDIRECTION.fullmatch(outline):
        return Shape(Kind.REDIRECTION, (found[1],) if found[1] else ())
    if found := _ALIAS.match(outline):
        return Shape(Kind.ALIAS, (found[1],)) if b"{" not in code else None
    if found := _USING.fullmatch(outline):
        return Shape(Kind.USING, (found[1],))
    return None


def _typedef(outline: bytes, code: bytes, head: bytes) -> Shape | None:
    flat = BRACES.sub(b" Body ", undecorated(code)).rstrip(b"; \t\n")
    if pointer := _POINTER.fullmatch(flat):
        return Shape(Kind.ALIAS, (pointer[1],))
    found = _TYPEDEF.fullmatch(outline_of(flat))
    declarator = declarator_in(found[1]) if found else None
    if not declarator or not declarator.has_type:
        return None
    names = (declarator.name, *_TAG.findall(code))
    if b"enum" in words(outline):
        return Shape(Kind.ENUM, (*names, *_ENUMERATOR.findall(code)))
    return Shape(Kind.ALIAS, names)


def _extern(outline: bytes, code: bytes, head: bytes) -> Shape | None:
    if found := _INSTANTIATION.fullmatch(outline):
        return _specialisation(statements.path_of(found[1]), head)
    if found := _POINTER.fullmatch(undecorated(code)):
        return Shape(Kind.VARIABLE, (found[1],))
    if b"," in outline and b"{" not in code and _EXTERN_LIST.fullmatch(outline):
        return Shape(Kind.VARIABLE, tuple(re.findall(rb"(\w+)\s*(?:,|$)", outline)))
    found = _MEMBER_INSTANTIATION.match(outline)
    declarator = declarator_in(found[1]) if found else None
    if declarator and declarator.owner:
        return Shape(Kind.MEMBER, (declarator.name,), (declarator.owner,))
    return ROOT if b"template" in outline else None


_BY_FIRST_WORD = {
    **dict.fromkeys((b"struct", b"class", b"union", b"enum"), _class),
    **dict.fromkeys((b"using", b"concept", b"namespace"), _alias),
    b"typedef": _typedef,
    b"extern": _extern,
}


_ATTRIBUTE = re.compile(rb"__attribute__\s*%s|\[\[[^\]]*\]\]" % PARENS.pattern)
_EMITTING_WORD = re.compile(
    rb"[(,:\[]\s*_*(?:global|constructor|destructor|used|retain|managed|constant|section|alias"
    rb"|ifunc|init_priority|externally_visible)_*\s*[(),\]]"
)
_CONSTANT_TYPES = BUILTIN_TYPES | {b"std", b"size_t"}
_CONSTANT_TYPES |= {b"%sint%d_t" % (sign, bits) for sign in (b"", b"u") for bits in (8, 16, 32, 64)}
_STORAGE = {b"static", b"const", b"inline", b"volatile"}
#: A literal with a suffix that starts with an underscore calls a function.
_NAME = re.compile(rb"(?<![\w.])(?!(?:true|false|nullptr|__null)\b)[a-zA-Z]|_(?!_null\b)(?!null\b)")
#: These C structs have no constructors. pybind11's tables of them would keep much of it alive.
_PYTHON_TABLES = {b"PyMethodDef", b"PyType_Slot", b"PyType_Spec"}
_CAST = re.compile(rb"\b(?:reinterpret_cast\s*<[\w\s*]+>|sizeof)\s*\(")
_EFFECT = re.compile(rb"[\w>)\]}]\s*[({]|\+\+|--|=|\bnew\b")
_STATIC_INLINE = re.compile(
    rb"\b(?:static\s[\w\s:]*?\binline|inline\s[\w\s:]*?\bstatic)\b(?=([^;{]*))"
)


def _is_emitted_unnamed(code: bytes) -> bool:
    """Whether a declaration has a kernel, a launch, or an attribute such as `constructor`."""
    if b"<<<" in code:
        return True
    if b"__attribute__" not in code and b"[[" not in code:
        return False
    return any(map(_EMITTING_WORD.search, _ATTRIBUTE.findall(code)))


def _is_inert_variable(specifiers: set[bytes], code: bytes) -> bool:
    """Whether a variable neither runs code nor gives other sources a symbol to link to."""
    if b"((device))" in code:
        return False
    if b"extern" in specifiers:
        return b"=" not in code and b"{" not in code
    is_private = not specifiers.isdisjoint({b"static", b"constexpr", b"inline"})
    is_private |= b"const" in specifiers and b"*" not in code
    return is_private and not _may_run_code(specifiers, code)


def _may_run_code(specifiers: set[bytes], code: bytes) -> bool:
    """Only `constexpr`, or a built-in type with nothing but literals, shows that it can't."""
    if b"constexpr" in specifiers:
        return False
    start = re.search(rb"[={]", code)
    initialiser = code[start.end() :] if start else b""
    if specifiers <= _PYTHON_TABLES | _STORAGE:
        return bool(_EFFECT.search(_CAST.sub(b" ", initialiser)))
    return not specifiers <= _CONSTANT_TYPES | _STORAGE or bool(_NAME.search(initialiser))


def has_initialised_member(code: bytes, head: bytes) -> bool:
    """Whether a class within `code` has an inline static data member that may run code."""
    if code.find(b"static", len(head)) < 0 or code.find(b"inline", len(head)) < 0:
        return False
    body = undecorated(code[len(head) :])
    for member in _STATIC_INLINE.finditer(body):
        start = max(body.rfind(each, 0, member.start()) for each in (b";", b"{", b"}")) + 1
        its_head = body[start : member.end(1)]
        if b"constexpr" not in words(its_head.partition(b"=")[0]) and not _is_method(its_head):
            declarator = declarator_in(outline_of(member[0] + member[1]).partition(b"=")[0])
            whole = body[member.start() : body.find(b";", member.end())]
            if not declarator or _may_run_code(declarator.specifiers, whole):
                return True
    return False


def _is_method(head: bytes) -> bool:
    """A data member can't be initialised with parentheses, but its name may stand in some."""
    if b"operator" in words(head):
        return b"=" not in head.partition(b"operator")[0]
    before, parenthesis, after = outline_of(head).partition(b"=")[0].partition(b"(")
    declarator = declarator_in(before)
    is_pointer = after[1:].lstrip().startswith((b"(", b"["))
    return bool(parenthesis and declarator and declarator.has_type and not is_pointer)
