"""What a wheel says about itself: its tags, its METADATA and its build record."""

import re
from email.message import Message
from email.parser import HeaderParser
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from kernelwright.compat import applies, is_torch
from kernelwright.errors import InputError
from kernelwright.record import RECORD_NAME, BuildRecord
from kernelwright.versions import Release
from kernelwright.wheel.archive import Archive, open_wheel


class Description:
    """A wheel's statements about itself. They stay readable after the archive is closed."""

    def __init__(self, archive: Archive) -> None:
        self.path, self.tags, self.member_names = archive.path, archive.tags, list(archive.members)
        self.metadata = archive.read_metadata("METADATA") or b""
        self.fields = parse_headers(self.metadata)
        lines = self.fields.get_all("Requires-Dist", [])
        #: Every requirement, also those of extras.
        self.requirements = [parse_requirement(line, self.path) for line in lines]
        stored = archive.read_metadata(RECORD_NAME)
        origin = f"{RECORD_NAME} in {self.path.name}"
        #: None if kernelwright did not build the wheel.
        self.record = None if stored is None else BuildRecord.from_json(stored, origin)

    @property
    def requires_python(self) -> SpecifierSet:
        try:
            return SpecifierSet(self.fields.get("Requires-Python", ""))
        except InvalidSpecifier as error:
            raise InputError(f"{self.path.name}: Requires-Python: {error}.") from None

    @property
    def pythons(self) -> list[Release]:
        """The Pythons that the tags name, oldest first."""
        found = (re.fullmatch(r"cp3(\d{1,2})", tag.interpreter) for tag in self.tags)
        return sorted({Release(3, int(each[1])) for each in found if each})


def describe_wheel(path: Path) -> Description:
    with open_wheel(path) as archive:
        return Description(archive)


def parse_headers(content: bytes | None) -> Message:
    """Parse a METADATA or WHEEL file."""
    return HeaderParser().parsestr((content or b"").decode("utf-8", "replace"))


def parse_requirement(text: str, wheel: Path) -> Requirement:
    """Parse one Requires-Dist value, and refuse torch with a marker that has no meaning."""
    try:
        requirement = Requirement(" ".join(text.split()))
        if is_torch(requirement):
            applies(requirement)
    except (ValueError, KeyError, RecursionError):
        raise InputError(
            f"{wheel.name} requires {text.strip()[:200]!r}, which is not a valid requirement.",
            "Correct the project's dependencies.",
            code="bad-requirement",
        ) from None
    return requirement
