"""Packing, stamping and the checks that need no compiled code."""

import dataclasses
import random
import re
import zipfile
from email.parser import BytesParser

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from kernelwright.compat import labelled
from kernelwright.environment import Environment
from kernelwright.errors import ConfigError, InputError
from kernelwright.record import BuildRecord
from kernelwright.verify.judge import verify
from kernelwright.wheel import archive
from kernelwright.wheel.archive import Member, open_wheel, pack
from kernelwright.wheel.description import describe_wheel
from kernelwright.wheel.libraries import provider_of
from kernelwright.wheel.stamping import stamp

ENV = Environment({})
NAME = "my_pkg-0.1-py3-none-any.whl"
RECORD = BuildRecord(
    "cell", "cu130", "13.0", "13.0.88", "gcc 12", "2.11.0+cu130", "13.0", "tied", "3.11", "9.0"
)
BODY = "Version: stays\n\nRequires-Dist: torch 模型\n"


def make(folder, *requires, env=ENV):
    fields = ["Metadata-Version: 2.4", "Name: my-pkg", "Version: 0.1", "License: a\n  \n  b"]
    fields += [f"Requires-Dist: {each}" for each in requires]
    members = {
        "my_pkg-0.1.dist-info/METADATA": Member.of(("\n".join(fields) + "\n\n" + BODY).encode()),
        "my_pkg-0.1.dist-info/WHEEL": Member.of(b"Wheel-Version: 1.0\nTag: py3-none-any\n"),
        "my_pkg-0.1.data/scripts/tool": Member.of(b"#!/bin/sh\n")._replace(executable=True),
        "my_pkg/a,b.py": Member.of(b"x = 1\n"),
    }
    return pack(folder / NAME, members, env)


def stamped_metadata(folder, *requires, **changes):
    record = dataclasses.replace(RECORD, **changes)
    with open_wheel(stamp(make(folder, *requires), folder / "out", record, ENV)) as wheel:
        return BytesParser().parsebytes(wheel.read_metadata("METADATA"))


@pytest.mark.parametrize(
    ("version", "label", "expected"),
    [
        ("0.1.1", "cu130", "0.1.1+cu130"),
        ("0.1.1+gabc", "cu130", "0.1.1+cu130.gabc"),
        ("0.1.1+gabc.cu130", "cu130", "0.1.1+gabc.cu130"),
        ("0.1.1+cu130", "cu130.torch2.11", "0.1.1+cu130.torch2.11"),
        ("0.1.1+cu130.gabc", "cu130.hopper", "0.1.1+cu130.hopper.gabc"),
        ("1!2.dev3+cu1300", "cu130", "1!2.dev3+cu130.cu1300"),
        ("1.0+cu128", "cu130", "1.0+cu130"),
        ("1.0+gabc.cu128.torch2.9", "cu130.torch2.11", "1.0+cu130.torch2.11.gabc"),
        ("1.0+cpu", "rocm6.4", "1.0+rocm6.4"),
        ("1.0+cu130.cu128", "cu130", "1.0+cu130.cu128"),
        ("0.1.1+gabc", "", "0.1.1+gabc"),
    ],
)
def test_labels_merge_with_local_versions(version, label, expected):
    assert str(labelled(Version(version), label)) == expected
    assert str(labelled(Version(expected), label)) == expected


def test_a_stamp_renames_everything_and_keeps_the_rest(tmp_path):
    wheel = stamp(make(tmp_path), tmp_path / "out", RECORD, ENV)
    assert wheel.name == "my_pkg-0.1+cu130-py3-none-any.whl"
    # The record claims kernels for 9.0, and nothing else is wrong.
    assert [each.check for each in verify(wheel).failures] == ["device-code"]
    with open_wheel(wheel) as opened:
        assert opened.members["my_pkg-0.1+cu130.data/scripts/tool"].executable
        assert BuildRecord.from_json(opened.read_metadata("kernelwright.json"), "") == RECORD
        metadata = opened.read_metadata("METADATA").decode()
    assert metadata.endswith(f"Dynamic: requires-dist\nRequires-Dist: torch==2.11.*\n\n{BODY}")
    assert "License: a\n  \n  b\n" in metadata
    assert stamp(wheel, tmp_path / "again", RECORD, ENV).read_bytes() == wheel.read_bytes()


