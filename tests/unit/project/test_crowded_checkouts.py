"""Checkouts with empty submodules, or with data that comes and goes beside the sources."""

import subprocess

import pytest

from kernelwright.cli import main
from kernelwright.environment import Environment
from kernelwright.files import write_atomically
from kernelwright.project.checkout import file_use, snapshot
from kernelwright.project.checkout.git import submodule_notes


@pytest.fixture
def root(tmp_path):
    folder = tmp_path / "project"
    folder.mkdir()
    (folder / "setup.py").write_text("# first")
    subprocess.run("git init -q && git add .", shell=True, cwd=folder, check=True)
    return folder


@pytest.fixture
def env(tmp_path):
    own = {"KERNELWRIGHT_CACHE_DIR": str(tmp_path / "cache")}
    return Environment({**Environment.current().variables, **own})


@pytest.fixture
def with_data(root, env, monkeypatch):
    monkeypatch.setattr(snapshot, "LARGE_FILE_BYTES", 1000)
    monkeypatch.setattr(snapshot, "DATA_FILES", 4)
    (root / "last.pt").write_bytes(b"x" * 2048)
    (root / "new.cu").write_bytes(b" " * 2048)
    (root / "runs").mkdir()
    for number in range(6):
        (root / f"runs/{number}.log").write_text("log")
    return snapshot.take_snapshot(root, (), root / "dist", env)


@pytest.mark.parametrize("command", ["init", "plan"])
def test_an_empty_submodule_is_named(root, command, capsys):
    (root / ".gitmodules").write_text("[submodule]\n\tpath = third/cutlass\n\tpath = full\n")
    (root / "third/cutlass").mkdir(parents=True)
    (root / "full").mkdir()
    (root / "full/a.h").write_text("")
    assert main([command, str(root)]) == 0
    assert "submodules are empty: third/cutlass. If" in capsys.readouterr().out


@pytest.mark.parametrize("has_folder", [True, False])
def test_an_archive_with_a_submodule_is_sent_to_its_repository(tmp_path, has_folder):
    (tmp_path / ".gitmodules").write_text("[submodule]\n\tpath = cutlass\n")
    if has_folder:
        (tmp_path / "cutlass").mkdir()
    (note,) = submodule_notes(tmp_path)
    assert "cutlass" in note and "git+URL" in note and "submodule update" not in note


def test_data_in_bulk_has_hollow_stand_ins_until_it_is_needed(with_data, env, tmp_path):
    assert with_data.bulk == {"last.pt", "runs/4.log", "runs/5.log"}
    top, _ = with_data.copy_into(tmp_path / "first", env)
    with_data.plant_stand_ins(top)
    assert (top / "last.pt").read_bytes() == bytes(2048)
    assert with_data.with_bulk(["runs/4.log"], levels=0).bulk == {"last.pt", "runs/5.log"}
    assert with_data.with_bulk(["runs/4.log"], levels=1).bulk == {"last.pt"}
    assert not with_data.with_bulk(["runs/4.log"], levels=3).bulk


@pytest.mark.parametrize("most_watches", [0, 100])
def test_each_use_of_a_file_is_seen_and_a_listing_is_none(tmp_path, monkeypatch, most_watches):
    monkeypatch.setattr(file_use, "_MOST_WATCHES", most_watches)
    names = ["read", "sub/aliased", "moved", "written", "listed"]
    for name in names:
        write_atomically(tmp_path / name, "")
    script = "ls -lR; cat read; ln -s sub/aliased alias; cat alias; mv moved gone; echo >written"
    with file_use.noting_use(tmp_path, names) as use:
        subprocess.run(script, shell=True, cwd=tmp_path, check=True)
    assert use == ({"read", "sub/aliased", "written"}, {"moved", "written"})


def test_the_cells_of_a_run_get_the_same_files(with_data, root, env, tmp_path):
    (root / "runs/0.log").rename(root / "runs/renamed.log")
    with with_data.frozen_in(tmp_path / "work") as frozen:
        first, _ = frozen.copy_into(tmp_path / "first", env)
        (root / "setup.py").write_text("# second")
        (first / "setup.py").write_text("# edited by a build")
        second, _ = frozen.with_bulk(["last.pt"], 0).copy_into(tmp_path / "second", env)
    assert (second / "setup.py").read_text() == "# first"
    assert (second / "last.pt").read_bytes() == b"x" * 2048
    assert not list((tmp_path / "work").iterdir())


def test_a_file_that_goes_while_it_is_listed_is_left_out(with_data, root, env, monkeypatch):
    read = snapshot.sha256_of

    def read_and_rename(path):
        (root / "runs/3.log").unlink(missing_ok=True)
        return read(path)

    monkeypatch.setattr(snapshot, "sha256_of", read_and_rename)
    assert "runs/3.log" not in snapshot.take_snapshot(root, (), root / "dist", env).files
