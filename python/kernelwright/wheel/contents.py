"""A wheel's binaries and metadata, read once for all who ask about them."""

from __future__ import annotations

import contextlib
import functools
import posixpath
import re
import tempfile
from collections.abc import Iterator, Mapping
from email.message import Message
from email.parser import HeaderParser
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from kernelwright.binary.elf import Elf, read_elf
from kernelwright.binary.tables import DamagedBinaryError
from kernelwright.cell import TorchAbi
from kernelwright.errors import InputError
from kernelwright.record import RECORD_NAME, BuildRecord
from kernelwright.wheel.archive import Archive, open_wheel
from kernelwright.wheel.libraries import provider_of

_NAMESPACE = r"N[rVKRO]*(?:2at|3c10|4c10d|5torch|6caffe2)"
# A name in one of torch's namespaces, one that mentions such a type, or libtorch_python's THP*.
_TORCH_CXX = re.compile(rf"_Z[A-Z]*{_NAMESPACE}|_Z.*{_NAMESPACE}\d|(?:_Z\d+)?THC?P[A-Z]")
_TORCH_SHIM = re.compile(r"aoti_(?:torch|record)_|torch_")


class Contents:
    def __init__(self, archive: Archive, files: Mapping[str, Path]) -> None:
        self.archive = archive
        #: The programs and shared libraries, by member name.
        self.binaries: dict[str, Elf] = {}
        #: Why each of the other ELF members could not be read.
        self.damaged: dict[str, str] = {}
        for member, path in sorted(files.items()):
            try:
                elf = read_elf(path)
            except DamagedBinaryError as error:
                self.damaged[member] = error.message
            else:
                if elf.is_linked:
                    self.binaries[member] = elf

    def headers(self, name: str) -> Message:
        """METADATA or WHEEL."""
        text = (self.archive.read_metadata(name) or b"").decode("utf-8", "replace")
        return HeaderParser().parsestr(text)

    @functools.cached_property
    def record(self) -> BuildRecord | None:
        stored = self.archive.read_metadata(RECORD_NAME)
        origin = f"{RECORD_NAME} in {self.archive.path.name}"
        return None if stored is None else BuildRecord.from_json(stored, origin)

    @functools.cached_property
    def requirements(self) -> list[Requirement]:
        """Those that hold without asking for an extra."""
        lines = self.headers("METADATA").get_all("Requires-Dist", [])
        parsed = [parse_requirement(line, self.archive.path) for line in lines]
        return [each for each in parsed if not re.search(r"\bextra\b", str(each.marker))]

    @property
    def torch_requirements(self) -> list[Requirement]:
        return [each for each in self.requirements if canonicalize_name(each.name) == "torch"]

    def members_named(self, library: str) -> list[str]:
        return [member for member in self.binaries if posixpath.basename(member) == library]

    def dependencies(self, member: str) -> list[str]:
        """The other members that loading this one loads."""
        found = [member]
        for current in found:
            for library in self.binaries[current].needed:
                found += [each for each in self.members_named(library) if each not in found]
        return found[1:]

    def foreign_symbols(self, member: str) -> frozenset[str]:
        """Undefined symbols that the wheel's own libraries don't supply."""
        own = [name for name in self.dependencies(member) if not provider_of(Path(name).name)]
        exports = (self.binaries[name].exported for name in own)
        return self.binaries[member].undefined.difference(*exports)

    @functools.cached_property
    def tying_symbols(self) -> dict[str, list[str]]:
        """By member, the symbols that bind it to one torch release."""
        found = {
            member: sorted(filter(_TORCH_CXX.match, self.foreign_symbols(member)))
            for member in self.binaries
        }
        return {member: symbols for member, symbols in found.items() if symbols}

    @functools.cached_property
    def torch_use(self) -> TorchAbi:
        if self.tying_symbols:
            return "tied"
        for member, elf in self.binaries.items():
            # A library that links torch and calls nothing still needs some torch to load.
            links_torch = any(provider_of(library) == "torch" for library in elf.needed)
            if links_torch or any(map(_TORCH_SHIM.match, self.foreign_symbols(member))):
                return "stable"
        return "none"


@contextlib.contextmanager
def read_contents(wheel: Path) -> Iterator[Contents]:
    """The binaries lie in a temporary folder for as long as this is open."""
    with (
        open_wheel(wheel) as archive,
        tempfile.TemporaryDirectory(prefix="kernelwright-") as folder,
    ):
        yield Contents(archive, archive.extract_binaries(Path(folder)))


def parse_requirement(text: str, wheel: Path) -> Requirement:
    try:
        return Requirement(" ".join(text.split()))
    except InvalidRequirement:
        raise InputError(
            f"{wheel.name} requires {text.strip()!r}, which is not a valid requirement.",
            "Correct the project's dependencies.",
        ) from None
