"""What lies in KERNELWRIGHT_HOME, which of it is in use, and keeping it within its size.

Whoever uses an install holds a shared lock on it. Only what is idle and provably ours is removed.
"""

import contextlib
import fcntl
import math
import os
import re
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from kernelwright.cell import Cell
from kernelwright.environment import Environment
from kernelwright.files import digest, link, locked, try_lock
from kernelwright.ownership import FolderKind, ForeignFilesError, remove_recognised
from kernelwright.reporting import say
from kernelwright.text import size_text

#: The file that is written last, and so marks an install as finished.
INSTALL_MARKER = "kernelwright-install.json"
#: The folders that hold installs. Environments rest on the others, so they are removed first.
INSTALL_PLACES = ("envs", "toolchains", "pythons")

_INSTALL_NAME = re.compile(r".+-[0-9a-f]{10}")
_CONDA_LIST_NAME = re.compile(r"[0-9a-f]{8}\.[\w.-]+|shards-v\d+")
_UV_CACHE_PLACE = "downloads/uv"
_BLOCK_BYTES = 512

INSTALL = FolderKind(
    "place to install in",
    recognise=lambda folder: (folder / INSTALL_MARKER).is_file(),
    marker_beside=True,
)
UV_CACHE = FolderKind("cache for uv", marker_beside=True)
CONDA_PACKAGE = FolderKind(
    "conda package", recognise=lambda folder: (folder / "info/index.json").is_file()
)
CONDA_LISTS = FolderKind(
    "list of conda packages",
    recognise=lambda folder: all(map(_CONDA_LIST_NAME.fullmatch, os.listdir(folder))),
)
#: The names of the files in which torch's exported symbols are kept.
EXPORTS_NAME = re.compile(r"\d+\.\d+-[0-9a-f]{10}\.json\.gz|admitted-[0-9a-f]{16}\.json")


class Space(NamedTuple):
    """Bytes on disk. A file with several hard links counts once."""

    total: int
    #: The part that has no link elsewhere, and which deleting would therefore free.
    own: int


def installs(home: Path) -> list[Path]:
    """Return the installs in the order of removal: environments first, and by last use."""
    found = [
        folder
        for place in INSTALL_PLACES
        for folder in (home / place).glob("*")
        if _INSTALL_NAME.fullmatch(folder.name) and not folder.is_symlink() and INSTALL.owns(folder)
    ]
    return sorted(found, key=lambda folder: (folder.parent.name != "envs", last_used(folder)))


def download_folders(home: Path) -> list[Path]:
    return [home / "downloads", home / "torch-exports"]


def home_space(home: Path) -> Space:
    """Measure all that the home's cap covers. The compile cache has a cap of its own."""
    return space_of([*installs(home), *download_folders(home)])


def space_of(folders: Iterable[Path]) -> Space:
    files, links_seen = {}, Counter[tuple[int, int]]()
    for folder in folders:
        for status in _files_below(folder):
            files[status.st_dev, status.st_ino] = status
            links_seen[status.st_dev, status.st_ino] += 1
    total = own = 0
    for identity, status in files.items():
        total += status.st_blocks * _BLOCK_BYTES
        if links_seen[identity] >= status.st_nlink:
            own += status.st_blocks * _BLOCK_BYTES
    return Space(total, own)


def _files_below(top: Path) -> Iterator[os.stat_result]:
    for folder, _, names in os.walk(top):
        for name in names:
            with contextlib.suppress(OSError):  # Another process may be removing it.
                yield os.lstat(f"{folder}/{name}")


#: The open lock file of each held folder. The default is for holds that last as long as we run.
_holds: ContextVar[dict[Path, int]] = ContextVar("holds", default={})  # noqa: B039


@contextlib.contextmanager
def using_installs() -> Iterator[None]:
    """Let go, at the end of the block, of every install that this thread took up within it."""
    holds: dict[Path, int] = {}
    token = _holds.set(holds)
    try:
        yield
    finally:
        _holds.reset(token)
        for descriptor in holds.values():
            with contextlib.suppress(OSError):
                os.utime(descriptor)
            os.close(descriptor)


