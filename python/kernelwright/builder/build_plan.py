"""From the description of a library to the commands that build it. Nothing here runs or writes."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from kernelwright.builder.context import BuildContext
from kernelwright.builder.flags import compile_command, macro_header
from kernelwright.builder.library import Library
from kernelwright.errors import InputError
from kernelwright.files import digest

# With a runtime of its own, a library loads beside a torch of any CUDA major, or without one.
_STATIC_CUDART = (
    "-lcudart_static",
    "-ldl",
    "-lrt",
    "-lpthread",
    "-Wl,--exclude-libs,libcudart_static.a",
)
_EMPTY_MODULE = """\
// Makes the library importable. A module that the sources define takes its place.
#include <Python.h>
static struct PyModuleDef module = {{PyModuleDef_HEAD_INIT, "{name}"}};
__attribute__((weak)) PyMODINIT_FUNC PyInit_{name}(void) {{ return PyModule_Create(&module); }}
"""


class Action(NamedTuple):
    """One command, with the source or the objects that it reads and the file that it writes."""

    description: str
    command: list[str]
    output: Path
    source: Path | None = None
    objects: Sequence[Path] = ()


@dataclass
class Plan:
    """All that a build of some libraries has to write and run."""

    actions: list[Action] = field(default_factory=list)
    #: Sources to write before the actions run.
    generated: dict[Path, str] = field(default_factory=dict)
    #: Links to make before the actions run, with their targets.
    links: dict[Path, Path] = field(default_factory=dict)
    #: The linked file of each library, by its name.
    outputs: dict[str, Path] = field(default_factory=dict)


def plan_libraries(libraries: Sequence[Library], context: BuildContext) -> Plan:
    """Return the compiles and links of the libraries, with the files that those need first."""
    plan = Plan()
    for library in libraries:
        if library.name in plan.outputs:
            raise InputError(f"Two extensions are called {library.name}.", "Rename one.")
        torch = context.compilers.torch
        if torch and library.stable_abi and torch.release < library.stable_abi:
            raise InputError(
                f"{library.name} targets the stable ABI of torch {library.stable_abi}, "
                f"but is being built with torch {torch.version}.",
                f"Build with torch {library.stable_abi} or newer.",
                code="torch-too-old",
            )
        sources = list(library.sources)
        if library.kind == "torch":
            sources.append(context.generated(library.name, "empty_module.c"))
            plan.generated[sources[-1]] = _EMPTY_MODULE.format(name=library.short_name)
        plan.generated |= macro_header(library, context)
        compiles = [_compile(source, library, context) for source in sources]
        for name, headers in library.isolated_headers.items():
            plan.links[context.folder_showing(headers) / name] = headers
        if library.device_link_flags and context.compilers.toolkit:
            compiles.append(_device_link([action.output for action in compiles], library, context))
        link = _link([action.output for action in compiles], library, context)
        plan.actions += [*compiles, link]
        plan.outputs[library.name] = link.output
    return plan


def object_of(source: Path, library: Library, context: BuildContext) -> Path:
    """Return a source's object file. A hash keeps sources of the same name apart."""
    plain_name = re.sub(r"[^\w.-]", "_", source.name, flags=re.ASCII)
    return context.folder / library.name / f"{plain_name}.{digest(str(source))[:8]}.o"


def shown_name(file: Path, project: Path) -> str:
    """Return a file's name for messages and records, with no path of this machine in it."""
    return str(file.relative_to(project)) if file.is_relative_to(project) else file.name


def _compile(source: Path, library: Library, context: BuildContext) -> Action:
    shown = shown_name(source, context.project)
    output = object_of(source, library, context)
    command = compile_command(source, library, context)
    command += ["-MD", "-MF", str(output.with_suffix(".d")), "-c", str(source), "-o", str(output)]
    return Action(f"Compiling {shown}", command, output, source)


def _device_link(objects: list[Path], library: Library, context: BuildContext) -> Action:
    """Return a device link with the library's own flags. Without any, the launcher adds one."""
    output = context.folder / library.name / "device_link.o"
    command = [str(context.shims / "nvcc"), "-dlink", "-Xcompiler=-fPIC"]
    command += context.archs.nvcc_flags()
    command += [*library.device_link_flags, *map(str, objects), "-o", str(output)]
    command += [f"-L{folder}" for folder in library.library_dirs]
    command += [f"-l{name}" for name in library.libraries]
    return Action(f"Device-linking {library.name}", command, output, objects=objects)


def _link(objects: list[Path], library: Library, context: BuildContext) -> Action:
    output = context.folder / library.name / "library.so"
    inputs = [*objects, *library.extra_objects]
    command = [str(context.shims / "g++"), "-shared", *map(str, inputs), "-o", str(output)]
    command += [f"-L{folder}" for folder in _library_dirs(library, context)]
    command += [f"-l{name}" for name in library.libraries]
    command += [*library.ambient_flags.get("LDFLAGS", ()), *library.link_flags]
    command += [*_torch_libraries(library, context), *_gpu_runtime(library, context)]
    if library.kind == "plain":
        command.append(f"-Wl,-soname,{library.short_name}.so")
    return Action(f"Linking {library.name}", command, output, objects=objects)


def _library_dirs(library: Library, context: BuildContext) -> list[Path]:
    compilers, folders = context.compilers, [*library.library_dirs]
    if compilers.torch and library.kind == "torch":
        folders.append(compilers.torch.library_dir)
    if compilers.view and library.cuda:
        folders += [*compilers.view.library_dirs, *compilers.view.stub_dirs]
    if compilers.rocm and library.cuda:
        folders.append(compilers.rocm.runtime.parent)
    return folders


def _torch_libraries(library: Library, context: BuildContext) -> list[str]:
    if library.kind != "torch":
        return []
    gpu = "hip" if context.compilers.rocm else "cuda"
    if library.stable_abi:
        names = ["torch_cpu", *([f"torch_{gpu}"] if library.cuda else ())]
    else:
        names = ["c10", "torch", "torch_cpu", *(() if library.limited_api else ["torch_python"])]
        names += [f"c10_{gpu}", f"torch_{gpu}"] if library.cuda else []
    return [f"-l{name}" for name in names]


def _gpu_runtime(library: Library, context: BuildContext) -> Sequence[str]:
    """Return the flags that link the GPU's runtime: torch's shared one, or a private copy."""
    if not library.cuda:
        return []
    if context.compilers.rocm:
        return [str(context.compilers.rocm.runtime)]
    is_tied = library.kind == "torch" and not library.stable_abi
    runtime = ["-lcudart"] if is_tied or "cudart" in library.libraries else _STATIC_CUDART
    return ["-lcudadevrt", *runtime] if library.device_link_flags else runtime
