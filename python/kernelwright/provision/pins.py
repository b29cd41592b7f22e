"""The exact packages that a locked build may install, and kernelwright.lock, which lists them.

The file has names, versions and hashes. It holds no address, so it suits any mirror.
"""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from kernelwright.cell import Cell
from kernelwright.config import read_toml
from kernelwright.environment import Environment
from kernelwright.errors import ConfigError, ProvisionError
from kernelwright.files import sha256_of
from kernelwright.platforms import Platform
from kernelwright.versions import Release

LOCK_NAME = "kernelwright.lock"
RELOCK = "Run `kernelwright lock` and commit the result, or set KERNELWRIGHT_LOCKED=0."


class CondaPackage(NamedTuple):
    name: str
    version: str
    build: str
    sha256: str


class PythonPackage(NamedTuple):
    name: str
    version: str
    #: The hash of each file that fits the Python and the platform.
    sha256: tuple[str, ...]


#: The packages of one install, by the folder in it that holds them. "" is its own.
Prefixes = dict[str, list[CondaPackage]]


class Pins(NamedTuple):
    """What one cell may install, according to the lock file. None admits anything."""

    #: Conda packages by the install's name, such as cuda-13.0 or cpython-3.12-aarch64/emulator.
    conda: Mapping[str, Sequence[CondaPackage]] | None = None
    #: What each of the cell's three Python environments may hold.
    torch: Sequence[PythonPackage] | None = None
    build_tools: Sequence[PythonPackage] | None = None
    wheel_tools: Sequence[PythonPackage] | None = None

    @property
    def is_locked(self) -> bool:
        return self.conda is not None

    def prefixes(self, name: str) -> Prefixes:
        """Return the packages of the conda install `name`, or none if the build is not locked."""
        if self.conda is None:
            return {}
        if name not in self.conda:
            raise ConfigError(f"{LOCK_NAME} has no entry for {name}.", RELOCK, code="not-in-lock")
        parts = ((*key.partition("/")[::2], packages) for key, packages in self.conda.items())
        return {folder: list(packages) for install, folder, packages in parts if install == name}


UNLOCKED = Pins()


def package_in_pylock(entry: dict[str, Any]) -> PythonPackage:
    """Make a pin from an entry of uv's pylock.toml."""
    files = entry.get("wheels") or [entry.get("archive") or entry.get("sdist") or {}]
    hashes = {each.get("hashes", {}).get("sha256") for each in files}
    if None in hashes or "version" not in entry:
        raise ConfigError(
            f"{entry['name']} can't be locked, as no SHA-256 is known for it.",
            "Require it from an index that lists hashes, or as a wheel file.",
            code="cannot-lock",
        )
    return PythonPackage(entry["name"], entry["version"], tuple(sorted(hashes)))


def require_pinned_files(requirements: Sequence[str], pins: Sequence[PythonPackage]) -> None:
    """Check each local file against its pin, as uv checks only what it takes from an index."""
    for requirement in map(Requirement, requirements):
        if requirement.url:
            file = local_file(requirement)
            found = sha256_of(file)
            if not any(pin.name == requirement.name and found in pin.sha256 for pin in pins):
                message = f"{file} does not have the hash in {LOCK_NAME}."
                raise ProvisionError(message, RELOCK, code="wrong-hash")


def local_file(requirement: Requirement) -> Path:
    address = urlsplit(requirement.url or "")
    file = Path(unquote(address.path))
    if address.scheme != "file" or not file.is_file():
        raise ConfigError(
            f"{requirement.name} is required by an address, and {LOCK_NAME} holds none.",
            "Require it from an index, or as a local wheel file.",
            code="cannot-lock",
        )
    return file


def require_only(pins: Sequence[PythonPackage], installed: Sequence[str]) -> None:
    """Refuse an environment that holds a package which is not pinned."""
    admitted = {(pin.name, Version(pin.version)) for pin in pins}
    found = (each.split("==") for each in installed)
    others = [
        f"{name} {version}"
        for name, version in found
        if (canonicalize_name(name), Version(version)) not in admitted
    ]
    if others:
        raise ProvisionError(
            f"{LOCK_NAME} does not admit {', '.join(others)}.", RELOCK, code="not-in-lock"
        )


LOCK_FORMAT = 1

_WORD = re.compile(r"\w[\w.+!-]*", re.ASCII)
_TORCH_ENTRY = r"torch-(.+)-cuda(\d+\.\d+)-py[^-]+"
_HASH = re.compile(r"[0-9a-f]{64}")