def hold(folder: Path) -> None:
    """Mark the folder as in use, until `using_installs` ends or else until this process does."""
    holds = _holds.get()
    # Nobody can remove anything from a home that is read-only or has no locks.
    with contextlib.suppress(OSError):
        if folder not in holds:
            folder.parent.mkdir(parents=True, exist_ok=True)
            holds[folder] = os.open(use_lock_of(folder), os.O_RDONLY | os.O_CREAT, 0o666)
        fcntl.flock(holds[folder], fcntl.LOCK_SH)
        os.utime(holds[folder])


def keep_while(folder: Path, witness: Path) -> None:
    """Keep an install from being removed for as long as the file `witness` exists."""
    link(_witnesses_of(folder) / digest(str(witness))[:16], witness)


def _witnesses_of(folder: Path) -> Path:
    return Path(f"{folder}.needed-by")


def keep_holds_after_exec() -> None:
    """Let the program that takes this process's place go on holding its installs."""
    for descriptor in _holds.get().values():
        os.set_inheritable(descriptor, True)


@contextlib.contextmanager
def using_downloads(env: Environment) -> Iterator[None]:
    """Keep the downloads during the block, as an installer links them only after unpacking."""
    with using_installs():
        if not env.read_only:
            hold(env.home / "downloads")
        yield


def last_used(folder: Path) -> float:
    """Return when the folder was last held, or else when it was installed."""
    for path in (use_lock_of(folder), folder):
        with contextlib.suppress(OSError):
            return path.stat().st_mtime
    return 0


def use_lock_of(folder: Path) -> Path:
    return Path(f"{folder}.in-use")


SIZE_VARIABLE = "KERNELWRIGHT_HOME_SIZE"

#: An install may need another, as an environment needs its Python.
_is_installing = ContextVar("is_installing", default=False)


def home_cap(env: Environment) -> int | None:
    return env.size(SIZE_VARIABLE)


def uv_variables(env: Environment) -> dict[str, str]:
    """Return the variables that keep uv's cache in a capped home, where it can be pruned."""
    if env.read_only:
        return {"UV_NO_CACHE": "1"}
    if home_cap(env) is None:
        return {}
    cache = env.home / _UV_CACHE_PLACE
    UV_CACHE.claim(cache)
    return {"UV_CACHE_DIR": str(cache), "UV_LINK_MODE": "hardlink"}


@contextlib.contextmanager
def room_for(folder: Path, env: Environment | None) -> Iterator[None]:
    """Make room before the block installs `folder`, and again once its true size is known.

    In a capped home, installs take turns, so that no two count on the same room.
    """
    cap = home_cap(env) if env else None
    if env is None or cap is None or _is_installing.get():
        yield
        return
    with locked(env.home / "room.lock"):
        token = _is_installing.set(True)
        try:
            shrink(env.home, cap - _expected_size(folder, env.home))
            yield
            size = shrink(env.home, cap)
        finally:
            _is_installing.reset(token)
    if size > cap:
        say(f"{size_text(size)} are in use, which is more than {SIZE_VARIABLE}, {size_text(cap)}.")


def prune_home(home: Path, cap: int) -> int:
    """Shrink the home to `cap`, giving up even the lists of packages. Return the bytes freed."""
    before = home_space(home)
    if before.total <= cap:
        return 0
    if shrink(home, cap) > cap:
        _remove_lists(home)
    return max(0, before.own - home_space(home).own)


def shrink(home: Path, size: int) -> int:
    """Remove what nobody uses until the home is within `size`, and return its size then."""
    if (total := home_space(home).total) <= size:
        return total
    _remove_unlinked_downloads(home)
    total = home_space(home).total
    for folder in installs(home):
        if total > size and _remove_install(folder):
            say(f"Removed {folder.name} to make room")
            _remove_unlinked_downloads(home)
            total = home_space(home).total
    return total


def _expected_size(folder: Path, home: Path) -> int:
    """Guess an install's size: that of the largest of its kind, such as torch-* or cuda-*."""
    kind = folder.name.partition("-")[0]
    alike = [each for each in installs(home) if each.name.startswith(f"{kind}-")]
    return max((space_of([each]).total for each in alike), default=0)


