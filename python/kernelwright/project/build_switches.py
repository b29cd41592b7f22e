"""Find the variables that must be set before a setup.py compiles its kernels."""

import ast
import re
from collections.abc import Iterator

from kernelwright.project.setup_script import SetupScript, texts_in

#: Variables, each with the value to give it.
Switches = dict[str, str]

_VARIABLE = re.compile(r"[A-Z][A-Z0-9_]+")
#: A variable with such a name is a switch wherever the script mentions it.
_FORCE = re.compile(r"(?:\w+_)?FORCE_(?:BUILD|CUDA)")
#: One with such a name is a switch if the script reads it, and it is off by default.
_ASKS_FOR_CUDA = re.compile(r"(?:\w+_)?(?:BUILD|WITH|USE|ENABLE)_CUDA(?:_(?:EXT|OPS|BUILD)\w*)?")
#: These ask for something other than CUDA, or hold a value that is not a yes or a no.
_NEVER_SET = re.compile(
    r"(?:^|_)(?:NO|SKIP|DISABLE|WITHOUT|ONLY|CPU|ROCM|HIP|XPU|NPU|MPS|MUSA|DEBUG|TESTS?)(?:_|$)"
    r"|(?:^|_)(?:HOME|PATH|DIR|ROOT|PREFIX|LIST|ARCHS?|VERSION)$"
)
_ON = ("1", "true", "on", "yes", "y")
_OFF = ("0", "false", "off", "no", "n", "")
#: How many assignments and function calls are followed from one condition.
_DEPTH = 6


def switches_in(script: SetupScript) -> Switches:
    """Return the variables that the script's CUDA extensions wait for, sorted by name.

    One that guards only some of the extensions is an option, and is left to the user.
    """
    reader = _Reader(script.nodes)
    named = [text for text in script.texts if _FORCE.fullmatch(text)]
    named += filter(_ASKS_FOR_CUDA.fullmatch, filter(None, map(_variable_off_in, script.nodes)))
    found = {name: _value_tested(script.nodes, name) for name in named}
    guards = [reader.needed_to_reach(call, _DEPTH) for call in _extension_calls(script.nodes)]
    for name, value in guards[0].items() if guards else ():
        if all(name in each for each in guards):
            found[name] = value
    return {name: found[name] for name in sorted(found) if not _NEVER_SET.search(name)}


class _Reader:
    """Follows the conditions in a script back to the variables that decide them."""

    def __init__(self, nodes: list[ast.AST]) -> None:
        self._nodes = nodes
        self._parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}

    def needed_to_reach(self, node: ast.AST, depth: int) -> Switches:
        """Return the switches that the conditions around a node and the returns above it need."""
        found: Switches = {}
        while parent := self._parents.get(node):
            for test, outcome in _conditions_on(node, parent):
                found |= self._needed_for(test, outcome, depth)
            if isinstance(parent, ast.FunctionDef) and depth:
                calls = [each for each in self._nodes if _called_name(each) == parent.name]
                if len(calls) == 1:
                    found |= self.needed_to_reach(calls[0], depth - 1)
            node = parent
        return found

    def _needed_for(self, test: ast.expr, outcome: bool, depth: int, word: str = "1") -> Switches:
        """Return the switches that give `test` this outcome, where `word` is what means "on"."""
        if name := _variable_off_in(test):
            return {name: word} if outcome else {}
        parts: list[ast.expr] = []
        match test:
            case ast.UnaryOp(op=ast.Not(), operand=operand):
                parts, outcome = [operand], not outcome
            case ast.BoolOp(values=operands):
                parts = operands
            case ast.Compare(left=left, ops=[operator], comparators=[right]):
                compared = _constants_in(right)
                on_words = [each for each in compared if each.lower() in _ON]
                is_off = bool(compared) and all(each.lower() in _OFF for each in compared)
                if on_words or is_off or compared == ["None"]:
                    is_equal = isinstance(operator, ast.Eq | ast.In | ast.Is)
                    is_on_if_true = is_equal == bool(on_words)
                    parts, outcome = [left], outcome == is_on_if_true
                    word = on_words[0] if on_words else word
            case ast.Call(func=ast.Attribute(value=inner, attr="lower" | "upper" | "strip")):
                parts = [inner]
            case ast.Call(func=ast.Name(id="int" | "bool" | "strtobool"), args=[inner]):
                parts = [inner]
            case ast.Name(id=name) | ast.Call(func=ast.Name(id=name), args=[]) if depth:
                parts, depth = list(self._values_of(name)), depth - 1
        found: Switches = {}
        for part in parts:
            found |= self._needed_for(part, outcome, depth, word)
        return found

    def _values_of(self, name: str) -> Iterator[ast.expr]:
        """Yield what is assigned to a name, or what the function of that name returns."""
        for node in self._nodes:
            match node:
                case (
                    ast.Assign(targets=[ast.Name(id=target)], value=value)
                    | ast.AnnAssign(target=ast.Name(id=target), value=ast.expr() as value)
                ) if target == name:
                    yield value
                case ast.FunctionDef() if node.name == name:
                    returns = [each for each in ast.walk(node) if isinstance(each, ast.Return)]
                    yield from (each.value for each in returns if each.value)


