"""An output folder loses no good wheel, and says which ones are not of the last build."""

import json
from pathlib import Path

import pytest

from kernelwright.errors import BuildError
from kernelwright.pipeline.dist import Dist
from kernelwright.record import BuildRecord


@pytest.fixture
def build(tmp_path):
    """Does to the output folder what a build of one cell does."""

    def publish(name, sources, *, cell="cu130", folder=None, version="1.0"):
        dist = Dist(tmp_path / "out", tmp_path / (folder or name))
        dist.prepare()
        dist.note_sources({".": sources})
        record = BuildRecord(
            cell, cell, "13.0", "13.0", "GCC", "2.11.0", "13.0", "none", "3.12", ""
        )
        wheel = tmp_path / f"{name}-{version}+{cell}-py3-none-any.whl"
        wheel.write_text(sources)
        dist.publish(wheel, record, "9.0", sources)
        return dist

    return publish


def on_disk(dist):
    return sorted(each.name.partition("+")[0] for each in dist.folder.glob("*/*.whl"))


def test_a_failed_cell_keeps_its_wheel_as_outdated_until_it_builds_again(build):
    dist = build("a", "good")
    dist.note_failure("cu130")
    (stored,) = json.loads((dist.folder / "manifest.json").read_text())["wheels"]
    assert on_disk(dist) == ["a-1.0"] and stored["outdated"]
    assert dist.outdated() == {stored["path"]} and not dist.present_entries()
    assert not build("a", "good").outdated()


def test_two_projects_keep_their_wheels_and_logs(build):
    first, second = build("a", "one"), build("b", "two")
    assert on_disk(first) == ["a-1.0", "b-1.0"] and not first.outdated()
    assert first.log_of("cu130") == first.folder / "logs/cu130.log" != second.log_of("cu130")
    assert [each.entries()["cu130"].distribution for each in (first, second)] == ["a", "b"]

    second.note_sources({".": "edited"})
    second.note_failure("cu130")
    assert [each.distribution for each in first.wheels() if each.outdated] == ["b"]
    assert on_disk(build("a", "three", version="2.0")) == ["a-2.0", "b-1.0"]


def test_a_project_that_moved_or_was_renamed_outdates_what_it_left(build):
    build("a", "one", cell="cu128")
    moved = build("a", "two", folder="elsewhere")
    assert [each.cell for each in moved.wheels() if each.outdated] == ["cu128"]
    renamed = build("b", "three", folder="elsewhere")
    assert [each.distribution for each in renamed.wheels() if not each.outdated] == ["b"]
    assert renamed.entries()["cu130"].distribution == "b"


def test_no_wheel_passes_for_current_after_the_manifest_could_not_be_saved(build, monkeypatch):
    dist = build("a", "good")
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"manifest\.json") as raised:
        write = Path.write_bytes
        patch.setattr(Path, "write_bytes", lambda path, data: write(Path("/dev/full"), data))
        dist.note_sources({".": "edited"})
    assert BuildError(str(raised.value), "Other advice.").code == "disk-full"
    assert on_disk(dist) == ["a-1.0"] and not dist.present_entries()
    assert not build("a", "edited").outdated()


def test_two_checkouts_of_different_versions_keep_their_wheels(build):
    first, second = build("a", "one"), build("a", "two", folder="fork", version="2.0")
    assert on_disk(first) == ["a-1.0", "a-2.0"] and not first.outdated()
    assert [each.entries()["cu130"].sources for each in (first, second)] == ["one", "two"]
    assert on_disk(build("a", "three", folder="fork", version="3.0")) == ["a-1.0", "a-3.0"]
