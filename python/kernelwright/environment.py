"""The process environment, read once at an entry point and passed down."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from kernelwright.errors import InputError
from kernelwright.files import plain_alias

_SWITCH_WORDS = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}


@dataclass(frozen=True)
class Environment:
    variables: Mapping[str, str]
    #: For a command that only looks: asking for a folder that is absent then doesn't create it.
    read_only: bool = False

    @classmethod
    def current(cls) -> Environment:
        return cls(dict(os.environ))

    def get(self, name: str) -> str | None:
        """The variable's value. A blank one counts as unset."""
        return self.variables.get(name, "").strip() or None

    def switch(self, name: str) -> bool | None:
        value = self.get(name)
        if value is not None and value.lower() not in _SWITCH_WORDS:
            raise InputError(
                f"{name}={value!r} is neither on nor off.",
                f"Use one of {', '.join(_SWITCH_WORDS)}.",
                code="bad-variable",
            )
        return None if value is None else _SWITCH_WORDS[value.lower()]

    def size(self, name: str) -> int | None:
        value = self.get(name)
        return None if value is None else parse_size(value, name)

    @property
    def home(self) -> Path:
        """Where toolchains and environments live, under a name that every tool can take."""
        explicit = self.get("KERNELWRIGHT_HOME")
        if explicit:
            return self._folder(explicit, "KERNELWRIGHT_HOME")
        caches = self.get("XDG_CACHE_HOME") or Path(self.get("HOME") or "~", ".cache")
        return self._folder(Path(caches, "kernelwright"), "KERNELWRIGHT_HOME")

    @property
    def cache_dir(self) -> Path:
        """Where every reusable result lives."""
        explicit = self.get("KERNELWRIGHT_CACHE_DIR")
        return self._folder(explicit or self.home / "cache", "KERNELWRIGHT_CACHE_DIR")

    @property
    def max_jobs(self) -> int | None:
        return self.count("MAX_JOBS")

    def count(self, name: str) -> int | None:
        """Return the variable as a positive whole number, or None if it is unset."""
        value = self.get(name)
        if value is not None and not re.fullmatch(r"0*[1-9][0-9]{0,17}", value):
            raise InputError(
                f"{name}={value!r} is not a positive whole number.", code="bad-variable"
            )
        return None if value is None else int(value)

    def _folder(self, location: str | Path, variable: str) -> Path:
        """Return the folder under a name without special characters, which may be a link to it."""
        try:
            folder = Path(location).expanduser().absolute()
        except RuntimeError:
            raise InputError(
                f"{location} can't be found, as no home folder is known for "
                f"{Path(location).parts[0]}.",
                f"Set HOME, or set {variable} to a full path.",
                code="no-home",
            ) from None
        if folder.exists() and not folder.is_dir():
            raise InputError(f"{folder} is a file.", f"Set {variable} to a folder.", code="no-home")
        if self.read_only and not folder.exists():
            return folder
        alias = plain_alias(folder)
        if alias != folder:
            folder.mkdir(parents=True, exist_ok=True)  # A dangling link is of no use.
        return alias


def parse_size(text: str, origin: str) -> int:
    """Return the bytes in a size such as 500M or 1.5 GB. The units are powers of 1024."""
    found = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?([kmgt]?)(?:i?b)?", text.strip().lower(), re.ASCII)
    if not found:
        raise InputError(
            f"{origin}: {text!r} is not a size.", "Write it like 500M or 8G.", code="bad-size"
        )
    return int(float(found[1]) * (1 << 10 * " kmgt".index(found[2] or " ")))
