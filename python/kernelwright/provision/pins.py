"""The exact packages that a locked build may install, and holding an install to them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from kernelwright.errors import ConfigError, ProvisionError
from kernelwright.files import sha256_of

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

    #: Conda packages by the install's name, such as cuda-13.0 or gcc-12/old-runtime.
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


def constraint(pin: PythonPackage) -> str:
    return " ".join([f"{pin.name}=={pin.version}", *(f"--hash=sha256:{sha}" for sha in pin.sha256)])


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
