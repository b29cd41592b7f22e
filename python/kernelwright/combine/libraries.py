"""Store each build's libraries beside their loaders, with equal ones and equal fatbins once."""

from __future__ import annotations

import contextlib
import posixpath
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from kernelwright.binary.fatbin import FATBINS
from kernelwright.binary.tables import read_sections, read_symbols
from kernelwright.combine.cell_wheels import CellWheel
from kernelwright.combine.device_code import (
    SPARE_SYMBOL,
    EditedLibrary,
    Fatbin,
    UnusualLibraryError,
    movable_fatbins,
    move_out,
)
from kernelwright.combine.layout import Edits, Stored
from kernelwright.errors import WrongWheelError
from kernelwright.files import digest
from kernelwright.reporting import say

_STRONG, _THREAD_LOCAL = 1, 6
_ALIGNMENT = 64


class _Version(NamedTuple):
    """One of a library's distinct versions, with the first build that has it."""

    cell: CellWheel
    member: str

    @property
    def path(self) -> Path:
        return self.cell.libraries[self.member].path


@dataclass
class StoredLibraries:
    #: What each cell's build lists, in the order of the cells.
    by_cell: list[dict[str, Stored]] = field(default_factory=list)
    #: The content of each new member.
    files: dict[str, Path] = field(default_factory=dict)
    #: The shared fatbins, one after another, and the symbol that is to mark their start.
    kernels: Path | None = None
    kernels_symbol: str = ""


def needing_loaders(cells: Sequence[CellWheel], also: Collection[str]) -> set[str]:
    """Return the libraries that differ or call torch's C++, and those that link one of them."""
    chosen = set(also)
    for cell in cells:
        chosen |= cell.tied_to_torch & cell.libraries.keys()
        for member, checksum in cell.checksums.items():
            if any(other.checksums.get(member, checksum) != checksum for other in cells):
                chosen.add(member)
    linking = {
        member
        for cell in cells
        for member in cell.libraries
        if chosen.intersection(cell.dependencies[member])
    }
    return chosen | linking


def forwarded_symbols(cells: Sequence[CellWheel], member: str) -> set[str]:
    """Return what a loader offers: the exports of its library and of those that it links.

    Instances of templates and inline functions are left out, unless another library needs them.
    """
    names = set()
    for cell in cells:
        if member not in cell.libraries:
            continue
        needed = {name for elf in cell.libraries.values() for name in elf.undefined}
        for each in {member, *cell.dependencies[member]} & cell.libraries.keys():
            with cell.libraries[each].path.open("rb") as file:
                for symbol in read_symbols(file, read_sections(file), ".dynsym"):
                    is_export = symbol.defined and symbol.binding and symbol.type != _THREAD_LOCAL
                    is_inline = symbol.binding != _STRONG and symbol.name.startswith("_Z")
                    if is_export and (not is_inline or symbol.name in needed):
                        names.add(symbol.name)
    return names


def store_libraries(
    cells: Sequence[CellWheel], members: Collection[str], folder: Path
) -> StoredLibraries:
    names, versions = _name_versions(cells, members)
    fatbins = _fatbins_worth_sharing(versions)
    # The symbol is global in the process, so it is named by all that decides the kernels' places.
    checksums = [cell.checksums.get(member, "") for cell in cells for member in sorted(members)]
    symbol = f"__kw_{digest(cells[0].stem, *checksums)}"[: len(SPARE_SYMBOL)]
    kernels = SharedKernels(folder / "kernels", [set(each.values()) for each in names])

    result, edits = StoredLibraries(), {}
    for index, (file, version) in enumerate(versions.items()):
        own_names = names[cells.index(version.cell)]
        library = _linked_to_own_build(version, own_names)
        edits[file] = Edits(library.patches)
        if file in fatbins:
            try:
                with kernels.adding(file, version.path, fatbins[file]) as places:
                    edits[file] = move_out(library, fatbins[file], places, symbol)
            except UnusualLibraryError as reason:
                _say_kept_whole(version, reason)
                library = _linked_to_own_build(version, own_names)
                edits[file] = Edits(library.patches)
        result.files[file] = folder / f"library-{index}"
        result.files[file].write_bytes(library.data)

    for cell, files in zip(cells, names, strict=True):
        listed = {
            name: Stored(file, cell.checksums[name], edits[file]) for name, file in files.items()
        }
        result.by_cell.append(listed)
    if kernels.path.exists():
        result.kernels, result.kernels_symbol = kernels.path, symbol
    return result


