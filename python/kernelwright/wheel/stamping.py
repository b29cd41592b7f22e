"""Write into a wheel its version, which torch it needs and how it was built."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from kernelwright.compat import applies, is_torch, labelled, torch_build_needed, torches_that_load
from kernelwright.environment import Environment
from kernelwright.errors import ConfigError, InputError
from kernelwright.platforms import Platform
from kernelwright.record import RECORD_NAME, BuildRecord
from kernelwright.reporting import say
from kernelwright.versions import Release
from kernelwright.wheel.archive import Archive, Member, installed_name, open_wheel, pack
from kernelwright.wheel.contents import Contents, read_contents
from kernelwright.wheel.description import Description, parse_requirement
from kernelwright.wheel.guard import Build, guard_members

_FIRST_METADATA_WITH_DYNAMIC = Release(2, 2)
_VERSIONED_FOLDER = re.compile(r"^[^/]+-[^/]+(?=\.(?:dist-info|data)/)")


class Guarding(NamedTuple):
    """The settings of the load-time guard."""

    packages: Sequence[str] = ()
    #: The builds that it may recommend.
    others: Sequence[BuildRecord] = ()
    #: Where the index with a channel for each build is served.
    index_url: str | None = None


def stamp(
    wheel: Path,
    out_dir: Path,
    record: BuildRecord,
    env: Environment,
    guarding: Guarding | None = None,
    *,
    overrides_pin: bool = False,
    compress: bool = True,
) -> Path:
    """Write a copy of the wheel with its label, torch requirement, build record and guard.

    With `overrides_pin`, a requirement that rules out the build's torch is dropped and reported.
    """
    with read_contents(wheel) as contents:
        draft = Draft(contents.archive)
        draft.set_record(record)
        if overrides_pin or record.torch_abi != "none":
            _settle_conflicts(draft, record, contents.platform, overrides_pin)
        if record.torch_abi != "none":
            _require_torch(draft, record)
        draft.members |= _guard(contents, record, guarding or Guarding())
        version = labelled(contents.archive.version, record.label)
        return draft.write(version, out_dir, env, compress=compress)


def _torches_of(record: BuildRecord) -> SpecifierSet:
    floor = record.stable_abi or Release.of(record.torch)
    return torches_that_load(record.torch, None if record.torch_abi == "tied" else floor)


def _guard(contents: Contents, record: BuildRecord, guarding: Guarding) -> dict[str, Member]:
    archive = contents.archive
    this, *others = (
        _build_of(dataclasses.replace(each, torch_abi=record.torch_abi), contents, guarding)
        for each in (record, *guarding.others)
    )
    major = re.match(r"\d+", record.torch_cuda)
    cuda = f"CUDA {major[0]}" if major and record.torch_abi == "tied" else ""
    binaries = {}
    for member, elf in contents.binaries.items():
        path = installed_name(member)
        if this.torch and path and not elf.is_program and contents.uses_torch(member):
            # A library for the CPU loads under every build of its release.
            binaries[path] = this._replace(needs=cuda if contents.uses_torchs_cuda(member) else "")
    return guard_members(archive.members, archive.name, this, binaries, guarding.packages, others)


def _build_of(record: BuildRecord, contents: Contents, guarding: Guarding) -> Build:
    """Return what the guard needs to know of the build that `record` describes."""
    is_tied, needs = record.torch_abi == "tied", ""
    if record.backend == "cuda":
        cuda = Release.of(record.cuda)
        needs = torch_build_needed(cuda, is_tied=is_tied, shares_runtime=contents.shares_runtime)
    return Build(
        version=str(labelled(contents.archive.version, record.label)),
        torch="" if record.torch_abi == "none" else str(_torches_of(record)),
        needs=needs,
        cuda=record.cuda,
        archs=record.archs_served,
        built_with=record.torch,
        cxx11_abi=record.cxx11_abi if is_tied else None,
        channel_url=f"{guarding.index_url}/{record.label}/" if guarding.index_url else "",
    )


def _settle_conflicts(
    draft: Draft, record: BuildRecord, platform: Platform, overrides_pin: bool
) -> None:
    """Drop or refuse each requirement of the project's that rules out the build's torch."""
    # Going backwards keeps the indexes right while fields are deleted.
    for index, own in reversed(draft.requirements().items()):
        if not is_torch(own):
            continue
        is_admitted = own.specifier.contains(record.torch, prereleases=True)
        rules_out = applies(own, Release.of(record.python), platform=platform) and not is_admitted
        if overrides_pin and (own.url or rules_out):
            say(f"The project requires {own}. That was dropped, for torch {record.torch}.")
            del draft.fields[index]
        elif rules_out:
            raise ConfigError(
                f"The project requires {own}, but {record.cell} builds against torch "
                f"{record.torch}.",
                "Widen the project's requirement, build for a torch that it admits, or set "
                'torch-pin = "override".',
                code="torch-pin-conflict",
            )


def _require_torch(draft: Draft, record: BuildRecord) -> None:
    """Add our requirement on torch. The project's own, if unconditional, merges into it."""
    # Say that the requirements differ from the sdist's, where the metadata's format can.
    formats = map(Release.of, draft.values("metadata-version").values())
    is_marked = "requires-dist" in map(str.lower, draft.values("dynamic").values())
    if not is_marked and any(each >= _FIRST_METADATA_WITH_DYNAMIC for each in formats):
        draft.fields.append("Dynamic: requires-dist")
    merged = Requirement(f"torch{_torches_of(record)}")
    for index, own in reversed(draft.requirements().items()):
        if is_torch(own) and not own.marker and not own.url:
            merged.specifier &= own.specifier
            merged.extras |= own.extras
            del draft.fields[index]
    draft.fields.append(f"Requires-Dist: {merged}")


