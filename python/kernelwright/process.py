"""The one module that starts processes, always from argument lists."""

from __future__ import annotations

import os
import select
import shlex
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from typing import IO, NamedTuple, NoReturn

from kernelwright.errors import CommandError

StrPath = str | os.PathLike[str]
Command = Sequence[StrPath]
Variables = Mapping[str, str]

_TAIL_LINES = 25


class Finished(NamedTuple):
    status: int
    stdout: str
    stderr: str

    @property
    def output(self) -> str:
        return self.stdout + self.stderr


class Measured(NamedTuple):
    status: int
    output: str
    seconds: float
    peak_bytes: int


def show(command: Command) -> str:
    """The command as it could be pasted into a shell."""
    return shlex.join(os.fspath(word) for word in command)


def capture(
    command: Command,
    *,
    env: Variables,
    cwd: StrPath | None = None,
    check: bool = True,
    timeout: float | None = None,
) -> Finished:
    """Run to the end and return what was printed. With `check`, a failure raises."""
    with _start(command, env, cwd, subprocess.DEVNULL, subprocess.PIPE, subprocess.PIPE) as child:
        try:
            stdout, stderr = child.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            child.kill()
            raise CommandError(f"{show(command)} did not finish in {timeout:g} s.") from None
    done = Finished(child.returncode, _text(stdout), _text(stderr))
    if check and done.status:
        tail = "\n".join(done.output.splitlines()[-_TAIL_LINES:])
        raise CommandError(f"{show(command)} exited with status {done.status}:\n{tail}")
    return done


def stream(
    command: Command,
    on_line: Callable[[str], object],
    *,
    env: Variables,
    cwd: StrPath | None = None,
) -> int:
    """Run to the end, handing over each line of stdout and stderr as it comes."""
    with _start(command, env, cwd, subprocess.DEVNULL, subprocess.PIPE, subprocess.STDOUT) as child:
        assert child.stdout is not None
        for line in child.stdout:
            on_line(_text(line).rstrip("\n"))
    return child.returncode


def attach(command: Command, *, env: Variables, cwd: StrPath | None = None) -> int:
    """Run to the end on our own stdin, stdout and stderr."""
    with _start(command, env, cwd, None, None, None) as child:
        return child.wait()


def measure(
    command: Command,
    *,
    env: Variables,
    cwd: StrPath | None = None,
    is_hopeless: Callable[[], bool] | None = None,
) -> Measured:
    """Run to the end, noting the time and the peak memory of the largest process.

    While it is silent, `is_hopeless` is asked every second whether to end it.
    """
    started = time.monotonic()
    with _start(command, env, cwd, subprocess.DEVNULL, subprocess.PIPE, subprocess.STDOUT) as child:
        assert child.stdout is not None
        while is_hopeless and not select.select([child.stdout], [], [], 1)[0]:
            if is_hopeless():
                os.kill(child.pid, signal.SIGTERM)
                break
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
    return Measured(
        child.returncode, _text(output), time.monotonic() - started, usage.ru_maxrss * 1024
    )


def become(command: Command, *, env: Variables) -> NoReturn:
    """Replace this process with `command`."""
    words = [os.fspath(word) for word in command]
    try:
        os.execvpe(words[0], words, env)
    except OSError as error:
        raise _cannot_start(command, error) from None


def _start(
    command: Command,
    env: Variables,
    cwd: StrPath | None,
    stdin: int | None,
    stdout: int | IO[bytes] | None,
    stderr: int | None,
) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(
            command, env=env, cwd=cwd, stdin=stdin, stdout=stdout, stderr=stderr
        )
    except OSError as error:
        raise _cannot_start(command, error) from None


def _cannot_start(command: Command, error: OSError) -> CommandError:
    return CommandError(f"Could not start {os.fspath(command[0])}: {error.strerror}.")


def _text(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")
