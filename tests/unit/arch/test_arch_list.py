import random
from pathlib import Path

import pytest

from kernelwright.arch.gpus import is_gfx, known_gpus, read_gfx
from kernelwright.arch.limit import ArchLimit
from kernelwright.arch.lists import ArchSupport, archs_of
from kernelwright.arch.request import ArchRequest
from kernelwright.arch.sets import Arch, ArchSet
from kernelwright.errors import ArchError
from kernelwright.versions import Release, parse_cuda

SPELLINGS = Path(__file__).parents[2] / "data" / "arch-spellings.tsv"
ROWS = [line.split("\t") for line in SPELLINGS.read_text().splitlines() if line[0] != "#"]
CUDA_13 = Release(13, 0)


def read(text, cuda=CUDA_13, nvcc_archs=None, say=print, **options):
    return ArchRequest(text, "MY_LIST", **options).resolve(ArchSupport(cuda, nvcc_archs), say)


@pytest.mark.parametrize(("escaped", "cuda", "expected"), ROWS)
def test_spellings(escaped, cuda, expected):
    text, release = escaped.encode().decode("unicode_escape"), parse_cuda(cuda, "test")
    if expected.startswith("!"):
        with pytest.raises(ArchError) as refusal:
            read(text, release)
        assert expected[1:] in str(refusal.value)
        assert "MY_LIST" in str(refusal.value)
    else:
        assert str(read(text, release)) == expected


def test_any_spelling_of_any_set_reads_back():
    rng = random.Random(1)
    known = sorted(archs_of(CUDA_13))
    for _ in range(200):
        sass, ptx = (frozenset(rng.sample(known, rng.randint(low, 4))) for low in (1, 0))
        tokens = [rng.choice([str(a), f"sm_{a.digits}", f"{a.digits}-real"]) for a in sass]
        tokens += [rng.choice([f"COMPUTE_{a.digits}", f"{a}-virtual"]) for a in ptx]
        rng.shuffle(tokens)
        archs = read(rng.choice([";", " ", ", ", "\n"]).join(tokens))
        assert archs == ArchSet(sass, ptx)
        assert read(str(archs)) == archs == ArchSet.from_canonical(str(archs))


def test_noise_is_refused_or_read_but_never_crashes():
    rng = random.Random(2)
    for _ in range(2000):
        text = "".join(rng.choices("0189.;+ _-afsmPTX٣", k=rng.randint(0, 8)))
        try:
            assert read(text)
        except ArchError as refusal:
            assert "MY_LIST" in str(refusal)


def test_builtin_set_narrows_visibly_and_keeps_ptx():
    notes = []
    archs = read("default", Release(12, 6), say=notes.append)
    assert str(archs) == "7.5;8.0;8.6;9.0+PTX"
    assert "10.0, 12.0" in notes[0]


def test_configured_name_beats_builtin_and_may_extend_it():
    assert str(read("A100-80GB", named={"a100-80gb": "8.0+PTX"})) == "8.0+PTX"
    assert str(read("Hopper", named={"hopper": "9.0a"})) == "9.0a"
    assert str(read("hopper", named={"hopper": "hopper 8.0"})) == "8.0;9.0+PTX"


def test_native():
    assert str(read("native", devices=lambda: [(8, 6), (9, 0)])) == "8.6;9.0"
    with pytest.raises(ArchError) as refusal:
        read("native")
    assert refusal.value.code == "no-gpu"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("h100+PTX 8.0", "8.0;9.0+PTX"),
        ("NVIDIA A100-SXM4-80GB; NVIDIA H100 80GB HBM3", "8.0;9.0"),
        ("GeForce RTX 3060 Ti,4090D,Tesla T4", "7.5;8.6;8.9"),
        ("RTX 6000 Ada Generation RTX 5090+PTX", "8.9;12.0+PTX"),
        ("A10 ada", "8.6;8.9+PTX"),
    ],
)
def test_gpus_can_be_named(text, expected):
    assert str(read(text)) == expected


def test_every_gpu_in_the_table_can_be_listed():
    for name, target in known_gpus().values():
        if is_gfx(target):
            assert read_gfx(name, "MY_LIST") == (target,)
        else:
            assert [str(arch) for arch in read(name, cuda=None).archs] == [target]
    assert str(ArchLimit.read(">=A100", "archs").of(read("T4 L4"))) == "8.9"


@pytest.mark.parametrize(
    ("text", "code"),
    [("V100", "arch-unsupported"), ("MI300X", "bad-archs"), ("H100 oops", "bad-archs")],
)
def test_a_name_is_never_skipped(text, code):
    with pytest.raises(ArchError) as refusal:
        read(text)
    assert refusal.value.code == code


@pytest.mark.parametrize(
    ("choice", "expected"),
    [("highest", "8.0;8.6+PTX;9.0a"), ("lowest", "8.0+PTX;8.6;9.0a"), ("none", "8.0;8.6;9.0a")],
)
def test_ptx_choice(choice, expected):
    assert str(read("8.0 8.6+PTX 9.0a", ptx=choice)) == expected


def test_nvcc_overrules_the_tables(refused):
    assert str(read("14.0a", nvcc_archs=[Arch(14, 0)])) == "14.0a"
    assert str(read("14.0", Release(14, 0))) == "14.0"
    with refused(ArchError, "arch-unsupported", "9.0"):
        read("9.0", nvcc_archs=[Arch(8, 0)])


@pytest.mark.parametrize(
    ("arch", "device", "sass", "ptx"),
    [
        (Arch(8, 0), (8, 9), True, True),
        (Arch(8, 6), (8, 0), False, False),
        (Arch(8, 0), (9, 0), False, True),
        (Arch(9, 0, "a"), (10, 0), False, False),
        (Arch(10, 0, "a"), (10, 3), False, False),
        (Arch(10, 0, "f"), (10, 3), True, True),
        (Arch(10, 0, "f"), (12, 0), False, False),
    ],
)
def test_where_code_runs(arch, device, sass, ptx):
    assert (arch.sass_runs_on(device), arch.ptx_runs_on(device)) == (sass, ptx)
