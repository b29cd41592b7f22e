"""Changing an environment all at once.

Packages are installed into a folder inside the environment, where a failure harms nothing. Only
renames then bring them into place. They are listed first, so that they can be undone after a kill.
"""

import contextlib
import fcntl
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

from kernelwright.errors import ProvisionError
from kernelwright.files import read_json, write_json
from kernelwright.ownership import FolderKind, move_to_free_place, remove_if_empty
from kernelwright.reporting import say

_STAGE = FolderKind("stage of an install")
_STAGE_NAME, _JOURNAL_NAME = ".kernelwright-stage", "moves.json"


@contextlib.contextmanager
def stage_in(site: Path) -> Iterator[Path]:
    """Yield an empty folder in `site`, after any other install there has ended or been undone."""
    stage = site / _STAGE_NAME
    try:
        with contextlib.ExitStack() as stack:
            site.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(site, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            with contextlib.suppress(OSError):  # Some network file systems can't lock a folder.
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            if (stage / _JOURNAL_NAME).exists():
                say(f"Undoing an install into {site} that was cut short")
            _clear(stage)
            stack.callback(_clear, stage)
            _STAGE.claim(stage)
            yield stage
    except OSError as error:
        raise ProvisionError(
            f"Nothing was installed into {site}: {error}.",
            "Check the free space and the permissions there.",
            code="cannot-write",
        ) from None


def undo_unfinished(site: Path) -> None:
    """Put the environment back as it was before an install that was killed, if there was one."""
    if (site / _STAGE_NAME).exists():
        with stage_in(site):
            pass


def swap(
    stage: Path, old: Iterable[Path], new: Mapping[Path, Path], check: Callable[[], object] = tuple
) -> None:
    """Take the `old` files away, and put each staged `new` one at the place that is its key.

    If `check` then raises, or is killed, that is undone too.
    """
    replaced = [place for place in new if place.is_file() or place.is_symlink()]
    # A package is listed as installed only while all its files are there.
    leaving = sorted({*old, *replaced}, key=lambda path: not _is_metadata(path))
    moves_out = [(path, stage / "old" / str(number)) for number, path in enumerate(leaving)]
    moves_in = [(new[place], place) for place in sorted(new, key=_is_metadata)]
    folders = {folder for place in new for folder in place.parents}
    journal = {
        "moves": [[str(at), str(to), at.lstat().st_mtime_ns] for at, to in moves_out + moves_in],
        "made": [str(folder) for folder in folders if not folder.is_dir()],
    }
    write_json(stage / _JOURNAL_NAME, journal)
    for at, to in moves_out:
        move_to_free_place(at, to)
    # Python would import an emptied folder as a package.
    vacated = {folder for path in leaving for folder in path.parents} - folders
    remove_if_empty(folder for folder in vacated if folder.is_relative_to(stage.parent))
    for at, to in moves_in:
        move_to_free_place(at, to)
    check()
    _STAGE.remove_inside(stage, stage / _JOURNAL_NAME)


def _is_metadata(path: Path) -> bool:
    return path.parent.name.endswith("-info")


def _clear(stage: Path) -> None:
    """Undo the moves of an unfinished swap, and remove the stage."""
    journal = read_json(stage / _JOURNAL_NAME) or {"moves": [], "made": []}
    for at, to, modified in reversed(journal["moves"]):
        # The time tells our file from one that another installer has put there since.
        if not os.path.isfile(at) and os.path.lexists(to) and os.lstat(to).st_mtime_ns == modified:
            if os.path.isdir(at):  # A folder was made where this file had been.
                remove_if_empty(map(Path, journal["made"]))
            with contextlib.suppress(FileExistsError):
                move_to_free_place(Path(to), Path(at))
    remove_if_empty(map(Path, journal["made"]))
    _STAGE.remove_inside(stage, stage / _JOURNAL_NAME)
    _STAGE.remove(stage)
