"""Find the git submodules of a project that were never checked out."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from kernelwright.project.checkout.git import is_repository

_PATH = re.compile(r'^\s*path\s*=\s*"?(.+?)"?\s*$', re.MULTILINE)


def submodule_notes(project: Path) -> list[str]:
    """Return a note that names the empty submodules, if there are any."""
    top = next(filter(is_repository, (project, *project.parents)), project)
    empty = {*_empty_below(project), *_empty_below(top)}
    if is_repository(top):  # git makes a folder for each submodule that it still has.
        empty = set(filter(os.path.isdir, empty))
    if not empty:
        return []
    names = ", ".join(sorted(os.path.relpath(each, project) for each in empty))
    cure = "run `git submodule update --init --recursive`"
    if not is_repository(top):
        cure = "name the repository as git+URL, since its archives leave submodules out"
    return [f"These git submodules are empty: {names}. If the build needs them, {cure}."]


def _empty_below(folder: Path) -> Iterator[Path]:
    listing = folder / ".gitmodules"
    if not listing.is_file():
        return
    for name in _PATH.findall(os.fsdecode(listing.read_bytes())):
        submodule = folder / name
        if folder.resolve() not in Path(os.path.realpath(submodule)).parents:
            continue
        if not os.path.isdir(submodule) or set(os.listdir(submodule)) <= {".git"}:
            yield submodule
        else:
            yield from _empty_below(submodule)
