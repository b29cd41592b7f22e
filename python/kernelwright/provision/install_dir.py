"""Folders that are installed once, completely or not at all, and then shared."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelwright.environment import Environment
from kernelwright.errors import ProvisionError
from kernelwright.files import digest, locked, read_json, write_json
from kernelwright.ownership import files_in
from kernelwright.provision.home import INSTALL, INSTALL_MARKER, hold, room_for
from kernelwright.reporting import say

_FORMAT = 1
_INVENTORY = "kernelwright-files.json"


@dataclass(frozen=True)
class InstallDir:
    """Where one install lives. It is made in place, since conda prefixes and venvs can't move."""

    folder: Path
    description: str
    #: A file in the folder, without which the install is of no use.
    essential: str

    @classmethod
    def named(cls, stem: Path, recipe: list[str], description: str, essential: str) -> InstallDir:
        """Name the folder after `stem` and a hash of `recipe`, all that decides its content.

        A changed recipe gets a new folder, so running builds keep theirs.
        """
        key = digest(str(_FORMAT), str(stem), *recipe)[:10]
        return cls(stem.with_name(f"{stem.name}-{key}"), description, essential)

    def contents(self) -> Any:
        """What the install recorded about itself, or None if it never finished.

        This is a quick look. `is_whole` also checks that no file has gone since.
        """
        match read_json(self.folder / INSTALL_MARKER):
            case {"format": version, "contents": contents} if version == _FORMAT:
                return contents if (self.folder / self.essential).exists() else None
        return None

    def ensure(self, install: Callable[[], object], env: Environment | None = None) -> Any:
        """Run `install` unless the folder is whole, and return the JSON value that it gave, or [].

        The folder is then held as in use. With `env`, room is made in its home, if that is capped.
        """
        hold(self.folder)
        try:
            if self.is_whole():
                return self.contents()
            with room_for(self.folder, env), locked(Path(f"{self.folder}.lock"), required=True):
                if not self.is_whole():
                    self._install(install)
        except OSError as error:
            raise ProvisionError(
                f"Could not install {self.description} in {self.folder}: {error}.",
                "Set KERNELWRIGHT_HOME to a writable folder with enough free space.",
                code="cannot-write",
            ) from None
        return self.contents()

    def is_whole(self) -> bool:
        """Whether the install was finished, and none of its files has gone since."""
        return self.contents() is not None and self._first_missing() is None

    def _first_missing(self) -> str | None:
        """Return a file that has gone from a finished install. Each folder is listed only once."""
        inventory = read_json(self.folder / _INVENTORY)
        if not isinstance(inventory, list):
            return _INVENTORY
        names_by_folder: dict[str, set[str]] = {}
        for path in map(str, inventory):
            folder, _, name = path.rpartition("/")
            if "__pycache__" not in folder:  # Python writes these again.
                names_by_folder.setdefault(folder, set()).add(name)
        for folder, names in names_by_folder.items():
            with contextlib.suppress(OSError):
                names.difference_update(os.listdir(self.folder / folder))
            if names:
                return os.path.join(folder, min(names))
        return None

    def _install(self, install: Callable[[], object]) -> None:
        missing = None if self.contents() is None else self._first_missing()
        again = f" again, as {missing} has gone from {self.folder}" if missing else ""
        say(f"Installing {self.description}{again}")
        INSTALL.claim(self.folder)
        # The marker goes first, so that no other process uses what is left.
        INSTALL.remove_inside(self.folder, self.folder / INSTALL_MARKER)
        INSTALL.renew(self.folder)
        try:
            contents = install() or []  # None would read as an install that never finished.
            if not (self.folder / self.essential).exists():
                raise ProvisionError(
                    f"{self.description} was installed without {self.essential}.",
                    "Check that your package mirror is complete, or choose another version.",
                )
            write_json(self.folder / _INVENTORY, files_in(self.folder))
            write_json(self.folder / INSTALL_MARKER, {"format": _FORMAT, "contents": contents})
        except BaseException:
            with contextlib.suppress(OSError):
                INSTALL.remove(self.folder)
            raise
