"""The description of one shared library, with every choice already made."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from kernelwright.arch.sets import ArchSet
from kernelwright.versions import Release

OLDEST_PYTHON = Release(3, 10)
DEVICE_SUFFIXES = (".cu", ".hip")

#: A module that uses torch, a module that doesn't, or a library that knows nothing of Python.
Kind = Literal["torch", "pybind11", "plain"]


class SourceOptions(NamedTuple):
    """What one source is compiled with, where that differs from the rest of its library."""

    flags: Sequence[str] = ()
    #: None stands for the build's own.
    archs: ArchSet | None = None
    gfx: Sequence[str] | None = None


@dataclass(frozen=True)
class Library:
    """One shared library: its sources, and all that they are compiled and linked with."""

    #: The dotted name of the module.
    name: str
    #: All paths are absolute.
    sources: Sequence[Path]
    #: Whether it uses the GPU toolkit, be that CUDA or ROCm.
    cuda: bool
    include_dirs: Sequence[Path] = ()
    #: A value of None defines the name alone.
    macros: Sequence[tuple[str, str | None]] = ()
    undefined_macros: Sequence[str] = ()
    cxx_flags: Sequence[str] = ()
    nvcc_flags: Sequence[str] = ()
    library_dirs: Sequence[Path] = ()
    libraries: Sequence[str] = ()
    link_flags: Sequence[str] = ()
    extra_objects: Sequence[Path] = ()
    #: The words of the user's CPPFLAGS, CFLAGS, CXXFLAGS and LDFLAGS, by variable.
    ambient_flags: Mapping[str, Sequence[str]] = field(default_factory=dict)
    stable_abi: Release | None = None
    limited_api: bool = False
    kind: Kind = "torch"
    options: Mapping[Path, SourceOptions] = field(default_factory=dict)
    #: None has `nvcc_flags` translated.
    hipcc_flags: Sequence[str] | None = None
    cxx_std: int | None = None
    rdc: bool = False
    device_link_flags: Sequence[str] = ()
    #: Folders to show the compiler without their neighbours, by the path that includes name.
    isolated_headers: Mapping[str, Path] = field(default_factory=dict)

    @property
    def short_name(self) -> str:
        return self.name.rpartition(".")[2]

    def options_of(self, source: Path) -> SourceOptions:
        return self.options.get(source, SourceOptions())
