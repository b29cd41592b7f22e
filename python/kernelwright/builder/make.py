"""Run a project's own Makefile on a private copy, with the launcher as its compilers."""

import os
import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kernelwright import process
from kernelwright.builder.context import BuildContext
from kernelwright.builder.own_files import files_under
from kernelwright.environment import Environment
from kernelwright.errors import BuildError, InputError, ToolchainError
from kernelwright.ownership import BUILD_FOLDER, is_inside
from kernelwright.toolchain.view import add_nvcc, toolkit_view

_MAKEFILES = ("GNUmakefile", "makefile", "Makefile")
_PRODUCTS = (".o", ".so")


class MakeJob(NamedTuple):
    """One run of make."""

    folder: Path
    #: The file that make writes for each library, from `folder`.
    outputs: Mapping[str, str]
    targets: Sequence[str]
    variables: Mapping[str, str]
    #: Further files and folders that the Makefile reads.
    inputs: Sequence[Path]

    @property
    def name(self) -> str:
        """The first of its libraries."""
        return next(iter(self.outputs))

    def files(self) -> list[Path]:
        """Return the files that make may read, without the products of earlier runs."""
        if not any((self.folder / name).is_file() for name in _MAKEFILES):
            raise InputError(f"{self.name}: {self.folder} has no Makefile.", code="no-makefile")
        for missing in (each for each in self.inputs if not each.exists()):
            raise InputError(f"{self.name}: {missing} does not exist.")
        folders = [self.folder, *filter(Path.is_dir, self.inputs)]
        found = [file for each in folders for file in files_under(each)]
        return [
            *(each for each in found if each.suffix not in _PRODUCTS),
            *filter(Path.is_file, self.inputs),
        ]


def merged_jobs(jobs: Iterable[MakeJob]) -> list[MakeJob]:
    """Join the jobs that differ only in what they take from the result, so that make runs once."""
    merged: dict[str, MakeJob] = {}
    for job in jobs:
        run = repr(job._replace(outputs={}))
        earlier = merged[run].outputs if run in merged else {}
        merged[run] = job._replace(outputs={**earlier, **job.outputs})
    return list(merged.values())


def run_make(
    job: MakeJob,
    context: BuildContext,
    jobs: int,
    env: Environment,
    on_line: Callable[[str], object],
) -> dict[str, Path] | None:
    """Run make in a private copy. Returns the libraries by name, or None if it failed."""
    program = shutil.which("make", path=env.get("PATH"))
    if program is None:
        raise ToolchainError(f"{job.name} is built by make, which is not on PATH.", "Install it.")
    folder = _fresh_copy(job, context)
    tools = _tools(context)
    # On the command line, they beat what the Makefile says. There, a dollar would be expanded.
    given = [
        f"{name}={value.replace('$', '$$')}" for name, value in {**tools, **job.variables}.items()
    ]
    toolkit_programs = [os.path.dirname(tools["NVCC"])] if "NVCC" in tools else []
    path = os.pathsep.join([*toolkit_programs, str(context.shims), env.get("PATH") or os.defpath])
    variables = {**env.variables, **tools, "PATH": path, "PWD": str(folder), "MAKEFLAGS": ""}
    command = [program, f"-j{jobs}", *given, "--", *job.targets]
    if process.stream(command, on_line, env=variables, cwd=folder):
        return None
    for name, output in job.outputs.items():
        if not (folder / output).is_file():
            raise BuildError(
                f"{name}: make ended well, but wrote no {output}.",
                "Set `output` to the file that it writes, or `targets` to what writes this one.",
                code="no-make-output",
            )
    return {name: folder / output for name, output in job.outputs.items()}


def _fresh_copy(job: MakeJob, context: BuildContext) -> Path:
    """Copy the job's files afresh, and return the folder in which make runs.

    make would not notice other flags or another toolkit. The launcher's cache does, and keeps it
    fast.
    """
    files, copy = job.files(), context.folder / job.name / "make"
    top = Path(os.path.commonpath([job.folder, *files]))
    BUILD_FOLDER.remove_inside(context.launcher_folder, copy)
    for file in files:
        place = copy / file.relative_to(top)
        place.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(file, place)
    folder = copy / job.folder.relative_to(top)
    for output in job.outputs.values():
        if is_inside(context.folder, folder / output):
            BUILD_FOLDER.remove_inside(context.launcher_folder, folder / output)
    return folder


def _tools(context: BuildContext) -> dict[str, str]:
    """Return the variables that point a Makefile at the launcher's shims."""
    tools = {"CC": f"{context.shims}/gcc", "CXX": f"{context.shims}/g++"}
    if view := context.compilers.view:
        own_view = toolkit_view(view, [], context.folder / "cuda-home")
        add_nvcc(own_view, context.shims / "nvcc")
        home = str(own_view.root)
        tools |= {"NVCC": f"{home}/bin/nvcc", "CUDA_HOME": home, "CUDA_PATH": home}
    if rocm := context.compilers.rocm:
        tools |= {"HIPCC": f"{context.shims}/hipcc", "ROCM_PATH": str(rocm.root)}
        tools["PYTORCH_ROCM_ARCH"] = ";".join(context.gfx)
    return tools
