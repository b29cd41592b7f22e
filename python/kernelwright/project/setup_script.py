"""Read a project's setup.py without running it. This is the only place that parses one."""

import ast
import functools
from pathlib import Path
from typing import NamedTuple


class SetupScript(NamedTuple):
    """The facts of a setup.py. One that is absent or can't be parsed has none."""

    #: Every node of its syntax tree.
    nodes: list[ast.AST]
    #: The full name of each module that it imports, and "." for `from . import name`.
    modules: set[str]
    #: Its string constants.
    texts: list[str]


def read_setup_script(script: Path) -> SetupScript:
    """Return the facts of the setup.py at this path. Equal content is parsed only once."""
    try:
        return _parse(script.read_bytes())
    except (OSError, SyntaxError, ValueError):
        return _parse(b"")


def texts_in(tree: ast.AST) -> list[str]:
    """Return the string constants in this part of a syntax tree."""
    constants = (node.value for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return [each for each in constants if isinstance(each, str)]


@functools.cache
def _parse(source: bytes) -> SetupScript:
    tree = ast.parse(source)
    nodes = list(ast.walk(tree))
    modules = {name.name for node in nodes if isinstance(node, ast.Import) for name in node.names}
    modules |= {node.module or "." for node in nodes if isinstance(node, ast.ImportFrom)}
    return SetupScript(nodes, modules, texts_in(tree))
