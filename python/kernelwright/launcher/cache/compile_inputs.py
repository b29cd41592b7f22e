"""What a compile read, and what it would have read had it been there.

While all of that is unchanged, the compile's stored result stands, and nothing has to run.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import os
import re
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from kernelwright.launcher.command_line import CommandLine
from kernelwright.launcher.prefix_map import PrefixMap, absolute
from kernelwright.stamps import is_settled, stamp_of

# Also in comments and branches not taken: looking for too much only costs a rare miss.
# A pattern that starts with one fixed word is many times faster than one with a choice of words.
_NAMED = [
    re.compile(rb'%s\w*[ \t(]*(?:<([^<>\n]+)>|"([^"\n]+)")' % word)
    for word in (b"include", b"INCLUDE", b"import")
]
_IN_MACRO = re.compile(rb'define[ \t]+\w+[ \t]+[<"]([\w./+-]+)[>"]')
_COMPUTED = re.compile(rb"include(?:_next)?(?:[ \t]*\([ \t]*|[ \t]+)[A-Z_\\/]")
_CLOCK = re.compile(rb"__(?:DATE|TIME|TIMESTAMP)__")


class Inputs(NamedTuple):
    """The files that a compile read, and the places where another file could take over.

    The compiler lists the first, but not where it looked in vain. So every name that any of those
    files includes is tried in every folder of the search path. All paths have their fixed names.
    """

    files: dict[str, str]
    #: The names that were, or may have been, looked for in each of `folders`.
    spellings: list[str]
    folders: list[str]
    #: Quoted names, which are first looked for beside the file that asks.
    neighbours: list[str]
    #: Which of all those places held a file that was not read under that name, and where each
    #: led. GCC reports a system header by the name that its links lead to.
    present: dict[str, str]

    @classmethod
    def of(
        cls,
        paths: Collection[str],
        search_path: Sequence[str],
        line: CommandLine,
        names: PrefixMap,
        since_ns: int,
    ) -> tuple[Inputs, bool]:
        """Gather the inputs of a compile that started at `since_ns` and read `paths`.

        Also return whether they decide its result. They don't if it asked for the time, or if they
        changed while it ran.
        """
        files, neighbours, reads_clock = {}, set(), False
        spellings = {each.partition("=")[2].strip('\\"<>') for each in line.values("-D")} - {""}
        folders = {absolute(folder).rstrip("/") for folder in search_path}
        if forced := line.values("-include", "-imacros"):
            spellings.update(forced)
            folders.add(os.getcwd())
        for path in paths:
            content = _read(path) or b""
            if (b"E__" in content or b"P__" in content) and _CLOCK.search(content):
                reads_clock = True
            files[names.fixed(path)] = hashlib.sha256(content).hexdigest()
            beside = os.path.dirname(path)
            for angled, quoted in itertools.chain(*(each.findall(content) for each in _NAMED)):
                spellings.add(os.fsdecode(angled or quoted))
                if quoted:
                    neighbours.add(os.path.join(beside, os.fsdecode(quoted)))
            spellings.update(map(os.fsdecode, _IN_MACRO.findall(content)))
            if _COMPUTED.search(content):
                folders.add(beside)
        for folder in folders:
            inside = folder + "/"
            spellings.update(path[len(inside) :] for path in paths if path.startswith(inside))
        found = cls(files, sorted(spellings), _fixed(folders, names), _fixed(neighbours, names), {})
        found = found._replace(present=found._present_now(names))
        # A file that is present but was not read may have appeared too late to be read.
        seen = [*paths, *map(names.real, found.present)]
        return found, not reads_clock and were_untouched(seen, since_ns)

    def difference(self, names: PrefixMap) -> str | None:
        """Words for the first thing that is no longer as it was, or None."""
        for path, content in self.files.items():
            if _digest_of(names.real(path)) != content:
                return f"{names.real(path)} changed"
        now = self._present_now(names)
        for path, _ in sorted(self.present.items() ^ now.items()):
            if path not in now:
                return f"{names.real(path)} is gone"
            return f"{names.real(path)} {'leads elsewhere' if path in self.present else 'is new'}"
        return None

    def paths(self, names: PrefixMap) -> list[str]:
        """The real path of every file and folder whose time stamp would show a difference."""
        beside = map(os.path.dirname, [*self.files, *self.neighbours])
        subfolders = {os.path.dirname(spelling) for spelling in self.spellings} - {""}
        # A header that comes to shadow another may be put into a subfolder that exists already.
        below = [
            f"{folder}/{subfolder}"
            for folder in self.folders
            for listed in [set(_listing(names.real(folder)))]
            for subfolder in subfolders
            if subfolder.partition("/")[0] in listed
        ]
        return list(map(names.real, {*self.files, *self.present, *self.folders, *beside, *below}))

    def _present_now(self, names: PrefixMap) -> dict[str, str]:
        by_first_part: dict[str, list[str]] = {}
        for spelling in self.spellings:
            by_first_part.setdefault(spelling.partition("/")[0], []).append(spelling)
        places = set(self.neighbours).union(by_first_part.get("", ()))
        for folder in self.folders:
            for part in by_first_part.keys() & {".", "..", *_listing(names.real(folder))}:
                places.update(f"{folder}/{spelling}" for spelling in by_first_part[part])
        present = {}
        for place in sorted(places - self.files.keys()):
            if os.path.isfile(path := names.real(place)):
                present[place] = names.fixed(os.path.realpath(path))
        return present


def _fixed(paths: Iterable[str], names: PrefixMap) -> list[str]:
    return sorted(set(map(names.fixed, paths)))


def were_untouched(paths: Iterable[str], since_ns: int) -> bool:
    """Tell whether each path has led to the same, unchanged file since that moment."""

    @functools.cache
    def is_in_place(path: str) -> bool:
        """Tell that neither the file or folder, nor any on the way to it, was swapped."""
        parent = os.path.dirname(path)
        if parent == path:
            return True
        stamp, is_link = stamp_of(path, follow_symlinks=False), os.path.islink(path)
        if stamp is None or (is_link and not is_in_place(os.path.realpath(path))):
            return False
        # A new entry moves both times of a folder, and renaming the folder only its ctime.
        _, modified_ns, changed_ns, _ = stamp
        is_as_before = is_settled(stamp, since_ns) or (
            not is_link and modified_ns == changed_ns and os.path.isdir(path)
        )
        return is_as_before and is_in_place(parent)

    return all(map(is_in_place, paths))


def _read(path: str) -> bytes | None:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.readall()
    except OSError:
        return None


@functools.cache
def _digest_of(path: str) -> str | None:
    content = _read(path)
    return None if content is None else hashlib.sha256(content).hexdigest()


def _listing(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []
