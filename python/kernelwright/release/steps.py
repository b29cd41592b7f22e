"""The steps that make a release's parts. Each can run on a machine of its own."""

from __future__ import annotations

import contextlib
import dataclasses
import email
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from kernelwright.cell import Cell
from kernelwright.environment import Environment
from kernelwright.errors import BuildError, InputError, KernelwrightError
from kernelwright.files import locked, sha256_of
from kernelwright.pipeline.dist import Dist, Entry
from kernelwright.pipeline.planning import Project
from kernelwright.pipeline.run import Outcome, Run
from kernelwright.pipeline.sources import Sources, read_sources
from kernelwright.provision.lock_file import under_lock
from kernelwright.provision.pins import PinnedEnvironment
from kernelwright.release import sdist
from kernelwright.release.commit import clean_commit
from kernelwright.release.limits import require_sound
from kernelwright.release.parts import Built, Parts, SelfCheck, Source, save
from kernelwright.release.relabel import relabel
from kernelwright.wheel.stamp import labelled

_MIND_THE_SDIST = (
    "A release is built from the sdist. If the checkout builds, add what the sdist lacks to "
    "MANIFEST.in."
)


def groups_of(cells: Sequence[Cell]) -> dict[str, list[Cell]]:
    """Cells with one toolkit and torch share their downloads and their compiles."""
    groups: dict[str, list[Cell]] = {}
    for cell in cells:
        name = f"cu{cell.cuda.major}{cell.cuda.minor}-torch{cell.torch.release}"
        groups.setdefault(name, []).append(cell)
    return groups


