"""What a project declares about its binaries and its build, read without running anything."""

import ast
import re
from pathlib import Path
from typing import NamedTuple

from kernelwright.cell import TorchAbi
from kernelwright.config import Config, read_toml, values
from kernelwright.matrix.expansion import Binding
from kernelwright.project.setup_script import read_setup_script
from kernelwright.versions import Release

_OURSELVES = re.compile(r"\s*kernelwright(?![\w.-])", re.IGNORECASE)
_DEFAULT_BACKEND = "setuptools.build_meta:__legacy__"
_PLAIN = ("SharedLibrary", "MakeLibrary")
_TORCH_FREE = (*_PLAIN, "Pybind11Extension")


class _Call(NamedTuple):
    """One extension in a setup.py."""

    #: The name of our class, or nothing for another's.
    kind: str
    keywords: dict[str, object]

    @property
    def stable_abi(self) -> Release | None:
        floor = self.keywords.get("stable_abi")
        return Release.of(floor) if isinstance(floor, str) and floor[:1].isdigit() else None

    @property
    def any_python(self) -> bool:
        is_limited = self.keywords.get("py_limited_api", self.stable_abi is not None) is True
        return is_limited or self.kind in _PLAIN


def binding_of(project: Path, config: Config) -> Binding:
    """Return how the project's binaries depend on torch and Python: in doubt, on both.

    Each wheel is checked against this later.
    """
    calls = _extension_calls(project / "setup.py")
    floors = [call.stable_abi for call in calls if call.kind not in _TORCH_FREE]
    found: TorchAbi = "tied" if not calls or None in floors else "stable" if floors else "none"
    any_python = bool(calls) and all(call.any_python for call in calls)
    return Binding(
        config.torch_abi or found,
        config.python_abi == "abi3" if config.python_abi else any_python,
        max(filter(None, floors), default=None),
    )


def packages_to_compile_with(project: Path, config: Config) -> list[str]:
    """Return the packages whose headers the project's extensions need."""
    if binding_of(project, config).torch_abi != "none":
        return ["torch"]
    kinds = {call.kind for call in _extension_calls(project / "setup.py")}
    return ["pybind11"] if "Pybind11Extension" in kinds else []


def build_requirements(project: Path, config: Config) -> list[str]:
    """Return the packages that the build needs, except kernelwright, which a cell provides."""
    required = (*build_system(project).requires, *config.build_requires)
    return [each for each in required if not _OURSELVES.match(each)]


def requires_kernelwright(project: Path) -> bool:
    """Whether pip installs kernelwright before it builds the project."""
    return any(map(_OURSELVES.match, build_system(project).requires))


class BuildSystem(NamedTuple):
    """The `[build-system]` table of a pyproject.toml, with pip's defaults."""

    requires: tuple[str, ...]
    backend: str
    backend_path: tuple[str, ...]


def build_system(project: Path) -> BuildSystem:
    document = read_toml(project / "pyproject.toml") or {}
    origin = "pyproject.toml: build-system"
    table = values.table(document.get("build-system", {}), origin)
    texts = values.list_of(values.text)
    return BuildSystem(
        texts(table.get("requires", []), f"{origin}.requires"),
        values.text(table.get("build-backend", _DEFAULT_BACKEND), f"{origin}.build-backend"),
        texts(table.get("backend-path", []), f"{origin}.backend-path"),
    )


def _extension_calls(script: Path) -> list[_Call]:
    """Return each extension with its constant keyword arguments, if the script uses our API."""
    nodes, modules, _ = read_setup_script(script)
    ours = {
        name.asname or name.name: name.name
        for node in nodes
        if isinstance(node, ast.ImportFrom) and node.module == "kernelwright"
        for name in node.names
    }
    calls = []
    for node in nodes if "kernelwright" in modules else ():
        if isinstance(node, ast.Call):
            called = ast.unparse(node.func)
            kind = ours.get(called) or called.partition("kernelwright.")[2]
            if kind in _PLAIN or re.search(r"(?<!Build)Extension$", kind or called):
                keywords = {w.arg or "": getattr(w.value, "value", w.value) for w in node.keywords}
                calls.append(_Call(kind, keywords))
    return calls
