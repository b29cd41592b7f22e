"""A cell's log: everything goes to its file, and what people need is shown as well."""

from __future__ import annotations

import time
from pathlib import Path

from kernelwright.pipeline.status.progress import Progress
from kernelwright.reporting import reporting_here, say, write_line

#: CI services end a job that is silent for some minutes, and people wonder sooner.
QUIET_SECONDS = 60.0


class CellLog:
    """The log of one cell. An earlier build's file is kept until the first line is written."""

    def __init__(self, cell_id: str, path: Path, verbose: bool, *, is_live: bool = False) -> None:
        """`is_live` says that a display follows `progress`, so that steps need no lines."""
        self.path = path
        self.progress = Progress(cell_id)
        self.hints: list[str] = []
        self._show, self._verbose, self._is_live = reporting_here(say), verbose, is_live
        self._started = False
        self._last_shown = time.monotonic()

    def say(self, line: str) -> None:
        """Write a line to the file, and show it."""
        self._write(line)
        self._show_line(line)

    def detail(self, line: str) -> None:
        """Write a line to the file, and show it only in a verbose build."""
        (self.say if self._verbose else self._write)(line)

    def step(self, line: str) -> None:
        """Write a line about progress to the file, and show it unless a live display does."""
        (self._write if self._is_live else self.say)(line)

    def hint(self, text: str) -> None:
        """Write advice to the file, and keep it for the summary."""
        self._write(text)
        self.hints.append(text)

    def give_sign_of_life(self) -> None:
        """Show how far the cell has come, if it has long been silent."""
        progress = self.progress
        amount = progress.amount()
        if time.monotonic() - self._last_shown >= QUIET_SECONDS:
            line = f"Still {progress.phase} after {progress.elapsed()}"
            self._show_line(f"{line}: {amount}" if amount else line)

    def _show_line(self, line: str) -> None:
        self._last_shown = time.monotonic()
        self._show(f"[{self.progress.cell_id}] {line}")

    def _write(self, line: str) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        mode, self._started = "a" if self._started else "w", True
        with self.path.open(mode, encoding="utf-8") as file:
            write_line(line, file)
