"""A signal ends all that we started, and a wait names whom it is for."""

import contextlib
import queue
import signal
import subprocess
import sys

import pytest

from kernelwright import files
from kernelwright.builder.cache import suspended_builds
from kernelwright.launcher.cache.store import Store
from kernelwright.process_table import find_process
from kernelwright.reporting import reporting_to

# Like ninja, this starts a program in a process group of its own. Both then wait for ever.
NINJA = """
import signal, subprocess, sys
compiler = "import os, signal; print(os.getpid(), flush=True); signal.pause()"
subprocess.run([sys.executable, "-c", compiler], start_new_session=True)
"""
PREAMBLE = f"""
import os, signal, sys
from concurrent.futures import ThreadPoolExecutor
from kernelwright import process
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
def build():
    process.stream([sys.executable, "-c", {NINJA!r}], print, env=os.environ)
    print("went on")
"""
COMMAND = """
try:
    with process.stopping_on_signals(), ThreadPoolExecutor() as pool:
        pool.submit(build).result()
except process.Interrupted as interrupt:
    sys.exit(interrupt.exit_status)
"""


@contextlib.contextmanager
def running(script):
    """Yields the process, and the first line that it printed."""
    command = [sys.executable, "-u", "-c", script]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        try:
            yield child, child.stdout.readline()
        finally:
            child.kill()


@pytest.mark.parametrize(
    ("script", "number", "status"),
    [
        (COMMAND, signal.SIGTERM, 143),
        (COMMAND, signal.SIGINT, 130),
        (COMMAND, signal.SIGHUP, 129),
        ("build()", signal.SIGTERM, -signal.SIGTERM),
    ],
    ids=["term", "int", "hup", "term inside another program"],
)
def test_a_signal_to_us_alone_ends_every_compiler(script, number, status):
    with running(PREAMBLE + script) as (child, compiler):
        child.send_signal(number)
        assert child.wait(60) == status
        assert find_process(int(compiler)) is None
        assert child.stdout.read() == ""


def test_a_command_ends_with_the_program_that_started_it():
    inner = f"{PREAMBLE}process.end_with_parent()\n{COMMAND}"
    outer = f"import subprocess, sys; subprocess.run([sys.executable, '-u', '-c', {inner!r}])"
    with running(outer) as (child, compiler):
        child.terminate()
        assert child.communicate(timeout=60)[0] == ""
        assert find_process(int(compiler)) is None


def holding(lock):
    return running(
        "import pathlib, signal; from kernelwright.files import locked\n"
        f"with locked(pathlib.Path({str(lock)!r})): print(); signal.pause()"
    )


def test_a_long_wait_for_a_lock_names_its_holder(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_PATIENCE_SECONDS", 0)
    said = []
    with holding(tmp_path / "lock") as (holder, _):

        def note_and_release(line):
            said.append(line)
            holder.kill()

        monkeypatch.setattr(files, "notify", note_and_release)
        with files.locked(tmp_path / "lock"):
            assert f"waiting for process {holder.pid} " in said[0]


@pytest.mark.parametrize("held", ["cores", "entry"])
def test_a_suspended_build_is_named(tmp_path, monkeypatch, held):
    monkeypatch.setattr(suspended_builds, "_LOOK_EVERY_SECONDS", 0.01)
    monkeypatch.setattr(suspended_builds, "budget_folder", lambda: tmp_path / "budget")
    lock = tmp_path / "budget/slot-0" if held == "cores" else Store(tmp_path).locks / "key"
    said = queue.Queue()
    watch = suspended_builds.naming_suspended_builds(tmp_path)
    with holding(lock) as (holder, _), reporting_to(said.put), watch:
        holder.send_signal(signal.SIGSTOP)
        line = said.get(timeout=60)
    assert f"process {holder.pid} " in line
    assert "suspended" in line
