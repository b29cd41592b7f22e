"""Fit a declaration to one build: which sources, for which archs, with which features."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from kernelwright.arch.lists import ArchSupport
from kernelwright.arch.sets import Arch, ArchSet
from kernelwright.builder.build_plan import shown_name
from kernelwright.builder.context import DEVICE_SUFFIXES, BuildContext, Library, SourceOptions
from kernelwright.builder.hipify import hipcc_flags
from kernelwright.config.switches import OUR_PREFIX, Switches
from kernelwright.errors import InputError, ToolchainError, did_you_mean
from kernelwright.extension.conditions import Where, words_of
from kernelwright.extension.dependencies import Dependency, Finder, Found
from kernelwright.extension.source_groups import Group, sources_matching
from kernelwright.reporting import say
from kernelwright.toolchain.torch import import_path

_SUFFIXES_LEFT_OUT = {"cuda": (".hip",), "rocm": (), "cpu": DEVICE_SUFFIXES}


class _Scope(NamedTuple):
    """The archs and flags that a group of sources hands down to the groups inside it."""

    archs: ArchSet
    gfx: Sequence[str]
    flags: tuple[str, ...] = ()


@dataclass
class _Chosen:
    """What a group of sources, with the groups inside it, adds to its library."""

    sources: dict[Path, SourceOptions] = field(default_factory=dict)
    defines: list[str] = field(default_factory=list)
    libraries: list[str] = field(default_factory=list)
    found: list[Found] = field(default_factory=list)
    #: The archs of each feature that is on.
    features: dict[str, ArchSet] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def take(self, other: _Chosen) -> None:
        self.sources |= other.sources
        self.defines += other.defines
        self.libraries += other.libraries
        self.found += other.found
        self.features |= other.features
        self.notes += other.notes

    @property
    def has_device_sources(self) -> bool:
        return any(source.suffix in DEVICE_SUFFIXES for source in self.sources)


class _Unavailable(Exception):
    """Say why a feature can't be had."""


