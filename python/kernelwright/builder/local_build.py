"""Build libraries here, with a given set of compilers."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from kernelwright import process
from kernelwright.arch.sets import ArchSet
from kernelwright.builder.build_plan import Action, object_of, plan_libraries, shown_name
from kernelwright.builder.compilers import in_this_python
from kernelwright.builder.context import BuildContext, Duties, Library
from kernelwright.builder.diagnosis import compile_error, script_error
from kernelwright.builder.hipify import hipified
from kernelwright.builder.launcher_setup import jobs_at_once, launcher_settings
from kernelwright.builder.make import MakeJob, run_make
from kernelwright.config import Config
from kernelwright.environment import Environment
from kernelwright.errors import InputError, ToolchainError
from kernelwright.files import link, locked, write_atomically, write_if_changed
from kernelwright.launcher.cache.maintenance import prune_if_due
from kernelwright.launcher.cache.source_order import expected_seconds
from kernelwright.launcher.events import Compile, Declarations, Planned
from kernelwright.launcher.journal import Journal
from kernelwright.launcher.settings import CELL_VARIABLE, EXACT_ARCHS, Settings
from kernelwright.launcher.shims import write_shims
from kernelwright.reporting import say
from kernelwright.toolchain.host import HostCompiler
from kernelwright.toolchain.toolkit import toolkit_at

#: Takes the linked file of each library by its name, while no other build can touch the files.
Collect = Callable[[dict[str, Path]], None]


@dataclass
class LocalBuild:
    """Runs ninja or make in this process. Make one with `in_cell` or `on_machine`."""

    settings: Settings
    context: BuildContext
    env: Environment
    #: What ninja or make has printed, to explain a failure.
    _output: list[str] = field(default_factory=list)

    @classmethod
    def in_cell(cls, project: Path, env: Environment) -> LocalBuild | None:
        """Return the build of the cell that runs this process, or None outside any cell."""
        file = env.get(CELL_VARIABLE)
        if not file:
            return None
        cell = Settings.read(file)
        host = HostCompiler(tuple(cell.cc), tuple(cell.cxx), Path(cell.ccbin), "")
        view = None
        if cell.nvcc:
            view = toolkit_at(Path(cell.cuda_home), Path(cell.nvcc), cell.cuda_version, "the cell")
        compilers = in_this_python(host, view, view)
        archs = ArchSet.from_canonical(cell.archs)
        duties = Duties(*(getattr(cell, name) for name in Duties._fields))
        context = BuildContext(compilers, archs, Path(cell.folder), project, (), "objects", duties)
        return cls(cell, context, env)

    @staticmethod
    def on_machine(context: BuildContext, config: Config, env: Environment) -> LocalBuild:
        """Return a build outside any cell, which sets the launcher up for itself."""
        return _StandaloneBuild(launcher_settings(context, config, env), context, env)

    def note(self, text: str) -> None:
        """Tell of a choice. A cell shows it, and keeps it in the wheel's build record."""
        Journal(self.settings.folder).note(text)

    def build(
        self, libraries: Sequence[Library], collect: Collect, *, serial: bool = False
    ) -> None:
        """Compile and link the libraries in one run of ninja, and hand the results to `collect`."""
        context = self.context
        with self._alone():
            if context.compilers.rocm:
                libraries = [hipified(it, context, self.env) if it.cuda else it for it in libraries]
            plan = plan_libraries(libraries, context)
            for path, text in plan.generated.items():
                write_if_changed(path, text)
            for action in plan.actions:
                action.output.parent.mkdir(parents=True, exist_ok=True)
            for path, target in plan.links.items():
                link(path, target)
            env = Environment({**self.env.variables, EXACT_ARCHS: "1"})
            jobs = 1 if serial else jobs_at_once(self.settings)
            # Of the actions that are ready, ninja starts those first that are listed first.
            actions = sorted(plan.actions, key=self._expected_seconds, reverse=True)
            own = [each.source for each in actions if each.source not in plan.generated]
            sources = [os.path.abspath(source) for source in own if source]
            Journal(self.settings.folder).add(Planned(sources))
            file = context.folder / "build.ninja"
            write_atomically(file, ninja_text(actions, context.folder))
            command: process.Command = [_find_ninja(env), "-f", file, f"-j{jobs}"]
            status = process.stream(command, self._show, env=env.variables, cwd=context.project)
            self._conclude(worked=not status)
            collect(plan.outputs)

    def make(self, job: MakeJob, collect: Collect, *, serial: bool = False) -> None:
        """Run a project's own Makefile, and hand the libraries that it wrote to `collect`."""
        with self._alone():
            jobs = 1 if serial else jobs_at_once(self.settings)
            outputs = run_make(job, self.context, jobs, self.env, self._show)
            self._conclude(outputs is not None)
            collect(outputs or {})

    def record_limits(
        self,
        libraries: Sequence[Library],
        member_of: Callable[[str], str],
        features: dict[str, bool],
        dependencies: dict[str, str],
    ) -> None:
        """Note each source that has archs of its own, so that the wheel's check expects just those.

        `member_of` gives a library's path in the wheel.
        """
        limited = [
            {
                "member": member_of(library.name),
                "source": shown_name(source, self.context.project),
                "archs": str(options.archs),
                "object": str(object_of(source, library, self.context)),
            }
            for library in libraries
            for source, options in library.options.items()
            if options.archs
        ]
        Journal(self.settings.folder).add(Declarations(limited, features, dependencies))

    def compile_commands(self, libraries: Sequence[Library]) -> str:
        """Return a compile_commands.json for editors, which names the real compilers."""
        tools = self.settings
        real = {"nvcc": [tools.nvcc], "hipcc": tools.hipcc, "gcc": tools.cc, "g++": tools.cxx}
        plan, entries = plan_libraries(libraries, self.context), []
        for action in plan.actions:
            if action.source and action.source not in plan.generated:
                shim, *arguments = action.command
                entry = {
                    "directory": str(self.context.project),
                    "file": str(action.source),
                    "arguments": [*real[Path(shim).name], *arguments],
                    "output": str(action.output),
                }
                entries.append(entry)
        return json.dumps(entries, indent=2) + "\n"

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """Hold the build folder's lock."""
        with locked(self.context.folder / "lock"):
            yield

    def _expected_seconds(self, action: Action) -> float:
        return expected_seconds(str(action.source), self.settings) if action.source else 0

    def _show(self, line: str) -> None:
        self._output.append(line)
        say(line)

    def _conclude(self, worked: bool) -> None:
        """Show the launcher's notes, and raise the cause if the build failed."""
        journal = Journal(self.settings.folder)
        for note in journal.notes():
            say(note)
        if not worked:
            failures = [event for event in journal.events(Compile) if event.status]
            project = str(self.context.project)
            if failures:
                raise compile_error(failures[0], project, journal)
            raise script_error(self._output)


