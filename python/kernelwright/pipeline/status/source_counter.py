"""Follow a running build, to tell how many of its sources are compiled."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from pathlib import Path

from kernelwright.launcher.events import Compile, Planned, Started, Waiting
from kernelwright.launcher.journal import Journal
from kernelwright.pipeline.status.log import CellLog

_NINJA_STATUS = re.compile(r"\[(\d+)/(\d+)\] ")


class SourceCounter:
    """Keeps a cell's progress up to date, and logs each source when it is done.

    setuptools and our own builder announce their sources in the journal. CMake and meson don't, so
    there ninja's own count of steps has to do.
    """

    def __init__(
        self,
        journal: Journal,
        project: Path,
        own_files: Collection[str],
        log: CellLog,
        phase: str = "compiling",
    ) -> None:
        self._phase = phase
        self._journal, self._project, self._own_files, self._log = journal, project, own_files, log
        self._events_seen = self._compiled = 0
        self._waited_for: set[str] = set()
        self._ninja_steps: tuple[int, int] | None = None

    def read_output(self, line: str) -> None:
        """Take note of a line that the build printed."""
        if found := _NINJA_STATUS.match(line):
            self._ninja_steps = int(found[1]), int(found[2])

    def update(self) -> None:
        """Count and log what the journal has gained since the last call."""
        # A source is announced before it is compiled, so the compiles are read first.
        events = self._journal.events(Compile)
        planned = [path for each in self._journal.events(Planned) for path in each.sources]
        for event in events[self._events_seen :]:
            if event.sources and not event.status:
                self._log_compile(event, planned)
        self._events_seen = len(events)
        for holder in {each.holder for each in self._journal.events(Waiting)} - self._waited_for:
            self._waited_for.add(holder)
            self._log.say(f"Waiting for {holder}, with which this build shares the machine")

        progress = self._log.progress
        if self._ninja_steps and not planned:
            progress.unit = "steps"
            progress.done, progress.total = self._ninja_steps
        else:
            progress.unit = "sources"
            progress.done, progress.total = self._compiled, self._total(planned)
        started = {os.path.normpath(p) for it in self._journal.events(Started) for p in it.sources}
        if progress.done or progress.total or not started.isdisjoint(self._own_files):
            progress.phase = self._phase

    def _total(self, planned: list[str]) -> int:
        return max(len(planned), self._compiled) if planned else 0

    def _log_compile(self, event: Compile, planned: list[str]) -> None:
        sources = [os.path.normpath(each) for each in event.sources]
        names = ", ".join(os.path.relpath(each, self._project) for each in sources)
        reason = f" ({event.why})" if event.why else ""
        self._log.detail(f"{names}: {event.how}{reason}".replace(f"{self._project}/", ""))
        if sources[0] not in self._own_files and sources[0] not in planned:
            return  # It is a build system's probe of the compiler.
        self._compiled += len(sources)
        verb = "Reused" if event.how == "cached" else "Compiled"
        verb = "Checked" if event.checked else verb
        count = f" ({self._compiled} of {self._total(planned)})" if planned else ""
        self._log.step(f"{verb} {names}{count}")
        if event.checked:
            self._log.say(f"{names}: {event.checked}")
