"""Finding a ROCm SDK."""

import os
import platform
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from kernelwright.environment import Environment
from kernelwright.errors import InputError, ToolchainError
from kernelwright.toolchain.toolkit import is_program
from kernelwright.toolchain.torch import TorchInstall
from kernelwright.versions import Release

HOME_VARIABLES = ("ROCM_HOME", "ROCM_PATH")
USUAL_HOME, SYSTEM_HOME = Path("/opt/rocm"), Path("/usr")


class RocmSdk(NamedTuple):
    root: Path
    #: HIP's, which is also what torch states.
    release: Release
    #: libamdhip64, by its path: a wheel has only the versioned name, which -l can't find.
    runtime: Path
    origin: str

    def __str__(self) -> str:
        return f"ROCm {self.release} at {self.root} (from {self.origin})"

    @property
    def include_dirs(self) -> tuple[Path, ...]:
        """The SDK's header folders.

        /usr/include is left out, as naming it would break the C++ library's #include_next.
        """
        return () if self.root == SYSTEM_HOME else (self.root / "include",)


def find_rocm(env: Environment, torch: TorchInstall | None, site_dirs: Sequence[Path]) -> RocmSdk:
    """Return the SDK that ROCM_HOME or ROCM_PATH names, or else the first complete one found."""
    for variable in HOME_VARIABLES:
        if value := env.get(variable):
            found = _sdk_at(Path(os.path.expanduser(value)).absolute(), variable)
            if isinstance(found, str):
                raise InputError(
                    f"{variable}={value} is not a ROCm SDK: {found}.",
                    f"Set {variable} to the folder that holds bin/hipcc, or unset it.",
                    code="bad-rocm-home",
                )
            return found
    looked = [f"{' and '.join(HOME_VARIABLES)}: not set"]
    for root, origin in _candidates(env, torch, site_dirs):
        found = _sdk_at(root, origin)
        if not isinstance(found, str):
            return found
        looked.append(f"{root} ({origin}): {found}")
    raise ToolchainError(
        "No ROCm SDK was found. Looked in:" + "".join(f"\n  {place}" for place in looked),
        "Install ROCm, or set ROCM_HOME to the folder that holds bin/hipcc.",
        code="no-toolkit",
    )


def _candidates(
    env: Environment, torch: TorchInstall | None, site_dirs: Sequence[Path]
) -> Iterator[tuple[Path, str]]:
    """Yield each folder that may hold an SDK, best first, with how it was found."""
    if torch and torch.hip:
        yield torch.root, "torch"
        for root in sorted(USUAL_HOME.parent.glob(f"rocm-{Release.of(torch.hip)}*"), reverse=True):
            yield root, "torch's version"
    for package in ("_rocm_sdk_devel", "_rocm_sdk_core"):
        yield from ((each / package, "pip") for each in site_dirs if (each / package).is_dir())
    yield USUAL_HOME, "the usual place"
    for folder in filter(None, (env.get("PATH") or "").split(os.pathsep)):
        if is_program(hipcc := Path(folder, "hipcc")):
            yield hipcc.resolve().parents[1], "PATH"
    yield SYSTEM_HOME, "the system"


def _sdk_at(root: Path, origin: str) -> RocmSdk | str:
    """Return the SDK in `root`, or else a phrase that says what the folder lacks."""
    if not is_program(root / "bin/hipcc"):
        return "it has no bin/hipcc"
    folders = (root / "lib", root / "lib64", root / f"lib/{platform.machine()}-linux-gnu")
    runtimes = [each for folder in folders for each in sorted(folder.glob("libamdhip64.so*"))]
    runtime = next((each for each in runtimes if each.is_file()), None)
    if runtime is None:
        return "it has no libamdhip64"
    header = root / "include/hip/hip_version.h"
    text = header.read_text("latin-1") if header.is_file() else ""
    numbers = re.findall(r"#\s*define\s+HIP_VERSION_M(?:AJ|IN)OR\s+(\d+)", text)
    if len(numbers) != 2:
        return "it has no include/hip/hip_version.h that gives a version"
    return RocmSdk(root, Release(*map(int, numbers)), runtime, origin)
