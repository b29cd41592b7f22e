"""Find the git-ignored sources that a project's build would take, if its copy held them.

A build can list a folder in many ways: a glob, `os.walk`, make's `wildcard`, CMake or a shell. So
the copy gets a decoy in place of each ignored source, which any of them finds and none can compile.
"""

from __future__ import annotations

import os
import zipfile
from collections.abc import Callable, Collection
from pathlib import Path

from kernelwright.environment import Environment
from kernelwright.errors import KernelwrightError, WrongWheelError
from kernelwright.launcher.events import Compile
from kernelwright.ownership import FolderKind
from kernelwright.pipeline.workspace import Workspace
from kernelwright.project.checkout.snapshot import Snapshot

_LABEL = "kernelwright left out this source, as git ignores it"
_NAMES_SHOWN = 10


def build_minding_ignored(space: Workspace, snapshot: Snapshot, build: Callable[[], Path]) -> Path:
    """Return the wheel that `build` makes, unless it lacks a source because git ignores that.

    A build that may have been upset by a decoy runs again without, since it may well generate or
    fetch that file itself when it is absent.
    """
    decoys = list(snapshot.ignored)
    if not decoys:
        return build()
    # A build stops at its first error, so each round may uncover further decoys that it takes.
    while True:
        wheel, compiled, shipped = _try_with(decoys, space, build)
        if wheel and not compiled and not shipped:
            return wheel

        _start_afresh(space, snapshot)
        try:
            wheel = build()
        except KernelwrightError as error:
            _require_generated(compiled, space, snapshot, after=error.message)
            raise
        _require_generated(compiled, space, snapshot)
        if absent := _absent(shipped, space, snapshot):
            space.journal.note(f"Not shipped, as git ignores it and `copy` lacks it: {absent}.")

        not_generated = [name for name in decoys if not (space.top / name).exists()]
        if not not_generated or not_generated == decoys:
            return wheel
        decoys = not_generated
        _start_afresh(space, snapshot)


def _try_with(
    decoys: Collection[str], space: Workspace, build: Callable[[], Path]
) -> tuple[Path | None, list[str], list[str]]:
    """Build among decoys. Returns any wheel, the decoys that were compiled, and those packaged."""
    _plant(decoys, space.top)
    try:
        wheel, complaints = build(), ""
    except KernelwrightError as error:
        wheel, complaints = None, str(error)
    complaints += "".join(event.messages for event in space.journal.events(Compile))
    packaged = _decoys_in(wheel) if wheel else ""
    return wheel, _named_in(complaints, decoys), _named_in(packaged, decoys)


def _decoy_text(name: str) -> str:
    """What marks the decoy for `name` in a compiler's message. No name can end the string."""
    return f"{_LABEL} ({name.encode('utf-8', 'surrogateescape').hex()})"


def _plant(names: Collection[str], top: Path) -> None:
    for name in names:
        decoy = top / name
        decoy.parent.mkdir(parents=True, exist_ok=True)
        with decoy.open("x", encoding="ascii") as file:
            file.write(f'#error "{_decoy_text(name)}"\n')


def _named_in(text: str, names: Collection[str]) -> list[str]:
    return [name for name in names if _decoy_text(name) in text]


def _decoys_in(wheel: Path) -> str:
    """The text of every decoy that was packaged as a data file."""
    start = f'#error "{_LABEL}'.encode()
    found = []
    with zipfile.ZipFile(wheel) as archive:
        for member in archive.infolist():
            with archive.open(member) as file:
                if file.read(len(start)) == start:
                    found.append((start + file.read()).decode("ascii", "replace"))
    return "".join(found)


def _start_afresh(space: Workspace, snapshot: Snapshot) -> None:
    """Replace the copy of the project, and forget what was built in it."""
    # A cell's workspace is made afresh for each build, so all that lies in it is ours.
    workspace = FolderKind("cell's workspace", recognise=lambda folder: folder == space.folder)
    for leftover in (space.top.parent, space.folder / "built"):
        workspace.remove_inside(space.folder, leftover)
    snapshot.copy_into(space.top.parent, Environment(space.variables))
    space.journal.start()


def _absent(names: Collection[str], space: Workspace, snapshot: Snapshot) -> str:
    """Those of `names` that the build did not make itself, as a list to show."""
    shown = []
    for name in sorted(names):
        if not (space.top / name).exists():
            shown.append(os.path.relpath(snapshot.top / name, snapshot.project))
    more = f" and {len(shown) - _NAMES_SHOWN} more" if len(shown) > _NAMES_SHOWN else ""
    return ", ".join(shown[:_NAMES_SHOWN]) + more


def _require_generated(
    taken: Collection[str], space: Workspace, snapshot: Snapshot, after: str = ""
) -> None:
    """Raise unless the build made each of `taken` itself. `after` is how it failed, if it did."""
    if absent := _absent(taken, space, snapshot):
        outcome = f"\nThe build then failed: {after}" if after else ""
        raise WrongWheelError(
            f"The build would compile {absent}, which git ignores and so a cell leaves out."
            + outcome,
            "List each under `copy` in the settings, or commit it. If it is a leftover, delete it.",
        )
