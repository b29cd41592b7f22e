"""The environment that a project is installed into, and the one cell that fits it."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from kernelwright.arch.lists import ArchSupport
from kernelwright.arch.request import ArchRequest
from kernelwright.arch.sets import ArchSet, Capability
from kernelwright.cell import Cell, TorchSource
from kernelwright.config import Config
from kernelwright.config.archs import requested_archs
from kernelwright.devices import Gpus, device_finder
from kernelwright.environment import Environment
from kernelwright.errors import ArchError, InputError, ToolchainError
from kernelwright.files import digest
from kernelwright.pipeline.dist import Dist
from kernelwright.pipeline.run import Run
from kernelwright.pipeline.tools import Tools, tools_for_target
from kernelwright.project.declared import build_requirements
from kernelwright.project.planning import Project, project_of
from kernelwright.provision.python_packages.uv import parse_requirements
from kernelwright.toolchain.python import Python, describe
from kernelwright.toolchain.toolkit import arch_support, choose_toolkit, find_toolkits, is_program
from kernelwright.toolchain.torch import TorchInstall
from kernelwright.versions import Release, known_cudas

_INTO_ADVICE = "Activate the environment that has your torch, or name it with --into."


@dataclass(frozen=True)
class TargetEnvironment(Python):
    """A user's own environment. A build reads it, and only the final install changes it."""

    torch: TorchInstall


@dataclass(frozen=True)
class TargetRun(Run):
    """A run whose cell is built against the torch of `target`."""

    target: TargetEnvironment = field(kw_only=True)
    advises_options: bool = True
    #: By name, the folders of packages that the build sees as if they were installed.
    supplied: Mapping[str, Path] = field(default_factory=dict)
    #: With one, kernels are left for this command to compile at their first call.
    lazy_command: Sequence[str] = ()

    def tools(self, cell: Cell, *, to_build: bool = False) -> Tools:
        project = project_of(cell, self.project)
        declared = parse_requirements(build_requirements(project.root, project.config), cell.python)
        requirements = [str(each) for each in declared if each.name not in self.supplied]
        lent = [each for each in self.supplied.values() if each not in self.target.import_dirs]
        import_dirs = tuple(dict.fromkeys([*lent, *self.target.import_dirs]))
        target = replace(self.target, import_dirs=import_dirs)
        tools = tools_for_target(target, cell, requirements, self.env)
        return tools._replace(duties=tools.duties._replace(lazy_command=self.lazy_command))


def dist_for(name: str, target: TargetEnvironment, env: Environment) -> Dist:
    """Return the folder that keeps the wheel and the log of one project for one environment."""
    return Dist(env.home / "installs" / f"{name}-{digest(str(target.prefix))[:10]}")


def find_target(
    into: Path | None, env: Environment, *, to_change: bool = True
) -> TargetEnvironment:
    """Describe the environment in a folder or of an interpreter; by default, the active one."""
    place = (into or _usual_environment(env)).absolute()
    python = place / "bin/python" if place.is_dir() else place
    if not is_program(python):
        raise InputError(
            f"{place} is neither an environment nor an interpreter.",
            _INTO_ADVICE,
            code="no-environment",
        )
    try:
        found = describe(python, env)
    except ToolchainError as error:
        raise InputError(error.message, _INTO_ADVICE, code=error.code) from None
    if found.implementation != "cpython":
        raise InputError(f"{python} is {found.implementation}, but torch needs CPython.")
    if found.torch is None:
        advice = f"Install it first. {_INTO_ADVICE}"
        raise InputError(f"There is no torch in {found.prefix}.", advice, code="no-torch")
    if to_change and found.is_managed and not env.switch("UV_BREAK_SYSTEM_PACKAGES"):
        raise InputError(
            f"The packages of {python} are managed by the operating system.",
            "Use a virtual environment, or set UV_BREAK_SYSTEM_PACKAGES=1.",
        )
    if to_change and found.site_dir.exists() and not os.access(found.site_dir, os.W_OK):
        raise InputError(f"{found.site_dir} can't be written to.", _INTO_ADVICE)
    return TargetEnvironment(**vars(found))


def _usual_environment(env: Environment) -> Path:
    """Choose as uv does. Many shells start in conda's base, so a .venv wins over that one."""
    conda = env.get("CONDA_PREFIX")
    chosen_conda = conda if env.get("CONDA_DEFAULT_ENV") != "base" else None
    found = env.get("VIRTUAL_ENV") or chosen_conda or nearest_venv(Path.cwd()) or conda
    return Path(found or sys.executable)


def nearest_venv(folder: Path) -> Path | None:
    venvs = (each / ".venv" for each in (folder, *folder.parents))
    return next((each for each in venvs if os.path.isfile(each / "pyvenv.cfg")), None)


def capabilities_to_serve(
    target: TargetEnvironment, archs: str | None, here: Gpus, env: Environment
) -> list[Capability]:
    """Return the GPUs that a prebuilt wheel must run on: those named, or else those present."""
    if archs is None and here.devices:
        return sorted({device.capability for device in here.devices})
    listed = _arch_request(archs, Config(), env).expected_from(target.torch.cuda)
    return sorted({arch.capability for arch in listed.archs})


def cell_for(
    target: TargetEnvironment,
    project: Project,
    archs: str | None,
    env: Environment,
    *,
    system: bool = False,
) -> Cell:
    """Return the cell for the target's Python and torch. `archs` is the list of --archs."""
    torch = target.torch
    if torch.cuda is None:
        raise ToolchainError(
            f"torch {torch.version} in {target.prefix} was built without CUDA.",
            "Install a CUDA build of torch there first.",
            code="wrong-torch-build",
        )
    if system:
        toolkit = choose_toolkit(find_toolkits(env, target.import_dirs), torch).toolkit
        support = arch_support(toolkit, env)
        cuda = toolkit.release
    else:
        cuda = _cuda_to_provision(torch.cuda)
        support = ArchSupport(cuda)
    chosen = ArchSet()
    if project.config.device_code:
        chosen = _arch_request(archs, project.config, env).resolve_aloud(support)
    binding = project.binding
    return Cell(
        cuda,
        TorchSource(torch.version),
        target.release,
        chosen,
        torch_abi=binding.torch_abi,
        any_python=binding.any_python,
        system=system,
    )


def _cuda_to_provision(torch_cuda: Release) -> Release:
    """Return torch's own CUDA, or the next one of its major that can be provisioned."""
    known = known_cudas()
    if torch_cuda > known[-1]:
        return torch_cuda
    nearest = min(each for each in known if each >= torch_cuda)
    if nearest.major != torch_cuda.major:
        raise ToolchainError(
            f"This torch was built with CUDA {torch_cuda}, which can't be provisioned.",
            f"Install a CUDA {torch_cuda.major} toolkit and pass --system, or use a newer torch.",
            code="no-toolkit",
        )
    return nearest


def _arch_request(archs: str | None, config: Config, env: Environment) -> ArchRequest:
    devices = device_finder(env)
    request = requested_archs(config, devices, given=archs, env=env, gpus=devices)
    if request.source == "default":
        raise ArchError(
            "No GPU is visible on this machine, so the archs to build for are not known.",
            'Name the GPUs that will run it, such as --archs H100 or --archs "8.0 9.0", '
            "or pass --archs default.",
            code="no-gpu",
        )
    if request.source == "variable":
        # It may have been set for other machines, and what is installed must run on this one.
        # PTX alone would not do, as the driver may be too old for it.
        here = tuple(devices())
        return replace(request, must_run_on=here, should_run_on=here)
    return request
