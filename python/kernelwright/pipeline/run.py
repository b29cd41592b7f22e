"""Build cells, several at a time. One that fails doesn't stop the others."""

import contextlib
import itertools
import os
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kernelwright.builder.launcher_setup import machine_limits
from kernelwright.cell import Cell
from kernelwright.config import Config
from kernelwright.environment import Environment
from kernelwright.errors import BuildError, InputError, KernelwrightError
from kernelwright.files import write_json
from kernelwright.launcher.cache.maintenance import prune_if_due, size_cap
from kernelwright.launcher.events import Retry, Shares, Step
from kernelwright.pipeline.absent_kernels import require_kernels
from kernelwright.pipeline.compiling import build_wheel, require_compiled_here
from kernelwright.pipeline.dist import Dist, Entry
from kernelwright.pipeline.finishing import finish, preparing_to_finish
from kernelwright.pipeline.status import CellLog, Watch, repeating
from kernelwright.pipeline.summary import line_info_hints, steps_table, trace
from kernelwright.pipeline.tools import Tools, tools_for
from kernelwright.pipeline.workspace import Workspace, left_out, workspace
from kernelwright.project.checkout.file_use import noting_use
from kernelwright.project.checkout.snapshot import Snapshot
from kernelwright.project.declared import build_requirements
from kernelwright.project.planning import Project, project_of, snapshot_of
from kernelwright.provision.home import Turns
from kernelwright.provision.pins import active_lock, pins_for
from kernelwright.reporting import reporting_here, reporting_to, say
from kernelwright.text import some_of, with_set_options
from kernelwright.toolchain.host import probe_compile

#: What a cell's setup.py holds, with torch imported, while its compilers run.
_BYTES_PER_CELL = 3 << 30


