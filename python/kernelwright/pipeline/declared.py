"""What a project declares about its binaries and its build, read without running anything."""

from __future__ import annotations

import ast
import re
from pathlib import Path
from typing import NamedTuple

from kernelwright.compile.journal import Journal
from kernelwright.config import Config, read_toml, values
from kernelwright.matrix import Binding
from kernelwright.record import SourceArchs
from kernelwright.versions import Release

_OURSELVES = re.compile(r"\s*kernelwright(?![\w.-])", re.IGNORECASE)


def binding_of(project: Path, config: Config) -> Binding:
    """When in doubt, it depends on everything. Each wheel is checked against this later."""
    calls = _extension_calls(project / "setup.py")
    floors = [call.get("stable_abi") for call in calls]
    stable = [Release.of(each) for each in floors if isinstance(each, str) and each[:1].isdigit()]
    is_stable = bool(calls) and len(stable) == len(calls)
    is_limited = bool(calls) and all(
        call.get("py_limited_api", isinstance(call.get("stable_abi"), str)) is True
        for call in calls
    )
    return Binding(
        config.torch_abi or ("stable" if is_stable else "tied"),
        config.python_abi == "abi3" if config.python_abi else is_limited,
        max(stable, default=None),
    )


class Declared(NamedTuple):
    """What our own build_ext switched on, found and limited, in one cell."""

    features: dict[str, bool]
    dependencies: dict[str, str]
    source_archs: list[SourceArchs]
    #: The compiled object of each, which lasts as long as the workspace.
    objects: dict[SourceArchs, Path]


def declared_in(journal: Journal) -> Declared:
    events = journal.events("declared")
    objects = {
        SourceArchs(each["member"], each["source"], each["archs"]): Path(each["object"])
        for event in events
        for each in event["source_archs"]
    }
    return Declared(
        {name: is_on for event in events for name, is_on in event["features"].items()},
        {name: place for event in events for name, place in event["dependencies"].items()},
        list(objects),
        objects,
    )


def build_requirements(project: Path, config: Config) -> list[str]:
    """A cell's build always gets the running copy of kernelwright, so that is left out."""
    document = read_toml(project / "pyproject.toml") or {}
    origin = "pyproject.toml: build-system"
    declared = values.table(document.get("build-system", {}), origin).get("requires", [])
    required = values.list_of(values.text)(declared, f"{origin}.requires")
    return [each for each in (*required, *config.build_requires) if not _OURSELVES.match(each)]


def _extension_calls(script: Path) -> list[dict[str, object]]:
    """The constant keyword arguments of each extension, if the script uses our API."""
    try:
        nodes = list(ast.walk(ast.parse(script.read_bytes())))
    except (OSError, SyntaxError, ValueError):
        return []
    imported = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    imported += [name.name for node in nodes if isinstance(node, ast.Import) for name in node.names]
    if "kernelwright" not in imported:
        return []
    return [
        {word.arg or "": getattr(word.value, "value", word.value) for word in node.keywords}
        for node in nodes
        if isinstance(node, ast.Call) and re.search(r"(?<!Build)Extension$", ast.unparse(node.func))
    ]
