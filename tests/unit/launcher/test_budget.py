import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from kernelwright.builder.machine_limits import machine_limits
from kernelwright.builder.step_report import steps_table, trace
from kernelwright.environment import Environment
from kernelwright.launcher.budget import Budget, Claim
from kernelwright.launcher.events import Step

GIB = 1 << 30


@pytest.mark.parametrize(("claim", "most"), [(Claim(1, 1), 3), (Claim(1, 4), 2), (Claim(1, 99), 1)])
def test_steps_run_together_only_within_cores_and_memory(tmp_path, claim, most):
    budget, running, counts = Budget(tmp_path, Claim(3, 10)), set(), []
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
