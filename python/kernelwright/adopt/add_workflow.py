"""Write the GitHub workflows into the repository that holds a project."""

from __future__ import annotations

import itertools
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.requirements import Requirement

from kernelwright.adopt.init import create
from kernelwright.adopt.origin import own_requirement
from kernelwright.release.workflow import FOLDER, SIGNATURE, WORKFLOWS, workflow_text
from kernelwright.reporting import say
from kernelwright.versions import Release


def add_workflow(folder: Path) -> None:
    """Write the workflows for releases and for pull requests. No existing file is touched."""
    root = folder.resolve()
    top = next((each for each in (root, *root.parents) if (each / ".git").exists()), root)
    requirement = own_requirement()
    origin = urlsplit(Requirement(requirement).url or "")
    is_local = origin.scheme.endswith("file")
    if origin.scheme == "file" and (path := Path(unquote(origin.path))).is_relative_to(top):
        requirement, is_local = _from_top(path, top), False
    python, written = Release(*sys.version_info[:2]), []
    for name in WORKFLOWS:
        text = workflow_text(name, requirement, _from_top(root, top), python)
        if create(_place_for(name, top / FOLDER), text):
            written.append(name)
    if "release" in written:
        say("To test releases on a GPU, put a runner's label in the variable GPU_RUNNER.")
    if written and is_local:
        say("A runner can't reach this kernelwright: set KERNELWRIGHT there to a git URL.")


def _place_for(name: str, folder: Path) -> Path:
    """Return the first path for this workflow that none of the project's own has taken."""
    stems = itertools.chain(
        [name, f"kernelwright-{name}"], (f"kernelwright-{name}-{n}" for n in itertools.count(2))
    )
    paths = (folder / f"{stem}.yml" for stem in stems)
    return next(path for path in paths if not path.exists() or _is_ours(path))


def _is_ours(path: Path) -> bool:
    return path.is_file() and SIGNATURE.encode() in path.read_bytes()


def _from_top(path: Path, top: Path) -> str:
    """Return `path` relative to `top`, with a dot in front so that pip takes it for a path."""
    return "." if path == top else f"./{path.relative_to(top)}"
