"""What the steps of a release hand to each other, and the folder in which it ends.

In CI these folders travel as artifacts, which leave out hidden files such as our markers. So each
is known to be ours by its own manifest.
"""

import contextlib
import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from packaging.utils import parse_wheel_filename
from packaging.version import Version

from kernelwright.cell import Cell
from kernelwright.errors import InputError, KernelwrightError
from kernelwright.files import read_json, sha256_of, write_if_changed, write_json
from kernelwright.gpu_testing.run_suites import RESULTS_NAME
from kernelwright.ownership import FolderKind, ForeignFilesError, files_in
from kernelwright.project.combined_wheels import Combination

PARTS_FORMAT = RELEASE_FORMAT = 1
RELEASE_NAME = "release.json"
SUMS_NAME = "SHA256SUMS"
IGNORE_ALL = "*\n"

_OTHER_PARTS = "Move that away, or choose another --parts."
_RESULTS = re.compile(r"(?:self-check|gpu-tests).*\.json")

T = TypeVar("T")


class IncompleteError(KernelwrightError):
    """The parts don't add up to a release."""

    code = "incomplete-release"


@dataclass(frozen=True)
class Source:
    """The sdist that all wheels are built from."""

    name: str
    #: The version of the release. A nightly's differs from the one inside its sdist.
    version: str
    commit: str
    moment: int
    #: The git tag, or None for a nightly.
    tag: str | None
    file: str
    sha256: str


@dataclass(frozen=True)
class BuiltWheel:
    """One cell's verified wheel."""

    cell: str
    file: str
    sha256: str
    #: The SHA-256 of the sdist.
    source: str
    #: The archs that were found in the binaries.
    archs: str
    companion: bool
    record: dict[str, Any]
    #: Name, version, build and SHA-256 of each toolchain package.
    toolchain: list[list[str]]
    #: name==version of each Python package that the build could import.
    python_packages: list[str]
    locked: bool
    #: How each source was compiled. None in a part that an older version made.
    sources: dict[str, str] | None = None
    #: For a combined wheel, the SHA-256 of each wheel that it joins, by cell id.
    combines: dict[str, str] | None = None


@dataclass(frozen=True)
class CheckedCell:
    """One cell that was compiled both ways, for some of its archs."""

    cell: str
    archs: str
    #: The cells that this check serves, and the torch that was compiled against.
    setting: str
    torch: str
    #: The sources whose two compiles were equal.
    sources: list[str]


@dataclass(frozen=True)
class SelfCheck:
    """The record of a self-check that passed."""

    #: The first cell that was checked. None if no source needed a check.
    cell: str | None
    archs: str | None
    #: The SHA-256 of the sdist.
    source: str
    #: Each is a CheckedCell. A part that an older version made has none.
    cells: list[dict[str, Any]] = field(default_factory=list)


class Parts:
    """The folder in which the steps of a release leave their results, build/release by default."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.source = self.folder / "source"
        #: A folder for each cell. The GPU tests leave their results here as well.
        self.wheels = self.folder / "wheels"
        #: Logs, and whatever else no other step needs.
        self.work = self.folder / "work"

    def prepare(self) -> None:
        """Refuse folders that aren't ours, and keep git from seeing the parts."""
        kinds = {self.source: SOURCE_FOLDER, self.wheels: WHEELS_FOLDER, self.work: WORK_FOLDER}
        try:
            for folder, kind in kinds.items():
                kind.require(folder)
            WHEELS_FOLDER.claim(self.wheels)
            WORK_FOLDER.claim(self.work)
            for folder in kinds:
                write_if_changed(folder / ".gitignore", IGNORE_ALL)
        except OSError as error:
            raise InputError(f"{self.folder} can't be written to: {error.strerror}.") from None

    def read_source(self) -> Source:
        source = load(Source, self.source / "source.json")
        if source is None or not _is_intact(self.source, source):
            raise IncompleteError(
                f"{self.source} holds no intact sdist.", "Run `kernelwright release --step sdist`."
            )
        return source

    def note_of(self, cell_id: str) -> Path:
        """Return the path of the note that describes a cell's wheel, and lies beside it."""
        return self.wheels / cell_id / "built.json"

    def path_of(self, built: BuiltWheel) -> Path:
        return self.wheels / built.cell / built.file

    def built(self, cell_id: str, source: Source) -> BuiltWheel | None:
        """Return the note on a cell's wheel, if that was built from this sdist."""
        built = load(BuiltWheel, self.note_of(cell_id))
        return built if built and built.source == source.sha256 else None

    def require_wheels(self, cells: Sequence[Cell], source: Source) -> list[BuiltWheel]:
        """Return the wheel of each cell. Raise if one is missing, changed or of another sdist."""
        wheels, problems = [], []
        for cell in cells:
            built = load(BuiltWheel, self.note_of(cell.id))
            if built is None:
                problems.append(f"  {cell.id}: it was not built")
            elif problem := self._problem(built, source):
                problems.append(f"  {cell.id}: {problem}")
            else:
                wheels.append(built)
        if problems:
            raise IncompleteError(
                "\n".join([f"{len(problems)} of {len(cells)} cells are missing:", *problems]),
                "Run `kernelwright release --step build`.",
            )
        return wheels

    def _problem(self, built: BuiltWheel, source: Source) -> str | None:
        if built.source != source.sha256:
            return "it was built from another sdist"
        if not _is_intact(self.wheels / built.cell, built):
            return f"{built.file} is gone, or has changed since it was verified"
        if parse_wheel_filename(built.file)[1].public != Version(source.version).public:
            return f"{built.file} is not of version {source.version}"
        if built.sources is None:
            return "an older kernelwright built it, and did not note how each source was compiled"
        return None

    def combined(self, combination: Combination, source: Source) -> BuiltWheel | None:
        """Return the combined wheel, if it is intact and joins the present wheels of its cells."""
        combined = self.built(combination.id, source)
        if combined is None or not _is_intact(self.wheels / combination.id, combined):
            return None
        cells = [self.built(cell.id, source) for cell in combination.cells]
        is_current = combined.combines == {each.cell: each.sha256 for each in cells if each}
        return combined if is_current else None

    def self_checks(self, source: Source) -> dict[Path, SelfCheck]:
        """Return the self-checks that passed on this sdist."""
        checks = {}
        for path in sorted(self.wheels.glob("self-check*.json")):
            check = load(SelfCheck, path)
            if check and check.source == source.sha256:
                checks[path] = check
        return checks


