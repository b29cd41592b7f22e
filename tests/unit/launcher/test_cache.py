import json
import os
import random
import re
import tarfile

import pytest

from kernelwright.cli import main
from kernelwright.files import digest
from kernelwright.launcher.cache.store import Store, pack, unpack

KEYS = [digest(str(number)) for number in range(4)]


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    filled = Store(tmp_path / "cache")
    for age, key in enumerate(KEYS):
        filled.put(key, {"data": random.Random(age).randbytes(1000)})
        os.utime(filled.path_of(key), (age, age))
    return filled


def test_any_damage_is_a_miss():
    chance = random.Random(1)
    for _ in range(300):
        entry = {
            f"{n}\n": chance.randbytes(chance.randrange(50)) for n in range(chance.randrange(4))
        }
        stored = bytearray(pack("key", entry))
        assert unpack("key", bytes(stored)) == entry
        assert unpack("other key", bytes(stored)) is None
        assert unpack("key", bytes(stored[: chance.randrange(len(stored))])) is None
        stored[chance.randrange(len(stored))] ^= 1 << chance.randrange(8)
        assert unpack("key", bytes(stored)) is None


def test_pruning_takes_the_least_recently_used(store, capsys):
    store.get(KEYS[0])
    assert main(["cache", "prune", "--max-size", "2.5k"]) == 0
    assert [store.path_of(key).exists() for key in KEYS] == [True, False, False, True]
    capsys.readouterr()
    main(["cache", "--json"])
    assert json.loads(capsys.readouterr().out)["entries"] == 2


def test_an_import_takes_sound_entries_and_nothing_else(store, tmp_path, monkeypatch, capsys):
    archive = tmp_path / "cache.tar"
    store.path_of(KEYS[1]).write_bytes(b"damaged")
    assert main(["cache", "export", str(archive)]) == 0
    with tarfile.open(archive, "a") as tar:
        tar.add(store.path_of(KEYS[0]), "../escaped")
        tar.add(store.path_of(KEYS[1]), KEYS[1])
    monkeypatch.setenv("KERNELWRIGHT_CACHE_DIR", str(tmp_path / "other"))
    assert main(["cache", "import", str(archive)]) == 2
    said = capsys.readouterr().err
    assert "Error code: damaged-export" in said and re.search(r" 3 .* 2 ", said)
    assert Store(tmp_path / "other").get(KEYS[0]) == store.get(KEYS[0])
    assert not list(tmp_path.rglob("escaped"))


@pytest.mark.parametrize(
    ("words", "message"),
    [(["import", __file__], "could not be imported"), (["prune", "--max-size", "x"], "not a size")],
)
def test_bad_input_is_named_and_nothing_is_lost(store, words, message, capsys):
    assert main(["cache", *words]) == 2
    assert message in capsys.readouterr().err
    assert all(map(store.get, KEYS))


@pytest.mark.parametrize("size", [999, 1000, 1001, 5000])
def test_an_entry_that_is_compressed_in_pieces_comes_back_whole(monkeypatch, size):
    monkeypatch.setattr("kernelwright.launcher.cache.store._PIECE_BYTES", 100)
    entry = {"a": bytes(random.Random(size).choices(b"abc", k=size))}
    assert unpack("key", pack("key", entry)) == entry
