"""The steps that make a release's parts. Each can run on a machine of its own."""

import contextlib
import dataclasses
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import parse_wheel_filename
from packaging.version import Version

from kernelwright.arch.sets import ArchSet
from kernelwright.cell import Cell, TorchSource
from kernelwright.compat import cuda_label, labelled
from kernelwright.environment import Environment
from kernelwright.errors import InputError, KernelwrightError, did_you_mean
from kernelwright.files import locked, read_json, sha256_of, write_json
from kernelwright.gpu_testing.run_suites import WheelTests
from kernelwright.launcher.events import Compile
from kernelwright.launcher.prefix_map import PrefixMap
from kernelwright.pipeline.combining import combine_and_prove
from kernelwright.pipeline.dist import Dist, Entry
from kernelwright.pipeline.run import Outcome, Run
from kernelwright.pipeline.workspace import Workspace
from kernelwright.project.checkout.snapshot import Snapshot, take_snapshot
from kernelwright.project.combined_wheels import CHANNEL, Combination, combinations
from kernelwright.project.planning import Project
from kernelwright.provision.home import using_installs
from kernelwright.provision.pins import active_lock
from kernelwright.release import coverage, sdist
from kernelwright.release.parts import (
    CELL_FOLDER,
    WHEELS_FOLDER,
    WORK_FOLDER,
    BuiltWheel,
    CheckedCell,
    IncompleteError,
    Parts,
    SelfCheck,
    Source,
    save,
)
from kernelwright.release.uploads import require_verified
from kernelwright.reporting import say
from kernelwright.wheel import source_archive
from kernelwright.wheel.description import describe_wheel
from kernelwright.wheel.stamping import relabel

_SDIST_ADVICE = (
    "A release is built from the sdist. If the checkout builds, add what the sdist lacks to "
    "MANIFEST.in."
)
#: Beside a cell's log, this file says how each source was compiled.
_MODES_SUFFIX = ".sources.json"


