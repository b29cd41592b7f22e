"""Find the files that the cells' wheels disagree on, and settle them as the project says."""

from __future__ import annotations

import fnmatch
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kernelwright.binary.elf import MODULE_ENTRIES
from kernelwright.combine.cell_wheel import CellWheel
from kernelwright.errors import ConfigError
from kernelwright.record import RECORD_NAME
from kernelwright.wheel.archive import Member, record_hash

_FILES_SHOWN = 20


class Settled(NamedTuple):
    #: Every member that is not a library.
    files: dict[str, Member]
    libraries: set[str]
    #: The libraries that a project may load itself, although some builds lack them.
    partial: set[str]


def settle(cells: Sequence[CellWheel], choices: Mapping[str, str]) -> Settled:
    """`cells` has the oldest torch first, and `choices` is the `combine-files` setting."""
    settled, conflicts = Settled({}, set(), set()), {}
    written_anew = {f"{cells[0].stem}.dist-info/{name}" for name in ("RECORD", RECORD_NAME)}
    for name in sorted({name for cell in cells for name in cell.members} - written_anew):
        holders = [cell for cell in cells if name in cell.members]
        is_library = all(name in cell.libraries for cell in holders)
        conflict = _conflict(name, cells, holders, is_library)
        choice = _choice_for(name, choices) if conflict else "newest"
        if choice is None:
            conflicts[name] = conflict
        elif choice == "omit":
            continue
        elif is_library:
            settled.libraries.add(name)
            if conflict:
                settled.partial.add(name)
        else:
            settled.files[name] = holders[0 if choice == "oldest" else -1].members[name]
    if conflicts:
        raise _refusal(conflicts)
    return settled


def _conflict(
    name: str, cells: Sequence[CellWheel], holders: Sequence[CellWheel], is_library: bool
) -> str:
    """Says how the cells disagree on a member. Empty if they don't, or if a loader settles it."""
    # A library that is only there to be linked, such as a bundled one, harms no other build.
    is_harmless = is_library and all(_is_only_linked(name, cell) for cell in holders)
    if len(holders) < len(cells) and not is_harmless:
        return f"missing from {_labels([cell for cell in cells if cell not in holders])}"
    if is_library:
        return ""
    by_content: dict[str, list[CellWheel]] = {}
    for cell in holders:
        by_content.setdefault(record_hash(cell.members[name].chunks()), []).append(cell)
    if len(by_content) > 1:
        return f"differs between {' and '.join(map(_labels, by_content.values()))}"
    return ""


def _is_only_linked(library: str, cell: CellWheel) -> bool:
    is_module = any(
        symbol.startswith(MODULE_ENTRIES) for symbol in cell.libraries[library].exported
    )
    return not is_module and any(library in linked for linked in cell.dependencies.values())


def _choice_for(name: str, choices: Mapping[str, str]) -> str | None:
    matching = (choice for glob, choice in choices.items() if fnmatch.fnmatchcase(name, glob))
    return choices.get(name) or next(matching, None)


def _labels(cells: Sequence[CellWheel]) -> str:
    return ", ".join(cell.record.label for cell in cells)


def _refusal(conflicts: dict[str, str]) -> ConfigError:
    lines = [f"  {name}: {how}" for name, how in conflicts.items()][:_FILES_SHOWN]
    if len(conflicts) > _FILES_SHOWN:
        lines.append(f"  and {len(conflicts) - _FILES_SHOWN} more")
    return ConfigError(
        "\n".join(["The wheels can't be combined, as they differ in these files:", *lines]),
        'Make them equal, or say for each whether to take the "newest" or "oldest" torch\'s, or '
        f'to "omit" it:\n  combine-files = {{ "{next(iter(conflicts))}" = "newest" }}',
    )
