"""Build the declared extensions, in a cell or with this machine's compilers."""

import dataclasses
import shlex
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from kernelwright.arch.gpus import read_gfx
from kernelwright.arch.sets import ArchSet
from kernelwright.builder.compile_commands import write_compile_commands
from kernelwright.builder.compilers import archs_to_build, installed_compilers
from kernelwright.builder.context import DEVICE_SUFFIXES, BuildContext, Compilers, Library
from kernelwright.builder.local_build import LocalBuild
from kernelwright.builder.make import merged_jobs
from kernelwright.cell import Backend
from kernelwright.config import Config, load_config, values
from kernelwright.config.archs import requested_archs
from kernelwright.config.switches import Switches
from kernelwright.devices import device_finder
from kernelwright.environment import Environment
from kernelwright.errors import InputError, ToolchainError
from kernelwright.extension.conditions import BACKENDS
from kernelwright.extension.declare import Compiled, Declared, MakeLibrary
from kernelwright.extension.selection import Selector
from kernelwright.extension.source_groups import Group
from kernelwright.files import digest, replacing
from kernelwright.reporting import say
from kernelwright.toolchain.torch import installed_torch


def build_all(
    extensions: Sequence[Declared],
    file_of: Callable[[str], str],
    member_of: Callable[[str], str],
    env: Environment,
    *,
    serial: bool,
) -> dict[str, Library | None]:
    """Build the extensions that are for this backend, and return them by name.

    A Makefile's has no Library. The functions give an extension's file, and its path in a wheel.
    """
    project = Path.cwd()
    config = load_config(project)
    switches = Switches(env, config.env_prefix)
    build = LocalBuild.in_cell(project, env) or _machine_build(extensions, config, switches)
    selector = Selector(build.context, switches, build.note)
    libraries = []
    for extension in (each for each in extensions if isinstance(each, Compiled)):
        base = extension.library(build.context.compilers.backend, config.env_prefix)
        cxx_std = base.cxx_std or config.cxx_std
        base = dataclasses.replace(base, cxx_std=cxx_std, ambient_flags=_ambient_flags(env))
        if library := selector.library(extension.group(), base):
            libraries.append(library)
    if config.kernels:
        from kernelwright.extension.kernels import with_stamps

        libraries = with_stamps(libraries, config, build.context)
    made = [each for each in extensions if isinstance(each, MakeLibrary) and _fits(each, build)]
    selector.check_switches()
    for name, found in selector.dependencies.items():
        say(f"{name} is at {found.root}.")

    def collect(outputs: dict[str, Path]) -> None:
        for name, linked in outputs.items():
            # A new file, as a running process may have the old one mapped.
            with replacing(Path(file_of(name))) as scratch:
                shutil.copy(linked, scratch)

    if libraries:
        # An editable install writes the file itself, in clang's terms.
        if not build.settings.records_invocations:
            write_compile_commands(project, build.compile_commands(libraries))
        build.build(libraries, collect, serial=serial)
    for job in merged_jobs(each.job for each in made):
        build.make(job, collect, serial=serial)
    origins = {name: found.origin for name, found in selector.dependencies.items()}
    build.record_limits(libraries, member_of, selector.features, origins)
    return {each.name: each for each in libraries} | dict.fromkeys(each.name for each in made)


def _machine_build(
    extensions: Sequence[Declared], config: Config, switches: Switches
) -> LocalBuild:
    """Set up a build outside any cell, with this machine's compilers."""
    env = switches.env
    compilers, archs = compilers_for(extensions, config, switches), ArchSet()
    if compilers.toolkit and config.device_code:
        devices = device_finder(env)
        request = requested_archs(config, devices, env=env, gpus=devices, for_later_gpus=True)
        archs = archs_to_build(request, compilers, env)
    gfx = _requested_gfx(switches) if compilers.rocm else ()
    # Each toolchain has its own folder, so that no object ever crosses over.
    folder = env.cache_dir / "builds" / digest(str(Path.cwd()), repr(compilers))[:16]
    context = BuildContext(compilers, archs, folder, Path.cwd(), gfx)
    return LocalBuild.on_machine(context, config, env)


def _ambient_flags(env: Environment) -> dict[str, list[str]]:
    """Return the words of the variables from which every setuptools build takes flags."""
    flags = {}
    for name in ("CPPFLAGS", "CFLAGS", "CXXFLAGS", "LDFLAGS"):
        try:
            flags[name] = shlex.split(env.get(name) or "")
        except ValueError as error:
            raise InputError(f"{name} is not a list of flags: {error}.") from None
    return flags


def _fits(library: MakeLibrary, build: LocalBuild) -> bool:
    """Tell whether a Makefile's library is for this build, and note why if it is not."""
    backend = build.context.compilers.backend
    reason = library.where.wrong_platform() or library.where.wrong_backend(backend)
    if not library.where.backends and library.uses_cuda and backend == "cpu":
        reason = "it uses the GPU, and this is a cpu build"
    if reason:
        build.note(f"Left out {library.name}: {reason}.")
    return not reason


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
            raise ToolchainError(error.message, advice, code=error.code) from None
        raise


def asked_backend(switches: Switches) -> Backend | None:
    """Return the backend that <PREFIX>_BACKEND or <PREFIX>_BUILD_CUDA names, if either does."""
    named, with_cuda = switches.text("BACKEND"), switches.switch("BUILD_CUDA")
    if named is None:
        return None if with_cuda is None else "cuda" if with_cuda else "cpu"
    backend: Backend = values.one_of(*BACKENDS)(named, switches.variable("BACKEND"))
    if with_cuda not in (None, backend == "cuda"):
        first, second = switches.variable("BACKEND"), switches.variable("BUILD_CUDA")
        raise InputError(
            f"{first}={named} contradicts {second}.",
            "Unset one of them.",
            code="conflicting-settings",
        )
    return backend


def _requested_gfx(switches: Switches) -> tuple[str, ...]:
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
