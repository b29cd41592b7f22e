"""Notice a project that reaches into the libraries' code, which then can't safely be removed.

Trimming assumes that library code which the project can't reach is correct, and has no effect.
That holds while the library is as its authors compiled it. A project can change it by a macro, a
specialisation or an overload. Unused code may then be an error, instantiate the project's
templates, or be the first to ask a trait, and so settle its answer.
"""

import enum
import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from kernelwright.launcher.dependency_files import content_of
from kernelwright.launcher.prefix_map import marker_path
from kernelwright.launcher.trim import statements
from kernelwright.launcher.trim.declaration import Kind, has_initialised_member, shape_of
from kernelwright.launcher.trim.lexing import outline_of, undecorated, words
from kernelwright.launcher.trim.splitting import BLOCK
from kernelwright.launcher.trim.statements import NotUnderstood, Path
from kernelwright.launcher.trim.symbol_table import SymbolTable

_FILE_CHANGE = re.compile(rb'\n# (\d+) "(.*)" ([12])(?: \d)*(?=\n)')
_DEFINITION = re.compile(rb"[ \t]*#[ \t]*(define|undef)[ \t]+(\w+)(\(?)")
#: nvcc, setuptools and torch's builder pass these, and the libraries expect them.
_EXPECTED_MACRO = re.compile(r"_|TORCH_|PYBIND11_|Py_|NDEBUG|CUDA_DOUBLE_MATH")
#: Where a name is not expanded, or only decides which text is read.
_NOT_EXPANDED = re.compile(
    rb"""/\*(?s:.*?)\*/|//.*|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'"""
    rb"|#[ \t]*(?:define[ \t]+\w+|(?:if|elif|include|undef|error|warning|pragma)[^/\n]*)"
)
#: For more macros than this, splitting a file into words is quicker than searching for each.
_FEW_MACROS = 20

_TEMPLATE = re.compile(rb"\s*template\s*<\s*(>?)")
_TYPE = re.compile(rb"\s*(?:typedef\s+)?(?:struct|class|union|enum)\s+(?:class\s+)?([\w:]+)\s*(@?)")
_EMITTED = re.compile(rb"(?:\(\(|::)\s*_*(?:constructor|destructor|used)_*\s*[()\]]")
#: A literal, an operator or a call, in the outline of what may be a parameter.
_VALUE = re.compile(rb'^\s*\d|["+\-/%!|^~?{]|[\w@]\s*\(\)\s*$')
_TESTS_SIZE = re.compile(
    rb"(?:decltype|requires|template)\s*[({<][^;{]{0,120}?sizeof\s*\(\s*\w+\s*\)\s*[,)>;]"
)


class Interference(Exception):
    """The text has to be compiled whole. The message says why."""


def refuse_intruding_macros(
    text: bytes, given: Sequence[str], libraries: tuple[str, ...], vendors: tuple[str, ...]
) -> None:
    """Raise if a library's file uses a macro that the project, or a -D in `given`, defined first.

    Every branch of an #if counts, in the project's files and in the libraries'.
    """
    #: Whether each macro takes arguments.
    macros: dict[bytes, bool] = {}
    for value in given:
        if (found := re.match(r"(\w+)(\(?)", value)) and not _EXPECTED_MACRO.match(value):
            macros[found[1].encode()] = bool(found[2])
    for path, first, last in _spans(text):
        if path.startswith(libraries):
            if macros and first == 1 and (name := _first_used(macros, content_of(path))):
                raise Interference(f"the project's macro {name} is used in {path}")
        elif not path.startswith(vendors):
            lines = content_of(path).split(b"\n")[first - 1 : last]
            for definition in filter(None, map(_DEFINITION.match, lines)):
                macros.pop(definition[2], None)
                if definition[1] == b"define":
                    macros[definition[2]] = bool(definition[3])


