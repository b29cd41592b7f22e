"""Folders that are installed once, completely or not at all, and then shared."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelwright.errors import ProvisionError
from kernelwright.files import digest, read_json, write_json

Say = Callable[[str], None]

_FORMAT = 1
_MARKER = "kernelwright-install.json"


@dataclass(frozen=True)
class Slot:
    """Where one install lives. It is made in place, since conda prefixes and venvs can't move."""

    folder: Path
    description: str
    #: A file in the folder, without which the install is of no use.
    essential: str

    @classmethod
    def named(cls, stem: Path, recipe: list[str], description: str, essential: str) -> Slot:
        """A changed recipe gets a new folder, so running builds keep theirs."""
        key = digest(str(_FORMAT), str(stem), *recipe)[:10]
        return cls(stem.with_name(f"{stem.name}-{key}"), description, essential)

    def contents(self) -> Any:
        """What the install recorded about itself, or None if it isn't complete."""
        match read_json(self.folder / _MARKER):
            case {"format": version, "contents": contents} if version == _FORMAT:
                return contents if (self.folder / self.essential).exists() else None
        return None

    def ensure(self, install: Callable[[], object], say: Say) -> Any:
        """The contents, after running `install` if need be. It returns them as a JSON value."""
        if (contents := self.contents()) is not None:
            return contents
        try:
            with self._locked(say):
                if self.contents() is None:
                    self._install(install, say)
        except OSError as error:
            raise ProvisionError(
                f"Could not install {self.description} in {self.folder}: {error}.",
                "Set KERNELWRIGHT_HOME to a writable folder with enough free space.",
            ) from None
        return self.contents()

    def _install(self, install: Callable[[], object], say: Say) -> None:
        say(f"Installing {self.description}")
        (self.folder / _MARKER).unlink(missing_ok=True)
        if self.folder.exists():
            shutil.rmtree(self.folder)
        try:
            contents = install()
            if not (self.folder / self.essential).exists():
                raise ProvisionError(
                    f"{self.description} was installed without {self.essential}.",
                    "Check that your package mirror is complete, or choose another version.",
                )
            write_json(self.folder / _MARKER, {"format": _FORMAT, "contents": contents})
        except BaseException:
            shutil.rmtree(self.folder, ignore_errors=True)
            raise

    @contextlib.contextmanager
    def _locked(self, say: Say) -> Iterator[None]:
        import filelock  # slow to import, and a warm call has no use for it

        self.folder.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(f"{self.folder}.lock")
        try:
            lock.acquire(timeout=0)
        except filelock.Timeout:
            say(f"Waiting for another process to install {self.description}")
            lock.acquire()
        try:
            yield
        finally:
            lock.release()
