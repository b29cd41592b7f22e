import json
import sys
from pathlib import Path

import pytest

from kernelwright.cli import main
from kernelwright.develop.request import EDITABLE_FOLDER, Request, folder_for
from kernelwright.environment import Environment


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELWRIGHT_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("KERNELWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "home"


def installed(project, python, private_file=""):
    folder = folder_for(project, python.parent, Environment.current())
    EDITABLE_FOLDER.claim(folder)
    Request(str(project), str(python), "9.0", False, False, private_file=private_file).write(folder)
    (folder / "k.o").write_bytes(bytes(10_000))
    return folder


def test_the_cache_command_lists_editable_installs(home, tmp_path, capsys):
    folder = installed(tmp_path, Path(sys.executable))
    assert main(["cache", "--json"]) == 0
    (part,) = json.loads(capsys.readouterr().out)["home"]["parts"]
    assert home / part["name"] == folder
    assert part["bytes"] >= 10_000


def test_pruning_removes_only_installs_that_nothing_can_import(home, tmp_path):
    python, gone = Path(sys.executable), tmp_path / "gone"
    live = installed(tmp_path, python)
    abandoned = [installed(gone, python), installed(tmp_path, gone / "bin/python")]
    private_file = tmp_path / "private.json"
    abandoned.append(installed(tmp_path.parent, python, str(private_file)))
    private_file.unlink()  # as an uninstall does
    of_a_later_release = installed(gone / "other", python)
    (of_a_later_release / "request.json").write_text('{"format": 99}')
    notes = live.parent / "mine/notes.txt"
    notes.parent.mkdir()
    notes.write_text("Not kernelwright's.")

    assert main(["cache", "prune"]) == 0
    assert not any(folder.exists() for folder in abandoned)
    assert all(path.exists() for path in (live / "k.o", of_a_later_release / "k.o", notes))
