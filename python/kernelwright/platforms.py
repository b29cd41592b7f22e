"""The kind of processor that a wheel is for, and the names that other tools have for it."""

from __future__ import annotations

import platform
import sys
from dataclasses import dataclass

from kernelwright.data import table
from kernelwright.errors import ProvisionError

#: conda's name for each platform that has toolchains, and NVIDIA's for its folder under targets/.
_NAMES = {
    "x86_64": ("linux-64", ("x86_64-linux",)),
    "aarch64": ("linux-aarch64", ("sbsa-linux", "aarch64-linux")),
}
#: What people and other systems also call them.
OTHER_SPELLINGS = {"x86-64": "x86_64", "amd64": "x86_64", "arm64": "aarch64"}


@dataclass(frozen=True)
class Platform:
    #: As in a wheel's tag, such as "aarch64".
    machine: str

    def __str__(self) -> str:
        return self.machine

    @classmethod
    def here(cls) -> Platform:
        return cls(platform.machine())

    @property
    def is_here(self) -> bool:
        """Whether this machine runs such code by itself. Otherwise it is crossed and emulated."""
        return self == Platform.here()

    @property
    def tags(self) -> list[str]:
        """What it adds to the name of a cell or a group. That is the same on every machine."""
        return [] if self == PLATFORMS[0] else [self.machine]

    def qualified(self, name: str) -> str:
        """Return the name of an install or a lock's entry. This machine's own stay plain."""
        return name if self.is_here else f"{name}-{self}"

    @property
    def remark(self) -> str:
        """What a message adds to the name of a tool that is for this platform."""
        return "" if self.is_here else f" ({self})"

    @property
    def manylinux(self) -> str:
        """The oldest system that our toolchains build for, such as manylinux_2_28."""
        return f"manylinux_{table('pins')['glibc'].replace('.', '_')}"

    @property
    def wheel_tag(self) -> str:
        return f"{self.manylinux}_{self}"

    @property
    def conda_subdir(self) -> str:
        if sys.platform != "linux" or self.machine not in _NAMES:
            raise ProvisionError(
                f"There are no toolchains to install for {sys.platform} on {self}.",
                f"Build on Linux, on {' or '.join(_NAMES)}.",
                code="unsupported-machine",
            )
        return _NAMES[self.machine][0]

    @property
    def cuda_targets(self) -> tuple[str, ...]:
        return _NAMES[self.machine][1] if self.machine in _NAMES else (f"{self}-linux",)


#: Those that the matrix can have.
PLATFORMS = tuple(map(Platform, _NAMES))


def platform_in(name: str) -> Platform | None:
    """Return the platform that a wheel's tag or file name ends in, if it is one of ours."""
    return next((it for it in PLATFORMS if name.removesuffix(".whl").endswith(f"_{it}")), None)
