"""What a path was like when a build used it, and whether it still is."""

import functools
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from kernelwright.files import digest
from kernelwright.stamps import UNSETTLED, Stamp, is_settled, stamp_of

#: A file's stamp, or a text for the names in a folder. If the build only asked whether the path
#: exists, it is the answer.
Sighting = Stamp | str | bool
Sightings = Mapping[str, Sighting]

_BY_PRODUCT_NAMES = ("__pycache__", "build", "dist", "4913")  # vim tries the last before it saves
_BY_PRODUCT_SUFFIXES = ("~", ".egg-info", ".log", ".pyc")


def is_by_product(name: str) -> bool:
    """Tell whether editors, Python or packaging leave files of this name among the sources."""
    is_hidden = name.startswith((".", "#"))
    return is_hidden or name in _BY_PRODUCT_NAMES or name.endswith(_BY_PRODUCT_SUFFIXES)


def is_in_package(path: str) -> bool:
    return "/site-packages/" in f"{path}/" or "/dist-packages/" in f"{path}/"


def look_at(path: str) -> Sighting:
    """Return what the path is like now.

    A folder goes by its names, since an editor that saves one file also changes the folder's stamp.
    Those of binaries are spelt out, so that a comparison can pass over the build's own.
    """
    try:
        names = {name for name in os.listdir(path) if not is_by_product(name)}
        inode = os.stat(path).st_ino
    except OSError:
        return stamp_of(path)
    binaries = {name for name in names if name.endswith((".o", ".so"))}
    return "/".join([digest(str(inode), *sorted(names - binaries)), *sorted(binaries)])


class Comparison:
    """Compares sightings with the present, and looks at each path only once."""

    def __init__(self, products: Iterable[str] = (), installed: Iterable[str] = ()) -> None:
        self._product_names = set(map(os.path.basename, products))
        self._installed = tuple(installed)
        self._look = functools.cache(look_at)  # Most headers are read by every source.

    def first_difference(self, sightings: Sightings) -> str | None:
        """Return the first path that is no longer as it was."""
        for path, before in sightings.items():
            now = os.path.exists(path) if isinstance(before, bool) else self._look(path)
            if now != before and not self._is_harmless(path, before, now):
                return path
        return None

    def _is_harmless(self, path: str, before: Sighting, now: Sighting) -> bool:
        if isinstance(before, str) and isinstance(now, str):
            return set(before.split("/")) ^ set(now.split("/")) <= self._product_names
        is_installed = path.startswith(self._installed) or is_in_package(path)
        if isinstance(before, list) and isinstance(now, list) and is_installed:
            # uv and conda install by hard links, so each new environment moves a package's ctime.
            return before[:2] == now[:2] and before[3:] == now[3:]
        return False


class Survey:
    """Takes sightings after a build, of paths that may have changed while it ran."""

    def __init__(self, written: Iterable[str], restless: Collection[str] = ()) -> None:
        """`written` are the build's own files. `restless` is that of the last build's survey."""
        self._own = set(written)
        self._own.update([str(folder) for path in self._own for folder in Path(path).parents])
        self._look, self._stamps = functools.cache(look_at), functools.cache(_stamps_on_the_way)
        self._was_restless = restless
        #: What changed during the build, by a hand that isn't known.
        self.restless: set[str] = set()

    def as_used_since(
        self, paths: Iterable[str], started_ns: int, *, are_read: bool = True
    ) -> dict[str, Sighting]:
        """Return the sighting of each path, or UNSETTLED if it changed after it may have been used.

        A program such as make may itself write into a folder, or to a file that no compiler read.
        So those count as its doing if they change during two builds in a row.
        """
        found = {}
        for path in paths:
            found[path] = self._look(path)
            if self._has_changed(path, started_ns):
                self.restless.add(path)
                if path not in self._was_restless or (are_read and not os.path.isdir(path)):
                    found[path] = UNSETTLED
        return found

    def _has_changed(self, path: str, started_ns: int) -> bool:
        if all(is_settled(stamp, started_ns) for stamp in self._stamps(path)):
            return False
        if os.path.normpath(path) not in self._own:
            return True
        names = os.listdir(path) if os.path.isdir(path) else []
        inside = [os.path.normpath(f"{path}/{name}") for name in names if not is_by_product(name)]
        others = [each for each in inside if each not in self._own]
        return not all(is_settled(stamp_of(each), started_ns) for each in others)


def _stamps_on_the_way(path: str) -> list[Stamp]:
    """Return the stamp of a path, and of each link that leads to it and could be turned."""
    stamps = [stamp_of(path)]
    while len(path) > 1:
        if os.path.islink(path):
            stamps.append(stamp_of(path, follow_symlinks=False))
        path = os.path.dirname(path).rstrip("/")
    return stamps
