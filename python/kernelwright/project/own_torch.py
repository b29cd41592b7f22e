"""What a project needs of torch, read without running anything: which versions, and how much."""

import ast
import configparser
import contextlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet

from kernelwright.cell import Cell
from kernelwright.compat import torches_required
from kernelwright.config import read_toml
from kernelwright.environment import Environment
from kernelwright.project.setup_script import read_setup_script, texts_in
from kernelwright.provision.pins import UNLOCKED, Pins
from kernelwright.provision.torch.full_install import installed_torch
from kernelwright.provision.torch.parts import FULL_TORCH
from kernelwright.wheel.libraries import provider_of


def own_torch_range(project: Path) -> SpecifierSet:
    """Return the range that the project's unconditional requirements on torch leave open."""
    return torches_required(each for each in declared_requirements(project) if not each.marker)


def declared_requirements(project: Path) -> list[Requirement]:
    """Return what the project seems to require. Only a run of its setup.py could tell for sure."""
    requirements = []
    for text in (*_in_pyproject(project), *_in_setup_cfg(project), *_in_setup_script(project)):
        for line in _lines_of(text, project):
            with contextlib.suppress(InvalidRequirement):
                requirements.append(Requirement(re.sub(r"(^|\s)#.*", "", line).strip()))
    return requirements


def _lines_of(text: str, project: Path) -> list[str]:
    """Return the lines of a text, or of the requirements file that it names."""
    if text.endswith(".txt"):
        with contextlib.suppress(OSError, ValueError):
            return (project / text.removeprefix("file:").strip()).read_text("utf-8").splitlines()
    return text.splitlines()


def _in_pyproject(project: Path) -> list[str]:
    match read_toml(project / "pyproject.toml"):
        case {"project": {"dependencies": list(listed)}}:
            return list(map(str, listed))
        case {"tool": {"setuptools": {"dynamic": {"dependencies": {"file": files}}}}}:
            return list(map(str, files)) if isinstance(files, list) else [str(files)]
    return []


def _in_setup_cfg(project: Path) -> list[str]:
    parser = configparser.RawConfigParser()
    with contextlib.suppress(configparser.Error, UnicodeError):
        parser.read(project / "setup.cfg", "utf-8")
    return [parser.get("options", "install_requires", fallback="")]


def _in_setup_script(project: Path) -> Iterator[str]:
    """Yield the strings in `install_requires`, and in the variables that it names."""
    nodes = read_setup_script(project / "setup.py").nodes
    names = set()
    for node in nodes:
        if isinstance(node, ast.keyword) and node.arg == "install_requires":
            yield from texts_in(node.value)
            names |= {each.id for each in ast.walk(node.value) if isinstance(each, ast.Name)}
    assignments = [each for each in nodes if isinstance(each, ast.Assign)]
    for name in names:
        values = [each.value for each in assignments if ast.unparse(each.targets[0]) == name]
        # Of several assignments, only a run could tell which one counts.
        if len(values) == 1:
            yield from texts_in(values[0])


def headers_suffice(project: Path, cell: Cell, env: Environment, pins: Pins = UNLOCKED) -> bool:
    """Whether to build from torch's headers. An installed torch wins, as it allows a trial load."""
    # A part of a wheel can't be checked against the hash in a lock file. A cross build links
    # against the CUDA runtime that comes with torch.
    if cell.system or pins.is_locked or not cell.platform.is_here or env.switch(FULL_TORCH):
        return False
    return _only_declares(project / "setup.py") and not installed_torch(
        cell.python, cell.torch, env
    )


def _only_declares(script: Path) -> bool:
    """Whether it uses our API, imports nothing that may import torch, and links no CUDA library."""
    _, modules, texts = read_setup_script(script)
    harmless = {*sys.stdlib_module_names, "setuptools"}
    others = {module for module in modules if module.partition(".")[0] not in harmless}
    return others == {"kernelwright"} and not any(map(_names_a_cuda_library, texts))


def _names_a_cuda_library(text: str) -> bool:
    """Whether `text` names a CUDA library that comes with torch. The toolkit has cudart."""
    name = text.removeprefix("-l")
    return name != "cudart" and provider_of(f"lib{name}.so") == "cuda"
