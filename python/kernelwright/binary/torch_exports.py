"""What one build of torch offers to the libraries that link it."""

from __future__ import annotations

import functools
import gzip
import json
import re
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kernelwright.binary.elf import read_elf
from kernelwright.files import write_atomically

#: The libraries in torch/lib that extensions link.
LINKED_LIBRARY = re.compile(r"lib(c10|torch)(_(cpu|cuda|hip|python))?\.so")

_FORMAT = 1
_CUDART = re.compile(r"libcudart(?:-\w+)?\.so\.(\d+)")


class Library(NamedTuple):
    """The dependencies and the exported symbols of one of torch's libraries."""

    needed: tuple[str, ...]
    exported: frozenset[str]
    #: The ELF type of each export that is not a function.
    types: Mapping[str, int]


@dataclass(frozen=True)
class TorchExports:
    """The exported symbols of one build of torch, by the file name of the library."""

    version: str
    #: The CUDA release that it was built for, as torch.version.cuda has it.
    cuda: str | None
    libraries: Mapping[str, Library]

    @functools.cached_property
    def cxx11_abi(self) -> bool:
        """Whether this torch was built with libstdc++'s newer string ABI."""
        c10 = self.libraries.get("libc10.so")
        # Either ABI's build exports some of libstdc++'s own names for the new one.
        own = [name for name in c10.exported if name.startswith("_ZN3c10")] if c10 else []
        return not own or any("cxx11" in name for name in own)

    def loaded_with(self, needed: Iterable[str]) -> list[str]:
        """Return those of torch's libraries that are loaded, directly or not, with `needed`."""
        found = [name for name in dict.fromkeys(needed) if name in self.libraries]
        for name in found:
            more = self.libraries[name].needed
            found += [each for each in more if each in self.libraries and each not in found]
        return found

    def holder_of(self, symbol: str) -> str | None:
        """Return the name of the library that exports `symbol`, or None."""
        holders = (name for name, each in self.libraries.items() if symbol in each.exported)
        return next(holders, None)

    def save(self, path: Path) -> None:
        libraries = {
            name: [each.needed, sorted(each.exported), each.types]
            for name, each in self.libraries.items()
        }
        stored = {"format": _FORMAT, "version": self.version, "cuda": self.cuda}
        text = json.dumps({**stored, "libraries": libraries})
        write_atomically(path, gzip.compress(text.encode(), compresslevel=1))

    @classmethod
    def load(cls, path: Path) -> TorchExports | None:
        """Return what `save` wrote, or None if it is missing, damaged or of another format."""
        try:
            stored = json.loads(gzip.decompress(path.read_bytes()))
            libraries = {
                name: Library(tuple(needed), frozenset(exported), types)
                for name, (needed, exported, types) in stored["libraries"].items()
            }
            found = cls(stored["version"], stored["cuda"], libraries)
            return found if stored["format"] == _FORMAT else None
        except (OSError, EOFError, zlib.error, ValueError, KeyError, TypeError):
            return None


def linked_libraries(folder: Path) -> dict[str, Library]:
    files = sorted(path for path in folder.glob("*.so") if LINKED_LIBRARY.fullmatch(path.name))
    linkages = map(read_elf, files)
    return {elf.path.name: Library(elf.needed, elf.exported, elf.data_types) for elf in linkages}


def cudart_major(library: str) -> int | None:
    """Return 13 for a name such as libcudart.so.13, and None for any other library."""
    found = _CUDART.match(library)
    return int(found[1]) if found else None