@pytest.mark.parametrize(
    ("own", "changes", "expected"),
    [
        ([], {}, ["torch==2.11.*"]),
        (["Torch[a] >=2.4", "torchvision"], {}, ["torchvision", "torch[a]==2.11.*,>=2.4"]),
        (["torch<2; extra=='old'"], {}, ["torch<2; extra=='old'", "torch==2.11.*"]),
        (["torch<2; python_version<'3.9'"], {}, ["torch<2; python_version<'3.9'", "torch==2.11.*"]),
        (["torch"], {"torch_abi": "stable", "stable_abi": "2.10"}, ["torch>=2.10"]),
        (["torch<2"], {"torch_abi": "none"}, ["torch<2"]),
        (["torch"], {"torch": "2.12.0.dev20260101+cu130"}, ["torch==2.12.0.dev20260101"]),
        ([], {"torch": "2.12.0a0", "torch_abi": "stable"}, ["torch>=2.12.0a0"]),
    ],
)
def test_the_torch_requirement_follows_the_record(tmp_path, own, changes, expected):
    found = stamped_metadata(tmp_path, *own, **changes).get_all("Requires-Dist")
    assert list(map(Requirement, found)) == list(map(Requirement, expected))


@pytest.mark.parametrize("own", ["torch<2.11", "torch==2.10.0; python_version>='3.10'"])
def test_a_project_that_excludes_the_cells_torch_is_refused(tmp_path, own, refused):
    with refused(ConfigError, "torch-pin-conflict", "torch 2.11"):
        stamped_metadata(tmp_path, own)
    assert not (tmp_path / "out").exists()


def test_times_come_from_source_date_epoch(tmp_path):
    wheel = make(tmp_path, env=Environment({"SOURCE_DATE_EPOCH": "1700000000"}))
    assert {e.date_time for e in zipfile.ZipFile(wheel).infolist()} == {(2023, 11, 14, 22, 13, 20)}


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("my_pkg-0.1+cu130-py3-none-any.whl", "METADATA says my-pkg 0.1"),
        ("my_pkg-0.1-cp311-none-any.whl", "WHEEL has"),
    ],
)
def test_a_renamed_wheel_fails(tmp_path, name, words):
    assert words in verify(make(tmp_path).rename(tmp_path / name)).failures[0].message


def test_changes_after_packing_fail(tmp_path):
    with zipfile.ZipFile(make(tmp_path / "a")) as old, zipfile.ZipFile(tmp_path / NAME, "w") as new:
        for name in old.namelist():
            if not name.endswith("tool"):
                new.writestr(name, old.read(name).replace(b"x = 1", b"x = 2"))
        new.writestr("my_pkg/added.py", "")
    members = {finding.member for finding in verify(tmp_path / NAME).failures}
    assert members == {"my_pkg/a,b.py", "my_pkg/added.py", "my_pkg-0.1.data/scripts/tool"}


@pytest.mark.parametrize("name", ["../up.so", "/root.so", "a/../../up.so", "b-1.dist-info/x"])
def test_members_in_wrong_places_are_refused(tmp_path, name, refused):
    with zipfile.ZipFile(make(tmp_path), "a") as file:
        file.writestr(name, b"\x7fELF")
    with refused(InputError, "damaged-wheel", NAME):
        verify(tmp_path / NAME)


def test_a_wheel_that_unpacks_too_large_is_refused(tmp_path, monkeypatch, refused):
    monkeypatch.setattr(archive, "MAX_UNPACKED_BYTES", 100)
    with refused(InputError, "damaged-wheel", re.compile(r" 100\b")):
        verify(make(tmp_path))


def test_a_damaged_zip_never_gives_a_traceback(tmp_path):
    wheel, chance, refused = make(tmp_path), random.Random(0), 0
    original = wheel.read_bytes()
    for _ in range(300):
        damaged = bytearray(original)
        damaged[chance.randrange(len(damaged))] = chance.randrange(256)
        wheel.write_bytes(damaged)
        try:
            verify(wheel)
        except InputError:
            refused += 1
    assert refused > 100


@pytest.mark.parametrize(
    ("name", "provider"),
    [
        ("libcurl.so.4", None),
        ("libtorchaudio.so", None),
        ("libcudart.so.14", "cuda"),
        ("libcudnn_ops.so.9", "cuda"),
        ("libcudart.faf08d9a.so.13", "cuda"),
        ("libcuda.so.1", "driver"),
        ("libgomp-a34b3233.so.1", "openmp"),
        ("ld-linux-x86-64.so.2", "system"),
    ],
)
def test_who_provides_a_library(name, provider):
    assert provider_of(name) == provider


def test_a_pin_on_another_torch_is_refused_unless_it_is_overridden(tmp_path):
    wheel = make(tmp_path, "torch==2.4.0", "numpy")
    with pytest.raises(ConfigError) as caught:
        stamp(wheel, tmp_path / "out", RECORD, ENV)
    assert caught.value.code == "torch-pin-conflict"
    stamped = stamp(wheel, tmp_path / "out", RECORD, ENV, overrides_pin=True)
    assert list(map(str, describe_wheel(stamped).requirements)) == ["numpy", "torch==2.11.*"]
