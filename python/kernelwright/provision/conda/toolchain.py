"""A CUDA toolkit, a CPython, and a GCC whose output runs on every manylinux_2_28 system."""

import contextlib
import os
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from kernelwright.data import table
from kernelwright.environment import Environment
from kernelwright.errors import KernelwrightError
from kernelwright.files import is_plain, link, write_atomically
from kernelwright.provision.conda.channel import CondaInstall, Fetch, UnavailableError
from kernelwright.provision.pins import UNLOCKED, CondaPackage, Pins, Prefixes, subdir
from kernelwright.reporting import say
from kernelwright.toolchain.host import HostCompiler
from kernelwright.toolchain.python import describe
from kernelwright.toolchain.toolkit import Toolkit, is_program, toolkit_at
from kernelwright.versions import Release, abi_tag


class Toolchain(NamedTuple):
    toolkit: Toolkit
    host: HostCompiler
    packages: tuple[CondaPackage, ...]


def provision_toolchain(cuda: Release, env: Environment, pins: Pins = UNLOCKED) -> Toolchain:
    """Install this CUDA toolkit and GCC unless they are there, and return both."""
    prefix, packages = toolkit_install(cuda).ensure(env, pins)
    version = next(each.version for each in packages if each.name == "cuda-nvcc-impl")
    toolkit = toolkit_at(prefix, prefix / "bin/nvcc", version, "conda-forge")
    host, host_packages = provision_gcc(env, pins)
    return Toolchain(toolkit, host, tuple(sorted({*packages, *host_packages})))


def toolkit_install(cuda: Release) -> CondaInstall:
    """Describe the install of this CUDA toolkit."""
    return CondaInstall(
        Path("toolchains", f"cuda-{cuda}"),
        [subdir(), *table("pins")["cuda"], *table("pins")["cuda_extras"]],
        f"CUDA {cuda} from conda-forge",
        "bin/nvcc",
        lambda fetch: _choose_packages(cuda, fetch),
        _link_borrowed,
    )


def _choose_packages(cuda: Release, fetch: Fetch) -> Prefixes:
    core = [f"cuda-version={cuda}", *table("pins")["cuda"]]
    extras = table("pins")["cuda_extras"]
    try:
        return {"": fetch([*core, *extras], "")}
    except UnavailableError:
        prefixes = {"": fetch(core, "")}
    for name in extras:
        prefixes |= _borrow(name, cuda, fetch)
    return prefixes


def _borrow(name: str, cuda: Release, fetch: Fetch) -> Prefixes:
    """Fetch a package that this minor may lack from the nearest one of the same major."""
    folder, major = f"borrowed/{name}", cuda.major
    for versions in (f"={cuda}", f">{cuda},<{major + 1}", f"={major}"):
        with contextlib.suppress(UnavailableError):
            return {folder: fetch([name, f"cuda-version{versions}"], folder)}
    say(f"conda-forge has no {name} for CUDA {major}; going on without it")
    return {}


def _link_borrowed(prefix: Path, prefixes: Prefixes) -> list[CondaPackage]:
    """Link each borrowed package's programs and headers into the toolkit."""
    packages = prefixes.pop("")
    for folder, borrowed in prefixes.items():
        side = prefix / folder
        for path in (*side.glob("bin/*"), *side.glob("targets/*/include/*")):
            if not (place := prefix / path.relative_to(side)).exists():
                link(place, path)
        packages += [package for package in borrowed if package.name == side.name]
    return packages


_PLAIN_NAMES = "plain-bin"
_OLD_RUNTIME = "old-runtime"
_DRIVERS = ("gcc", "g++", "cc", "c++", "cpp")


def gcc_install() -> CondaInstall:
    """Describe the install of GCC, with an old C++ runtime beside it to link against."""
    gcc, glibc, runtime = (table("pins")[name] for name in ("gcc", "glibc", "gcc_runtime"))
    compiler = [f"gxx_impl_{subdir()}={gcc}", f"sysroot_{subdir()}={glibc}", "make"]
    old_runtime = [f"libstdcxx-ng={runtime}", f"libgcc-ng={runtime}"]
    return CondaInstall(
        Path("toolchains", f"gcc-{gcc}"),
        [*compiler, *old_runtime],
        f"GCC {gcc} with the glibc {glibc} sysroot from conda-forge",
        f"{_PLAIN_NAMES}/g++",
        lambda fetch: {"": fetch(compiler, ""), _OLD_RUNTIME: fetch(old_runtime, _OLD_RUNTIME)},
        _finish,
    )


