"""One copy of a project's files for a whole run, so that all of its cells build the same ones."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import threading
from pathlib import Path

from kernelwright.environment import Environment
from kernelwright.errors import BuildError
from kernelwright.files import digest, locked
from kernelwright.ownership import CELL_FOLDER
from kernelwright.project.checkout.snapshot import Snapshot


class FrozenFiles:
    """Copies a snapshot's files when the first cell needs them. Later edits reach no cell."""

    def __init__(self, snapshot: Snapshot, env: Environment, cleanup: contextlib.ExitStack) -> None:
        self.snapshot, self._env, self._cleanup = snapshot, env, cleanup
        self._lock = threading.Lock()
        self._copy: Path | None = None
        self._marks: dict[str, tuple[int, int]] = {}

    def for_a_cell(self) -> Snapshot:
        """Return the snapshot, set to take its files from the run's copy."""
        with self._lock:
            if self._copy is None:
                self._copy = self._freeze()
                self._marks = self._marks_in(self._copy)
        return dataclasses.replace(self.snapshot, frozen=self._copy)

    def require_intact(self) -> None:
        """Refuse to go on if a build has changed one of the files that cells share."""
        now = self._marks_in(self._copy) if self._copy else {}
        for name, mark in self._marks.items():
            if now.get(name) != mark:
                raise BuildError(
                    f"A build wrote into {name}, of which the cells share one copy.",
                    "Have git track it or ignore it, or list it under `copy`.",
                )

    def _freeze(self) -> Path:
        name = f"sources-{digest(str(self.snapshot.project), str(os.getpid()))[:10]}"
        folder = self._env.cache_dir.resolve() / "work" / name
        self._cleanup.enter_context(locked(folder.with_name(f"{name}.lock")))
        CELL_FOLDER.renew(folder)
        self._cleanup.callback(CELL_FOLDER.remove, folder)
        self.snapshot.copy_files(folder / "source")
        return folder / "source"

    def _marks_in(self, copy: Path) -> dict[str, tuple[int, int]]:
        marks = {}
        for name in self.snapshot.bulk:
            with contextlib.suppress(FileNotFoundError):
                found = os.lstat(copy / name)
                marks[name] = (found.st_size, found.st_mtime_ns)
        return marks
