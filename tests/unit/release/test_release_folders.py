"""A release touches only its own folders, and knows them without a marker."""

import json
import re

import pytest

from kernelwright.files import sha256_of, write_atomically
from kernelwright.ownership import ForeignFilesError, files_in
from kernelwright.release.parts import RELEASE_FOLDER, SOURCE_FOLDER, Parts, require_replaceable


def write(folder, files):
    for name, content in files.items():
        text = content if isinstance(content, str) else json.dumps({"format": 1, **content})
        write_atomically(folder / name, text)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def write_sums(folder, *names):
    write(folder, {"SHA256SUMS": "".join(f"{sha256_of(folder / n)}  {n}\n" for n in names)})


def write_release(folder):
    write(folder, {"a.whl": "wheel", "pypi/a.whl": "copy", ".gitignore": "*\n"})
    pypi = [{"file": "a.whl", "sha256": sha256_of(folder / "pypi/a.whl")}]
    write(folder, {"release.json": {"commit": "", "self_check": {}, "wheels": [], "pypi": pypi}})
    write_sums(folder, "a.whl", "release.json")


@pytest.mark.parametrize("name", ["thesis.pdf", "release.json"])
def test_files_with_their_own_checksums_are_no_release(tmp_path, name, refused):
    write(tmp_path, {name: '{"version": 1}'})
    write_sums(tmp_path, name)
    with refused(ForeignFilesError, "foreign-files", re.compile(f" ({name}|SHA256SUMS),")):
        require_replaceable(tmp_path)


@pytest.mark.parametrize("name", ["a.whl", "pypi/a.whl", "pypi/a.whl.asc", ".gitignore"])
def test_a_release_with_an_added_or_changed_file_is_kept(tmp_path, name, refused):
    write_release(tmp_path)
    write(tmp_path, {name: "mine"})
    with refused(ForeignFilesError, "foreign-files", f" {name},"):
        require_replaceable(tmp_path)


def test_a_release_is_replaced_with_or_without_a_marker_and_test_results(tmp_path):
    out = tmp_path / "release"
    write_release(out)
    for _ in range(2):
        write(out, {"gpu-tests.json": {"results": []}})
        require_replaceable(out)
        with RELEASE_FOLDER.replacing(out) as new:
            write_release(new)
        assert "gpu-tests.json" not in files_in(out)


@pytest.mark.parametrize(
    "files",
    [
        {"source/mine-1.0.tar.gz": "mine"},
        {"source/source.json": '{"file": "a.tar.gz"}', "source/a.tar.gz": "mine"},
        {"work/.gitignore": "*.o\n"},
        {"work/.gitignore": "*\n", "work/build/unpacked/notes.txt": "mine"},
        {"wheels/cu130-default/mine.whl": "mine"},
        {"wheels/self-check.json": "[]"},
        {"wheels": "a file"},
    ],
    ids=lambda files: list(files)[-1],
)
def test_parts_are_refused_in_a_folder_of_the_users(tmp_path, files, refused):
    write(tmp_path, files)
    before = contents(tmp_path)
    with refused(ForeignFilesError, "foreign-files", "--parts"):
        Parts(tmp_path).prepare()
    assert contents(tmp_path) == before


def test_parts_without_markers_are_taken_up(tmp_path):
    files = {
        "notes.txt": "mine",
        "source/source.json": {"file": "a.tar.gz", "sha256": ""},
        "source/a.tar.gz": "sdist",
        "wheels/cu130/built.json": {"file": "a.whl", "sha256": ""},
        "wheels/cu130/a.whl": "wheel",
        "wheels/self-check.json": {"cell": "cu130"},
        "wheels/gpu-tests.json": {"results": []},
    }
    write(tmp_path, files)
    before = contents(tmp_path)
    Parts(tmp_path).prepare()
    assert contents(tmp_path).items() >= before.items()
    assert (tmp_path / "source/.gitignore").read_text() == "*\n"


def test_an_sdist_that_arrives_over_an_earlier_one_is_taken_up(tmp_path, refused):
    parts, note = Parts(tmp_path), {"file": "a.tar.gz", "sha256": ""}
    with SOURCE_FOLDER.replacing(parts.source) as folder:
        write(folder, {"source.json": note, "a.tar.gz": "earlier"})
    write(parts.source, {"a.tar.gz": "later"})
    parts.prepare()
    write(parts.source, {"mine.tar.gz": "mine"})
    with refused(ForeignFilesError, "foreign-files", "mine.tar.gz"):
        parts.prepare()
