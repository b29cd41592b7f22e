"""Fixed names for the folders of a build, so that results are the same on every machine.

The project is always /build/project, torch is under /build/site-packages, and so on. Keys, objects
and stored messages hold the fixed names. Messages get the real ones back before they are shown.
"""

import functools
import os
import re
from collections.abc import Iterable, Mapping

from kernelwright.launcher.command_line import CommandLine

_PREFIX = "/build/"
#: In a step's folder, this one has a link for each fixed name.
LINKS = "kernelwright.links"
#: This flag of GCC's turns the paths through `LINKS` back into fixed names.
UNLINKING_FLAG = f"-ffile-prefix-map={LINKS}/={_PREFIX}"
#: These start with a line end, which is found several times faster than `^`.
_MARKER = re.compile(rb'(\n# \d+ ")(.*)(?="[ \d]*$)', re.MULTILINE)
_FIXED_MARKER = re.compile(rb'(\n# \d+ ")%s' % _PREFIX.encode())
#: How the names start that GCC and nvcc give to text of their own.
_NO_FILE = ("<", "nvcc_internal_")
_ESCAPE = re.compile(rb"\\(.)")


class PrefixMap:
    """Translates between the real folders of a build and their fixed names."""

    def __init__(self, roots: Mapping[str, str], aliases: Iterable[str] = ()) -> None:
        """`roots` has each folder by its name. `aliases` are links to folders in those."""
        self._real = {_PREFIX + name: folder for name, folder in roots.items()}
        self._fixed = {
            spelling: name
            for name, folder in self._real.items()
            for spelling in (os.path.realpath(folder), folder)
        }
        self._fixed_pattern = _any_folder(self._fixed)
        self._fixed |= {alias: self.fixed(os.path.realpath(alias)) for alias in aliases if roots}
        self._fixed_pattern = _any_folder(self._fixed)
        self._real_pattern = _any_folder(self._real)

    def fixed(self, text: str) -> str:
        """The text with fixed names in place of the real folders."""
        return self._fixed_pattern.sub(lambda found: self._fixed[found[0]], text)

    def real(self, text: str) -> str:
        """The text with the real folders in place of the fixed names."""
        return self._real_pattern.sub(lambda found: self._real[found[0]], text)

    def fixed_words(self, line: CommandLine) -> list[str]:
        """A command's words with fixed names, except in macros, which are part of the object."""
        return [
            word if argument.name == "-D" else self.fixed(word)
            for argument in line
            for word in argument.words
        ]

    def prefix_flags(self, option: str = "-fmacro-prefix-map") -> list[str]:
        """GCC's flags that give __FILE__ the fixed names. It tries the last one first."""
        folders = sorted(self._fixed, key=len)
        return [f"{option}={folder}/={self._fixed[folder]}/" for folder in folders]

    @property
    def links(self) -> dict[str, str]:
        """The folder that each link in `LINKS` leads to."""
        return {name.removeprefix(_PREFIX): folder for name, folder in self._real.items()}

    def linked_markers(self, text: bytes) -> bytes:
        """Text whose line markers lead through `LINKS`, so that GCC can quote the source lines."""
        if not self._real:
            return text
        pieces = _FIXED_MARKER.split(b"\n" + text)
        pieces[1::2] = [b"%s%s/" % (start, LINKS.encode()) for start in pieces[1::2]]
        return b"".join(pieces)[1:]

    def fixed_markers(self, text: bytes, moved: Mapping[str, str]) -> bytes:
        """Preprocessed text with fixed names in its line markers. Its code stays as it is.

        `moved` has the original of each file that was read as a copy.
        """

        @functools.cache
        def renamed(quoted: bytes) -> bytes:
            path = marker_path(quoted)
            path = path if path.startswith(_NO_FILE) else absolute(moved.get(path, path))
            return re.sub(rb'(["\\])', rb"\\\1", os.fsencode(self.fixed(path)))

        pieces = _MARKER.split(b"\n" + text)
        pieces[2::3] = map(renamed, pieces[2::3])
        return b"".join(pieces)[1:]


def unlinked(messages: str) -> str:
    """A compiler's messages, with fixed names in place of the paths through `LINKS`."""
    return messages.replace(f"{LINKS}/", _PREFIX)


def marker_path(quoted: bytes) -> str:
    """The path that a line marker names, without its escapes."""
    return os.fsdecode(_ESCAPE.sub(rb"\1", quoted) if b"\\" in quoted else quoted)


def absolute(path: str) -> str:
    """The absolute path. It keeps "..", whose meaning depends on the links before it."""
    return path if path.startswith("/") else os.path.join(os.getcwd(), path)


def _any_folder(folders: Iterable[str]) -> re.Pattern[str]:
    """A pattern that finds these folders where a path starts, and only as whole names."""
    longest_first = "|".join(map(re.escape, sorted(folders, key=len, reverse=True))) or "(?!)"
    starts_path = r"(?:(?<![\w./+-])|(?<=-[IBL])|(?<=-isystem)|(?<=-iquote))"
    return re.compile(rf"{starts_path}(?:{longest_first})(?![\w.+-])")
