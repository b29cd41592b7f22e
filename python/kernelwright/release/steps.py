"""The steps that make a release's parts. Each can run on a machine of its own."""

from __future__ import annotations

import contextlib
import dataclasses
import email
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from kernelwright.arch.sets import ArchSet
from kernelwright.cell import Cell
from kernelwright.compat import labelled
from kernelwright.environment import Environment
from kernelwright.errors import BuildError, InputError, KernelwrightError
from kernelwright.files import locked, read_json, sha256_of, write_atomically, write_json
from kernelwright.launcher.events import Compile
from kernelwright.launcher.prefix_map import PrefixMap
from kernelwright.pipeline.dist import Dist, Entry
from kernelwright.pipeline.run import Outcome, Run
from kernelwright.pipeline.workspace import Workspace
from kernelwright.project.checkout.snapshot import Snapshot, take_snapshot
from kernelwright.project.planning import Project
from kernelwright.provision.home.in_use import using_installs
from kernelwright.provision.lock_file import active_lock
from kernelwright.release import coverage, sdist
from kernelwright.release.combining import combine_parts, combined_part, released_combinations
from kernelwright.release.commit import clean_commit
from kernelwright.release.folders import (
    CELL_FOLDER,
    IGNORE_ALL,
    SOURCE_FOLDER,
    WHEELS_FOLDER,
    WORK_FOLDER,
)
from kernelwright.release.groups import torch_by_torch
from kernelwright.release.parts import (
    BuiltWheel,
    CheckedCell,
    IncompleteError,
    Parts,
    SelfCheck,
    Source,
    load,
    save,
)
from kernelwright.release.upload_limits import require_verified
from kernelwright.reporting import say
from kernelwright.wheel import source_archive
from kernelwright.wheel.relabel import relabel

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

    def make_sdist(self, *, nightly: bool) -> Source:
        """Build the sdist of the clean commit, and put it among the parts."""
        sources = self._snapshot()
        commit = clean_commit(sources, self.env)
        if not (nightly or commit.tags):  # before anything is downloaded
            raise InputError(
                f"Commit {commit.sha[:12]} has no tag.",
                "Tag it with the project's version, such as v1.2.0, or pass --nightly.",
            )
        run = Run(self.project, Dist(self.parts.work), self._env(commit.moment))
        with run.entering(self.cells[0]) as space:
            built = sdist.run_backend(space, self.project)
            files = source_archive.read(built)
        name, version = _name_and_version(files)
        tag = None if nightly else commit.tag_for(version)
        if added := sdist.left_out(files, self.project, sources):
            say(f"Added to the sdist: {', '.join(list(added)[:5])} ({len(added)} in all)")
        released = str(commit.nightly(version) if nightly else version)
        with SOURCE_FOLDER.replacing(self.parts.source) as folder:
            write_atomically(folder / ".gitignore", IGNORE_ALL)
            source_archive.write(folder / built.name, files | added, commit.moment)
            sha256 = sha256_of(folder / built.name)
            source = Source(name, released, commit.sha, commit.moment, tag, built.name, sha256)
            save(folder / "source.json", source)
        say(f"Built {self.parts.source / built.name}, for {name} {released}")
        return source

    def source(self) -> Source:
        """Returns the sdist among the parts, and raises if it is of another commit.

        The matrix is read from the checkout, so the two must agree.
        """
        source, commit = self.parts.read_source(), clean_commit(self._snapshot(), self.env)
        if source.commit != commit.sha:
            raise InputError(
                f"The sdist in {self.parts.source} is of commit {source.commit[:12]}, "
                f"but {commit.sha[:12]} is checked out.",
                "Run every step on one commit.",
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
                for outcome in finished:
                    if outcome.entry:
                        self._keep(outcome.cell, entries[outcome.cell.id], run, source)
                outcomes += finished
        _require_success(outcomes, run.dist, _SDIST_ADVICE)

    def combine(self) -> None:
        """Join the cells' wheels among the parts, if the project asks for a combined wheel."""
        if wanted := released_combinations(self.project.config, self.cells):
            source = self.source()
            with self._run_from_sdist(source, "build") as run:
                for combination in wanted:
                    combine_parts(run, combination, self.parts, source)

    def self_check(self, cells: Sequence[Cell], group: str | None = None) -> None:
        """Compile as few cells and archs both ways as it takes to cover every source of `cells`."""
        source = self.source()
        checks: list[CheckedCell] = []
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
        save(self.parts.self_check_of(group), result)

    def discard_other_cells(self) -> None:
        """Remove the wheels of an earlier matrix or sdist, so that they are not tested."""
        wanted, source = {cell.id for cell in self.cells}, self.parts.read_source()
        for combination in released_combinations(self.project.config, self.cells):
            if combined_part(combination, self.parts, source):
                wanted.add(combination.id)
        for note in list(self.parts.wheels.glob("*/built.json")):
            if note.parent.name not in wanted or not self._built(note.parent.name, source):
                CELL_FOLDER.remove(note.parent)

    def _built(self, cell_id: str, source: Source) -> BuiltWheel | None:
        built = load(BuiltWheel, self.parts.note_of(cell_id))
        return built if built and built.source == source.sha256 else None

    def _cover(
        self, cell: Cell, earlier: Sequence[CheckedCell], source: Source, run: Run
    ) -> list[CheckedCell]:
        """Check the sources of one cell that the earlier checks left out."""
        built = self._built(cell.id, source)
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
            )
        return checks

    def _check(self, cell: Cell, archs: ArchSet, run: Run) -> CheckedCell:
        """Build a cell for `archs` with the self-check on. Its wheel is not kept."""
        say(f"Self-check of {cell.id}" + (f" for {archs}" if archs else ""))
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

    def _env(self, moment: int, **more: str) -> Environment:
        return Environment({"SOURCE_DATE_EPOCH": str(moment), **self.env.variables, **more})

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
        env = self._env(source.moment, **variables)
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
        """Put the wheel among the parts. The cell's earlier wheel stays until this one is whole."""
        note = self.parts.note_of(cell.id)
        with CELL_FOLDER.replacing(note.parent) as folder:
            save(folder / note.name, self._copy_into(folder, cell, entry, run, source))

    def _copy_into(
        self, folder: Path, cell: Cell, entry: Entry, run: Run, source: Source
    ) -> BuiltWheel:
        """Copy a cell's wheel into `folder` and describe it. A nightly's gets its version here."""
        wheel = run.dist.folder / entry.path
        own, released = parse_wheel_filename(wheel.name)[1], Version(source.version)
        if source.tag or own.public == released.public:
            kept = Path(shutil.copy(wheel, folder))
        else:
            version = labelled(released, own.local or "")
            kept = relabel(wheel, version, folder, run.env, [source.name])
            require_verified(kept)
        with using_installs():
            tools = run.tools(cell)
        return BuiltWheel(
            cell=cell.id,
            file=kept.name,
            sha256=sha256_of(kept),
            source=source.sha256,
            archs=entry.archs,
            companion=parse_wheel_filename(kept.name)[0] != source.name,
            record=entry.record,
            toolchain=[list(each) for each in tools.toolchain.packages],
            python_packages=list(tools.python.packages),
            locked=active_lock(run.project.root, run.env) is not None,
            sources=read_json(run.dist.log_of(cell.id, _MODES_SUFFIX)),
        )


def _name_and_version(files: source_archive.Files) -> tuple[str, Version]:
    """Returns the name and the version in an sdist's PKG-INFO."""
    metadata = email.message_from_bytes(files.get("PKG-INFO", (b"",))[0])
    try:
        return canonicalize_name(metadata["Name"] or ""), Version(metadata["Version"] or "")
    except InvalidVersion:
        raise BuildError("The sdist's PKG-INFO names no valid version.") from None


def _require_success(outcomes: Sequence[Outcome], dist: Dist, advice: str = "") -> None:
    failures = [
        f"{each.cell.id}: {each.error}\nFull log: {dist.log_of(each.cell.id)}"
        for each in outcomes
        if each.error
    ]
    if failures:
        error = KernelwrightError("\n\n".join(failures), advice)
        error.exit_status = max(each.error.exit_status for each in outcomes if each.error)
        raise error
