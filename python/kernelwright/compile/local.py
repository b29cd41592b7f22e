"""Build libraries here, with a given set of compilers."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from pathlib import Path

from kernelwright.arch import ArchSet
from kernelwright.compile.configure import Compilers, jobs_at_once, launcher_settings
from kernelwright.compile.diagnosis import compile_error, script_error
from kernelwright.compile.graph import Action, run_ninja
from kernelwright.compile.installed import Say, requested_archs
from kernelwright.compile.journal import Journal
from kernelwright.compile.plan import Library, Plan, Site, plan_libraries
from kernelwright.compile.settings import Settings
from kernelwright.compile.shims import write_shims
from kernelwright.compile.upkeep import prune_if_due
from kernelwright.environment import Environment
from kernelwright.files import digest, locked, write_if_changed

__all__ = ["LocalBuild", "requested_archs"]


class LocalBuild:
    def __init__(
        self,
        project: Path,
        compilers: Compilers,
        env: Environment,
        say: Say,
        *,
        archs: ArchSet | None = None,
        gfx: Sequence[str] = (),
        folder: Path | None = None,
        fast: bool = True,
        cell: Settings | None = None,
    ) -> None:
        """Inside a `cell`, the launcher is already set up, and the cell's settings hold."""
        self._env, self._say = env, say
        if cell:
            self.settings, folder = cell, Path(cell.folder, "objects")
        else:
            # A folder for each toolchain, so that no object ever crosses over.
            folder = folder or env.cache_dir / "builds" / digest(str(project), repr(compilers))[:16]
            settings = launcher_settings(compilers, project, folder, env, fast=fast)
            self.settings = settings._replace(archs=str(archs or ""))
        shims, archs = (
            Path(self.settings.folder, "bin"),
            ArchSet.from_canonical(self.settings.archs),
        )
        self.site = Site(compilers, archs, shims, folder, project, gfx)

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
