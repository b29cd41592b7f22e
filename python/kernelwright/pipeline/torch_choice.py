"""The torch builds in which a wheel's symbols are resolved."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from kernelwright.cell import TorchSource
from kernelwright.environment import Environment
from kernelwright.errors import InputError, ProvisionError
from kernelwright.provision.torch.exports_store import (
    End,
    admitted_version,
    exports_of,
    provision_exports,
)
from kernelwright.toolchain.torch import TorchInstall, find_torch
from kernelwright.verify.report import TorchChoice
from kernelwright.versions import Release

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
