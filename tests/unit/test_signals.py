"""A signal ends all that we started, and a wait names whom it is for."""

import contextlib
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from kernelwright import files
from kernelwright.launcher.cache.store import Store
from kernelwright.launcher.journal import Journal
from kernelwright.process import parent_of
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
        assert parent_of(int(compiler)) is None
        assert child.stdout.read() == ""


def test_a_command_ends_with_the_program_that_started_it():
    inner = f"{PREAMBLE}process.end_with_parent()\n{COMMAND}"
    outer = f"import subprocess, sys; subprocess.run([sys.executable, '-u', '-c', {inner!r}])"
    with running(outer) as (child, compiler):
        child.terminate()
        assert child.communicate(timeout=60)[0] == ""
        assert parent_of(int(compiler)) is None


def holding(lock):
    return running(
        "import pathlib, signal; from kernelwright.files import locked\n"
        f"with locked(pathlib.Path({str(lock)!r})): print(); signal.pause()"
    )


def test_a_long_wait_for_a_lock_names_its_holder(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "PATIENCE_SECONDS", 0)
    said = []
    with holding(tmp_path / "lock") as (holder, _):

        def note_and_release(line):
            said.append(line)
            holder.kill()

        monkeypatch.setattr(files, "notify", note_and_release)
        with files.locked(tmp_path / "lock"):
            assert f"waiting for process {holder.pid} " in said[0]


def test_a_transient_lock_excludes_others_and_leaves_no_file(tmp_path):
    count = tmp_path / "count"
    count.write_text("0")

    def add_one(_):
        with files.locked(tmp_path / "lock", transient=True):
            count.write_text(str(int(count.read_text()) + 1))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add_one, range(200)))
    assert count.read_text() == "200"
    assert list(tmp_path.iterdir()) == [count]


def test_a_build_says_who_holds_the_cache_entry_that_it_needs(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "PATIENCE_SECONDS", 0)
    monkeypatch.setattr("kernelwright.launcher.journal._LOOK_EVERY_SECONDS", 0.01)
    journal, said = Journal(tmp_path / "launcher"), []
    store = Store(tmp_path, journal)
    with holding(store.folder / "locks/key") as (holder, _):

        def note_and_release(line):
            said.append(line)
            holder.kill()

        with reporting_to(note_and_release), journal.telling_of_waits(), store.making("key"):
            assert f"process {holder.pid} " in said[0]