class Lock(NamedTuple):
    #: The machine that builds, as conda names it. Entries for another platform end in its name.
    platform: str
    conda: Mapping[str, Sequence[CondaPackage]]
    python: Mapping[str, Sequence[PythonPackage]]

    def text(self) -> str:
        """Return the file's content: TOML, with one line for each package."""
        head = ["# Written by `kernelwright lock`.", f"format = {LOCK_FORMAT}"]
        head.append(f"platform = {json.dumps(self.platform)}")
        return "\n".join([*head, *_table("conda", self.conda), *_table("python", self.python), ""])


def python_entries(cell: Cell) -> tuple[str, str, str]:
    """Return the names under which a cell's torch, build tools and wheel tools are locked."""
    torch = cell.platform.qualified(f"torch-{cell.torch.version}-cuda{cell.cuda}-py{cell.python}")
    return torch, f"build-tools-for-{torch}", "wheel-tools"


def locked_torches(lock: Lock, platform: Platform) -> list[tuple[Version, Release]]:
    """Return each torch that the lock has an entry for, with the CUDA of its cells."""
    torches, form = [], re.compile(platform.qualified(_TORCH_ENTRY))
    for entry in filter(None, map(form.fullmatch, lock.python)):
        with contextlib.suppress(InvalidVersion):
            torches.append((Version(entry[1]), Release.of(entry[2])))
    return torches


def active_lock(project: Path, env: Environment) -> Lock | None:
    """Return the project's lock, unless it has none or KERNELWRIGHT_LOCKED turns it off."""
    wanted = env.switch("KERNELWRIGHT_LOCKED")
    lock = None if wanted is False else read_lock(project)
    if wanted and lock is None:
        message = f"A locked build was asked for, but there is no {LOCK_NAME}."
        raise ConfigError(message, RELOCK, code="no-lock-file")
    return lock


def pins_for(cell: Cell, lock: Lock | None) -> Pins:
    """Return what `cell` may install. A lock that doesn't cover the cell is refused."""
    if lock is None:
        return UNLOCKED
    if cell.system:
        raise ConfigError(
            f"System mode uses the installed tools, and {LOCK_NAME} admits only its own.",
            "Leave system mode, or set KERNELWRIGHT_LOCKED=0.",
        )
    if lock.platform != (here := Platform.here().conda_subdir):
        raise ConfigError(f"{LOCK_NAME} is for building on {lock.platform}, not {here}.", RELOCK)
    for entry in python_entries(cell):
        if entry not in lock.python:
            raise ConfigError(f"{LOCK_NAME} has no entry for {entry}.", RELOCK, code="not-in-lock")
    return Pins(lock.conda, *(lock.python[entry] for entry in python_entries(cell)))


def read_lock(project: Path) -> Lock | None:
    path = project / LOCK_NAME
    stored = read_toml(path)
    if stored is None:
        return None
    try:
        if stored["format"] > LOCK_FORMAT:
            raise ConfigError(
                f"{path} is from a newer kernelwright.", "Upgrade this one.", code="newer-format"
            )
        return Lock(
            _word(stored["platform"]),
            {_install(key): [*map(_conda, rows)] for key, rows in stored["conda"].items()},
            {_word(key): [*map(_python, rows)] for key, rows in stored["python"].items()},
        )
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        cause = f"the key {error} is missing" if isinstance(error, KeyError) else error
        raise ConfigError(f"{path} is damaged: {cause}.", RELOCK, code="bad-lock-file") from None


def _table(
    heading: str, entries: Mapping[str, Sequence[CondaPackage | PythonPackage]]
) -> Iterator[str]:
    yield f"\n[{heading}]"
    for key in sorted(entries):
        yield f"{json.dumps(key)} = ["
        for package in sorted(entries[key]):
            fields = (f"{name} = {json.dumps(value)}" for name, value in package._asdict().items())
            yield f"  {{ {', '.join(fields)} }},"
        yield "]"


def _conda(row: Any) -> CondaPackage:
    name, version, build = (_word(row[key]) for key in ("name", "version", "build"))
    return CondaPackage(name, version, build, _hash(row["sha256"]))


def _python(row: Any) -> PythonPackage:
    hashes = tuple(map(_hash, row["sha256"]))
    if not hashes:
        raise ValueError(f"{row['name']!r} has no hash")
    return PythonPackage(_word(row["name"]), _word(row["version"]), hashes)


def _install(key: str) -> str:
    return "/".join(map(_word, key.split("/")))


def _word(value: Any, form: re.Pattern[str] = _WORD, kind: str = "a name or a version") -> str:
    """Return `value` if it has this form, so that nothing in the file can pass for an option."""
    if not (isinstance(value, str) and form.fullmatch(value)):
        raise ValueError(f"{value!r} is not {kind}")
    return value


def _hash(value: Any) -> str:
    return _word(value, _HASH, "a SHA-256")
