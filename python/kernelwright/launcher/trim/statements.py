"""The syntax of a declaration: where it ends, and the name and parameters in its head."""

import re
from typing import NamedTuple

from kernelwright.launcher.trim.lexing import BRACES, PARENS, nested, outline_of, undecorated, words

_HEAD = re.compile(rb"\s*([^{};()]*(?:%s[^{};()]*)*)" % nested(b"(", b")", 24))
_BRACES = re.compile(nested(b"{", b"}", 40))
_STARTS_DECLARATION = re.compile(rb"\s*(?:$|(?!catch\b)[\w};~]|::|\[\[)")
_ACCESS = re.compile(rb"(?:\s*(?:public|protected|private)\s*:(?!:))+")
_OPERATOR = re.compile(rb"\boperator\b\s*(\(\)|[^(]*)")


class NotUnderstood(Exception):
    """The text has a structure that we can't cut safely."""


class Member(NamedTuple):
    head: bytes
    #: Just after the member before it, so that it holds any pragma that is meant for it.
    start: int
    head_end: int
    end: int


def head_at(code: bytes, position: int) -> re.Match[bytes]:
    """Match a head: all that stands before the next brace or semicolon outside parentheses."""
    found = _HEAD.match(code, position)
    assert found is not None
    return found


def operator_in(head: bytes) -> re.Match[bytes] | None:
    """Find the operator that an undecorated head declares. The match's group is its symbol."""
    if b"operator" not in head:
        return None
    return _OPERATOR.search(PARENS.sub(b"()", head))


def opens_function_body(head: bytes) -> bool:
    """Whether a brace after `head` opens a body that needs no semicolon."""
    if b"(" not in head:
        return False
    bare = undecorated(head)
    if operator_in(bare):
        return True
    before, parameters, _ = outline_of(bare).partition(b"(")
    return bool(parameters) and b"=" not in before and b"typedef" not in before


def end_of_declaration(code: bytes, head: bytes, end: int) -> int:
    """The offset just after the declaration whose head ends at `end`."""
    is_function = code[end : end + 1] == b"{" and opens_function_body(head)
    while braces := _BRACES.match(code, end):
        if is_function and _STARTS_DECLARATION.match(code, braces.end()):
            return braces.end()
        rest = head_at(code, braces.end())
        # Outside a function, more than a declarator after a brace means we misread the head.
        if not is_function and rest[1][:1].isalpha() and code[rest.end() : rest.end() + 1] == b"{":
            break
        end = rest.end()
    if code[end : end + 1] != b";":
        raise NotUnderstood(b" ".join(head.split())[:80].decode(errors="replace"))
    return end + 1


def members_of(class_code: bytes, class_head: bytes) -> list[Member]:
    """The declarations within a class, or none if it is not understood."""
    members: list[Member] = []
    position = len(class_head) + 1
    while True:
        access = _ACCESS.match(class_code, position)
        start = access.end() if access else position
        found = head_at(class_code, start)
        if class_code[found.end() : found.end() + 1] == b"}":
            return members
        try:
            position = end_of_declaration(class_code, found[1], found.end())
        except NotUnderstood:
            return []
        members.append(Member(found[1], start, found.end(), position))


def is_one_block(code: bytes) -> bool:
    return _BRACES.fullmatch(code) is not None


#: A name with the namespaces and classes before it, such as (b"c10", b"Device").
Path = tuple[bytes, ...]

BUILTIN_TYPES = frozenset(
    b"void bool char wchar_t char8_t char16_t char32_t short int long signed unsigned float double"
    b" __int128 auto".split()
)
#: The keywords that can stand before a declared name without being its type.
_SPECIFIERS = frozenset(
    b"const volatile static extern inline __inline __inline__ constexpr consteval constinit mutable"
    b" thread_local __thread explicit virtual friend struct class union enum typename"
    b" __restrict __restrict__".split()
)

_PATH = rb"(?:::\s*)?(?:\w+\s*::\s*)*\w+"
_DECLARATOR = re.compile(
    rb"(?<![\w~])((?:\w+\s*@?\s*::\s*)*)(~\s*)?(\w+)\s*(@?)\s*(?:\[[^\]]*\]\s*)*$"
)
_ONE_TYPE = re.compile(
    rb"\s*(?:const\s+)?(?!::\s*\w+\b(?!\s*::))(%s)\s*@?\s*(?:const\b|[\s*&])*" % _PATH
)
_TEMPLATE_HEAD = re.compile(rb"\s*(?:template\s*@\s*)+")
_TYPE_PARAMETER = re.compile(rb"\b(?:class|typename)\b[\s.]*(\w+)\s*[,>=]")
_ANGLE = re.compile(rb"[<>]")

