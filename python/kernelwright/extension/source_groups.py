"""The items of a source list: patterns, groups with conditions, and optional features."""

from __future__ import annotations

import dataclasses
import glob
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

from kernelwright.arch.limit import ArchLimit, one_arch
from kernelwright.arch.lists import split_tokens
from kernelwright.arch.sets import Arch
from kernelwright.builder.context import DEVICE_SUFFIXES
from kernelwright.errors import InputError
from kernelwright.extension.conditions import Where, Words, words_of
from kernelwright.extension.dependencies import Dependency, require_name
from kernelwright.launcher.command_line import SOURCE_SUFFIXES
from kernelwright.process import StrPath


@dataclass(frozen=True, kw_only=True)
class _Conditional:
    backends: Words = ()
    platforms: Words = ()
    #: For the compiler of these sources alone.
    flags: Sequence[str] = ()
    #: For the whole extension, if these sources are built. A macro is NAME or NAME=VALUE.
    defines: Words = ()
    libraries: Words = ()


@dataclass(frozen=True)
class Sources(_Conditional):
    """Sources that are built only for some archs, backends or platforms, or with other flags."""

    sources: Parts
    _: KW_ONLY
    #: Such as "9.0a" or ">=8.0 <10.0". It narrows the request, and never adds to it.
    archs: str | None = None


@dataclass(frozen=True)
class Feature(_Conditional):
    """An optional part, which <PREFIX>_ENABLE_<NAME> switches and <PREFIX>_WITH_<NAME> tells of."""

    name: str
    sources: Parts = ()
    _: KW_ONLY
    #: Such as "9.0a", which is then built wherever 9.0 is targeted.
    adds_archs: str | None = None
    dependencies: Sequence[Dependency] = ()
    #: Whether it is on wherever it can be had, without being asked for.
    default: bool = True


Part = StrPath | Sources | Feature
Parts = Part | Iterable[Part]


@dataclass(frozen=True)
class Group:
    """A source list, checked and with its patterns expanded."""

    files: tuple[Path, ...] = ()
    groups: tuple[Group, ...] = ()
    where: Where = Where()
    limit: ArchLimit | None = None
    flags: tuple[str, ...] = ()
    defines: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ()
    dependencies: tuple[Dependency, ...] = ()
    feature: str | None = None
    adds: tuple[Arch, ...] = ()
    default: bool = True

    def walk(self) -> Iterator[Group]:
        yield self
        for group in self.groups:
            yield from group.walk()

    @property
    def all_files(self) -> list[Path]:
        return list(dict.fromkeys(file for group in self.walk() for file in group.files))

    @property
    def has_device_files(self) -> bool:
        return any(file.suffix in DEVICE_SUFFIXES for file in self.all_files)


def read_parts(parts: Parts, owner: str, root: Path) -> Group:
    """Check a source list, and expand its patterns into a Group.

    A glob leaves out the files that a nested group holds, and those named in full elsewhere.
    """
    listed = _listed(parts, owner)
    named = {_absolute(each, root) for each in _patterns(listed, owner) if not _is_glob(each, root)}
    return _group(listed, owner, root, named)


def read_dependencies(given: Iterable[Dependency], owner: str) -> tuple[Dependency, ...]:
    listed = (given,) if isinstance(given, Dependency | str) else tuple(given)
    for each in listed:
        if not isinstance(each, Dependency):
            raise InputError(
                f"{owner}: {each!r} is not a Dependency.",
                "Import a ready-made one, such as CUTLASS, or describe your own.",
                code="bad-extension",
            )
    return listed


def sources_matching(pattern: str, owner: str, root: Path) -> list[Path]:
    if not _is_glob(pattern, root):
        if not pattern.endswith(SOURCE_SUFFIXES):
            kinds = ", ".join(SOURCE_SUFFIXES)
            raise InputError(
                f"{owner}: {pattern} is not a source.",
                f"Sources end in {kinds}.",
                code="not-a-source",
            )
        return [_absolute(pattern, root)]
    found = sorted(glob.glob(pattern, root_dir=root, recursive=True))
    sources = [_absolute(each, root) for each in found if each.endswith(SOURCE_SUFFIXES)]
    if not sources:
        raise InputError(
            f"{owner}: no source matches {pattern!r} in {root}.", code="missing-source"
        )
    return sources


def _group(parts: list[Part], owner: str, root: Path, named: set[Path]) -> Group:
    groups = [_nested(each, owner, root, named) for each in parts if isinstance(each, _Conditional)]
    taken = named.union(*(group.all_files for group in groups))
    files = [
        file
        for pattern in (os.fspath(each) for each in parts if not isinstance(each, _Conditional))
        for file in sources_matching(pattern, owner, root)
        if file not in taken or not _is_glob(pattern, root)
    ]
    return Group(tuple(dict.fromkeys(files)), tuple(groups))


def _nested(part: Sources | Feature, owner: str, root: Path, named: set[Path]) -> Group:
    if isinstance(part.flags, str):
        raise InputError(
            f"{owner}: {part.flags!r} must be in a list, with one flag to an item.",
            code="bad-extension",
        )
    group = dataclasses.replace(
        _group(_listed(part.sources, owner), owner, root, named),
        where=Where.read(part.backends, part.platforms, owner),
        flags=words_of(part.flags, f"{owner}: flags"),
        defines=words_of(part.defines, f"{owner}: defines"),
        libraries=words_of(part.libraries, f"{owner}: libraries"),
    )
    if isinstance(part, Sources):
        if part.archs is None:
            return group
        text = " ".join(words_of(part.archs, f"{owner}: archs"))
        return dataclasses.replace(group, limit=ArchLimit.read(text, f"{owner}: archs"))
    require_name(part.name, "a feature")
    origin = f"{owner}: adds_archs of {part.name}"
    added = split_tokens(" ".join(words_of(part.adds_archs or (), origin)))
    return dataclasses.replace(
        group,
        feature=part.name,
        adds=tuple(one_arch(token, origin) for token in added),
        dependencies=read_dependencies(part.dependencies, owner),
        default=part.default,
    )


def _listed(parts: Parts, owner: str) -> list[Part]:
    listed = list(parts) if isinstance(parts, Iterable) and not isinstance(parts, str) else [parts]
    for each in listed:
        if not isinstance(each, str | os.PathLike | Sources | Feature):
            raise InputError(
                f"{owner}: {each!r} is not a path, a pattern, Sources or a Feature.",
                code="bad-extension",
            )
    return listed


def _patterns(parts: list[Part], owner: str) -> Iterator[str]:
    for part in parts:
        if isinstance(part, _Conditional):
            if isinstance(part.sources, Iterator):  # such as Path.glob, which can be read only once
                object.__setattr__(part, "sources", tuple(part.sources))
            yield from _patterns(_listed(part.sources, owner), owner)
        else:
            yield os.fspath(part)


def _is_glob(pattern: str, root: Path) -> bool:
    return glob.has_magic(pattern) and not (root / pattern).exists()


def _absolute(path: str, root: Path) -> Path:
    return Path(os.path.normpath(root / path))
