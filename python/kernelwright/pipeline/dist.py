"""The output folder: a channel for each variant, the logs, and the manifest of verified wheels."""

from __future__ import annotations

import contextlib
import dataclasses
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelwright.errors import InputError
from kernelwright.files import locked, read_json, replacing, sha256_of, write_atomically, write_json
from kernelwright.record import BuildRecord
from kernelwright.versions import Release

MANIFEST_NAME = "manifest.json"
MANIFEST_FORMAT = 1


@dataclass(frozen=True)
class Entry:
    """One cell's wheel."""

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


class Dist:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()

    def prepare(self) -> None:
        try:
            if not self.folder.is_dir():
                self.folder.mkdir(parents=True, exist_ok=True)
                write_atomically(self.folder / ".gitignore", "*\n")
            (self.folder / "logs").mkdir(exist_ok=True)
        except OSError as error:
            raise InputError(
                f"Wheels can't be written to {self.folder}: {error.strerror}."
            ) from None
        self.entries()

    def log_of(self, cell_id: str, suffix: str = ".log") -> Path:
        return self.folder / "logs" / f"{cell_id}{suffix}"

    def entries(self) -> dict[str, Entry]:
        """By cell id."""
        path = self.folder / MANIFEST_NAME
        if not path.exists():
            return {}
        try:
            stored = read_json(path)
            if stored["format"] > MANIFEST_FORMAT:
                raise InputError(f"{path} is from a newer kernelwright.", "Upgrade this one.")
            return {each["cell"]: Entry(**each) for each in stored["wheels"]}
        except (KeyError, TypeError):
            raise InputError(
                f"{path} is not a manifest of kernelwright's.",
                "Move it away, or choose another --out.",
            ) from None

    def intact(self, cell_id: str) -> Entry | None:
        entry = self.entries().get(cell_id)
        with contextlib.suppress(OSError):
            if entry and sha256_of(self.folder / entry.path) == entry.sha256:
                return entry
        return None

    def publish(self, wheel: Path, record: BuildRecord, archs: str, sources: str) -> Entry:
        path, facts = f"{record.label}/{wheel.name}", (sha256_of(wheel), wheel.stat().st_size)
        entry = Entry(record.cell, path, *facts, archs, sources, record.to_dict())
        with self._editing() as entries:
            # Cells for several Pythons can give one abi3 wheel. The oldest Python's build is kept.
            twins = [
                each for each in entries.values() if each.path == path and each.cell != entry.cell
            ]
            older = [
                each
                for each in twins
                if each.sources == sources
                and Release.of(each.record["python"]) < Release.of(record.python)
                and self.intact(each.cell)
            ]
            if older:
                entry = dataclasses.replace(older[0], cell=entry.cell)
            else:
                with replacing(self.folder / path) as scratch:
                    shutil.copyfile(wheel, scratch)
            for each in (*twins, entry):
                entries[each.cell] = dataclasses.replace(entry, cell=each.cell)
        return entry

    def withdraw(self, cell_id: str) -> None:
        """A cell that failed leaves no wheel of earlier sources to be taken for its own."""
        with self._editing() as entries:
            entries.pop(cell_id, None)

    @contextlib.contextmanager
    def _editing(self) -> Iterator[dict[str, Entry]]:
        with locked(self.folder / "logs/manifest.lock"):
            entries = self.entries()
            before = dict(entries)
            yield entries
            if entries == before:
                return
            wheels = [dataclasses.asdict(entries[cell]) for cell in sorted(entries)]
            write_json(self.folder / MANIFEST_NAME, {"format": MANIFEST_FORMAT, "wheels": wheels})
            kept = {each.path for each in entries.values()}
            for each in before.values():
                self._remove_unless(each, kept)

    def _remove_unless(self, entry: Entry, kept: set[str]) -> None:
        wheel = self.folder / entry.path
        with contextlib.suppress(OSError):
            if (
                entry.path not in kept
                and ".." not in wheel.parts
                and sha256_of(wheel) == entry.sha256
            ):
                wheel.unlink()
