"""All that the launcher is told, as one file that its shims name."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
from collections.abc import Sequence
from typing import NamedTuple

#: Names the settings file of the cell in which a build runs.
CELL_VARIABLE = "KERNELWRIGHT_CELL_SETTINGS"
#: Set while a real nvcc runs, which may call our C++ shim in its turn.
INSIDE_NVCC = "KERNELWRIGHT_INSIDE_NVCC"
#: Set by our own ninja graph, whose arch flags are already the right ones for each source.
EXACT_ARCHS = "KERNELWRIGHT_EXACT_ARCHS"
#: In a cell for another platform, names the program that runs what the build has compiled.
EMULATOR_VARIABLE = "KERNELWRIGHT_EMULATOR"
#: Matches the names of the variables that compilers, linkers and the launcher read by themselves.
COMPILER_VARIABLES = (
    r"PATH|HOME|PWD|TMPDIR|LANG|LC_(ALL|CTYPE|MESSAGES)|SOURCE_DATE_EPOCH|CPATH|\w+_INCLUDE_PATH"
    r"|(LD_LIBRARY|LD_RUN|LIBRARY|COMPILER|ROCM|HIP|HIP_CLANG)_PATH|GCC_EXEC_PREFIX|NVCC_CCBIN"
    r"|(NVCC_APPEND|NVCC_PREPEND|PTXAS|CUDAFE)_FLAGS|HIPCC_\w+_APPEND|NIX_(CFLAGS|LDFLAGS)\w*"
    r"|KERNELWRIGHT_(CELL_TEMP|CELL_SETTINGS|EXACT_ARCHS)"
)


class Settings(NamedTuple):
    """What one build tells the launcher. It is written once, and read by every call."""

    #: The real compilers. `nvcc` is empty where there is no toolkit.
    nvcc: str
    cc: list[str]
    cxx: list[str]
    ccbin: str
    link_flags: list[str]
    #: Where the shims are, and the journal.
    folder: str
    cache_dir: str
    cores: int
    memory_bytes: int
    #: Folders whose place on this machine must not matter, by the name that stands for each.
    roots: dict[str, str]
    #: How the paths start of the headers whose unused declarations may be trimmed.
    libraries: list[str]
    hipcc: list[str] = []  # noqa: RUF012  (a NamedTuple has no factories)
    #: The requested archs, in canonical form.
    archs: str = ""
    #: "respect" or "override" a command's own arch flags; "exact" never adds any either.
    arch_flags: str = "exact"
    #: What the project was told to build, where torch refuses to be told `archs`.
    stand_in_archs: str = ""
    cxx_std: int | None = None
    #: Without `cxx_std`, an older standard that a command names is raised to this.
    least_cxx_std: int | None = None
    #: Flags that are taken out of every command.
    drop_flags: list[str] = []  # noqa: RUF012
    #: Headers that every C++ and CUDA source gets first.
    include_first: list[str] = []  # noqa: RUF012
    #: Whether the output leaves this machine, and so may hold neither its paths nor its CPU's code.
    portable: bool = False
    #: Whether every output has the real paths. Otherwise only debug information calls for them.
    real_paths: bool = False
    #: Whether `ccbin` replaces a host compiler that a command names.
    one_host_compiler: bool = False
    #: Whether the journal gets each linked file, and whether it gets each `Invocation`.
    records_links: bool = False
    records_invocations: bool = False
    #: Whether every compile gets line information for debuggers.
    line_info: bool = False
    #: If there is one, kernels are compiled at their first call, by this command.
    lazy_command: Sequence[str] = ()
    #: Whether setuptools adds -g. That is wasted on a wheel that will be stripped.
    debug_info: bool = True
    #: Where nvcc finds the headers that its own toolkit lacks.
    cuda_home: str = ""
    cuda_version: str = ""
    #: The program to hand steps to, and the size of its farm, if it is configured for one.
    sccache: str = ""
    farm_cores: int | None = None
    #: Its Redis server, where a variable names one.
    redis_address: tuple[str, int] | None = None
    #: Kernels get a key of their own if their PTX is at least this share of the text in size.
    #: Below that, cicc spends longer on reading the text than on the kernels.
    front_end_share: float = 0.1
    #: Tests set into how many shares each source's kernels go. Otherwise their cost decides.
    shares: int = 0
    fast: bool = True
    self_check: bool = False
    verbose: bool = False

    @classmethod
    def read(cls, path: str) -> Settings:
        with open(path, "rb") as file:
            return cls(**json.load(file))


def hold(settings_file: str) -> None:
    """Show that a build is still at work, by a shared lock that lasts as long as this process."""
    with contextlib.suppress(OSError):
        fcntl.flock(os.open(settings_file, os.O_RDONLY), fcntl.LOCK_SH)
