"""GPU architectures and sets of them. `request` reads them from what users type."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from kernelwright.errors import ArchError

Capability = tuple[int, int]

#: The GPUs of Jetson and DRIVE boards. They share machine code with no other GPU.
TEGRA = frozenset({(5, 3), (6, 2), (7, 2), (8, 7), (10, 1), (11, 0)})

_CANONICAL = re.compile(r"(\d+)\.(\d)([af]?)(\+PTX|-virtual)?")
_NVCC_NAME = re.compile(r"(?:sm|compute|lto)_(\d+)(\d)([af]?)")


class Arch(NamedTuple):
    """One compile target. `suffix` is "a" for one chip alone and "f" for its family."""

    major: int
    minor: int
    suffix: str = ""

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}{self.suffix}"

    @classmethod
    def from_nvcc(cls, name: str) -> Arch | None:
        """Read a name such as sm_90a or compute_80. Returns None for any other name."""
        found = _NVCC_NAME.fullmatch(name)
        return cls(int(found[1]), int(found[2]), found[3]) if found else None

    @property
    def digits(self) -> str:
        """The arch as nvcc spells it after sm_ or compute_, such as 90a."""
        return f"{self.major}{self.minor}{self.suffix}"

    @property
    def capability(self) -> Capability:
        return (self.major, self.minor)

    def sass_runs_on(self, device: Capability) -> bool:
        if self.suffix == "a" or device in TEGRA or self.capability in TEGRA:
            return device == self.capability
        return device[0] == self.major and device[1] >= self.minor

    def ptx_runs_on(self, device: Capability) -> bool:
        """Whether a driver that is as new as the toolkit can compile this PTX for the GPU."""
        return self.sass_runs_on(device) if self.suffix else device >= self.capability


class ArchSet(NamedTuple):
    """The archs to ship as machine code (SASS), and those to ship as PTX."""

    sass: frozenset[Arch] = frozenset()
    ptx: frozenset[Arch] = frozenset()

    def __str__(self) -> str:
        """The canonical form, such as 7.5-virtual;8.0;9.0+PTX."""
        return ";".join(self._spell(arch, "{0}", "{0}+PTX", "{0}-virtual") for arch in self.archs)

    def __bool__(self) -> bool:
        return bool(self.sass or self.ptx)

    @classmethod
    def from_canonical(cls, text: str) -> ArchSet:
        """Read the canonical form that `str` writes. Users' lists go through `ArchRequest`."""
        sass, ptx = set(), set()
        for token in text.replace(";", " ").split():
            found = _CANONICAL.fullmatch(token)
            if not found:
                raise ArchError(f"{token!r} is not an arch in canonical form.")
            arch = Arch(int(found[1]), int(found[2]), found[3])
            if found[4] != "-virtual":
                sass.add(arch)
            if found[4]:
                ptx.add(arch)
        return cls(frozenset(sass), frozenset(ptx))

    @property
    def archs(self) -> list[Arch]:
        return sorted(self.sass | self.ptx)

    @property
    def label(self) -> str:
        """The set as it is spelled in a local version, such as sm80.sm90ptx."""
        forms = ("sm{0.digits}", "sm{0.digits}ptx", "ptx{0.digits}")
        return ".".join(self._spell(arch, *forms) for arch in self.archs)

    def union(self, other: ArchSet) -> ArchSet:
        return ArchSet(self.sass | other.sass, self.ptx | other.ptx)

    def minus(self, other: ArchSet) -> ArchSet:
        return ArchSet(self.sass - other.sass, self.ptx - other.ptx)

    def only(self, allowed: Iterable[Arch]) -> ArchSet:
        kept = frozenset(allowed)
        return ArchSet(self.sass & kept, self.ptx & kept)

    def with_highest_ptx(self) -> ArchSet:
        return ArchSet(self.sass, self.ptx | {max(self.archs)})

    def runs_on(self, device: Capability) -> bool:
        return self.runs_natively_on(device) or self.runs_through_ptx_on(device)

    def runs_natively_on(self, device: Capability) -> bool:
        return any(arch.sass_runs_on(device) for arch in self.sass)

    def runs_through_ptx_on(self, device: Capability) -> bool:
        return any(arch.ptx_runs_on(device) for arch in self.ptx)

    def nvcc_flags(self) -> list[str]:
        return [
            f"-gencode=arch=compute_{arch.digits},code={kind}_{arch.digits}"
            for arch in self.archs
            for kind, members in (("sm", self.sass), ("compute", self.ptx))
            if arch in members
        ]

    def _spell(self, arch: Arch, sass_only: str, both: str, ptx_only: str) -> str:
        if arch not in self.sass:
            return ptx_only.format(arch)
        return (both if arch in self.ptx else sass_only).format(arch)
