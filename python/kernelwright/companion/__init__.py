"""The PEP 517 backend of a kernel-cache wheel: a package's declared kernels, prebuilt."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import kernelwright
from kernelwright.arch.request import ArchRequest
from kernelwright.arch.sets import ArchSet
from kernelwright.builder.compilers import archs_to_build, kernel_compilers
from kernelwright.builder.context import BuildContext
from kernelwright.builder.local_build import LocalBuild
from kernelwright.companion.core_metadata import describe, require_true_label
from kernelwright.config import load_config, read_toml
from kernelwright.config.archs import requested_archs
from kernelwright.config.loading import CONFIG_NAME
from kernelwright.config.model import UNNAMED
from kernelwright.devices import device_finder
from kernelwright.environment import Environment
from kernelwright.errors import ArchError, ConfigError, reported
from kernelwright.files import digest, write_atomically
from kernelwright.jit import source_fingerprint
from kernelwright.jit.arch_choice import admitted
from kernelwright.jit.build.compile_kernel import link_all
from kernelwright.jit.build.kernel_library import library_of
from kernelwright.jit.declarations import declaration_of
from kernelwright.jit.routes import companion_package
from kernelwright.jit.spec import Spec
from kernelwright.ownership import BUILD_FOLDER
from kernelwright.project.companion_settings import FROZEN_RUNTIME, Companion
from kernelwright.reporting import say
from kernelwright.toolchain.toolkit import choose_toolkit
from kernelwright.wheel import source_archive
from kernelwright.wheel.archive import Member, file_member, pack

__all__ = [
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_wheel",
]

ConfigSettings = Mapping[str, Any] | None

_INIT = '"""Prebuilt kernels of {package}, for kernelwright.jit."""\n\n__version__ = "{version}"\n'
#: Fixed, so that the same files give the same sdist. A zip can't hold an earlier day.
_MOMENT = 315532800


def get_requires_for_build_sdist(config_settings: ConfigSettings = None) -> list[str]:
    return []


@reported()
def get_requires_for_build_wheel(config_settings: ConfigSettings = None) -> list[str]:
    companion, _ = _here(config_settings)
    torch = ["torch"] if any(spec.uses_torch for spec in companion.specs) else []
    return ["ninja>=1.11", *torch, *companion.build_requires]


@reported()
def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: ConfigSettings = None
) -> str:
    described = describe(*_here(config_settings), for_wheel=True)
    for name, content in described.dist_info().items():
        write_atomically(Path(metadata_directory, name), content)
    return f"{described.stem}.dist-info"


@reported()
def build_wheel(
    wheel_directory: str,
    config_settings: ConfigSettings = None,
    metadata_directory: str | None = None,
) -> str:
    """Compile the chosen kernels, and pack exactly those."""
    companion, env = _here(config_settings)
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
    target = Path(wheel_directory).absolute() / f"{described.stem}-{described.tag}.whl"

    def pack_outputs(outputs: dict[str, Path]) -> None:
        # The folder is not listed, as a removed kernel's library may still lie there.
        built = {f"{package}/{name}.so": file_member(path) for name, path in outputs.items()}
        pack(target, members | built, env)

    link_all(local, libraries, pack_outputs)
    local.record_limits(
        libraries, lambda name: f"{package}/{name}.so", features={}, dependencies={}
    )
    return target.name


@reported()
def build_sdist(sdist_directory: str, config_settings: ConfigSettings = None) -> str:
    """Pack an sdist that builds by itself, with the runtime's declaration, sources and version."""
    companion, env = _here(config_settings)
    described = describe(companion, env, for_wheel=False)
    own = [*_own_files(companion.root), *described.licenses]
    paths = {str(each): companion.root / each for each in own}
    for file in _runtime_files(companion):
        paths[f"{FROZEN_RUNTIME}/{file.relative_to(companion.runtime)}"] = file
    files = {name: path.read_bytes() for name, path in paths.items()}
    files["PKG-INFO"] = described.text.encode()
    files[f"{FROZEN_RUNTIME}/PKG-INFO"] = f"Version: {described.runtime_version}\n".encode()
    target = Path(sdist_directory).absolute() / f"{described.stem}.tar.gz"
    source_archive.write(target, {name: (data, False) for name, data in files.items()}, _MOMENT)
    return target.name


def _here(config_settings: ConfigSettings) -> tuple[Companion, Environment]:
    root, env = Path.cwd(), Environment.current()
    return Companion.at(root, load_config(root), env, config_settings or {}), env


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


def _own_files(root: Path) -> Iterator[Path]:
    """Yield the settings files, the files that they refer to, and an in-tree backend."""
    document = read_toml(root / "pyproject.toml") or {}
    named = [document["project"].get(key) for key in ("readme", "license")]
    named = [each.get("file") if isinstance(each, dict) else each for each in named]
    for name in filter(None, ("pyproject.toml", CONFIG_NAME, *named)):
        if (root / name).is_file():
            yield Path(name)
    for folder in document.get("build-system", {}).get("backend-path", ()):
        for pattern in ("*.py", "*/*.py", "kernelwright/**/*.py", "kernelwright/**/*.json"):
            yield from (each.relative_to(root) for each in (root / folder).glob(pattern))


def _runtime_files(companion: Companion) -> set[Path]:
    """Return the runtime project's files for every kernel, as the wheel may choose other ones.

    Headers from outside that project are left out.
    """
    runtime = companion.runtime
    files = {declaration_of(runtime, load_config(runtime))}
    files.update(filter(Path.is_file, (runtime / "pyproject.toml", runtime / CONFIG_NAME)))
    # A runtime project that holds kernelwright itself also gives its sdist the backend.
    tool = Path(kernelwright.__file__).resolve().parent
    if tool.is_relative_to(runtime) and "site-packages" not in tool.relative_to(runtime).parts:
        files |= {*tool.rglob("*.py"), *tool.rglob("*.json")}
    for spec in companion.kernels:
        scan = source_fingerprint.Scan(spec)
        scan.run()
        for source in scan.starts:
            if not Path(os.path.normpath(source)).is_relative_to(runtime):
                raise ConfigError(
                    f"{spec.full_name} needs {source}, which lies outside {runtime}.",
                    "An sdist can only hold the runtime project's own files.",
                )
        files |= {Path(each) for each in scan.files if Path(each).is_relative_to(runtime)}
    return files
