import io
import os
import sys
from types import SimpleNamespace

import pytest
from rich.console import Console

from kernelwright.cli.build import build_display
from kernelwright.cli.live_lines import LiveLines
from kernelwright.environment import Environment
from kernelwright.launcher.events import Compile, Planned, Started, Waiting
from kernelwright.launcher.journal import Journal
from kernelwright.pipeline import status
from kernelwright.pipeline.status import CellLog, Progress, SourceCounter
from kernelwright.reporting import reporting_to

CELL = "cu130-torch2.11-py3.11-default"


class Build:
    """A cell's log and counter, fed by a journal that the test writes."""

    def __init__(self, folder, verbose=False, is_live=False):
        self.shown, self.journal = [], Journal(folder)
        with reporting_to(self.shown.append):
            self.log = CellLog("c", folder / "c.log", verbose, is_live=is_live)
        self.counter = SourceCounter(self.journal, "/p", {"/p/a.cu", "/p/b.cu"}, self.log)

    def compiled(self, source, how="trimmed"):
        self.journal.add(Compile([source], "a.o", how=how, why="it is new"))
        self.counter.update()


def test_plain_lines_count_sources_and_leave_reasons_to_the_log(tmp_path):
    build = Build(tmp_path)
    build.journal.add(Planned(["/p/a.cu", "/p/b.cu", "/p/generated.cu"]))
    build.compiled("/p/a.cu")
    build.compiled("/tmp/probe.cu")
    build.compiled("/p/generated.cu", "cached")
    assert build.shown == ["[c] Compiled a.cu (1 of 3)", "[c] Reused generated.cu (2 of 3)"]
    assert "a.cu: trimmed (it is new)" in build.log.path.read_text()


def test_the_estimate_follows_the_pace_of_what_was_really_compiled(tmp_path, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 1)
    monkeypatch.setattr(status, "time", clock)
    build = Build(tmp_path)
    build.journal.add(Planned([f"/p/{number}.cu" for number in range(10)]))
    build.compiled("/p/0.cu", "cached")
    assert build.log.progress.estimate() == ""
    # One source and half of the next took three minutes, and seven and a half are left.
    clock.monotonic = lambda: 181
    build.compiled("/p/1.cu")
    assert build.log.progress.estimate() == "about 15 min left"


def test_advice_is_given_once_if_the_estimate_is_long(tmp_path, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 1)
    monkeypatch.setattr(status, "time", clock)
    build = Build(tmp_path)
    build.log.advice_if_long = "Try --lazy."
    build.journal.add(Planned([f"/p/{number}.cu" for number in range(20)]))
    times_said = []
    for number, seconds in enumerate([2, 10, 600, 1200]):
        clock.monotonic = lambda seconds=seconds: seconds
        build.compiled(f"/p/{number}.cu")
        times_said.append(build.shown.count("[c] Try --lazy."))
    assert times_said == [0, 0, 1, 1]


def test_verbose_shows_the_reason(tmp_path):
    build = Build(tmp_path, verbose=True)
    build.compiled("/p/a.cu")
    assert "[c] a.cu: trimmed (it is new)" in build.shown


def test_a_live_display_gets_ninjas_steps_and_no_lines(tmp_path):
    build = Build(tmp_path, is_live=True)
    build.counter.read_output("[1/3] Building CUDA object a.cu.o")
    build.compiled("/p/build/../a.cu")
    assert (build.shown, build.log.progress.amount()) == ([], "1 of 3 steps")


def test_only_a_silent_cell_gives_a_sign_of_life(tmp_path, monkeypatch):
    build = Build(tmp_path)
    build.journal.add(Planned(["/p/a.cu", "/p/b.cu"]))
    build.counter.update()
    monkeypatch.setattr(status, "QUIET_SECONDS", float("inf"))
    build.log.give_sign_of_life()
    monkeypatch.setattr(status, "QUIET_SECONDS", 0)
    build.log.give_sign_of_life()
    (line,) = build.shown
    assert line.startswith("[c] Still compiling after") and line.endswith(": 0 of 2 sources")


def test_a_compile_that_nobody_announced_is_no_longer_setting_up(tmp_path):
    build = Build(tmp_path)
    build.log.progress.enter("setting up")
    for source, phase in (("/tmp/probe.cu", "setting up"), ("/p/build/../a.cu", "compiling")):
        build.journal.add(Started([source]))
        build.counter.update()
        assert build.log.progress.phase == phase


def test_a_wait_for_another_build_is_named_once(tmp_path):
    build = Build(tmp_path)
    for _ in range(2):
        build.journal.add(Waiting("process 7 (kernelwright build)"))
        build.counter.update()
    (line,) = build.shown
    assert "Waiting for process 7" in line


def test_advice_can_name_options_while_the_builds_own_output_stays(tmp_path):
    build = Build(tmp_path, verbose=True)
    build.log.advises_options = True
    for tell in (build.log.say, build.log.detail):
        tell("Set cxx-std = 17")
    assert build.shown == ["[c] Pass --set cxx-std=17", "[c] Set cxx-std = 17"]


def test_a_self_check_is_not_shown_as_reuse(tmp_path):
    build = Build(tmp_path)
    build.journal.add(Compile(["/p/a.cu"], "a.o", how="cached", checked="equal"))
    build.counter.update()
    assert build.shown == ["[c] Checked a.cu", "[c] a.cu: equal"]


@pytest.mark.parametrize("cell", [CELL, CELL * 3])
def test_a_live_line_fits_80_columns(cell):
    screen = io.StringIO()
    console = Console(file=screen, width=80)
    lines = LiveLines(console)
    with lines.watch(Progress(cell, "compiling", 107, 310)):
        console.print(lines.table())
    (line,) = screen.getvalue().splitlines()
    assert len(line) <= 80
    assert all(part in line for part in (CELL, "compiling", "107 of 310 sources", "0:0"))
    assert not lines.table().rows


def test_a_cells_lines_stand_under_its_id_and_stay_text():
    screen = io.StringIO()
    lines = LiveLines(Console(file=screen, width=80))
    for line in ("[one] [bold]a[/]", "[one] :smile:", "[two] c", "plain"):
        lines.show(line)
    assert screen.getvalue() == "one\n  [bold]a[/]\n  :smile:\ntwo\n  c\nplain\n"


@pytest.mark.parametrize(
    ("variables", "is_live"),
    [({}, True), ({"CI": "true"}, False), ({"TERM": "dumb"}, False)],
)
def test_a_terminal_is_live_unless_it_is_a_log(monkeypatch, variables, is_live):
    master, terminal = os.openpty()
    with open(master, "rb"), open(terminal, "w") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stream)
        with build_display(Environment(variables)) as watch:
            assert (watch is not None) == is_live
