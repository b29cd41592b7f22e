"""kernelwright.lock: names, versions and hashes. It holds no address, so it suits any mirror."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from packaging.version import InvalidVersion, Version

from kernelwright.cell import Cell
from kernelwright.config import read_toml
from kernelwright.environment import Environment
from kernelwright.errors import ConfigError
from kernelwright.provision.conda import channel
from kernelwright.provision.pins import (
    LOCK_NAME,
    RELOCK,
    UNLOCKED,
    CondaPackage,
    Pins,
    PythonPackage,
)
from kernelwright.versions import Release

LOCK_FORMAT = 1

_WORD = re.compile(r"\w[\w.+!-]*", re.ASCII)
_TORCH_ENTRY = re.compile(r"torch-(.+)-cuda(\d+\.\d+)-py.+")
_HASH = re.compile(r"[0-9a-f]{64}")


class Lock(NamedTuple):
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
    torch = f"torch-{cell.torch.version}-cuda{cell.cuda}-py{cell.python}"
    return torch, f"build-tools-for-{torch}", "wheel-tools"


def locked_torches(lock: Lock) -> list[tuple[Version, Release]]:
    """Return each torch that the lock has an entry for, with the CUDA of its cells."""
    torches = []
    for entry in filter(None, map(_TORCH_ENTRY.fullmatch, lock.python)):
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
    if lock.platform != channel.subdir():
        raise ConfigError(f"{LOCK_NAME} is for {lock.platform}, not {channel.subdir()}.", RELOCK)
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
            raise ConfigError(f"{path} is from a newer kernelwright.", "Upgrade this one.")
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
