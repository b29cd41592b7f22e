"""The output folder: a channel for each variant, the logs, and the manifest of verified wheels."""

import contextlib
import dataclasses
import os
import shutil
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kernelwright.errors import InputError
from kernelwright.files import (
    digest,
    locked,
    read_json,
    replacing,
    sha256_of,
    write_atomically,
    write_json,
)
from kernelwright.ownership import ForeignFilesError, remove_listed, remove_recognised
from kernelwright.record import RECORD_NAME, BuildRecord
from kernelwright.versions import Release

MANIFEST_NAME = "manifest.json"
MANIFEST_FORMAT = 1

_FIRST_PROJECT = "logs/first-project.json"
_MOVE = "Move it away, or choose another --out."


@dataclass(frozen=True)
class Entry:
    """The manifest's entry for one cell's wheel."""

    cell: str
    #: Relative to the manifest, such as cu130/name.whl.
    path: str
    sha256: str
    size: int
    #: What was found in the binaries, in canonical form.
    archs: str
    #: The fingerprint of the project's files.
    sources: str
    record: dict[str, Any]
    #: The project's folder relative to the manifest, or the name of a project that was fetched.
    project: str = field(default="", kw_only=True)
    #: Whether a later build of the cell has failed.
    failed: bool = field(default=False, kw_only=True)
    #: Whether that is so, or the project's last build saw other sources.
    outdated: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        texts = (self.cell, self.path, self.sha256, self.archs, self.sources, self.project)
        if not all(isinstance(text, str) for text in texts):
            raise TypeError("cell, path, sha256, archs, sources and project must be text")
        if not isinstance(self.size, int) or not isinstance(self.record, dict):
            raise TypeError("size must be a number, and record an object")
        if os.path.isabs(self.path) or ".." in Path(self.path).parts or "\0" in self.path:
            raise ValueError(f"{self.path!r} does not lie beside the manifest")

    @property
    def distribution(self) -> str:
        return Path(self.path).name.partition("-")[0]

    @property
    def release(self) -> list[str]:
        """The distribution and its version, without the local label."""
        return Path(self.path).name.partition("+")[0].split("-")[:2]


@dataclass(frozen=True)
class CombinedEntry(Entry):
    """A wheel that joins several cells' wheels. It is listed for as long as all of those are."""

    #: The SHA-256 of each of those, by cell id.
    inputs: dict[str, str]
    #: A digest of whatever else decides its bytes.
    recipe: str

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.inputs, dict):
            raise TypeError("inputs must be an object")

    def is_made_of(self, entries: Iterable[Entry]) -> bool:
        listed = [(entry.cell, entry.sha256) for entry in entries]
        return all(pair in listed for pair in self.inputs.items())


@dataclass
class _Manifest:
    #: The cells' wheels and the combined ones, of all projects.
    wheels: list[Entry]
    #: For each project, the fingerprints that its last build saw, by the folder of each companion.
    sources: dict[str, dict[str, str]]

    def judged(self) -> list[Entry]:
        """Return the wheels, each marked as outdated or not."""
        anywhere = [each for found in self.sources.values() for each in found.values()]
        judged: list[Entry] = []
        for entry in sorted(self.wheels, key=lambda each: (_is_combined(each), each.cell)):
            own = self.sources.get(entry.project)
            present = own.values() if own else anywhere
            if isinstance(entry, CombinedEntry):
                is_current = entry.is_made_of(each for each in judged if not each.outdated)
            else:
                is_current = entry.sources in present and not entry.failed
            judged.append(dataclasses.replace(entry, outdated=not is_current))
        return judged


