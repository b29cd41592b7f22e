"""One error type per kind of failure. docs/reference/errors.md lists their codes."""

import contextlib
import sys
from collections.abc import Iterable, Iterator

__all__ = [
    "ArchError",
    "BuildError",
    "CommandError",
    "ConfigError",
    "InputError",
    "KernelwrightError",
    "ProvisionError",
    "ToolchainError",
    "WrongWheelError",
]

#: The audit event through which a cell learns of the error that ends its setup.py.
ERROR_EVENT = "kernelwright.error"

_DISK_IS_FULL = ("No space left on device", "Disk quota exceeded")
_FREE_SPACE = (
    "Free some space there. `kernelwright cache` shows what we keep, "
    "and KERNELWRIGHT_HOME, KERNELWRIGHT_CACHE_DIR and TMPDIR say where."
)


class KernelwrightError(Exception):
    """A failure that users see as a message, never as a traceback.

    `message` says what was found, and `advice` what to do. `output` is what a failed program itself
    said, for code that explains it further. `code` is a name for the cause that never changes, and
    each type has one for the causes that need none of their own. Programs and tests tell errors
    apart by type or code, never by wording.
    """

    exit_status = 1
    code = "failed"

    def __init__(self, message: str, advice: str = "", output: str = "", *, code: str = "") -> None:
        from kernelwright.reporting import masked  # A JIT load can't wait for what that imports.

        self.message, self.advice, self.output = masked(message), masked(advice), masked(output)
        # Whichever program met a full disk, no other advice would be the cure.
        if any(each in f"{message}{output}" for each in _DISK_IS_FULL):
            code = "disk-full"
            self.advice = _FREE_SPACE
        self.code = code or self.code
        super().__init__(self.message, self.advice)

    def report(self, subject: str = "") -> str:
        """Return the error as users are shown it. `subject` says what failed, such as a cell."""
        heading = f"error: {subject}:" if subject else "error:"
        return f"{heading} {self}\nError code: {self.code}"

    def __str__(self) -> str:
        return f"{self.message}\n{self.advice}" if self.advice else self.message


class InputError(KernelwrightError):
    """An argument, variable or file that the user gave is wrong."""

    exit_status = 2
    code = "bad-input"


class ConfigError(InputError):
    """The project's configuration is wrong."""

    code = "bad-setting"


class ArchError(InputError):
    """An arch list can't be read, or the toolkit can't build it."""

    code = "bad-archs"


class ToolchainError(KernelwrightError):
    """No usable toolkit, compiler or torch is installed.

    `provisioning` ends the advice, and names a command that would download what is missing.
    """

    code = "no-toolchain"

    def __init__(
        self,
        message: str,
        advice: str = "",
        output: str = "",
        *,
        code: str = "",
        provisioning: str = "",
    ) -> None:
        super().__init__(message, f"{advice} {provisioning}".strip(), output, code=code)
        #: The advice alone, for a caller that has another way to download.
        self.local_advice = advice


class ProvisionError(KernelwrightError):
    """A toolchain or environment could not be installed."""

    code = "download-failed"


class CommandError(KernelwrightError):
    """A program could not be started, or failed."""

    code = "program-failed"


class BuildError(KernelwrightError):
    """Compiling, linking or packaging failed."""

    code = "build-failed"


class WrongWheelError(KernelwrightError):
    """A wheel was built, but it is not the one that was asked for."""

    code = "wrong-wheel"


@contextlib.contextmanager
def reported() -> Iterator[None]:
    """Make our errors end a setup.py with their message, and with no traceback."""
    try:
        yield
    except KernelwrightError as error:
        sys.audit(ERROR_EVENT, error)
        raise SystemExit(f"kernelwright: {error.report()}") from None


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return advice for a word that is not among `choices`."""
    import difflib  # the launcher never needs it

    known = sorted(choices)
    close = difflib.get_close_matches(word.lower().replace("_", "-"), known, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(known)}."
