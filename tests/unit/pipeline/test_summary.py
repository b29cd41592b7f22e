import pytest

from kernelwright.launcher.events import Cubins, Unshared
from kernelwright.launcher.journal import Journal
from kernelwright.pipeline.dist import Dist, Entry
from kernelwright.pipeline.summary import keep_row, line_info_hints, summary

MIB = 1 << 20
SETTING = 'drop-flags = ["-lineinfo"]'


@pytest.fixture
def dist(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Dist(tmp_path / "dist")


def entry(cell, archs="8.0;9.0"):
    return Entry(cell, f"{cell}/demo-1.0.whl", "0" * 64, 2048, archs, "", {})


def test_it_ends_with_what_was_made_and_what_to_do(dist):
    keep_row(dist, "cu130", 1.0, entry("cu130"), False)
    text = summary(dist, ["cu130"])
    assert "cu130  verified  1.0 s  2.0 KiB" in text
    assert "Wheel with kernels for 8.0;9.0:\n  dist/cu130/demo-1.0.whl" in text
    assert text.endswith("pip install dist/cu130/demo-1.0.whl")


def test_cells_without_a_wheel_are_counted(dist):
    keep_row(dist, "good", 1.0, entry("good"), True)
    keep_row(dist, "bad", 1.0, None, False)
    text = summary(dist, ["good", "bad", "skipped"])
    assert all(word in text for word in ("unchanged", "FAILED", "not built", "2 of 3"))
    assert "pip install" not in text


def test_a_hint_of_several_cells_is_given_once_within_80_columns(dist, tmp_path):
    journal = Journal(tmp_path)
    journal.add(Unshared("k.cu"))
    cells = [f"cu130-torch2.{minor}-py3.11-default" for minor in (11, 12)]
    for cell in cells:
        keep_row(dist, cell, 1.0, entry(cell), False, line_info_hints(journal))
    text = summary(dist, cells)
    assert text.count(SETTING) == 1
    assert f"{cells[0]} and 1 more" in text
    assert max(map(len, text.splitlines())) < 80


@pytest.mark.parametrize(
    ("size", "line_info", "share"),
    [(4 * MIB, 2 * MIB, "50%"), (4 * MIB, MIB // 2, None), (9000, 8000, None), (0, 0, None)],
)
def test_line_info_is_named_if_it_is_much_of_much_code(tmp_path, size, line_info, share):
    journal = Journal(tmp_path)
    journal.add(Cubins("k.cu", size, line_info))
    journal.add(Cubins("k.cu", 99 * MIB, 0))  # as a self-check would
    hints = line_info_hints(journal)
    assert [share in hint and SETTING in hint for hint in hints] == ([True] if share else [])


def test_the_wheel_to_install_is_the_combined_one(dist):
    cells = ["cu128", "cu130", "combined"]
    for cell in cells:
        keep_row(dist, cell, 1.0, entry(cell), False)
    assert summary(dist, cells).endswith("pip install dist/combined/demo-1.0.whl")
