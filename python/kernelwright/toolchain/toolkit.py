"""A CUDA toolkit as a set of found folders, whatever its layout."""

from __future__ import annotations

import os
import platform
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from kernelwright import process
from kernelwright.arch.lists import ArchSupport
from kernelwright.arch.sets import Arch
from kernelwright.environment import Environment
from kernelwright.errors import CommandError, ToolchainError
from kernelwright.versions import Release

_TARGETS = {"aarch64": ("sbsa-linux", "aarch64-linux")}


@dataclass(frozen=True)
class Toolkit:
    root: Path
    #: The compiler itself, never a wrapper or a link: nvcc looks for its parts beside itself.
    nvcc: Path
    version: str
    include_dirs: tuple[Path, ...]
    library_dirs: tuple[Path, ...]
    stub_dirs: tuple[Path, ...]
    #: How it was found, in words.
    origin: str

    def __str__(self) -> str:
        return f"CUDA {self.version} at {self.root} (from {self.origin})"

    @property
    def release(self) -> Release:
        return Release.of(self.version)

    @property
    def bin_dirs(self) -> tuple[Path, ...]:
        return tuple(dict.fromkeys((self.root / "bin", self.nvcc.parent)))

    def tool(self, name: str) -> Path | None:
        """Return the path of one of this toolkit's programs, such as cuobjdump, or None."""
        if name == "nvcc":
            return self.nvcc
        programs = (folder / name for folder in self.bin_dirs)
        return next((program for program in programs if is_program(program)), None)


def target_names() -> tuple[str, ...]:
    """Return the names that a toolkit may give this machine's folder under targets/."""
    machine = platform.machine()
    return _TARGETS.get(machine, (f"{machine}-linux",))


def toolkit_at(root: Path, nvcc: Path, version: str, origin: str) -> Toolkit:
    """Describe the toolkit in `root`, in the layout of NVIDIA's installer, conda, pip or Debian."""
    machine = platform.machine()
    targets = [root / "targets" / name for name in target_names()]
    # A conda prefix has unrelated headers and libraries at its top, so a target folder wins.
    bases = [target for target in targets if (target / "include").is_dir()][:1] or [root]
    includes = [base / name for base in bases for name in ("include", "include/cccl")]
    libraries = [base / name for base in bases for name in ("lib64", "lib")]
    libraries.insert(0, root / "lib" / f"{machine}-linux-gnu")  # Debian's own packages
    stubs = [folder / "stubs" for folder in (*libraries, root / "lib")]
    return Toolkit(
        root, nvcc, version, _existing(includes), _existing(libraries), _existing(stubs), origin
    )


def read_version(nvcc: Path, env: Environment) -> str | None:
    """Return a toolkit's full version, or None if its nvcc doesn't run."""
    found = re.search(r"\bV(\d+\.\d+[.\d]*)", ask_nvcc(nvcc, ["--version"], env))
    return found[1] if found else None


def nvcc_archs(toolkit: Toolkit, env: Environment) -> frozenset[Arch]:
    """Return the archs that this nvcc builds, apart from a and f targets, which it never lists."""
    listing = ask_nvcc(toolkit.nvcc, ["--list-gpu-arch"], env)
    archs = frozenset(filter(None, map(Arch.from_nvcc, listing.split())))
    if not archs:
        raise ToolchainError(
            f"The nvcc of {toolkit} lists no archs.",
            f"Check that `{toolkit.nvcc} --list-gpu-arch` runs, or use another toolkit.",
        )
    return archs


def arch_support(toolkit: Toolkit, env: Environment) -> ArchSupport:
    return ArchSupport(toolkit.release, nvcc_archs(toolkit, env))


def ask_nvcc(nvcc: Path, arguments: list[str], env: Environment) -> str:
    """Return what nvcc prints for these arguments, or an empty text if it can't run."""
    try:
        done = process.capture([nvcc, *arguments], env=env.variables, check=False, timeout=60)
    except CommandError:
        return ""
    return done.output


def is_program(path: Path) -> bool:
    return os.path.isfile(path) and os.access(path, os.X_OK)


def _existing(folders: Iterable[Path]) -> tuple[Path, ...]:
    """Return the folders that exist. One that links give several names is kept only once."""
    names: dict[Path, Path] = {}
    for folder in filter(os.path.isdir, folders):
        names.setdefault(folder.resolve(), folder)
    return tuple(names.values())