def _spans(text: bytes) -> list[tuple[str, int, int | None]]:
    """Return each run of lines that was read between two includes: its file, first and last."""
    spans: list[tuple[str, int, int | None]] = [("", 1, None)]
    including = []
    for line, quoted, flag in _FILE_CHANGE.findall(text):
        path, number = marker_path(quoted), int(line)
        if flag == b"1":
            including.append(len(spans) - 1)
        elif including:
            # Only the return from an include tells the file and the line that had it.
            index = including.pop()
            spans[index] = (path, spans[index][1], max(number - 1, 0))
        spans.append((path, 1 if path.startswith("<") else number, None))
    return spans


def _first_used(macros: dict[bytes, bool], content: bytes) -> str | None:
    if len(macros) > _FEW_MACROS:
        candidates = sorted(macros.keys() & words(content))
    else:
        candidates = [name for name in macros if name in content]
    code = _NOT_EXPANDED.sub(b" ", content.replace(b"\\\n", b" ")) if candidates else b""
    for name in candidates:
        call = rb"\s*\(" if macros[name] else rb"\b"
        if name in code and re.search(rb"\b%s%s" % (name, call), code):
            return name.decode()
    return None


class _Role(enum.Enum):
    TYPE = enum.auto()
    FUNCTION = enum.auto()
    OPERATOR = enum.auto()
    SPECIALISATION = enum.auto()
    USING_NAMESPACE = enum.auto()
    #: It is a template, and merely instantiating it makes the program do something.
    REGISTERING = enum.auto()
    OTHER = enum.auto()
    OPEN = enum.auto()
    CLOSE = enum.auto()


class _Own(NamedTuple):
    """A declaration of the project's, or one end of a namespace."""

    role: _Role
    name: bytes = b""
    head: bytes = b""


class ProjectCode:
    """The project's declarations, which are added in the order of the text."""

    def __init__(self, table: SymbolTable) -> None:
        self._table = table
        self._codes: list[bytes] = []
        self._c_codes: list[bytes] = []
        self._open: list[Path] = [()]
        self._declarations: list[tuple[Path, _Own]] = []
        self._types: set[bytes] = set()
        self._templates: set[bytes] = set()
        self._judged = 0
        self._changes_lookup = False

    def add(self, code: bytes) -> None:
        self._codes.append(code)
        for own in _declarations_in(code):
            if own.role is _Role.OPEN:
                self._open.append(self._open[-1] + statements.path_of(own.name))
            elif own.role is _Role.CLOSE:
                self._open = self._open[:-1] or [()]
            else:
                self._declarations.append((self._open[-1], own))
            if own.role is _Role.TYPE:
                self._types.add(own.name)
            elif own.role is not _Role.SPECIALISATION and b"template" in own.head:
                self._templates.add(own.name)

    def add_c_header(self, code: bytes) -> None:
        self._c_codes.append(code)

    def changes_lookup(self) -> bool:
        """Tell whether library code that follows may find a declaration of the project's."""
        for namespace, own in self._declarations[self._judged :]:
            if not (self._changes_lookup or namespace):
                self._changes_lookup = self._is_found_globally(own)
        self._judged = len(self._declarations)
        return self._changes_lookup

    def tests_completeness(self) -> bool:
        return any(b"sizeof" in code and _TESTS_SIZE.search(code) for code in self._codes)

    def refuse_interference(self) -> None:
        """Raise if library code may depend on the project's, wherever that stands."""
        for namespace, own in self._declarations:
            name = own.name.decode()
            if own.role is _Role.REGISTERING:
                raise Interference(f"instantiating the project's template {name} runs code")
            is_shared = self._table.scopes.has(namespace) or namespace[:1] == (b"std",)
            if is_shared and self._extends_library(namespace, own):
                raise Interference(f"the project adds to a library's {name}")
        named = words(b" ".join(self._codes))
        for each in self._table.others:
            if each.shape.kind is Kind.SPECIALISATION and each.shape.names[0] in named:
                head = each.text.partition(b"{")[0].rpartition(each.shape.names[0])[2]
                if re.search(rb"decltype|sizeof", head.partition(b" : ")[0]):
                    answer = f"the answer of {each.shape.names[0].decode()}"
                    raise Interference(f"{answer} may depend on where it is first asked")

    def _is_found_globally(self, own: _Own) -> bool:
        if own.role is _Role.USING_NAMESPACE:
            return not self._table.scopes.has(statements.path_of(own.name))
        if own.role not in (_Role.OPERATOR, _Role.FUNCTION) or self._types & words(own.head):
            return False
        # A library's own names hide the project's, so only C's functions can gain an overload.
        declared = re.compile(rb"[\s*]%s\s*\(" % own.name)
        with_name = (code for code in self._c_codes if own.name in code)
        return own.role is _Role.OPERATOR or any(map(declared.search, with_name))

    def _extends_library(self, namespace: Path, own: _Own) -> bool:
        """Library code never names the project's types, so what needs one is out of its reach."""
        if own.role is _Role.TYPE:
            declared = self._table.named.get(own.name, ())
            return any(each.namespace == namespace for each in declared)
        if self._types & words(own.head):
            return False
        if own.role is _Role.SPECIALISATION:
            return own.name not in self._templates
        if own.role is _Role.FUNCTION and namespace:
            contents = self._table.contents
            return any(own.name in stretch.text for stretch, pieces in contents if pieces)
        return own.role is _Role.OPERATOR and bool(namespace)


