"""What the steps of a release hand to each other. In CI, these folders travel as artifacts."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from kernelwright.errors import InputError, KernelwrightError
from kernelwright.files import read_json, sha256_of, write_atomically, write_json

PARTS_FORMAT = 1

T = TypeVar("T")


class IncompleteError(KernelwrightError):
    """The parts don't add up to a release."""


@dataclass(frozen=True)
class Source:
    """The sdist that all wheels are built from."""

    name: str
    #: The release's. A nightly's differs from its sdist's.
    version: str
    commit: str
    moment: int
    #: None for a nightly.
    tag: str | None
    file: str
    sha256: str


@dataclass(frozen=True)
class Built:
    """One cell's verified wheel."""

    cell: str
    file: str
    sha256: str
    #: The SHA-256 of the sdist.
    source: str
    #: What was found in the binaries.
    archs: str
    companion: bool
    record: dict[str, Any]
    #: Name, version, build and SHA-256 of each toolchain package.
    toolchain: list[list[str]]
    #: name==version of each Python package that the build could import.
    python_packages: list[str]
    locked: bool


@dataclass(frozen=True)
class SelfCheck:
    cell: str
    archs: str
    source: str


class Parts:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.source = self.folder / "source"
        #: A folder for each cell. The GPU tests leave their results here as well.
        self.wheels = self.folder / "wheels"
        self.self_check = self.wheels / "self-check.json"
        #: Logs, and whatever else no other step needs.
        self.work = self.folder / "work"

    def prepare(self) -> None:
        """Keep git from seeing the parts, also where CI has put some here already."""
        try:
            for folder in (self.source, self.wheels, self.work):
                write_atomically(folder / ".gitignore", "*\n")
        except OSError as error:
            raise InputError(f"{self.folder} can't be written to: {error.strerror}.") from None

    def read_source(self) -> Source:
        source = load(Source, self.source / "source.json")
        if source is None or not is_intact(self.source, source):
            raise IncompleteError(
                f"{self.source} holds no intact sdist.", "Run `kernelwright release --step sdist`."
            )
        return source

    def built_of(self, cell_id: str) -> Path:
        return self.wheels / cell_id / "built.json"


def is_intact(folder: Path, part: Source | Built) -> bool:
    path = folder / part.file
    return path.name == part.file and path.is_file() and sha256_of(path) == part.sha256


def save(path: Path, part: Source | Built | SelfCheck) -> None:
    write_json(path, {"format": PARTS_FORMAT, **dataclasses.asdict(part)})


def load(kind: type[T], path: Path) -> T | None:
    """None if the file is missing, damaged or of another format."""
    match read_json(path):
        case {"format": version, **fields} if version == PARTS_FORMAT:
            try:
                return kind(**{str(name): value for name, value in fields.items()})
            except TypeError:
                return None
    return None
