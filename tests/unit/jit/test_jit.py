"""Declarations, fingerprints, stamps and fit: all that a load decides without a compiler."""

import os
import random
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

import kernelwright
from kernelwright.arch.sets import ArchSet
from kernelwright.environment import Environment
from kernelwright.errors import InputError
from kernelwright.jit import Kernels, library_cache, load, load_inline
from kernelwright.jit.arch_choice import stamp_facts
from kernelwright.jit.machine import Machine
from kernelwright.jit.source_fingerprint import fingerprint
from kernelwright.jit.stamp import device_misfit, misfit, read_stamp
from kernelwright.launcher.cache.store import STORE_FOLDER
from kernelwright.stamps import settled_stamp


@pytest.fixture
def kernels(tmp_path):
    return Kernels("demo", tmp_path / "_kernels.py")


def machine(torch="2.11.0+cu130", cuda="13.0", device=None, driver=(13, 0)):
    made = Machine({})
    made.torch, made.torch_cuda, made._probed = torch, cuda, [driver, device] if device else []
    return made


def stamp(archs="9.0", **facts):
    plain = {"sources": "abc", "cuda": "13.0", "torch": "2.11.0", "stable_abi": "", "python": ""}
    return {**plain, "tvm_ffi": "", **stamp_facts(ArchSet.from_canonical(archs)), **facts}


def test_a_family_names_each_member_once(kernels, refused):
    parameters = {"T": ["half", "a::b<1, 2>", "a::b<12>"], "CAUSAL": [True, False]}
    family = kernels.family(
        "k", "k.cu", parameters=parameters, where=lambda T, CAUSAL: CAUSAL or T == "half"
    )
    names = [spec.name for spec in kernels]
    assert names[:2] == ["k_half_true", "k_half_false"]
    assert len(set(names)) == 4
    assert family(T="half", CAUSAL=True) is next(iter(kernels))
    assert family(T="float", CAUSAL=False).macros == {"T": "float", "CAUSAL": "false"}
    with refused(InputError, "bad-kernel", re.compile(r"T, CAUSAL\b.* T\b")):
        family(T="half")


@pytest.mark.parametrize(
    ("name", "options", "fact"),
    [
        ("a-b", {}, "'a-b'"),
        ("k", {"binding": "pybind"}, "'pybind11'"),
        ("k", {"nvcc_flag": []}, "'nvcc_flags'"),
        ("k", {"cxx_flags": "-O2"}, "'-O2'"),
        ("k", {"texts": {"../x.cu": ""}}, "'../x.cu'"),
        ("k", {"stable_abi": 2.10}, "stable_abi=2.1 "),
        ("k", {"torch": False}, "torch=True"),
    ],
)
def test_a_wrong_declaration_is_refused(kernels, name, options, fact, refused):
    with refused(InputError, "bad-kernel", fact):
        kernels.add(name, "k.cu", **options)


def test_what_torch_takes_and_we_do_not_is_refused_by_name(refused):
    with refused(InputError, "bad-kernel", "is_standalone"):
        load("k", "k.cpp", is_standalone=True)
    with refused(InputError, "bad-kernel", "functions", "evil"):
        load_inline("k", "", functions=['f"); evil("'])
    with refused(InputError, "missing-source", "k.cpp"):
        load("k", "/nowhere/k.cpp")


@pytest.mark.parametrize(
    ("line", "options", "header"),
    [
        ('#include "a.cuh"', {}, "src/a.cuh"),
        ("  #  include <deep/a.h> // why", {"include_dirs": ["inc"]}, "inc/deep/a.h"),
        ('#include \\\n "../a.h"', {}, "a.h"),
        ("#include <a.h>", {"nvcc_flags": ["-Xcompiler=-isystem,inc"]}, "inc/a.h"),
        ('#if __has_include("a.h")\n#endif', {}, "src/a.h"),
        ("#include NAMED", {}, "src/any/a.inl"),
        ("", {"cxx_flags": ["-include", "a.h"]}, "a.h"),
        ("", {"depends": ["*.txt"]}, "table.txt"),
        ("", {"link_flags": ["-Llib", "-lm2"]}, "lib/libm2.a"),
    ],
)
def test_the_fingerprint_follows_whatever_is_read(kernels, tmp_path, line, options, header):
    for name, text in (("src/k.cu", line), (header, "1")):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    spec = kernels.add("k", "src/*.cu", **options)
    first = fingerprint(spec)
    (tmp_path / "notes.md").write_text("unrelated")
    os.utime(tmp_path / header, (1, 1))
    assert fingerprint(spec) == first
    (tmp_path / header).write_text("2")
    assert fingerprint(spec) != first


def test_any_bytes_can_be_scanned(kernels, tmp_path):
    pieces = [b"#", b"include", b'"', b"<", b">", b" ", b"\n", b"\\", b"\0", b"\xff", b"k.cu", b"/"]
    chance, spec, seen = random.Random(7), kernels.add("k", "k.cu"), {}
    for _ in range(300):
        content = b"".join(chance.choices(pieces, k=chance.randrange(30)))
        (tmp_path / "k.cu").write_bytes(content)
        assert seen.setdefault(fingerprint(spec), content) == content


def test_a_damaged_binary_has_no_stamp(tmp_path):
    chance, whole = random.Random(7), Path(sys.executable).read_bytes()[:4096]
    for _ in range(300):
        content = bytearray(whole[: chance.randrange(1, 4096)])
        for _ in range(8):
            content[chance.randrange(min(len(content), 64))] = chance.randrange(256)
        (tmp_path / "k.so").write_bytes(content)
        assert read_stamp(str(tmp_path / "k.so")) is None