class _StandaloneBuild(LocalBuild):
    """A build that has no cell to write the launcher's shims, show notes or tidy the cache."""

    def note(self, text: str) -> None:
        say(text)

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        journal = Journal(self.settings.folder)
        with super()._alone():
            write_shims(self.settings)
            journal.start()
            with journal.telling_of_waits():
                yield
        prune_if_due(self.env)


def ninja_text(actions: Sequence[Action], folder: Path) -> str:
    """Return a ninja file that runs every action, each after those that make its objects.

    Its targets are never written, as ninja's dates can't tell what is up to date: a compile also
    depends on variables, on settings and on headers that have appeared. The launcher's cache can.
    """

    def escaped(text: str) -> str:
        if "\n" in text or "\r" in text or "\0" in text:
            raise InputError(f"ninja can't take a path or flag with a line break: {text!r}.")
        return text.replace("$", "$$")

    targets = {action.output: f"$builddir/step-{number}" for number, action in enumerate(actions)}
    lines = [f"builddir = {escaped(str(folder))}", "rule run", "  command = $line"]
    for action in actions:
        earlier = " ".join(targets[each] for each in action.objects)
        lines.append(f"build {targets[action.output]}: run {earlier}")
        lines.append(f"  line = {escaped(process.show(action.command))}")
        lines.append(f"  description = {escaped(action.description)}")
    return "\n".join(lines) + "\n"


def _find_ninja(env: Environment) -> str:
    folders = [os.path.dirname(sys.executable), env.get("PATH") or os.defpath]
    with contextlib.suppress(ImportError):
        import ninja

        folders.insert(0, ninja.BIN_DIR)
    program = shutil.which("ninja", path=os.pathsep.join(filter(None, folders)))
    if program is None:
        raise ToolchainError("ninja was not found.", "Run `pip install ninja`.")
    return program
