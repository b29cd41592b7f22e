"""Give a wheel that pip builds the check of torch that a cell's wheel has.

Its name and metadata don't tell its torch, so pip's cache serves it to any environment.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from kernelwright.builder.library import Library
from kernelwright.compat import torches_that_load
from kernelwright.files import write_atomically
from kernelwright.ownership import remove_recognised
from kernelwright.toolchain.torch import TorchInstall
from kernelwright.wheel.archive import file_member
from kernelwright.wheel.guard import CHECK, Build, guard_members


def add_torch_checks(
    top: Path, libraries: Mapping[Path, Library], torch: TorchInstall, name: str, version: str
) -> None:
    """Add the check of these libraries, given by their files, to the folder that will be packed."""
    binaries = {}
    for file, library in libraries.items():
        torches = torches_that_load(torch.version, library.stable_abi)
        build = Build(version, str(torches), "", "", "", torch.version)
        if not library.stable_abi:
            needs = f"CUDA {torch.cuda.major}" if library.cuda and torch.cuda else ""
            build = build._replace(needs=needs, cxx11_abi=torch.cxx11_abi)
        binaries[os.path.relpath(file, top)] = build
    if not binaries:
        return
    for init in top.rglob("__init__.py"):
        # A build folder of version 0.1 may hold a package that would hide the extension.
        remove_recognised(init, lambda file: f"{CHECK}.load_ext".encode() in file.read_bytes())
    inits = {str(file.relative_to(top)): file_member(file) for file in top.rglob("__init__.py")}
    for member, content in guard_members(inits, name, build, binaries).items():
        before = (top / member).stat() if member in inits else None
        write_atomically(top / member, content.read())
        if before:
            # setuptools copies the project's file again only if that is newer than this one.
            os.utime(top / member, ns=(before.st_atime_ns, before.st_mtime_ns))


def has_torch_checks(top: Path) -> bool:
    """Whether an earlier build left checks in this folder, which must not outlive its binaries."""
    return any(top.rglob(f"{CHECK}*.py"))
