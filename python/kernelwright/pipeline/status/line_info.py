"""Tell when a project's `-lineinfo` costs it much time or size."""

from __future__ import annotations

from kernelwright.launcher.events import Cubins, Unshared
from kernelwright.launcher.journal import Journal

#: Below this much device code, no share of it is worth a word.
_NOTABLE_BYTES = 1 << 20
_NOTABLE_SHARE = 0.25
_CURE = 'Unless you profile these wheels, set drop-flags = ["-lineinfo"].'


def line_info_hints(journal: Journal) -> list[str]:
    """Return what the summary should say about line information in this build, if anything."""
    costs = []
    if journal.events(Unshared):
        costs.append("kept the cell from reusing kernels that were already compiled")

    # A self-check compiles a source again, and the first compile is the one that ships.
    by_source = {event.source: event for event in reversed(journal.events(Cubins))}
    all_bytes = sum(event.all_bytes for event in by_source.values())
    line_bytes = sum(event.line_info_bytes for event in by_source.values())
    if all_bytes >= _NOTABLE_BYTES and line_bytes > _NOTABLE_SHARE * all_bytes:
        costs.append(f"takes {line_bytes / all_bytes:.0%} of the device code that was compiled")
    return [f"-lineinfo {cost}. {_CURE}" for cost in costs]
