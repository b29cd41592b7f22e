"""Store each build's libraries beside their loaders, with equal ones and equal fatbins once."""

import posixpath
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from kernelwright.binary.fatbin import FATBINS
from kernelwright.binary.tables import read_sections, read_symbols, section_named
from kernelwright.combine.cell_wheels import CellWheel, Settled
from kernelwright.combine.device_code import (
    SPARE_SYMBOL,
    EditedLibrary,
    Fatbin,
    UnusualLibraryError,
    movable_fatbins,
    move_out,
)
from kernelwright.combine.layout import Build, Edits, Layout, Stored
from kernelwright.combine.loader import LoaderCompiler
from kernelwright.errors import ConfigError, WrongWheelError
from kernelwright.files import digest
from kernelwright.reporting import say
from kernelwright.wheel.archive import Member, file_member

_STRONG, _THREAD_LOCAL = 1, 6
_ALIGNMENT = 64


class _Version(NamedTuple):
    """One of a library's distinct versions, with the first build that has it."""

    cell: CellWheel
    member: str


def store_libraries(
    cells: Sequence[CellWheel],
    settled: Settled,
    channel: str,
    compiler: LoaderCompiler,
    folder: Path,
) -> tuple[Layout, dict[str, Member]]:
    """Return the layout, and every library of the combined wheel."""
    chosen = _needing_loaders(cells, settled.partial) & settled.libraries
    plain = settled.libraries - chosen
    _require_no_linking_programs(cells, settled, chosen)
    names, versions = _name_versions(cells, chosen)
    # The symbol is global in the process, so it is named by all that decides the kernels' places.
    checksums = [cell.checksums.get(member, "") for cell in cells for member in sorted(chosen)]
    symbol = f"__kw_{digest(cells[0].stem, *checksums)}"[: len(SPARE_SYMBOL)]
    fatbins = _fatbins_worth_sharing(versions, symbol)
    shared = _SharedKernels(folder / "kernels", [set(each.values()) for each in names])

    files, edits = {}, {}
    for index, (file, version) in enumerate(versions.items()):
        library = _linked_to_own_build(version, names[cells.index(version.cell)])
        edits[file] = Edits(library.patches)
        if file in fatbins:
            places = [shared.add(file, library, fatbin) for fatbin in fatbins[file]]
            edits[file] = move_out(library, fatbins[file], places, symbol)
        files[file] = folder / f"library-{index}"
        files[file].write_bytes(library.data)
    kernels = None
    if fatbins:
        kernels = f"{cells[0].stem.partition('-')[0]}.libs/kernels.build"
        files[kernels] = compiler.kernels(shared.path, symbol)

    builds = []
    for cell, own in zip(cells, names, strict=True):
        stored = {
            name: Stored(file, cell.checksums[name], edits[file]) for name, file in own.items()
        }
        builds.append(Build(cell.record, stored, sorted(plain - cell.members.keys())))
    layout, archive = Layout(channel, builds, kernels), cells[0].contents.archive
    for name in sorted(chosen):
        exports = _forwarded_symbols(cells, name)
        files[name] = compiler.loader(name, exports, layout, archive.name, archive.version.public)
    members = {name: cell.members[name] for cell in cells for name in plain & cell.members.keys()}
    for name, path in files.items():
        members[name] = file_member(path)._replace(executable=True)
    return layout, members


def _needing_loaders(cells: Sequence[CellWheel], also: Collection[str]) -> set[str]:
    """Return the libraries that differ or call torch's C++, and those that link one of them."""
    chosen = set(also)
    for cell in cells:
        chosen |= cell.tied_to_torch & cell.libraries.keys()
        for member, checksum in cell.checksums.items():
            if any(other.checksums.get(member, checksum) != checksum for other in cells):
                chosen.add(member)
    linking = set()
    for cell in cells:
        linking |= {each for each in cell.libraries if chosen.intersection(cell.dependencies[each])}
    return chosen | linking


def _forwarded_symbols(cells: Sequence[CellWheel], member: str) -> set[str]:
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


def _require_no_linking_programs(
    cells: Sequence[CellWheel], settled: Settled, loaders: set[str]
) -> None:
    for cell in cells:
        for name in sorted(cell.dependencies.keys() & settled.files.keys()):
            if linked := sorted(loaders.intersection(cell.dependencies[name])):
                raise ConfigError(
                    f"{name} links {linked[0]}, which a combined wheel can load only into Python.",
                    "Leave that program out of the wheel, or leave out `combine`.",
                    code="not-combinable",
                )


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
    """Open a library, and have it link the stored libraries of its build, not their loaders."""
    cell, member = version
    linked = [each for each in cell.dependencies[member] if each in files]
    new_names = {posixpath.basename(each): posixpath.basename(files[each]) for each in linked}
    try:
        if len(new_names) < len(linked):
            raise UnusualLibraryError("the wheel has two libraries of a name that it links")
        library = EditedLibrary(cell.libraries[member].path)
        library.change_needed(new_names)
    except UnusualLibraryError as reason:
        raise WrongWheelError(
            f"{member} of {cell.record.cell} can't be combined: {reason}.", code="not-combinable"
        ) from None
    return library


def _fatbins_worth_sharing(versions: dict[str, _Version], symbol: str) -> dict[str, list[Fatbin]]:
    """Return the fatbins of each library that has one in common with another."""
    found = {}
    for file, (cell, member) in versions.items():
        if not section_named(cell.libraries[member].sections, FATBINS):
            continue
        try:
            library = EditedLibrary(cell.libraries[member].path)
            fatbins = movable_fatbins(library)
            move_out(library, fatbins, [0] * len(fatbins), symbol)  # A trial, which is not kept.
            found[file] = fatbins
        except UnusualLibraryError as reason:
            say(f"{member} of {cell.record.cell} keeps its device code, as {reason}")
    holders = Counter(sha for own in found.values() for sha in {each.sha256 for each in own})
    return {
        file: own for file, own in found.items() if any(holders[each.sha256] > 1 for each in own)
    }


class _SharedKernels:
    """No two wrappers of one build share a copy, so CUDA sees what it did in the cell's wheel."""

    def __init__(self, path: Path, builds: Sequence[Collection[str]]) -> None:
        """Each of `builds` lists libraries that may be in a process together."""
        self.path, self._builds = path, builds
        #: By a fatbin's checksum and the place of a copy, the libraries that point at that copy.
        self._users: dict[str, dict[int, set[str]]] = {}

    def add(self, name: str, library: EditedLibrary, fatbin: Fatbin) -> int:
        """Return the place of a fatbin of the library `name`, and store a copy if none is free."""
        neighbours = {each for build in self._builds if name in build for each in build}
        copies = self._users.setdefault(fatbin.sha256, {})
        for place, users in copies.items():
            if users.isdisjoint(neighbours):
                users.add(name)
                return place
        with self.path.open("ab") as file:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            place = file.tell()
            file.write(library.data[fatbin.offset : fatbin.offset + fatbin.size])
        copies[place] = {name}
        return place
