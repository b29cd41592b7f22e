"""Where one cell builds: a copy of the project, a CUDA_HOME of shims, the hook and variables."""

import contextlib
import fcntl
import json
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import pyproject_hooks

import kernelwright
from kernelwright.arch.sets import Arch, ArchSet
from kernelwright.builder.context import BuildContext, Compilers
from kernelwright.builder.launcher_setup import jobs_at_once, launcher_settings
from kernelwright.cell import Cell
from kernelwright.config import Config
from kernelwright.config.loading import OUTSIDE_VARIABLE
from kernelwright.config.model import OutsideSettings
from kernelwright.config.switches import Switches
from kernelwright.devices import find_gpus
from kernelwright.environment import Environment
from kernelwright.files import (
    TEMP_VARIABLE,
    digest,
    is_plain,
    link,
    locked,
    private_temp_folder,
    try_lock,
    write_atomically,
)
from kernelwright.launcher.journal import Journal
from kernelwright.launcher.settings import CELL_VARIABLE, Settings
from kernelwright.launcher.shims import SETTINGS_NAME, bypassing_caches, write_shims
from kernelwright.ownership import CELL_FOLDER
from kernelwright.pipeline.crossing import prepare_crossing
from kernelwright.pipeline.tools import Tools
from kernelwright.project.build_backend import call_hook
from kernelwright.project.checkout.patches import apply_patches
from kernelwright.project.checkout.snapshot import Snapshot
from kernelwright.reporting import say
from kernelwright.toolchain.python import describe
from kernelwright.toolchain.toolkit import Toolkit
from kernelwright.toolchain.torch import TorchInstall
from kernelwright.toolchain.view import add_nvcc, toolkit_view
from kernelwright.versions import cxx_std_of

_SITE_CUSTOMIZE = "from kernelwright.pipeline.hook import install\n\ninstall()\n"
_NVIDIA_SMI = "from kernelwright.pipeline.hook.pretend_gpu import nvidia_smi; nvidia_smi()"
#: These would steer the build to another toolkit, arch list, Python or repository.
_NEVER_PASSED = re.compile(
    r"CUDA_(HOME|PATH|ROOT)|CUDAToolkit_ROOT|CUDAARCHS|(TORCH|TVM_FFI)_CUDA_ARCH_LIST"
    r"|PYTHON(HOME|STARTUP|SAFEPATH)|GIT_(DIR|WORK_TREE|INDEX_FILE)"
    r"|KERNELWRIGHT_(INSIDE_NVCC|CELL_SETTINGS|EXACT_ARCHS)"
)
#: The shims take the place of these. In system mode they lead to what the first three name.
_COMPILERS = re.compile(r"CC|CXX|NVCC_CCBIN|CUDA(HOST)?CXX|PYTORCH_NVCC|LD(CXX)?SHARED")
#: These are parts of the installed toolchain, which only system mode uses.
_TOOLCHAIN = re.compile(
    r"COMPILER_PATH|GCC_EXEC_PREFIX|CONDA_BUILD_SYSROOT|AR|AS|LD|CPP|RANLIB|STRIP"
)
#: These tie a build to this machine. A wheel for others must not depend on who built it.
_FLAGS_AND_PATHS = re.compile(
    r"(C|CXX|CPP|LD|NVCC_\w+_)FLAGS|(C|C_INCLUDE_|CPLUS_INCLUDE_|LIBRARY_|PYTHON)PATH"
    r"|(?!(TORCH|TVM_FFI)_CUDA_)\w+_ARCH_LIST"
)
_USERS_ENVIRONMENT = ("VIRTUAL_ENV", "CONDA_PREFIX")
_TORCH_ACCEPTS = re.compile(r"supported_arches = \[(.*?)\]", re.DOTALL)


@dataclass(frozen=True)
class Workspace:
    """The folders, launcher settings and variables with which one cell runs a build."""

    folder: Path
    #: The private copies of the repository and of the project in it.
    top: Path
    project: Path
    python: Path
    #: The cell's CUDA_HOME, which is made of links.
    view: Toolkit
    settings: Settings
    variables: dict[str, str]

    @property
    def journal(self) -> Journal:
        return Journal(self.settings.folder)

    def call_backend(
        self,
        product: Literal["wheel", "sdist", "editable"],
        config_settings: Mapping[str, str | Sequence[str]],
        on_line: Callable[[str], object],
    ) -> Path | None:
        """Have the project's backend build `product`. Return the file, or None if that failed."""
        hook, out = f"build_{product}", self.folder / "built"
        return call_hook(
            hook, self.project, out, config_settings, on_line, self.python, self.variables
        )


