"""The cells' wheels that are to be joined, and how the files in which they differ are settled."""

import fnmatch
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from kernelwright.binary.elf import MODULE_ENTRIES
from kernelwright.combine.layout import advice, torches_served
from kernelwright.errors import ConfigError, InputError
from kernelwright.files import sha256_of
from kernelwright.record import RECORD_NAME, BuildRecord
from kernelwright.versions import Release
from kernelwright.wheel.archive import Member, installed_name, record_hash
from kernelwright.wheel.contents import Contents
from kernelwright.wheel.guard import CHECK, facts_in, guard_file, is_of_the_guard, with_call

_OWN_FOLDER = re.compile(r"^[^/]+-[^/]+(\.dist-info|\.data)/")
# A cell's build writes this line, as the last of the fields.
_TORCH_LINE = re.compile(rb"^Requires-Dist: (torch(?:\[[^\]\n]*\])?[<>=!~][^;\n]*)$", re.MULTILINE)
_VERSION_LINE = re.compile(rb"^Version: .*$", re.MULTILINE)
_FILES_SHOWN = 20


class CellWheel:
    """Its members have the names that they get in a wheel with no local version."""

    def __init__(self, contents: Contents) -> None:
        archive = contents.archive
        if contents.record is None:
            raise InputError(f"{archive.path} has no build record, so it can't be combined.")
        self.contents = contents
        self.record: BuildRecord = contents.record
        #: The start of the file name, such as my_ops-1.0.
        self.stem = f"{archive.path.name.partition('-')[0]}-{archive.version.public}"
        self.members: dict[str, Member] = {
            self._renamed(name): member for name, member in archive.members.items()
        }
        own_names = {
            self._renamed(name): name
            for name, elf in contents.binaries.items()
            if installed_name(name) and not elf.is_program
        }
        self.libraries = {new: contents.binaries[old] for new, old in own_names.items()}
        self.checksums = {name: sha256_of(elf.path) for name, elf in self.libraries.items()}
        self.tied_to_torch = {self._renamed(name) for name in contents.tying_symbols}
        #: For each binary, the other members that loading it loads.
        self.dependencies = {
            self._renamed(name): [self._renamed(each) for each in contents.dependencies(name)]
            for name in contents.binaries
        }

    def _renamed(self, name: str) -> str:
        return _OWN_FOLDER.sub(lambda old: f"{self.stem}{old[1]}/", name)


def make_alike(cells: Sequence[CellWheel]) -> None:
    """Rewrite the members in which kernelwright itself made each cell's wheel differ."""
    served = torches_served([cell.record for cell in cells])
    texts = [cell.contents.archive.read_metadata("METADATA") or b"" for cell in cells]
    # A limit that every cell has is the project's own. One that pins each cell's torch is not.
    own_limits = set.intersection(*(set(_torch_requirement(text).specifier) for text in texts))
    served &= SpecifierSet(",".join(map(str, own_limits)))
    for cell, text in zip(cells, texts, strict=True):
        version = f"Version: {cell.contents.archive.version.public}".encode()
        text = with_torches(_VERSION_LINE.sub(version, text, count=1), served)
        cell.members[f"{cell.stem}.dist-info/METADATA"] = Member.of(text)
    for name in {name for cell in cells for name in cell.members if is_of_the_guard(name)}:
        guard = _guard_for_all([cell for cell in cells if name in cell.members], name)
        init = name.replace(f"/{CHECK}.py", "/__init__.py")
        for cell in cells:
            if name not in cell.members and init in cell.members:
                # In this cell, the package holds no binary that uses torch.
                cell.members[init] = with_call(cell.members[init], CHECK) or cell.members[init]
            cell.members[name] = guard


def with_torches(metadata: bytes, torches: SpecifierSet) -> bytes:
    """Return the METADATA with another set of versions in its requirement on torch."""
    requirement = _torch_requirement(metadata)
    requirement.specifier = torches
    head, gap, body = metadata.partition(b"\n\n")
    return _TORCH_LINE.sub(f"Requires-Dist: {requirement}".encode(), head) + gap + body


def _torch_requirement(metadata: bytes) -> Requirement:
    found = _TORCH_LINE.search(metadata.partition(b"\n\n")[0])
    return Requirement(found[1].decode() if found else "torch")


def _guard_for_all(cells: Sequence[CellWheel], name: str) -> Member:
    archive = cells[0].contents.archive
    builds, binaries = [], {}
    for cell in cells:
        facts = facts_in(cell.members[name])
        if facts is None:
            return cells[-1].members[name]
        binaries.update(facts["binaries"])
        builds.append({**facts["this"], "version": archive.version.public})
        if cell.record.backend == "cuda":
            # A loader goes by the CUDA major even for a build that could do with any.
            builds[-1]["needs"] = f"CUDA {Release.of(cell.record.cuda).major}"
    served = advice(archive.name, [cell.record for cell in cells])
    of_all = {"this": builds[-1], "builds": builds, "binaries": binaries, "advice": served}
    return guard_file({**(facts or {}), **of_all, "others": []})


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
    """Say how the cells disagree on a member. Empty if they don't, or if a loader settles it."""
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
    is_module = any(name.startswith(MODULE_ENTRIES) for name in cell.libraries[library].exported)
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
        code="cells-differ",
    )
