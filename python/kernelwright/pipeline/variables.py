"""The environment in which a cell runs the project's build."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from kernelwright.arch.sets import Arch, ArchSet
from kernelwright.builder.launcher_setup import jobs_at_once
from kernelwright.cell import Cell
from kernelwright.environment import Environment
from kernelwright.launcher.settings import CELL_VARIABLE, Settings
from kernelwright.launcher.shims import SETTINGS_NAME
from kernelwright.toolchain.torch import TorchInstall

#: These would steer the build to another toolkit, arch list, Python or repository.
_NEVER_PASSED = re.compile(
    r"CUDA_(HOME|PATH|ROOT)|CUDAToolkit_ROOT|CUDAARCHS|\w+_ARCH_LIST|PYTHON(HOME|STARTUP|SAFEPATH)"
    r"|GIT_(DIR|WORK_TREE|INDEX_FILE)|KERNELWRIGHT_(INSIDE_NVCC|CELL_SETTINGS|EXACT_ARCHS)"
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
)
_USERS_ENVIRONMENT = ("VIRTUAL_ENV", "CONDA_PREFIX")
_TORCH_ACCEPTS = re.compile(r"supported_arches = \[(.*?)\]", re.DOTALL)


def inherited(cell: Cell, env: Environment, *, portable: bool) -> dict[str, str]:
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


def set_by_cell(
    settings: Settings, programs: Sequence[Path], import_path: Sequence[str]
) -> dict[str, str]:
    """Return the variables that lead a project's build to the cell's compilers and archs."""
    shims = f"{settings.folder}/bin"
    toolkit_programs = [f"{settings.cuda_home}/bin"] if settings.nvcc else []
    return {
        **(_naming_cuda(settings) if settings.nvcc else {"FORCE_CUDA": "0", "USE_CUDA": "0"}),
        "CC": f"{shims}/gcc",
        "CXX": f"{shims}/g++",
        "TORCH_NO_COMPILER_WRAPPER": "1",
        "MAX_JOBS": str(jobs_at_once(settings)),
        "PATH": os.pathsep.join([*toolkit_programs, shims, *map(str, programs)]),
        "PYTHONPATH": os.pathsep.join(import_path),
        "PYTHONUNBUFFERED": "1",
        "PYTHONUTF8": "1",
        "PYTHONHASHSEED": "0",  # many a setup.py takes its sources from a set
        CELL_VARIABLE: f"{settings.folder}/{SETTINGS_NAME}",
    }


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
