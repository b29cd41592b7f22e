"""Build cells, several at a time. One that fails doesn't stop the others."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kernelwright.builder.launcher_setup import machine_limits
from kernelwright.builder.step_report import steps_table, trace
from kernelwright.cell import Cell
from kernelwright.environment import Environment
from kernelwright.errors import BuildError, InputError, KernelwrightError
from kernelwright.files import write_json
from kernelwright.launcher.cache.maintenance import prune_if_due, size_cap
from kernelwright.launcher.events import Retry, Step
from kernelwright.pipeline.compiling import build_wheel, require_compiled_here
from kernelwright.pipeline.dist import Dist, Entry
from kernelwright.pipeline.finishing import finish, preparing_to_finish
from kernelwright.pipeline.ignored_sources import build_minding_ignored
from kernelwright.pipeline.no_kernels import require_kernels
from kernelwright.pipeline.status.download_meter import CELL_THREAD, DownloadMeter
from kernelwright.pipeline.status.line_info import line_info_hints
from kernelwright.pipeline.status.log import CellLog
from kernelwright.pipeline.status.progress import Watch, repeating
from kernelwright.pipeline.tools import Tools, tools_for
from kernelwright.pipeline.workspace import Workspace, workspace
from kernelwright.project.checkout.bulk import bulk_note
from kernelwright.project.checkout.frozen_files import FrozenFiles
from kernelwright.project.checkout.snapshot import Snapshot
from kernelwright.project.companions import project_of, snapshot_of
from kernelwright.project.declared import build_requirements
from kernelwright.project.planning import Project
from kernelwright.provision.home.room import Turns
from kernelwright.provision.lock_file import active_lock, pins_for
from kernelwright.reporting import reporting_here, reporting_to, say
from kernelwright.toolchain.host import probe_compile

#: What a cell's setup.py holds, with torch imported, while its compilers run.
_BYTES_PER_CELL = 3 << 30


class Outcome(NamedTuple):
    """How the build of one cell ended."""

    cell: Cell
    seconds: float
    #: Exactly one of these two is set.
    entry: Entry | None
    error: KernelwrightError | None
    unchanged: bool = False
    #: What would make the build faster or the wheel smaller, for the summary.
    hints: Sequence[str] = ()


@dataclass(frozen=True)
class Run:
    """One run of `build` over a project, with the options that all its cells share."""

    project: Project
    dist: Dist
    env: Environment
    force: bool = False
    #: Whether to show each cell's table of steps, which its log always has.
    report: bool = False
    #: Called when a cell has been built and verified, while its workspace and journal still exist.
    on_built: Callable[[Cell, Workspace], None] = lambda cell, space: None
    #: A live display of each cell's progress. Without one, progress is shown as plain lines.
    watch: Watch | None = None

    def build(self, cells: Sequence[Cell]) -> list[Outcome]:
        """Build the cells side by side, and return their outcomes in the same order."""
        limits = machine_limits(self.env)
        size_cap(self.env)  # a wrong value is refused before the work, not after it
        turns = Turns(self.env)
        self.dist.prepare()
        projects = {cell.id: project_of(cell, self.project) for cell in cells}
        by_root = {each.root: each for each in projects.values()}
        snapshots = {root: self._snapshot(each) for root, each in by_root.items()}
        self.dist.note_sources(self._fingerprints(snapshots))
        if bulk := {name: size for each in snapshots.values() for name, size in each.bulk.items()}:
            say(bulk_note(bulk))
        cleanup = contextlib.ExitStack()
        frozen = {root: FrozenFiles(each, self.env, cleanup) for root, each in snapshots.items()}
        at_once = max(
            1, min(limits.cores, 2 + limits.cores // 4, limits.memory_bytes // _BYTES_PER_CELL)
        )
        interrupted = threading.Event()

        def build_one(cell: Cell) -> Outcome | None:
            project = projects[cell.id]
            with turns.of(cell):
                if interrupted.is_set():
                    return None
                return self._outcome(cell, project, frozen[project.root])

        outcomes = []
        with (
            cleanup,
            ThreadPoolExecutor(at_once, CELL_THREAD) as pool,
        ):
            try:
                for outcome in filter(
                    None, pool.map(reporting_here(build_one), turns.in_order(cells))
                ):
                    # Ctrl-C can make a cell fail, but it reaches this thread before the failure.
                    if outcome.error:
                        self.dist.note_failure(outcome.cell.id)
                    outcomes.append(outcome)
            finally:
                interrupted.set()
        prune_if_due(self.env)
        return sorted(outcomes, key=lambda outcome: cells.index(outcome.cell))

    def _fingerprints(self, read: dict[Path, Snapshot]) -> dict[str, str]:
        """The fingerprint of the project, and of each companion that this or an earlier run had."""
        root = self.project.root
        found = {os.path.relpath(folder, root): each.fingerprint for folder, each in read.items()}
        for folder in {".", *self.dist.present_sources()} - found.keys():
            with contextlib.suppress(InputError, OSError):  # A companion may be gone.
                found[folder] = self._snapshot(Project.at(root / folder)).fingerprint
        return dict(sorted(found.items()))

    @contextlib.contextmanager
    def entering(self, cell: Cell) -> Iterator[Workspace]:
        """Set up the cell's workspace as its build would find it, without building."""
        tools, project = self.tools(cell), project_of(cell, self.project)
        with workspace(cell, project.config, self._snapshot(project), tools, self.env) as space:
            yield space

    def _snapshot(self, project: Project) -> Snapshot:
        return snapshot_of(project, self.dist.folder, self.env)

    def tools(self, cell: Cell, *, to_build: bool = False) -> Tools:
        """Find or install the cell's tools. With `to_build`, torch's headers may be enough."""
        project = project_of(cell, self.project)
        pins = pins_for(cell, active_lock(self.project.root, self.env))
        requirements = build_requirements(project.root, project.config)
        return tools_for(cell, requirements, self.env, pins, project if to_build else None)

    def _outcome(self, cell: Cell, project: Project, files: FrozenFiles) -> Outcome:
        """Build one cell, and turn any failure into its outcome."""
        started = time.monotonic()
        verbose = bool(self.env.switch("KERNELWRIGHT_VERBOSE"))
        log_file = self.dist.log_of(cell.id)
        log = CellLog(cell.id, log_file, verbose, is_live=self.watch is not None)
        try:
            with (
                reporting_to(log.say),
                self.watch(log.progress) if self.watch else repeating(log.give_sign_of_life, 1),
            ):
                entry, unchanged = self._build_cell(cell, project, files, log)
            return Outcome(cell, time.monotonic() - started, entry, None, unchanged, log.hints)
        except KernelwrightError as error:
            failure = error
        except Exception as error:
            log.detail(traceback.format_exc())
            failure = BuildError(f"{type(error).__name__}: {error}")
        log.detail(str(failure))
        say(f"[{cell.id}] Failed")
        return Outcome(cell, time.monotonic() - started, None, failure)

    def _build_cell(
        self, cell: Cell, project: Project, files: FrozenFiles, log: CellLog
    ) -> tuple[Entry, bool]:
        """Build the cell. Return its entry, and whether the wheel came out as it was before."""
        config, env = project.config, self.env
        log.progress.enter("installing", DownloadMeter())
        tools = self.tools(cell, to_build=True)
        log.progress.enter("preparing")
        earlier = None if self.force else self.dist.intact(cell.id)
        toolkit, host, _ = tools.toolchain
        for_archs = f" for {cell.archs}" if cell.archs else ""
        log.say(
            f"Building{for_archs} with nvcc {toolkit.version}, {host.version}, torch "
            f"{tools.torch.version} and Python {cell.python}"
        )
        snapshot = files.for_a_cell()
        if cell.system:
            probe_compile(toolkit, host, env)
        with (
            workspace(cell, config, snapshot, tools, env) as space,
            preparing_to_finish(cell, tools, env) as probe,
        ):
            build = functools.partial(build_wheel, space, config, snapshot, log)
            try:
                built = build_minding_ignored(space, snapshot, build)
            finally:
                self._report(space, cell, log)
            require_compiled_here(built, space.journal, config)
            if cell.archs:
                require_kernels(built, space.journal, snapshot)
            log.progress.enter("verifying")
            log.step("Repairing and verifying")
            wheel, record, report = finish(built, cell, project, tools, space, env, log, probe)
            files.require_intact()
            entry = self.dist.publish(wheel, record, str(report.archs), snapshot.fingerprint)
            log.say("Verified")
            self.on_built(cell, space)
        return entry, earlier is not None and earlier.sha256 == entry.sha256

    def _report(self, space: Workspace, cell: Cell, log: CellLog) -> None:
        """Log the build's notes and steps, and write its trace."""
        for note in space.journal.notes():
            log.say(note)
        for retry in space.journal.events(Retry):
            step = f"{retry.step} {retry.arch} of {retry.source}"
            log.say(f"{step} ran out of memory, and was retried alone.")
        for hint in line_info_hints(space.journal):
            log.hint(hint)
        steps = space.journal.events(Step)
        write_json(self.dist.log_of(cell.id, ".trace.json"), trace(steps))
        (log.say if self.report else log.detail)(f"Steps:\n{steps_table(steps)}")
