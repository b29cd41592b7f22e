"""Real toolchains and a real torch. They are installed once, under the user's KERNELWRIGHT_HOME."""

import shutil
import sys
import textwrap
from pathlib import Path

import pytest

from kernelwright import process
from kernelwright.cell import TorchSource
from kernelwright.environment import Environment
from kernelwright.provision import provision_python_env, provision_toolchain
from kernelwright.versions import Release

PROJECTS = Path(__file__).parents[1] / "projects"


@pytest.fixture(scope="session")
def environment(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    return Environment({**Environment.current().variables, "KERNELWRIGHT_CACHE_DIR": str(cache)})


@pytest.fixture(scope="session")
def toolchain(environment):
    return provision_toolchain(Release(13, 0), environment, print)


@pytest.fixture(scope="session")
def toolchain_12(environment):
    return provision_toolchain(Release(12, 8), environment, print)


@pytest.fixture(scope="session")
def torch_env(environment):
    python = Release(*sys.version_info[:2])
    return provision_python_env(
        python, TorchSource("2.11.0"), Release(13, 0), [], environment, print
    )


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
    """Runs the command. Keywords are variables. The result has `stdout`, `stderr` and `output`."""

    def run(*arguments, status=0, cwd=None, **variables):
        command = [sys.executable, "-m", "kernelwright", *map(str, arguments)]
        env = {**environment.variables, **{name: str(text) for name, text in variables.items()}}
        done = process.capture(command, env=env, cwd=cwd, check=False)
        assert done.status == status, done.output
        assert "Traceback" not in done.stderr, done.stderr
        return done

    return run
