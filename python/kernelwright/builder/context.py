"""What to build, and the one value that says how. Both hold on every route."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple

from kernelwright.arch.sets import ArchSet
from kernelwright.cell import Backend
from kernelwright.files import digest
from kernelwright.toolchain.host import HostCompiler
from kernelwright.toolchain.rocm import RocmSdk
from kernelwright.toolchain.toolkit import Toolkit
from kernelwright.toolchain.torch import TorchInstall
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


class Compilers(NamedTuple):
    """The compilers of one build, and the packages whose headers it may use."""

    host: HostCompiler
    #: Both are None for a build without CUDA. `view` is the toolkit as an ordinary CUDA_HOME.
    toolkit: Toolkit | None
    view: Toolkit | None
    torch: TorchInstall | None
    python_include: Path
    #: Stands in the place of `toolkit`, for AMD's GPUs.
    rocm: RocmSdk | None = None

    @property
    def backend(self) -> Backend:
        return "cuda" if self.toolkit else "rocm" if self.rocm else "cpu"


class Duties(NamedTuple):
    """What the launcher does beside compiling. Each is the launcher's setting of that name."""

    portable: bool = False
    one_host_compiler: bool = False
    records_links: bool = False
    records_invocations: bool = False
    real_paths: bool = False
    line_info: bool = False
    lazy_command: Sequence[str] = ()


#: `build` makes a verified wheel for other machines, and `install` makes one for this machine.
TO_SHIP = Duties(portable=True, one_host_compiler=True, records_links=True)
TO_INSTALL = Duties(one_host_compiler=True, records_links=True)


class BuildContext(NamedTuple):
    """The compilers, archs, folders and duties of one build."""

    compilers: Compilers
    archs: ArchSet
    #: Holds the launcher's settings, journal and shims.
    launcher_folder: Path
    project: Path
    #: The targets of a ROCm build.
    gfx: Sequence[str] = ()
    #: Keeps the objects apart from the launcher's files, where those belong to a cell.
    subfolder: str = ""
    duties: Duties = Duties()

    @property
    def shims(self) -> Path:
        return self.launcher_folder / "bin"

    @property
    def folder(self) -> Path:
        """The folder for objects and libraries."""
        return self.launcher_folder / self.subfolder

    def generated(self, library: str, name: str) -> Path:
        """Return the place of a source that we write for a library.

        It lies apart from the objects, as a new file beside a source makes its compile stale.
        """
        return self.folder / library / "generated" / name

    def folder_showing(self, headers: Path) -> Path:
        """Return the include folder that holds a link to `headers`, and nothing else."""
        return self.folder / "headers" / digest(str(headers))[:8]
