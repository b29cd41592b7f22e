"""Tell the user when a suspended build holds what this one needs.

The launchers that wait can't say so, as ninja holds their output back until they end.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from pathlib import Path

from kernelwright.launcher.budget import budget_folder
from kernelwright.launcher.cache.store import Store
from kernelwright.process_table import all_processes, describe, locked_files
from kernelwright.reporting import reporting_here, say

_LOOK_EVERY_SECONDS = 3.0


@contextlib.contextmanager
def naming_suspended_builds(cache_dir: Path) -> Iterator[None]:
    """While the block runs, name each suspended process that holds cores or a cache entry."""
    folders = {budget_folder().resolve(), Store(cache_dir).locks.resolve()}
    finished = threading.Event()

    def watch() -> None:
        named: set[str] = set()
        while not finished.wait(_LOOK_EVERY_SECONDS):
            for holder in sorted(_suspended_holders(folders) - named):
                say(f"Waiting for cores or cache entries held by {holder}. Resume or end it.")
                named.add(holder)

    watcher = threading.Thread(target=reporting_here(watch), daemon=True)
    watcher.start()
    try:
        yield
    finally:
        finished.set()
        watcher.join()


def _suspended_holders(folders: set[Path]) -> set[str]:
    holders = set()
    for process in all_processes():
        if process.is_suspended and any(path.parent in folders for path in locked_files(process)):
            holders.add(describe(process))
    return holders
