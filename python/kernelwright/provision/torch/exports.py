"""The torches in which a wheel's symbols are resolved, and their exports, kept once read."""

from __future__ import annotations

import contextlib
import functools
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from packaging.specifiers import SpecifierSet
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from kernelwright.binary.torch_exports import LINKED_LIBRARY, TorchExports, linked_libraries
from kernelwright.cell import TorchSource
from kernelwright.environment import Environment
from kernelwright.errors import InputError, ProvisionError
from kernelwright.files import digest, locked, read_json, write_json
from kernelwright.matrix.torch_builds import with_index
from kernelwright.provision.home.in_use import hold, using_installs
from kernelwright.provision.pins import UNLOCKED
from kernelwright.provision.python_packages.uv import NoSuchWheelError
from kernelwright.provision.python_packages.wheel_parts import Located, fetch_files, locate
from kernelwright.provision.torch.full_install import (
    installed_torch,
    requirement_of,
    source_identity,
    torch_dir,
)
from kernelwright.reporting import say
from kernelwright.toolchain.torch import TorchInstall, find_torch
from kernelwright.verify.report import TorchChoice
from kernelwright.versions import Release, known_torches

End = Literal["oldest", "newest"]

_FORMAT = 1
_SECONDS_TO_TRUST_AN_ANSWER = 24 * 3600
_RESOLUTIONS = {"oldest": "lowest-direct", "newest": "highest"}


@functools.lru_cache(maxsize=4)
def exports_of(torch: TorchInstall) -> TorchExports:
    cuda = str(torch.cuda) if torch.cuda else None
    return TorchExports(torch.version, cuda, linked_libraries(torch.library_dir))


def provision_exports(
    source: TorchSource, python: Release | None, env: Environment
) -> TorchExports:
    """Return the symbols that this torch exports, downloading its libraries once if need be.

    They are the same for every Python, so `python` only says which wheel to try first.
    """
    source = with_index(source, env)
    key = digest(*source_identity(source))[:10]
    file = env.home / "torch-exports" / f"{source.release}-{key}.json.gz"
    with locked(file.with_suffix(".lock")):
        if known := TorchExports.load(file):
            return known
        pythons = _pythons(python, "newest", source.release)
        found = _of_installed(source, pythons, env) or _download(source, pythons, env)
        with contextlib.suppress(OSError):
            found.save(file)
        return found


def admitted_version(
    specifier: SpecifierSet, end: End, python: Release | None, index: str | None, env: Environment
) -> str:
    """Return the oldest or the newest torch on the index that `specifier` admits.

    The index is asked once a day, and its last answer serves while it can't be reached.
    """
    for clause in specifier:
        with contextlib.suppress(InvalidVersion):
            if clause.operator == "==" and Version(clause.version) in specifier:
                return clause.version
    key = digest(str(specifier), end, str(python), index or "")[:16]
    file = env.home / "torch-exports" / f"admitted-{key}.json"
    match read_json(file):
        case {"format": version, "version": str(earlier), "at": float(at)} if version == _FORMAT:
            if 0 <= time.time() - at < _SECONDS_TO_TRUST_AN_ANSWER:
                return earlier
        case _:
            earlier = ""
    pythons = [python] if python else _pythons(None, end)
    try:
        found = _locate(f"torch{specifier}", pythons, index, env, end).version
    except ProvisionError:
        if earlier:
            return earlier
        raise
    with contextlib.suppress(OSError):
        write_json(file, {"format": _FORMAT, "version": found, "at": time.time()})
    return found


@using_installs()
def _of_installed(
    source: TorchSource, pythons: Sequence[Release], env: Environment
) -> TorchExports | None:
    for python in pythons:
        if installed_torch(python, source, env):
            hold(torch_dir(python, source, env, UNLOCKED).folder)
            # It may have been removed before it was held.
            if torch := installed_torch(python, source, env):
                return exports_of(torch)
    return None


def _download(source: TorchSource, pythons: Sequence[Release], env: Environment) -> TorchExports:
    if source.wheel:
        wheel = Located("torch", source.version, source.wheel.absolute().as_uri(), pythons[0], None)
    else:
        wheel = _locate(requirement_of(source), pythons, source.index, env)
    say(f"Reading the exports of torch {wheel.version}, once")
    env.home.mkdir(parents=True, exist_ok=True)
    # A gigabyte, for which a temporary folder in memory may have no room.
    with tempfile.TemporaryDirectory(prefix=".torch-", dir=env.home) as name:
        fetch_files(wheel, _tells_of_exports, Path(name), env)
        torch = find_torch([Path(name)])
        found = exports_of(torch) if torch else None
    if not found or not found.libraries:
        raise ProvisionError(f"The wheel of torch {wheel.version} has no libraries in torch/lib.")
    return found


