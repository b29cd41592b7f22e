"""Write into a wheel which variant it is, which torch it needs and how it was built."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from kernelwright.compat import applies, is_torch, labelled, torch_build_needed, torches_that_load
from kernelwright.environment import Environment
from kernelwright.errors import ConfigError
from kernelwright.record import BuildRecord
from kernelwright.reporting import say
from kernelwright.versions import Release
from kernelwright.wheel.archive import Member, installed_name
from kernelwright.wheel.contents import Contents, read_contents
from kernelwright.wheel.guard import Build, guard_members
from kernelwright.wheel.relabel import Draft

_FIRST_METADATA_WITH_DYNAMIC = Release(2, 2)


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
) -> Path:
    """Write a copy of the wheel with its label, torch requirement, build record and guard.

    With `overrides_pin`, a requirement that rules out the build's torch is dropped and reported.
    """
    with read_contents(wheel) as contents:
        draft = Draft(contents.archive)
        draft.set_record(record)
        if overrides_pin:
            _drop_conflicts(draft, record)
        if record.torch_abi != "none":
            _mark_requirements_dynamic(draft)
            _require_torch(draft, record)
        draft.members |= _guard(contents, record, guarding or Guarding())
        return draft.write(labelled(contents.archive.version, record.label), out_dir, env)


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


def _require_torch(draft: Draft, record: BuildRecord) -> None:
    """Adds our requirement on torch. The project's own, if unconditional, merges into it."""
    merged = Requirement(f"torch{_torches_of(record)}")
    # Going backwards keeps the indexes right while fields are deleted.
    for index, own in reversed(draft.requirements().items()):
        if is_torch(own):
            _refuse_conflict(own, record)
            if not own.marker and not own.url:
                merged.specifier &= own.specifier
                merged.extras |= own.extras
                del draft.fields[index]
    draft.fields.append(f"Requires-Dist: {merged}")


def _rules_out(own: Requirement, record: BuildRecord) -> bool:
    is_admitted = own.specifier.contains(record.torch, prereleases=True)
    return applies(own, Release.of(record.python)) and not is_admitted


def _drop_conflicts(draft: Draft, record: BuildRecord) -> None:
    for index, own in reversed(draft.requirements().items()):
        if is_torch(own) and (own.url or _rules_out(own, record)):
            say(f"The project requires {own}. That was dropped, for torch {record.torch}.")
            del draft.fields[index]


def _refuse_conflict(own: Requirement, record: BuildRecord) -> None:
    if _rules_out(own, record):
        raise ConfigError(
            f"The project requires {own}, but {record.cell} builds against torch {record.torch}.",
            "Widen the project's requirement, build for a torch that it admits, or set "
            'torch-pin = "override".',
            code="torch-pin-conflict",
        )


def _mark_requirements_dynamic(draft: Draft) -> None:
    """Says that the requirements differ from the sdist's, where the metadata's format can."""
    formats = map(Release.of, draft.values("metadata-version").values())
    is_marked = "requires-dist" in map(str.lower, draft.values("dynamic").values())
    if not is_marked and any(each >= _FIRST_METADATA_WITH_DYNAMIC for each in formats):
        draft.fields.append("Dynamic: requires-dist")
