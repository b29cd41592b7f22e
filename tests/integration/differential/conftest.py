"""The ways to build a project: ours, and pip's as the reference. Each tells what its build does."""

import contextlib
import importlib.util
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import venv
import zipfile
from pathlib import Path
from typing import NamedTuple

import pytest

from kernelwright.provision.python_packages import uv

REPORT = "import json, probe; print(json.dumps(probe.report()))"


class Machine(NamedTuple):
    torch_site: Path
    options: list[str]
    #: What pip needs in order to find a compiler, a toolkit and torch.
    pip_variables: dict[str, str]


@pytest.fixture(scope="session")
def machine(request):
    """A Python that has torch uses the installed toolchain too, and so needs no download."""
    if installed := importlib.util.find_spec("torch"):
        return Machine(Path(installed.origin).parents[1], ["--system"], {})
    toolkit, host, _ = request.getfixturevalue("toolchain")
    torch_site = request.getfixturevalue("torch_env").torch.site_dir
    folders = [Path(sys.executable).parent, toolkit.nvcc.parent, host.bin_dir, os.environ["PATH"]]
    variables = {
        "CC": shlex.join(host.cc),
        "CXX": shlex.join(host.cxx),
        "CUDA_HOME": str(toolkit.root),
        "LIBRARY_PATH": os.pathsep.join(map(str, toolkit.library_dirs)),
        "PATH": os.pathsep.join(map(str, folders)),
        "PYTHONPATH": os.pathsep.join([*filter(None, sys.path), str(torch_site)]),
    }
    return Machine(torch_site, [], variables)


class Routes:
    """`build`, `install` and an editable, all of one folder, and pip of a clean copy of it."""

    def __init__(self, world, folder, machine, variables):
        self.world, self.folder, self.machine, self.variables = world, folder, machine, variables
        self.editable_variables = None
        for name in ("installed", "editable"):
            venv.create(folder / name, symlinks=True)
            (uv.site_dir(folder / name) / "torch.pth").write_text(str(machine.torch_site))

    def pip(self):
        copy, site = self.empty("copy"), self.empty("pip")
        options = ["--no-build-isolation", "--no-deps", "--no-index", "--no-cache-dir"]
        pip = [sys.executable, "-m", "pip", "install", "--disable-pip-version-check", *options]
        variables = {**self.machine.pip_variables, "TORCH_CUDA_ARCH_LIST": "9.0"}
        self.run([*pip, "--target", site, self.world.copy_to(copy)], variables)
        return self.report_of(site)

    def build(self):
        """Returns the report, and what the command said."""
        said = self.run(self.command("build"))
        (wheel,) = self.folder.glob("dist/*/*.whl")
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(self.empty("wheel"))
        return self.report_of(self.folder / "wheel"), said

    def install(self):
        self.run(self.command("install"))
        return self.report_in("installed")

    def editable(self):
        if self.editable_variables != self.world.variables:
            self.run(self.command("editable"))
            self.editable_variables = dict(self.world.variables)
        return self.report_in("editable")

    def command(self, route):
        arguments = {
            "build": ["build", "--out", self.folder / "dist"],
            "install": ["install", "--into", self.folder / "installed"],
            "editable": ["install", "--into", self.folder / "editable", "-e"],
        }[route]
        options = [self.world.project, "--archs", "9.0", *self.machine.options]
        return [sys.executable, "-m", "kernelwright", *arguments, *options]

    @contextlib.contextmanager
    def running(self, route, seconds, stop=None):
        """Starts a route, and enters the block after `seconds`. `stop` is a signal for it."""
        command, variables = self.command(route), self.variables | self.world.variables
        if route == "editable" and self.editable_variables == self.world.variables:
            command = [self.folder / "editable/bin/python", "-c", REPORT]
        elif route == "editable":
            self.editable_variables = None
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        child = subprocess.Popen(command, env=variables, cwd="/", start_new_session=True, **quiet)
        with child:
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(seconds)
            if stop and child.poll() is None:
                os.killpg(child.pid, signal.Signals[stop])
            yield

    def run(self, command, variables=()):
        env = {**self.variables, **self.world.variables, **dict(variables)}
        done = subprocess.run(command, env=env, cwd="/", capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    def report_in(self, prefix, **variables):
        """The importing process has none of the build's variables."""
        command = [self.folder / prefix / "bin/python", "-c", REPORT]
        env = self.variables | variables
        done = subprocess.run(command, env=env, cwd="/", capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def report_of(self, site):
        return self.report_in("installed", PYTHONPATH=str(site))

    def empty(self, name):
        shutil.rmtree(self.folder / name, ignore_errors=True)
        (self.folder / name).mkdir()
        return self.folder / name


@pytest.fixture
def routes(machine, environment, tmp_path):
    """Makes the routes for a world, and removes what they leave in the home."""
    made = []

    def make(world):
        made.append(Routes(world, tmp_path / "routes", machine, dict(environment.variables)))
        return made[-1]

    return make
