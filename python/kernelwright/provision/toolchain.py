"""A CUDA toolkit from conda-forge, with the GCC that goes with it."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from kernelwright.data import table
from kernelwright.environment import Environment
from kernelwright.files import link
from kernelwright.provision import conda
from kernelwright.provision.conda import CondaPackage
from kernelwright.provision.gcc import provision_gcc
from kernelwright.provision.store import Say, Slot
from kernelwright.toolchain.host import HostCompiler
from kernelwright.toolchain.toolkit import Toolkit, toolkit_at
from kernelwright.versions import Release


class Toolchain(NamedTuple):
    toolkit: Toolkit
    host: HostCompiler
    packages: tuple[CondaPackage, ...]


def provision_toolchain(cuda: Release, env: Environment, say: Say) -> Toolchain:
    slot = toolkit_slot(cuda, env)
    rows = slot.ensure(lambda: _install(cuda, slot.folder, env, say), say)
    packages = [CondaPackage(*row) for row in rows]
    version = next(each.version for each in packages if each.name == "cuda-nvcc-impl")
    toolkit = toolkit_at(slot.folder, slot.folder / slot.essential, version, "conda-forge")
    host, host_packages = provision_gcc(env, say)
    return Toolchain(toolkit, host, tuple(sorted({*packages, *host_packages})))


def toolkit_slot(cuda: Release, env: Environment) -> Slot:
    pins = table("pins")
    return Slot.named(
        env.home / "toolchains" / f"cuda-{cuda}",
        [conda.subdir(), *pins["cuda"], *pins["cuda_extras"]],
        f"CUDA {cuda} from conda-forge",
        "bin/nvcc",
    )


def _install(cuda: Release, prefix: Path, env: Environment, say: Say) -> list[CondaPackage]:
    core = [f"cuda-version={cuda}", *table("pins")["cuda"]]
    extras = table("pins")["cuda_extras"]
    try:
        return conda.install([*core, *extras], prefix, env)
    except conda.UnavailableError:
        packages = conda.install(core, prefix, env)
    for name in extras:
        packages += _borrow(name, cuda, prefix, env, say)
    return packages


def _borrow(
    name: str, cuda: Release, prefix: Path, env: Environment, say: Say
) -> list[CondaPackage]:
    """Link in a package that not every minor has. A newer cuobjdump reads older binaries."""
    side = prefix / "borrowed" / name
    major = cuda.major
    for versions in (f"={cuda}", f">{cuda},<{major + 1}", f"={major}"):
        try:
            packages = conda.install([name, f"cuda-version{versions}"], side, env)
        except conda.UnavailableError:
            continue
        for path in (*side.glob("bin/*"), *side.glob("targets/*/include/*")):
            if not (place := prefix / path.relative_to(side)).exists():
                link(place, path)
        return [package for package in packages if package.name == name]
    say(f"conda-forge has no {name} for CUDA {major}; going on without it")
    return []
