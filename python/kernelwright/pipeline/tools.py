"""The toolchain and environments of one cell."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kernelwright.arch.lists import ArchSupport
from kernelwright.cell import Cell
from kernelwright.environment import Environment
from kernelwright.project.light_torch import headers_suffice
from kernelwright.project.planning import Project
from kernelwright.provision.conda.toolchain import Toolchain, provision_toolchain
from kernelwright.provision.pins import Pins
from kernelwright.provision.python_env import PythonEnv, current_python_env, provision_python_env
from kernelwright.provision.python_packages.wheel_tools import provision_wheel_tools
from kernelwright.reporting import say
from kernelwright.toolchain.cuda import choose_toolkit, find_toolkits, nvcc_archs
from kernelwright.toolchain.host import find_host_compiler
from kernelwright.toolchain.torch import TorchInstall


class Tools(NamedTuple):
    """All that is installed for one cell to build with."""

    toolchain: Toolchain
    python: PythonEnv
    #: Holds auditwheel and patchelf.
    wheel_tools: Path

    @property
    def torch(self) -> TorchInstall:
        assert self.python.torch is not None
        return self.python.torch


def tools_for(
    cell: Cell,
    requirements: Sequence[str],
    env: Environment,
    pins: Pins,
    project: Project | None = None,
) -> Tools:
    """Find or install a cell's tools. To build `project`, torch's headers may be enough."""
    if cell.system:
        python = current_python_env(env)
        choice = choose_toolkit(find_toolkits(env, python.site_dirs), python.torch, cell.cuda)
        for warning in choice.warnings:
            say(warning)
        toolchain = Toolchain(choice.toolkit, find_host_compiler(env), ())
    else:
        toolchain = provision_toolchain(cell.cuda, env, pins)
        if cell.archs:
            # This fails before gigabytes of torch are fetched.
            support = ArchSupport(cell.cuda, nvcc_archs(toolchain.toolkit, env))
            support.require(cell.archs, f"The archs of {cell.id}")
        only_headers = project and headers_suffice(project.root, cell, env, pins)
        stubs_by = toolchain.host if only_headers else None
        python = provision_python_env(
            cell.python, cell.torch, cell.cuda, requirements, env, pins, stubs_by=stubs_by
        )
    return Tools(toolchain, python, provision_wheel_tools(env, pins))