@contextlib.contextmanager
def workspace(
    cell: Cell, config: Config, snapshot: Snapshot, tools: Tools, env: Environment
) -> Iterator[Workspace]:
    """Make a fresh workspace for the cell, hold it during the block, and then delete it."""
    # A build sees its working folder under the real name, so an alias won't do.
    base = env.cache_dir.resolve() if is_plain(env.cache_dir.resolve()) else private_temp_folder()
    folder = base / "work" / f"{cell.id[:60]}-{digest(str(snapshot.project), cell.id)[:10]}"
    with locked(folder.with_name(f"{folder.name}.lock"), transient=True):
        _outwait_killed_build(folder)
        CELL_FOLDER.renew(folder)
        try:
            env = Switches(env, config.env_prefix).with_max_jobs()
            top, project = snapshot.copy_into(folder / "source", env)
            patches = [snapshot.project / each for each in config.patches]
            apply_patches(patches, top, project, folder, env)
            if outside := config.outside:
                copy = top / os.path.relpath(outside.folder, snapshot.top)
                config = replace(config, outside=OutsideSettings.of(copy, outside.table))
            above = [each for each in top.parents[1:] if each.is_relative_to(folder / "source")]
            yield prepare_workspace(folder, top, project, cell, config, tools, env, above)
        finally:
            with contextlib.suppress(OSError):  # The next build or a pruning tries again.
                CELL_FOLDER.remove(folder)


def _outwait_killed_build(folder: Path) -> None:
    """Wait for the script and compilers of a killed build, which could still write old results."""
    with contextlib.suppress(OSError), open(folder / "launcher" / SETTINGS_NAME, "rb") as held:
        if not try_lock(held):
            say(f"Waiting for the programs of a killed build, which still work in {folder}")
            fcntl.flock(held, fcntl.LOCK_EX)


def prepare_workspace(
    folder: Path,
    top: Path,
    project: Path,
    cell: Cell,
    config: Config,
    tools: Tools,
    env: Environment,
    above: Sequence[Path] = (),
) -> Workspace:
    """Fill `folder` with the shims and the hook for a build of `project`, which lies in `top`.

    `above` are the folders beyond the parent of `top` whose place must not matter either.
    """
    toolkit, host, _ = tools.toolchain
    view = toolkit_view(toolkit, tools.python.site_dirs, folder / "cuda")
    python = describe(tools.python.python, env, isolated=True)
    compilers = Compilers(host, toolkit, view, tools.torch, python.include_dir)
    if cell.backend == "cpu":
        compilers = compilers._replace(toolkit=None, view=None)
    context = BuildContext(compilers, cell.archs, folder / "launcher", top, duties=tools.duties)
    settings = launcher_settings(context, config, env)
    roots = {"parent": str(top.parent), "venv": str(tools.python.prefix), **settings.roots}
    roots |= {f"above{level}": str(each) for level, each in enumerate(above, 2)}
    settings = settings._replace(
        least_cxx_std=None if settings.portable else cxx_std_of(tools.torch.release),
        roots={name: path for name, path in roots.items() if path != "/usr"},
        stand_in_archs=str(spelling_for_torch(cell.archs, tools.torch)),
        debug_info=not config.strip,
    )
    shims = write_shims(settings)
    if settings.nvcc:
        add_nvcc(view, shims / "nvcc")
    Journal(settings.folder).start()

    hook = folder / "launcher/python"
    for package in (kernelwright, pyproject_hooks):  # The kernel-cache backend needs the second.
        link(hook / package.__name__, package.__path__[0])
    write_atomically(hook / "sitecustomize.py", _SITE_CUSTOMIZE)
    passed = _inherited(cell, env, portable=settings.portable) | dict(config.env)
    programs = [tools.python.python.parent, host.bin_dir, passed.get("PATH") or os.defpath]
    import_path = [str(hook), *filter(None, [passed.get("PYTHONPATH")])]
    path = bypassing_caches([Path(each) for each in programs if each], folder / "launcher/caches")
    own = _set_by_cell(settings, path, import_path)
    temporary = folder / "launcher/tmp"
    temporary.mkdir()
    own |= {
        "TMPDIR": str(temporary),
        "PWD": str(project),
        TEMP_VARIABLE: str(private_temp_folder()),
    }
    if settings.portable or not _is_for_present_gpus(cell, env):
        own["CUDA_VISIBLE_DEVICES"] = ""
        if cell.archs:
            command = ["env", f"PYTHONPATH={hook}", sys.executable, "-Sc", _NVIDIA_SMI]
            script = f'#!/bin/sh\nexec {shlex.join([*command, own[CELL_VARIABLE]])} "$@"\n'
            write_atomically(shims / "nvidia-smi", script, executable=True)
    own |= for_condas_torch(tools.torch, view, passed)
    if not cell.platform.is_here:
        own |= prepare_crossing(cell.platform, python, shims)
    if config.outside:
        own[OUTSIDE_VARIABLE] = json.dumps(config.outside)
    if env.max_jobs:
        own["MAX_JOBS"] = str(env.max_jobs)
    return Workspace(folder, top, project, tools.python.python, view, settings, passed | own)


