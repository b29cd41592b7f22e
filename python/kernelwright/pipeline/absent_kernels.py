"""Refuse a wheel that has no device code, with the reason, and with the cure if there is one."""

import contextlib
import os
import zipfile
from collections.abc import Sequence
from pathlib import Path

from kernelwright.binary.elf import read_elf
from kernelwright.binary.tables import DamagedBinaryError
from kernelwright.errors import WrongWheelError
from kernelwright.launcher.events import Compile, Link, UnsetVariables
from kernelwright.pipeline.switch_trials import gate_among, ranking, try_switches
from kernelwright.pipeline.workspace import Workspace
from kernelwright.project.checkout.git import submodule_notes
from kernelwright.project.checkout.snapshot import Snapshot
from kernelwright.project.needed_settings import Setting
from kernelwright.project.setup_script import read_setup_script
from kernelwright.text import some_of
from kernelwright.verify.inventory import has_kernels
from kernelwright.wheel.contents import read_contents

_HOST_SUFFIXES = (".c", ".cc", ".cpp", ".cxx")
_WITHOUT_KERNELS = "set device-code = false."
_RUN_TIME = (
    "It compiles its kernels at run time. To lend it a toolkit, start your program with "
    "`kernelwright run -- COMMAND`."
)


class NoKernelsError(WrongWheelError):
    """`cure` is a setting that is known to mend it, which `install` then applies."""

    code = "no-kernels"

    def __init__(self, cause: str, advice: str, cure: Setting | None = None) -> None:
        super().__init__(f"The wheel has no kernels: {cause}", advice)
        self.cure = cure


class PurePythonError(NoKernelsError):
    """The project has no native source at all. This holds the wheel that it gave."""

    def __init__(self, wheel: Path) -> None:
        super().__init__(
            "it is a pure Python package, with nothing to compile.",
            "One wheel serves every CUDA and torch. Make it with `python -m build`, or install the "
            "project with pip.",
        )
        self.wheel_name, self.wheel_content = wheel.name, wheel.read_bytes()


def require_kernels(wheel: Path, space: Workspace, snapshot: Snapshot) -> None:
    """Raise unless the wheel has device code. The journal and the script show why not."""
    with read_contents(wheel) as contents:
        binaries = [elf.path for elf in contents.binaries.values()]
        # The later checks say more about a damaged binary.
        if contents.damaged or any(map(may_have_kernels, binaries)):
            return
    raise _explain(wheel, bool(binaries), space, snapshot)


def compiles_at_run_time(wheel: Path) -> bool:
    """Whether the wheel holds CUDA sources, and Python code that calls torch's compiler."""
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        modules = (archive.read(name) for name in names if name.endswith(".py"))
        ships_sources = any(name.endswith(".cu") for name in names)
        return ships_sources and any(b"cpp_extension" in text for text in modules)


def _explain(
    wheel: Path, has_binaries: bool, space: Workspace, snapshot: Snapshot
) -> NoKernelsError:
    libraries = [each for each in space.journal.events(Link) if _is_library(Path(each.copy))]
    left_out = [each.name for each in libraries if may_have_kernels(Path(each.copy))]
    if left_out:
        return NoKernelsError(
            f"the build made {some_of(left_out)}, but did not package it.",
            "Have the build copy each library into the package before the wheel is made, and list "
            "it as package data. With CMake or meson, give it an install rule.",
        )

    paths = [snapshot.top / name for name in (*snapshot.files, *snapshot.ignored)]
    files = [os.path.relpath(p, snapshot.project) for p in paths if snapshot.project in p.parents]
    cuda_sources = [name for name in files if name.endswith(".cu")]
    compiles = space.journal.events(Compile)
    compiled = {os.path.basename(source) for event in compiles for source in event.sources}
    if used := [name for name in cuda_sources if os.path.basename(name) in compiled]:
        return NoKernelsError(
            f"the build compiled {some_of(used)}, but no library got a kernel from there.",
            "See whether the objects are linked, and whether an #if leaves the kernels out. If the "
            f"project only calls CUDA's libraries, {_WITHOUT_KERNELS}",
        )
    if cuda_sources:
        return _not_compiled(cuda_sources, wheel, has_binaries, space)
    if has_binaries or any(name.endswith(_HOST_SUFFIXES) for name in files):
        notes = submodule_notes(snapshot.project)
        advice = " ".join([f"If it only calls CUDA's libraries, {_WITHOUT_KERNELS}", *notes])
        cure = Setting("device-code", False, "The project has no kernels of its own.")
        # A script that looks for .cu files may be that of an incomplete sdist.
        texts = read_setup_script(snapshot.project / "setup.py").texts
        is_sure = has_binaries and not notes and not any(each.endswith(".cu") for each in texts)
        return NoKernelsError("the project has no .cu file.", advice, cure if is_sure else None)
    return PurePythonError(wheel)


def _not_compiled(
    cuda_sources: Sequence[str], wheel: Path, has_binaries: bool, space: Workspace
) -> NoKernelsError:
    """Explain a build that left all of its CUDA sources alone."""
    cause = f"the build did not compile {some_of(cuda_sources)}."
    unset = sorted({name for event in space.journal.events(UnsetVariables) for name in event.names})
    switches = try_switches(unset, space)
    is_lazy = compiles_at_run_time(wheel)
    gate = gate_among(switches)
    # A package that compiles its many parts on demand is better off without one switch for all.
    if gate and not (is_lazy and len(switches) > 1):
        cure = gate.setting(f"{gate} makes setup.py compile {gate.summary}.")
        return NoKernelsError(cause, f"{cure.reason} To build those:\n  {gate.option}", cure)

    advice = "See what its build script asks of the machine before it adds them."
    if switches:
        advice = f"Choose what to compile:\n{ranking(switches)}"
    elif unset:
        advice = (
            f"Its build script read these variables, which are not set: {', '.join(unset)}. "
            "If one is its switch for CUDA, set it under `env`."
        )
    with zipfile.ZipFile(wheel) as archive:
        ships_sources = any(name.endswith(".cu") for name in archive.namelist())
    if not ships_sources:
        return NoKernelsError(cause, advice)
    way_out = _WITHOUT_KERNELS if has_binaries else "install it with pip, as it needs no build."
    ahead = f" Or install it again with a switch:\n{ranking(switches)}\n" if switches else ""
    return NoKernelsError(
        f"{cause} The wheel holds CUDA sources instead.",
        f"If the project compiles them at run time, {way_out} Otherwise: {advice}",
        Setting("device-code", False, _RUN_TIME + ahead) if is_lazy else None,
    )


def may_have_kernels(binary: Path) -> bool:
    """Whether a binary has kernels, or is too damaged to tell."""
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
