"""Choose the backend and the compilers for a setup.py that runs outside any cell."""

from __future__ import annotations

from collections.abc import Sequence

from kernelwright.arch.gfx import read_gfx
from kernelwright.builder.installed_compilers import installed_compilers, installed_torch
from kernelwright.builder.launcher_setup import Compilers
from kernelwright.builder.library import DEVICE_SUFFIXES
from kernelwright.cell import Backend
from kernelwright.config import Config, values
from kernelwright.config.switches import Switches
from kernelwright.errors import InputError, ToolchainError
from kernelwright.extension.conditions import BACKENDS
from kernelwright.extension.declare import Compiled, Declared
from kernelwright.extension.source_groups import Group
from kernelwright.reporting import say


def compilers_for(extensions: Sequence[Declared], config: Config, switches: Switches) -> Compilers:
    """Return the compilers that the extensions need, for the backend asked for or the usual one."""
    asked = asked_backend(switches)
    backend = asked or _usual_backend(config)
    fitting = [each for each in extensions if not each.where.wrong_backend(backend)]
    needs_torch = any(each.kind == "torch" for each in fitting)

    def compilers(backend: Backend) -> Compilers:
        return installed_compilers(backend, switches.env, needs_torch=needs_torch)

    if backend == "cpu" or not any(_uses_gpu(each, features=True) for each in fitting):
        return compilers("cpu")
    try:
        return compilers(backend)
    except ToolchainError as error:
        if not asked and not any(_uses_gpu(each, features=False) for each in fitting):
            say(f"Building for the CPU, as only optional features need more: {error.message}")
            return compilers("cpu")
        if "cpu" in config.backends:
            advice = f"{error.advice} {switches.variable('BUILD_CUDA')}=0 builds for the CPU alone."
            raise ToolchainError(error.message, advice) from None
        raise


def asked_backend(switches: Switches) -> Backend | None:
    """Return the backend that <PREFIX>_BACKEND or <PREFIX>_BUILD_CUDA names, if either does."""
    named, with_cuda = switches.text("BACKEND"), switches.switch("BUILD_CUDA")
    if named is None:
        return None if with_cuda is None else "cuda" if with_cuda else "cpu"
    backend: Backend = values.one_of(*BACKENDS)(named, switches.variable("BACKEND"))
    if with_cuda not in (None, backend == "cuda"):
        first, second = switches.variable("BACKEND"), switches.variable("BUILD_CUDA")
        raise InputError(f"{first}={named} contradicts {second}.", "Unset one of them.")
    return backend


def requested_gfx(switches: Switches) -> tuple[str, ...]:
    """Return the AMD targets of a ROCm build, and say where they came from."""
    variables = ("PYTORCH_ROCM_ARCH", switches.variable("ROCM_ARCH_LIST"))
    variable = next(filter(switches.env.get, variables), None)
    origin = variable or "the default set, as PYTORCH_ROCM_ARCH is not set"
    targets = read_gfx(switches.env.variables[variable] if variable else "default", origin)
    say(f"Building for {' '.join(targets)}, from {origin}.")
    return targets


def _usual_backend(config: Config) -> Backend:
    torch = installed_torch()
    if torch and torch.hip:
        return "rocm"
    if "cpu" in config.backends and torch and not torch.cuda:
        say(f"Building for the CPU, as torch {torch.version} was built for no GPU.")
        return "cpu"
    return "cuda" if "cuda" in config.backends else "cpu"


def _uses_gpu(extension: Declared, *, features: bool) -> bool:
    """Tell whether an extension needs a GPU toolkit. `features` also counts its optional parts."""

    def has_device_files(group: Group) -> bool:
        own = any(file.suffix in DEVICE_SUFFIXES for file in group.files)
        nested = (each for each in group.groups if features or not each.feature)
        return own or any(map(has_device_files, nested))

    if extension.uses_cuda or (extension.where.backends and "cpu" not in extension.where.backends):
        return True
    return isinstance(extension, Compiled) and has_device_files(extension.group())
