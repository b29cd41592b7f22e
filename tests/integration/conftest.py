"""Real toolchains and a real torch. They are installed once, under the user's KERNELWRIGHT_HOME."""

import shutil
import sys
import textwrap
from pathlib import Path

import pytest

from kernelwright import process
from kernelwright.cell import TorchSource
from kernelwright.environment import Environment
from kernelwright.launcher.events import Compile, Step
from kernelwright.launcher.journal import Journal
from kernelwright.launcher.settings import Settings
from kernelwright.launcher.shims import write_shims
from kernelwright.provision.conda.toolchain import provision_toolchain
from kernelwright.provision.python_env import provision_python_env
from kernelwright.versions import Release

PROJECTS = Path(__file__).parents[1] / "projects"


@pytest.fixture(scope="session")
def environment(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    return Environment({**Environment.current().variables, "KERNELWRIGHT_CACHE_DIR": str(cache)})


@pytest.fixture(scope="session")
def toolchain(environment):
    return provision_toolchain(Release(13, 0), environment)


@pytest.fixture(scope="session")
def toolchain_12(environment):
    return provision_toolchain(Release(12, 8), environment)


@pytest.fixture(scope="session")
def torch_env(environment):
    python = Release(*sys.version_info[:2])
    return provision_python_env(python, TorchSource("2.11.0"), Release(13, 0), [], environment)


@pytest.fixture
def project(tmp_path):
    """Copies one of tests/projects, and adds or replaces the files that are given."""

    def copy(name=None, files=None, *, folder=None):
        root = tmp_path / (folder or name or "project")
        if name:
            shutil.copytree(PROJECTS / name, root)
        for path, text in (files or {}).items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_text(textwrap.dedent(text))
        return root

    return copy


@pytest.fixture(scope="session")
def cli(environment):
    """Runs the command. The result has `stdout`, `stderr` and `output`.

    `code` is the error code that it must print. Other keywords are variables.
    """

    def run(*arguments, status=0, code=None, cwd=None, **variables):
        command = [sys.executable, "-m", "kernelwright", *map(str, arguments)]
        env = {**environment.variables, **{name: str(text) for name, text in variables.items()}}
        done = process.capture(command, env=env, cwd=cwd, check=False)
        assert done.status == status, done.output
        assert "Traceback" not in done.stderr, done.stderr
        assert not code or f"Error code: {code}\n" in done.stderr, done.output
        return done

    return run


class Launcher:
    """The shims, with the real toolchain, for the sources in `project`."""

    def __init__(self, toolchain, environment, folder, **settings):
        toolkit, host, _ = toolchain
        self.project, self.toolkit = folder / "project", toolkit
        self.project.mkdir(parents=True, exist_ok=True)
        self.variables = dict(environment.variables)
        self.settings = Settings(
            nvcc=str(toolkit.nvcc),
            cc=list(host.cc),
            cxx=list(host.cxx),
            ccbin=str(host.ccbin),
            link_flags=list(host.link_flags),
            folder=str(folder / "launcher"),
            cache_dir=str(folder / "cache"),
            cores=2,
            memory_bytes=16 << 30,
            roots={"project": str(self.project), "library": str(folder / "library")},
            libraries=[f"{folder}/library/"],
            portable=True,
            one_host_compiler=True,
            records_links=True,
        )._replace(**settings)
        self.journal = Journal(self.settings.folder)

    def command(self, tool, *arguments):
        self.journal.start()
        return [str(write_shims(self.settings) / tool), *map(str, arguments)]

    def run(self, tool, *arguments, status=0):
        command = self.command(tool, *arguments)
        done = process.capture(command, env=self.variables, cwd=self.project, check=False)
        assert done.status == status, done.output
        return done

    @property
    def last(self):
        return self.journal.events(Compile)[-1]

    @property
    def steps_run(self):
        return [event.step for event in self.journal.events(Step) if not event.cached]


@pytest.fixture
def launcher(toolchain, environment, tmp_path):
    def make(name="first", *, tools=toolchain, **settings):
        return Launcher(tools, environment, tmp_path / name, **settings)

    return make
