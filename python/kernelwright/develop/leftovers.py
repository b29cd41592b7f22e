"""List the folders of editable installs, and remove those that no import can reach any more."""

import contextlib
import os
from pathlib import Path

from kernelwright.develop.request import EDITABLE_FOLDER, Request, editable_root, lock_of
from kernelwright.environment import Environment
from kernelwright.errors import InputError
from kernelwright.files import locked
from kernelwright.provision.home import space_of


def editable_folders(env: Environment) -> list[Path]:
    return sorted(filter(EDITABLE_FOLDER.owns, editable_root(env).glob("*/*")))


def remove_abandoned(env: Environment) -> int:
    """Remove the installs that were undone or lost their checkout, and return the bytes freed."""
    freed = 0
    for folder in editable_folders(env):
        # A request that can't be read may be a later release's, so its folder stays.
        with contextlib.suppress(InputError):
            if _is_abandoned(folder):
                with locked(lock_of(folder)):
                    if _is_abandoned(folder):  # It may have been in the midst of an install.
                        freed += space_of([folder]).own
                        EDITABLE_FOLDER.remove(folder)
    return freed


def _is_abandoned(folder: Path) -> bool:
    request = Request.read(folder, whole=False)
    needed = filter(None, (request.project, request.python, request.private_file))
    return not all(map(os.path.exists, needed))
