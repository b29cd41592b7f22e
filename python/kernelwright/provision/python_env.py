"""The Python environments of a build: its tools, which see a shared torch, and our own tools."""

import contextlib
import dataclasses
import importlib.metadata
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.requirements import Requirement

from kernelwright import process
from kernelwright.binary.elf import read_elf
from kernelwright.binary.tables import DamagedBinaryError
from kernelwright.cell import TorchSource
from kernelwright.data import table
from kernelwright.environment import Environment
from kernelwright.errors import ToolchainError
from kernelwright.files import write_atomically
from kernelwright.matrix.torch_builds import with_index
from kernelwright.platforms import Platform
from kernelwright.provision.conda.interpreter import (
    has_whole_headers,
    provision_interpreter,
    repair_interpreter,
)
from kernelwright.provision.install_dir import InstallDir
from kernelwright.provision.pins import UNLOCKED, Pins
from kernelwright.provision.python_packages import uv
from kernelwright.provision.python_packages.index_settings import clean_variables
from kernelwright.provision.python_packages.uv import parse_requirements, with_build_tools
from kernelwright.provision.torch.full_install import check_cuda, provision_torch
from kernelwright.provision.torch.parts import provision_headers
from kernelwright.stamps import stamp_of
from kernelwright.toolchain.host import HostCompiler
from kernelwright.toolchain.python import Python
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
    platform = torch.platform if torch else Platform.here()
    wanted = parse_requirements(requirements, python, platform)
    torch = with_index(torch, env) if torch else None
    repair_interpreter(python, platform, env, pins)
    installed: TorchInstall | None = None
    shared_packages: list[str] = []
    if torch and stubs_by:
        installed, shared_packages = provision_headers(python, torch, stubs_by, env)
    elif torch:
        installed, shared_packages = provision_torch(python, torch, env, pins)
    if installed:
        check_cuda(installed, cuda)
    shared = [installed.site_dir] if installed else []
    made = _tools_env(python, None, wanted, installed, shared, shared_packages, platform, env, pins)
    return dataclasses.replace(made, has_only_headers=bool(stubs_by))


def python_env_around(
    target: Python, requirements: Sequence[str], env: Environment, *, system: bool
) -> PythonEnv:
    """Return a venv that sees the packages of a user's own Python, and has those that it lacks."""
    present = dict(each.split("==") for each in uv.installed_packages(target.import_dirs))
    tools = {each.name for each in parse_requirements(table("pins")["build_tools"], target.release)}
    wanted = []
    for each in parse_requirements(requirements, target.release):
        # As under pip, the build gets the numpy or torchvision that the result will run with.
        is_met = each.name in present and each.specifier.contains(present[each.name], True)
        if not is_met or each.url or each.extras or each.name in tools:
            wanted.append(each)
    # Our own GCC needs a Python whose headers are whole, and the target's may have none.
    # Its own comes first, as conda's torch loads under no other.
    base, here = target.base_python, Platform.here()
    if not (system or has_whole_headers(target.include_dir)):
        base = provision_interpreter(target.release, here, env, UNLOCKED)
    return _tools_env(target.release, base, wanted, target.torch, target.import_dirs, [], here, env)


def _tools_env(
    python: Release,
    interpreter: Path | None,
    wanted: Sequence[Requirement],
    torch: TorchInstall | None,
    shared: Sequence[Path],
    shared_packages: Sequence[str],
    platform: Platform,
    env: Environment,
    pins: Pins = UNLOCKED,
) -> PythonEnv:
    """Return a venv with our build tools and `wanted`, which also sees the `shared` folders."""
    needed = with_build_tools(wanted, python, torch)
    recipe = [platform.conda_subdir, str(interpreter), *map(str, shared), *shared_packages, *needed]
    recipe += map(repr, pins.build_tools or ())
    for each in wanted:
        if each.url and each.url.startswith("file:"):  # A local wheel may be built anew.
            recipe.append(str(stamp_of(unquote(urlsplit(each.url).path))))
    description = f"{', '.join(needed)} for Python {python}{platform.remark}"
    directory = InstallDir.named(
        env.home / f"envs/tools-py{python}", recipe, description, "bin/python"
    )
    prefix = directory.folder

    def install() -> tuple[str, ...]:
        base = interpreter or provision_interpreter(python, platform, env, pins)
        excluded = ["torch"] if torch else []
        packages = uv.create_venv(prefix, base, needed, pins.build_tools, env, excluded=excluded)
        if not platform.is_here and (programs := _programs_in(uv.site_dir(prefix))):
            natively = ["--reinstall", "--no-deps", uv.platform_option(Platform.here())]
            uv.install(prefix, programs, pins.build_tools, env, *natively)
        listing = "".join(f"{folder}\n" for folder in shared)
        write_atomically(uv.site_dir(prefix) / "shared-torch.pth", listing)
        # Byte-compiles what builds import, even for users who set PYTHONDONTWRITEBYTECODE.
        warm_up: process.Command = [prefix / "bin/python", "-I", "-c", _BUILD_IMPORTS]
        process.capture(warm_up, env=clean_variables(env), check=False)
        return packages

    directory.ensure(install, env)
    site_dirs = (uv.site_dir(prefix), *shared)
    packages = uv.installed_packages(site_dirs)
    return PythonEnv(prefix / "bin/python", prefix, site_dirs, torch, packages)


def _programs_in(site: Path) -> list[str]:
    """Return name==version of the packages that only wrap a program, as ninja and cmake do."""
    found = []
    for package in importlib.metadata.distributions(path=[str(site)]):
        fits_any_python = "-none-" in (package.read_text("WHEEL") or "")
        files = (Path(str(each.locate())) for each in package.files or ())
        if fits_any_python and any(map(_is_compiled_program, files)):
            found.append(f"{package.name}=={package.version}")
    return found


def _is_compiled_program(file: Path) -> bool:
    with contextlib.suppress(DamagedBinaryError, OSError):
        return os.access(file, os.X_OK) and read_elf(file).is_program
    return False


def current_python_env(env: Environment) -> PythonEnv:
    """Describe the running interpreter, for system mode."""
    search_path = [Path(entry).absolute() for entry in sys.path if os.path.isdir(entry)]
    torch = find_torch(search_path)
    if torch is None or not (torch.cuda or torch.hip):
        found = f"torch {torch.version}, which has no CUDA," if torch else "no torch"
        raise ToolchainError(
            f"System mode builds with the installed torch, but there is {found} in {sys.prefix}.",
            "Install a CUDA build of torch there, or leave system mode to have one installed.",
            code="no-torch",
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
    arguments = (directory.folder, Path(sys.executable), tools, pins.wheel_tools, env)
    directory.ensure(lambda: uv.create_venv(*arguments, "--compile-bytecode"), env)
    return directory.folder / "bin"


def wheel_tools_dir(env: Environment, pins: Pins) -> InstallDir:
    tools = table("pins")["wheel_tools"]
    recipe = [Platform.here().conda_subdir, *tools, *map(repr, pins.wheel_tools or ())]
    return InstallDir.named(
        env.home / "envs/wheel-tools", recipe, " and ".join(tools), "bin/python"
    )
