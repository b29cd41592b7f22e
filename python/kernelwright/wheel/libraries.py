"""Who provides a shared library on the user's machine, and what a manylinux tag promises of it."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Literal

from kernelwright.binary.elf import Elf
from kernelwright.data import table
from kernelwright.versions import Release, known_cudas

Provider = Literal["system", "torch", "openmp", "driver", "cuda", "rocm"]

_NEVER_GRAFTED: tuple[Provider, ...] = ("torch", "openmp", "driver", "cuda", "rocm")
# auditwheel and torch's own scripts put a hash into the name of each library that they copy.
_FILE_NAME = re.compile(r"(.+?)(?:[-.][0-9a-f]{8})*\.so(?:\..*)?")
_FIRST_CUDA_WITH_ONE_FOLDER = 13
TOO_NEW_ADVICE = (
    "It was linked against a newer glibc or libstdc++ than the tag allows. Build with the "
    "provisioned toolchain, rebuild any prebuilt library that it links, or choose a newer tag."
)

_ALIASES = {"manylinux1": "2_5", "manylinux2010": "2_12", "manylinux2014": "2_17"}
_TAG = re.compile(r"manylinux_(\d+)_(\d+)_(\w+)")
_NUMBERED = re.compile(r"([A-Z]+)_(\d+(?:\.\d+)*)")


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def stem_of(name: str) -> str:
    """Return a library's bare name: libgomp for libgomp.so.1 or libgomp-a34b3233.so.1.0.0."""
    found = _FILE_NAME.fullmatch(name)
    return found[1] if found else name


def provider_of(name: str) -> Provider | None:
    known = table("libraries")
    if matches(name, known["system"]):
        return "system"
    return next((each for each in _NEVER_GRAFTED if matches(stem_of(name), known[each])), None)


def graft_exclusions(*, but: str = "") -> list[str]:
    """Return patterns for what is never bundled: the libraries of torch, CUDA and the driver."""
    stems = [stem for provider in _NEVER_GRAFTED for stem in table("libraries")[provider]]
    return [f"{stem}{tail}" for stem in stems if stem != but for tail in (".so*", "-*.so*")]


def nvidia_package(name: str) -> str:
    """Return a CUDA library's folder in site-packages/nvidia, such as cuda_runtime."""
    packages: dict[str, str] = table("libraries")["cuda"]
    return next(folder for stem, folder in packages.items() if fnmatchcase(stem_of(name), stem))


def installed_folders(name: str) -> list[str]:
    """Return the folders in site-packages where another package puts this library."""
    provider = provider_of(name)
    if provider in ("torch", "openmp", "rocm"):
        return ["torch/lib"]
    if provider != "cuda":
        return []
    majors = sorted({cuda.major for cuda in known_cudas()})
    shared = [f"cu{major}" for major in majors if major >= _FIRST_CUDA_WITH_ONE_FOLDER]
    return [f"nvidia/{folder}/lib" for folder in (nvidia_package(name), *shared)]


def limits_of(platform: str) -> list[str]:
    """Return the newest symbol version of each family that a manylinux tag allows.

    It is empty for a tag that our table lacks.
    """
    head, _, rest = platform.partition("_")
    found = _TAG.fullmatch(f"manylinux_{_ALIASES[head]}_{rest}" if head in _ALIASES else platform)
    if not found:
        return []
    glibc = Release(int(found[1]), int(found[2]))
    rows = table("manylinux").get(found[3], {})
    older = [release for release in rows if Release.of(release) <= glibc]
    return [*rows[max(older, key=Release.of)].split(), f"GLIBC_{glibc}"] if older else []


def too_new(elf: Elf, platform: str) -> list[str]:
    """Return the symbol versions that `elf` needs of system libraries, and the tag forbids."""
    asked = {version for name, version in elf.versions if provider_of(name) == "system"}
    return sorted((each for each in asked if not is_within(each, platform)), key=_split)


def is_within(version: str, platform: str) -> bool:
    """Whether the tag allows this symbol version. One that our table lacks allows any."""
    limits = list(map(_split, limits_of(platform)))
    family, number = _split(version)
    return not limits or any(family == name and number <= top for name, top in limits)


def _split(version: str) -> tuple[str, tuple[int, ...]]:
    found = _NUMBERED.fullmatch(version)
    return (found[1], tuple(map(int, found[2].split(".")))) if found else (version, ())
