"""Build the declared extensions, in a cell or with this machine's compilers."""

from __future__ import annotations

import dataclasses
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from kernelwright.arch.sets import ArchSet
from kernelwright.builder.compile_commands import write_compile_commands
from kernelwright.builder.installed_compilers import requested_archs
from kernelwright.builder.launcher_setup import BuildContext
from kernelwright.builder.library import Library
from kernelwright.builder.local_build import LocalBuild
from kernelwright.builder.make import merged_jobs
from kernelwright.config import Config, load_config
from kernelwright.config.switches import OUR_PREFIX, Switches
from kernelwright.environment import Environment
from kernelwright.errors import InputError, did_you_mean
from kernelwright.extension.backends import compilers_for, requested_gfx
from kernelwright.extension.declare import Compiled, Declared, MakeLibrary
from kernelwright.extension.selection import BuildTarget, Selector
from kernelwright.files import digest, replacing
from kernelwright.launcher.journal import Journal
from kernelwright.reporting import say
from kernelwright.toolchain.torch import TorchInstall


class Destination(NamedTuple):
    """Where a linked extension goes."""

    file: Path
    #: Its path in the wheel.
    member: str


class Built(NamedTuple):
    """What `build_all` built."""

    #: The extensions that were built. The others are not for this backend.
    names: set[str]
    #: Those that use torch, with the torch that they were compiled against.
    torch_libraries: list[Library]
    torch: TorchInstall | None


def build_all(
    extensions: Sequence[Declared],
    destination: Callable[[str], Destination],
    env: Environment,
    *,
    serial: bool,
) -> Built:
    """Build the extensions that are for this backend, and copy each to its destination."""
    project = Path.cwd()
    config = load_config(project)
    switches = Switches(env, config.env_prefix)
    build = LocalBuild.in_cell(project, env) or _machine_build(extensions, config, switches)
    journal, target = Journal(build.settings.folder), _target_of(build)
    note = journal.note if target.in_cell else say
    selector = Selector(target, switches, project, note)
    libraries = _libraries(extensions, selector, target, config)
    if config.kernels:
        from kernelwright.extension.kernels import with_stamps

        libraries = with_stamps(libraries, config, build.context)
    made = [
        each for each in extensions if isinstance(each, MakeLibrary) and _fits(each, target, note)
    ]
    _check_feature_switches(selector, switches, target)
    for name, found in selector.dependencies.items():
        say(f"{name} is at {found.root}.")

    def collect(outputs: dict[str, Path]) -> None:
        for name, linked in outputs.items():
            # A new file, as a running process may have the old one mapped.
            with replacing(destination(name).file) as scratch:
                shutil.copy(linked, scratch)

    if libraries:
        # An editable install writes the file itself, in clang's terms.
        if not build.settings.records_invocations:
            write_compile_commands(project, build.compile_commands(libraries))
        build.build(libraries, collect, serial=serial)
    for job in merged_jobs(each.job for each in made):
        build.make(job, collect, serial=serial)
    if target.in_cell:
        origins = {name: found.origin for name, found in selector.dependencies.items()}
        build.record_limits(
            libraries, lambda name: destination(name).member, selector.features, origins
        )
    names = {each.name for each in libraries} | {each.name for each in made}
    torch_libraries = [each for each in libraries if each.kind == "torch"]
    return Built(names, torch_libraries, build.context.compilers.torch)


def _machine_build(
    extensions: Sequence[Declared], config: Config, switches: Switches
) -> LocalBuild:
    """Set up a build outside any cell, with this machine's compilers."""
    env = switches.env
    compilers, archs = compilers_for(extensions, config, switches), ArchSet()
    if compilers.toolkit and config.device_code:
        variables = ("TORCH_CUDA_ARCH_LIST", switches.variable("CUDA_ARCH_LIST"))
        archs = requested_archs(compilers.toolkit, env, config=config, variables=variables)
    gfx = requested_gfx(switches) if compilers.rocm else ()
    # Each toolchain has its own folder, so that no object ever crosses over.
    folder = env.cache_dir / "builds" / digest(str(Path.cwd()), repr(compilers))[:16]
    context = BuildContext(compilers, archs, folder, Path.cwd(), gfx)
    return LocalBuild.on_machine(context, config, env)


def _target_of(build: LocalBuild) -> BuildTarget:
    compilers = build.context.compilers
    kit = compilers.toolkit or compilers.rocm
    release = kit.release if kit else None
    return BuildTarget(
        compilers.backend, build.context.archs, build.context.gfx, release, build.is_in_cell
    )


def _libraries(
    extensions: Sequence[Declared], selector: Selector, target: BuildTarget, config: Config
) -> list[Library]:
    libraries = []
    for extension in (each for each in extensions if isinstance(each, Compiled)):
        base = extension.library(target.backend, config.env_prefix)
        base = dataclasses.replace(base, cxx_std=base.cxx_std or config.cxx_std)
        libraries.append(selector.library(extension.group(), base))
    return list(filter(None, libraries))


def _fits(library: MakeLibrary, target: BuildTarget, note: Callable[[str], None]) -> bool:
    """Tell whether a Makefile's library is for this build, and note why if it is not."""
    reason = library.where.wrong_platform() or library.where.wrong_backend(target.backend)
    if not library.where.backends and library.uses_cuda and target.backend == "cpu":
        reason = "it uses the GPU, and this is a cpu build"
    if reason:
        note(f"Left out {library.name}: {reason}.")
    return not reason


def _check_feature_switches(selector: Selector, switches: Switches, target: BuildTarget) -> None:
    """Refuse a <PREFIX>_ENABLE_ variable that has no effect."""
    for name, is_on in selector.features.items():
        if not is_on and switches.switch(f"ENABLE_{name}") and not target.is_cpu_cell:
            raise InputError(
                f"{switches.variable(f'ENABLE_{name}')} asks for {name}, but what holds it is off.",
                "Switch on the feature that it is part of, or unset that variable.",
            )
    start, known = f"{switches.prefix}_ENABLE_", [name.lower() for name in selector.features]
    for variable in sorted(switches.env.variables):
        name = variable.removeprefix(start).lower()
        if variable.startswith(start) and name not in known and switches.env.get(variable):
            advice = did_you_mean(name, known) if known else "The project has none."
            if switches.prefix != OUR_PREFIX:  # ours may be meant for another project
                raise InputError(f"{variable} names no feature of this project.", advice)
            say(f"Warning: {variable} names no feature of this project. {advice}")
