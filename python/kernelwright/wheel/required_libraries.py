"""Find the shared libraries that a wheel's own requirements install.

A bundled copy of one would be loaded beside the requirement's, with state of its own.
"""

from __future__ import annotations

import csv
import importlib.metadata
import posixpath
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from kernelwright.binary.elf import read_elf
from kernelwright.binary.tables import DamagedBinaryError
from kernelwright.compat import applies
from kernelwright.record import RequiredLibrary
from kernelwright.reporting import say
from kernelwright.versions import Release
from kernelwright.wheel.contents import Contents
from kernelwright.wheel.libraries import provider_of, stem_of

_LIBRARY_NAME = re.compile(r".+\.so(\.[\d.]+)?")


def libraries_of_requirements(
    contents: Contents, site_dirs: Sequence[Path], python: Release
) -> dict[str, RequiredLibrary]:
    """Returns, by name, the libraries that the wheel's requirements installed in `site_dirs`.

    It is empty if the wheel needs no library that would otherwise be bundled.
    """
    needed = contents.needed_libraries
    unknown = {
        name for name in needed if not provider_of(name) and not contents.members_named(name)
    }
    if not unknown:
        return {}
    unknown_stems = set(map(stem_of, unknown))
    found: dict[str, RequiredLibrary] = {}
    for own, requirement, package in _installed(contents.requirements, site_dirs, python):
        for path in _libraries_in(package):
            name = posixpath.basename(path)
            if name not in unknown and stem_of(name) in unknown_stems:
                # A wheel holds no links, so its libfoo.so may be what is needed as libfoo.so.1.
                name = _soname(Path(str(package.locate_file(path)))) or name
            if name in found or provider_of(name) or contents.members_named(name):
                continue
            found[name] = RequiredLibrary(name, own, path)
            is_admitted = requirement.specifier.contains(package.version, prereleases=True)
            if name in unknown and not is_admitted:
                say(
                    f"Warning: {name} is checked in {requirement.name} {package.version}, which "
                    f"the build has, but users get {requirement}. Build with a version that fits."
                )
    return found


def _installed(
    requirements: Sequence[Requirement], site_dirs: Sequence[Path], python: Release
) -> Iterator[tuple[str, Requirement, importlib.metadata.Distribution]]:
    """Yields each installed package that the requirements lead to, the nearest first.

    With it come the name of the requirement that leads there, and the one that names it.
    """
    search_path = [str(folder) for folder in site_dirs]
    queue: list[tuple[str, Requirement, str]] = [
        (canonicalize_name(each.name), each, "") for each in requirements
    ]
    seen = set()
    for own, requirement, extra in queue:
        if not applies(requirement, python, extra):
            continue
        key = (canonicalize_name(requirement.name), frozenset(requirement.extras))
        if key in seen:
            continue
        seen.add(key)
        candidates = importlib.metadata.distributions(name=requirement.name, path=search_path)
        package = next(iter(candidates), None)
        if package is None:
            continue
        yield own, requirement, package
        for further in _requirements_of(package):
            queue += [(own, further, extra) for extra in sorted(requirement.extras) or [""]]


def _requirements_of(package: importlib.metadata.Distribution) -> Iterator[Requirement]:
    for text in package.requires or ():
        try:
            yield Requirement(text)
        except InvalidRequirement:
            continue  # An old package's metadata is no fault of this project.


def _libraries_in(package: importlib.metadata.Distribution) -> Iterator[str]:
    """Yields a package's libraries, except auditwheel's copies, whose names keep changing."""
    rows = csv.reader((package.read_text("RECORD") or "").splitlines())
    for path, *_ in filter(None, rows):
        folder, name = posixpath.split(path)
        is_private = folder.endswith(".libs")
        if _LIBRARY_NAME.fullmatch(name) and not is_private and not posixpath.isabs(path):
            yield posixpath.normpath(path)


def _soname(library: Path) -> str | None:
    try:
        return read_elf(library).soname
    except (DamagedBinaryError, OSError):
        return None
