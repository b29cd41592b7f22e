"""A GCC whose output runs on every manylinux_2_28 system. All toolkits share it."""

from __future__ import annotations

import platform
import re
from pathlib import Path

from kernelwright.data import table
from kernelwright.environment import Environment
from kernelwright.files import is_plain, link, write_atomically
from kernelwright.provision.conda.channel import CondaInstall, subdir
from kernelwright.provision.pins import UNLOCKED, CondaPackage, Pins, Prefixes
from kernelwright.toolchain.host import HostCompiler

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
    _drop_run_path(prefix)
    _link_plain_names(prefix)
    return [package for packages in prefixes.values() for package in packages]


def _drop_run_path(prefix: Path) -> None:
    """Stop conda-forge's GCC from writing its own prefix into everything that it links."""
    for specs in prefix.glob("lib/gcc/*/*/specs"):
        write_atomically(specs, re.sub(rb"-rpath [^\s}]+", b"", specs.read_bytes()))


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
