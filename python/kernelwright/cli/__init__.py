"""The `kernelwright` command. Each module here holds the options and the code of its commands."""

import argparse
import io
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

import kernelwright
from kernelwright.cli import build, cache, install, plan, release, verify, warm
from kernelwright.environment import Environment
from kernelwright.errors import KernelwrightError
from kernelwright.process import Interrupted, stopping_on_signals
from kernelwright.reporting import masked, to_stderr
from kernelwright.text import with_set_options

_COMMAND_MODULES = (install, build, plan, verify, release, cache, warm)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. Return 0 when done, 1 if a build or check failed, and 2 for wrong input."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace", line_buffering=True)
    words = list(sys.argv[1:] if arguments is None else arguments)
    runs_pytest = words[:1] in (["test-gpu"], ["test-wheels"])
    split = words.index("--") if runs_pytest and "--" in words else len(words)
    options = parser().parse_args(words[:split])
    options.passed_on = words[split + 1 :]
    try:
        with stopping_on_signals():
            return int(options.run(options, Environment.current()) or 0)
    except KernelwrightError as error:
        if words[:1] in (["install"], ["add"]):
            error.advice = with_set_options(error.advice)
        to_stderr(error.report())
        return error.exit_status
    except BrokenPipeError:
        return 1
    except OSError as error:
        to_stderr(KernelwrightError(str(error)).report())
        return 1
    except Exception:
        to_stderr(traceback.format_exc().rstrip())  # Python's own report would not be masked.
        return 1
    except KeyboardInterrupt as interrupt:
        to_stderr("Interrupted. What was compiled is kept for the next run.")
        return interrupt.exit_status if isinstance(interrupt, Interrupted) else 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(masked(message))  # It quotes the arguments.


def parser() -> argparse.ArgumentParser:
    """Return the parser of every command. The reference in the docs is made from it."""
    whole = _Parser(prog="kernelwright", description=kernelwright.__doc__)
    whole.add_argument("--version", action="version", version=kernelwright.__version__)
    commands = whole.add_subparsers(required=True, metavar="COMMAND")
    for module in _COMMAND_MODULES:
        module.add_commands(commands)
    return whole