class Outcome(NamedTuple):
    """How the build of one cell, or of one combined wheel, ended."""

    id: str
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
    #: Whether the project is someone else's, so that advice names settings as --set options.
    advises_options: bool = False
    #: What to say once a build looks as if it will take long.
    advice_if_long: str = ""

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
        at_once = max(
            1, min(limits.cores, 2 + limits.cores // 4, limits.memory_bytes // _BYTES_PER_CELL)
        )
        interrupted = threading.Event()

        def build_one(cell: Cell) -> Outcome:
            project = projects[cell.id]
            with turns.of(cell):
                if interrupted.is_set():
                    raise CancelledError  # Nobody waits for it any more.
                return self._outcome(cell, project, snapshots[project.root])

        outcomes = {}
        with contextlib.ExitStack() as cleanup, ThreadPoolExecutor(at_once) as pool:
            for root, each in snapshots.items():
                snapshots[root] = cleanup.enter_context(each.frozen_in(self.env.cache_dir / "work"))
            try:
                for outcome in pool.map(reporting_here(build_one), turns.in_order(cells)):
                    # Ctrl-C can make a cell fail, but it reaches this thread before the failure.
                    if outcome.error:
                        self.dist.note_failure(outcome.id)
                    outcomes[outcome.id] = outcome
            finally:
                interrupted.set()
        prune_if_due(self.env)
        return [outcomes[cell.id] for cell in cells]

    def _fingerprints(self, read: dict[Path, Snapshot]) -> dict[str, str]:
        """The fingerprint of the project, and of each companion that this or an earlier run had."""
        root = self.project.root
        found = {os.path.relpath(folder, root): each.fingerprint for folder, each in read.items()}
        for folder in {".", *self.dist.present_sources()} - found.keys():
            with contextlib.suppress(InputError, OSError):  # A companion may be gone.
                found[folder] = self._snapshot(Project.at(root / folder)).fingerprint
        return dict(sorted(found.items()))

    @contextlib.contextmanager
    def entering(self, cell: Cell, *, with_ignored: bool = True) -> Iterator[Workspace]:
        """Set up the cell's workspace as its build would find it, without building."""
        tools, project = self.tools(cell), project_of(cell, self.project)
        snapshot = self._snapshot(project)
        if not with_ignored:
            snapshot = snapshot.without_ignored()
        if snapshot.bulk:
            say(f"Not copied, as `copy` doesn't list this data: {some_of(snapshot.bulk)}.")
        with workspace(cell, project.config, snapshot, tools, self.env) as space:
            yield space

    def require_committed(self, cell: Cell) -> None:
        """Raise if the cell's build reads a file that git ignores. That takes a build to see."""
        project = project_of(cell, self.project)
        snapshot = self._snapshot(project)
        ignored = [name for name in snapshot.ignored if os.path.basename(name) != ".gitignore"]
        if not ignored:
            return
        say(f"Building {cell.id} to see if it uses what git ignores: {some_of(ignored)}")
        log = CellLog(cell.id, self.dist.log_of(cell.id), verbose=False)
        with workspace(cell, project.config, snapshot, self.tools(cell), self.env) as space:
            snapshot.plant_stand_ins(space.top)
            # A failure for another reason is left to the build that follows.
            with (
                noting_use(space.top, ignored) as use,
                contextlib.suppress(KernelwrightError),
            ):
                build_wheel(space, project.config, snapshot, log)
        if used := use.opened - use.changed:  # The build writes the changed ones itself.
            names = (os.path.relpath(snapshot.top / name, project.root) for name in used)
            raise InputError(
                f"A release holds only what is committed, but the build uses {some_of(names, 10)}, "
                "which git ignores.",
                "Commit each, or list it under `copy`. If it is a leftover, delete it.",
                code="ignored-files",
            )

    def _snapshot(self, project: Project) -> Snapshot:
        return snapshot_of(project, self.dist.folder, self.env)

    def tools(self, cell: Cell, *, to_build: bool = False) -> Tools:
        """Find or install the cell's tools. With `to_build`, torch's headers may be enough."""
        project = project_of(cell, self.project)
        pins = pins_for(cell, active_lock(self.project.root, self.env))
        requirements = build_requirements(project.root, project.config)
        return tools_for(cell, requirements, self.env, pins, project if to_build else None)

    def _outcome(self, cell: Cell, project: Project, snapshot: Snapshot) -> Outcome:
        """Build one cell, and turn any failure into its outcome."""
        started = time.monotonic()
        verbose = bool(self.env.switch("KERNELWRIGHT_VERBOSE"))
        log = CellLog(cell.id, self.dist.log_of(cell.id), verbose, is_live=self.watch is not None)
        log.advises_options, log.advice_if_long = self.advises_options, self.advice_if_long
        try:
            with (
                reporting_to(log.say),
                self.watch(log.progress) if self.watch else repeating(log.give_sign_of_life, 1),
            ):
                entry, unchanged = self._build_cell(cell, project, snapshot, log)
            return Outcome(cell.id, time.monotonic() - started, entry, None, unchanged, log.hints)
        except KernelwrightError as error:
            failure = error
        except Exception as error:
            log.detail(traceback.format_exc())
            failure = BuildError(f"{type(error).__name__}: {error}")
        if self.advises_options:
            failure.advice = with_set_options(failure.advice)
        log.detail(failure.report())
        say(f"[{cell.id}] Failed")
        return Outcome(cell.id, time.monotonic() - started, None, failure)

    def _build_cell(
        self, cell: Cell, project: Project, snapshot: Snapshot, log: CellLog
    ) -> tuple[Entry, bool]:
        """Build the cell. Return its entry, and whether the wheel came out as it was before."""
        config, env = project.config, self.env
        log.progress.enter("installing")
        tools = self.tools(cell, to_build=True)
        log.progress.enter("preparing")
        earlier = None if self.force else self.dist.intact(cell.id)
        toolkit, host, _ = tools.toolchain
        for_archs = f" for {cell.archs}" if cell.archs else ""
        log.say(
            f"Building{for_archs} with nvcc {toolkit.version}, {host.version}, torch "
            f"{tools.torch.version} and Python {cell.python}"
        )
        if unused := set(left_out(cell, env, portable=tools.duties.portable)) - config.env.keys():
            advice = "Flags and paths can be given under `env`. --system takes your compilers."
            if cell.system:
                advice = "CC and CXX choose its compilers."
            log.say(f"Left out of this build: your {', '.join(sorted(unused))}. {advice}")
        if cell.system:
            probe_compile(toolkit, host, env)
        with (
            preparing_to_finish(cell, tools, env) as probe,
            self._built(cell, config, snapshot, tools, log) as (space, built),
        ):
            require_compiled_here(built, space.journal, config)
            if cell.archs:
                require_kernels(built, space, snapshot)
            log.progress.enter("verifying")
            log.step("Repairing and verifying")
            wheel, record, archs = finish(built, cell, project, tools, space, env, log, probe)
            entry = self.dist.publish(wheel, record, archs, snapshot.fingerprint)
            log.say("Verified")
            self.on_built(cell, space)
        return entry, earlier is not None and earlier.sha256 == entry.sha256

    @contextlib.contextmanager
    def _built(
        self, cell: Cell, config: Config, snapshot: Snapshot, tools: Tools, log: CellLog
    ) -> Iterator[tuple[Workspace, Path]]:
        """Run the project's build, and yield its workspace and its wheel.

        Bulky data has hollow stand-ins. If the build touches any, its result counts for nothing,
        and it runs again with those files, and each further time with more of their neighbours.
        """
        for attempt in itertools.count():
            with workspace(cell, config, snapshot, tools, self.env) as space:
                snapshot.plant_stand_ins(space.top)
                result: Path | KernelwrightError
                with noting_use(space.top, snapshot.bulk) as use:
                    try:
                        result = build_wheel(space, config, snapshot, log)
                    except KernelwrightError as error:
                        result = error
                needed = use.opened | use.changed
                if not needed:
                    self._report(space, cell, log)
                    if isinstance(result, KernelwrightError):
                        raise result
                    yield space, result
                    return
            log.say(f"Building again with {some_of(needed)}. To save that, list it under `copy`.")
            snapshot = snapshot.with_bulk(needed, levels=attempt)

    def _report(self, space: Workspace, cell: Cell, log: CellLog) -> None:
        """Log the build's notes and steps, and write its trace."""
        for note in space.journal.notes():
            log.say(note)
        for retry in space.journal.events(Retry):
            step = f"{retry.step} {retry.arch} of {retry.source}"
            log.say(f"{step} ran out of memory, and was retried alone.")
        for each in space.journal.events(Shares):
            how = f"whole, as {each.why}" if each.why else f"in {each.shares} shares"
            line = f"The kernels of {os.path.basename(each.source)} for {each.arch} came {how}."
            (log.say if self.report else log.detail)(line)
        for hint in line_info_hints(space.journal):
            log.hint(hint)
        steps = space.journal.events(Step)
        write_json(self.dist.log_of(cell.id, ".trace.json"), trace(steps))
        (log.say if self.report else log.detail)(f"Steps:\n{steps_table(steps)}")
