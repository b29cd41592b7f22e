"""Header-only dependencies: how one is described and found, and the ready-made ones."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import NamedTuple

from kernelwright.builder.own_files import files_under, headers_near
from kernelwright.config.switches import Switches
from kernelwright.errors import InputError, ToolchainError
from kernelwright.extension.conditions import Words, words_of

_IN_SITE_PACKAGES = "site:"


@dataclass(frozen=True)
class Dependency:
    """Headers that lie in the first of `places` that holds the file `marker`."""

    name: str
    marker: str
    #: Folders of the project, "site:FOLDER" among installed packages, or another dependency's.
    places: str | Sequence[str | Dependency] = ()
    _: KW_ONLY
    #: These two start at the folder that was found. `sources` may be globs.
    include_dirs: Words = "."
    sources: Words = ()
    #: Each as NAME or NAME=VALUE.
    defines: Words = ()
    needs: Sequence[Dependency] = ()
    #: Builds for other backends do without it.
    backends: Words = ()
    #: Also tried below each place.
    subfolders: Words = ()
    #: Shows just the marker's folder to the compiler, so that its neighbours shadow nothing.
    isolated: bool = False
    #: Ends the message when it is not found.
    advice: str = ""

    def at(self, *places: str) -> Dependency:
        """Return a copy of this dependency that is looked for in `places` first."""
        return dataclasses.replace(self, places=(*places, *self.all_places))

    @property
    def all_places(self) -> tuple[str | Dependency, ...]:
        return (self.places,) if isinstance(self.places, str) else tuple(self.places)

    def vendored_files(self, project: Path) -> Iterator[Path]:
        """Yield the project's own copies of this dependency's files, and of those that it needs."""
        others = [*self.needs, *(each for each in self.all_places if isinstance(each, Dependency))]
        for other in others:
            yield from other.vendored_files(project)
        for root in self._vendored_roots(project):
            yield root / self.marker
            for folder in words_of(self.include_dirs, f"{self.name}: include_dirs"):
                yield from files_under(root / self._shown(folder))
            for pattern in words_of(self.sources, f"{self.name}: sources"):
                sources = list(root.glob(pattern))
                yield from (*sources, *headers_near(sources, (), root))

    def _shown(self, include_dir: str) -> str:
        return os.path.dirname(self.marker) if self.isolated else include_dir

    def _vendored_roots(self, project: Path) -> list[Path]:
        folders = [
            folder
            for place in self.all_places
            for folder in (
                [project / place] if isinstance(place, str) else place._vendored_roots(project)
            )
        ]
        roots = filter(None, (_root_in(folder, self) for folder in folders))
        return [root for root in roots if root.is_relative_to(project)]


class Found(NamedTuple):
    """A dependency, with the folder in which it was found."""

    dependency: Dependency
    root: Path
    #: In words that hold no path of this machine.
    origin: str


class Finder(NamedTuple):
    """Looks for dependencies in the project and among the installed packages."""

    switches: Switches
    project: Path
    site_dirs: Sequence[Path]
    #: A project's own description of a dependency also holds where another one needs it.
    declared: Mapping[str, Dependency]

    def find(self, wanted: Dependency, inside: tuple[str, ...] = ()) -> list[Found]:
        """Return the place of `wanted`, followed by those of all that it needs."""
        dependency = self.declared.get(wanted.name, wanted)
        if dependency.name in inside:
            circle = " -> ".join([*inside, dependency.name])
            raise InputError(
                f"Dependencies need each other in a circle: {circle}.", code="circular-dependency"
            )
        require_name(dependency.name, "a dependency")
        hosts = [each for each in dependency.all_places if isinstance(each, Dependency)]
        needed = [
            found
            for each in (*hosts, *dependency.needs)
            for found in self.find(each, (*inside, dependency.name))
        ]
        return [self._explicit(dependency) or self._search(dependency, needed), *needed]

    def _explicit(self, dependency: Dependency) -> Found | None:
        """Return the place that <PREFIX>_<NAME>_PATH names, if it is set."""
        variable = self.switches.variable(f"{dependency.name}_PATH")
        if (value := self.switches.env.get(variable)) is None:
            return None
        folder = self.project / os.path.expanduser(value)
        # People also name the include folder itself.
        above = [folder.parent] if dependency.marker.startswith(f"{folder.name}/") else []
        root = next(filter(None, (_root_in(each, dependency) for each in (folder, *above))), None)
        if root is None:
            raise InputError(
                f"{variable}={value} is not {dependency.name}: it has no {dependency.marker}.",
                f"Set {variable} to the folder that holds that file, or unset it.",
                code="missing-dependency",
            )
        return Found(dependency, root, variable)

    def _search(self, dependency: Dependency, needed: list[Found]) -> Found:
        looked = []
        for origin, folders in self._places(dependency, needed):
            for folder in folders:
                if root := _root_in(folder, dependency):
                    return Found(dependency, root, origin)
            looked.append(origin)
        variable = self.switches.variable(f"{dependency.name}_PATH")
        raise ToolchainError(
            f"{dependency.name} was not found: there is no {dependency.marker} in "
            f"{', '.join(looked) or 'any known place'}.",
            f"Set {variable} to the folder that holds that file. {dependency.advice}".strip(),
            code="missing-dependency",
        )

    def _places(
        self, dependency: Dependency, needed: list[Found]
    ) -> Iterator[tuple[str, list[Path]]]:
        for place in dependency.all_places:
            if isinstance(place, Dependency):
                host = next(each for each in needed if each.dependency.name == place.name)
                yield host.origin, [host.root]
            elif place.startswith(_IN_SITE_PACKAGES):
                folder = place.removeprefix(_IN_SITE_PACKAGES)
                yield f"site-packages/{folder}", [each / folder for each in self.site_dirs]
            else:
                yield place, [self.project / os.path.expanduser(place)]


def require_name(name: str, what: str) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII):
        raise InputError(
            f"{name!r} can't name {what}, as it becomes part of a variable and a macro.",
            "Start with a letter, and use letters, digits and underscores.",
            code="bad-extension",
        )


def _root_in(folder: Path, dependency: Dependency) -> Path | None:
    """Return `folder`, or the listed subfolder of it, that holds the dependency's marker."""
    below = words_of(dependency.subfolders, f"{dependency.name}: subfolders")
    roots = (folder, *(folder / each for each in below))
    return next(
        (Path(os.path.normpath(it)) for it in roots if (it / dependency.marker).is_file()), None
    )


CUTLASS = Dependency(
    "cutlass",
    "include/cutlass/cutlass.h",
    (
        "site:cutlass_library/source",
        "site:torch",
        "site:flashinfer/data/cutlass",
        "site:tilelang/3rdparty/cutlass",
    ),
    include_dirs="include",
    backends="cuda",
    advice="Or install nvidia-cutlass; for a matrix cell, list it under build-requires.",
)
CUTLASS_UTIL = Dependency(
    "cutlass_util",
    "tools/util/include/cutlass/util/host_tensor.h",
    (CUTLASS,),
    include_dirs="tools/util/include",
    backends="cuda",
)
CUTLASS_FMHA = Dependency(
    "cutlass_fmha",
    "examples/41_fused_multi_head_attention/kernel_forward.h",
    (CUTLASS,),
    include_dirs="examples/41_fused_multi_head_attention",
    backends="cuda",
)
MEM_EFF_ATTENTION = Dependency(
    "mem_eff_attention",
    "ATen/native/transformers/cuda/mem_eff_attention/kernel_forward.h",
    ("site:torch/include",),
    needs=(CUTLASS,),
    backends="cuda",
    subfolders=("aten/src",),
    isolated=True,
    advice="A checkout of PyTorch will do.",
)
