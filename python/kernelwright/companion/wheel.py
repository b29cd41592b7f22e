"""Compile the chosen kernels, and pack exactly those."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

from kernelwright.arch.request import ArchRequest
from kernelwright.arch.sets import ArchSet
from kernelwright.builder.compilers import archs_to_build, kernel_compilers
from kernelwright.builder.context import BuildContext
from kernelwright.builder.local_build import LocalBuild
from kernelwright.companion.core_metadata import describe, require_true_label
from kernelwright.config import load_config
from kernelwright.config.archs import requested_archs
from kernelwright.config.model import UNNAMED
from kernelwright.devices import device_finder
from kernelwright.environment import Environment
from kernelwright.errors import ArchError
from kernelwright.files import digest
from kernelwright.jit import source_fingerprint
from kernelwright.jit.arch_choice import admitted
from kernelwright.jit.build.compile_kernel import link_all
from kernelwright.jit.build.kernel_library import library_of
from kernelwright.jit.routes import companion_package
from kernelwright.jit.spec import Spec
from kernelwright.ownership import BUILD_FOLDER
from kernelwright.project.companion_settings import Companion
from kernelwright.reporting import say
from kernelwright.toolchain.toolkit import choose_toolkit
from kernelwright.wheel.archive import Member, file_member, pack

_INIT = '"""Prebuilt kernels of {package}, for kernelwright.jit."""\n\n__version__ = "{version}"\n'


def build(out: Path, companion: Companion, env: Environment) -> Path:
    """Compile the kernels, write their wheel into `out`, and return its path."""
    described = describe(companion, env, for_wheel=True)
    local = LocalBuild.in_cell(Path(companion.kernels.root), env) or _machine_build(companion, env)
    if toolkit := local.context.compilers.toolkit:
        require_true_label(described.version, toolkit.release)
    specs = _buildable(companion.specs, local.context.archs)
    libraries = [
        library_of(spec, source_fingerprint.fingerprint(spec), local.context) for spec in specs
    ]
    package = companion_package(companion.kernels.package)
    init = _INIT.format(package=companion.kernels.package, version=described.version)
    files = {**described.dist_info(), f"{package}/__init__.py": init.encode()}
    members = {name: Member.of(content) for name, content in files.items()}
    target = out / f"{described.stem}-{described.tag}.whl"

    def pack_outputs(outputs: dict[str, Path]) -> None:
        # The folder is not listed, as a removed kernel's library may still lie there.
        built = {f"{package}/{name}.so": file_member(path) for name, path in outputs.items()}
        pack(target, members | built, env)

    link_all(local, libraries, pack_outputs)
    local.record_limits(
        libraries, lambda name: f"{package}/{name}.so", features={}, dependencies={}
    )
    return target


def _machine_build(companion: Companion, env: Environment) -> LocalBuild:
    """Set up a build outside any cell, in a folder that is kept for the next one."""
    settings = companion.settings
    if settings.verbose:
        env = Environment({**env.variables, "KERNELWRIGHT_VERBOSE": "1"})
    with_cuda = any(spec.cuda for spec in companion.specs)
    needs_torch = any(spec.uses_torch for spec in companion.specs)
    compilers = kernel_compilers(env, with_cuda=with_cuda, needs_torch=needs_torch)
    if compilers.toolkit:
        # Kernels that do without torch are also only used beside a torch of their CUDA major.
        choose_toolkit([compilers.toolkit], compilers.torch)
    archs = archs_to_build(arch_request(companion, env), compilers, env)
    parent = Path(os.path.expanduser(settings.build_dir or env.cache_dir / "builds")).absolute()
    folder = parent / f"kernel-cache-{digest(str(companion.root), repr(compilers))[:16]}"
    if not settings.incremental:
        BUILD_FOLDER.remove(folder)
    BUILD_FOLDER.claim(folder)
    context = BuildContext(compilers, archs, folder, Path(companion.kernels.root))
    return LocalBuild.on_machine(context, companion.config, env)


def arch_request(companion: Companion, env: Environment) -> ArchRequest:
    """Return the archs asked for. This machine's GPUs count only if "native" names them."""
    config, given, origin = companion.config, companion.settings.archs, companion.origins["archs"]
    named = {**load_config(companion.runtime).archs, **config.archs}
    if given is not None and origin == f"{config.origin}kernel-cache.archs":
        named[UNNAMED], given = given, None  # The project's own list yields to the variables.
    config = dataclasses.replace(config, archs=named)
    return requested_archs(config, device_finder(env), given=given, origin=origin, env=env)


def _buildable(specs: Sequence[Spec], archs: ArchSet) -> list[Spec]:
    """Return the kernels that are for at least one of `archs`, and name the others."""
    kept = [spec for spec in specs if not spec.cuda or admitted(spec, archs)]
    for spec in specs:
        if spec not in kept:
            say(f"Leaving out {spec.full_name}, which is only for {spec.archs}.")
    if not kept:
        raise ArchError(
            f"None of the kernels is for {archs}.",
            "Build for other archs.",
            code="kernel-not-for-gpu",
        )
    return kept
