"""The compilers and archs of a build: a cell's, or else those of this machine."""

from __future__ import annotations

import sys
import sysconfig
from pathlib import Path

from kernelwright.arch.lists import ArchSupport
from kernelwright.arch.sets import ArchSet
from kernelwright.builder.launcher_setup import Compilers
from kernelwright.cell import Backend
from kernelwright.config.model import UNNAMED, Config
from kernelwright.devices import device_finder
from kernelwright.environment import Environment
from kernelwright.errors import ToolchainError
from kernelwright.files import digest, locked
from kernelwright.launcher.settings import Settings
from kernelwright.reporting import say
from kernelwright.toolchain.cuda import Toolkit, choose_toolkit, find_toolkits, nvcc_archs
from kernelwright.toolchain.host import HostCompiler, find_host_compiler, probe_compile
from kernelwright.toolchain.rocm import RocmSdk, find_rocm
from kernelwright.toolchain.toolkit import toolkit_at
from kernelwright.toolchain.torch import TorchInstall, find_torch
from kernelwright.toolchain.view import toolkit_view
from kernelwright.versions import Release


def installed_compilers(
    backend: Backend, env: Environment, *, needs_torch: bool = True, probe: bool = True
) -> Compilers:
    """Find this machine's compilers for a backend.

    Without `needs_torch`, an installed torch only lends its headers and its preference for a
    toolkit.
    """
    torch = required_torch() if needs_torch else installed_torch()
    plain = without_toolkit(find_host_compiler(env))
    if backend == "cuda":
        return with_toolkit(plain, _toolkit(torch, needs_torch, env), env, probe=probe)
    if backend == "rocm":
        return plain._replace(rocm=_rocm(torch, needs_torch, env))
    return plain


def without_toolkit(host: HostCompiler) -> Compilers:
    """Return `host` with the torch and the headers of the running Python, for a CPU build."""
    python_include = Path(sysconfig.get_path("include"))
    return Compilers(host, None, None, installed_torch(), python_include, None, _pybind11_include())


def with_toolkit(
    compilers: Compilers, toolkit: Toolkit, env: Environment, *, probe: bool = True
) -> Compilers:
    """Add a CUDA toolkit to the compilers. `probe` first tries it with the host compiler."""
    if probe:
        probe_compile(toolkit, compilers.host, env)
    torch = compilers.torch
    sites = [torch.site_dir] if torch else _nvidia_sites()
    key = digest(repr(toolkit), *map(str, sites), torch.version if torch else "")
    folder = env.cache_dir / "views" / key[:16]
    with locked(folder / "lock"):
        return compilers._replace(toolkit=toolkit, view=toolkit_view(toolkit, sites, folder))


def cell_compilers(cell: Settings) -> Compilers:
    """Return the compilers that a cell's settings name."""
    host = HostCompiler(tuple(cell.cc), tuple(cell.cxx), Path(cell.ccbin), "")
    view = None
    if cell.nvcc:
        view = toolkit_at(Path(cell.cuda_home), Path(cell.nvcc), cell.cuda_version, "the cell")
    return without_toolkit(host)._replace(toolkit=view, view=view)


def requested_archs(
    toolkit: Toolkit,
    env: Environment,
    *,
    variables: tuple[str, ...] = ("TORCH_CUDA_ARCH_LIST",),
    config: Config,
) -> ArchSet:
    """Return the archs of a pip build.

    They come from the first of `variables` that is set, else the visible GPUs, else the default
    set.
    """
    devices = device_finder(env)
    if variable := next(filter(env.get, variables), None):
        text, origin = env.variables[variable], variable
    elif devices():
        text, origin = "native+PTX", "the visible GPUs"
    else:
        text = config.archs.get(UNNAMED, "default")
        origin = "the default set, as no GPU is visible"
    support = ArchSupport(toolkit.release, nvcc_archs(toolkit, env))
    return config.arch_request(text, origin, devices).resolve_aloud(support)


def import_path() -> list[Path]:
    return [Path(entry).absolute() for entry in sys.path]


def installed_torch() -> TorchInstall | None:
    return find_torch(import_path())


def required_torch() -> TorchInstall:
    torch = installed_torch()
    if torch is None:
        raise ToolchainError(
            f"Compiling needs torch, and there is none in {sys.prefix}.",
            "Install it, and build with `pip install --no-build-isolation .`, "
            "so that the extension fits the torch that will load it.",
        )
    return torch


def _pybind11_include() -> Path | None:
    """Return the folder of the pybind11 package's headers, or else of torch's copy."""
    folders = (each / name / "include" for name in ("pybind11", "torch") for each in import_path())
    return next((each for each in folders if (each / "pybind11/pybind11.h").is_file()), None)


def _toolkit(torch: TorchInstall | None, needs_torch: bool, env: Environment) -> Toolkit:
    if torch and needs_torch and torch.cuda is None:
        raise ToolchainError(
            f"torch {torch.version} at {torch.root} was built without CUDA.",
            "Install a CUDA build of torch.",
            provisioning="`kernelwright build` installs one by itself.",
        )
    toolkits = find_toolkits(env, _nvidia_sites())
    try:
        choice = choose_toolkit(toolkits, torch)
    except ToolchainError:
        if needs_torch:
            raise
        choice = choose_toolkit(toolkits, None)
    for line in (f"Using {choice.toolkit}: {choice.reason}.", *choice.warnings):
        say(line)
    return choice.toolkit


def _rocm(torch: TorchInstall | None, needs_torch: bool, env: Environment) -> RocmSdk:
    if torch and needs_torch and torch.hip is None:
        raise ToolchainError(
            f"torch {torch.version} at {torch.root} was built without ROCm.",
            "Install a ROCm build of torch.",
        )
    sdk = find_rocm(env, torch, import_path())
    if torch and torch.hip and needs_torch and Release.of(torch.hip).major != sdk.release.major:
        raise ToolchainError(
            f"torch {torch.version} at {torch.root} was built with ROCm {Release.of(torch.hip)}, "
            f"but the SDK is {sdk}.",
            "Set ROCM_HOME to an SDK of torch's major version.",
        )
    say(f"Using {sdk}.")
    return sdk


def _nvidia_sites() -> list[Path]:
    """Return the folders of the import path in which NVIDIA's wheels are installed."""
    return [folder for folder in import_path() if (folder / "nvidia").is_dir()]
