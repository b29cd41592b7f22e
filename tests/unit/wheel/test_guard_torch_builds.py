"""The guard under torches that carry the right release number, but other symbols."""

import sys

import pytest

from kernelwright import process
from kernelwright.compat import torches_that_load
from kernelwright.toolchain.torch import find_torch
from kernelwright.wheel.guard import Build, guard_file

NGC = "2.11.0a0+eb65b36.nv26.02"


@pytest.fixture
def complaint(tmp_path):
    def check(built, installed, *, stable=None, cxx11=True, cmake="", prelude=""):
        build = Build("1", str(torches_that_load(built, stable)), "CUDA 13", "13.0", "")
        if not stable:
            build = build._replace(built_with=built, cxx11_abi=cxx11)
        facts = {"name": "pkg", "this": build._asdict(), "others": []}
        files = {
            "guard.py": guard_file(facts).read().decode(),
            "torch/__init__.py": "",
            "torch/_C.py": "_GLIBCXX_USE_CXX11_ABI = False",
            "torch/version.py": f"__version__ = {installed!r}\ncuda = '13.0'",
            "torch/share/cmake/Torch/TorchConfig.cmake": cmake,
        }
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        command = [sys.executable, "-BS", "-c", f"{prelude}\nimport guard; guard.check_torch()"]
        return process.capture(command, env={}, cwd=tmp_path, check=False).stderr

    return check


@pytest.mark.parametrize(
    ("built", "stable", "installed", "words"),
    [
        ("2.11.0+cu130", None, NGC, "That is a pre-release"),
        ("2.11.0+cu130", None, "2.11.0.dev20260101+cu130", "That is a pre-release"),
        ("2.11.0+cu130", None, "2.11.0rc1", "That is a pre-release"),
        ("2.11.0+cu130", None, "2.11.1+cu132", None),
        (NGC, None, NGC, None),
        (NGC, None, "2.11.0a0+a6c236b.nv26.03", f"another snapshot than {NGC}"),
        (NGC, None, "2.11.0+cu130", "needs torch==2.11.0a0"),
        ("2.11.0.dev1+cu130", None, "2.11.0.dev1+cu132", None),
        ("2.11.0+cu130", "2.10", NGC, None),
        ("2.11.0+cu130", "2.11", NGC, "That is a pre-release"),
        (NGC, "2.11", NGC, None),
    ],
)
def test_pre_releases(complaint, built, stable, installed, words):
    said = complaint(built, installed, stable=stable)
    assert (words in said and installed in said) if words else said == ""


@pytest.mark.parametrize("ours", [True, False])
@pytest.mark.parametrize("cmake", ["", "-D_GLIBCXX_USE_CXX11_ABI=0", "-D_GLIBCXX_USE_CXX11_ABI=1"])
def test_the_string_abi_is_read_as_a_build_reads_it(complaint, tmp_path, ours, cmake):
    said = complaint("2.6.0", "2.6.0", cxx11=ours, cmake=cmake)
    if find_torch([tmp_path]).cxx11_abi == ours:
        assert said == ""
    else:
        assert f"needs a torch with _GLIBCXX_USE_CXX11_ABI={ours:d}, but torch 2.6.0" in said


def test_a_loaded_torch_is_asked_and_the_stable_abi_has_no_strings(complaint):
    assert "other C++ string ABI" in complaint("2.11.0", "2.11.0", prelude="import torch._C")
    assert complaint("2.11.0", "2.11.0", stable="2.10", prelude="import torch._C") == ""
