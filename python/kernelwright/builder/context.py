"""The one value that says how to build, on every route. The launcher's settings derive from it."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kernelwright.arch.sets import ArchSet
from kernelwright.cell import Backend
from kernelwright.files import digest
from kernelwright.toolchain.host import HostCompiler
from kernelwright.toolchain.rocm import RocmSdk
from kernelwright.toolchain.toolkit import Toolkit
from kernelwright.toolchain.torch import TorchInstall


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
