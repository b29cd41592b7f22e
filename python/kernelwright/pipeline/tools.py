"""The tools of one cell: all ours, this Python's, or ours around the torch of a user's Python."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kernelwright.builder.compilers import cell_toolchain
from kernelwright.builder.context import TO_INSTALL, TO_SHIP, Duties
from kernelwright.cell import Cell
from kernelwright.environment import Environment
from kernelwright.project.own_torch import headers_suffice
from kernelwright.project.planning import Project
from kernelwright.provision.conda.toolchain import Toolchain
from kernelwright.provision.pins import UNLOCKED, Pins
from kernelwright.provision.python_env import (
    PythonEnv,
    current_python_env,
    provision_python_env,
    provision_wheel_tools,
    python_env_around,
)
from kernelwright.provision.torch.full_install import check_cuda
from kernelwright.toolchain.python import Python
from kernelwright.toolchain.toolkit import arch_support
from kernelwright.toolchain.torch import TorchInstall
from kernelwright.versions import Release

#: torch's headers include those of these libraries, which our toolkits leave to NVIDIA's wheels.
_CUDA_LIBRARIES = "cublas,cufft,curand,cusolver,cusparse,nvrtc"
_FIRST_WITH_NVIDIAS_WHEELS = {"aarch64": Release(2, 9)}


class Tools(NamedTuple):
    """All that is installed for one cell to build with."""

    toolchain: Toolchain
    python: PythonEnv
    #: Holds auditwheel and patchelf.
    wheel_tools: Path
    duties: Duties = TO_SHIP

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
        toolchain = cell_toolchain(cell, python.torch, python.site_dirs, env, pins)
    else:
        toolchain = cell_toolchain(cell, None, (), env, pins)
        if cell.archs:
            # This fails before gigabytes of torch are fetched.
            arch_support(toolchain.toolkit, env).require(cell.archs, f"The archs of {cell.id}")
        only_headers = project and headers_suffice(project.root, cell, env, pins)
        stubs_by = toolchain.host if only_headers else None
        requirements = [*requirements, *beside_torch(cell)]
        python = provision_python_env(
            cell.python, cell.torch, cell.cuda, requirements, env, pins, stubs_by=stubs_by
        )
    return Tools(toolchain, python, provision_wheel_tools(env, pins))


def beside_torch(cell: Cell) -> list[str]:
    """Return NVIDIA's wheels, if the cell's torch is one that holds their libraries alone."""
    if cell.torch.release >= _FIRST_WITH_NVIDIAS_WHEELS.get(str(cell.platform), cell.torch.release):
        return []
    return [f"cuda-toolkit[cudart,{_CUDA_LIBRARIES}]=={cell.cuda}.*"]


def tools_for_target(
    target: Python, cell: Cell, requirements: Sequence[str], env: Environment
) -> Tools:
    """Find or install the tools that build for a user's own Python, which is not changed."""
    assert target.torch is not None
    if not cell.system:
        check_cuda(target.torch, cell.cuda)
        # A torch from conda, or one built from source, came without NVIDIA's wheels.
        if not any(any(each.glob("nvidia/*/include/cusparse.h")) for each in target.import_dirs):
            requirements = [*requirements, f"cuda-toolkit[{_CUDA_LIBRARIES}]=={cell.cuda}.*"]
    toolchain = cell_toolchain(cell, target.torch, target.import_dirs, env, UNLOCKED)
    python = python_env_around(target, requirements, env, system=cell.system)
    return Tools(toolchain, python, provision_wheel_tools(env, UNLOCKED), TO_INSTALL)