class Dist:
    """An output folder such as dist/, which several builds and projects may write to at once."""

    def __init__(self, folder: Path, project: Path | str = "") -> None:
        """`project` is the folder of the project that builds here, or the name of a fetched one."""
        self.folder = folder.absolute()
        if isinstance(project, Path):
            project = os.path.relpath(project.resolve(), folder.resolve())
        self._project = project
        self._lock = self.folder / "logs/manifest.lock"
        #: Says that the manifest could not be saved. An empty file fits on a full disk.
        self._unsaved = self.folder / "logs/manifest.unsaved"
        self._present: dict[str, str] = {}

    def prepare(self) -> None:
        try:
            if not self.folder.is_dir():
                self.folder.mkdir(parents=True, exist_ok=True)
                write_atomically(self.folder / ".gitignore", "*\n")
            with locked(self._lock):
                if not (self.folder / _FIRST_PROJECT).exists():
                    write_json(self.folder / _FIRST_PROJECT, self._project)
        except OSError as error:
            message = f"Wheels can't be written to {self.folder}: {error.strerror}."
            raise InputError(message, code="bad-output-folder") from None
        self._read()

    def log_of(self, cell_id: str, suffix: str = ".log") -> Path:
        """Return a cell's log. Each project but the first to build here has a folder for them."""
        logs = self.folder / "logs"
        if self._project and read_json(self.folder / _FIRST_PROJECT) not in (None, self._project):
            name = (self.folder / self._project).resolve().name
            logs /= f"{name[:60]}-{digest(self._project)[:8]}"
        return logs / f"{cell_id}{suffix}"

    def wheels(self) -> list[Entry]:
        """Return all that the manifest lists: the wheels of every project, also combined ones."""
        return self._read().judged()

    def outdated(self) -> set[str]:
        """Return the paths of the wheels that must not pass for the result of the last build."""
        wheels = self.wheels()
        return {each.path for each in wheels} - {each.path for each in wheels if not each.outdated}

    def entries(self) -> dict[str, Entry]:
        """Return the entries of this project's cells, by cell id."""
        return {each.cell: each for each in self._own() if not _is_combined(each)}

    def present_entries(self) -> dict[str, Entry]:
        """Return those of `entries` that are not outdated."""
        return {cell: each for cell, each in self.entries().items() if not each.outdated}

    def combined(self) -> dict[str, CombinedEntry]:
        """Return this project's combined wheels, by their ids."""
        return {each.cell: each for each in self._own() if isinstance(each, CombinedEntry)}

    def present_sources(self) -> dict[str, str]:
        """Return the fingerprints that the project's last build saw, by their folders."""
        return self._read().sources.get(self._project, {})

    def note_sources(self, fingerprints: Mapping[str, str]) -> None:
        """Record what the sources are now. Wheels of other sources stay, but count as outdated."""
        self._present = dict(fingerprints)
        with self._editing() as manifest:
            manifest.sources.pop("", None)  # It was noted by a build that named no project.
            manifest.sources[self._project] = self._present

    def note_failure(self, cell_id: str) -> None:
        """Keep a failed cell's last good wheel, but have nobody take it for the new one."""
        with self._editing() as manifest:
            for index, entry in enumerate(manifest.wheels):
                if entry.cell == cell_id and self._is_own(entry):
                    manifest.wheels[index] = dataclasses.replace(entry, failed=True)

    def intact(self, cell_id: str) -> Entry | None:
        """Return the cell's entry if its wheel is still there, unaltered."""
        entry = self.entries().get(cell_id)
        return entry if entry and self.holds(entry) else None

    def holds(self, entry: Entry) -> bool:
        """Tell whether the entry's wheel is there, and unchanged."""
        try:
            return sha256_of(self.folder / entry.path) == entry.sha256
        except OSError:
            return False

    def publish(self, wheel: Path, record: BuildRecord, archs: str, sources: str) -> Entry:
        """Copy a verified wheel into its channel, and list it in the manifest."""
        path, facts = str(Path(record.label, wheel.name)), (sha256_of(wheel), wheel.stat().st_size)
        entry = Entry(record.cell, path, *facts, archs, sources, record.to_dict())
        with self._editing() as manifest:
            # Cells for several Pythons can give one abi3 wheel. The oldest Python's build is kept.
            twins = [it for it in manifest.wheels if it.path == path and it.cell != entry.cell]
            older = [
                each
                for each in twins
                if each.sources == sources
                and not each.failed
                and Release.of(each.record["python"]) < Release.of(record.python)
                and self.holds(each)
            ]
            if older:
                entry = dataclasses.replace(older[0], cell=entry.cell)
            else:
                self._copy_in(wheel, path, manifest)
            for each in (*twins, entry):
                self._list(dataclasses.replace(entry, cell=each.cell), manifest)
        return entry

    def publish_combined(self, wheel: Path, entry: CombinedEntry) -> None:
        with self._editing() as manifest:
            self._copy_in(wheel, entry.path, manifest)
            # Cells for several Pythons can give one abi3 wheel.
            manifest.wheels = [each for each in manifest.wheels if each.path != entry.path]
            self._list(entry, manifest)

    def _is_own(self, entry: Entry) -> bool:
        return not self._project or entry.project in ("", self._project)

    def _own(self) -> list[Entry]:
        """Return the project's wheels. Those that it left under an earlier name come first."""
        return sorted(filter(self._is_own, self.wheels()), key=lambda each: not each.outdated)

    def _list(self, entry: Entry, manifest: _Manifest) -> None:
        """Put the entry in the place of the one that has its cell and its distribution."""
        wheels = [dataclasses.replace(entry, project=self._project)]
        for each in manifest.wheels:
            # Another checkout may hold another version of the same distribution.
            is_anothers = each.release != entry.release and not self._is_own(each)
            if each.distribution != entry.distribution or is_anothers:
                wheels.append(each)
            elif each.cell != entry.cell:  # The project may have moved since it built this one.
                wheels.append(dataclasses.replace(each, project=self._project))
        manifest.wheels = wheels
        # A build that started after this one may have noted newer sources.
        manifest.sources.setdefault(self._project, self._present or {".": entry.sources})

    def _copy_in(self, wheel: Path, path: str, manifest: _Manifest) -> None:
        place = self.folder / path
        is_listed = any(entry.path == path for entry in manifest.wheels)
        if place.exists() and not is_listed and not _has_build_record(place):
            raise ForeignFilesError(f"{place} exists, and kernelwright did not build it.", _MOVE)
        with replacing(place) as scratch:
            shutil.copyfile(wheel, scratch)

    def _read(self) -> _Manifest:
        path = self.folder / MANIFEST_NAME
        if not path.exists():
            return _Manifest([], {})
        try:
            stored = read_json(path)
            if stored["format"] > MANIFEST_FORMAT:
                message = f"{path} is from a newer kernelwright."
                raise InputError(message, "Upgrade this one.", code="newer-format")
            wheels = [Entry(**each) for each in stored["wheels"]]
            wheels += [CombinedEntry(**each) for each in stored.get("combined", [])]
            projects = stored.get("projects") or {"": stored.get("present_sources", {})}
            sources = {name: dict(found) for name, found in projects.items() if found}
        except (AttributeError, KeyError, TypeError, ValueError):
            message = f"{path} is not a manifest of kernelwright's."
            raise InputError(message, _MOVE, code="bad-output-folder") from None
        if self._unsaved.exists():
            wheels = [dataclasses.replace(each, failed=True) for each in wheels]
        if not sources:  # Where the manifest doesn't say, each distribution's newest wheel does.
            oldest_first = sorted(wheels, key=self._written_at)
            sources[""] = {entry.distribution: entry.sources for entry in oldest_first}
        return _Manifest(wheels, sources)

    def _written_at(self, entry: Entry) -> int:
        try:
            return (self.folder / entry.path).stat().st_mtime_ns
        except OSError:
            return 0

    @contextlib.contextmanager
    def _editing(self) -> Iterator[_Manifest]:
        """Yield the manifest to change. Then save it, and delete the wheels that were dropped."""
        with locked(self._lock):
            manifest = self._read()
            before = list(manifest.wheels)
            yield manifest
            if not (before or manifest.wheels):
                return
            wheels = manifest.judged()
            cells = [each for each in wheels if not _is_combined(each)]
            combined = [
                it for it in wheels if isinstance(it, CombinedEntry) and it.is_made_of(cells)
            ]
            stored = {
                "format": MANIFEST_FORMAT,
                "wheels": list(map(dataclasses.asdict, cells)),
                "present_sources": manifest.sources.get(self._project, {}),
            }
            if any(manifest.sources.keys()):
                stored["projects"] = manifest.sources
            if combined:
                stored["combined"] = list(map(dataclasses.asdict, combined))
            try:
                write_json(self.folder / MANIFEST_NAME, stored)
            except OSError:
                self._unsaved.touch()
                raise
            remove_recognised(self._unsaved, Path.is_file)
            kept = {each.path for each in (*cells, *combined)}
            for each in before:
                if each.path not in kept:
                    remove_listed(self.folder, each.path, each.sha256)


def _is_combined(entry: Entry) -> bool:
    return isinstance(entry, CombinedEntry)


def _has_build_record(wheel: Path) -> bool:
    try:
        with zipfile.ZipFile(wheel) as archive:
            return any(name.endswith(f".dist-info/{RECORD_NAME}") for name in archive.namelist())
    except (OSError, zipfile.BadZipFile):
        return False
