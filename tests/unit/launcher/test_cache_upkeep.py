"""Pruning, export and import lose nothing, and no damaged entry gets further than a miss."""

import hashlib
import os
import random
import tarfile
import zlib

import pytest

from kernelwright.cli import main
from kernelwright.files import digest, write_atomically
from kernelwright.jit import library_cache as jit_cache
from kernelwright.launcher.cache import store as store_module
from kernelwright.launcher.cache.store import MOST_ENTRY_BYTES, Store
from kernelwright.launcher.journal import Journal
from kernelwright.ownership import BUILD_FOLDER, CELL_FOLDER, files_in

KEYS = [digest(str(number)) for number in range(12)]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def exported(cache, tmp_path, monkeypatch):
    """An export of entries and one JIT library. The cache in use is then another, empty one."""
    for key in KEYS:
        Store(cache).put(key, {"data": key.encode()})
    write_atomically(tmp_path / "library", b"\x7fELF")
    name = f"{KEYS[0]}.{jit_cache.checksum(str(tmp_path / 'library'))}.so"
    (tmp_path / "library").rename(Store(cache).path_of(name))
    assert main(["cache", "export", str(tmp_path / "cache.tar")]) == 0
    monkeypatch.setenv("KERNELWRIGHT_CACHE_DIR", str(tmp_path / "other"))
    return tmp_path / "cache.tar"


def prune_when_old(cache):
    for path in cache.rglob("*"):
        os.utime(path, (0, 0))
    assert main(["cache", "prune", "--max-size", "0"]) == 0


def test_pruning_keeps_the_users_files(cache):
    theirs = [
        "builds/0123456789abcdef/settings.json",
        "builds/y/notes",
        "compile-1/ab/notes",
        "work/x-0123456789/source/notes",
        "work/x/notes",
    ]
    for name in theirs:
        write_atomically(cache / name, "{}")
    (cache / "work/empty").mkdir()
    prune_when_old(cache)
    assert files_in(cache) == theirs
    assert (cache / "work/empty").is_dir()


def test_pruning_takes_our_idle_folders(cache):
    CELL_FOLDER.claim(cache / "work/marked")
    BUILD_FOLDER.claim(cache / "builds/jit-abcd_123")
    write_atomically(cache / "builds/0123456789abcdef/lock", "")
    Journal(cache / "builds/0123456789abcdef").start()
    prune_when_old(cache)
    assert files_in(cache) == []


def test_an_export_carries_jit_libraries_too(cache, exported, tmp_path):
    assert main(["cache", "import", str(exported)]) == 0
    assert files_in(tmp_path / "other") == files_in(cache)
    (library,) = (tmp_path / "other").rglob("*.so")
    assert jit_cache.is_intact(str(library))


def test_an_import_is_complete_or_an_error(cache, exported):
    sound, chance = exported.read_bytes(), random.Random(1)
    with tarfile.open(exported) as tar:
        members = tar.getmembers()
    for member in members:
        at = member.offset
        flipped = bytearray(sound)
        flipped[member.offset_data + chance.randrange(member.size)] ^= 1
        headers = [sound[:at] + block + sound[at + 512 :] for block in (bytes(512), b"x" * 512)]
        for damaged in (*headers, flipped, sound[:at], sound[: at + chance.randrange(1, 1024)]):
            exported.write_bytes(damaged)
            assert main(["cache", "import", str(exported)]) == 2


def test_an_export_replaces_only_an_export(exported, tmp_path):
    for _ in range(2):
        assert main(["cache", "export", str(exported)]) == 0
    (tmp_path / "notes").write_text("mine")
    with tarfile.open(tmp_path / "backup.tar", "w") as tar:
        tar.add(tmp_path / "notes", "notes")
    for theirs in (tmp_path / "notes", tmp_path / "backup.tar"):
        before = theirs.read_bytes()
        assert main(["cache", "export", str(theirs)]) == 2
        assert theirs.read_bytes() == before


@pytest.mark.parametrize(
    "body",
    [
        b"not zlib",
        zlib.compress(b"not json\n"),
        zlib.compress(b"[1]\n"),
        zlib.compress(b"[" * 60_000 + b"\n"),
        zlib.compress(b'{"a": "1"}\nx'),
        zlib.compress(b'{"a": 9}\nshort'),
        zlib.compress(b'{"a": 1}\n' + bytes(1 << 20)),
        zlib.compress(b'{"a": %d}\n' % (1 << 70)),
    ],
    ids=range(8),
)
def test_a_malformed_entry_with_a_true_checksum_is_a_miss(cache, tmp_path, body):
    key, store = KEYS[0], Store(cache)
    checksum = hashlib.sha256(key.encode() + body).digest()
    write_atomically(store.path_of(key), store_module._MAGIC + checksum + body)
    assert store.get(key) is None
    with tarfile.open(tmp_path / "cache.tar", "w") as tar:
        tar.add(store.path_of(key), key)
    assert main(["cache", "import", str(tmp_path / "cache.tar")]) == 2


def test_a_huge_entry_or_a_pipe_is_never_read(cache):
    store = Store(cache)
    for key in KEYS[:2]:
        store.put(key, {})
    os.truncate(store.path_of(KEYS[0]), 100 * MOST_ENTRY_BYTES)
    store.path_of(KEYS[1]).unlink()
    os.mkfifo(store.path_of(KEYS[1]))
    found = [store.get(key) for key in KEYS[:2]]
    store.path_of(KEYS[0]).unlink()
    assert found == [None, None]