@functools.cache
def _declarations_in(code: bytes) -> list[_Own]:
    """Return the declarations in the code. The body of one that isn't understood is a block."""
    declarations, position = [], 0
    while (found := statements.head_at(code, position)).end() < len(code):
        head, stop, position = found[1], code[found.end() : found.end() + 1], found.end() + 1
        if stop == b"}":
            declarations.append(_Own(_Role.CLOSE))
        elif stop == b"{" and (block := BLOCK.fullmatch(head)):
            declarations.append(_Own(_Role.OPEN, undecorated(block[1] or b"")))
        else:
            try:
                position = statements.end_of_declaration(code, head, found.end())
                declarations.append(_classified(code[found.start(1) : position], head))
            except NotUnderstood:
                if stop == b"{":
                    declarations.append(_Own(_Role.OPEN, b"_"))
    return declarations


def _classified(code: bytes, head: bytes) -> _Own:
    bare = undecorated(head)
    outline = statements.without_template_head(outline_of(bare))
    declarator = statements.declarator_in(re.split(rb"[(=]", outline)[0])
    role, name = _Role.OTHER, declarator.name if declarator else b""
    has_arguments = bool(declarator and declarator.has_template_arguments)
    if directive := re.match(rb"\s*using\s+namespace\b(.*)", outline, re.DOTALL):
        role, name = _Role.USING_NAMESPACE, directive[1]
    elif statements.operator_in(bare):
        role, name = _Role.OPERATOR, b"operator"
    elif declarator and b"(" in outline.partition(b"=")[0]:
        role = _Role.OTHER if declarator.owner else _Role.FUNCTION
    elif declared := _TYPE.match(outline):
        name, has_arguments = declared[1].rpartition(b":")[2], bool(declared[2])
        role = _Role.TYPE if b"{" in code else _Role.OTHER
    if (template := _TEMPLATE.match(bare)) and (template[1] or has_arguments):
        role = _Role.SPECIALISATION
    if b"template" in code and _registers(code, head):
        role = _Role.REGISTERING
    return _Own(role, name, bare)


def _registers(code: bytes, head: bytes) -> bool:
    if _EMITTED.search(code) or has_initialised_member(code, head):
        return True
    shape = shape_of(code, head)
    if shape.deciding_types is None or shape.kind is Kind.MEMBER:
        return shape.registers
    # `T f(x);` is far more likely a function than a variable, unless `x` can only be a value.
    parameters = statements.parameters_after(shape.names[0], undecorated(head)) or []
    return any(_VALUE.search(each.partition(b"=")[0]) for each in parameters)
