import contextlib
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kernelwright.builder.launcher_setup import machine_limits
from kernelwright.environment import Environment
from kernelwright.launcher.budget import Budget, Claim
from kernelwright.launcher.events import Step, Waiting
from kernelwright.launcher.journal import Journal
from kernelwright.pipeline.summary import steps_table, trace

GIB = 1 << 30


@pytest.mark.parametrize(("claim", "most"), [(Claim(1, 1), 3), (Claim(1, 4), 2), (Claim(1, 99), 1)])
def test_steps_run_together_only_within_cores_and_memory(tmp_path, claim, most):
    budget, running, counts = Budget(tmp_path, Claim(3, 10), Journal(tmp_path)), set(), []
    together = threading.Barrier(most, timeout=60)

    def step(number):
        with budget.holding(claim):
            running.add(number)
            together.wait()
            time.sleep(0.03)
            counts.append(len(running))
            running.remove(number)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(step, range(6)))
    assert max(counts) == most


def budget_of(build, tmp_path):
    journal = Journal(tmp_path / build)
    journal.build = build
    return Budget(tmp_path, Claim(2, 10), journal)


def test_another_builds_long_steps_leave_one_core_but_no_more(tmp_path, monkeypatch):
    monkeypatch.setattr("kernelwright.launcher.budget.PATIENCE_SECONDS", 0)
    long, short = budget_of("long", tmp_path), budget_of("short", tmp_path)
    with long.holding(Claim(2, 1)), short.holding(Claim(1, 1)), short.holding_threads(1, 9) as more:
        assert more == 0


def test_a_step_that_lacks_memory_names_the_build_that_has_it(tmp_path, monkeypatch):
    monkeypatch.setattr("kernelwright.launcher.budget.PATIENCE_SECONDS", 0)
    large, small = budget_of("large", tmp_path), budget_of("small", tmp_path)
    with contextlib.ExitStack() as running:
        running.enter_context(large.holding(Claim(1, 10)))
        monkeypatch.setattr(time, "sleep", lambda seconds: running.close())
        with small.holding(Claim(1, 1)):
            assert small.journal.events(Waiting) == [Waiting("large")]


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/pod/job",
            {"pod/memory.max": 2 * GIB, "pod/job/memory.max": "max", "pod/job/cpu.max": "50 100"},
        ),
        (
            "4:memory:/job\n1:cpu,cpuacct:/",
            {
                "memory/job/memory.limit_in_bytes": 2 * GIB,
                "cpu,cpuacct/cpu.cfs_quota_us": 100,
                "cpu,cpuacct/cpu.cfs_period_us": 100,
            },
        ),
    ],
)
def test_limits_come_from_the_cgroup_and_its_ancestors(tmp_path, membership, files):
    placed = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {"proc/self/cgroup": membership, **placed}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    found = machine_limits(Environment({}), tmp_path)
    assert found.cores == 1
    assert GIB < found.memory_bytes < 2 * GIB
    stated = Environment({"MAX_JOBS": "7", "KERNELWRIGHT_MAX_MEMORY": "3G"})
    assert machine_limits(stated, tmp_path) == Claim(7, 3 * GIB)


def test_the_report_has_each_step_and_no_two_overlap_in_a_lane():
    times = [("80", 0, 4), ("86", 1, 1), ("90", 3, 2)]
    steps = [
        Step("/build/project/k.cu", "cicc", arch, False, at, took, GIB) for arch, at, took in times
    ]
    assert steps_table(steps).splitlines()[-1].split() == ["all", "7.0", "s", "1.0", "GiB"]
    events = trace(steps)["traceEvents"]
    assert [event["tid"] for event in events] == [1, 2, 2]
    for first, second in itertools.combinations(events, 2):
        assert first["tid"] != second["tid"] or first["ts"] + first["dur"] <= second["ts"]


@pytest.mark.parametrize(("machine", "threads"), [({0, 1}, 2), ({0, 1, 2}, 0)])
def test_threads_wait_for_idle_cores_only_where_the_machine_has_more(
    tmp_path, monkeypatch, machine, threads
):
    monkeypatch.setattr("os.sched_getaffinity", lambda process: machine)
    budget = budget_of("own", tmp_path)
    with budget.holding(Claim(2, 2)), budget.holding_threads(7, 3) as more:
        assert more == threads