@dataclass(frozen=True)
class Steps:
    """The steps of one project's release that come before assembling it."""

    project: Project
    #: The whole matrix. The project's own cells come before its companions'.
    cells: Sequence[Cell]
    parts: Parts
    env: Environment

    @property
    def combinations(self) -> list[Combination]:
        """The combined wheels of the usual arch set. Another set's would have the same name."""
        wanted = combinations(self.cells) if self.project.config.combine else []
        return [each for each in wanted if each.channel == CHANNEL]

    def make_sdist(self, *, nightly: bool) -> None:
        """Build the sdist of the clean commit, and put it among the parts."""
        sources = self._snapshot()
        commit = sdist.clean_commit(sources, self.env)
        run = Run(self.project, Dist(self.parts.work), self.env_at(commit.moment))
        sdist.make_sdist(run, self.cells, sources, commit, self.parts.source, nightly=nightly)

    def source(self) -> Source:
        """Return the sdist among the parts, and raise if it is of another commit.

        The matrix is read from the checkout, so the two must agree.
        """
        source, commit = self.parts.read_source(), sdist.clean_commit(self._snapshot(), self.env)
        if source.commit != commit.sha:
            raise InputError(
                f"The sdist in {self.parts.source} is of commit {source.commit[:12]}, "
                f"but {commit.sha[:12]} is checked out.",
                "Run every step on one commit.",
                code="other-commit",
            )
        return source

    def build(self, cells: Sequence[Cell]) -> None:
        """Build these cells from the sdist, and put their verified wheels among the parts."""
        source = self.source()
        for cell in cells:
            CELL_FOLDER.require(self.parts.note_of(cell.id).parent)
        outcomes: list[Outcome] = []
        with self._run_from_sdist(source, "build") as run:
            for batch in torch_by_torch(cells):
                finished = run.build(batch)
                entries = run.dist.entries()  # a later cell may have replaced a shared abi3 wheel
                for cell, outcome in zip(batch, finished, strict=True):
                    if outcome.entry:
                        self._keep(cell, entries[cell.id], run, source)
                outcomes += finished
        _require_success(outcomes, run.dist, _SDIST_ADVICE)

    def combine(self) -> None:
        """Join the cells' wheels among the parts, if the project asks for a combined wheel."""
        if self.combinations:
            source = self.source()
            with self._run_from_sdist(source, "build") as run:
                for combination in self.combinations:
                    self._join(combination, source, run)

    def self_check(self, cells: Sequence[Cell], group: str | None = None) -> None:
        """Compile as few cells and archs both ways as it takes to cover every source of `cells`."""
        source = self.source()
        checks: list[CheckedCell] = []
        say("Self-check: compiling the sources the plain way too. These wheels are not released.")
        try:
            with self._run_from_sdist(source, "self-check", KERNELWRIGHT_SELF_CHECK="1") as run:
                for cell in cells:
                    checks += self._cover(cell, checks, source, run)
        except KernelwrightError:  # An earlier pass no longer counts.
            for earlier in self.parts.self_checks(source):
                WHEELS_FOLDER.remove_inside(self.parts.wheels, earlier)
            raise
        result = SelfCheck(
            cell=checks[0].cell if checks else None,
            archs=checks[0].archs if checks else None,
            source=source.sha256,
            cells=[dataclasses.asdict(each) for each in checks],
        )
        # Each group has a file of its own, so that the results of several machines can be merged.
        name = f"self-check-{group}.json" if group else "self-check.json"
        save(self.parts.wheels / name, result)
        compared = sum(len(each.sources) for each in checks)
        say(f"Self-check passed. Sources compared: {compared}.")

    def test(self, *, require_gpu: bool) -> None:
        """Run `test-gpu` on the parts, once the wheels of an earlier matrix or sdist are gone."""
        source = self.source()
        wanted = {cell.id for cell in self.cells if self.parts.built(cell.id, source)}
        wanted |= {each.id for each in self.combinations if self.parts.combined(each, source)}
        for note in list(self.parts.wheels.glob("*/built.json")):
            if note.parent.name not in wanted:
                CELL_FOLDER.remove(note.parent)
        WheelTests(self.project, self.parts.wheels, self.env).on_gpu(required=require_gpu)

    def env_at(self, moment: int, **more: str) -> Environment:
        """Return the environment, with the time that archives give their members."""
        return Environment({"SOURCE_DATE_EPOCH": str(moment), **self.env.variables, **more})

    def _join(self, combination: Combination, source: Source, run: Run) -> None:
        cells = self.parts.require_wheels(combination.cells, source)
        wheels = {each.cell: self.parts.path_of(each) for each in cells}
        note = self.parts.note_of(combination.id)
        with CELL_FOLDER.replacing(note.parent) as folder:
            wheel, report = combine_and_prove(run, combination, wheels, folder)
            record = describe_wheel(wheel).record
            assert record is not None
            toolchain = {tuple(package) for each in cells for package in each.toolchain}
            combined = dataclasses.replace(
                cells[-1],
                cell=combination.id,
                file=wheel.name,
                sha256=sha256_of(wheel),
                archs=str(report.archs),
                record=record.to_dict(),
                toolchain=[list(package) for package in sorted(toolchain)],
                python_packages=sorted({name for each in cells for name in each.python_packages}),
                locked=all(each.locked for each in cells),
                sources={},
                combines={each.cell: each.sha256 for each in cells},
            )
            save(folder / note.name, combined)

    def _cover(
        self, cell: Cell, earlier: Sequence[CheckedCell], source: Source, run: Run
    ) -> list[CheckedCell]:
        """Check the sources of one cell that the earlier checks left out."""
        built = self.parts.built(cell.id, source)
        if built is None or built.sources is None:
            # Its sources aren't known here. If one arch is too few, `assemble` will say so.
            newest = next(coverage.archs_to_try(cell))
            done = {(each.setting, each.archs) for each in earlier}
            if (coverage.setting_of(cell), str(newest)) in done:
                return []
            return [self._check(cell, newest, run)]
        checks: list[CheckedCell] = []
        for archs in coverage.archs_to_try(cell):
            if coverage.unchecked_sources(cell, built, [*earlier, *checks]):
                checks.append(self._check(cell, archs, run))
        if missing := coverage.unchecked_sources(cell, built, [*earlier, *checks]):
            raise IncompleteError(
                f"The self-check of {cell.id} did not compare {', '.join(missing)}, which its "
                "wheel was built from.",
                "The project must compile the same sources in each build of a cell. Or set "
                "`fast = false`, so that no source needs a check.",
                code="unchecked-sources",
            )
        return checks

    def _check(self, cell: Cell, archs: ArchSet, run: Run) -> CheckedCell:
        """Build a cell for `archs` with the self-check on. Its wheel is not kept."""
        say(f"Self-check of {cell.id}" + (f", for {archs} alone" if archs else ""))
        narrowed = dataclasses.replace(cell, archs=archs)
        (outcome,) = dataclasses.replace(run, force=True).build([narrowed])
        _require_success([outcome], run.dist)
        assert outcome.entry is not None
        modes = read_json(run.dist.log_of(narrowed.id, _MODES_SUFFIX))
        sources = [name for name, mode in modes.items() if mode == coverage.CHECKED]
        torch = outcome.entry.record["torch"]
        return CheckedCell(cell.id, str(archs), coverage.setting_of(cell), torch, sources)

    def _snapshot(self) -> Snapshot:
        self.parts.prepare()
        return take_snapshot(self.project.root, self.project.config.copy, self.parts.work, self.env)

    @contextlib.contextmanager
    def _run_from_sdist(self, source: Source, purpose: str, **variables: str) -> Iterator[Run]:
        """Unpack the sdist into the work folder, and yield a run that builds cells from it."""
        folder = self.parts.work / purpose
        root = (folder / "unpacked" / source.file.removesuffix(".tar.gz")).resolve()
        # Whatever `copy` names is in the sdist by now, or must not be relied on.
        config = dataclasses.replace(self.project.config, copy=())
        project = dataclasses.replace(self.project, root=root, config=config)
        # An sdist has no repository, so its setup.py must not find the one around this folder.
        variables["GIT_CEILING_DIRECTORIES"] = str(root.parent)
        variables["KERNELWRIGHT_FULL_TORCH"] = "1"  # the trial load needs more than headers
        env = self.env_at(source.moment, **variables)
        dist, unpacked = Dist(folder / "dist"), folder / "unpacked"

        def note_modes(cell: Cell, space: Workspace) -> None:
            compiles = space.journal.events(Compile)
            modes = coverage.compile_modes(compiles, PrefixMap(space.settings.roots))
            write_json(dist.log_of(cell.id, _MODES_SUFFIX), modes)

        with locked(folder / "lock"):
            WORK_FOLDER.remove_inside(self.parts.work, unpacked)
            source_archive.unpack(self.parts.source / source.file, root)
            try:
                yield Run(project, dist, env, on_built=note_modes)
            finally:
                WORK_FOLDER.remove_inside(self.parts.work, unpacked)

    def _keep(self, cell: Cell, entry: Entry, run: Run, source: Source) -> None:
        """Put the wheel among the parts, a nightly's with its version.

        The cell's earlier wheel stays until this one is whole.
        """
        wheel, note = run.dist.folder / entry.path, self.parts.note_of(cell.id)
        name, own, *_ = parse_wheel_filename(wheel.name)
        released = Version(source.version)
        with using_installs():
            tools = run.tools(cell)
        with CELL_FOLDER.replacing(note.parent) as folder:
            if source.tag or own.public == released.public:
                kept = Path(shutil.copy(wheel, folder))
            else:
                version = labelled(released, own.local or "")
                kept = relabel(wheel, version, folder, run.env, [source.name])
                require_verified(kept)
            built = BuiltWheel(
                cell=cell.id,
                file=kept.name,
                sha256=sha256_of(kept),
                source=source.sha256,
                archs=entry.archs,
                companion=name != source.name,
                record=entry.record,
                toolchain=[list(each) for each in tools.toolchain.packages],
                python_packages=list(tools.python.packages),
                locked=active_lock(run.project.root, run.env) is not None,
                sources=read_json(run.dist.log_of(cell.id, _MODES_SUFFIX)),
            )
            save(folder / note.name, built)


