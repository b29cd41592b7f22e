"""The compilers for some kernels: the installed ones, or provisioned ones if the user opted in."""

from __future__ import annotations

import sysconfig
from collections.abc import Sequence
from pathlib import Path

from kernelwright.builder.installed_compilers import (
    installed_compilers,
    installed_torch,
    with_toolkit,
    without_toolkit,
)
from kernelwright.builder.launcher_setup import Compilers
from kernelwright.cell import Backend
from kernelwright.environment import Environment
from kernelwright.errors import ToolchainError
from kernelwright.jit.kernel import Kernel
from kernelwright.reporting import notify, reporting_to

# Kernels compile in threads, and before Python 3.12 two must not make first use of this at once.
sysconfig.get_config_vars()

PROVISION_VARIABLE = "KERNELWRIGHT_PROVISION"


def compilers_for(specs: Sequence[Kernel], env: Environment, *, probe: bool = True) -> Compilers:
    """Return the compilers for the kernels.

    Without `probe`, the installed compilers are tried out only if others could replace them.
    """
    with_cuda, needs_torch = any(s.cuda for s in specs), any(s.uses_torch for s in specs)
    may_provision, torch = env.switch(PROVISION_VARIABLE), installed_torch()
    if with_cuda and needs_torch and torch and torch.hip:
        raise ToolchainError(
            f"torch {torch.version} is for ROCm, and kernels compile on first use only for CUDA.",
            "Build the project's extension instead.",
        )
    try:
        backend: Backend = "cuda" if with_cuda else "cpu"
        probe = probe or bool(may_provision)
        return installed_compilers(backend, env, needs_torch=needs_torch, probe=probe)
    except ToolchainError as error:
        if needs_torch and not (torch and (torch.cuda or not with_cuda)):
            raise  # no toolkit would help
        if not may_provision:
            offer = (
                f"To have kernelwright download a toolkit and compiler from conda-forge into "
                f"{env.home}, set {PROVISION_VARIABLE}=1."
            )
            raise ToolchainError(error.message, f"{error.local_advice} {offer}".strip()) from None
    with reporting_to(notify):  # Even a quiet caller is told of a download.
        return _provisioned(with_cuda, env)


def _provisioned(with_cuda: bool, env: Environment) -> Compilers:
    from kernelwright.matrix.targets import DEFAULT_TARGET, complete
    from kernelwright.provision.conda.gcc import provision_gcc
    from kernelwright.provision.conda.toolchain import provision_toolchain

    plain = without_toolkit(provision_gcc(env)[0])
    if not with_cuda:
        return plain
    cuda = (plain.torch and plain.torch.cuda) or complete(DEFAULT_TARGET, Path()).cuda
    return with_toolkit(plain, provision_toolchain(cuda, env).toolkit, env)