def test_a_stamp_fits_the_gpus_that_the_arch_model_says():
    chance = random.Random(7)
    tokens = "7.5 8.0 8.6+PTX 8.9-virtual 9.0 9.0a 9.0a+PTX 10.0f 10.3a 12.0+PTX 12.0f+PTX".split()
    for _ in range(300):
        text = " ".join(chance.sample(tokens, 2))
        archs, device = ArchSet.from_canonical(text), (chance.randint(7, 13), chance.randrange(10))
        runs = archs.runs_natively_on(device) or archs.runs_through_ptx_on(device)
        assert (device_misfit(stamp(text), machine(device=device)) is None) == runs


def test_ptx_needs_a_driver_as_new_as_its_toolkit():
    reason = device_misfit(stamp("8.0+PTX", cuda="13.2"), machine(device=(9, 0)))
    assert reason == "its PTX needs a driver for CUDA 13.2, and this one stops at 13.0"


@pytest.mark.parametrize(
    ("facts", "here", "words"),
    [
        ({}, {"torch": "2.11.1"}, None),
        ({"stable_abi": "2.10"}, {"torch": "2.14.0"}, None),
        ({"sources": "other"}, {}, "other sources"),
        ({"python": "cpython-39"}, {}, "it is for cpython-39"),
        ({}, {"torch": "2.12.0"}, "built for torch 2.11.0"),
        ({}, {"torch": "2.11.0.dev1"}, "built for torch 2.11.0"),
        ({}, {"cuda": "12.8"}, "built with CUDA 13.0, and torch with 12.8"),
        ({}, {"cuda": ""}, "needs a CUDA build of torch"),
    ],
)
def test_what_a_prebuilt_kernel_has_to_fit(facts, here, words):
    reason = misfit(stamp(**facts), "abc", machine(**here), any_major=False)
    assert words in reason if words else reason is None


def test_the_cache_is_keyed_by_torch_and_its_cuda(kernels):
    spec = kernels.add("k", "k.cu")
    workers = [machine(), machine(cuda="12.8"), machine(torch="2.12.0+cu130")]
    assert len({library_cache.key_of(spec, "abc", each) for each in workers}) == 3


@pytest.mark.parametrize(
    "name", ["HOME", "XDG_CACHE_HOME", "KERNELWRIGHT_HOME", "KERNELWRIGHT_CACHE_DIR"]
)
def test_a_load_looks_where_everything_else_is_cached(tmp_path, name):
    variables = {name: str(tmp_path)}
    assert (
        Path(Machine(variables).cache_dir).resolve() == Environment(variables).cache_dir.resolve()
    )
    assert library_cache.STORE_FOLDER == STORE_FOLDER


@pytest.mark.parametrize(
    ("change", "variables", "changed"),
    [
        ("touch far/a.h; echo 'version = 2' >pyproject.toml", {}, None),
        ("echo 2 >far/a.h", {}, "far/a.h"),
        ("touch far/shadow.h", {}, "far"),
        ("echo newer >c++", {}, "c++"),
        ("echo 'cxx-std = 20' >pyproject.toml", {}, "settings"),
        ("", {"CPATH": "/elsewhere"}, "variables"),
        ("", {"CXX": sys.executable}, "C++ compiler"),
        ("rm -r c++ far", {}, None),
    ],
)
def test_a_cached_library_follows_its_surroundings(kernels, tmp_path, change, variables, changed):
    start = "mkdir far; echo 1 >far/a.h; touch pyproject.toml c++; chmod +x c++"
    subprocess.run(start, shell=True, cwd=tmp_path, check=True)
    settled_stamp(str(tmp_path / "c++"))
    spec, library, path = kernels.add("k", "k.cpp"), tmp_path / "k.so", {"PATH": str(tmp_path)}
    inputs = [f"{tmp_path}/far", f"{tmp_path}/far/a.h"]
    listing = library_cache.listing(spec, Machine(path), inputs, time.time_ns(), [])
    library.write_bytes(b"code" + listing)
    subprocess.run(change, shell=True, cwd=tmp_path, check=True)
    reason = library_cache.difference(str(library), stamp(), spec, Machine(path | variables))
    assert reason.endswith(f"{changed} changed") if changed else reason is None


@pytest.mark.parametrize(
    ("archs", "cards_then", "serves"),
    [
        ("8.0", [(8, 0)], False),
        ("8.0+PTX", [(8, 0)], True),
        ("8.0", [(8, 0), (9, 0)], True),  # The sources did not compile for the second.
        ("8.0", [], True),  # The user listed the archs.
    ],
)
def test_a_library_for_one_card_is_not_taken_where_there_are_more(
    kernels, tmp_path, archs, cards_then, serves
):
    spec, library, both = kernels.add("k", "k.cu"), tmp_path / "k.so", machine(device=(8, 0))
    both._probed.append((9, 0))
    library.write_bytes(library_cache.listing(spec, both, [], time.time_ns(), cards_then))
    reason = library_cache.difference(str(library), stamp(archs), spec, both)
    assert reason == (None if serves else "it has no code for this machine's 9.0 card")


def test_a_note_of_many_files_gives_way_to_an_edit(kernels, tmp_path):
    for number in range(50):
        (tmp_path / f"{number}.cu").write_text("1")
    settled_stamp(str(tmp_path / "49.cu"))
    spec = kernels.add("k", "*.cu")
    first = fingerprint(spec)
    assert fingerprint(spec) == first
    (tmp_path / "7.cu").write_text("2")
    assert fingerprint(spec) != first


def test_importing_the_loader_imports_nothing_slow():
    code = (
        f"import sys; sys.path.append({str(Path(kernelwright.__file__).parents[1])!r}); "
        "import kernelwright.jit; "
        "print(*{'re', 'typing', 'json', 'pathlib', 'dataclasses', 'subprocess'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-I", "-S", "-c", code], text=True) == "\n"