def groups_of(cells: Sequence[Cell]) -> dict[str, list[Cell]]:
    """Return the cells grouped by toolkit, arch set and platform, with names like cu130-default.

    The cells of a group have the same kernels, whatever their torch and Python. CI gives each
    group one machine, which compiles them once.
    """
    groups: dict[str, list[Cell]] = {}
    for cell in cells:
        name = cuda_label(cell.cuda)
        if cell.archs:
            name += f"-{cell.arch_name or cell.archs.label}"
        groups.setdefault("-".join([name, *cell.platform.tags]), []).append(cell)
    return groups


def cells_of_group(name: str, cells: Sequence[Cell]) -> list[Cell]:
    """Return the cells of a group, or of one toolkit and torch, such as cu130-torch2.11."""
    groups = groups_of(cells)
    if name in groups:
        return groups[name]
    of_one_torch = [
        cell for cell in cells if name == f"{cuda_label(cell.cuda)}-torch{cell.torch.release}"
    ]
    if not of_one_torch:
        raise InputError(
            f"There is no group {name!r}.", did_you_mean(name, groups), code="unknown-group"
        )
    return of_one_torch


def torch_by_torch(cells: Sequence[Cell]) -> list[list[Cell]]:
    """Return the cells in batches with one torch each, so that a disk need hold only one."""
    batches: dict[TorchSource, list[Cell]] = {}
    for cell in cells:
        batches.setdefault(cell.torch, []).append(cell)
    return list(batches.values())


def _require_success(outcomes: Sequence[Outcome], dist: Dist, advice: str = "") -> None:
    """Raise one error for all cells that failed, with the status and code of the gravest."""
    errors = {each.id: each.error for each in outcomes if each.error}
    if errors:
        texts = [f"{name}: {each}\nFull log: {dist.log_of(name)}" for name, each in errors.items()]
        gravest = max(errors.values(), key=lambda each: each.exit_status)
        error = KernelwrightError("\n\n".join(texts), advice, code=gravest.code)
        error.exit_status = gravest.exit_status
        raise error
