"""One budget of cores and memory for all compiler processes of this user on this machine.

A running step holds a lock on a slot file that states its claim. The kernel drops the lock when
the process ends, however it ends, so nothing is ever left to clean up.
"""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from kernelwright.files import locked

_POLL_SECONDS = 0.015


class Claim(NamedTuple):
    cores: int
    memory_bytes: int


class Budget(NamedTuple):
    folder: Path
    total: Claim

    @contextlib.contextmanager
    def holding(self, claim: Claim) -> Iterator[None]:
        """Waits until the claim fits. One that can never fit runs when nothing else does."""
        if not any(claim):
            yield
            return
        with locked(self.folder / "queue"):  # only the head of the queue polls
            while (slot := self._take(claim)) is None:
                time.sleep(_POLL_SECONDS)
        with slot:
            yield

    def _take(self, claim: Claim) -> IO[str] | None:
        held, free = self._survey()
        cores, memory = (sum(column) for column in zip(claim, *held, strict=True))
        if held and (cores > self.total.cores or memory > self.total.memory_bytes):
            return None
        slot = free.open("w")
        with contextlib.suppress(OSError):
            fcntl.flock(slot, fcntl.LOCK_EX)
        print(*claim, file=slot, flush=True)
        return slot

    def _survey(self) -> tuple[list[Claim], Path]:
        held, free = [], []
        for number in itertools.count():
            path = self.folder / f"slot-{number}"
            if not path.exists():
                break
            with path.open() as slot:
                try:
                    fcntl.flock(slot, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    held.append(Claim(*map(int, slot.read().split())))
                    continue
                except OSError:
                    pass  # without locks there is no budget, but builds still work
            free.append(path)
        return held, (free or [path])[0]
