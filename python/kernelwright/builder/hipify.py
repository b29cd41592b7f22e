"""Translate CUDA sources for ROCm with torch's hipify, in a private copy."""

from __future__ import annotations

import dataclasses
import json
import os
import sys
from pathlib import Path

from kernelwright import process
from kernelwright.builder.context import BuildContext
from kernelwright.builder.library import Library
from kernelwright.builder.own_files import headers_near
from kernelwright.environment import Environment
from kernelwright.errors import ToolchainError
from kernelwright.files import write_atomically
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
