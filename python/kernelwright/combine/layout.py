"""A combined wheel's builds: where each one's libraries are stored, and which torches it serves.

loader.c makes the same choice among them when the wheel is loaded.
"""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from kernelwright.errors import ConfigError, InputError
from kernelwright.record import BuildRecord
from kernelwright.versions import Release, known_torches
from kernelwright.wheel.archive import Archive, open_wheel

LAYOUT_NAME = "kernelwright-combined.json"
LAYOUT_FORMAT = 1


@dataclass(frozen=True)
class Edits:
    """How a stored library differs from its cell's. Offsets are those of the cell's file."""

    #: The offset of each change, and the earlier bytes in hexadecimal.
    patches: list[tuple[int, str]] = field(default_factory=list)
    #: The offset and size of the section that held the fatbins, and of the part that was cut out.
    section: tuple[int, int] = (0, 0)
    cut: tuple[int, int] = (0, 0)
    #: The offset of each fatbin, its offset among the shared kernels, and its size.
    fatbins: list[tuple[int, int, int]] = field(default_factory=list)


@dataclass(frozen=True)
class Stored:
    """One build's version of a library."""

    #: The member that holds it.
    file: str
    #: That of the cell's verified library.
    sha256: str
    edits: Edits


@dataclass(frozen=True)
class Build:
    record: BuildRecord
    #: By the library's own name, under which the wheel has a loader.
    libraries: dict[str, Stored]
    #: The libraries that are stored as they are, and that only other builds have.
    lacks: list[str]


@dataclass(frozen=True)
class Layout:
    #: Its folder in dist/, and its channel in an index.
    channel: str
    #: The oldest torch comes first.
    builds: list[Build]
    #: The member that holds the shared device code, if there is any.
    kernels: str | None

    @property
    def records(self) -> list[BuildRecord]:
        return [build.record for build in self.builds]

    @property
    def loaders(self) -> set[str]:
        return {member for build in self.builds for member in build.libraries}

    @property
    def stored_as(self) -> dict[str, str]:
        """Map each stored library to the loader that stands for it."""
        return {each.file: name for build in self.builds for name, each in build.libraries.items()}

    def to_json(self) -> str:
        fields = dataclasses.asdict(self)
        for build, record in zip(fields["builds"], self.records, strict=True):
            build["record"] = record.to_dict()
        return json.dumps({"format": LAYOUT_FORMAT, **fields}) + "\n"


def layout_of(wheel: Path) -> Layout | None:
    with open_wheel(wheel) as archive:
        return read_layout(archive)


def read_layout(archive: Archive) -> Layout | None:
    """Return None for a wheel that is not a combined one."""
    text = archive.read_metadata(LAYOUT_NAME)
    if text is None:
        return None
    origin = f"{LAYOUT_NAME} in {archive.path.name}"
    try:
        fields = json.loads(text)
        if fields["format"] > LAYOUT_FORMAT:
            raise InputError(
                f"{origin} is from a newer kernelwright.", "Upgrade this one.", code="newer-format"
            )
        builds = [_read_build(each, origin) for each in fields["builds"]]
        kernels = None if fields["kernels"] is None else str(fields["kernels"])
        layout = Layout(str(fields["channel"]), builds, kernels)
        named = {*layout.loaders, *layout.stored_as, *filter(None, [layout.kernels])}
        if absent := sorted(named - archive.members.keys()):
            raise ValueError(f"the wheel has no {absent[0]!r}")
        if not builds:
            raise ValueError("it lists no build")
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise InputError(
            f"{origin} is damaged: {error}.", "Build or download it again.", code="damaged-wheel"
        ) from None
    return layout


def _read_build(fields: dict[str, Any], origin: str) -> Build:
    libraries = {
        member: Stored(str(each["file"]), str(each["sha256"]), _read_edits(each["edits"]))
        for member, each in fields["libraries"].items()
    }
    record = BuildRecord.from_json(json.dumps(fields["record"]), origin)
    Release.of(record.torch), Release.of(record.cuda)  # These raise if they are no releases.
    return Build(record, libraries, [str(member) for member in fields["lacks"]])


