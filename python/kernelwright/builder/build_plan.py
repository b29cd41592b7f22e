"""From the description of a library to the commands that build it. Nothing here runs or writes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from kernelwright.builder import hipify
from kernelwright.builder.context import DEVICE_SUFFIXES, OLDEST_PYTHON, BuildContext, Library
from kernelwright.errors import InputError, ToolchainError
from kernelwright.files import digest
from kernelwright.launcher.adjust import ARCH_OPTIONS
from kernelwright.launcher.command_line import read_gcc, read_nvcc
from kernelwright.toolchain.torch import import_path
from kernelwright.versions import cxx_std_of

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
Macro = tuple[str, str | None]

# What torch's own builder gives nvcc, so that sources written for it mean the same here.
_TORCH_NVCC_FLAGS = (
    "-D__CUDA_NO_HALF_OPERATORS__",
    "-D__CUDA_NO_HALF_CONVERSIONS__",
    "-D__CUDA_NO_BFLOAT16_CONVERSIONS__",
    "-D__CUDA_NO_HALF2_OPERATORS__",
)
_TORCH_HIPCC_FLAGS = ("-D__HIP_NO_HALF_OPERATORS__=1", "-D__HIP_NO_HALF_CONVERSIONS__=1")
_DRAFT_STANDARDS = {"0x": 11, "1y": 14, "1z": 17, "2a": 20, "2b": 23, "98": 0, "03": 3}
_USUAL_STANDARD = 17
# nvcc splits a macro at commas, and hands it to a shell between double quotes.
_MANGLED = re.compile(r"[,$`\\]")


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
        plan.generated |= _macro_header(library, context)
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
    command = _compile_command(source, library, context)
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


def _compile_command(source: Path, library: Library, context: BuildContext) -> list[str]:
    """Return the compiler and its arguments for a source, without its input and output."""
    common = ["-O3", *_preprocessor_flags(library, context)]
    if library.kind == "pybind11" and source.suffix != ".c":
        hidden = "-fvisibility=hidden"  # as pybind11's own types are
        by_nvcc = source.suffix == ".cu" and not context.compilers.rocm
        common.append(f"-Xcompiler={hidden}" if by_nvcc else hidden)
    if source.suffix in DEVICE_SUFFIXES and context.compilers.rocm:
        hipcc = str(context.shims / "hipcc")
        return [hipcc, "-fPIC", *common, *_hipcc_flags(source, library, context)]
    if source.suffix in DEVICE_SUFFIXES:
        nvcc = str(context.shims / "nvcc")
        plain = [flag for flag in common if not (flag.startswith("-D") and _MANGLED.search(flag))]
        for header in _macro_header(library, context):
            plain += ["-include", str(header)]
        return [nvcc, *plain, *_nvcc_flags(source, library, context)]
    own = [*library.cxx_flags, *library.options_of(source).flags]
    ambient = library.ambient_flags
    common = ["-fPIC", "-DNDEBUG", *common, *ambient.get("CPPFLAGS", ())]
    if source.suffix == ".c":
        own = [flag for flag in own if not re.match(r"-std=\w+\+\+", flag)]
        return [str(context.shims / "gcc"), *common, *ambient.get("CFLAGS", ()), *own]
    # As with torch's own builder, CFLAGS also reach C++.
    common += [flag for flag in ambient.get("CFLAGS", ()) if not flag.startswith("-std=")]
    common += ambient.get("CXXFLAGS", ())
    standard = _standard(read_gcc(own).last("-std"), library, context)
    return [str(context.shims / "g++"), *common, *standard, *own]


def _macro_header(library: Library, context: BuildContext) -> dict[Path, str]:
    """Return the path and text of a header with the macros that nvcc's command line would mangle.

    The result is empty if there are no such macros.
    """
    text = "".join(
        f"#define {name} {1 if value is None else value}\n"
        for name, value in library.macros
        if _MANGLED.search(f"{name}={value}")
    )
    return {context.generated(library.name, f"macros.{digest(text)[:8]}.h"): text} if text else {}


def _preprocessor_flags(library: Library, context: BuildContext) -> list[str]:
    macros = [*_macros(library, context), *library.macros]
    return [
        *(f"-I{folder}" for folder in dict.fromkeys(_include_dirs(library, context))),
        *(f"-D{name}" if value is None else f"-D{name}={value}" for name, value in macros),
        *(f"-U{name}" for name in library.undefined_macros),
    ]


def _include_dirs(library: Library, context: BuildContext) -> list[Path]:
    compilers, folders = context.compilers, [*library.include_dirs]
    folders += map(context.folder_showing, library.isolated_headers.values())
    if library.kind == "torch" and compilers.torch:
        folders += compilers.torch.include_dirs
    if library.kind == "pybind11":
        folders.append(_pybind11_include(library))
    if library.cuda and (toolkit := compilers.view or compilers.rocm):
        folders += toolkit.include_dirs
    return folders if library.kind == "plain" else [*folders, compilers.python_include]


def _pybind11_include(library: Library) -> Path:
    """Return the folder of the pybind11 package's headers, or else of torch's copy."""
    for package in ("pybind11", "torch"):
        for folder in import_path():
            if (folder / package / "include/pybind11/pybind11.h").is_file():
                return folder / package / "include"
    raise ToolchainError(
        f"{library.name} needs pybind11's headers, but neither it nor torch is installed.",
        "Run `pip install pybind11`, and list it among the build requirements.",
        code="missing-dependency",
    )


def _macros(library: Library, context: BuildContext) -> list[Macro]:
    """Return the macros that torch's own builder would define, and those of the stable ABIs."""
    torch, on_rocm = context.compilers.torch, library.cuda and context.compilers.rocm
    macros: list[Macro] = [("__HIP_PLATFORM_AMD__", "1"), ("USE_ROCM", "1")] if on_rocm else []
    if library.kind != "plain":
        macros.append(("TORCH_EXTENSION_NAME", library.short_name))
    if library.kind == "torch":
        macros.append(("TORCH_API_INCLUDE_EXTENSION_H", None))
        macros += [("_GLIBCXX_USE_CXX11_ABI", "0")] if torch and not torch.cxx11_abi else []
        macros += [("HIPBLAS_V2", None)] if on_rocm else []
    if library.stable_abi:
        target = "0x{:02x}{:02x}000000000000".format(*library.stable_abi)
        macros.append(("TORCH_TARGET_VERSION", target))
        macros += [("USE_CUDA", None)] if library.cuda else []
    if library.limited_api:
        macros.append(("Py_LIMITED_API", "0x{:02x}{:02x}0000".format(*OLDEST_PYTHON)))
    return macros


