"""What users type after `verify`, and wheels that were made to hurt."""

import json
import random
import re
import struct
import zipfile

import pytest

from kernelwright.binary.demangle import demangle
from kernelwright.cli import main
from kernelwright.errors import InputError
from kernelwright.record import BuildRecord
from kernelwright.verify.gpus import cuda_of_ptx, gfx_runs_on, read_driver, read_gpu
from kernelwright.verify.judge import verify
from kernelwright.verify.report import Finding, Report, as_markdown, as_text
from kernelwright.versions import Release
from kernelwright.wheel import archive

RECORD = BuildRecord("cell", "", "13.0", "13.0.88", "gcc 12", "2.11.0", "13.0", "tied", "3.11", "")


def wheel_with(folder, members):
    path = folder / "p-1-py3-none-any.whl"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=6) as file:
        for name, content in {"p-1.dist-info/METADATA": "Name: p", **members}.items():
            file.writestr(name, content)
    return path


def elf_with_sections(names, rows):
    """A shared library's header, and `rows` sections that all have the first of `names`."""
    header = b"\x7fELF\x02\x01\x01".ljust(16, b"\0") + struct.pack(
        "<HH20xQ12xHH", 3, 62, 64, rows, 0
    )
    return header + struct.pack("<II16xQQI20x", 0, 3, 64 + 64 * rows, len(names), 0) * rows + names


@pytest.mark.parametrize(
    ("text", "target"),
    [
        ("9.0", (9, 0)),
        ("sm_120", (12, 0)),
        ("86", (8, 6)),
        ("h100", (9, 0)),
        ("NVIDIA H100 80GB HBM3", (9, 0)),
        ("NVIDIA A100-SXM4-40GB", (8, 0)),
        ("NVIDIA A10G", (8, 6)),
        ("rtx4090", (8, 9)),
        ("NVIDIA RTX A6000", (8, 6)),
        ("NVIDIA RTX 6000 Ada Generation", (8, 9)),
        ("Quadro RTX 6000", (7, 5)),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", (12, 0)),
        ("AMD Instinct MI300X", "gfx942"),
        ("gfx90a:xnack-", "gfx90a:xnack-"),
    ],
)
def test_gpus_by_name_or_capability(text, target):
    assert read_gpu(text, "--gpu").target == target


@pytest.mark.parametrize(
    ("text", "cuda"),
    [
        ("570.86.15", "12.8"),
        ("R535", "12.2"),
        ("572.16", "12.8"),
        ("12.4", "12.4"),
        ("cu130", "13.0"),
    ],
)
def test_drivers_by_version_or_by_their_cuda(text, cuda):
    assert read_driver(text, "--driver")[1:] == (Release.of(cuda), False)
    assert read_driver("990", "--driver").or_newer


def test_any_text_is_read_or_refused():
    chance, refused = random.Random(0), 0
    for _ in range(500):
        text = "".join(
            chance.choices([*"0159.a-_ :+\n模²", "sm", "gfx", "rtx", "cu"], k=chance.randint(0, 5))
        )
        for read in (read_gpu, read_driver):
            try:
                assert str(read(text, "--option"))
            except InputError as error:
                refused += "--option" in str(error)
    assert 500 < refused < 1000


def test_ptx_versions_and_generic_amd_targets():
    found = [str(cuda_of_ptx(each)) for each in ((7, 8), (8, 4), (8, 7), (9, 0), (9, 2))]
    assert found == ["11.8", "12.4", "12.8", "13.0", "13.2"]
    assert gfx_runs_on("gfx11-generic", "gfx1101")
    assert not gfx_runs_on("gfx1100", "gfx1101")


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--gpu=H1000", "Did you mean 'h100'"),
        ("--driver=new", "not a driver version"),
        ("--torch=latest", "neither a version, a wheel nor a folder"),
        ("--max-size=big", "not a size"),
        ("--archs=", "--archs"),
    ],
)
def test_wrong_options_are_refused(tmp_path, capsys, option, words):
    assert main(["verify", str(wheel_with(tmp_path, {})), option]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("members", "code", "fact"),
    [
        ({"p/\x1b[2J.py": ""}, "damaged-wheel", "[2J.py"),
        ({"p-1.dist-info/kernelwright.json": "[" * 100_000}, "damaged-wheel", "build record"),
        (
            {"p-1.dist-info/METADATA": "Requires-Dist: torch; " + "(" * 100_000},
            "bad-requirement",
            "torch; (",
        ),
        ({f"p/{number}.so": b"\x7fELF" for number in range(2001)}, "damaged-wheel", "2001"),
    ],
    ids=["escape", "record", "requirement", "binaries"],
)
def test_hostile_members_are_refused(tmp_path, members, code, fact, refused):
    with refused(InputError, code, fact):
        verify(wheel_with(tmp_path, members))


