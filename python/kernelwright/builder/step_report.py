"""Where a build's time and memory went: as a table, and as a trace that Perfetto opens."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

from kernelwright.launcher.events import Step
from kernelwright.text import size_text, table_text


def steps_table(steps: Sequence[Step]) -> str:
    """Return a table of time and peak memory for each source, arch and step."""
    groups: dict[tuple[str, str, str], list[Step]] = collections.defaultdict(list)
    for step in sorted(steps, key=lambda each: (each.source, each.start)):
        groups[_short(step.source), step.arch, step.step].append(step)
    rows = [[*key, *_figures(group)] for key, group in groups.items()]
    return table_text(
        ["source", "arch", "step", "time", "peak"], [*rows, ["all", "", "", *_figures(steps)]]
    )


def trace(steps: Sequence[Step]) -> dict[str, Any]:
    """Return the steps in the Trace Event format, with a lane for each core in use."""
    ran = sorted((step for step in steps if not step.cached), key=lambda each: each.start)
    free_at: list[float] = []
    events = []
    for step in ran:
        lane = next((i for i, end in enumerate(free_at) if end <= step.start), len(free_at))
        free_at[lane : lane + 1] = [step.start + step.seconds]
        words = (step.step, step.arch, _short(step.source))
        events.append(
            {
                "name": " ".join(filter(None, words)),
                "cat": step.step,
                "ph": "X",
                "pid": 1,
                "tid": lane + 1,
                "ts": round((step.start - ran[0].start) * 1e6),
                "dur": int(step.seconds * 1e6),
                "args": {"peak_bytes": step.peak_bytes},
            }
        )
    return {"traceEvents": events, "displayTimeUnit": "ms"}


def _figures(steps: Sequence[Step]) -> list[str]:
    if all(step.cached for step in steps):
        return ["cached", ""]
    peak = max(step.peak_bytes for step in steps)
    return [f"{sum(step.seconds for step in steps):.1f} s", size_text(peak) if peak else ""]


def _short(source: str) -> str:
    return source.removeprefix("/build/project/")