def _nvcc_flags(source: Path, library: Library, context: BuildContext) -> list[str]:
    options = library.options_of(source)
    own = read_nvcc([*library.nvcc_flags, *options.flags])
    if own.has(*ARCH_OPTIONS):
        raise InputError(
            f"{library.name} has arch flags among its nvcc arguments.",
            "Remove them. Archs come from the matrix, or from TORCH_CUDA_ARCH_LIST. "
            'To limit one source, write Sources("x.cu", archs="9.0a").',
            code="own-arch-flags",
        )
    if options.archs and (library.rdc or own.last("-rdc") == "true" or own.has("-dc")):
        raise InputError(
            f"{library.name}: {source.name} has archs of its own, but relocatable device code is "
            "linked for the same archs throughout.",
            "Move that source into an extension without rdc.",
            code="rdc-unsupported",
        )
    archs = options.archs or context.archs
    if not archs or not context.compilers.toolkit:
        raise InputError(
            f"{library.name} has the device source {source.name}, but this build has no archs.",
            "Remove `device-code = false` from the settings.",
        )
    return [
        *(_TORCH_NVCC_FLAGS if library.kind == "torch" else ()),
        "--expt-relaxed-constexpr",
        "-Xcompiler=-fPIC",
        *(["-rdc=true"] if library.rdc else ()),
        *_standard(own.last("-std"), library, context),
        *own.words,
        *archs.nvcc_flags(),
    ]


def _hipcc_flags(source: Path, library: Library, context: BuildContext) -> list[str]:
    options = library.options_of(source)
    if library.hipcc_flags is None:
        own = hipify.hipcc_flags(library.nvcc_flags, library.name)
    else:
        own = list(library.hipcc_flags)
    own += options.flags
    hipify.check_flags([*own, *(["-fgpu-rdc"] if library.rdc else ())], library.name)
    return [
        *(_TORCH_HIPCC_FLAGS if library.kind == "torch" else ()),
        *_standard(read_gcc(own).last("-std"), library, context),
        *own,
        *(f"--offload-arch={target}" for target in options.gfx or context.gfx),
        "-fno-gpu-rdc",
    ]


def _standard(flag: str | None, library: Library, context: BuildContext) -> list[str]:
    """Return the -std flag to add, if the project gives none. One too old for torch is refused."""
    torch = context.compilers.torch if library.kind == "torch" else None
    needed = cxx_std_of(torch.release) if torch else _USUAL_STANDARD
    year = flag.rpartition("+")[2] if flag else str(library.cxx_std or needed)
    if torch and _DRAFT_STANDARDS.get(year, int(year) if year.isdigit() else needed) < needed:
        asked = f"-std={flag}" if flag else f"cxx_std={year}"
        raise InputError(
            f"{library.name} asks for {asked}, but torch {torch.release} needs C++{needed}.",
            "Remove it: the standard is then taken from torch.",
            code="cxx-std-too-old",
        )
    return [] if flag else [f"-std=c++{year}"]
