"""From the description of a library to the commands that build it. Nothing here runs or writes."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from kernelwright.arch import ArchSet
from kernelwright.compile.adjust import ARCH_OPTIONS
from kernelwright.compile.command_line import read_gcc, read_nvcc
from kernelwright.compile.configure import Compilers
from kernelwright.compile.graph import Action
from kernelwright.errors import InputError
from kernelwright.files import digest
from kernelwright.versions import Release, cxx_std_of

OLDEST_PYTHON = Release(3, 10)

# What torch's own builder gives nvcc, so that sources written for it mean the same here.
_TORCH_NVCC_FLAGS = (
    "-D__CUDA_NO_HALF_OPERATORS__",
    "-D__CUDA_NO_HALF_CONVERSIONS__",
    "-D__CUDA_NO_BFLOAT16_CONVERSIONS__",
    "-D__CUDA_NO_HALF2_OPERATORS__",
    "--expt-relaxed-constexpr",
)
_STATIC_CUDART = ("-lcudart_static", "-ldl", "-lrt", "-lpthread")
_DRAFT_STANDARDS = {"0x": 11, "1y": 14, "1z": 17, "2a": 20, "2b": 23, "98": 0, "03": 3}
_EMPTY_MODULE = """\
// Makes the library importable. A module that the sources define takes its place.
#include <Python.h>
static struct PyModuleDef module = {{PyModuleDef_HEAD_INIT, "{name}"}};
__attribute__((weak)) PyMODINIT_FUNC PyInit_{name}(void) {{ return PyModule_Create(&module); }}
"""


@dataclass(frozen=True)
class Library:
    #: The dotted name of the module.
    name: str
    #: All paths are absolute.
    sources: Sequence[Path]
    cuda: bool
    include_dirs: Sequence[Path] = ()
    #: A value of None defines the name alone.
    macros: Sequence[tuple[str, str | None]] = ()
    undefined_macros: Sequence[str] = ()
    cxx_flags: Sequence[str] = ()
    nvcc_flags: Sequence[str] = ()
    library_dirs: Sequence[Path] = ()
    libraries: Sequence[str] = ()
    link_flags: Sequence[str] = ()
    extra_objects: Sequence[Path] = ()
    depends: Sequence[Path] = ()
    stable_abi: Release | None = None
    limited_api: bool = False

    @property
    def short_name(self) -> str:
        return self.name.rpartition(".")[2]


class Site(NamedTuple):
    """What a build has at hand."""

    compilers: Compilers
    archs: ArchSet
    #: Holds the launcher's shims.
    shims: Path
    folder: Path
    project: Path


@dataclass
class Plan:
    actions: list[Action] = field(default_factory=list)
    #: Sources to write before the actions run.
    generated: dict[Path, str] = field(default_factory=dict)
    #: The linked file of each library, by its name.
    outputs: dict[str, Path] = field(default_factory=dict)


def plan_libraries(libraries: Sequence[Library], site: Site) -> Plan:
    plan = Plan()
    for library in libraries:
        if library.name in plan.outputs:
            raise InputError(f"Two extensions are called {library.name}.", "Rename one.")
        _check_stable_abi(library, site)
        folder = site.folder / library.name
        module = folder / "empty_module.c"
        plan.generated[module] = _EMPTY_MODULE.format(name=library.short_name)
        compiles = [
            _compile(source, library, site, folder) for source in [*library.sources, module]
        ]
        link = _link([action.output for action in compiles], library, site, folder)
        plan.actions += [*compiles, link]
        plan.outputs[library.name] = link.output
    return plan


def _compile(source: Path, library: Library, site: Site, folder: Path) -> Action:
    shown = source.relative_to(site.project) if source.is_relative_to(site.project) else source.name
    plain_name = re.sub(r"[^\w.-]", "_", source.name, flags=re.ASCII)
    output = folder / f"{plain_name}.{digest(str(source))[:8]}.o"
    depfile = output.with_suffix(".d")
    common = ["-O3", *_preprocessor_flags(library, site)]
    if source.suffix == ".cu":
        command = [str(site.shims / "nvcc"), *map(_for_nvcc, common), *_nvcc_flags(library, site)]
    elif source.suffix == ".c":
        flags = [flag for flag in library.cxx_flags if not re.match(r"-std=\w+\+\+", flag)]
        command = [str(site.shims / "gcc"), "-fPIC", "-DNDEBUG", *common, *flags]
    else:
        standard = _standard(read_gcc(library.cxx_flags).last("-std"), library, site)
        command = [str(site.shims / "g++"), "-fPIC", "-DNDEBUG", *common, *standard]
        command += library.cxx_flags
    command += ["-MD", "-MF", str(depfile), "-c", str(source), "-o", str(output)]
    return Action(f"Compiling {shown}", command, [source, *library.depends], output, depfile)


def _preprocessor_flags(library: Library, site: Site) -> list[str]:
    _, _, view, torch, python_include = site.compilers
    macros = [("TORCH_EXTENSION_NAME", library.short_name), ("TORCH_API_INCLUDE_EXTENSION_H", None)]
    if torch and not torch.cxx11_abi:
        macros.append(("_GLIBCXX_USE_CXX11_ABI", "0"))
    if library.stable_abi:
        macros.append(
            ("TORCH_TARGET_VERSION", "0x{:02x}{:02x}000000000000".format(*library.stable_abi))
        )
        macros += [("USE_CUDA", None)] if library.cuda else []
    if library.limited_api:
        macros.append(("Py_LIMITED_API", "0x{:02x}{:02x}0000".format(*OLDEST_PYTHON)))
    folders = [*library.include_dirs, *(torch.include_dirs if torch else ())]
    folders += [*(view.include_dirs if view and library.cuda else ()), python_include]
    return [
        *(f"-I{folder}" for folder in folders),
        *(
            f"-D{name}" if value is None else f"-D{name}={value}"
            for name, value in (*macros, *library.macros)
        ),
        *(f"-U{name}" for name in library.undefined_macros),
    ]


def _for_nvcc(flag: str) -> str:
    """nvcc splits a macro at its commas, unless they are escaped."""
    return flag.replace(",", r"\,") if flag.startswith("-D") else flag


def _nvcc_flags(library: Library, site: Site) -> list[str]:
    own = read_nvcc(library.nvcc_flags)
    if own.has(*ARCH_OPTIONS):
        raise InputError(
            f"{library.name} has arch flags among its nvcc arguments.",
            "Remove them. Archs come from the matrix, or from TORCH_CUDA_ARCH_LIST.",
        )
    standard = _standard(own.last("-std"), library, site)
    return [*_TORCH_NVCC_FLAGS, "-Xcompiler=-fPIC", *standard, *own.words, *site.archs.nvcc_flags()]


def _standard(explicit: str | None, library: Library, site: Site) -> list[str]:
    torch = site.compilers.torch
    needed = cxx_std_of(torch.release) if torch else 17
    if explicit is None:
        return [f"-std=c++{needed}"]
    year = explicit.rpartition("+")[2]
    if torch and _DRAFT_STANDARDS.get(year, int(year) if year.isdigit() else needed) < needed:
        raise InputError(
            f"{library.name} asks for -std={explicit}, but "
            f"torch {torch.release} needs C++{needed}.",
            "Remove the flag: the standard is then taken from torch.",
        )
    return []


def _link(objects: list[Path], library: Library, site: Site, folder: Path) -> Action:
    _, _, view, torch, _ = site.compilers
    output, inputs = folder / "library.so", [*objects, *library.extra_objects]
    folders = [*library.library_dirs, *([torch.library_dir] if torch else ())]
    folders += [*view.library_dirs, *view.stub_dirs] if view and library.cuda else ()
    command = [str(site.shims / "g++"), "-shared", *map(str, inputs), "-o", str(output)]
    command += [f"-L{each}" for each in folders] + [f"-l{name}" for name in library.libraries]
    command += [*library.link_flags, *_runtime_libraries(library)]
    return Action(f"Linking {library.name}", command, inputs, output)


def _runtime_libraries(library: Library) -> list[str]:
    if library.stable_abi:
        # With a runtime of its own, it loads beside a torch of any CUDA major.
        cuda = ["-ltorch_cuda", *_STATIC_CUDART, "-Wl,--exclude-libs,libcudart_static.a"]
        return ["-ltorch_cpu", *(cuda if library.cuda else ())]
    names = ["c10", "torch", "torch_cpu", *(() if library.limited_api else ["torch_python"])]
    names += ["cudart", "c10_cuda", "torch_cuda"] if library.cuda else []
    return [f"-l{name}" for name in names]


def _check_stable_abi(library: Library, site: Site) -> None:
    torch = site.compilers.torch
    if torch and library.stable_abi and torch.release < library.stable_abi:
        raise InputError(
            f"{library.name} targets the stable ABI of torch {library.stable_abi}, "
            f"but is being built with torch {torch.version}.",
            f"Build with torch {library.stable_abi} or newer.",
        )
