"""A machine whose /tmp is of no use, or whose user has no home."""

import os
import pwd
import types

import pytest

from kernelwright import files
from kernelwright.cli import main
from kernelwright.launcher.budget import Budget, Claim
from kernelwright.launcher.journal import Journal


@pytest.fixture
def usual(tmp_path, monkeypatch):
    """Our folder in a stand-in for /tmp. TMPDIR is set, and every file system has room."""
    for name in ("tmp", "spare", "tmpdir"):
        (tmp_path / name).mkdir()
    monkeypatch.setattr(files, "_USUAL_TEMP", str(tmp_path / "tmp"))
    monkeypatch.setattr(files, "_SPARE_TEMPS", (str(tmp_path / "spare"),))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmpdir"))
    monkeypatch.delenv(files.TEMP_VARIABLE, raising=False)
    monkeypatch.setattr(os, "statvfs", lambda path: file_system())
    return tmp_path / "tmp" / f"kernelwright-{os.getuid()}"


def file_system(**facts):
    roomy = {"f_flag": 0, "f_bavail": 1 << 20}
    return types.SimpleNamespace(**roomy | facts)


def spoil(folder, how, monkeypatch):
    mounts = {
        "full": file_system(f_bavail=0),
        "read-only": file_system(f_flag=os.ST_RDONLY),
        "noexec": file_system(f_flag=os.ST_NOEXEC),
    }
    if how in mounts:
        monkeypatch.setattr(
            os, "statvfs", lambda path: mounts[how] if path == folder else file_system()
        )
    elif how == "open to all":
        folder.mkdir()
        folder.chmod(0o777)
    elif how == "a link":
        folder.symlink_to(folder.parent)
    else:
        folder.parent.rmdir()


def test_a_sound_tmp_is_used_whatever_tmpdir_says(usual):
    assert files.private_temp_folder() == usual


@pytest.mark.parametrize("how", ["full", "noexec", "read-only", "open to all", "a link", "missing"])
def test_tmpdir_takes_over(usual, tmp_path, monkeypatch, how):
    spoil(usual, how, monkeypatch)
    assert files.private_temp_folder().parent == tmp_path / "tmpdir"


def test_a_folder_of_another_owner_is_never_used(usual, monkeypatch):
    another_user = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: another_user)
    with pytest.raises(files.InputError) as raised:
        files.private_temp_folder()
    assert raised.value.code == "no-temp-folder"


def test_a_step_runs_where_no_slot_can_be_written(tmp_path):
    (tmp_path / "file").touch()
    with Budget(tmp_path / "file/budget", Claim(1, 1), Journal(tmp_path)).holding(Claim(1, 1)):
        assert os.listdir(tmp_path) == ["file"]


def test_without_a_home_the_error_names_the_cure(tmp_path, monkeypatch, capsys):
    for name in ("HOME", "XDG_CACHE_HOME", "KERNELWRIGHT_HOME", "KERNELWRIGHT_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    assert main(["cache"]) == 2
    assert "Error code: no-home" in capsys.readouterr().err
    monkeypatch.setenv("KERNELWRIGHT_HOME", str(tmp_path))
    assert main(["cache"]) == 0
