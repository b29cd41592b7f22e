"""Only what is provably ours is deleted or replaced."""

import shutil
from pathlib import Path

import pytest

from kernelwright.files import sha256_of, write_atomically
from kernelwright.ownership import FolderKind, ForeignFilesError, files_in, remove_listed

KIND = FolderKind("test folder")
STORED = Path(__file__).parents[1] / "data/0.1.0/owned"


def replace_with(folder, text):
    with KIND.replacing(folder) as new:
        write_atomically(new / "sub/result", text)


@pytest.mark.parametrize(
    "act", [KIND.claim, KIND.remove, KIND.renew, lambda f: replace_with(f, "")]
)
def test_a_foreign_folder_is_refused_untouched(tmp_path, act, refused):
    write_atomically(tmp_path / "out/notes.txt", "mine")
    with refused(ForeignFilesError, "foreign-files", "notes.txt"):
        act(tmp_path / "out")
    assert files_in(tmp_path) == ["out/notes.txt"]


@pytest.mark.parametrize("beside", [False, True])
def test_a_claimed_folder_goes_whole_but_links_are_not_followed(tmp_path, beside):
    kind, folder = KIND._replace(marker_beside=beside), tmp_path / "ours"
    write_atomically(tmp_path / "theirs/file", "")
    kind.claim(folder)
    write_atomically(folder / "locked/file", "")
    (folder / "locked").chmod(0o500)
    (folder / "link").symlink_to(tmp_path / "theirs")
    assert not kind._replace(name="other").owns(folder)
    for outside in ("link/file", "../theirs/file", ".."):
        with pytest.raises(ForeignFilesError):
            kind.remove_inside(folder, folder / outside)
    kind.remove(folder)
    assert files_in(tmp_path) == ["theirs/file"]
    assert not folder.exists()


def test_a_folder_without_a_marker_can_be_recognised(tmp_path):
    write_atomically(tmp_path / "old/ours.json", "")
    kind = KIND._replace(recognise=lambda folder: files_in(folder) == ["ours.json"])
    kind.remove(tmp_path / "old")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["added", "sub/result"])
def test_a_result_is_replaced_until_the_user_adds_or_edits_a_file(tmp_path, name, refused):
    replace_with(tmp_path / "out", "first")
    replace_with(tmp_path / "out", "second")
    assert (tmp_path / "out/sub/result").read_text() == "second"
    (tmp_path / "out" / name).write_text("mine")
    with refused(ForeignFilesError, "foreign-files", name):
        replace_with(tmp_path / "out", "third")
    assert (tmp_path / "out" / name).read_text() == "mine"


@pytest.mark.parametrize("interrupted", ["out", "new"])
def test_an_interrupt_at_either_rename_keeps_the_old_result(tmp_path, monkeypatch, interrupted):
    replace_with(tmp_path / "out", "good")
    rename = Path.rename

    def rename_unless_interrupted(path, target):
        if path.name == interrupted:
            raise KeyboardInterrupt
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", rename_unless_interrupted)
    with pytest.raises(KeyboardInterrupt):
        replace_with(tmp_path / "out", "unfinished")
    assert (tmp_path / "out/sub/result").read_text() == "good"
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


def test_a_listed_file_goes_only_if_it_is_unchanged_and_inside(tmp_path):
    for name in ("outside", "dist/inside"):
        write_atomically(tmp_path / name, "same")
    checksum, dist = sha256_of(tmp_path / "outside"), tmp_path / "dist"
    assert not remove_listed(dist, "../outside", checksum)
    assert not remove_listed(dist, str(tmp_path / "outside"), checksum)
    assert not remove_listed(dist, "inside", "0" * 64)
    assert remove_listed(dist, "inside", checksum)
    assert files_in(tmp_path) == ["outside"]


@pytest.mark.parametrize("name", ["claimed", "listed"])
def test_a_marker_of_the_last_release_still_proves_a_folder_ours(tmp_path, name):
    folder = shutil.copytree(STORED / name, tmp_path / name)
    assert KIND.owns(folder)
    (folder / "result.txt").write_text("edited")
    assert KIND.owns(folder) == (name == "claimed")