def test_a_zip_bomb_is_refused_before_it_is_unpacked(tmp_path, refused):
    path = wheel_with(tmp_path, {"p/zeros": bytes(1000)})
    content = path.read_bytes()
    at = content.rindex(struct.pack("<I", 1000))
    path.write_bytes(content[:at] + struct.pack("<I", 3 << 30) + content[at + 4 :])
    with refused(InputError, "damaged-wheel", re.compile(r" 3\d{9} ")):
        verify(path)


def test_an_endless_list_of_members_is_not_read(tmp_path, monkeypatch, refused):
    path = wheel_with(tmp_path, {f"p/{number}": "" for number in range(100)})
    monkeypatch.setattr(archive, "MAX_METADATA_BYTES", 1000)
    with refused(InputError, "damaged-wheel", " 1000 "):
        verify(path)


def test_a_truncated_wheel_or_library_is_refused(tmp_path, refused):
    path = wheel_with(tmp_path, {"p/a.py": "x"})
    path.write_bytes(path.read_bytes()[:100])
    with refused(InputError, "damaged-wheel", path.name):
        verify(path)
    path.write_bytes(elf_with_sections(b"\0", 9)[:100])
    with refused(InputError, "damaged-binary", path.name, "ends before"):
        verify(path)


def test_names_that_would_fill_the_memory_are_refused(tmp_path):
    members = {"p/k.so": elf_with_sections(b"x" * 1_000_000 + b"\0", 50_000)}
    failure = verify(wheel_with(tmp_path, members)).failures[0]
    assert (failure.check, failure.member) == (
        "binaries",
        "p/k.so",
    ) and "overlap" in failure.message
    doubling = "".join(f"S_IS{digit}_S{digit}_E" for digit in "0123456789ABCDEFGHIJKLMNOPQRSTUVWXY")
    assert demangle(f"_Z1f1pIiiE{doubling}") == "f(...)"


def test_any_value_in_the_record_is_used_or_refused(tmp_path):
    refused = 0
    for key in RECORD.to_dict():
        for value in (None, 1, "x", [1], {"a": 1}, [{"member": 1, "source": 1, "archs": 1}]):
            record = json.dumps({**RECORD.to_dict(), key: value})
            try:
                verify(wheel_with(tmp_path, {"p-1.dist-info/kernelwright.json": record}))
            except InputError:
                refused += 1
    assert refused > 30


def test_a_library_for_another_system_is_not_checked(tmp_path):
    findings = verify(wheel_with(tmp_path, {"p/k.pyd": "MZ"})).with_status("not-checked")
    assert [each.member for each in findings] == ["p/k.pyd"]


def test_a_wheels_own_words_stay_text():
    report = Report("w", (Finding("c", "failed", "\x1b[2J\n::error::<img> | [a](b)"),))
    assert r"\x1b[2J\n::error" in as_text(report)
    assert r"\<img\> \| \[a\](b) |" in as_markdown(report)


def test_each_of_several_wheels_gets_a_report(tmp_path, capsys):
    first = wheel_with(tmp_path, {"p-1.dist-info/WHEEL": "Tag: py3-none-any"})
    second = tmp_path / "p-2-py3-none-any.whl"
    second.write_bytes(first.read_bytes())
    assert main(["verify", str(first), str(second), "--offline"]) == 1
    said = capsys.readouterr().out
    assert first.name in said and second.name in said
