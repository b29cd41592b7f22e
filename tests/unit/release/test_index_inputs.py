"""An index takes only wheels of the present sources, and overwrites only its own files."""

import json
import os

import pytest

from kernelwright.cli import main
from kernelwright.environment import Environment
from kernelwright.files import write_atomically
from kernelwright.ownership import ForeignFilesError, files_in
from kernelwright.pipeline.dist import Dist
from kernelwright.record import RECORD_NAME, BuildRecord
from kernelwright.wheel.archive import Member, pack


@pytest.fixture
def build(tmp_path):
    """Does to the output folder what a build of one cell does."""

    def publish(label, sources):
        dist, stem = Dist(tmp_path / "dist"), f"ops-1.0+{label}"
        dist.note_sources({".": sources})
        facts = ("13.0", "13.0", "GCC", "2.11.0", "13.0", "stable", "3.12", "9.0")
        record = BuildRecord(label, label, *facts)
        texts = {"METADATA": "Name: ops\n", RECORD_NAME: record.to_json()}
        members = {f"{stem}.dist-info/{name}": Member.of(texts[name].encode()) for name in texts}
        wheel = pack(tmp_path / f"{stem}-py3-none-linux_x86_64.whl", members, Environment({}))
        return dist.folder / dist.publish(wheel, record, "9.0", sources).path

    return publish


def index(folder):
    return main(["index", str(folder / "dist"), "--out", str(folder / "site")])


def channels(folder):
    return sorted(path.parent.name for path in folder.glob("site/*/index.html"))


def edit_manifest(folder, edit):
    path = folder / "dist/manifest.json"
    manifest = json.loads(path.read_text())
    edit(manifest)
    path.write_text(json.dumps(manifest))


@pytest.mark.parametrize("manifest_names_sources", [True, False])
def test_the_wheel_of_a_renamed_arch_set_is_left_out(
    build, tmp_path, capsys, manifest_names_sources
):
    old = build("cu130.old", "buggy")
    os.utime(old, (0, 0))
    build("cu130.new", "fixed")
    build("cu130", "fixed")
    if not manifest_names_sources:
        edit_manifest(tmp_path, lambda manifest: manifest.pop("present_sources"))
    assert index(tmp_path) == 0
    assert channels(tmp_path) == ["cu130", "cu130.new"]
    assert "Left out cu130.old/" in capsys.readouterr().err
    assert old.exists()


def test_the_last_good_wheel_of_a_failed_cell_is_left_out(build, tmp_path):
    kept = build("cu128", "same")
    build("cu130", "same")
    Dist(tmp_path / "dist").note_failure("cu128")
    assert index(tmp_path) == 0
    assert (channels(tmp_path), kept.exists()) == (["cu130"], True)


def test_nothing_is_published_if_the_present_sources_gave_no_wheel(build, tmp_path, capsys):
    build("cu130.old", "buggy")
    Dist(tmp_path / "dist").note_sources({".": "fixed"})
    assert index(tmp_path) == 1
    assert "Error code: outdated-wheels" in capsys.readouterr().err


@pytest.mark.parametrize("page", ["cu130/index.html", "cu118/index.html", "cu130/ops/index.json"])
def test_someone_elses_index_is_refused(build, tmp_path, page):
    build("cu130", "same")
    write_atomically(tmp_path / "site" / page, "theirs")
    assert index(tmp_path) == 2
    assert files_in(tmp_path / "site") == [page]
    assert (tmp_path / "site" / page).read_text() == "theirs"


def test_a_channel_that_was_added_to_our_index_by_hand_is_kept(build, tmp_path):
    build("cu130", "same")
    assert index(tmp_path) == 0
    write_atomically(tmp_path / "site/cu128/index.html", "theirs")
    assert index(tmp_path) == 0
    build("cu128", "same")
    assert index(tmp_path) == 2
    assert (tmp_path / "site/cu128/index.html").read_text() == "theirs"


def test_a_build_replaces_an_unlisted_wheel_only_if_it_is_ours(build, tmp_path):
    build("cu130", "first")
    (tmp_path / "dist/manifest.json").unlink()
    wheel = build("cu130", "second")
    (tmp_path / "dist/manifest.json").unlink()
    wheel.write_text("theirs")
    with pytest.raises(ForeignFilesError):
        build("cu130", "third")
    assert wheel.read_text() == "theirs"


@pytest.mark.parametrize(
    "damage",
    [
        *({key: None} for key in ("cell", "path", "sha256", "size", "archs", "sources", "record")),
        *({"path": path} for path in ("../other.whl", "/other.whl", "a\0b")),
    ],
    ids=repr,
)
def test_a_damaged_manifest_is_named(build, tmp_path, capsys, damage):
    build("cu130", "same")
    edit_manifest(tmp_path, lambda manifest: manifest["wheels"][0].update(damage))
    assert index(tmp_path) == 2
    said = capsys.readouterr().err
    assert "Error code: bad-output-folder" in said and "manifest.json" in said
