"""Environments that other tools own."""

import functools
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from uv import find_uv_bin

from kernelwright.environment import Environment
from kernelwright.platforms import Platform
from kernelwright.provision.conda import channel
from kernelwright.provision.python_packages import uv

pytestmark = pytest.mark.slow


def test_what_is_added_survives_uv_sync_and_uv_run(project, extension, cli, environment):
    table = f'name = "app"\nversion = "1"\nrequires-python = "=={sys.version.split()[0]}"'
    root = project(files={"pyproject.toml": f"[project]\n{table}\n"}, folder="app")
    # nox points uv at the environment that runs the tests, and a sync would empty that.
    own = {"UV_PROJECT_ENVIRONMENT": str(root / ".venv"), "UV_PYTHON": sys.executable}
    variables, cli = environment.variables | own, functools.partial(cli, cwd=root, **own)

    def run_uv(*arguments):
        return subprocess.check_output([find_uv_bin(), *arguments], cwd=root, env=variables)

    add = ["add", extension("demo"), "--archs", "9.0"]
    cli(*add, status=2, code="no-project")
    run_uv("add", "torch==2.11.0")
    settled = (root / "pyproject.toml").read_text()
    broken = extension("broken", files={"broken/__init__.py": "1 / 0"})
    cli("add", broken, "--archs", "9.0", status=1, code="import-failed")
    assert (root / "pyproject.toml").read_text() == settled

    cli(*add)
    for command in (["sync", "--locked"], ["venv", "--clear"]):
        run_uv(*command)
        assert run_uv("run", "python", "-c", "import demo; print(demo.value)") == b"42\n"
    assert "demo==1.0" in uv.installed_packages([uv.site_dir(root / ".venv")])


@pytest.fixture
def conda_prefix(environment, tmp_path, monkeypatch):
    """An environment with conda-forge's torch. Its 10 GB go again, with the downloads."""
    machine = [*channel._baseline_machine(Platform.here()), ("__cuda", "12.9", "0")]
    monkeypatch.setattr(channel, "_baseline_machine", lambda platform: machine)
    with tempfile.TemporaryDirectory(dir=tmp_path) as folder:
        own = Environment(environment.variables | {"KERNELWRIGHT_HOME": f"{folder}/home"})
        channel.install(["pytorch ==2.10.0 cuda129*", "python=3.13"], Path(folder, "env"), own)
        yield Path(folder, "env")


def test_conda_forges_torch(project, cli, conda_prefix):
    prefix = conda_prefix
    cli("install", project("classic"), "--archs", "9.0", CONDA_PREFIX=prefix, VIRTUAL_ENV="")
    script = "import torch, classic_ops; print(torch.version.cuda, classic_ops.__file__)"
    said = subprocess.check_output([prefix / "bin/python", "-c", script], cwd="/", text=True)
    assert said.startswith(f"12.9 {prefix}/")
