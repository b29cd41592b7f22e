"""The tools that build for a user's own environment: ours, around that environment's torch."""

from __future__ import annotations

from collections.abc import Sequence

from kernelwright.cell import Cell
from kernelwright.environment import Environment
from kernelwright.files import write_atomically
from kernelwright.install.target import TargetEnvironment
from kernelwright.pipeline.tools import Tools
from kernelwright.provision.completeness import SHARED_TORCH_NAME
from kernelwright.provision.conda import channel
from kernelwright.provision.conda.interpreter import provision_interpreter
from kernelwright.provision.conda.toolchain import Toolchain, provision_toolchain
from kernelwright.provision.install_dir import InstallDir
from kernelwright.provision.pins import UNLOCKED
from kernelwright.provision.python_env import PythonEnv
from kernelwright.provision.python_packages import uv
from kernelwright.provision.python_packages.requirements import parse_requirements, with_build_tools
from kernelwright.provision.python_packages.wheel_tools import provision_wheel_tools
from kernelwright.provision.torch.full_install import check_cuda
from kernelwright.reporting import say
from kernelwright.toolchain.cuda import choose_toolkit, find_toolkits
from kernelwright.toolchain.host import find_host_compiler

#: torch's headers include those of these libraries, which our toolkits leave to NVIDIA's wheels.
_CUDA_LIBRARIES = "cuda-toolkit[cublas,cufft,curand,cusolver,cusparse,nvrtc]"


def tools_for_target(
    target: TargetEnvironment, cell: Cell, requirements: Sequence[str], env: Environment
) -> Tools:
    """Find or install the tools of a cell from `cell_for`. The target itself is not changed."""
    if cell.system:
        choice = choose_toolkit(find_toolkits(env, target.import_dirs), target.torch, cell.cuda)
        for warning in choice.warnings:
            say(warning)
        toolchain = Toolchain(choice.toolkit, find_host_compiler(env), ())
    else:
        check_cuda(target.torch, cell.cuda)
        toolchain = provision_toolchain(cell.cuda, env)
        if not _has_cuda_library_headers(target):
            requirements = [*requirements, f"{_CUDA_LIBRARIES}=={cell.cuda}.*"]
    python = _build_environment(target, cell, requirements, env)
    return Tools(toolchain, python, provision_wheel_tools(env, UNLOCKED))


def _has_cuda_library_headers(target: TargetEnvironment) -> bool:
    """Whether torch came with NVIDIA's wheels. One from conda, or built from source, has none."""
    return any(any(each.glob("nvidia/*/include/cusparse.h")) for each in target.import_dirs)


def _build_environment(
    target: TargetEnvironment, cell: Cell, requirements: Sequence[str], env: Environment
) -> PythonEnv:
    """Return a small venv with the build requirements, which also sees the target's packages."""
    wanted = parse_requirements(requirements, target.release)
    needed = with_build_tools(wanted, target.release, target.torch)
    # Our own GCC needs a Python whose headers are whole, and the target's may have none.
    interpreter = target.base_python
    if not cell.system:
        interpreter = provision_interpreter(target.release, env, UNLOCKED)
    directory = InstallDir.named(
        env.home / "envs" / f"tools-py{target.release}",
        [channel.subdir(), str(interpreter), *map(str, target.import_dirs), *needed],
        f"build tools outside {target.prefix}: {', '.join(needed)}",
        "bin/python",
    )

    def install() -> tuple[str, ...]:
        packages = uv.create_venv(
            directory.folder, interpreter, needed, None, env, excluded=["torch"]
        )
        listing = "".join(f"{folder}\n" for folder in target.import_dirs)
        write_atomically(uv.site_dir(directory.folder) / SHARED_TORCH_NAME, listing)
        return packages

    directory.ensure(install, env)
    site_dirs = (uv.site_dir(directory.folder), *target.import_dirs)
    packages = uv.installed_packages(site_dirs)
    program = directory.folder / "bin/python"
    return PythonEnv(program, directory.folder, site_dirs, target.torch, packages)