def _remove_install(folder: Path) -> bool:
    """Remove an install unless somebody holds or needs it. Nobody can take it up meanwhile."""
    with contextlib.suppress(OSError, ForeignFilesError), use_lock_of(folder).open("ab") as lock:
        if try_lock(lock) and not any(map(Path.exists, _witnesses_of(folder).glob("*"))):
            # From here on it counts as unfinished, should the removal be interrupted.
            INSTALL.claim(folder)
            INSTALL.remove_inside(folder, folder / INSTALL_MARKER)
            INSTALL.remove(folder)
            return True
    return False


def _remove_unlinked_downloads(home: Path) -> None:
    """Remove each unpacked package that no install links to. Its installer can fetch it again."""
    downloads, uv_cache = home / "downloads", home / _UV_CACHE_PLACE
    with locked(use_lock_of(downloads)):
        links_inside = Counter(status.st_ino for status in _files_below(downloads))

        def is_unlinked(package: Path) -> bool:
            # Its largest file stands for a package, as uv joins equal files of different ones.
            largest = max(_files_below(package), key=lambda status: status.st_size, default=None)
            return largest is None or largest.st_nlink <= links_inside[largest.st_ino]

        of_conda = list(filter(is_unlinked, downloads.glob("packages/*/")))
        of_uv = [*filter(is_unlinked, uv_cache.glob("archive-v*/*")), *uv_cache.glob(".tmp*")]
        for package in of_conda:
            with contextlib.suppress(OSError, ForeignFilesError):
                CONDA_PACKAGE.remove(package)
        for package in of_uv:
            with contextlib.suppress(OSError, ForeignFilesError):
                UV_CACHE.remove_inside(uv_cache, package)
        if UV_CACHE.owns(uv_cache):
            # For a wheel from a folder, uv trusts its note without looking for the package.
            for note in uv_cache.glob("wheels-v*/**/*.rev"):
                if not note.with_suffix("").exists():
                    UV_CACHE.remove_inside(uv_cache, note)
            # uv keeps a further link to each file, under the name of its content.
            for file in uv_cache.glob("files-v*/**/*"):
                remove_recognised(file, lambda path: path.lstat().st_nlink == 1)


def _remove_lists(home: Path) -> None:
    """Remove what is small but slow to get again: the indexes' lists, and torch's symbols."""
    with locked(use_lock_of(home / "downloads")):
        with contextlib.suppress(OSError, ForeignFilesError):
            UV_CACHE.remove(home / _UV_CACHE_PLACE)
        with contextlib.suppress(OSError, ForeignFilesError):
            CONDA_LISTS.remove(home / "downloads/repodata")
    for file in (home / "torch-exports").glob("*"):
        remove_recognised(file, lambda path: bool(EXPORTS_NAME.fullmatch(path.name)))


#: About what a torch environment takes, with its toolchain.
_BYTES_PER_TORCH = 7 << 30


class Turns:
    """Lets cells run side by side only while a capped home has room for all that they use."""

    def __init__(self, env: Environment) -> None:
        cap = home_cap(env)
        self._limit = math.inf if cap is None else max(1, cap // _BYTES_PER_TORCH)
        self._running: list[tuple[str, ...]] = []
        self._changed = threading.Condition()

    def in_order(self, cells: Sequence[Cell]) -> list[Cell]:
        """Put cells that share their installs next to each other, so that each is made once."""
        if self._limit == math.inf:
            return list(cells)
        needs = list(dict.fromkeys(map(_needs_of, cells)))
        return sorted(cells, key=lambda cell: needs.index(_needs_of(cell)))

    @contextlib.contextmanager
    def of(self, cell: Cell) -> Iterator[None]:
        """Wait for the cell's turn, and hold the installs that it uses until the block ends."""
        needs = _needs_of(cell)
        with self._changed:
            self._changed.wait_for(lambda: len({needs, *self._running}) <= self._limit)
            self._running.append(needs)
        try:
            with using_installs():
                yield
        finally:
            with self._changed:
                self._running.remove(needs)
                self._changed.notify_all()


def _needs_of(cell: Cell) -> tuple[str, ...]:
    return str(cell.cuda), repr(cell.torch), str(cell.python)
