"""The files of a project that a library is made from, besides its sources."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

HEADER_SUFFIXES = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inl", ".inc", ".ipp", ".tpp")
_QUOTED_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*"([^"\n\0]+)"', re.MULTILINE)


def headers_near(
    sources: Sequence[Path], include_dirs: Sequence[Path], project: Path
) -> list[Path]:
    """Return the project's headers beside the sources and in the include folders.

    Any file that one of them includes in quotes is added.
    """
    folders = {*(source.parent for source in sources), *include_dirs}
    headers = {
        file
        for folder in folders
        if folder.is_relative_to(project)
        for file in files_under(folder)
        if file.name.endswith(HEADER_SUFFIXES)
    }
    unread = [*headers, *filter(Path.is_file, sources)]
    while unread:
        named = set(_included_by(unread.pop(), include_dirs)) - headers - set(sources)
        headers |= named
        unread += named
    return sorted(headers)


def files_under(folder: Path) -> Iterator[Path]:
    """Yield a folder's files, but none in hidden folders, build output or virtual environments."""
    for parent, folders, names in os.walk(folder):
        folders[:] = [
            each
            for each in folders
            if not each.startswith(".")
            and each not in ("build", "dist", "__pycache__")
            and not os.path.exists(os.path.join(parent, each, "pyvenv.cfg"))
        ]
        yield from filter(Path.is_file, (Path(parent, name) for name in names))


def _included_by(file: Path, include_dirs: Sequence[Path]) -> Iterable[Path]:
    for name in map(os.fsdecode, _QUOTED_INCLUDE.findall(file.read_bytes())):
        places = (os.path.normpath(folder / name) for folder in (file.parent, *include_dirs))
        yield from map(Path, [place for place in places if os.path.isfile(place)][:1])
