"""Choose the compilers of every build: among this machine's, or provisioned ones.

What provisions is imported late, as a project's setup.py may lack its dependencies.
"""

from __future__ import annotations

import contextlib
import os
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from kernelwright.arch.request import ArchRequest
from kernelwright.arch.sets import ArchSet
from kernelwright.builder.context import Compilers
from kernelwright.cell import Backend, Cell
from kernelwright.environment import Environment
from kernelwright.errors import ToolchainError
from kernelwright.files import digest, locked
from kernelwright.reporting import notify, reporting_to, say
from kernelwright.toolchain.host import HostCompiler, find_host_compiler, probe_compile
from kernelwright.toolchain.rocm import RocmSdk, find_rocm
from kernelwright.toolchain.toolkit import Toolkit, arch_support, choose_toolkit, find_toolkits
from kernelwright.toolchain.torch import TorchInstall, import_path, installed_torch, required_torch
from kernelwright.toolchain.view import toolkit_view
from kernelwright.versions import Release

if TYPE_CHECKING:
    from kernelwright.provision.conda.toolchain import Toolchain
    from kernelwright.provision.pins import Pins

PROVISION_VARIABLE = "KERNELWRIGHT_PROVISION"

# Kernels compile in threads, and before Python 3.12 two must not make first use of this at once.
_PYTHON_INCLUDE = Path(sysconfig.get_path("include"))


def cell_toolchain(
    cell: Cell, torch: TorchInstall | None, site_dirs: Sequence[Path], env: Environment, pins: Pins
) -> Toolchain:
    """Return a cell's toolkit and host compiler. In system mode, they must fit `torch`."""
    from kernelwright.provision.conda.toolchain import Toolchain, provision_toolchain

    if cell.system:
        toolkit = _installed_toolkit(torch, site_dirs, env, cell.cuda)
        return Toolchain(toolkit, find_host_compiler(env), ())
    return provision_toolchain(cell.cuda, env, pins, cell.platform)


def installed_compilers(
    backend: Backend, env: Environment, *, needs_torch: bool = True, probe: bool = True
) -> Compilers:
    """Find this machine's compilers for a backend. `probe` tries nvcc with the host compiler.

    Without `needs_torch`, an installed torch only lends its headers and its preference for a
    toolkit.
    """
    needed = _torch_for(backend) if needs_torch else None
    host = find_host_compiler(env)
    if backend != "cuda":
        rocm = _rocm(needed, env) if backend == "rocm" else None
        return in_this_python(host)._replace(rocm=rocm)
    try:
        toolkit = _installed_toolkit(installed_torch(), _nvidia_sites(), env)
    except ToolchainError:
        if needed:
            raise
        toolkit = _installed_toolkit(None, _nvidia_sites(), env)
    return _with_shared_view(host, toolkit, env, probe=probe)


def kernel_compilers(
    env: Environment, *, with_cuda: bool, needs_torch: bool, probe: bool = True
) -> Compilers:
    """Return the installed compilers for JIT kernels, or provisioned ones if the user opted in.

    Without `probe`, the installed compilers are tried out only if others could replace them.
    """
    may_provision, torch = bool(env.switch(PROVISION_VARIABLE)), installed_torch()
    if with_cuda and needs_torch and torch and torch.hip:
        raise ToolchainError(
            f"torch {torch.version} is for ROCm, and kernels compile on first use only for CUDA.",
            "Build the project's extension instead.",
            code="wrong-torch-build",
        )
    backend: Backend = "cuda" if with_cuda else "cpu"
    try:
        probe = probe or may_provision
        return installed_compilers(backend, env, needs_torch=needs_torch, probe=probe)
    except ToolchainError as error:
        if error.code in ("no-torch", "wrong-torch-build"):
            raise  # no toolkit would help
        if not may_provision:
            advice = (
                f"{error.local_advice} To have kernelwright download a toolkit and compiler from "
                f"conda-forge into {env.home}, set {PROVISION_VARIABLE}=1."
            )
            raise ToolchainError(error.message, advice.strip(), code=error.code) from None
    with reporting_to(notify):  # Even a quiet caller is told of a download.
        return _provisioned(with_cuda, env)


