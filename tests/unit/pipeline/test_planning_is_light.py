"""`plan` only looks: it starts no process for each cell, and writes nothing."""

import json
import subprocess

import pytest

from kernelwright.cli import main
from kernelwright.environment import Environment
from kernelwright.provision.pins import UNLOCKED
from kernelwright.provision.python_env import wheel_tools_dir
from kernelwright.text import size_text

pytestmark = pytest.mark.usefixtures("on_x86_64")


@pytest.fixture
def plan(tmp_path, monkeypatch, capsys):
    (tmp_path / "setup.py").touch()

    def planned(home, *options):
        monkeypatch.setenv("KERNELWRIGHT_HOME", str(home))
        capsys.readouterr()
        assert main(["plan", str(tmp_path), "--json", *options]) == 0
        return json.loads(capsys.readouterr().out)

    return planned


def test_more_cells_start_no_more_processes(plan, tmp_path, monkeypatch):
    started, start = [], subprocess.Popen.__init__

    def counting_start(*args, **kwargs):
        started.append(args)
        start(*args, **kwargs)

    monkeypatch.setattr(subprocess.Popen, "__init__", counting_start)
    plan(tmp_path / "home")
    for_one_cell = len(started)
    archs = [f"--archs={arch}" for arch in ("7.5", "8.0", "8.6", "9.0")]
    assert len(plan(tmp_path / "home", "--cuda=12.8,13.0", *archs)["cells"]) == 8
    assert len(started) == 2 * for_one_cell


@pytest.mark.parametrize("name", ["home", "a home: odd"])
def test_the_home_is_not_created(plan, tmp_path, name):
    assert plan(tmp_path / name)["downloads"]
    assert [each.name for each in tmp_path.iterdir()] == ["setup.py"]


def test_it_says_how_much_would_be_downloaded(plan, tmp_path, capsys):
    one, two = (plan(tmp_path / "home", f"--torch={each}") for each in ("2.11.0", "2.11.0,2.12.0"))
    assert 1 << 29 < one["download_bytes"] < two["download_bytes"]
    assert main(["plan", str(tmp_path), "--torch=2.11.0"]) == 0
    assert f"To download, about {size_text(one['download_bytes'])}:" in capsys.readouterr().out


def test_a_half_deleted_install_is_listed(plan, tmp_path):
    home = tmp_path / "home"
    tools = wheel_tools_dir(Environment({"KERNELWRIGHT_HOME": str(home)}), UNLOCKED)

    def install():
        (tools.folder / "bin").mkdir(parents=True)
        for name in ("python", "patchelf"):
            (tools.folder / "bin" / name).touch()
        return []

    tools.ensure(install)
    assert tools.description not in plan(home)["downloads"]
    (tools.folder / "bin/patchelf").unlink()
    assert tools.description in plan(home)["downloads"]
