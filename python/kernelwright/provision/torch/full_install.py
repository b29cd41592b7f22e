"""The large environment that holds one torch, which every project's build shares."""

import contextlib
import functools
from collections.abc import Sequence

from kernelwright import process
from kernelwright.cell import TorchSource
from kernelwright.environment import Environment
from kernelwright.errors import InputError, ProvisionError
from kernelwright.files import read_json, write_json
from kernelwright.provision.conda.interpreter import provision_interpreter
from kernelwright.provision.install_dir import InstallDir
from kernelwright.provision.pins import UNLOCKED, Pins, PythonPackage
from kernelwright.provision.python_packages import uv
from kernelwright.provision.python_packages.index_settings import clean_variables, torch_access
from kernelwright.provision.python_packages.wheel_parts import locate
from kernelwright.reporting import say
from kernelwright.stamps import stamp_of
from kernelwright.toolchain.torch import TorchInstall, find_torch
from kernelwright.versions import Release, known_torches

#: Lists the hashes that the index gave for the packages of an install without a lock.
_HASHES = "kernelwright-hashes.json"


def torch_dir(python: Release, source: TorchSource, env: Environment, pins: Pins) -> InstallDir:
    """Return the install's folder. Under a lock, the usual one serves if it holds the same."""
    stem = env.home / "envs" / source.platform.qualified(f"torch-{source.release}-py{python}")
    for_python = f"Python {python}{source.platform.remark}"
    description = f"torch {source.version} for {for_python} from {place_of(source)}"
    usual = InstallDir.named(stem, source_identity(source), description, "bin/python")
    if pins.torch is None or _holds(usual, pins.torch):
        return usual
    recipe = [*source_identity(source), *map(repr, pins.torch)]
    return InstallDir.named(stem, recipe, description, "bin/python")


def _holds(directory: InstallDir, pinned: Sequence[PythonPackage]) -> bool:
    """Whether an install has just the pinned packages, from files with those hashes."""
    hashes = read_json(directory.folder / _HASHES) or {}
    wanted = {f"{pin.name}=={pin.version}": set(pin.sha256) for pin in pinned}
    has_same_releases = wanted.keys() == set(directory.contents() or ())
    return has_same_releases and all(wanted[key].issubset(hashes.get(key, ())) for key in wanted)


def place_of(source: TorchSource) -> str:
    """Say where a torch comes from, for a message."""
    return str(source.wheel or source.index or "the package index")


def source_identity(source: TorchSource) -> list[str]:
    """Return what tells one torch from another, as part of an install's recipe."""
    if source.wheel and not source.wheel.is_file():
        message = f"The torch wheel {source.wheel} does not exist."
        raise InputError(message, "Correct its path.", code="no-torch")
    stamp = str(stamp_of(source.wheel)) if source.wheel else ""  # A hash would cost seconds.
    return [source.platform.conda_subdir, requirement_of(source), source.index or "", stamp]


def installed_torch(python: Release, source: TorchSource, env: Environment) -> TorchInstall | None:
    """Return the whole torch, if a build without a lock has installed it."""
    directory = torch_dir(python, source, env, UNLOCKED)
    return None if directory.contents() is None else find_torch([uv.site_dir(directory.folder)])


def provision_torch(
    python: Release, source: TorchSource, env: Environment, pins: Pins
) -> tuple[TorchInstall, list[str]]:
    """Install the whole torch if need be, and return it with name==version of its packages."""
    directory = torch_dir(python, source, env, pins)

    def install() -> tuple[str, ...]:
        interpreter = provision_interpreter(python, source.platform, env, pins)
        wanted, access = [requirement_of(source), "numpy"], torch_access(source.index, env)
        find = functools.partial(
            locate, python=python, index=source.index, env=env, platform=source.platform
        )
        if source.index:
            # uv would go on to the user's own index if this one had no torch at all.
            find(wanted[:1])
        packages = uv.create_venv(
            directory.folder, interpreter, wanted, pins.torch, env, access=access
        )
        with contextlib.suppress(ProvisionError):  # Without hashes, a lock only installs it again.
            found = find(wanted, with_needs=True)
            hashes = {f"{each.name}=={each.version}": sorted(each.hashes) for each in found}
            write_json(directory.folder / _HASHES, hashes)
        _check_import(directory, env)
        return packages

    packages = directory.ensure(install, env)
    torch = find_torch([uv.site_dir(directory.folder)])
    assert torch, "It was imported, and none of its files has gone."
    return torch, packages


def check_cuda(torch: TorchInstall, cuda: Release) -> None:
    """Refuse a torch that was built for another CUDA major, and warn of another minor."""
    if torch.cuda is None or torch.cuda.major != cuda.major:
        built = f"CUDA {torch.cuda}" if torch.cuda else "no CUDA"
        fitting = [str(each) for each, facts in known_torches().items() if facts.cuda == cuda]
        examples = f" ({', '.join(fitting)} by default)" if fitting else ""
        raise ProvisionError(
            f"torch {torch.version} was built with {built}, but this cell uses CUDA {cuda}.",
            f"Choose a torch that is built for CUDA {cuda}{examples}, or name an index or a wheel "
            "that has such a build" + (f", or use CUDA {torch.cuda}." if torch.cuda else "."),
            code="wrong-torch-build",
        )
    if torch.cuda != cuda:
        say(
            f"Warning: torch {torch.version} was built with CUDA {torch.cuda}, and this cell uses "
            f"CUDA {cuda}. A minor difference usually works."
        )


def _check_import(directory: InstallDir, env: Environment) -> None:
    """Check that torch imports. That also byte-compiles the modules that a build imports."""
    script = (
        "import importlib.util, torch\n"
        "if importlib.util.find_spec('setuptools'): import torch.utils.cpp_extension"
    )
    command: process.Command = [directory.folder / "bin/python", "-I", "-c", script]
    done = process.capture(command, env=clean_variables(env), check=False)
    if done.status:
        cause = (done.output.strip().splitlines() or [f"exit status {done.status}"])[-1]
        raise ProvisionError(
            f"{directory.description} was installed, but can't be imported: {cause}",
            "Choose a torch that runs on this machine, and check LD_LIBRARY_PATH.",
            code="broken-torch",
        )


def requirement_of(source: TorchSource) -> str:
    if source.wheel:
        return f"torch @ {source.wheel.absolute().as_uri()}"
    return f"torch=={source.version}"
