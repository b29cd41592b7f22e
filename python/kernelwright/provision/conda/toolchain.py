"""A CUDA toolkit, and a GCC whose output runs on every manylinux_2_28 system of a platform."""

import contextlib
import functools
import re
from pathlib import Path
from typing import NamedTuple

from kernelwright import process
from kernelwright.binary.elf import read_elf
from kernelwright.data import table
from kernelwright.environment import Environment
from kernelwright.files import is_plain, link, write_atomically
from kernelwright.platforms import Platform
from kernelwright.provision.conda.channel import CondaInstall, Fetch, UnavailableError
from kernelwright.provision.link_stubs import FUNCTION, Export, exports_within, write_stub
from kernelwright.provision.pins import UNLOCKED, CondaPackage, Pins, Prefixes
from kernelwright.reporting import say
from kernelwright.toolchain.host import HostCompiler
from kernelwright.toolchain.toolkit import Toolkit, toolkit_at
from kernelwright.versions import Release, newest_gcc


class Toolchain(NamedTuple):
    toolkit: Toolkit
    host: HostCompiler
    packages: tuple[CondaPackage, ...]


def provision_toolchain(
    cuda: Release, env: Environment, pins: Pins = UNLOCKED, platform: Platform | None = None
) -> Toolchain:
    """Install this CUDA toolkit and GCC unless they are there, and return both."""
    platform = platform or Platform.here()
    install = toolkit_install(cuda, platform)

    def finish(prefix: Path, prefixes: Prefixes) -> list[CondaPackage]:
        packages = install.finish(prefix, prefixes)
        if not platform.is_here:
            _add_target(prefix, platform, provision_gcc(env, pins, platform, cuda)[0], env)
        return packages

    prefix, packages = install._replace(finish=finish).ensure(env, pins)
    version = next(each.version for each in packages if each.name == "cuda-nvcc-impl")
    toolkit = toolkit_at(prefix, prefix / "bin/nvcc", version, "conda-forge", platform)
    host, host_packages = provision_gcc(env, pins, platform, cuda)
    return Toolchain(toolkit, host, tuple(sorted({*packages, *host_packages})))


def toolkit_install(cuda: Release, platform: Platform) -> CondaInstall:
    """Describe the install of this CUDA toolkit. Its packages are always this machine's."""
    subdirs = dict.fromkeys([Platform.here().conda_subdir, platform.conda_subdir])
    return CondaInstall(
        Path("toolchains", f"cuda-{cuda}"),
        [*subdirs, *table("pins")["cuda"], *table("pins")["cuda_extras"]],
        f"CUDA {cuda}{platform.remark} from conda-forge",
        "bin/nvcc",
        lambda fetch: _choose_packages(cuda, fetch),
        _link_borrowed,
    )


def _add_target(prefix: Path, platform: Platform, host: HostCompiler, env: Environment) -> None:
    """Add the folder that nvcc turns to when its host compiler is for another platform.

    The headers are the same for all. The libraries will come from NVIDIA's wheels, as torch's do,
    but no wheel has the driver's stub.
    """
    own = prefix / "targets" / Platform.here().cuda_targets[0]
    target, *aliases = (prefix / "targets" / name for name in platform.cuda_targets)
    for part in own.iterdir():
        if part.name != "lib":
            link(target / part.name, f"../{own.name}/{part.name}")
    for alias in aliases:
        link(alias, target.name)
    (target / "lib/stubs").mkdir(parents=True)
    for stub in map(read_elf, own.glob("lib/stubs/*.so")):
        exports = [Export(name, stub.data_types.get(name, FUNCTION)) for name in stub.exported]
        place = target / "lib/stubs" / stub.path.name
        write_stub(place, stub.soname or place.name, exports, host.cc, env)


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
_OLD_RUNTIME = "runtime-stubs"
_RUNTIME_LIBRARIES = ("libstdc++.so.6", "libgcc_s.so.1")
_SUPPLEMENT = "libsupplement.a"
#: From GCC 13 on, <iostream> needs this symbol. libstdc++.a would bring private streams with it.
_SUPPLEMENT_SOURCE = """\
#include <ios>
namespace std { __attribute__((visibility("hidden"))) void ios_base_library_init() {} }
static std::ios_base::Init streams __attribute__((init_priority(101)));
"""
_DRIVERS = ("gcc", "g++", "cc", "c++", "cpp")


