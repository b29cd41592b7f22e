"""Say why a build gave a wheel without kernels. Each cause has a cure of its own."""

from __future__ import annotations

import contextlib
import os
import zipfile
from collections.abc import Sequence
from pathlib import Path

from kernelwright.binary.elf import read_elf
from kernelwright.binary.tables import DamagedBinaryError
from kernelwright.errors import WrongWheelError
from kernelwright.launcher.events import Compile, Link, UnsetVariables
from kernelwright.launcher.journal import Journal
from kernelwright.project.checkout.snapshot import Snapshot
from kernelwright.project.checkout.submodules import submodule_notes
from kernelwright.text import some_of
from kernelwright.verify.inventory import has_kernels
from kernelwright.wheel.contents import read_contents

_HOST_SUFFIXES = (".c", ".cc", ".cpp", ".cxx")
_WITHOUT_KERNELS = "set device-code = false."


def require_kernels(wheel: Path, journal: Journal, snapshot: Snapshot) -> None:
    """Refuse a wheel that has no device code, with the reason that the build's journal shows."""
    with read_contents(wheel) as contents:
        # The later checks say more about a damaged binary.
        if contents.damaged or any(_has_kernels(elf.path) for elf in contents.binaries.values()):
            return
        has_binaries = bool(contents.binaries)
    cause, advice = _explain(wheel, has_binaries, journal, snapshot)
    raise WrongWheelError(f"The wheel has no kernels: {cause}", advice, code="no-kernels")


def _explain(
    wheel: Path, has_binaries: bool, journal: Journal, snapshot: Snapshot
) -> tuple[str, str]:
    """Return the cause and the advice."""
    libraries = [each for each in journal.events(Link) if _is_library(Path(each.copy))]
    left_out = [each.name for each in libraries if _has_kernels(Path(each.copy))]
    if left_out:
        return (
            f"the build made {some_of(left_out)}, but did not package it.",
            "Have the build copy each library into the package before the wheel is made, and list "
            "it as package data. With CMake or meson, give it an install rule.",
        )

    paths = [snapshot.top / name for name in (*snapshot.files, *snapshot.ignored)]
    files = [os.path.relpath(p, snapshot.project) for p in paths if snapshot.project in p.parents]
    cuda_sources = [name for name in files if name.endswith(".cu")]
    compiled = {
        os.path.basename(source) for event in journal.events(Compile) for source in event.sources
    }
    if used := [name for name in cuda_sources if os.path.basename(name) in compiled]:
        return (
            f"the build compiled {some_of(used)}, but no library got a kernel from there.",
            "See whether the objects are linked, and whether an #if leaves the kernels out. If the "
            f"project only calls CUDA's libraries, {_WITHOUT_KERNELS}",
        )
    if cuda_sources:
        return _not_compiled(cuda_sources, wheel, has_binaries, journal)
    if has_binaries or any(name.endswith(_HOST_SUFFIXES) for name in files):
        advice = f"If it only calls CUDA's libraries, {_WITHOUT_KERNELS}"
        return "the project has no .cu file.", " ".join(
            [advice, *submodule_notes(snapshot.project)]
        )
    return (
        "it is a pure Python package, with nothing to compile.",
        "One wheel serves every CUDA and torch. Make it with `python -m build`, or install the "
        "project with pip.",
    )


def _not_compiled(
    cuda_sources: Sequence[str], wheel: Path, has_binaries: bool, journal: Journal
) -> tuple[str, str]:
    """Return the cause and the advice where the build left all of its CUDA sources alone."""
    cause = f"the build did not compile {some_of(cuda_sources)}."
    advice = "See what its build script asks of the machine before it adds them."
    if unset := sorted({name for event in journal.events(UnsetVariables) for name in event.names}):
        advice = (
            f"Its build script read these variables, which are not set: {', '.join(unset)}. "
            "If one is its switch for CUDA, set it under `env`."
        )
    with zipfile.ZipFile(wheel) as archive:
        ships_sources = any(name.endswith(".cu") for name in archive.namelist())
    if ships_sources:
        cure = _WITHOUT_KERNELS if has_binaries else "install it with pip, as it needs no build."
        cause += " The wheel holds CUDA sources instead."
        advice = f"If the project compiles them at run time, {cure} Otherwise: {advice}"
    return cause, advice


def _has_kernels(binary: Path) -> bool:
    try:
        return has_kernels(binary)
    except DamagedBinaryError:
        return True  # The later checks say what is wrong with them.


def _is_library(linked: Path) -> bool:
    """Whether a link wrote a shared library, and not a program such as a build system's probe."""
    with contextlib.suppress(DamagedBinaryError):
        elf = read_elf(linked)
        return elf.is_linked and not elf.is_program
    return False
