"""Build libraries here: inside a cell with its tools, and else with those that are installed."""

from __future__ import annotations

import json
import sys
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path

from kernelwright.arch import ArchSet
from kernelwright.arch_list import ArchReader
from kernelwright.compile.configure import Compilers, jobs_at_once, launcher_settings
from kernelwright.compile.diagnosis import compile_error, script_error
from kernelwright.compile.graph import Action, run_ninja
from kernelwright.compile.journal import Journal
from kernelwright.compile.plan import Library, Plan, Site, plan_libraries
from kernelwright.compile.settings import CELL_VARIABLE, Settings
from kernelwright.compile.shims import write_shims
from kernelwright.compile.upkeep import prune_if_due
from kernelwright.devices import visible_devices
from kernelwright.environment import Environment
from kernelwright.errors import ToolchainError
from kernelwright.files import digest, locked, write_if_changed
from kernelwright.toolchain.cuda import Toolkit, choose_toolkit, find_toolkits, nvcc_archs
from kernelwright.toolchain.host import HostCompiler, find_host_compiler, probe_compile
from kernelwright.toolchain.toolkit import toolkit_at
from kernelwright.toolchain.torch import TorchInstall, find_torch
from kernelwright.toolchain.view import toolkit_view

Say = Callable[[str], None]


class LocalBuild:
    def __init__(
        self, project: Path, with_cuda: bool, env: Environment, say: Say, *, fast: bool = True
    ) -> None:
        self._env, self._say = env, say
        if cell_file := env.get(CELL_VARIABLE):
            cell = Settings.read(cell_file)
            compilers, archs = _cell_compilers(cell), ArchSet.from_canonical(cell.archs)
            folder = Path(cell.folder, "objects")
            self.settings = cell
        else:
            compilers = installed_compilers(with_cuda, env, say)
            archs = requested_archs(compilers.toolkit, env, say) if compilers.toolkit else ArchSet()
            # A folder for each toolchain, so that no object ever crosses over.
            folder = env.cache_dir / "builds" / digest(str(project), repr(compilers))[:16]
            settings = launcher_settings(compilers, project, folder, env, fast=fast)
            self.settings = settings._replace(archs=str(archs))
        self.site = Site(compilers, archs, Path(self.settings.folder, "bin"), folder, project)

    def build(
        self, libraries: Sequence[Library], collect: Callable[[Plan], None], *, serial: bool = False
    ) -> None:
        """`collect` takes the outputs, while no other build can touch them."""
        plan, journal = plan_libraries(libraries, self.site), Journal(self.settings.folder)
        with locked(self.site.folder / "lock"):
            if not self.settings.in_cell:
                write_shims(self.settings)
                journal.start()
            for path, text in plan.generated.items():
                write_if_changed(path, text)
            self._run(plan, journal, 1 if serial else jobs_at_once(self.settings))
            collect(plan)
        if not self.settings.in_cell:
            prune_if_due(self._env)

    def compile_commands(self, libraries: Sequence[Library]) -> str:
        """For editors, and so with the real compilers."""
        real = {"nvcc": [self.settings.nvcc], "gcc": self.settings.cc, "g++": self.settings.cxx}

        def entry(action: Action) -> dict[str, object]:
            return {
                "directory": str(self.site.project),
                "file": str(action.inputs[0]),
                "arguments": [*real[Path(action.command[0]).name], *action.command[1:]],
                "output": str(action.output),
            }

        plan = plan_libraries(libraries, self.site)
        own = [
            each for each in plan.actions if each.depfile and each.inputs[0] not in plan.generated
        ]
        return json.dumps([entry(action) for action in own], indent=2) + "\n"

    def _run(self, plan: Plan, journal: Journal, jobs: int) -> None:
        lines: list[str] = []

        def on_line(line: str) -> None:
            lines.append(line)
            self._say(line)

        site = self.site
        worked = run_ninja(plan.actions, site.folder, site.project, jobs, self._env, on_line)
        for note in journal.notes():
            self._say(note)
        if not worked:
            failures = [event for event in journal.events("compile") if event["status"]]
            raise compile_error(failures[0], str(site.project)) if failures else script_error(lines)


def installed_compilers(with_cuda: bool, env: Environment, say: Say) -> Compilers:
    torch, host = _installed_torch(), find_host_compiler(env)
    if not with_cuda:
        return Compilers(host, None, None, torch, _python_include())
    toolkit = installed_toolkit(torch, env, say)
    probe_compile(toolkit, host, env)
    folder = env.cache_dir / "views" / digest(repr(toolkit), str(torch.root), torch.version)[:16]
    with locked(folder / "lock"):
        view = toolkit_view(toolkit, [torch.site_dir], folder)
    return Compilers(host, toolkit, view, torch, _python_include())


def installed_toolkit(torch: TorchInstall, env: Environment, say: Say) -> Toolkit:
    if torch.cuda is None:
        raise ToolchainError(
            f"torch {torch.version} at {torch.root} was built without CUDA.",
            "Install a CUDA build of torch, or let `kernelwright build` install one.",
        )
    choice = choose_toolkit(find_toolkits(env, [torch.site_dir]), torch)
    for line in (f"Using {choice.toolkit}: {choice.reason}.", *choice.warnings):
        say(line)
    return choice.toolkit


def requested_archs(toolkit: Toolkit, env: Environment, say: Say) -> ArchSet:
    def capabilities() -> list[tuple[int, int]]:
        return [device.capability for device in visible_devices(env)]

    reader = ArchReader(toolkit.release, nvcc_archs(toolkit, env), devices=capabilities)
    if listed := env.get("TORCH_CUDA_ARCH_LIST"):
        text, origin = listed, "TORCH_CUDA_ARCH_LIST"
    elif capabilities():
        text, origin = "native+PTX", "the visible GPUs"
    else:
        text, origin = "default", "the default set, as no GPU is visible"
    resolved = reader.read(text, origin)
    for line in (*resolved.notes, f"Building for {resolved.archs}, from {origin}."):
        say(line)
    return resolved.archs


def _cell_compilers(cell: Settings) -> Compilers:
    host = HostCompiler(tuple(cell.cc), tuple(cell.cxx), Path(cell.ccbin), "")
    view = toolkit_at(Path(cell.cuda_home), Path(cell.nvcc), cell.cuda_version, "the cell")
    return Compilers(host, view, view, _installed_torch(), _python_include())


def _installed_torch() -> TorchInstall:
    torch = find_torch([Path(entry) for entry in sys.path])
    if torch is None:
        raise ToolchainError(
            f"Compiling needs torch, and there is none in {sys.prefix}.",
            "Install it, and build with `pip install --no-build-isolation .`, "
            "so that the extension fits the torch that will load it.",
        )
    return torch


def _python_include() -> Path:
    return Path(sysconfig.get_path("include"))