def relabel(
    wheel: Path, version: Version, out: Path, env: Environment, siblings: Collection[str] = ()
) -> Path:
    """Copy a wheel into `out` under another version.

    Requirements on `siblings`, the release's other distributions, follow the new version.
    """
    with open_wheel(wheel) as archive:
        draft = Draft(archive)
        for index, needed in draft.requirements().items():
            if needed.specifier and canonicalize_name(needed.name) in siblings:
                needed.specifier = SpecifierSet(f"=={version.public}")
                draft.fields[index] = f"Requires-Dist: {needed}"
        if not version.local and (record := Description(archive).record):
            draft.set_record(dataclasses.replace(record, label=""))
        return draft.write(version, out, env)


class Draft:
    """The members and METADATA of an open wheel, to be changed and written as a new wheel."""

    def __init__(self, archive: Archive) -> None:
        self._archive = archive
        self.members = dict(archive.members)
        metadata = archive.read_metadata("METADATA")
        if metadata is None:
            raise InputError(f"{archive.path} has no METADATA.", "Build it again.")
        # It is edited as text, because the email package would refold fields that we don't touch.
        text = metadata.decode("utf-8", "surrogateescape")
        head, *self._body = re.split(r"\r?\n\r?\n", text, maxsplit=1)
        #: The fields of METADATA, each like "Name: value".
        self.fields = re.split(r"\r?\n(?![ \t])", head.rstrip("\r\n"))

    def values(self, name: str) -> dict[int, str]:
        """Return the values of the fields with this lower-case name, by their index."""
        split = enumerate(field.partition(":") for field in self.fields)
        return {index: value.strip() for index, (key, _, value) in split if key.lower() == name}

    def requirements(self) -> dict[int, Requirement]:
        texts = self.values("requires-dist").items()
        return {index: parse_requirement(text, self._archive.path) for index, text in texts}

    def set_record(self, record: BuildRecord) -> None:
        name = f"{self._archive.dist_info}/{RECORD_NAME}"
        self.members[name] = Member.of(record.to_json().encode())

    def write(
        self, version: Version, out_dir: Path, env: Environment, *, compress: bool = True
    ) -> Path:
        """Pack the wheel, with `version` in its file name, its folder names and its METADATA."""
        for index in self.values("version"):
            self.fields[index] = f"Version: {version}"
        text = "\n".join(self.fields) + "\n\n" + "".join(self._body)
        metadata = Member.of(text.encode("utf-8", "surrogateescape"))
        self.members[f"{self._archive.dist_info}/METADATA"] = metadata
        project, _, tags = self._archive.path.name.split("-", 2)
        stem = f"{project}-{version}"
        renamed = {_VERSIONED_FOLDER.sub(stem, name): each for name, each in self.members.items()}
        return pack(out_dir / f"{stem}-{tags}", renamed, env, compress=compress)