class Selector:
    """Chooses each extension's sources, features and dependencies for one build."""

    def __init__(
        self, context: BuildContext, switches: Switches, note: Callable[[str], None]
    ) -> None:
        """Tell each choice to `note`, in words that hold no path of this machine."""
        self._context, self._switches, self._note = context, switches, note
        self._backend = context.compilers.backend
        toolkit = context.compilers.toolkit or context.compilers.rocm
        self._release = toolkit.release if toolkit else None
        #: A CPU wheel of a matrix gets the GPU wheels' feature switches, but can't obey them.
        self._must_obey = not (context.duties.portable and self._backend == "cpu")
        self._finder = Finder(switches, context.project, import_path(), {})
        #: Over all libraries so far: whether each feature is on, and where dependencies lie.
        self.features: dict[str, bool] = {}
        self.dependencies: dict[str, Found] = {}

    def library(self, group: Group, base: Library) -> Library | None:
        """Return `base` with all that `group` adds, or None if no source is for this build."""
        declared = {each.name: each for part in group.walk() for each in part.dependencies}
        self._finder = self._finder._replace(declared=declared)
        chosen = self._if_it_fits(group, _Scope(self._context.archs, self._context.gfx), base.name)
        for line in chosen.notes:
            self._note(line)
        for name in filter(None, (part.feature for part in group.walk())):
            self.features[name] = self.features.get(name, False) or name in chosen.features
        for found in chosen.found:
            if found.dependency.name not in self.dependencies:
                self._note(f"Using {found.dependency.name} from {found.origin}.")
            self.dependencies[found.dependency.name] = found
        return self._applied(chosen, base) if chosen.sources else None

    def check_switches(self) -> None:
        """Refuse a <PREFIX>_ENABLE_ variable that had no effect on any library."""
        switches = self._switches
        for name, is_on in self.features.items():
            if self._must_obey and not is_on and switches.switch(f"ENABLE_{name}"):
                variable = switches.variable(f"ENABLE_{name}")
                raise InputError(
                    f"{variable} asks for {name}, but what holds it is off.",
                    "Switch on the feature that it is part of, or unset that variable.",
                    code="feature-unavailable",
                )
        start, known = f"{switches.prefix}_ENABLE_", [name.lower() for name in self.features]
        for variable in sorted(switches.env.variables):
            name = variable.removeprefix(start).lower()
            if variable.startswith(start) and name not in known and switches.env.get(variable):
                message = f"{variable} names no feature of this project."
                advice = did_you_mean(name, known) if known else "The project has none."
                if switches.prefix != OUR_PREFIX:  # ours may be meant for another project
                    raise InputError(message, advice, code="unknown-feature")
                say(f"Warning: {message} {advice}")

    def _if_it_fits(self, group: Group, scope: _Scope, name: str) -> _Chosen:
        reason = group.where.wrong_platform() or group.where.wrong_backend(self._backend)
        if group.limit:
            scope = _Scope(group.limit.of(scope.archs), group.limit.of_gfx(scope.gfx), scope.flags)
            if not (reason or scope.archs or scope.gfx):
                reason = f"it is for {group.limit.text}, and this build is for {self._gpus_text}"
        if not reason:
            return self._contents(group, scope)
        return _Chosen(notes=[f"Left out {name}: {reason}."] if name else [])

    def _contents(self, group: Group, scope: _Scope) -> _Chosen:
        chosen = _Chosen(defines=[*group.defines], libraries=[*group.libraries])
        chosen.found = [found for each in group.dependencies for found in self._find(each)]
        scope = scope._replace(flags=(*scope.flags, *self._flags_of(group)))
        # A feature with no device sources of its own adds its archs to those beside it.
        widening = [each for each in group.groups if each.adds and not each.has_device_files]
        for part in widening:
            chosen.take(self._feature(part, scope))
            added = chosen.features.get(part.feature or "", ArchSet())
            scope = scope._replace(archs=scope.archs.union(added))
        self._add_files(chosen, [*group.files, *_sources_of(chosen.found, group)], scope)
        for part in (each for each in group.groups if each not in widening):
            shown = self._shown(part.all_files)
            chosen.take(
                self._feature(part, scope) if part.feature else self._if_it_fits(part, scope, shown)
            )
        return chosen

    def _add_files(self, chosen: _Chosen, files: list[Path], scope: _Scope) -> None:
        left_out = [file for file in files if file.suffix in _SUFFIXES_LEFT_OUT[self._backend]]
        if left_out:
            chosen.notes.append(
                f"Left out {self._shown(left_out)}: this is a {self._backend} build."
            )
        for file in (file for file in files if file not in left_out):
            if not file.is_file():
                raise InputError(f"The source {file} does not exist.", code="missing-source")
            is_other = file.suffix in DEVICE_SUFFIXES and scope.archs != self._context.archs
            chosen.sources[file] = SourceOptions(
                scope.flags, scope.archs if is_other else None, scope.gfx or None
            )

    def _feature(self, group: Group, scope: _Scope) -> _Chosen:
        """Return what a feature adds. If it can't be had but was asked for, that is an error."""
        name = group.feature or ""
        variable = self._switches.variable(f"ENABLE_{name}")
        asked = self._switches.env.switch(variable)
        if not (group.default if asked is None else asked):
            why = f"{variable}=1 switches it on" if asked is None else f"{variable} says so"
            return _Chosen(notes=[f"Feature {name} is off: {why}."])
        try:
            return self._switched_on(group, scope, name)
        except (_Unavailable, ToolchainError) as problem:
            reason, *advice = problem.args
            if asked and self._must_obey:
                message = f"{variable} asks for {name}, but {reason.rstrip('.')}."
                cure = advice[0] if advice else f"Change that, or unset {variable}."
                raise InputError(message, cure, code="feature-unavailable") from None
            return _Chosen(notes=[f"Feature {name} is off: {reason.rstrip('.')}."])

    def _switched_on(self, group: Group, scope: _Scope, name: str) -> _Chosen:
        backend = self._backend
        if reason := group.where.wrong_platform() or group.where.wrong_backend(backend):
            raise _Unavailable(reason)
        for dependency in (each for each in group.dependencies if not self._applies(each)):
            raise _Unavailable(f"{dependency.name} is not for a {backend} build")
        if group.adds:
            scope = scope._replace(archs=self._added(group.adds, scope.archs))
        chosen = self._contents(group, scope)
        needs_device = group.has_device_files and not (backend == "cpu" and group.where.backends)
        if needs_device and not chosen.has_device_sources:
            raise _Unavailable(f"none of its device sources is for {self._gpus_text}")
        chosen.features[name] = scope.archs
        chosen.defines.append(f"{self._switches.prefix}_WITH_{name.upper()}")
        chosen.notes.append(f"Feature {name} is on{f', for {scope.archs}' if group.adds else ''}.")
        return chosen

    def _added(self, wanted: Sequence[Arch], request: ArchSet) -> ArchSet:
        """Return those of a feature's `adds_archs` whose GPUs this build is for."""
        targeted = [arch for arch in wanted if any(_serves(arch, each) for each in request.archs)]
        if not targeted:
            needed = " or ".join("{}.{}".format(*arch.capability) for arch in wanted)
            raise _Unavailable(f"it needs {needed}, and this build is for {self._gpus_text}")
        possible = frozenset(filter(ArchSupport(self._release).builds, targeted))
        if not possible:
            raise _Unavailable(f"CUDA {self._release} can't build {targeted[0]}")
        # What was requested in just this form keeps its PTX.
        return ArchSet(possible, request.ptx & possible)

    def _find(self, dependency: Dependency) -> list[Found]:
        return self._finder.find(dependency) if self._applies(dependency) else []

    def _applies(self, dependency: Dependency) -> bool:
        where = Where.read(dependency.backends, (), dependency.name)
        return not where.wrong_backend(self._backend)

    def _flags_of(self, group: Group) -> Sequence[str]:
        for_nvcc = any(file.suffix == ".cu" for file in group.all_files)
        if self._backend == "rocm" and for_nvcc and group.where.backends != ("rocm",):
            return hipcc_flags(group.flags, self._shown(group.all_files))
        return group.flags

    def _applied(self, chosen: _Chosen, base: Library) -> Library:
        """Return `base` with the chosen sources, and the macros that tell them of the choices."""
        prefix, defines = self._switches.prefix, list(chosen.defines)
        on_gpu = self._backend != "cpu" and (base.cuda or chosen.has_device_sources)
        backend = self._backend.upper() if on_gpu else "CPU"
        defines.append(f"{prefix}_BACKEND_{backend}")
        if on_gpu and (release := self._release):
            defines.append(
                f"{prefix}_{backend}_VERSION={release.major * 1000 + release.minor * 10}"
            )
        folders, shown = list(base.include_dirs), dict(base.isolated_headers)
        for dependency, root, _ in chosen.found:
            defines += [f"{prefix}_HAS_{dependency.name.upper()}"]
            defines += words_of(dependency.defines, f"{dependency.name}: defines")
            if dependency.isolated:
                shown[os.path.dirname(dependency.marker)] = (root / dependency.marker).parent
            else:
                folders += [
                    root / each for each in words_of(dependency.include_dirs, "include_dirs")
                ]
        macros = [each.partition("=") for each in dict.fromkeys(defines)]
        return dataclasses.replace(
            base,
            sources=[*base.sources, *chosen.sources],
            cuda=on_gpu,
            options={**base.options, **chosen.sources},
            include_dirs=folders,
            isolated_headers=shown,
            macros=[
                *((name, value if sign else "1") for name, sign, value in macros),
                *base.macros,
            ],
            libraries=[*base.libraries, *chosen.libraries],
        )

    @property
    def _gpus_text(self) -> str:
        return str(self._context.archs) or " ".join(self._context.gfx) or "no GPU"

    def _shown(self, files: Sequence[Path]) -> str:
        return ", ".join(shown_name(file, self._context.project) for file in files)


def _sources_of(found: list[Found], group: Group) -> list[Path]:
    return [
        file
        for dependency, root, _ in (found if group.dependencies else ())
        for pattern in words_of(dependency.sources, f"{dependency.name}: sources")
        for file in sources_matching(pattern, dependency.name, root)
    ]


def _serves(arch: Arch, targeted: Arch) -> bool:
    if arch.suffix == "f":
        return arch.sass_runs_on(targeted.capability)
    return arch.capability == targeted.capability
