"""The Python environments of a build: its tools, which see a shared torch, and our own tools."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelwright import process
from kernelwright.cell import TorchSource
from kernelwright.data import table
from kernelwright.environment import Environment
from kernelwright.errors import ToolchainError
from kernelwright.files import write_atomically
from kernelwright.matrix.torch_builds import with_index
from kernelwright.provision.completeness import SHARED_TORCH_NAME
from kernelwright.provision.conda import channel
from kernelwright.provision.conda.interpreter import provision_interpreter, repair_interpreter
from kernelwright.provision.install_dir import InstallDir
from kernelwright.provision.pins import UNLOCKED, Pins
from kernelwright.provision.python_packages import uv
from kernelwright.provision.python_packages.requirements import parse_requirements, with_build_tools
from kernelwright.provision.torch.full_install import check_cuda, provision_torch
from kernelwright.provision.torch.headers import provision_headers
from kernelwright.toolchain.host import HostCompiler
from kernelwright.toolchain.torch import TorchInstall, find_torch
from kernelwright.versions import Release

_BUILD_IMPORTS = (
    "import setuptools.build_meta, setuptools.command.bdist_wheel, "
    "setuptools.command.build_ext, setuptools.config.pyprojecttoml"
)


@dataclass(frozen=True)
class PythonEnv:
    python: Path
    prefix: Path
    #: Its own site-packages and then torch's, in import order.
    site_dirs: tuple[Path, ...]
    #: The torch that it sees. None only if none was asked for.
    torch: TorchInstall | None
    #: Every package that it sees, as name==version.
    packages: tuple[str, ...]
    #: If true, `torch` can be compiled and linked against, but not imported.
    has_only_headers: bool = False


def provision_python_env(
    python: Release,
    torch: TorchSource | None,
    cuda: Release,
    requirements: Sequence[str],
    env: Environment,
    pins: Pins = UNLOCKED,
    *,
    stubs_by: HostCompiler | None = None,
) -> PythonEnv:
    """Return an environment with this torch and these packages. It is shared: never change it.

    With `stubs_by`, it has only torch's headers, and link stubs made by that compiler.
    """
    wanted = parse_requirements(requirements, python)
    torch = with_index(torch, env) if torch else None
    repair_interpreter(python, env, pins)
    installed: TorchInstall | None = None
    shared_packages: list[str] = []
    if torch and stubs_by:
        installed, shared_packages = provision_headers(python, torch, stubs_by, env)
    elif torch:
        installed, shared_packages = provision_torch(python, torch, env, pins)
    if installed:
        check_cuda(installed, cuda)
    shared = [installed.site_dir] if installed else []
    needed = with_build_tools(wanted, python, installed)
    directory = InstallDir.named(
        env.home / "envs" / f"tools-py{python}",
        [channel.subdir(), *map(str, shared), *shared_packages, *needed, *pins.python_recipe],
        f"{', '.join(needed)} for Python {python}",
        "bin/python",
    )

    def install() -> tuple[str, ...]:
        interpreter = provision_interpreter(python, env, pins)
        excluded = ["torch"] if installed else []
        uv.create_venv(
            directory.folder, interpreter, needed, pins.build_tools, env, excluded=excluded
        )
        own = uv.site_dir(directory.folder)
        write_atomically(own / SHARED_TORCH_NAME, "".join(f"{folder}\n" for folder in shared))
        # Byte-compiles what builds import, even for users who set PYTHONDONTWRITEBYTECODE.
        warm_up: process.Command = [directory.folder / "bin/python", "-I", "-c", _BUILD_IMPORTS]
        process.capture(warm_up, env=uv.clean_variables(env), check=False)
        return uv.installed_packages([own, *shared])

    packages = tuple(directory.ensure(install, env))
    site_dirs = (uv.site_dir(directory.folder), *shared)
    program = directory.folder / "bin/python"
    return PythonEnv(program, directory.folder, site_dirs, installed, packages, bool(stubs_by))


def current_python_env(env: Environment) -> PythonEnv:
    """Describe the running interpreter, for system mode."""
    search_path = [Path(entry).absolute() for entry in sys.path if os.path.isdir(entry)]
    torch = find_torch(search_path)
    if torch is None or not (torch.cuda or torch.hip):
        found = f"torch {torch.version}, which has no CUDA," if torch else "no torch"
        raise ToolchainError(
            f"System mode builds with the installed torch, but there is {found} in {sys.prefix}.",
            "Install a CUDA build of torch there, or leave system mode to have one installed.",
        )
    site_dirs = tuple(
        folder
        for folder in dict.fromkeys(search_path)
        if folder.name in ("site-packages", "dist-packages") or folder == torch.site_dir
    )
    packages = uv.installed_packages(site_dirs)
    return PythonEnv(Path(sys.executable), Path(sys.prefix), site_dirs, torch, packages)


def provision_wheel_tools(env: Environment, pins: Pins = UNLOCKED) -> Path:
    """Install both programs if need be, and return their folder. auditwheel needs it on PATH."""
    directory, tools = wheel_tools_dir(env, pins), table("pins")["wheel_tools"]

    def install() -> tuple[str, ...]:
        return uv.create_venv(
            directory.folder,
            Path(sys.executable),
            tools,
            pins.wheel_tools,
            env,
            "--compile-bytecode",
        )

    directory.ensure(install, env)
    return directory.folder / "bin"


def wheel_tools_dir(env: Environment, pins: Pins) -> InstallDir:
    tools = table("pins")["wheel_tools"]
    recipe = [channel.subdir(), *tools, *map(repr, pins.wheel_tools or ())]
    return InstallDir.named(
        env.home / "envs/wheel-tools", recipe, " and ".join(tools), "bin/python"
    )
