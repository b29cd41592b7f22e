"""The one module that starts processes, always from argument lists."""

import contextlib
import os
import select
import shlex
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from subprocess import DEVNULL, PIPE, STDOUT, Popen, TimeoutExpired
from typing import NamedTuple, NoReturn

from kernelwright.errors import CommandError

StrPath = str | os.PathLike[str]
Command = Sequence[StrPath]
Variables = Mapping[str, str]

_TAIL_LINES = 25
#: How long we may take to clean up after a signal. Docker kills after 10 s.
_CLEAN_UP_SECONDS = 6.0
_GRACE_SECONDS, _POLL_SECONDS = 3, 0.02
_PR_SET_PDEATHSIG = 1

#: The programs that any thread has started and not yet waited for.
_running: set[Popen[bytes]] = set()
_interrupted = threading.Event()


class Interrupted(KeyboardInterrupt):
    """A signal asked us to stop.

    It is not a subclass of Exception, so no handler takes it for a failed build.
    """

    def __init__(self, number: int = signal.SIGINT) -> None:
        super().__init__(number)
        self.exit_status = 128 + number


class Finished(NamedTuple):
    """The exit status and the output of a program that has ended."""

    status: int
    stdout: str
    stderr: str

    @property
    def output(self) -> str:
        return self.stdout + self.stderr


class Measured(NamedTuple):
    """The result of a program that has ended, with the time and memory that it took."""

    status: int
    output: str
    seconds: float
    peak_bytes: int


def show(command: Command) -> str:
    """Returns the command as it could be pasted into a shell."""
    return shlex.join(os.fspath(word) for word in command)


def capture(
    command: Command,
    *,
    env: Variables,
    cwd: StrPath | None = None,
    check: bool = True,
    timeout: float | None = None,
) -> Finished:
    """Run a command and return what it printed. With `check`, a failure raises CommandError."""
    with _start(command, env, cwd, stderr=PIPE) as child:
        try:
            stdout, stderr = child.communicate(timeout=timeout)
        except TimeoutExpired:
            raise CommandError(f"{show(command)} did not finish in {timeout:g} s.") from None
    done = Finished(child.returncode, _text(stdout), _text(stderr))
    if check and done.status:
        tail = "\n".join(done.output.splitlines()[-_TAIL_LINES:])
        raise CommandError(
            f"{show(command)} exited with status {done.status}:\n{tail}", output=tail
        )
    return done


def stream(
    command: Command,
    on_line: Callable[[str], object],
    *,
    env: Variables,
    cwd: StrPath | None = None,
) -> int:
    """Run a command, pass each line of its output to `on_line`, and return its status."""
    # Inside pip or a user's program, SIGTERM would end us and leave the compilers running.
    with _handling([signal.SIGTERM], _end_children_and_die), _start(command, env, cwd) as child:
        assert child.stdout is not None
        for line in child.stdout:
            on_line(_text(line).rstrip("\n"))
    return child.returncode


def attach(command: Command, *, env: Variables, cwd: StrPath | None = None) -> int:
    """Run a command on our own stdin, stdout and stderr, and return its status."""
    with _start(command, env, cwd, stdin=None, stdout=None, stderr=None) as child:
        return child.wait()


def measure(
    command: Command,
    *,
    env: Variables,
    cwd: StrPath | None = None,
    is_hopeless: Callable[[], bool] | None = None,
    stop: threading.Event | None = None,
) -> Measured:
    """Run a command, and note its time and the peak memory of its largest process.

    Until the command prints something, `is_hopeless` is asked every second whether to end it.
    Setting `stop` ends it at any time.
    """
    started = time.monotonic()
    with _start(command, env, cwd) as child:
        assert child.stdout is not None
        while is_hopeless and not select.select([child.stdout], [], [], 1)[0]:
            if is_hopeless():
                os.kill(child.pid, signal.SIGTERM)
                break
        output = _read_until(stop, child) if stop else child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
    seconds = time.monotonic() - started
    return Measured(child.returncode, _text(output), seconds, usage.ru_maxrss * 1024)


def _read_until(stop: threading.Event, child: Popen[bytes]) -> bytes:
    assert child.stdout is not None
    chunks = []
    while not stop.is_set():
        if select.select([child.stdout], [], [], 0.1)[0]:
            chunks.append(os.read(child.stdout.fileno(), 1 << 20))
            if not chunks[-1]:
                return b"".join(chunks)
    os.kill(child.pid, signal.SIGKILL)
    return b""