def _tells_of_exports(member: str) -> bool:
    folder, _, name = member.rpartition("/")
    is_library = folder == "torch/lib" and bool(LINKED_LIBRARY.fullmatch(name))
    return is_library or member == "torch/version.py"


def _locate(
    requirement: str,
    pythons: Sequence[Release],
    index: str | None,
    env: Environment,
    end: End = "newest",
) -> Located:
    options = ["--no-deps", f"--resolution={_RESOLUTIONS[end]}"]
    for python in pythons[:-1]:
        with contextlib.suppress(NoSuchWheelError):
            return locate(requirement, python, index, env, *options)[0]
    return locate(requirement, pythons[-1], index, env, *options)[0]


def _pythons(first: Release | None, end: End, torch: Release | None = None) -> list[Release]:
    """Return the Pythons to try, in order. Old ones have the oldest torch releases."""
    known = known_torches()
    facts = [known[torch]] if torch and torch in known else known.values()
    minors = {
        minor
        for each in facts
        for minor in range(each.oldest_python.minor, each.newest_python.minor + 1)
    }
    ordered = [Release(3, minor) for minor in sorted(minors, reverse=end == "newest")]
    return list(dict.fromkeys([first, *ordered] if first else ordered))


_ENDS: tuple[End, ...] = ("oldest", "newest")


@dataclass(frozen=True)
class TorchFinder:
    """Finds the torches to check a wheel in: those given, or else its oldest and newest."""

    given: Sequence[TorchSource | TorchInstall]
    index: str | None
    env: Environment

    def __call__(self, specifier: SpecifierSet, python: Release | None) -> list[TorchChoice]:
        if self.given:
            return [self._given(each, python) for each in self.given]
        oldest, newest = (self._admitted(specifier, end, python) for end in _ENDS)
        if oldest.exports and newest.exports and oldest.exports.version == newest.exports.version:
            return [oldest._replace(origin="the only one that it admits")]
        return [oldest, newest]

    def _given(self, torch: TorchSource | TorchInstall, python: Release | None) -> TorchChoice:
        name = f"torch {torch.version}"
        if isinstance(torch, TorchSource):
            return self._fetched(lambda: torch, python, "as given", name)
        if not exports_of(torch).libraries:
            return TorchChoice(name, None, f"{torch.library_dir} holds none of its libraries.")
        return TorchChoice("as installed", exports_of(torch))

    def _admitted(self, specifier: SpecifierSet, end: End, python: Release | None) -> TorchChoice:
        def source() -> TorchSource:
            version = admitted_version(specifier, end, python, self.index, self.env)
            return TorchSource(_in_full(version), self.index)

        names = (f"the {end} that it admits", f"the {end} torch that it admits")
        return self._fetched(source, python, *names)._replace(is_given=False)

    def _fetched(
        self, source: Callable[[], TorchSource], python: Release | None, origin: str, name: str
    ) -> TorchChoice:
        try:
            return TorchChoice(origin, provision_exports(source(), python, self.env))
        except ProvisionError as error:
            return TorchChoice(name, None, error.message)


def read_torch(text: str, index: str | None, origin: str) -> TorchSource | TorchInstall:
    """Reads a --torch value: a version, a wheel of torch, or a folder that it is installed in."""
    path = Path(text)
    if path.is_dir():
        if torch := find_torch([path, path.absolute().parent, *path.glob("lib/*/site-packages")]):
            return torch
        raise InputError(f"{origin}: there is no torch in {path}.")
    try:
        if path.is_file():
            return TorchSource(str(parse_wheel_filename(path.name)[1]), wheel=path)
        return TorchSource(_in_full(text), index)
    except (InvalidVersion, InvalidWheelFilename):
        raise InputError(
            f"{origin}: {text!r} is neither a version, a wheel nor a folder.",
            "Write it like 2.11.0.",
        ) from None


def _in_full(text: str) -> str:
    """Spells a version in full, so that 2.11 and 2.11.0 name one entry of the cache."""
    version = Version(text)
    zeros = ".0" * (3 - len(version.release))
    return str(version).replace(version.base_version, version.base_version + zeros, 1)
