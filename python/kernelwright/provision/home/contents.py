"""The installs and downloads that are provably ours, and the space that they take."""

from __future__ import annotations

import contextlib
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from kernelwright.ownership import FolderKind
from kernelwright.provision.home.in_use import last_used

#: The file that is written last, and so marks an install as finished.
INSTALL_MARKER = "kernelwright-install.json"
#: The folders that hold installs. Environments rest on the others, so they are removed first.
INSTALL_PLACES = ("envs", "toolchains", "pythons")

_INSTALL_NAME = re.compile(r".+-[0-9a-f]{10}")
_CONDA_LIST_NAME = re.compile(r"[0-9a-f]{8}\.[\w.-]+|shards-v\d+")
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


def uv_cache_of(home: Path) -> Path:
    return home / "downloads/uv"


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


def unlinked_downloads(home: Path) -> list[Path]:
    """Return the unpacked packages that no install shares its files with.

    Its largest file stands for a package, as uv joins equal files of different ones.
    """
    downloads, cache = home / "downloads", uv_cache_of(home)
    links_inside = Counter(status.st_ino for status in _files_below(downloads))
    unlinked = []
    for package in (*downloads.glob("packages/*/"), *cache.glob("archive-v*/*")):
        largest = max(_files_below(package), key=lambda status: status.st_size, default=None)
        if largest is None or largest.st_nlink <= links_inside[largest.st_ino]:
            unlinked.append(package)
    return [*unlinked, *cache.glob(".tmp*")]


def _files_below(top: Path) -> Iterator[os.stat_result]:
    for folder, _, names in os.walk(top):
        for name in names:
            with contextlib.suppress(OSError):  # Another process may be removing it.
                yield os.lstat(f"{folder}/{name}")
