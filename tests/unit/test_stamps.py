import json
import os
import time

import pytest

from kernelwright.stamps import (
    UNSETTLED,
    first_changed,
    is_settled,
    settled_stamp,
    stamp_of,
    stamps_as_read,
    stamps_of,
)

SECOND = 10**9


@pytest.fixture
def header(tmp_path):
    path = tmp_path / "a.h"
    path.write_text("one")
    assert settled_stamp(str(path)) == stamp_of(path)
    return path


def overwrite_keeping_the_date(path):
    before = path.stat()
    path.write_text("two")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_stored_stamps_hold_until_a_file_changes_or_appears(header):
    absent = header.with_name("b.h")
    stamps = json.loads(json.dumps(stamps_as_read([str(header), str(absent)], time.time_ns())))
    assert first_changed(stamps) is None
    absent.touch()
    assert first_changed(stamps) == str(absent)


@pytest.mark.parametrize("change", [overwrite_keeping_the_date, os.unlink])
def test_a_change_is_seen_whatever_the_date_says(header, change):
    stamps = stamps_of([str(header)])
    change(header)
    assert first_changed(stamps) == str(header)


def test_a_file_written_during_the_build_always_counts_as_changed(header):
    started = time.time_ns()
    overwrite_keeping_the_date(header)
    stamps = stamps_as_read([str(header)], started)
    assert stamps == {str(header): UNSETTLED}
    assert first_changed(stamps) == str(header)


def test_a_file_settles_only_after_the_tick_of_its_file_system():
    fine, whole_seconds = [3, 0, 50 * SECOND + 1, 7], [3, 0, 50 * SECOND, 7]
    assert not is_settled(fine, 50 * SECOND + 1000)
    assert is_settled(fine, 51 * SECOND)
    assert not is_settled(whole_seconds, 51 * SECOND)
    assert is_settled(whole_seconds, 53 * SECOND)
    assert not is_settled(UNSETTLED, 53 * SECOND)
