"""A real memory limit, in a cgroup below our own."""

import contextlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

JOBS, CAP = 6, 1100 << 20
# GCC needs about 330 MB for this, and keeps it for seconds.
HEAVY = """
#include <regex>
bool matches_%d(const char* a, const wchar_t* b) {
  return std::regex_match(a, std::regex(a)) && std::regex_search(b, std::wregex(b));
}
"""
LIMITS = """
from kernelwright.builder.launcher_setup import machine_limits
from kernelwright.environment import Environment
print(machine_limits(Environment({})).memory_bytes)
"""


@pytest.fixture
def capped():
    """The words that run a command under the cap."""
    groups = dict(line.split(":")[1:] for line in Path("/proc/self/cgroup").read_text().split())
    controller = "memory" if "memory" in groups else ""
    group = Path(f"/sys/fs/cgroup/{controller}/{groups[controller]}/kernelwright-{os.getpid()}")
    with contextlib.ExitStack() as stack:
        try:
            group.mkdir()
            stack.callback(group.rmdir)
            (group / ("memory.limit_in_bytes" if controller else "memory.max")).write_text(str(CAP))
        except OSError as error:
            pytest.skip(f"no cgroup with a memory limit can be made: {error}")
        yield ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', str(group)]


@pytest.mark.slow
def test_a_build_finishes_where_a_fixed_number_of_jobs_is_killed(launcher, capped):
    usable = int(subprocess.check_output([*capped, sys.executable, "-c", LIMITS]))
    assert usable < CAP
    each = launcher(cores=JOBS, memory_bytes=usable)
    shim = each.command("g++")[0]

    def compile_all(compiler):
        def one(number):
            (each.project / f"{number}.cpp").write_text(HEAVY % number)
            command = [*capped, compiler, "-O2", "-c", f"{number}.cpp"]
            return subprocess.run(command, cwd=each.project, capture_output=True, text=True)

        with ThreadPoolExecutor(JOBS) as pool:
            return list(pool.map(one, range(JOBS)))

    assert any("Killed" in done.stderr for done in compile_all(each.settings.ccbin))
    assert [done.returncode for done in compile_all(shim)] == [0] * JOBS