def _conditions_on(node: ast.AST, parent: ast.AST) -> Iterator[tuple[ast.expr, bool]]:
    """Yield each test in `parent` that decides whether `node` runs, with the outcome it needs."""
    if isinstance(parent, ast.IfExp) and node is not parent.test:
        yield parent.test, node is parent.body
    if isinstance(parent, ast.If) and node is not parent.test:
        yield parent.test, node in parent.body
    if isinstance(parent, ast.FunctionDef | ast.If) and node in parent.body:
        for earlier in parent.body[: parent.body.index(node)]:
            if isinstance(earlier, ast.If) and isinstance(earlier.body[-1], ast.Return):
                yield earlier.test, False


def _variable_off_in(node: ast.AST) -> str | None:
    """Return the variable that this expression reads, unless its default is not "off"."""
    match node:
        case ast.Call(func=function, args=[ast.Constant(value=str(name)), *rest]):
            # This also takes a project's own helper, such as env_flag("NAME").
            is_read = re.search(r"env|flag|enabled", ast.unparse(function), re.IGNORECASE)
            defaults = [*rest, *(keyword.value for keyword in node.keywords)]
            is_off = all(
                isinstance(each, ast.Constant) and str(each.value).lower() in (*_OFF, "none")
                for each in defaults
            )
            return name if is_read and is_off and _VARIABLE.fullmatch(name) else None
        case ast.Compare(left=ast.Constant(value=str(name)), ops=[ast.In()], comparators=[where]):
            is_read_here = ast.unparse(where).endswith("environ")
            return name if is_read_here and _VARIABLE.fullmatch(name) else None
    return None


def _extension_calls(nodes: list[ast.AST]) -> list[ast.AST]:
    """Return the calls that declare CUDA extensions, or else extensions of any kind."""
    of_cuda = [node for node in nodes if _called_name(node) == "CUDAExtension"]
    return of_cuda or [n for n in nodes if re.search(r"(?<!Build)Extension$", _called_name(n))]


def _called_name(node: ast.AST) -> str:
    match node:
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
            return name
    return ""


def _constants_in(tree: ast.AST) -> list[str]:
    return [str(node.value) for node in ast.walk(tree) if isinstance(node, ast.Constant)]


def _value_tested(nodes: list[ast.AST], variable: str) -> str:
    """Return the word for "on" that the script compares `variable` with."""
    for node in nodes:
        if isinstance(node, ast.Compare) and variable in texts_in(node.left):
            for text in texts_in(node.comparators[0]):
                if text.lower() in _ON:
                    return text
    return "1"
