"""CUDA toolkits of any layout: find the machine's, and choose the one that suits torch."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from kernelwright import process
from kernelwright.arch.lists import ArchSupport
from kernelwright.arch.sets import Arch
from kernelwright.environment import Environment
from kernelwright.errors import CommandError, InputError, ToolchainError
from kernelwright.platforms import Platform
from kernelwright.toolchain.torch import TorchInstall
from kernelwright.versions import Release

HOME_VARIABLES = ("CUDA_HOME", "CUDA_PATH")
SYSTEM_FOLDERS = (Path("/usr/local"), Path("/opt"))

_PROVISION = "`kernelwright build` installs a matching toolkit by itself."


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
    #: What its libraries are for.
    platform: Platform = field(default_factory=Platform.here)

    def __str__(self) -> str:
        return f"CUDA {self.version} at {self.root} (from {self.origin})"

    @property
    def release(self) -> Release:
        return Release.of(self.version)

    @property
    def bin_dirs(self) -> tuple[Path, ...]:
        return tuple(dict.fromkeys((self.root / "bin", self.nvcc.parent)))


def toolkit_at(
    root: Path, nvcc: Path, version: str, origin: str, platform: Platform | None = None
) -> Toolkit:
    """Describe the toolkit in `root`, in the layout of NVIDIA's installer, conda, pip or Debian."""
    machine = platform or Platform.here()
    targets = [root / "targets" / name for name in machine.cuda_targets]
    # A conda prefix has unrelated headers and libraries at its top, so a target folder wins.
    bases = [target for target in targets if (target / "include").is_dir()][:1] or [root]
    includes = [base / name for base in bases for name in ("include", "include/cccl")]
    libraries = [base / name for base in bases for name in ("lib64", "lib")]
    libraries.insert(0, root / "lib" / f"{machine}-linux-gnu")  # Debian's own packages
    stubs = [folder / "stubs" for folder in libraries]
    stubs += [root / "lib/stubs"] if machine.is_here else []
    return Toolkit(
        root,
        nvcc,
        version,
        _existing(includes),
        _existing(libraries),
        _existing(stubs),
        origin,
        machine,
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
