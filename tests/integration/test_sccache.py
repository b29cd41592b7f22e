"""A real redis-server, and a real sccache-dist scheduler and worker, all on loopback."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from kernelwright.environment import Environment
from kernelwright.launcher.cache.sccache import with_sccache

SCCACHE = Path(sys.executable).with_name("sccache")
KERNEL = "__global__ void bump(float* x) { *x += %d; }\nvoid go(float* x) { bump<<<1, 1>>>(x); }\n"


def debian_program(program, package):
    return shutil.which(program) or pytest.skip(f"Debian's {package} is not installed")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Servers:
    def __init__(self, folder, stack):
        self.folder, self.stack = folder, stack

    def start(self, port, *command, **variables):
        env = {**os.environ, "SCCACHE_NO_DAEMON": "1", **variables}
        child = self.stack.enter_context(subprocess.Popen(command, cwd=self.folder, env=env))
        self.stack.callback(child.kill)
        wait_until(lambda: listens(port) or child.poll() is not None)
        assert child.poll() is None
        return child

    def redis(self):
        port, program = free_port(), debian_program("redis-server", "redis-server")
        child = self.start(port, program, "--bind", "127.0.0.1", "--port", str(port), "--save", "")
        return child, {"SCCACHE_REDIS_ENDPOINT": f"redis://127.0.0.1:{port}"}

    def farm(self):
        if os.geteuid():
            pytest.skip("an sccache-dist worker has to run as root")
        scheduler, worker, bwrap = free_port(), free_port(), debian_program("bwrap", "bubblewrap")
        url, token = f"http://127.0.0.1:{scheduler}", '{ type = "token", token = "test" }'
        files = {
            "scheduler": f'public_addr = "127.0.0.1:{scheduler}"\n'
            f"client_auth = {token}\nserver_auth = {token}",
            "server": f'public_addr = "127.0.0.1:{worker}"\nscheduler_url = "{url}"\n'
            f'cache_dir = "{self.folder}/toolchains"\nscheduler_auth = {token}\n[builder]\n'
            f'type = "overlay"\nbuild_dir = "{self.folder}/builds"\nbwrap_path = "{bwrap}"',
            "client": f'[dist]\nscheduler_url = "{url}"\ntoolchains = []\nauth = {token}\n'
            f'cache_dir = "{self.folder}/packed"',
        }
        for name, text in files.items():
            (self.folder / f"{name}.toml").write_text(text)
        program = SCCACHE.with_name("sccache-dist")
        self.start(scheduler, program, "scheduler", "--config", "scheduler.toml")
        child = self.start(worker, program, "server", "--config", "server.toml")
        return child, {"SCCACHE_CONF": str(self.folder / "client.toml")}

    def client(self, name, variables):
        """The variables of one machine, which has an sccache server of its own."""
        variables = {
            "PATH": f"{SCCACHE.parent}:{os.environ['PATH']}",
            "KERNELWRIGHT_SCCACHE": "1",
            "SCCACHE_SERVER_PORT": str(free_port()),
            "SCCACHE_DIR": str(self.folder / name / "sccache"),
            **variables,
        }
        self.stack.callback(ask, variables, "--stop-server")
        return variables


def ask(variables, *arguments):
    env = {**os.environ, **variables}
    return subprocess.run([SCCACHE, *arguments], env=env, capture_output=True, text=True).stdout


def stats(variables):
    return json.loads(ask(variables, "--show-stats", "--stats-format=json"))["stats"]


@pytest.fixture
def servers(tmp_path):
    with contextlib.ExitStack() as stack:
        yield Servers(tmp_path, stack)


def compile_with(each, variables):
    each.variables |= variables
    each.settings = with_sccache(each.settings, Environment(each.variables))
    (each.project / "k.cu").write_text(KERNEL % 1)
    each.run("nvcc", "-c", each.project / "k.cu", "-arch=sm_80")
    return (each.project / "k.o").read_bytes()


def build_while_killing(server, variables, cli, project):
    """The server dies once it has been of use, with most of the build still to do."""
    script = 'from kernelwright import *\nsetup(name="p", ext_modules=[CUDAExtension("p", "*.cu")])'
    sources = {
        f"k{n}.cu": (KERNEL % n).replace("bump", f"bump{n}").replace("go", f"go{n}")
        for n in (2, 3, 4)
    }
    root = project(files={"setup.py": script, **sources})
    before = stats(variables)["compilations"]

    def kill():
        wait_until(lambda: stats(variables)["compilations"] > before)
        server.kill()

    killer = threading.Thread(target=kill)
    killer.start()
    done = cli(
        "build", root, "--archs", "8.0", KERNELWRIGHT_CACHE_DIR=root.parent / "cold", **variables
    )
    assert server.poll() is not None
    killer.join()
    assert "verified" in done.stdout


def test_redis_serves_a_second_machine_and_may_die(servers, launcher, cli, project):
    redis, shared = servers.redis()
    first, second = servers.client("first", shared), servers.client("second", shared)
    made = compile_with(launcher("first"), first)
    wait_until(lambda: stats(first)["cache_writes"] == 4)
    assert compile_with(launcher("second"), second) == made == compile_with(launcher("alone"), {})
    assert sum(stats(second)["cache_hits"]["counts"].values()) == 4
    assert stats(second)["compilations"] == 0

    build_while_killing(redis, second, cli, project)
    assert stats(second)["compile_requests"] < 4 + 12, "later steps should not wait for it"

    # With Redis gone, an sccache server can't even start.
    assert compile_with(launcher("late"), servers.client("late", shared)) == made


@pytest.mark.parametrize("with_farm", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_another_machine_reuses_the_kernels_under_other_host_code(servers, launcher, with_farm):
    shared = servers.redis()[1] | (servers.farm()[1] if with_farm else {})
    for number, name in enumerate(("first", "second")):
        each, client = launcher(name, front_end_share=0), servers.client(name, shared)
        each.variables |= client
        each.settings = with_sccache(each.settings, Environment(each.variables))
        (each.project / "k.cu").write_text("\n" * number + f"int n = {number};\n" + KERNEL % 1)
        (each.project / "a.cpp").write_text("int f() { return 1; }")
        each.run("nvcc", "-c", each.project / "k.cu", "-arch=sm_80")
        assert any(step.startswith("cicc") for step in each.steps_run) == (name == "first")
        each.run("g++", "-c", each.project / "a.cpp")
        assert ("compile" in each.steps_run) == (name == "first")
        if name == "first":
            wait_until(lambda client=client: stats(client)["cache_writes"] >= 6)


def test_the_farm_compiles_and_may_die(servers, launcher, cli, project):
    worker, shared = servers.farm()
    client = servers.client("first", shared)
    wait_until(lambda: '"num_servers":1' in ask(client, "--dist-status"))
    each = launcher()
    assert compile_with(each, client) == compile_with(launcher("alone"), {})
    assert sum(stats(client)["dist_compiles"].values()) == 3
    assert not {"cicc", "ptxas", "compile"} & set(each.steps_run)

    build_while_killing(worker, client, cli, project)