def gcc_install(platform: Platform, cuda: Release | None = None) -> CondaInstall:
    """Describe the install of a GCC that runs on this machine and compiles for `platform`."""
    gcc, glibc, subdir = table("pins")["gcc"], table("pins")["glibc"], platform.conda_subdir
    if not platform.is_here:
        wanted = int(table("pins")["cross_gcc"])
        gcc = min(wanted, (cuda and newest_gcc(cuda)) or wanted)
    specs = [f"gxx_impl_{subdir}={gcc}", f"sysroot_{subdir}={glibc}", "make"]
    return CondaInstall(
        Path("toolchains", platform.qualified(f"gcc-{gcc}")),
        [Platform.here().conda_subdir, *specs, _SUPPLEMENT_SOURCE],
        f"GCC {gcc}{platform.remark} with the glibc {glibc} sysroot from conda-forge",
        f"{_PLAIN_NAMES}/g++",
        lambda fetch: {"": fetch(specs, "")},
    )


def provision_gcc(
    env: Environment,
    pins: Pins = UNLOCKED,
    platform: Platform | None = None,
    cuda: Release | None = None,
) -> tuple[HostCompiler, list[CondaPackage]]:
    """Install GCC unless it is there, and return it with its packages."""
    target = platform or Platform.here()

    def finish(prefix: Path, prefixes: Prefixes) -> list[CondaPackage]:
        # conda-forge's GCC would write its own prefix into everything that it links.
        for specs in prefix.glob("lib/gcc/*/*/specs"):
            write_atomically(specs, re.sub(rb"-rpath [^\s}]+", b"", specs.read_bytes()))
        _link_plain_names(prefix, target)
        _write_old_runtime(prefix, target, env)
        return [package for packages in prefixes.values() for package in packages]

    prefix, packages = gcc_install(target, cuda)._replace(finish=finish).ensure(env, pins)
    version = next(each.version for each in packages if each.name.startswith("gxx_impl"))
    bin_dir = prefix / _PLAIN_NAMES
    host = HostCompiler(
        cc=(str(bin_dir / "gcc"),),
        cxx=(str(bin_dir / "g++"),),
        ccbin=bin_dir / "g++",
        version=f"GCC {version}",
        link_flags=_link_flags(prefix / _OLD_RUNTIME),
        bin_dir=bin_dir,
    )
    return host, packages


def _link_flags(old_runtime: Path) -> tuple[str, ...]:
    """Bind to the oldest runtime's symbols, and take only the newer ones from the archives."""
    return (
        *(str(old_runtime / name) for name in (*_RUNTIME_LIBRARIES, _SUPPLEMENT)),
        "-lgcc",
        "-static-libstdc++",
        "-Wl,--exclude-libs,libstdc++.a",
    )


def _write_old_runtime(prefix: Path, platform: Platform, env: Environment) -> None:
    """Write stubs of GCC's runtime libraries, with only the symbols that our wheels' tag allows."""
    programs, folder = prefix / _PLAIN_NAMES, prefix / _OLD_RUNTIME
    gcc = [str(programs / "gcc")]
    write_atomically(folder / "streams.cpp", _SUPPLEMENT_SOURCE)
    run = functools.partial(process.capture, env=env.variables, cwd=folder)
    run([*gcc, "-O2", "-fPIC", "-c", "streams.cpp"])
    run([programs / "ar", "rcsD", _SUPPLEMENT, "streams.o"])
    for name in _RUNTIME_LIBRARIES:
        library = Path(run([*gcc, f"-print-file-name={name}"]).stdout.strip())
        write_stub(folder / name, name, exports_within(library, platform.wheel_tag), gcc, env)


def _link_plain_names(prefix: Path, platform: Platform) -> None:
    """Offer each program under its usual name, without conda's target triplet."""
    triplet = f"{platform}-conda-linux-gnu-"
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
