"""Delete and replace only what kernelwright provably made.

There are three proofs. A marker says that a whole folder is ours. A list of checksums, in a marker
or a manifest, says which files are. A folder that has no marker may be recognised by its contents.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from kernelwright.errors import InputError
from kernelwright.files import PARTIAL_NAME, read_json, sha256_of, write_atomically, write_json
from kernelwright.text import some_of

MARKER_NAME = ".kernelwright-owned"

_FORMAT = 1


class ForeignFilesError(InputError):
    """Going on would delete or overwrite something that kernelwright did not make."""

    code = "foreign-files"


class FolderKind(NamedTuple):
    """One purpose for which we make folders. A folder of one kind is foreign to all others."""

    #: Markers hold this name, and messages show it, such as "release folder".
    name: str
    #: What the user can do about a foreign folder.
    advice: str = "Move it away, and try again."
    #: Tells whether everything in a folder that has no marker is ours.
    recognise: Callable[[Path], bool] | None = None
    #: Puts the marker next to the folder, for tools that insist on making the folder themselves.
    marker_beside: bool = False

    def owns(self, folder: Path) -> bool:
        """Whether the folder exists, and all that it holds is ours to delete."""
        if not folder.is_dir():
            return False
        marker = self._read_marker(folder)
        if marker is None:
            return self.recognise is not None and self.recognise(folder)
        return not _unlisted_files(folder, marker)

    def require(self, folder: Path) -> None:
        """Raise ForeignFilesError unless the folder is missing, empty or ours. Writes nothing."""
        if not os.path.lexists(folder):
            return
        if not folder.is_dir():
            raise ForeignFilesError(f"{folder} is not a folder.", self.advice)
        # Another process may be writing the marker just now.
        names = sorted(name for name in os.listdir(folder) if not PARTIAL_NAME.fullmatch(name))
        if not names or self.owns(folder):
            return
        if marker := self._read_marker(folder):
            names = _unlisted_files(folder, marker)
        raise ForeignFilesError(
            f"{folder} can't be used as a {self.name}, as it holds files that kernelwright "
            f"can't tell to be its own: {some_of(names)}. Nothing was touched.",
            self.advice,
        )

    def claim(self, folder: Path) -> None:
        """Make or adopt the folder, and mark it as ours with whatever it comes to hold.

        With `marker_beside`, only the marker is written.
        """
        self.require(folder)
        self.mark(folder)

    def mark(self, folder: Path) -> None:
        """Mark a folder whose name we made up, inside one of our own, whatever it holds."""
        write_json(self._marker_of(folder), {"format": _FORMAT, "kind": self.name})

    def remove(self, folder: Path) -> None:
        """Delete the folder, if there is one. A foreign one raises ForeignFilesError."""
        if folder.is_symlink():
            raise ForeignFilesError(f"{folder} is a link, and not a {self.name}.", self.advice)
        self.require(folder)
        marker = self._marker_of(folder)
        if folder.exists():
            # The marker goes last, so that an interrupted removal can be taken up again.
            if self._read_marker(folder) is None and os.listdir(folder):
                self.claim(folder)
            for path in list(folder.iterdir()):
                if path != marker:
                    _delete(path)
            _delete(folder)
        if self._read_marker(folder) is not None:
            marker.unlink(missing_ok=True)

    def renew(self, folder: Path) -> None:
        """Delete the folder, and claim an empty one in its place."""
        self.remove(folder)
        self.claim(folder)

    def remove_inside(self, folder: Path, path: Path) -> None:
        """Delete a file, link or tree below a folder of ours, if there is one."""
        if not os.path.lexists(path):
            return
        self.require(folder)
        if not is_inside(folder, path):
            raise ForeignFilesError(f"{path} leads out of {folder}.", self.advice)
        _delete(path)

    @contextlib.contextmanager
    def replacing(self, folder: Path) -> Iterator[Path]:
        """Yield an empty folder, which takes the place of `folder` if the block ends well.

        Its marker lists every file, so that one which the user adds or edits later is safe.
        """
        self.require(folder)
        folder = folder.resolve()
        with scratch_folder(folder.parent, f".{folder.name[:40]}-") as stage:
            write_atomically(stage / ".gitignore", "*\n")
            new, old = stage / "new", stage / "old"
            new.mkdir()
            yield new
            files = {name: _checksum(new / name) for name in files_in(new)}
            write_json(new / MARKER_NAME, {"format": _FORMAT, "kind": self.name, "files": files})
            self.require(folder)  # The user may have added a file meanwhile.
            try:
                if folder.exists():
                    folder.rename(old)
                new.rename(folder)
            finally:
                if old.exists() and not folder.exists():
                    old.rename(folder)

    def _marker_of(self, folder: Path) -> Path:
        if self.marker_beside:
            return folder.with_name(folder.name + MARKER_NAME)
        return folder / MARKER_NAME

    def _read_marker(self, folder: Path) -> dict[str, Any] | None:
        marker = read_json(self._marker_of(folder))
        found = (marker.get("format"), marker.get("kind")) if isinstance(marker, dict) else None
        return marker if found == (_FORMAT, self.name) else None


#: Holds the launcher's shims and journal, and the objects of the libraries that we build.
BUILD_FOLDER = FolderKind("build folder")
#: Holds one cell's private copy of the project.
CELL_FOLDER = FolderKind("cell folder")


@contextlib.contextmanager
def scratch_folder(parent: Path, prefix: str) -> Iterator[Path]:
    """Yield a folder with a new name in `parent`, and delete it afterwards."""
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=prefix, dir=parent, ignore_cleanup_errors=True) as name:
        yield Path(name)


def remove_listed(folder: Path, name: str, sha256: str) -> bool:
    """Delete a file that a manifest of ours lists, if it is unchanged. Returns whether it did."""

    def is_listed(path: Path) -> bool:
        return is_inside(folder, path) and path.is_file() and sha256_of(path) == sha256

    return remove_recognised(folder / name, is_listed)


def remove_recognised(path: Path, recognise: Callable[[Path], bool]) -> bool:
    """Delete a file or link if `recognise` proves it ours. Returns whether it did."""
    try:
        if not recognise(path):
            return False
        path.unlink()
    except OSError:
        return False
    return True


def move_to_free_place(path: Path, place: Path) -> None:
    """Move a file or link. It replaces nothing, so no data is lost."""
    if os.path.lexists(place):
        raise FileExistsError(f"{place} is in the way")
    place.parent.mkdir(parents=True, exist_ok=True)
    shutil.move(path, place)


def remove_if_empty(folders: Iterable[Path]) -> None:
    """Delete each of these folders that holds nothing, the innermost first."""
    for folder in sorted(folders, reverse=True):
        with contextlib.suppress(OSError):
            folder.rmdir()


def files_in(folder: Path) -> list[str]:
    """Returns the relative path of every file and link below the folder, except for its marker."""
    paths = [path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()]
    names = {str(path.relative_to(folder)) for path in paths}
    return sorted(names - {MARKER_NAME})


def is_inside(folder: Path, path: Path) -> bool:
    """Whether `path` lies below `folder`, with no ".." or link on the way that leads elsewhere."""
    return path.name != ".." and path.parent.resolve().is_relative_to(folder.resolve())


def _unlisted_files(folder: Path, marker: dict[str, Any]) -> list[str]:
    """Returns the files that the marker does not list with their present checksum.

    A marker that has no list covers every file.
    """
    if "files" not in marker:
        return []
    listed = marker["files"] if isinstance(marker["files"], dict) else {}
    return [name for name in files_in(folder) if listed.get(name) != _checksum(folder / name)]


def _checksum(path: Path) -> str:
    if path.is_symlink():
        return f"link to {os.readlink(path)}"
    return sha256_of(path) if path.is_file() else "special file"


def _delete(path: Path) -> None:
    """Delete a file, a link or a tree. Links are never followed."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    try:
        shutil.rmtree(path)
    except PermissionError:
        # A project's build may leave read-only folders behind.
        _make_writable(path)
        shutil.rmtree(path)


def _make_writable(folder: Path) -> None:
    folder.chmod(0o700)
    for child in folder.iterdir():
        if child.is_dir() and not child.is_symlink():
            _make_writable(child)
