"""One error type per kind of failure. Each says what was found and what to do."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator


class KernelwrightError(Exception):
    """A failure that users see as a message, never as a traceback."""

    exit_status = 1

    def __init__(self, message: str, advice: str = "") -> None:
        super().__init__(message, advice)
        self.message = message
        self.advice = advice

    def __str__(self) -> str:
        return f"{self.message}\n{self.advice}" if self.advice else self.message


class InputError(KernelwrightError):
    """An argument, variable or file that the user gave is wrong."""

    exit_status = 2


class ConfigError(InputError):
    """The project's configuration is wrong."""


class ArchError(InputError):
    """An arch list can't be read, or the toolkit can't build it."""


class ToolchainError(KernelwrightError):
    """No usable toolkit, compiler or torch is installed."""


class ProvisionError(KernelwrightError):
    """A toolchain or environment could not be installed."""


class CommandError(KernelwrightError):
    """A program could not be started, or failed."""


class BuildError(KernelwrightError):
    """Compiling, linking or packaging failed."""


class WrongWheelError(KernelwrightError):
    """A wheel was built, but it is not the one that was asked for."""


@contextlib.contextmanager
def reported() -> Iterator[None]:
    """For code that a setup.py calls: our errors end it with their message and no traceback."""
    try:
        yield
    except KernelwrightError as error:
        raise SystemExit(f"kernelwright: error: {error}") from None


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Advice for a word that is not among `choices`."""
    import difflib  # the launcher never needs it

    known = sorted(choices)
    close = difflib.get_close_matches(word.lower().replace("_", "-"), known, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(known)}."
