"""Translate a CUDA library for ROCm: its sources with torch's hipify, and its flags by a table."""

import dataclasses
import json
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from kernelwright import process
from kernelwright.builder.context import BuildContext, Library
from kernelwright.builder.own_files import headers_near
from kernelwright.environment import Environment
from kernelwright.errors import InputError, ToolchainError
from kernelwright.files import write_atomically
from kernelwright.launcher.command_line import Argument, read_nvcc
from kernelwright.ownership import BUILD_FOLDER

# hipify does without the rest of torch, which takes seconds to import. It keeps state, too.
_SCRIPT = """\
import json, os, sys
utils, top, sources, folders = json.loads(sys.argv[1])
sys.path.append(utils)
from hipify.hipify_python import hipify
done = hipify(
    project_directory=top, output_directory=top, header_include_dirs=folders, extra_files=sources,
    is_pytorch_extension=True, hipify_extra_files_only=True, show_progress=False,
)
print(json.dumps([each in done and done[each].hipified_path or each for each in sources]))
"""
#: By name, without the leading dashes. An empty list: clang does that anyway, or has no use for it.
_TRANSLATED = {
    "use_fast_math": ["-ffast-math"],
    "lineinfo": ["-gline-tables-only"],
    "G": ["-g"],
    "ftz=true": ["-fgpu-flush-denormals-to-zero"],
    "ftz=false": ["-fno-gpu-flush-denormals-to-zero"],
    "fmad=true": ["-ffp-contract=fast"],
    "fmad=false": ["-ffp-contract=off"],
    "rdc=true": ["-fgpu-rdc"],
    "rdc=false": [],
    "expt-relaxed-constexpr": [],
    "expt-extended-lambda": [],
    "extended-lambda": [],
}
_ONLY_STEER_NVCC = ("-t", "-diag-suppress", "-Xfatbin", "-compress-mode")
_SAME_MEANING = re.compile(r"-(?:O[0-3s]?|g\d?|w|W[\w=+-]+|f[\w=+-]+|m[\w=.+-]+)")


def hipified(library: Library, context: BuildContext, env: Environment) -> Library:
    """Return the library with its CUDA sources and headers replaced by translated copies."""
    torch = context.compilers.torch
    if torch is None and any(source.suffix == ".cu" for source in library.sources):
        raise ToolchainError(
            f"{library.name} has CUDA sources, and translating them for ROCm takes torch's hipify.",
            "Install any build of torch, or write .hip sources.",
        )
    if torch is None:
        return library
    headers = headers_near(library.sources, library.include_dirs, context.project)
    files = [*library.sources, *headers]
    top = Path(os.path.commonpath([context.project, *files]))
    folders = [each.relative_to(top) for each in library.include_dirs if each.is_relative_to(top)]
    copy = context.folder / library.name / "hipified"
    BUILD_FOLDER.remove_inside(context.launcher_folder, copy)
    for file in files:
        write_atomically(copy / file.relative_to(top), file.read_bytes())
    real = copy.resolve()
    sources = [str(real / source.relative_to(top)) for source in library.sources]
    arguments = [str(torch.root / "utils"), str(real), sources, [*map(str, folders)]]
    command = [sys.executable, "-I", "-X", "utf8", "-c", _SCRIPT, json.dumps(arguments)]
    answer = process.capture(command, env=env.variables, cwd=real).stdout.splitlines()[-1]
    translated = [copy / Path(each).relative_to(real) for each in json.loads(answer)]
    return dataclasses.replace(
        library,
        sources=translated,
        include_dirs=[*(copy / each for each in folders), *library.include_dirs],
        options=dict(zip(translated, map(library.options_of, library.sources), strict=True)),
    )


def hipcc_flags(flags: Sequence[str], name: str) -> list[str]:
    """Return hipcc's counterparts of nvcc's flags. An unknown one is refused, never dropped."""
    return [word for argument in read_nvcc(flags) for word in _translated(argument, name)]


def check_flags(flags: Sequence[str], name: str) -> None:
    """Refuse the hipcc flags that a project may not set itself."""
    if any(flag.startswith(("--offload-arch", "--amdgpu-target")) for flag in flags):
        raise InputError(
            f"{name} has arch flags among its hipcc arguments.",
            "Remove them. Targets come from PYTORCH_ROCM_ARCH.",
            code="own-arch-flags",
        )
    if "-fgpu-rdc" in flags:
        raise InputError(
            f"{name} asks for relocatable device code, which is supported only with CUDA.",
            'Declare it with backends="cuda".',
            code="rdc-unsupported",
        )


def _translated(argument: Argument, name: str) -> list[str]:
    option, value, words = argument
    spelled = f"{option}={value}" if value else option
    if spelled.lstrip("-") in _TRANSLATED:
        return _TRANSLATED[spelled.lstrip("-")]
    if option in _ONLY_STEER_NVCC:
        return []
    if option in ("-D", "-U", "-I", "-O", "-m"):
        return [option + value]
    if option in ("-isystem", "-include"):
        return [option, value]
    if option == "-Xcompiler":
        return re.split(r"[,\s]+", value.strip("\"' "))
    if option == "-std" or (not value and _SAME_MEANING.fullmatch(option)):
        return [spelled]
    raise InputError(
        f"{name}: hipcc has no counterpart that we know for nvcc's {' '.join(words)}.",
        'List its flags under the key "hipcc" of extra_compile_args, which then replaces "nvcc".',
        code="no-hipcc-flag",
    )
