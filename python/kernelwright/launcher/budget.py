"""One budget of cores and memory for all compiler processes of this user on this machine.

A running step holds a lock on a slot file that states its claim. The kernel drops the lock when
the process ends, however it ends. No build ever waits for another's lock, only for room, so even a
suspended one leaves the others a core.
"""

import contextlib
import fcntl
import itertools
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

from kernelwright.files import PATIENCE_SECONDS, digest, locked, try_lock
from kernelwright.launcher.journal import Journal

_POLL_SECONDS = 0.015


class Claim(NamedTuple):
    """An amount of cores and memory."""

    cores: int
    memory_bytes: int


class _Held(NamedTuple):
    """What a slot file says."""

    cores: int
    memory_bytes: int
    build: str
    since: float


class Budget(NamedTuple):
    """The slot files in `folder`, whose claims may add up to `total`, as one build sees them."""

    folder: Path
    total: Claim
    journal: Journal

    @contextlib.contextmanager
    def holding(self, claim: Claim) -> Iterator[None]:
        """Wait until the claim fits. One that can never fit runs when nothing else does."""
        with contextlib.ExitStack() as stack:
            # Where no slot can be written there is no budget, but builds still work.
            with contextlib.suppress(OSError):
                if any(claim):
                    stack.enter_context(self._take_if_idle(claim) or self._wait_for_slot(claim))
            yield

    @contextlib.contextmanager
    def holding_threads(self, most: int, bytes_each: int) -> Iterator[int]:
        """Make room for up to `most` further threads of a running step, and yield how many.

        If the budget is the whole machine, they need only memory: the kernel shares out the cores,
        and gives them those that come free later. Otherwise each needs a core that is idle now.
        """
        is_whole_machine = self.total.cores == len(os.sched_getaffinity(0))
        take = self._take if is_whole_machine else self._take_if_idle
        with contextlib.ExitStack() as stack:
            taken, claim = 0, Claim(int(not is_whole_machine), bytes_each)
            with contextlib.suppress(OSError):
                while taken < most and (slot := take(claim)):
                    stack.enter_context(slot)
                    taken += 1
            yield taken

    def room_for(self, bytes_per_core: int) -> int:
        """Return how many cores nobody is using or waiting for, each with this much memory."""
        if self._is_wanted():
            return 0
        held = self._held()
        cores = self.total.cores - sum(each.cores for each in held)
        memory = self.total.memory_bytes - sum(each.memory_bytes for each in held)
        return max(0, min(cores, memory // max(bytes_per_core, 1)))

    def _is_wanted(self) -> bool:
        return any(_content_if_held(each) is not None for each in self.folder.glob("queue-*"))

    def _take_if_idle(self, claim: Claim) -> IO[bytes] | None:
        return None if self._is_wanted() else self._take(claim)

    def _wait_for_slot(self, claim: Claim) -> IO[bytes]:
        """Wait in this build's queue, of which only the head polls."""
        queue = self.folder / f"queue-{digest(self.journal.build)[:16]}"
        with locked(queue, transient=True, on_long_wait=lambda own_step: None):
            tell_at = time.monotonic() + PATIENCE_SECONDS
            while (slot := self._take(claim)) is None:
                if time.monotonic() >= tell_at:
                    tell_at = float("inf")
                    for build in {each.build for each in self._held()}:
                        self.journal.note_wait(build)
                time.sleep(_POLL_SECONDS)
        return slot

    def _take(self, claim: Claim) -> IO[bytes] | None:
        """Lock a slot for the claim, or return None if it doesn't fit beside the held ones."""
        if not self._fits(claim, self._held()):
            return None
        self.folder.mkdir(exist_ok=True)
        for number in itertools.count():
            with contextlib.ExitStack() as stack:
                path = self.folder / f"slot-{number}"
                slot = stack.enter_context(path.open("ab", buffering=0))
                if not try_lock(slot):
                    continue
                slot.truncate(0)
                slot.write(json.dumps([*claim, self.journal.build, time.time()]).encode())
                # Of two steps that claim at once, at least one now sees the other.
                if self._fits(claim, self._held(but=path)):
                    stack.pop_all()
                    return slot
            break
        return None

    def _fits(self, claim: Claim, held: list[_Held]) -> bool:
        """Tell whether the claim fits. The long steps of others never keep a build from a core."""
        cores = claim.cores + sum(each.cores for each in held)
        memory = claim.memory_bytes + sum(each.memory_bytes for each in held)
        if all(each.build != self.journal.build for each in held):
            long_ago = time.time() - PATIENCE_SECONDS
            cores -= sum(each.cores for each in held if each.since <= long_ago)
        return not held or (cores <= self.total.cores and memory <= self.total.memory_bytes)

    def _held(self, but: Path | None = None) -> list[_Held]:
        held = []
        for path in self.folder.glob("slot-*"):
            if path != but and (content := _content_if_held(path)):
                with contextlib.suppress(ValueError, TypeError):  # It is being written.
                    held.append(_Held(*json.loads(content)))
        return held


def _content_if_held(path: Path) -> bytes | None:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
        return None if try_lock(file, fcntl.LOCK_SH) else file.read()
    return None
