"""A CUDA toolkit from conda-forge, with the GCC that goes with it."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import NamedTuple

from kernelwright.data import table
from kernelwright.environment import Environment
from kernelwright.files import link
from kernelwright.provision.conda.channel import CondaInstall, Fetch, UnavailableError, subdir
from kernelwright.provision.conda.gcc import provision_gcc
from kernelwright.provision.pins import UNLOCKED, CondaPackage, Pins, Prefixes
from kernelwright.reporting import say
from kernelwright.toolchain.host import HostCompiler
from kernelwright.toolchain.toolkit import Toolkit, toolkit_at
from kernelwright.versions import Release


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
