"""Find the machine's CUDA toolkits, and choose the one that suits torch."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from kernelwright.environment import Environment
from kernelwright.errors import InputError, ToolchainError
from kernelwright.toolchain.toolkit import Toolkit, ask_nvcc, is_program, read_version, toolkit_at
from kernelwright.toolchain.torch import TorchInstall
from kernelwright.versions import Release

HOME_VARIABLES = ("CUDA_HOME", "CUDA_PATH")
SYSTEM_FOLDERS = (Path("/usr/local"), Path("/opt"))

_PROVISION = "`kernelwright build` installs a matching toolkit by itself."


class ToolkitChoice(NamedTuple):
    """The chosen toolkit, with the reason and any warnings in words for the user."""

    toolkit: Toolkit
    reason: str
    warnings: tuple[str, ...]


def find_toolkits(env: Environment, site_dirs: Sequence[Path]) -> list[Toolkit]:
    """Return each toolkit once: from CUDA_HOME first, then PATH, conda, pip and the system."""
    found: dict[Path, Toolkit] = {}
    if explicit := _explicit_toolkit(env):
        found[explicit.nvcc.resolve()] = explicit
    for program, origin in _candidates(env, site_dirs):
        if program.resolve() not in found and (toolkit := _toolkit_of(program, origin, env)):
            found.setdefault(toolkit.nvcc.resolve(), toolkit)
    return list(found.values())


def _explicit_toolkit(env: Environment) -> Toolkit | None:
    for variable in HOME_VARIABLES:
        if value := env.get(variable):
            program = Path(os.path.expanduser(value)).absolute() / "bin/nvcc"
            if toolkit := _toolkit_of(program, variable, env):
                return toolkit
            fault = "doesn't tell its version" if is_program(program) else "is not there"
            raise InputError(
                f"{variable}={value} is not a CUDA toolkit: {program} {fault}.",
                f"Set {variable} to the folder that holds bin/nvcc, or unset it.",
                code="bad-cuda-home",
            )
    return None


def _candidates(env: Environment, site_dirs: Sequence[Path]) -> Iterator[tuple[Path, str]]:
    """Yield each path where an nvcc may lie, with how it was found."""
    for folder in filter(None, (env.get("PATH") or "").split(os.pathsep)):
        yield Path(folder, "nvcc").absolute(), "PATH"
    if prefix := env.get("CONDA_PREFIX"):
        yield Path(prefix, "bin/nvcc").absolute(), "CONDA_PREFIX"
    for site_dir in site_dirs:
        for program in sorted(site_dir.glob("nvidia/*/bin/nvcc")):
            yield program, "pip"
    for system_folder in SYSTEM_FOLDERS:
        for root in (system_folder / "cuda", *sorted(system_folder.glob("cuda-*"), reverse=True)):
            yield root / "bin/nvcc", str(system_folder)


def _toolkit_of(program: Path, origin: str, env: Environment) -> Toolkit | None:
    if not is_program(program):
        return None
    nvcc = _behind_wrapper(_behind_links(program), env)
    root = nvcc.parent.parent
    if root == Path("/usr/lib/nvidia-cuda-toolkit"):  # Debian spreads the rest over /usr
        root = Path("/usr")
    version = read_version(nvcc, env)
    return toolkit_at(root, nvcc, version, origin) if version else None


def _behind_links(program: Path) -> Path:
    """Return the nvcc that a symbolic link leads to, or else `program` itself."""
    target = program.resolve()
    # A link to ccache is a wrapper: it acts on the name that it was called by.
    return target if program.is_symlink() and target.name == "nvcc" else program


def _behind_wrapper(program: Path, env: Environment) -> Path:
    """Return the real nvcc that a wrapper script runs, by asking it for a dry run."""
    if program.with_name("nvcc.profile").is_file():
        return program
    listing = ask_nvcc(program, ["--dryrun", "-E", "-x", "cu", os.devnull], env)
    here = re.search(r"^#\$ _HERE_=(.+)$", listing, re.MULTILINE)
    if here and is_program(real := Path(here[1], "nvcc").absolute()):
        return _behind_links(real.parent.resolve() / "nvcc")
    return program


def choose_toolkit(
    toolkits: Sequence[Toolkit], torch: TorchInstall | None, wanted: Release | None = None
) -> ToolkitChoice:
    """Choose the toolkit that fits `torch` and the `wanted` release, among those found.

    If CUDA_HOME names a toolkit that doesn't fit, that is an error: no other takes its place.
    """
    if not toolkits:
        raise ToolchainError(
            "No CUDA toolkit was found in CUDA_HOME, PATH, conda, pip or /usr/local.",
            "Install one, or set CUDA_HOME to the folder that holds bin/nvcc.",
            provisioning=_PROVISION,
            code="no-toolkit",
        )
    explicit = [toolkit for toolkit in toolkits if toolkit.origin in HOME_VARIABLES]
    candidates = explicit or list(toolkits)
    reason = "it is the first that was found"
    if wanted:
        candidates = [toolkit for toolkit in candidates if toolkit.release == wanted]
        if not candidates:
            raise _mismatch(f"CUDA {wanted} was asked for", str(wanted), explicit, toolkits)
        reason = f"CUDA {wanted} was asked for"
    warnings: tuple[str, ...] = ()
    if torch and torch.cuda:
        need = f"torch {torch.version} at {torch.root} was built with CUDA {torch.cuda}"
        candidates = _nearest_first(candidates, torch.cuda)
        if not candidates:
            need += f" and {reason}" if wanted else ""
            raise _mismatch(need, f"{torch.cuda.major}.x", explicit, toolkits)
        if candidates[0].release != torch.cuda:
            warnings = (f"Using {candidates[0]}, though {need}. A minor difference usually works.",)
        if not wanted:
            reason = f"it {'is nearest to' if warnings else 'matches'} torch's CUDA {torch.cuda}"
    chosen = candidates[0]
    return ToolkitChoice(chosen, f"{chosen.origin} names it" if explicit else reason, warnings)


def _nearest_first(toolkits: Sequence[Toolkit], cuda: Release) -> list[Toolkit]:
    """Return the toolkits of the same major as `cuda`, the nearest minor first.

    On a tie the older wins, as torch's newer CUDA runtime has every function that it calls.
    """
    return sorted(
        (toolkit for toolkit in toolkits if toolkit.release.major == cuda.major),
        key=lambda toolkit: (abs(toolkit.release.minor - cuda.minor), toolkit.release),
    )


def _mismatch(
    need: str, version: str, explicit: Sequence[Toolkit], toolkits: Sequence[Toolkit]
) -> ToolchainError:
    found = "".join(f"\n  {toolkit}" for toolkit in toolkits)
    if explicit:
        variable = explicit[0].origin
        fault = f"{variable} names CUDA {explicit[0].version}"
        advice = f"Set {variable} to a CUDA {version} toolkit, or unset it."
    else:
        fault = "no toolkit fits"
        advice = f"Install a CUDA {version} toolkit, or a torch for the CUDA that you have."
    message = f"{need}, but {fault}. Found:{found}"
    return ToolchainError(message, advice, provisioning=_PROVISION, code="toolkit-mismatch")