def _read_edits(fields: dict[str, Any]) -> Edits:
    (section_start, section_size), (cut_start, cut_size) = fields["section"], fields["cut"]
    return Edits(
        [(_count(offset), bytes.fromhex(old).hex()) for offset, old in fields["patches"]],
        (_count(section_start), _count(section_size)),
        (_count(cut_start), _count(cut_size)),
        [(_count(own), _count(shared), _count(size)) for own, shared, size in fields["fatbins"]],
    )


def _count(value: object) -> int:
    if type(value) is not int or value < 0:
        raise ValueError(f"{value!r} is not a number of bytes")
    return value


def in_order(record: BuildRecord) -> tuple[Release, bool, Release, bool]:
    """Sort the oldest torch first, and within one torch the newest CUDA last."""
    is_for_gpu = record.backend == "cuda"
    return Release.of(record.torch), is_for_gpu, Release.of(record.cuda), bool(record.cxx11_abi)


def torches_served(records: Sequence[BuildRecord]) -> SpecifierSet:
    """Return the requirement that admits the releases of these builds, and no others."""
    tied = {Release.of(each.torch) for each in records if each.torch_abi == "tied"}
    floors = {_floor(each) for each in records if each.torch_abi == "stable"}
    first, last = min(tied | floors), min(floors) if floors else max(tied)
    if first == last and not floors:
        return SpecifierSet(f"=={first}.*")
    between = {Release(first.major, minor) for minor in range(last.minor)} | set(known_torches())
    between |= {Release(last.major, minor) for minor in range(last.minor)}
    clauses = [f">={first}", *(f"!={each}.*" for each in between - tied if first < each < last)]
    if not floors:
        clauses.append(f"<{Release(last.major, last.minor + 1)}")
    return SpecifierSet(",".join(clauses))


def build_for(
    records: Sequence[BuildRecord], version: str, cuda: str | None, cxx11_abi: bool | None = None
) -> BuildRecord | None:
    """Return the build that a torch gets. With no `cxx11_abi`, either string ABI will do."""
    loading = [each for each in records if _loads_under(each, version, cxx11_abi)]
    wanted = Release.of(cuda) if cuda else Release(0, 0)
    for_gpu = [
        each
        for each in loading
        if each.backend == "cuda" and Release.of(each.cuda).major == wanted.major
    ]
    exact = [each for each in for_gpu if Release.of(each.cuda) == wanted]
    for_cpu = [each for each in loading if each.backend == "cpu"]
    return next(iter(exact[-1:] + for_gpu + for_cpu[-1:]), None)


def served_text(records: Sequence[BuildRecord]) -> str:
    """Such as "torch 2.10 for CUDA 12; 2.11, 2.14 for CUDA 13"."""
    by_platform: dict[str, list[str]] = {}
    for record in records:
        platform = "on the CPU"
        if record.backend == "cuda":
            platform = f"for CUDA {Release.of(record.cuda).major}"
        if record.torch_abi == "tied" and record.cxx11_abi is False:
            platform += " with the old C++ string ABI"
        release = str(Release.of(record.torch))
        if record.torch_abi == "stable":
            release = f"{_floor(record)} or newer"
        by_platform.setdefault(platform, []).append(release)
    parts = [f"{', '.join(dict.fromkeys(found))} {kind}" for kind, found in by_platform.items()]
    return f"torch {'; '.join(parts)}"


def advice(name: str, records: Sequence[BuildRecord]) -> str:
    """What a user reads whose torch is not served."""
    return (
        f"It serves {served_text(records)}.\n"
        f"Install one of those, or a version of {name} that serves your torch, or build it from "
        f"source: pip install --no-binary {name} --no-build-isolation --force-reinstall "
        f"--no-deps {name}"
    )


def unbound_to_torch(cell: str) -> ConfigError:
    return ConfigError(
        f"{cell} does not use torch, so a combined wheel has nothing to choose by.",
        "Leave out `combine`. One cell's wheel already serves every torch.",
        code="not-combinable",
    )


def _floor(record: BuildRecord) -> Release:
    return Release.of(record.stable_abi or record.torch)


def _loads_under(record: BuildRecord, version: str, cxx11_abi: bool | None) -> bool:
    release, is_stable = Release.of(version), record.torch_abi == "stable"
    if not is_stable and {cxx11_abi, record.cxx11_abi} == {True, False}:
        return False
    if release == _floor(record):
        return not Version(version).is_prerelease
    return is_stable and release > _floor(record)
