"""Resolve all that a matrix would install, and write it down. No package is downloaded."""

import functools
from collections.abc import Sequence

from packaging.requirements import Requirement

from kernelwright.cell import Cell
from kernelwright.data import table
from kernelwright.environment import Environment
from kernelwright.errors import ConfigError, ProvisionError
from kernelwright.pipeline.tools import beside_torch
from kernelwright.platforms import Platform
from kernelwright.project.declared import build_requirements
from kernelwright.project.planning import Project, project_of
from kernelwright.provision.conda.interpreter import interpreter_install
from kernelwright.provision.conda.toolchain import gcc_install, toolkit_install
from kernelwright.provision.pins import (
    CondaPackage,
    Lock,
    PythonPackage,
    local_file,
    package_in_pylock,
    python_entries,
)
from kernelwright.provision.python_packages import uv
from kernelwright.provision.python_packages.index_settings import torch_access
from kernelwright.provision.python_packages.uv import parse_requirements, with_build_tools
from kernelwright.provision.python_packages.wheel_parts import locate
from kernelwright.provision.torch.full_install import requirement_of
from kernelwright.reporting import say
from kernelwright.versions import Release

#: The wheel tools run on the Python that runs kernelwright. The oldest needs the most packages.
_OLDEST_PYTHON = Release(3, 10)


def resolve_lock(project: Project, cells: Sequence[Cell], env: Environment) -> Lock:
    """Resolve every conda and Python package that these cells would install."""
    if any(cell.system for cell in cells):
        raise ConfigError("System mode installs nothing, so there is nothing to lock.")
    # Companions, and cells that differ only in their archs, share an entry.
    requirements: dict[str, set[str]] = {}
    for cell in cells:
        own = project_of(cell, project)
        shared = requirements.setdefault(python_entries(cell)[0], set())
        shared.update(build_requirements(own.root, own.config), beside_torch(cell))
    python: dict[str, list[PythonPackage]] = {}
    for cell in cells:
        torch, build_tools, wheel_tools = python_entries(cell)
        if torch not in python:
            say(f"Resolving {torch}")
            python[build_tools] = _build_tools(cell, sorted(requirements[torch]), env)
            python[torch] = _with_torch(cell, ["numpy"], env)
        if wheel_tools not in python:
            entries = uv.resolve(table("pins")["wheel_tools"], _OLDEST_PYTHON, env)
            python[wheel_tools] = list(map(package_in_pylock, entries))
    return Lock(Platform.here().conda_subdir, _conda_packages(cells, env), python)


def _conda_packages(cells: Sequence[Cell], env: Environment) -> dict[str, list[CondaPackage]]:
    installs = []
    for cell in cells:
        cuda, platform = cell.cuda, cell.platform
        installs += [gcc_install(platform, cuda), toolkit_install(cuda, platform)]
        installs.append(interpreter_install(cell.python, platform))
    found = {}
    for name, install in {each.stem.name: each for each in installs}.items():
        say(f"Resolving {name}")
        prefixes = install.choose(functools.partial(install.fetch, prefix=None, env=env))
        for folder, packages in prefixes.items():
            if bare := [each.name for each in packages if not each.sha256]:
                raise ProvisionError(f"The channel lists no SHA-256 for {', '.join(bare)}.")
            found[f"{name}/{folder}".rstrip("/")] = packages
    return found


def _with_torch(cell: Cell, others: Sequence[str], env: Environment) -> list[PythonPackage]:
    wanted, access = [requirement_of(cell.torch), *others], torch_access(cell.torch.index, env)
    entries = uv.resolve(wanted, cell.python, env, access=access, platform=cell.platform)
    return list(map(package_in_pylock, entries))


def _build_tools(cell: Cell, requirements: Sequence[str], env: Environment) -> list[PythonPackage]:
    wanted = [
        each
        for each in parse_requirements(requirements, cell.python, cell.platform)
        if each.name != "torch" and not _is_overridden(each, cell, env)
    ]
    for each in wanted:
        if each.url:
            local_file(each)
    needed = with_build_tools(wanted, cell.python, None)
    entries = uv.resolve(needed, cell.python, env, excluded=["torch"], platform=cell.platform)
    pinned = list(map(package_in_pylock, entries))
    return pinned if cell.platform.is_here else [_also_native(each, cell, env) for each in pinned]


def _also_native(pin: PythonPackage, cell: Cell, env: Environment) -> PythonPackage:
    """Admit this machine's files of the same release too, as programs like ninja run natively."""
    try:
        (entry,) = uv.resolve([f"{pin.name}=={pin.version}"], cell.python, env, "--no-deps")
    except uv.NoSuchWheelError:
        return pin
    return pin._replace(sha256=tuple(sorted({*pin.sha256, *package_in_pylock(entry).sha256})))


def _is_overridden(requirement: Requirement, cell: Cell, env: Environment) -> bool:
    """Whether this is a cap on setuptools that the cell's torch rules out."""
    if requirement.name != "setuptools" or all(">" in str(each) for each in requirement.specifier):
        return False
    try:
        wanted = [requirement_of(cell.torch), str(requirement)]
        locate(wanted, cell.python, cell.torch.index, env, platform=cell.platform, with_needs=True)
    except uv.NoSuchWheelError:
        return True
    return False
