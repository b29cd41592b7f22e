"""A build's compiles as clang would take them, which is what clangd and most editors need."""

import json
import os
import re
from collections.abc import Iterable, Mapping

from kernelwright import process
from kernelwright.arch.sets import ArchSet
from kernelwright.builder.compile_commands import EDITOR_MACRO
from kernelwright.develop.commands import Command
from kernelwright.launcher.command_line import FOLDER_OPTIONS, MACRO_OPTIONS
from kernelwright.launcher.settings import Settings

#: The options that decide what a source means. clang knows few of nvcc's others, nor all of GCC's.
_MEANINGFUL = re.compile(
    r"-f(?:no-)?(?:openmp|exceptions|rtti|(?:un)?signed-char)|-pthread|-m(?:arch=|avx|sse|f16c|fma).*"
)


def compile_commands(
    commands: Iterable[Command], settings: Settings, variables: Mapping[str, str]
) -> str:
    """Return the text of a compile_commands.json, without the sources that lie in our folder."""
    standard_library = _standard_library_flags(settings, variables)
    entries = []
    for command in commands:
        for source in command.sources:
            if source.startswith(f"{settings.folder}/") or not os.path.exists(source):
                continue
            is_c = source.endswith(".c")
            arguments = ["clang" if is_c else "clang++", EDITOR_MACRO]
            arguments += standard_library[:1] if is_c else standard_library
            arguments += _source_flags(command, None if is_c else settings.cxx_std)
            if source.endswith(".cu") or command.line.last("-x") == "cu":
                arguments += _cuda_flags(settings)
            arguments += ["-c", source]
            entries.append({"directory": command.folder, "file": source, "arguments": arguments})
    return json.dumps(sorted(entries, key=lambda entry: entry["file"]), indent=2) + "\n"


def _source_flags(command: Command, cxx_std: int | None) -> list[str]:
    """Return the command's include folders, macros and language options, in GCC's spelling."""
    line, flags = command.line, []
    for argument in command.host_line:
        if argument.name in (*FOLDER_OPTIONS, *MACRO_OPTIONS):
            flags += [argument.name, argument.value]
        elif _MEANINGFUL.fullmatch(argument.name):
            flags.append(argument.name)
    if standard := f"c++{cxx_std}" if cxx_std else line.last("-std"):
        flags.append(f"-std={standard}")
    return flags


def _cuda_flags(settings: Settings) -> list[str]:
    home = settings.cuda_home
    flags = ["-xcuda", f"--cuda-path={home}", "--no-cuda-version-check"]
    # nvcc adds the second folder by itself, from CUDA 13 on.
    flags += ["-Wno-unknown-cuda-version", f"-isystem{home}/include/cccl"]
    if archs := ArchSet.from_canonical(settings.archs).archs:
        major, minor = min(archs).capability
        flags.append(f"--cuda-gpu-arch=sm_{major}{minor}")
    return flags


def _standard_library_flags(settings: Settings, variables: Mapping[str, str]) -> list[str]:
    """Return the flags that lead clang to the build's own C library, and then its C++ library."""
    root = process.capture([*settings.cxx, "-print-sysroot"], env=variables, check=False).stdout
    search = process.capture([*settings.cxx, "-E", "-v", "-xc++", os.devnull], env=variables).stderr
    folders = re.findall(r"^ (/.*/c\+\+(?:/.*)?)$", search.partition("#include <")[2], re.MULTILINE)
    return [
        f"--sysroot={os.path.realpath(root.strip() or '/')}",
        *(f"-stdlib++-isystem{os.path.realpath(folder)}" for folder in folders),
    ]