def _name_versions(
    cells: Sequence[CellWheel], members: Collection[str]
) -> tuple[list[dict[str, str]], dict[str, _Version]]:
    """Return where each cell's libraries are stored, and what each of those files holds."""
    linked = {name for cell in cells for found in cell.dependencies.values() for name in found}
    by_content: dict[str, str] = {}
    names, versions = [], {}
    for cell in cells:
        files = {}
        for member in sorted(cell.libraries.keys() & members):
            loaded = [member, *cell.dependencies[member]]
            content = digest(cell.stem, member, *(cell.checksums.get(each, "") for each in loaded))
            if content not in by_content:
                file = _stored_name(member, cell.record.label, content, member in linked)
                if file in versions or file in cell.members:
                    raise WrongWheelError(
                        f"Two files would be stored as {file}.", f"Rename {member}."
                    )
                by_content[content], versions[file] = file, _Version(cell, member)
            files[member] = by_content[content]
        names.append(files)
    return names, versions


def _stored_name(member: str, label: str, content: str, is_linked: bool) -> str:
    """A name in the library's own folder, so that $ORIGIN holds, which no glob for it matches."""
    folder, name = posixpath.split(member)
    if is_linked:
        # Those that link it get the new name in the place of the old, so it has the same length.
        length = len(name.encode())
        return posixpath.join(folder, f".{content}".ljust(length, "0")[:length])
    return posixpath.join(folder, f".{label}.{name.replace('.', '-')}.build")


def _linked_to_own_build(version: _Version, files: dict[str, str]) -> EditedLibrary:
    """Open a library, and has it link the stored libraries of its build, not their loaders."""
    linked = [each for each in version.cell.dependencies[version.member] if each in files]
    new_names = {posixpath.basename(each): posixpath.basename(files[each]) for each in linked}
    try:
        if len(new_names) < len(linked):
            raise UnusualLibraryError("the wheel has two libraries of a name that it links")
        library = EditedLibrary(version.path)
        library.change_needed(new_names)
    except UnusualLibraryError as reason:
        raise WrongWheelError(
            f"{version.member} of {version.cell.record.cell} can't be combined: {reason}.",
            code="not-combinable",
        ) from None
    return library


def _fatbins_worth_sharing(versions: dict[str, _Version]) -> dict[str, list[Fatbin]]:
    """Return the fatbins of each library that has one in common with another."""
    found = {}
    for file, version in versions.items():
        if any(each.name == FATBINS for each in version.cell.libraries[version.member].sections):
            try:
                found[file] = movable_fatbins(EditedLibrary(version.path))
            except UnusualLibraryError as reason:
                _say_kept_whole(version, reason)
    holders = Counter(sha for own in found.values() for sha in {each.sha256 for each in own})
    return {
        file: own for file, own in found.items() if any(holders[each.sha256] > 1 for each in own)
    }


def _say_kept_whole(version: _Version, reason: Exception) -> None:
    say(f"{version.member} of {version.cell.record.cell} keeps its device code, as {reason}")


class _Copy(NamedTuple):
    place: int
    #: The libraries that point at it.
    users: frozenset[str]


class SharedKernels:
    """No two wrappers of one build share a copy, so CUDA sees what it did in the cell's wheel."""

    def __init__(self, path: Path, builds: Sequence[Collection[str]]) -> None:
        """Each of `builds` lists libraries that may be in a process together."""
        self.path = path
        self._builds = builds
        self._copies: dict[str, list[_Copy]] = {}
        self._size = 0

    @contextlib.contextmanager
    def adding(self, name: str, library: Path, fatbins: Sequence[Fatbin]) -> Iterator[list[int]]:
        """Yield the place of each fatbin. They are added only if the block ends with no error."""
        neighbours = {each for build in self._builds if name in build for each in build}
        copies = {sha256: list(found) for sha256, found in self._copies.items()}
        size, places, new = self._size, [], []
        for fatbin in fatbins:
            equal = copies.setdefault(fatbin.sha256, [])
            free = next((each for each in equal if each.users.isdisjoint(neighbours)), None)
            if free is None:
                free = _Copy(size + -size % _ALIGNMENT, frozenset())
                size = free.place + fatbin.size
                new.append((fatbin, free.place))
                equal.append(free)
            equal[equal.index(free)] = free._replace(users=free.users | {name})
            places.append(free.place)
        yield places
        with library.open("rb") as source, self.path.open("ab") as target:
            for fatbin, place in new:
                source.seek(fatbin.offset)
                target.write(bytes(place - target.tell()) + source.read(fatbin.size))
        self._copies, self._size = copies, size
