"""What a run tells at its end: each cell's steps, and a summary of all cells.

Cells leave their rows of the summary in files, as a run can span processes.
"""

import collections
import contextlib
import shlex
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kernelwright.files import read_json, write_json
from kernelwright.launcher.events import Cubins, Step, Unshared
from kernelwright.launcher.journal import Journal
from kernelwright.ownership import remove_recognised
from kernelwright.pipeline.dist import Dist, Entry
from kernelwright.platforms import Platform, platform_in
from kernelwright.project.combined_wheels import CHANNEL
from kernelwright.text import size_text, table_text

_ROW_SUFFIX = ".result.json"
_WIDTH = 79
#: Below this much device code, no share of it is worth a word.
_NOTABLE_BYTES = 1 << 20
_NOTABLE_SHARE = 0.25
_CURE = 'Unless you profile these wheels, set drop-flags = ["-lineinfo"].'


class _Row(NamedTuple):
    """What the summary shows of one cell. It is stored as a JSON list."""

    cell: str
    result: str = "not built"
    time: str = ""
    archs: str = ""
    size: str = ""
    #: Relative to the output folder, and empty if the cell has no wheel.
    wheel: str = ""
    hints: Sequence[str] = ()


def keep_row(
    dist: Dist,
    cell_id: str,
    seconds: float,
    entry: Entry | None,
    unchanged: bool,
    hints: Sequence[str] = (),
) -> None:
    """Store a cell's row of the summary beside its log."""
    time = f"{seconds:.1f} s"
    row = _Row(cell_id, "FAILED", time)
    if entry:
        result = "unchanged" if unchanged else "verified"
        row = _Row(cell_id, result, time, entry.archs, size_text(entry.size), entry.path, hints)
    write_json(dist.log_of(cell_id, _ROW_SUFFIX), list(row))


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


def forget_row(dist: Dist, cell_id: str) -> None:
    """Delete the row that an earlier run stored for this cell."""
    remove_recognised(dist.log_of(cell_id, _ROW_SUFFIX), lambda file: _is_row(file, cell_id))


def _is_row(file: Path, cell_id: str) -> bool:
    row = read_json(file)
    return isinstance(row, list) and row[:1] == [cell_id]


def summary(dist: Dist, cell_ids: Iterable[str]) -> str:
    """Return these cells' results, their wheels, any hints, and what to do next."""
    rows = [_Row(*read_json(dist.log_of(each, _ROW_SUFFIX)) or [each]) for each in cell_ids]
    folder = dist.folder
    with contextlib.suppress(ValueError):  # It keeps its full name if it lies elsewhere.
        folder = folder.relative_to(Path.cwd())
    logs = dist.log_of("").parent.relative_to(dist.folder)
    results = [[row.cell, row.result, row.time, row.size] for row in rows]
    table = table_text(["cell", "result", "time", "size"], results)
    return "\n\n".join(
        [table, *_wheels(rows, folder), *_hints(rows), _next_step(rows, folder, logs)]
    )


def _wheels(rows: Sequence[_Row], folder: Path) -> list[str]:
    """Return a paragraph of wheels for each set of archs that was found in them."""
    by_archs: dict[str, list[str]] = {}
    for row in rows:
        if row.wheel:
            by_archs.setdefault(row.archs, []).append(f"  {folder / row.wheel}")
    paragraphs = []
    for archs, paths in by_archs.items():
        noun = "Wheel" if len(paths) == 1 else "Wheels"
        heading = f"{noun} with kernels for {archs}:" if archs else f"{noun} without kernels:"
        paragraphs.append("\n".join([heading, *paths]))
    return paragraphs


def _hints(rows: Sequence[_Row]) -> list[str]:
    """Return each hint once, with the first cell that gave it."""
    cells_of: dict[str, list[str]] = {}
    for row in rows:
        for hint in row.hints:
            cells_of.setdefault(hint, []).append(row.cell)
    paragraphs = []
    for hint, (first, *others) in cells_of.items():
        where = f"{first} and {len(others)} more" if others else first
        sentences = hint.replace(". ", ".\n").splitlines()  # A setting then stays on one line.
        lines = [line for each in sentences for line in textwrap.wrap(each, _WIDTH - 2)]
        paragraphs.append("\n  ".join([f"Hint for {where}:", *lines]))
    return paragraphs


def _next_step(rows: Sequence[_Row], folder: Path, logs: Path) -> str:
    missing = [row for row in rows if not row.wheel]
    if missing:
        return (
            f"Wheels missing: {len(missing)} of {len(rows)}. The logs are in {folder / logs}.\n"
            "Next: mend the error above, and build again. What was compiled is kept."
        )
    choice = [row for row in rows if row.wheel.startswith(f"{CHANNEL}/")] or rows
    if all(platform_in(row.wheel) not in (None, Platform.here()) for row in choice):
        return "Next: run the tests under emulation with `kernelwright test-wheels`."
    wheel = shlex.quote(str(folder / choice[0].wheel)) if len(choice) == 1 else "WHEEL"
    return (
        f"Next: test on a GPU with `kernelwright test-gpu`, or install with\n  pip install {wheel}"
    )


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
