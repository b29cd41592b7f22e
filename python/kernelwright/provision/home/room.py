"""Keeping the home within KERNELWRIGHT_HOME_SIZE, by removing what is idle and taking turns."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path

from kernelwright.cell import Cell
from kernelwright.environment import Environment
from kernelwright.files import locked
from kernelwright.ownership import ForeignFilesError, remove_recognised
from kernelwright.provision.home import contents
from kernelwright.provision.home.in_use import unless_in_use, use_lock_of, using_installs
from kernelwright.reporting import say
from kernelwright.text import size_text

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
    cache = contents.uv_cache_of(env.home)
    contents.UV_CACHE.claim(cache)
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
    before = contents.home_space(home)
    if before.total <= cap:
        return 0
    if shrink(home, cap) > cap:
        _remove_lists(home)
    return max(0, before.own - contents.home_space(home).own)


def shrink(home: Path, size: int) -> int:
    """Remove what nobody uses until the home is within `size`, and return its size then."""
    if (total := contents.home_space(home).total) <= size:
        return total
    _remove_unlinked_downloads(home)
    total = contents.home_space(home).total
    for folder in contents.installs(home):
        if total > size and _remove_install(folder):
            say(f"Removed {folder.name} to make room")
            _remove_unlinked_downloads(home)
            total = contents.home_space(home).total
    return total


def _expected_size(folder: Path, home: Path) -> int:
    """Guess an install's size: that of the largest of its kind, such as torch-* or cuda-*."""
    kind = folder.name.partition("-")[0]
    alike = [each for each in contents.installs(home) if each.name.startswith(f"{kind}-")]
    return max((contents.space_of([each]).total for each in alike), default=0)


def _remove_install(folder: Path) -> bool:
    with unless_in_use(folder) as is_free, contextlib.suppress(OSError, ForeignFilesError):
        if is_free:
            # From here on it counts as unfinished, should the removal be interrupted.
            contents.INSTALL.claim(folder)
            contents.INSTALL.remove_inside(folder, folder / contents.INSTALL_MARKER)
            contents.INSTALL.remove(folder)
            return True
    return False


def _remove_unlinked_downloads(home: Path) -> None:
    """Remove each unpacked package that no install links to. Its installer can fetch it again."""
    uv_cache = contents.uv_cache_of(home)
    with locked(use_lock_of(home / "downloads")):
        for package in contents.unlinked_downloads(home):
            with contextlib.suppress(OSError, ForeignFilesError):
                if package.is_relative_to(uv_cache):
                    contents.UV_CACHE.remove_inside(uv_cache, package)
                else:
                    contents.CONDA_PACKAGE.remove(package)
        if contents.UV_CACHE.owns(uv_cache):
            # uv keeps a further link to each file, under the name of its content.
            for file in uv_cache.glob("files-v*/**/*"):
                remove_recognised(file, lambda path: path.lstat().st_nlink == 1)


def _remove_lists(home: Path) -> None:
    """Remove what is small but slow to get again: the indexes' lists, and torch's symbols."""
    with locked(use_lock_of(home / "downloads")):
        with contextlib.suppress(OSError, ForeignFilesError):
            contents.UV_CACHE.remove(contents.uv_cache_of(home))
        with contextlib.suppress(OSError, ForeignFilesError):
            contents.CONDA_LISTS.remove(home / "downloads/repodata")
    for file in (home / "torch-exports").glob("*"):
        remove_recognised(file, lambda path: bool(contents.EXPORTS_NAME.fullmatch(path.name)))


#: About what a torch environment takes, with its toolchain.
_BYTES_PER_TORCH = 7 << 30


class Turns:
    """Lets cells run side by side only while a capped home has room for all that they use."""

    def __init__(self, env: Environment) -> None:
        cap = home_cap(env)
        self._limit = None if cap is None else max(1, cap // _BYTES_PER_TORCH)
        self._running: list[tuple[str, ...]] = []
        self._changed = threading.Condition()

    def in_order(self, cells: Sequence[Cell]) -> list[Cell]:
        """Put cells that share their installs next to each other, so that each is made once."""
        if self._limit is None:
            return list(cells)
        needs = list(dict.fromkeys(map(_needs_of, cells)))
        return sorted(cells, key=lambda cell: needs.index(_needs_of(cell)))

    @contextlib.contextmanager
    def of(self, cell: Cell) -> Iterator[None]:
        """Wait for the cell's turn, and hold the installs that it uses until the block ends."""
        needs = _needs_of(cell)
        with self._changed:
            self._changed.wait_for(lambda: self._admits(needs))
            self._running.append(needs)
        try:
            with using_installs():
                yield
        finally:
            with self._changed:
                self._running.remove(needs)
                self._changed.notify_all()

    def _admits(self, needs: tuple[str, ...]) -> bool:
        return self._limit is None or len({needs, *self._running}) <= self._limit


def _needs_of(cell: Cell) -> tuple[str, ...]:
    return str(cell.cuda), repr(cell.torch), str(cell.python)
