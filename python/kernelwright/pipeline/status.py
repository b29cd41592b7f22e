"""What a running cell tells people: its progress, its log, and the sources that are done."""

import contextlib
import os
import re
import threading
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from kernelwright.launcher.events import Compile, Planned, Started, Waiting
from kernelwright.launcher.journal import Journal
from kernelwright.reporting import reporting_here, say, write_line
from kernelwright.text import with_set_options

#: CI services end a job that is silent for some minutes, and people wonder sooner.
QUIET_SECONDS = 60.0
#: A build that still needs more than this counts as long.
_LONG_SECONDS = 15 * 60
_NINJA_STATUS = re.compile(r"\[(\d+)/(\d+)\] ")


@dataclass
class Progress:
    """The present state of one cell's build."""

    cell_id: str
    phase: str = "preparing"
    done: int = 0
    #: 0 while it is not known.
    total: int = 0
    #: What `done` and `total` count.
    unit: str = "sources"
    started: float = field(default_factory=time.monotonic)
    #: None while it can't be told.
    seconds_left: float | None = None

    def enter(self, phase: str) -> None:
        """Begin the next phase, with nothing counted yet."""
        self.phase, self.done, self.total, self.seconds_left = phase, 0, 0, None

    def amount(self) -> str:
        """Return how much of the phase is done, such as "7 of 31 sources", if that is known."""
        if self.total:
            return f"{self.done} of {self.total} {self.unit}"
        return f"{self.done} done" if self.done else ""

    def estimate(self) -> str:
        """Return how long the phase will still take, if that is known and a minute or more."""
        minutes = round((self.seconds_left or 0) / 60)
        return f"about {minutes} min left" if minutes else ""

    def elapsed(self) -> str:
        """Return the time since the cell began, as minutes and seconds."""
        minutes, seconds = divmod(int(time.monotonic() - self.started), 60)
        return f"{minutes}:{seconds:02}"


#: Shows a cell's progress for as long as the block runs.
Watch = Callable[[Progress], contextlib.AbstractContextManager[None]]


@contextlib.contextmanager
def repeating(action: Callable[[], object], seconds: float) -> Iterator[None]:
    """Call `action` from another thread at this interval, while the block runs."""
    finished = threading.Event()

    def repeat() -> None:
        while not finished.wait(seconds):
            action()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


class CellLog:
    """The log of one cell. An earlier build's file is kept until the first line is written."""

    def __init__(self, cell_id: str, path: Path, verbose: bool, *, is_live: bool = False) -> None:
        """`is_live` says that a display follows `progress`, so that steps need no lines."""
        self.path = path
        self.progress = Progress(cell_id)
        self.hints: list[str] = []
        self._show, self._verbose, self._is_live = reporting_here(say), verbose, is_live
        #: Whether what is said names settings as --set options.
        self.advises_options = False
        #: This is said once, if the estimate is ever long.
        self.advice_if_long = ""
        self._started = False
        self._last_shown = time.monotonic()

    def say(self, line: str) -> None:
        """Write a line to the file, and show it."""
        if self.advises_options:
            line = with_set_options(line)
        self._write(line)
        self._show_line(line)

    def detail(self, line: str) -> None:
        """Write a line to the file, and show it only in a verbose build."""
        self._write(line)
        if self._verbose:
            self._show_line(line)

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
        amount = ", ".join(filter(None, [progress.amount(), progress.estimate()]))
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
        cores: int = 1,
    ) -> None:
        self._phase, self._cores = phase, cores
        #: When the first source was started, and how many have since come from the cache.
        self._began: float | None = None
        self._reused = 0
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
            progress.phase, self._began = self._phase, self._began or time.monotonic()
            progress.seconds_left = self._seconds_left(time.monotonic() - self._began)
        if self._log.advice_if_long and (progress.seconds_left or 0) > _LONG_SECONDS:
            self._log.say(self._log.advice_if_long)
            self._log.advice_if_long = ""

    def _seconds_left(self, spent: float) -> float | None:
        """Extend the pace so far. The sources that are being compiled count as half done."""
        progress = self._log.progress
        compiled, left = progress.done - self._reused, progress.total - progress.done
        if compiled <= 0 or left <= 0:
            return None
        under_way = min(self._cores, left) / 2
        return spent * (left - under_way) / (compiled + under_way)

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
        self._reused += len(sources) if event.how == "cached" else 0
        verb = "Reused" if event.how == "cached" else "Compiled"
        verb = "Checked" if event.checked else verb
        count = f" ({self._compiled} of {self._total(planned)})" if planned else ""
        estimate = self._log.progress.estimate()
        self._log.step(f"{verb} {names}{count}" + (f", {estimate}" if estimate else ""))
        if event.checked:
            self._log.say(f"{names}: {event.checked}")
