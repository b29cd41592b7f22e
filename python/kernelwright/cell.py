"""A cell: everything that decides one wheel. Its names all derive from it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from kernelwright.arch.sets import ArchSet
from kernelwright.compat import cuda_label
from kernelwright.platforms import Platform
from kernelwright.versions import Release

#: How a binary depends on torch: on one minor release, on the stable ABI, or not at all.
TorchAbi = Literal["tied", "stable", "none"]
#: What device code is compiled for. "cpu" has none.
Backend = Literal["cuda", "rocm", "cpu"]


@dataclass(frozen=True)
class TorchSource:
    """Which torch to install, and from where. By default, from the user's package index."""

    version: str
    index: str | None = None
    wheel: Path | None = None
    platform: Platform = field(default_factory=Platform.here)

    @property
    def release(self) -> Release:
        return Release.of(self.version)


@dataclass(frozen=True)
class Cell:
    cuda: Release
    torch: TorchSource
    #: The interpreter that runs the build.
    python: Release
    archs: ArchSet
    #: None for a list that has no name.
    arch_name: str | None = None
    torch_abi: TorchAbi = "tied"
    #: Whether the wheel serves every Python, so that this axis has collapsed.
    any_python: bool = False
    #: Whether to use the installed toolkit, compiler and torch instead of provisioning them.
    system: bool = False
    #: A "cpu" cell has no archs. Its `cuda` only tells whose torch and host compiler it shares.
    backend: Backend = "cuda"

    @property
    def platform(self) -> Platform:
        return self.torch.platform

    @property
    def id(self) -> str:
        """The cell's name, such as cu130-torch2.11-py3.12-hopper. Collapsed axes are left out."""
        return "-".join(self.tags)

    @property
    def tags(self) -> list[str]:
        python = [] if self.any_python else [f"py{self.python}"]
        archs = [self.arch_name or self.archs.label] if self.archs else []
        return [*self._binary_tags, *python, *archs, *self.platform.tags]

    @property
    def label(self) -> str:
        """The local version, and the channel folder in dist/."""
        is_usual = self.arch_name == "default" or not self.archs
        archs = [] if is_usual else [self.arch_name or self.archs.label]
        return ".".join([*self._binary_tags, *archs]).translate(str.maketrans("-_+", "..."))

    @property
    def _binary_tags(self) -> list[str]:
        torch = [f"torch{self.torch.release}"] if self.torch_abi == "tied" else []
        return [cuda_label(None if self.backend == "cpu" else self.cuda), *torch]