def _is_intact(folder: Path, part: Source | BuiltWheel) -> bool:
    """Whether the file that `part` describes lies in `folder`, with the recorded hash."""
    path = folder / part.file
    return path.name == part.file and _has_digest(path, part.sha256)


def save(path: Path, part: Source | BuiltWheel | SelfCheck) -> None:
    write_json(path, {"format": PARTS_FORMAT, **dataclasses.asdict(part)})


def load(kind: type[T], path: Path) -> T | None:
    """Return a part that `save` wrote, or None if it is missing, damaged or of another format."""
    match read_json(path):
        case {"format": version, **fields} if version == PARTS_FORMAT:
            with contextlib.suppress(TypeError):
                return kind(**{str(name): value for name, value in fields.items()})
    return None


def require_replaceable(out: Path) -> None:
    """Raise ForeignFilesError if `out` holds anything but an earlier release's own files."""
    if out.is_dir() and (others := _foreign_in_release(out)):
        raise ForeignFilesError(
            f"{out} holds {others[0]}, which is no part of a release, or has been changed.",
            RELEASE_FOLDER.advice,
        )
    RELEASE_FOLDER.require(out)


def _foreign_in_release(folder: Path) -> list[str]:
    """Return the files that no release in this folder lists with their present content."""
    names = _files_but_our_gitignore(folder)
    manifest = _stored(folder / RELEASE_NAME, "commit", "self_check", "wheels", "pypi")
    if not manifest:
        return sorted(names)
    listed = {}
    with contextlib.suppress(OSError, UnicodeError, KeyError, TypeError):
        for line in (folder / SUMS_NAME).read_text("utf-8").splitlines():
            listed[line[66:]] = line[:64]
        listed |= {f"pypi/{each['file']}": each["sha256"] for each in manifest["pypi"]}
    if RELEASE_NAME in listed:
        names.discard(SUMS_NAME)
    if _stored(folder / RESULTS_NAME, "results"):  # `test-gpu --wheels` leaves it here.
        names.discard(RESULTS_NAME)
    return sorted(name for name in names if not _has_digest(folder / name, listed.get(name)))


class _ListsItsFiles(FolderKind):
    """A kind of folder whose own manifest decides whether it is ours.

    A marker is not consulted, as it may describe earlier files than a CI artifact has put there.
    """

    def owns(self, folder: Path) -> bool:
        return folder.is_dir() and self.recognise is not None and self.recognise(folder)


def _holds_only_a_part(folder: Path, note_name: str) -> bool:
    """Whether there is nothing but a note of ours, and the file that it describes."""
    note = _stored(folder / note_name, "file", "sha256")
    ours = {note_name, str(note["file"])} if note else set()
    return _files_but_our_gitignore(folder) <= ours


def _is_wheels_folder(folder: Path) -> bool:
    for name in {name.partition("/")[0] for name in _files_but_our_gitignore(folder)}:
        path = folder / name
        is_result = _RESULTS.fullmatch(name) and _stored(path)
        if not is_result and not CELL_FOLDER.owns(path):
            return False
    return True


def _stored(path: Path, *keys: str) -> dict[str, Any]:
    """Return the content of a JSON file of ours that has these keys, or else nothing."""
    value = read_json(path) if path.is_file() else None
    return value if isinstance(value, dict) and {"format", *keys} <= value.keys() else {}


def _has_digest(path: Path, sha256: str | None) -> bool:
    return sha256 is not None and path.is_file() and sha256_of(path) == sha256


def _files_but_our_gitignore(folder: Path) -> set[str]:
    names, rules = set(files_in(folder)), folder / ".gitignore"
    if rules.is_file() and rules.read_bytes() == IGNORE_ALL.encode():
        names.discard(rules.name)
    return names


RELEASE_FOLDER = _ListsItsFiles(
    "release folder",
    "A release replaces its whole folder. Move that away, or choose another --out.",
    lambda folder: not _foreign_in_release(folder),
)
SOURCE_FOLDER = _ListsItsFiles(
    "folder for a release's sdist", _OTHER_PARTS, lambda at: _holds_only_a_part(at, "source.json")
)
CELL_FOLDER = _ListsItsFiles(
    "folder for a release's wheel", _OTHER_PARTS, lambda at: _holds_only_a_part(at, "built.json")
)
WHEELS_FOLDER = FolderKind("folder for a release's wheels", _OTHER_PARTS, _is_wheels_folder)
WORK_FOLDER = FolderKind("release's work folder", _OTHER_PARTS)