_NOT_A_VALUE = re.compile(
    rb"""\s*(?: (?:const|volatile|struct|union|enum|class)\b
              | (?:%s|(?:(?:::)?std::)?(?:u?int\d+|size)_t|FILE)\b (?!\s*(?:\{|\(\)(?!\s*\()))
              | (?!(?:new|delete|sizeof|throw|not|compl|typename|co_await)\b) %s
                (?: \s*@?\s*[*&]+\s*$ | (?:\s+|\s*@\s*) \w+ \s* (?:=|$) )
              | (?:::)?std::(?:string|string_view|ostream|vector|optional|function|\w+_ptr)\b
                \s*@?[\s*&]*\w*\s*$
              | \.\.\.
              | $ )"""
    % (b"|".join(sorted(BUILTIN_TYPES)), _PATH),
    re.VERBOSE,
)
_TYPE_OR_VALUE = re.compile(rb"\s*(%s)\s*@?[\s*&]*\w*\s*(?:=|$)" % _PATH)


class Declarator(NamedTuple):
    #: The words before it: its type, and keywords such as `static`.
    specifiers: set[bytes]
    #: The classes or namespaces that qualify it.
    owner: Path
    name: bytes
    is_destructor: bool
    has_template_arguments: bool

    @property
    def has_type(self) -> bool:
        """Without one, the "name" in `const Big (x)` is really the type of `x`."""
        return not self.specifiers <= _SPECIFIERS


def without_template_head(outline: bytes) -> bytes:
    found = _TEMPLATE_HEAD.match(outline)
    return outline[found.end() :] if found else outline


def declarator_in(outline: bytes) -> Declarator | None:
    """Read the name at the end of an outline, which stops before any `(` or `=`."""
    found = _DECLARATOR.search(outline)
    if not found or found[3] in BUILTIN_TYPES or found[3] in _SPECIFIERS:
        return None
    owner, tilde, name, arguments = found.groups()
    specifiers = words(outline[: found.start()])
    return Declarator(specifiers, path_of(owner), name, bool(tilde), bool(arguments))


def path_of(qualified_name: bytes) -> Path:
    return tuple(re.findall(rb"\w+", qualified_name))


def parameters_after(name: bytes, head: bytes) -> list[bytes] | None:
    """The outline of each parameter in the parentheses that follow `name`."""
    position = head.find(name)
    parameters = PARENS.search(head, position + len(name)) if position >= 0 else None
    return _items(parameters[0][1:-1]) if parameters else None


def deciding_types(parameters: list[bytes], head: bytes) -> tuple[Path, ...] | None:
    """Tell `T f(parameters);` from `T x(values);`. None means that it is surely a function.

    Otherwise it is a function if one of the returned names is a type.
    """
    if any(map(_NOT_A_VALUE.match, parameters)):
        return None
    paths = tuple(path_of(found[1]) for found in map(_TYPE_OR_VALUE.match, parameters) if found)
    if any((name,) in paths for name in _TYPE_PARAMETER.findall(head)):
        return None
    return paths


def specialised_types(head: bytes, name: bytes) -> tuple[Path, ...]:
    """The types that are, each by itself, an argument of a specialisation of `name`."""
    flat = PARENS.sub(b"()", head)
    openings = list(re.finditer(rb"\b%s\s*<" % name, flat))
    if len(openings) != 1:
        return ()
    start, depth = openings[0].end(), 1
    for angle in _ANGLE.finditer(flat, start):
        depth += 1 if angle[0] == b"<" else -1
        if depth == 0:
            return _whole_types(_items(flat[start : angle.start()]), head)
    return ()


def _whole_types(items: list[bytes], head: bytes) -> tuple[Path, ...]:
    """A name that the template's own parameter list holds is left out: it may stand for any."""
    template_words: set[bytes] = set()
    if b"template" in head:
        template_words = set(re.findall(rb"[\w>.]\s*\b(\w+)\s*[,>=]", head))
    paths = [path_of(found[1]) for found in map(_ONE_TYPE.fullmatch, items) if found]
    return tuple(path for path in paths if template_words.isdisjoint(path))


def _items(listed: bytes) -> list[bytes]:
    return outline_of(BRACES.sub(b"{}", listed)).split(b",")
