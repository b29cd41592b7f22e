import contextlib
import random

import pytest

from kernelwright.errors import ConfigError
from kernelwright.provision.pins import LOCK_NAME, CondaPackage, Lock, PythonPackage, read_lock

LOCK = Lock(
    "linux-64",
    {"gcc-12/old-runtime": [CondaPackage("_libgcc_mutex", "0.1", "conda_forge", "a" * 64)]},
    {"wheel-tools": [PythonPackage("torch", "2.11.0+cu130", ("b" * 64, "c" * 64))]},
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_it_reads_what_it_wrote(tmp_path, encoding):
    (tmp_path / LOCK_NAME).write_bytes(LOCK.text().replace("\n", "\r\n").encode(encoding))
    assert read_lock(tmp_path) == LOCK


@pytest.mark.parametrize(
    ("old", "new", "code", "fact"),
    [
        ("format = 1", "format = 2", "newer-format", LOCK_NAME),
        ('"torch"', '"--index-url"', "bad-lock-file", "--index-url"),
        ("gcc-12/old", "gcc-12/../old", "bad-lock-file", "'..'"),
        ("a" * 64, "a" * 63, "bad-lock-file", "SHA-256"),
        ("[python]", "[other]", "bad-lock-file", "'python'"),
    ],
)
def test_damage_is_named(tmp_path, old, new, code, fact, refused):
    (tmp_path / LOCK_NAME).write_text(LOCK.text().replace(old, new))
    with refused(ConfigError, code, fact):
        read_lock(tmp_path)


def test_any_edit_is_refused_or_survives_a_round_trip(tmp_path):
    dice, text, path = random.Random(8), LOCK.text(), tmp_path / LOCK_NAME
    for _ in range(400):
        start = dice.randrange(len(text))
        piece = dice.choice(["", '"', "[]", "1", "{}", "\n", "é", " x = 1,"])
        path.write_text(text[:start] + piece + text[start + dice.randrange(12) :], "utf-8")
        lock = None
        with contextlib.suppress(ConfigError):
            lock = read_lock(tmp_path)
        if lock:
            path.write_text(lock.text())
            assert read_lock(tmp_path) == lock