def _is_for_present_gpus(cell: Cell, env: Environment) -> bool:
    """Tell whether this machine has GPUs, and the cell builds for each of them."""
    present = {device.capability for device in find_gpus(env).devices}
    return bool(present) and present <= {arch.capability for arch in cell.archs.archs}


def _inherited(cell: Cell, env: Environment, *, portable: bool) -> dict[str, str]:
    """Return the variables that a cell takes from the caller's environment."""
    dropped = set(left_out(cell, env, portable=portable))
    if portable and not cell.system:
        dropped.update(_USERS_ENVIRONMENT)
    return {
        name: value
        for name, value in env.variables.items()
        if not (name in dropped or _NEVER_PASSED.fullmatch(name) or _COMPILERS.fullmatch(name))
    }


def left_out(cell: Cell, env: Environment, *, portable: bool) -> list[str]:
    """Return the caller's variables that a build by pip would follow, and the cell does not."""
    if cell.system:
        names = set(filter(_COMPILERS.fullmatch, env.variables)) - {"CC", "CXX", "NVCC_CCBIN"}
        return sorted(names)
    kinds = [_COMPILERS, _TOOLCHAIN, *([_FLAGS_AND_PATHS] if portable else [])]
    return sorted(name for name in env.variables if any(kind.fullmatch(name) for kind in kinds))


def _set_by_cell(
    settings: Settings, programs: Sequence[Path], import_path: Sequence[str]
) -> dict[str, str]:
    """Return the variables that lead a project's build to the cell's compilers and hook."""
    return {
        **naming_compilers(settings, programs),
        "MAX_JOBS": str(jobs_at_once(settings)),
        "PYTHONPATH": os.pathsep.join(import_path),
        "PYTHONUNBUFFERED": "1",
        "PYTHONUTF8": "1",
        "PYTHONHASHSEED": "0",  # many a setup.py takes its sources from a set
        CELL_VARIABLE: f"{settings.folder}/{SETTINGS_NAME}",
    }


def naming_compilers(settings: Settings, programs: Sequence[Path]) -> dict[str, str]:
    """Return the variables by which any program finds the shims, the toolkit and the archs."""
    shims = f"{settings.folder}/bin"
    toolkit_programs = [f"{settings.cuda_home}/bin"] if settings.nvcc else []
    return {
        **(_naming_cuda(settings) if settings.nvcc else {"FORCE_CUDA": "0", "USE_CUDA": "0"}),
        "CC": f"{shims}/gcc",
        "CXX": f"{shims}/g++",
        "TORCH_NO_COMPILER_WRAPPER": "1",
        "PATH": os.pathsep.join([*toolkit_programs, shims, *map(str, programs)]),
    }


def for_condas_torch(
    torch: TorchInstall, view: Toolkit, variables: Mapping[str, str]
) -> dict[str, str]:
    """Return a CPATH with CUDA's headers, if torch's builder leaves those to conda's compilers."""
    folders = filter(None, [variables.get("CPATH"), str(view.include_dirs[0])])
    return {"CPATH": os.pathsep.join(folders)} if torch.shared_include_dir else {}


def _naming_cuda(settings: Settings) -> dict[str, str]:
    archs = ArchSet.from_canonical(settings.archs)
    for_cmake = [f"{arch.digits}-real" for arch in sorted(archs.sass)]
    for_cmake += [f"{arch.digits}-virtual" for arch in sorted(archs.ptx)]
    return {
        **dict.fromkeys(("CUDA_HOME", "CUDA_PATH", "CUDAToolkit_ROOT"), settings.cuda_home),
        "CUDAHOSTCXX": f"{settings.folder}/bin/g++",
        "CUDACXX": f"{settings.cuda_home}/bin/nvcc",
        "TORCH_CUDA_ARCH_LIST": settings.stand_in_archs,
        "TVM_FFI_CUDA_ARCH_LIST": " ".join(map(str, archs.archs)),
        "CUDAARCHS": ";".join(for_cmake),
    }


def spelling_for_torch(archs: ArchSet, torch: TorchInstall) -> ArchSet:
    """Return the nearest list that this torch accepts. The launcher then sets the real flags."""
    builder = torch.root / "utils/cpp_extension.py"
    listed = _TORCH_ACCEPTS.search(builder.read_text("utf-8")) if builder.is_file() else None
    names = re.findall(r"\d+\.\d[af]?", listed[1]) if listed else []
    accepted = ArchSet.from_canonical(" ".join(names)).sass

    def nearest(arch: Arch) -> Arch:
        if arch in accepted or not accepted:
            return arch
        return max(
            (each for each in accepted if each <= Arch(*arch.capability)), default=min(accepted)
        )

    return ArchSet(frozenset(map(nearest, archs.archs)), frozenset(map(nearest, archs.ptx)))