def archs_to_build(request: ArchRequest, compilers: Compilers, env: Environment) -> ArchSet:
    """Return the archs that these compilers build for a request, and tell the user."""
    toolkit = compilers.toolkit
    return request.resolve_aloud(arch_support(toolkit, env)) if toolkit else ArchSet()


def in_this_python(
    host: HostCompiler, toolkit: Toolkit | None = None, view: Toolkit | None = None
) -> Compilers:
    """Return these compilers with the torch and the headers of the running Python."""
    return Compilers(host, toolkit, view, installed_torch(), _PYTHON_INCLUDE)


def _installed_toolkit(
    torch: TorchInstall | None,
    site_dirs: Sequence[Path],
    env: Environment,
    wanted: Release | None = None,
) -> Toolkit:
    """Return this machine's toolkit that fits `torch`. Unless a release is `wanted`, say why."""
    choice = choose_toolkit(find_toolkits(env, site_dirs), torch, wanted)
    if not wanted:
        say(f"Using {choice.toolkit}: {choice.reason}.")
    for warning in choice.warnings:
        say(warning)
    return choice.toolkit


def _with_shared_view(
    host: HostCompiler, toolkit: Toolkit, env: Environment, *, probe: bool = True
) -> Compilers:
    if probe:
        probe_compile(toolkit, host, env)
    torch = installed_torch()
    sites = [torch.site_dir] if torch else _nvidia_sites()
    key = digest(repr(toolkit), *map(str, sites), torch.version if torch else "")
    folder = env.cache_dir / "views" / key[:16]
    with locked(folder / "lock"):
        with contextlib.suppress(OSError):
            os.utime(folder)  # A view that is long unused is pruned.
        return in_this_python(host, toolkit, toolkit_view(toolkit, sites, folder))


def _provisioned(with_cuda: bool, env: Environment) -> Compilers:
    from kernelwright.matrix.torch_builds import DEFAULT_TARGET, complete
    from kernelwright.provision.conda.toolchain import provision_gcc, provision_toolchain

    if not with_cuda:
        return in_this_python(provision_gcc(env)[0])
    torch = installed_torch()
    cuda = (torch and torch.cuda) or complete(DEFAULT_TARGET, Path()).cuda
    toolchain = provision_toolchain(cuda, env)
    return _with_shared_view(toolchain.host, toolchain.toolkit, env)


def _torch_for(backend: Backend) -> TorchInstall:
    """Return the installed torch, which must have been built for the backend."""
    torch = required_torch()
    if backend != "cpu" and not (torch.cuda if backend == "cuda" else torch.hip):
        name = "CUDA" if backend == "cuda" else "ROCm"
        raise ToolchainError(
            f"torch {torch.version} at {torch.root} was built without {name}.",
            f"Install a {name} build of torch.",
            provisioning="`kernelwright build` installs one by itself." if name == "CUDA" else "",
            code="wrong-torch-build",
        )
    return torch


def _rocm(needed: TorchInstall | None, env: Environment) -> RocmSdk:
    sdk = find_rocm(env, installed_torch(), import_path())
    if needed and needed.hip and Release.of(needed.hip).major != sdk.release.major:
        raise ToolchainError(
            f"torch {needed.version} at {needed.root} was built with ROCm "
            f"{Release.of(needed.hip)}, but the SDK is {sdk}.",
            "Set ROCM_HOME to an SDK of torch's major version.",
            code="toolkit-mismatch",
        )
    say(f"Using {sdk}.")
    return sdk


def _nvidia_sites() -> list[Path]:
    """Return the folders of the import path in which NVIDIA's wheels are installed."""
    return [folder for folder in import_path() if (folder / "nvidia").is_dir()]
