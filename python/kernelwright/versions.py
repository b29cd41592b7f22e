"""Release numbers of CUDA, torch and Python, and what our tables say about them."""

from __future__ import annotations

import functools
import re
import sys
from typing import NamedTuple

from kernelwright.data import table
from kernelwright.errors import InputError


class Release(NamedTuple):
    """A major and minor version, such as CUDA 12.8, torch 2.11 or Python 3.12."""

    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"

    @classmethod
    def of(cls, version: str) -> Release:
        """Return the release that a full version, such as 2.11.0+cu130, belongs to."""
        found = re.match(r"(\d+)\.(\d+)", version)
        if not found:
            raise InputError(f"{version!r} is not a version.", "Write it as MAJOR.MINOR.")
        return cls(int(found[1]), int(found[2]))


class FreeThreaded(Release):
    """A Python without the GIL, such as 3.14t. It sorts with its release, and never equals it."""

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}t"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FreeThreaded) and tuple(self) == tuple(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(str(self))


class TorchFacts(NamedTuple):
    """What our tables know of one torch release."""

    #: The CUDA of its build on PyPI.
    cuda: Release
    oldest_python: Release
    newest_python: Release
    cxx_std: int
    newest_patch: int
    oldest_free_threaded: Release
    #: Each CUDA that we can provision and for which PyTorch's own index has a build.
    cudas: tuple[Release, ...]
    aarch64_cudas: tuple[Release, ...]


FIRST_STABLE_ABI = Release(2, 10)

_CUDA = re.compile(r"(?:cuda|cu)?[-_ ]?(?:([1-9]\d)\.(\d)(?:\.\d+)?|([1-9]\d)(\d)?)", re.ASCII)
_PYTHON = re.compile(r"(?:python|py|cp)?[-_ ]?3\.?(\d{1,2})(?:\.\d+)?(t)?", re.ASCII)


def parse_cuda(text: str, origin: str) -> Release:
    """Read 12.8, 12.8.1, 128, cu128 or cuda-12.8. A bare 13 is 13.0."""
    found = _CUDA.fullmatch(text.strip().lower())
    if not found:
        raise InputError(
            f"{origin}: {text!r} is not a CUDA version.", "Write it like 12.8 or cu130."
        )
    return Release(int(found[1] or found[3]), int(found[2] or found[4] or 0))


def parse_python(text: str, origin: str) -> Release:
    """Read 3.12, 3.12.1, 312, cp312, python3.12 or 3.14t."""
    found = _PYTHON.fullmatch(text.strip().lower())
    if not found:
        raise InputError(f"{origin}: {text!r} is not a Python version.", 'Write it like "3.12".')
    kind = FreeThreaded if found[2] else Release
    return kind(3, int(found[1]))


def running_python() -> Release:
    kind = FreeThreaded if "t" in sys.abiflags else Release
    return kind(*sys.version_info[:2])


def abi_tag(python: Release) -> str:
    """Return this Python's ABI as wheels and conda spell it, such as cp312 or cp314t."""
    return "cp" + str(python).replace(".", "")


def known_cudas() -> list[Release]:
    return sorted(Release.of(version) for version in table("cuda"))


def newest_gcc(cuda: Release) -> int | None:
    facts = table("cuda").get(str(cuda))
    return int(facts["newest_gcc"]) if facts else None


@functools.cache
def known_torches() -> dict[Release, TorchFacts]:
    return {
        Release.of(version): TorchFacts(
            Release.of(facts["cuda"]),
            Release.of(facts["oldest_python"]),
            Release.of(facts["newest_python"]),
            facts["cxx_std"],
            facts["newest_patch"],
            Release.of(facts["oldest_free_threaded"]),
            tuple(map(Release.of, facts["cudas"].split())),
            tuple(map(Release.of, facts.get("aarch64_cudas", facts["cudas"]).split())),
        )
        for version, facts in table("torch").items()
    }


def cxx_std_of(torch: Release) -> int:
    """Return the lowest C++ standard that this torch's headers accept."""
    older = [facts.cxx_std for release, facts in known_torches().items() if release <= torch]
    return max(older, default=17)