def provision_gcc(
    env: Environment, pins: Pins = UNLOCKED
) -> tuple[HostCompiler, list[CondaPackage]]:
    """Install GCC unless it is there, and return it with its packages."""
    prefix, packages = gcc_install().ensure(env, pins)
    version = next(each.version for each in packages if each.name.startswith("gxx_impl"))
    bin_dir = prefix / _PLAIN_NAMES
    host = HostCompiler(
        cc=(str(bin_dir / "gcc"),),
        cxx=(str(bin_dir / "g++"),),
        ccbin=bin_dir / "g++",
        version=f"GCC {version}",
        link_flags=_link_flags(prefix / _OLD_RUNTIME / "lib"),
        bin_dir=bin_dir,
    )
    return host, packages


def _link_flags(old_runtime: Path) -> tuple[str, ...]:
    """Bind to the oldest runtime's symbols, and take only the newer ones from the archives."""
    return (
        str(old_runtime / "libstdc++.so.6"),
        str(old_runtime / "libgcc_s.so.1"),
        "-lgcc",
        "-static-libstdc++",
        "-Wl,--exclude-libs,libstdc++.a",
    )


def _finish(prefix: Path, prefixes: Prefixes) -> list[CondaPackage]:
    # conda-forge's GCC would write its own prefix into everything that it links.
    for specs in prefix.glob("lib/gcc/*/*/specs"):
        write_atomically(specs, re.sub(rb"-rpath [^\s}]+", b"", specs.read_bytes()))
    _link_plain_names(prefix)
    return [package for packages in prefixes.values() for package in packages]


def _link_plain_names(prefix: Path) -> None:
    """Offer each program under its usual name, without conda's target triplet."""
    triplet = f"{platform.machine()}-conda-linux-gnu-"
    programs = {
        program.name.removeprefix(triplet): program.name
        for program in (prefix / "bin").glob(f"{triplet}*")
    }
    programs |= {"cc": f"{triplet}gcc", "c++": f"{triplet}g++", "make": "make"}
    for name, program in programs.items():
        place = prefix / _PLAIN_NAMES / name
        if name in _DRIVERS and not is_plain(prefix.resolve()):
            # GCC would resolve the prefix's plain alias, and lose its linker at a colon.
            flags = "-no-canonical-prefixes -fno-canonical-system-headers"
            script = f'#!/bin/sh\nexec {prefix}/bin/{program} {flags} "$@"\n'
            write_atomically(place, script, executable=True)
        else:
            link(place, f"../bin/{program}")


def provision_interpreter(python: Release, env: Environment, pins: Pins) -> Path:
    """Return an interpreter of this version, installing one if need be."""
    # An installed one would bring its own headers and compiler flags into a locked build.
    if not pins.is_locked and (installed := find_interpreter(python, env)):
        return installed
    install = interpreter_install(python)
    prefix, _ = install.ensure(env, pins)
    return prefix / install.essential


def repair_interpreter(python: Release, env: Environment, pins: Pins) -> None:
    """Install our own Python again if it is half deleted, as environments may rest on it."""
    install = interpreter_install(python)
    if install.directory(env, pins).folder.exists():
        install.ensure(env, pins)


def interpreter_install(python: Release) -> CondaInstall:
    """Describe the install of conda-forge's build of this Python."""
    number = Release(*python)
    abi = f"python_abi {number}.* *_{abi_tag(python)}"
    return CondaInstall(
        Path("pythons", f"cpython-{python}"),
        [subdir()],
        f"Python {python} from conda-forge",
        f"bin/python{python}",
        lambda fetch: {"": fetch([f"python={number}", abi], "")},
    )


def find_interpreter(python: Release, env: Environment) -> Path | None:
    """Return an installed Python that can build extensions. Each candidate is started once."""
    for program in filter(is_program, _candidates(python, env)):
        with contextlib.suppress(KernelwrightError):
            found = describe(program, env, isolated=True)
            is_usual = found.implementation == "cpython" and not found.is_debug_build
            if is_usual and found.release == python and has_whole_headers(found.include_dir):
                return found.base_python  # The program may be a shim, or a venv's.
    return None


def _candidates(python: Release, env: Environment) -> Iterator[Path]:
    name = f"python{python}"
    yield Path(sys.base_prefix, "bin", name)
    home = Path(env.get("HOME") or os.path.expanduser("~"))
    pyenv = Path(env.get("PYENV_ROOT") or home / ".pyenv", "versions")
    managed = Path(env.get("UV_PYTHON_INSTALL_DIR") or home / ".local/share/uv/python")
    for collection in (pyenv, managed):
        yield from sorted(collection.glob(f"*/bin/{name}"), reverse=True)
    for folder in filter(None, (env.get("PATH") or "").split(os.pathsep)):
        yield Path(folder, name)


def has_whole_headers(include: Path) -> bool:
    """Whether our GCC can compile with the Python headers in this folder."""
    config = include / "pyconfig.h"
    if not (config.is_file() and (include / "Python.h").is_file()):
        return False
    # Debian's only forwards to a file in /usr/include, where a compiler with a sysroot never looks.
    return b"-linux-gnu/python" not in config.read_bytes()