def become(command: Command, *, env: Variables) -> NoReturn:
    """Replace this process with `command`."""
    words = [os.fspath(word) for word in command]
    try:
        os.execvpe(words[0], words, env)
    except OSError as error:
        raise _cannot_start(command, error) from None


@contextlib.contextmanager
def stopping_on_signals() -> Iterator[None]:
    """Let Ctrl-C, SIGTERM and SIGHUP end all that we started, and then raise Interrupted.

    Every thread that runs a program gets the exception. One that is stuck elsewhere, such as in
    a download, delays our exit by a few seconds at most.
    """
    deadlines: list[threading.Timer] = []

    def stop(number: int, frame: object) -> None:
        if _interrupted.is_set():
            return
        _interrupted.set()
        _end_children()
        deadlines.append(threading.Timer(_CLEAN_UP_SECONDS, os._exit, [128 + number]))
        deadlines[0].start()
        raise Interrupted(number)

    try:
        with _handling([signal.SIGINT, signal.SIGTERM, signal.SIGHUP], stop):
            yield
    finally:
        for deadline in deadlines:
            deadline.cancel()
        _interrupted.clear()


def end_with_parent() -> None:
    """Have Linux send us SIGTERM when the program that started us ends."""
    import ctypes  # The launcher never needs it.

    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM))


@contextlib.contextmanager
def _handling(numbers: list[int], handler: Callable[[int, object], None]) -> Iterator[None]:
    """Install a signal handler for the block.

    A signal that already has a handler, or is ignored as under nohup, is left as it is.
    """
    earlier = {}
    if threading.current_thread() is threading.main_thread():
        for number in numbers:
            if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                earlier[number] = signal.signal(number, handler)
    try:
        yield
    finally:
        for number, action in earlier.items():
            signal.signal(number, action)


def _end_children() -> None:
    _end_trees([child.pid for child in list(_running) if child.returncode is None])


def _end_trees(roots: list[int]) -> None:
    """End these processes and all that they started. Those that ignore SIGTERM are killed.

    A signal to a process group would not do, as ninja gives each command a group of its own.
    """
    for number, patience in ((signal.SIGTERM, _GRACE_SECONDS), (signal.SIGKILL, 0)):
        family: list[int] = []
        # Each generation is suspended before the next is looked for, so that no child is missed.
        while roots:
            _send(roots, signal.SIGSTOP)
            family += roots
            everyone = [int(name) for name in os.listdir("/proc") if name.isdigit()]
            roots = [pid for pid in everyone if pid not in family and parent_of(pid) in family]
        _send(family, number)
        _send(family, signal.SIGCONT)
        deadline = time.monotonic() + patience
        while (roots := list(filter(parent_of, family))) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)


def parent_of(pid: int) -> int | None:
    """Return the id of a process's parent, or None if the process has ended."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            # The program's name comes first, in parentheses, and may hold any character.
            state, parent, *_ = file.read().rpartition(b")")[2].split()
    except (OSError, ValueError):
        return None
    return None if state in (b"Z", b"X") else int(parent)


def _send(pids: list[int], number: signal.Signals) -> None:
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, number)


def _end_children_and_die(number: int, frame: object) -> None:
    _end_children()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


@contextlib.contextmanager
def _start(
    command: Command,
    env: Variables,
    cwd: StrPath | None,
    stdin: int | None = DEVNULL,
    stdout: int | None = PIPE,
    stderr: int | None = STDOUT,
) -> Iterator[Popen[bytes]]:
    """Start a program, and wait for it after the block. If the block raises, end it first."""
    try:
        child = Popen(command, env=env, cwd=cwd, stdin=stdin, stdout=stdout, stderr=stderr)
    except OSError as error:
        raise _cannot_start(command, error) from None
    _running.add(child)
    with child:
        try:
            if _interrupted.is_set():
                raise Interrupted
            yield child
            child.wait()
        except BaseException:
            if child.returncode is None:
                _end_trees([child.pid])
            raise
        finally:
            _running.discard(child)
    if _interrupted.is_set():
        raise Interrupted


def _cannot_start(command: Command, error: OSError) -> CommandError:
    message = f"Could not start {os.fspath(command[0])}: {error.strerror}."
    return CommandError(message, code="cannot-start")


def _text(data: bytes) -> str:
    return data.decode("utf-8", "surrogateescape")
