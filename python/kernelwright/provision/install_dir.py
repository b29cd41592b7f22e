"""Folders that are installed once, completely or not at all, and then shared."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelwright.environment import Environment
from kernelwright.errors import ProvisionError
from kernelwright.files import digest, locked, read_json, write_json
from kernelwright.ownership import FolderKind
from kernelwright.provision.completeness import (
    INSTALL_MARKER,
    INVENTORY_NAME,
    first_missing,
    write_inventory,
)
from kernelwright.provision.home.contents import INSTALL
from kernelwright.provision.home.in_use import hold
from kernelwright.provision.home.room import room_for
from kernelwright.reporting import say

_FORMAT = 1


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
        """Run `install` unless the folder is whole, and return the JSON value that it gave.

        The folder is then held as in use. With `env`, room is made in its home, if that is capped.
        """
        hold(self.folder)
        try:
            if self.is_whole():
                return self.contents()
            self._kind().require(self.folder)  # before our lock file can vouch for the folder
            with room_for(self.folder, env), locked(self._lock_file, required=True):
                if not self.is_whole():
                    self._install(install)
        except OSError as error:
            raise ProvisionError(
                f"Could not install {self.description} in {self.folder}: {error}.",
                "Set KERNELWRIGHT_HOME to a writable folder with enough free space.",
            ) from None
        return self.contents()

    def is_whole(self) -> bool:
        """Whether the install was finished, and none of its files has gone since."""
        contents = self.contents()
        return contents is not None and first_missing(self.folder, contents) is None

    def _kind(self) -> FolderKind:
        return INSTALL._replace(recognise=self._was_installed)

    def _was_installed(self, folder: Path) -> bool:
        """Whether an install, finished or not, left a trace at this name, which holds our hash."""
        traces = (INSTALL_MARKER, INVENTORY_NAME, self.essential, "conda-meta", "pyvenv.cfg")
        return self._lock_file.exists() or any((folder / trace).exists() for trace in traces)

    @property
    def _lock_file(self) -> Path:
        return Path(f"{self.folder}.lock")

    def _install(self, install: Callable[[], object]) -> None:
        earlier, kind = self.contents(), self._kind()
        missing = None if earlier is None else first_missing(self.folder, earlier)
        again = f" again, as {missing} has gone from {self.folder}" if missing else ""
        say(f"Installing {self.description}{again}")
        kind.remove_inside(
            self.folder, self.folder / INSTALL_MARKER
        )  # so that no other process uses it
        kind.renew(self.folder)
        try:
            contents = install()
            if not (self.folder / self.essential).exists():
                raise ProvisionError(
                    f"{self.description} was installed without {self.essential}.",
                    "Check that your package mirror is complete, or choose another version.",
                )
            write_inventory(self.folder)
            write_json(self.folder / INSTALL_MARKER, {"format": _FORMAT, "contents": contents})
        except BaseException:
            with contextlib.suppress(OSError):
                kind.remove(self.folder)
            raise
