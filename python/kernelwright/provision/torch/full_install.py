"""The large environment that holds one torch, which every project's build shares."""

from __future__ import annotations

from pathlib import Path

from kernelwright import process
from kernelwright.cell import TorchSource
from kernelwright.environment import Environment
from kernelwright.errors import InputError, ProvisionError
from kernelwright.provision.conda import channel
from kernelwright.provision.conda.interpreter import provision_interpreter
from kernelwright.provision.install_dir import InstallDir
from kernelwright.provision.pins import UNLOCKED, Pins
from kernelwright.provision.python_packages import uv
from kernelwright.reporting import say
from kernelwright.toolchain.torch import TorchInstall, find_torch
from kernelwright.versions import Release, known_torches


def torch_dir(python: Release, source: TorchSource, env: Environment, pins: Pins) -> InstallDir:
    return InstallDir.named(
        env.home / "envs" / f"torch-{source.release}-py{python}",
        [*source_identity(source), *pins.python_recipe],
        f"torch {source.version} for Python {python} from {place_of(source)}",
        "bin/python",
    )


def place_of(source: TorchSource) -> str:
    """Say where a torch comes from, for a message."""
    return str(source.wheel or source.index or "the package index")


def source_identity(source: TorchSource) -> list[str]:
    """Return what tells one torch from another, as part of an install's recipe."""
    return [channel.subdir(), requirement_of(source), source.index or "", _identity(source.wheel)]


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
        interpreter = provision_interpreter(python, env, pins)
        wanted, options = [requirement_of(source), "numpy"], uv.index_options(source.index)
        packages = uv.create_venv(directory.folder, interpreter, wanted, pins.torch, env, *options)
        _check_import(directory, env)
        return packages

    packages = directory.ensure(install, env)
    return require_torch(uv.site_dir(directory.folder), directory), packages


def require_torch(site_dir: Path, directory: InstallDir) -> TorchInstall:
    """Return the torch in `site_dir`, which a finished install must have."""
    torch = find_torch([site_dir])
    if torch is None:
        raise ProvisionError(
            f"{directory.folder} holds no torch.", "Remove that folder and try again."
        )
    return torch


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
    done = process.capture(command, env=uv.clean_variables(env), check=False)
    if done.status:
        cause = (done.output.strip().splitlines() or [f"exit status {done.status}"])[-1]
        raise ProvisionError(
            f"{directory.description} was installed, but can't be imported: {cause}",
            "Choose a torch that runs on this machine, and check LD_LIBRARY_PATH.",
        )


def requirement_of(source: TorchSource) -> str:
    if source.wheel:
        return f"torch @ {source.wheel.absolute().as_uri()}"
    return f"torch=={source.version}"


def _identity(wheel: Path | None) -> str:
    if wheel is None:
        return ""
    if not wheel.is_file():
        raise InputError(f"The torch wheel {wheel} does not exist.", "Correct its path.")
    found = wheel.stat()  # hashing it would cost seconds on every run
    return f"{found.st_size} {found.st_mtime_ns}"
