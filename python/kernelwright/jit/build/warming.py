"""Compile kernels into the cache ahead of their first use, several at a time. None is loaded."""

import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from kernelwright.arch.request import ArchRequest
from kernelwright.builder.launcher_setup import machine_limits
from kernelwright.environment import Environment
from kernelwright.errors import KernelwrightError
from kernelwright.jit.arch_choice import archs_for, usual_request
from kernelwright.jit.build import compile_kernel
from kernelwright.jit.kernel import Kernel
from kernelwright.jit.machine import Machine
from kernelwright.jit.routes import COMPILE, Search

COMPILED, SKIPPED, FAILED = "compiled", "skipped", "FAILED"

#: What a kernel's launchers hold while they wait for the shared budget.
_BYTES_PER_KERNEL = 1 << 30


class Warmed(NamedTuple):
    """The outcome of warming one kernel."""

    spec: Kernel
    #: One of the three above, or the route that already serves it.
    result: str
    #: The library's path, or why there is none.
    detail: str
    seconds: float
    error: KernelwrightError | None = None


def warm(
    specs: Sequence[Kernel], request: ArchRequest | None, env: Environment, *, verbose: bool = False
) -> list[Warmed]:
    """Compile each kernel that no route serves yet. One failure stops no other.

    With no `request`, the archs are those that a load on this machine would need.
    """
    limits, machine = machine_limits(env), Machine(env.variables)
    if request:
        request.resolve()  # A faulty list is one error, and not one for each kernel.

    def warm_one(spec: Kernel) -> Warmed:
        started = time.monotonic()
        try:
            result, detail = _ensure(Search(spec, machine, request), request, env, verbose)
        except compile_kernel.NotForTheseGpusError as error:
            result, detail = SKIPPED, error.message
        except KernelwrightError as error:
            return Warmed(spec, FAILED, "", time.monotonic() - started, error)
        return Warmed(spec, result, detail, time.monotonic() - started)

    pool = ThreadPoolExecutor(max(1, min(limits.cores, limits.memory_bytes // _BYTES_PER_KERNEL)))
    try:
        return list(pool.map(warm_one, specs))
    finally:
        pool.shutdown(cancel_futures=True)


def _ensure(
    search: Search, request: ArchRequest | None, env: Environment, verbose: bool
) -> tuple[str, str]:
    """Compile one kernel if it is needed. Returns the result and the library's path."""
    spec, machine = search.spec, search.machine
    request = request or usual_request(spec, machine)
    if spec.cuda:
        compile_kernel.require_archs(spec, archs_for(spec, request.resolve()), request)
    found = next(search.fitting(), None)
    found = found or compile_kernel.compile_unless_cached(search, request, env, verbose)
    return COMPILED if found.route == COMPILE else found.route, str(found.path)
