"""A capped home, filled by the real uv with stand-ins for torch that take 2 MiB each."""

import json
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kernelwright.arch.sets import ArchSet
from kernelwright.cell import Cell, TorchSource
from kernelwright.cli import main
from kernelwright.environment import Environment
from kernelwright.files import write_atomically
from kernelwright.provision.home import (
    Turns,
    home_space,
    installs,
    prune_home,
    shrink,
    using_installs,
)
from kernelwright.provision.pins import UNLOCKED
from kernelwright.provision.python_packages import uv
from kernelwright.provision.torch import full_install
from kernelwright.reporting import reporting_to
from kernelwright.versions import Release, running_python

MIB = 1 << 20
VERSIONS = ("2.11.0", "2.12.0", "2.13.0", "2.14.0")


@pytest.fixture
def home(tmp_path):
    return tmp_path / "home"


@pytest.fixture
def use(stand_in, env_with):
    """Installs a torch in a home with this cap, holds it, and returns what was said."""
    for version in VERSIONS:
        stand_in.publish_torch("simple", version, "13.0", size=2 * MIB)

    def install(version, cap):
        said, env = [], env_with(KERNELWRIGHT_HOME_SIZE=cap)
        with reporting_to(said.append):
            full_install.provision_torch(running_python(), TorchSource(version), env, UNLOCKED)
        return " ".join(said)

    return install


def torches(home):
    names = [each.name for each in installs(home)]
    return sorted(name.split("-")[1] for name in names if name.startswith("torch-"))


def test_four_torches_in_turn_never_pass_the_cap(use, home, tmp_path, monkeypatch):
    peaks = []

    def measure(*_):
        listing = subprocess.check_output(["du", "-ak", tmp_path], text=True)
        sizes = [line.split()[0] for line in listing.splitlines() if line.endswith(".bin")]
        peaks.append(sum(map(int, sizes)) << 10)

    # This runs when a torch has just been installed, before any more room is made.
    monkeypatch.setattr(full_install, "_check_import", measure)
    for version in (*VERSIONS, VERSIONS[0]):
        with using_installs():
            use(version, "3M")
    assert len(peaks) == 5 and all(2 * MIB <= peak < 3 * MIB for peak in peaks)
    assert torches(home) == ["2.11"]


def test_the_least_recently_used_goes(use, home):
    for version in ("2.11.0", "2.12.0", "2.11.0", "2.13.0"):
        with using_installs():
            said = use(version, "5M")
        time.sleep(0.02)  # Files get their times from a clock that may tick only every 10 ms.
    assert "Removed torch-2.12" in said
    assert torches(home) == ["2.11", "2.13"]


def test_what_is_in_use_stays_and_the_excess_is_said(use, home):
    with using_installs():
        use("2.11.0", "3M")
        assert "more than KERNELWRIGHT_HOME_SIZE" in use("2.12.0", "3M")
        prune_home(home, 0)
        assert torches(home) == ["2.11", "2.12"]
    assert prune_home(home, 0) > 4 * MIB
    assert home_space(home).total < MIB / 10


def test_the_command_shows_and_prunes_only_what_is_ours(use, home, monkeypatch, capsys):
    with using_installs():
        use("2.11.0", "1G")
    theirs = ["envs/mine-0123456789/x", "downloads/packages/mine/x", "torch-exports/notes.json"]
    ours = ["downloads/packages/make-4/info/index.json", "downloads/repodata/0123abcd.json"]
    for name in theirs + ours:
        write_atomically(home / name, "text")
    monkeypatch.setattr(os, "environ", {"KERNELWRIGHT_HOME": str(home)})
    assert main(["cache", "--json"]) == 0
    shown = json.loads(capsys.readouterr().out)["home"]
    assert 2 * MIB < shown["bytes"] < 3 * MIB < sum(each["bytes"] for each in shown["parts"])
    assert main(["cache", "prune", "--max-size=0"]) == 0
    assert torches(home) == ["2.11"]
    assert main(["cache", "prune", "--home-size=0"]) == 0
    assert not torches(home)
    assert [name for name in theirs + ours if (home / name).exists()] == theirs


def test_idle_views_and_results_of_installs_are_pruned(home, monkeypatch):
    gone = ["cache/views/a/.view.json", "installs/a-0/cell/a-1.whl", "installs/a-0/logs/cell.log"]
    kept = ["cache/views/new/.view.json", "installs/new/manifest.json", "installs/b-0/notes.txt"]
    for name in gone + kept:
        write_atomically(home / name, "{}")
    for folder in ("cache/views/a", "installs/a-0", "installs/b-0"):
        os.utime(home / folder, (0, 0))
    monkeypatch.setattr(os, "environ", {"KERNELWRIGHT_HOME": str(home)})
    assert main(["cache", "prune"]) == 0
    assert [name for name in gone + kept if (home / name).exists()] == kept


def cell(torch, name):
    return Cell(Release(13, 0), TorchSource(torch), Release(3, 12), ArchSet(), name)


def test_cells_share_a_turn_only_with_those_of_their_torch():
    turns = Turns(Environment({"KERNELWRIGHT_HOME_SIZE": "9G"}))
    cells = turns.in_order([cell(torch, name) for name in "ab" for torch in VERSIONS])
    assert [each.torch.version for each in cells] == sorted(VERSIONS * 2)
    running, seen = [], []
    both_run = {torch: threading.Barrier(2) for torch in VERSIONS}

    def build(one):
        with turns.of(one):
            running.append(one.torch.version)
            both_run[one.torch.version].wait(60)
            seen.append(set(running))
            running.remove(one.torch.version)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(build, cells))
    assert [len(each) for each in seen] == [1] * 8


def test_a_wheel_from_a_folder_installs_again_after_its_download_was_removed(
    stand_in, env_with, home, tmp_path
):
    name = "numpy-2.0-py3-none-any.whl"
    write_atomically(tmp_path / "links" / name, stand_in.files[f"/simple/{name}"])
    links = {"UV_NO_INDEX": "1", "UV_FIND_LINKS": str(tmp_path / "links")}
    env = env_with(KERNELWRIGHT_HOME_SIZE="1", **links)
    for _ in range(2):
        found = uv.create_venv(tmp_path / "venv", Path(sys.executable), ["numpy"], None, env)
        assert found == ("numpy==2.0",)
        shutil.rmtree(tmp_path / "venv")
        shrink(home, 0)
        assert not list(home.glob("downloads/uv/archive-v*/*"))
