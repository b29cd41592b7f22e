"""Which of a release's sources were compiled the plain way, or checked against that compile."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from kernelwright.arch.sets import ArchSet
from kernelwright.cell import Cell
from kernelwright.launcher.events import Compile
from kernelwright.launcher.prefix_map import PrefixMap
from kernelwright.project.planning import CompanionCell
from kernelwright.release.parts import BuiltWheel, CheckedCell

#: How a source was compiled. "checked" is the fast way, found equal to the plain way.
PLAIN, FAST, CHECKED = "plain", "fast", "checked"

#: A source that is compiled several times counts as the first of these that applies.
_LEAST_SAFE_FIRST = (FAST, CHECKED, PLAIN)
#: Folders that have another name in each build: those in TMPDIR, Python's and CMake's.
_RANDOM_FOLDER = re.compile(
    r"(?<=^/build/work/tmp/)[^/]+|(?<=/)tmp[a-z0-9_]{8}(?=/)|(?<=/TryCompile-)\w+"
)


def compile_modes(compiles: Iterable[Compile], names: PrefixMap) -> dict[str, str]:
    """Return how each source was compiled, by a name that is the same on every machine."""
    modes: dict[str, str] = {}
    for event in compiles:
        if event.status:
            continue
        fast_mode = CHECKED if event.checked else FAST
        mode = PLAIN if event.plain else fast_mode
        for source in event.sources:
            fixed = os.path.normpath(names.fixed(source))
            name = _RANDOM_FOLDER.sub("*", fixed).removeprefix("/build/project/")
            modes[name] = min(mode, modes.get(name, mode), key=_LEAST_SAFE_FIRST.index)
    return dict(sorted(modes.items()))


def setting_of(cell: Cell) -> str:
    """Return a name that cells share if they differ only in Python and archs.

    One self-check serves all the cells of one such name.
    """
    words = [f"torch {cell.torch.version}", f"CUDA {cell.cuda}", cell.backend, *cell.platform.tags]
    if isinstance(cell, CompanionCell):
        words.append(cell.folder)
    return ", ".join(words)


def archs_to_try(cell: Cell) -> Iterator[ArchSet]:
    """Yield the arch sets to self-check a cell with: its newest arch, its oldest, then all.

    One arch is quickest, but some sources are compiled only for some archs.
    """
    archs = sorted(cell.archs.sass or cell.archs.ptx)
    yield from dict.fromkeys([cell.archs.only(archs[-1:]), cell.archs.only(archs[:1]), cell.archs])


def unchecked_sources(cell: Cell, built: BuiltWheel, checks: Sequence[CheckedCell]) -> list[str]:
    """Return the sources of a wheel that still need the self-check."""
    return [each["file"] for each in source_records(cell, built, checks) if each["how"] == FAST]


def source_records(
    cell: Cell, built: BuiltWheel, checks: Sequence[CheckedCell]
) -> list[dict[str, Any]]:
    """Say for each source of a wheel whether it is plain, or where it was checked."""
    torch = built.record["torch"]
    usable = [each for each in checks if (each.setting, each.torch) == (setting_of(cell), torch)]
    records = []
    for file, mode in (built.sources or {}).items():
        record: dict[str, Any] = {"file": file, "torch": torch, "how": mode}
        check = next((each for each in usable if file in each.sources), None)
        if mode == CHECKED:  # The build itself ran with the self-check on.
            record["checked_in"] = {"cell": built.cell, "archs": built.record["archs"]}
        elif mode == FAST and check:
            record |= {"how": CHECKED, "checked_in": {"cell": check.cell, "archs": check.archs}}
        records.append(record)
    return records
