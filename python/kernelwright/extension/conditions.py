"""The backends and platforms that a declaration holds for."""

from __future__ import annotations

import platform
from collections.abc import Collection, Iterable
from typing import NamedTuple, get_args

from kernelwright.cell import Backend
from kernelwright.errors import InputError, did_you_mean
from kernelwright.platforms import OTHER_SPELLINGS

#: One word, or several.
Words = str | Iterable[str]

BACKENDS: tuple[Backend, ...] = get_args(Backend)
_SYSTEMS = ("linux", "darwin", "windows")
_MACHINES = ("x86_64", "aarch64", "ppc64le")
_PLATFORMS = (*_SYSTEMS, *_MACHINES, *(f"{os}-{cpu}" for os in _SYSTEMS for cpu in _MACHINES))


class Where(NamedTuple):
    """The backends and platforms that a declaration is limited to."""

    #: Either is empty where any will do.
    backends: tuple[str, ...] = ()
    platforms: tuple[str, ...] = ()

    @classmethod
    def read(cls, backends: Words, platforms: Words, owner: str) -> Where:
        return cls(
            _among(backends, BACKENDS, f"{owner}: backends"),
            _among(platforms, _PLATFORMS, f"{owner}: platforms"),
        )

    def wrong_backend(self, backend: Backend) -> str | None:
        """Return why the declaration is not for this backend, or None if it is."""
        if self.backends and backend not in self.backends:
            return f"it is for {' or '.join(self.backends)}, and this build is for {backend}"
        return None

    def wrong_platform(self) -> str | None:
        """Return why the declaration is not for this machine, or None if it is."""
        system, machine = platform.system().lower(), platform.machine().lower()
        machine = OTHER_SPELLINGS.get(machine, machine)
        if self.platforms and not {system, machine, f"{system}-{machine}"} & set(self.platforms):
            return f"it is for {' or '.join(self.platforms)}, and this is {system}-{machine}"
        return None


def words_of(given: Words, origin: str) -> tuple[str, ...]:
    """Return one string or several as a tuple, and refuse anything else."""
    words = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(word, str) for word in words):
        raise InputError(
            f"{origin} is {given!r}, but must be a string or a list of strings.",
            code="bad-extension",
        )
    return words


def _among(given: Words, known: Collection[str], origin: str) -> tuple[str, ...]:
    words = tuple(word.lower() for word in words_of(given, origin))
    for word in words:
        if word not in known:
            raise InputError(
                f"{origin} can't be {word!r}.", did_you_mean(word, known), code="bad-extension"
            )
    return words
