"""The rules that say which machines a binary is for: its label, its torches and its GPUs.

Two modules must keep copies of the rules of fit: `wheel/guard_module.py` ships alone inside users'
wheels, and `jit/stamp.py` has to import quickly. tests/unit/test_compat.py holds both to this one.
"""

import re
from collections.abc import Iterable

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from kernelwright.arch.lists import archs_of
from kernelwright.arch.sets import ArchSet, Capability
from kernelwright.errors import ConfigError
from kernelwright.platforms import Platform
from kernelwright.versions import Release, known_cudas

# Matches the parts of a local version that name a platform, such as .cu128 or .cpu.torch2.11.
_PLATFORM_PARTS = re.compile(r"\.(?:cpu|cu\d{3}|rocm\d+\.\d+)(?:\.torch\d+\.\d+)?(?=\.|$)")


def cuda_label(cuda: Release | None) -> str:
    """Return cu130 for CUDA 13.0, and cpu for no CUDA."""
    return f"cu{cuda.major}{cuda.minor}" if cuda else "cpu"


def cuda_in_label(text: str) -> Release | None:
    """Return the CUDA release that a version, label or address names with a word like cu130."""
    found = re.search(r"\bcu(\d\d)(\d)\b", text)
    return Release(int(found[1]), int(found[2])) if found else None


def labelled(version: Version, label: str) -> Version:
    """Put `label` at the front of the version's local part, unless it is in there already.

    A platform that the version names itself gives way, so 1.0+cu128 and cu130 make 1.0+cu130.
    """
    if not label:
        return version
    try:
        ours = Version(f"0+{label}").local
    except InvalidVersion:
        raise ConfigError(
            f"The label {label!r} can't be a local version.",
            "Use only ASCII letters, digits and dots.",
            code="bad-label",
        ) from None
    # With a dot on each side, only whole parts are compared.
    theirs = f".{version.local}" if version.local else ""
    if f".{ours}." in f"{theirs}.":
        return version
    rest = _PLATFORM_PARTS.sub("", theirs)
    if f"{rest}." in f".{ours}.":
        rest = ""
    return Version(f"{version.public}+{ours}{rest}")


def is_torch(requirement: Requirement) -> bool:
    return canonicalize_name(requirement.name) == "torch"


def applies(
    requirement: Requirement,
    python: Release | None = None,
    extra: str = "",
    platform: Platform | None = None,
) -> bool:
    """Whether a requirement's marker holds for this Python and platform, by default our own."""
    values = {"extra": extra, "platform_machine": str(platform or Platform.here())}
    if python:
        number = Release(*python)  # Markers have no "t" for a free-threaded Python.
        values |= {"python_version": str(number), "python_full_version": f"{number}.0"}
    return not requirement.marker or requirement.marker.evaluate(values)


def torches_required(requirements: Iterable[Requirement]) -> SpecifierSet:
    """Return the torch versions that all of these requirements admit."""
    return SpecifierSet(",".join(str(each.specifier) for each in filter(is_torch, requirements)))


def torches_that_load(built_with: str, stable_abi: Release | str | None) -> SpecifierSet:
    """Return the torch versions that load a binary which was compiled against `built_with`.

    `stable_abi` is the oldest release whose stable ABI it uses, or None if it calls torch's C++.
    """
    built = Version(built_with)
    if stable_abi is None:
        # Nightlies of one release differ in their C++ symbols.
        wanted = built.public if built.is_prerelease else f"{Release.of(built_with)}.*"
        return SpecifierSet(f"=={wanted}")
    floor = Version(str(stable_abi))
    # A pre-release sorts below its release, and must still admit the binary that it built.
    return SpecifierSet(f">={built.public if built.is_prerelease and built < floor else floor}")


def torch_build_needed(cuda: Release, *, is_tied: bool, shares_runtime: bool) -> str:
    """Say what torch must be built for to load a CUDA binary: "CUDA 13", or any "CUDA".

    The major matters if the binary calls torch's C++, or uses the libcudart that torch installs.
    """
    return f"CUDA {cuda.major}" if is_tied or shares_runtime else "CUDA"


def gpu_misfit(
    archs: ArchSet, cuda: Release, device: Capability, driver: Release | None = None
) -> str | None:
    """Say why a binary can't run on a GPU, or return None if it can.

    `cuda` compiled the binary, and `driver` is the newest CUDA that the driver supports, if known.
    A binary with no archs has no kernels of its own, and runs wherever CUDA's libraries do.
    """
    if driver and cuda.major > driver.major:
        return f"it needs a driver for CUDA {cuda.major}, and this one stops at {driver}"
    if not archs:
        supported = archs_of(min(cuda, known_cudas()[-1]))
        if supported and device < min(supported).capability:
            return f"CUDA {cuda} supports no GPU older than {min(supported)}"
    elif not archs.runs_on(device):
        return f"it has code for {archs}, and none of it runs on {Release(*device)}"
    elif driver and cuda > driver and not archs.runs_natively_on(device):
        return (
            f"only its PTX suits {Release(*device)}, which needs a driver for CUDA {cuda}, "
            f"and this one stops at {driver}"
        )
    return None