@dataclass(frozen=True)
class Steps:
    project: Project
    #: The whole matrix. The project's own cells come before its companions'.
    cells: Sequence[Cell]
    parts: Parts
    env: Environment
    say: Callable[[str], None]

    def make_sdist(self, *, nightly: bool) -> Source:
        sources = self._sources()
        commit = clean_commit(sources, self.env)
        if not (nightly or commit.tags):  # before anything is downloaded
            raise InputError(
                f"Commit {commit.sha[:12]} has no tag.",
                "Tag it with the project's version, such as v1.2.0, or pass --nightly.",
            )
        run = Run(self.project, Dist(self.parts.work), self._env(commit.moment), self.say)
        with run.entering(self.cells[0]) as space:
            built = sdist.run_backend(space, self.project)
            files = sdist.read(built)
        name, version = _identity(files)
        tag = None if nightly else commit.tag_for(version)
        if added := sdist.left_out(files, self.project, sources):
            self.say(f"Added to the sdist: {', '.join(list(added)[:5])} ({len(added)} in all)")
        for earlier in self.parts.source.glob("*.tar.gz"):
            earlier.unlink()
        target = self.parts.source / built.name
        sdist.write(target, files | added, commit.moment)
        released = str(commit.nightly(version) if nightly else version)
        source = Source(
            name, released, commit.sha, commit.moment, tag, built.name, sha256_of(target)
        )
        save(self.parts.source / "source.json", source)
        self.say(f"Built {target}, for {name} {released}")
        return source

    def source(self) -> Source:
        """The sdist, if it is this checkout's. The checkout decides the matrix."""
        source, commit = self.parts.read_source(), clean_commit(self._sources(), self.env)
        if source.commit != commit.sha:
            raise InputError(
                f"The sdist in {self.parts.source} is of commit {source.commit[:12]}, "
                f"but {commit.sha[:12]} is checked out.",
                "Run every step on one commit.",
            )
        return source

    def build(self, cells: Sequence[Cell]) -> None:
        source = self.source()
        for cell in cells:
            self._discard(cell.id)
        with self._run_from_sdist(source, "build") as run:
            outcomes = run.build(cells)
            entries = run.dist.entries()  # a later cell may have replaced a shared abi3 wheel
            for outcome in outcomes:
                if outcome.entry:
                    self._keep(outcome.cell, entries[outcome.cell.id], run, source)
        _require_success(outcomes, run.dist, _MIND_THE_SDIST)

    def self_check(self) -> None:
        """Compile one cell for one arch both ways. Its wheel is not kept."""
        source, cell = (
            self.source(),
            next(filter(lambda each: each.archs, self.cells), self.cells[0]),
        )
        newest = cell.archs.only(sorted(cell.archs.sass or cell.archs.ptx)[-1:])
        self.parts.self_check.unlink(missing_ok=True)
        self.say(f"Self-check of {cell.id} for {newest}")
        with self._run_from_sdist(source, "self-check", KERNELWRIGHT_SELF_CHECK="1") as run:
            narrowed = dataclasses.replace(cell, archs=newest)
            _require_success(dataclasses.replace(run, force=True).build([narrowed]), run.dist)
        save(self.parts.self_check, SelfCheck(cell.id, str(newest), source.sha256))

    def discard_other_cells(self) -> None:
        """So that the GPU tests meet no wheel of an earlier matrix."""
        for built in list(self.parts.wheels.glob("*/built.json")):
            if built.parent.name not in {cell.id for cell in self.cells}:
                self._discard(built.parent.name)

    def _discard(self, cell_id: str) -> None:
        shutil.rmtree(self.parts.built_of(cell_id).parent, ignore_errors=True)

    def _sources(self) -> Sources:
        self.parts.prepare()
        return read_sources(self.project.root, self.project.config.copy, self.parts.work, self.env)

    def _env(self, moment: int, **more: str) -> Environment:
        return Environment({"SOURCE_DATE_EPOCH": str(moment), **self.env.variables, **more})

    @contextlib.contextmanager
    def _run_from_sdist(self, source: Source, purpose: str, **variables: str) -> Iterator[Run]:
        folder = self.parts.work / purpose
        root = (folder / "unpacked" / source.file.removesuffix(".tar.gz")).resolve()
        # Whatever `copy` names is in the sdist by now, or must not be relied on.
        config = dataclasses.replace(self.project.config, copy=())
        project = dataclasses.replace(self.project, root=root, config=config)
        # An sdist has no repository, so its setup.py must not find the one around this folder.
        variables["GIT_CEILING_DIRECTORIES"] = str(root.parent)
        variables["KERNELWRIGHT_FULL_TORCH"] = "1"  # the trial load needs more than headers
        env = self._env(source.moment, **variables)
        with locked(folder / "lock"):
            shutil.rmtree(root.parent, ignore_errors=True)
            sdist.unpack(self.parts.source / source.file, root)
            try:
                yield Run(project, Dist(folder / "dist"), env, self.say)
            finally:
                shutil.rmtree(root.parent, ignore_errors=True)

    def _keep(self, cell: Cell, entry: Entry, run: Run, source: Source) -> None:
        note, wheel = self.parts.built_of(cell.id), run.dist.folder / entry.path
        note.parent.mkdir(parents=True)
        own, released = parse_wheel_filename(wheel.name)[1], Version(source.version)
        if source.tag or own.public == released.public:
            kept = Path(shutil.copy(wheel, note.parent))
        else:
            version = labelled(released, own.local or "")
            kept = relabel(wheel, version, note.parent, run.env, [source.name])
            require_sound(kept)
        tools = run.tools(cell, self.say)
        built = Built(
            cell=cell.id,
            file=kept.name,
            sha256=sha256_of(kept),
            source=source.sha256,
            archs=entry.archs,
            companion=parse_wheel_filename(kept.name)[0] != source.name,
            record=entry.record,
            toolchain=[list(each) for each in tools.toolchain.packages],
            python_packages=list(tools.python.packages),
            locked=isinstance(under_lock(run.project.root, cell, run.env), PinnedEnvironment),
        )
        save(note, built)


def _identity(files: sdist.Files) -> tuple[str, Version]:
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
