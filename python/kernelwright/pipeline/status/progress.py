"""How far a cell has come, as a value that its build updates and a display reads."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field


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

    def enter(self, phase: str) -> None:
        """Begin the next phase, with nothing counted yet."""
        self.phase, self.done, self.total = phase, 0, 0

    def amount(self) -> str:
        """Return how much of the phase is done, such as "7 of 31 sources", if that is known."""
        if self.total:
            return f"{self.done} of {self.total} {self.unit}"
        return f"{self.done} done" if self.done else ""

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
