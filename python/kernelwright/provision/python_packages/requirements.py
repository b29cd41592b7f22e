"""Merging a project's build requirements with our pinned build tools."""

from __future__ import annotations

import importlib.metadata
from collections.abc import Iterable, Sequence

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from kernelwright.compat import applies
from kernelwright.data import table
from kernelwright.errors import InputError
from kernelwright.reporting import say
from kernelwright.toolchain.torch import TorchInstall
from kernelwright.versions import Release


class Preferred(str):
    """One of our pins, as name==version. Its version gives way to all that the project requires."""

    @property
    def name(self) -> str:
        return self.partition("==")[0]


def parse_requirements(texts: Iterable[str], python: Release) -> list[Requirement]:
    """Parse requirements, and return those that apply to this Python, without their markers."""
    applying = []
    for text in texts:
        try:
            requirement = Requirement(text)
        except InvalidRequirement:
            raise InputError(
                f"{text!r} is not a requirement.",
                'Write it like "numpy>=2" or "name @ URL".',
                code="bad-requirement",
            ) from None
        if applies(requirement, python):
            requirement.marker = None
            requirement.name = canonicalize_name(requirement.name)
            applying.append(requirement)
    return applying


def with_build_tools(
    wanted: Sequence[Requirement], python: Release, torch: TorchInstall | None
) -> list[str]:
    """Add our pinned build tools to `wanted`. A pin gives way where the project rules it out."""
    floor = _oldest_setuptools(torch, python)
    kept = [each for each in wanted if _is_kept(each, floor, torch)]
    kept.append(Requirement(f"setuptools>={floor}"))
    pins = {pin.name: pin for pin in parse_requirements(table("pins")["build_tools"], python)}
    rest = [each for each in kept if each.name not in pins or not _admits(each, pins[each.name])]
    for requirement in rest:
        pins.pop(requirement.name, None)
    # Where the pins meet all that is wanted, they stand alone, so that projects share them.
    required = sorted(set(map(str, kept))) if rest else []
    return [*required, *map(Preferred, pins.values())]


def _is_kept(wanted: Requirement, floor: Version, torch: TorchInstall | None) -> bool:
    if wanted.name == "torch" and torch:
        if wanted.url or not wanted.specifier.contains(torch.version, prereleases=True):
            say(f"The project asks for {wanted}; using this cell's torch {torch.version} instead")
        return False
    if wanted.name == "setuptools" and not _reaches(wanted.specifier, floor):
        say(f"The project asks for {wanted}, but the build needs {floor} or newer; overriding it")
        return False
    return True


def _admits(requirement: Requirement, pin: Requirement) -> bool:
    (pinned,) = pin.specifier
    return not (requirement.url or requirement.extras) and pinned.version in requirement.specifier


def _reaches(specifiers: SpecifierSet, floor: Version) -> bool:
    """Whether no clause caps the version below `floor`."""
    return all(
        clause.operator in (">", ">=", "!=")
        or clause.contains(str(floor))
        or Version(clause.version.removesuffix(".*")) > floor
        for clause in specifiers
    )


def _oldest_setuptools(torch: TorchInstall | None, python: Release) -> Version:
    path = [str(torch.site_dir)] if torch else []
    floors = [
        Version(clause.version)
        for found in importlib.metadata.distributions(name="torch", path=path)
        for needed in parse_requirements(found.requires or (), python)
        for clause in needed.specifier
        if needed.name == "setuptools" and clause.operator == ">="
    ]
    return max([Version(table("pins")["oldest_setuptools"]), *floors])
