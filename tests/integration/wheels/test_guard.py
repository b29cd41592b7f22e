"""The guard in an installed wheel, under a stand-in torch and a stand-in driver."""

import dataclasses
import random
import sys
import zipfile

import pytest

from kernelwright import process
from kernelwright.arch.sets import Arch, ArchSet
from kernelwright.errors import ConfigError
from kernelwright.wheel import guard_module
from kernelwright.wheel.stamping import Guarding

DRIVER = r"""
#include <stdlib.h>
#include <string.h>
extern "C" {
int cuInit(int) { abort(); }
int cuDriverGetVersion(int* version) { *version = atoi(getenv("DRIVER")); return 0; }
int nvmlInit_v2() { return 0; }
int nvmlShutdown() { return 0; }
int nvmlDeviceGetCount_v2(unsigned* count) { *count = 1; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned, void**) { return 0; }
int nvmlDeviceGetName(void*, char* name, unsigned) { strcpy(name, "Card"); return 0; }
int nvmlDeviceGetCudaComputeCapability(void*, int* major, int* minor) {
  *major = atoi(getenv("GPU")) / 10, *minor = atoi(getenv("GPU")) % 10;
  return 0;
}
}
"""
TORCH = """
import os, types
cuda = types.SimpleNamespace(
    current_device=lambda: 0,
    get_device_name=lambda index: "Card",
    get_device_capability=lambda index: divmod(int(os.environ["GPU"]), 10),
)
"""
TIED = {"label": "cu130.torch2.11", "torch_abi": "tied"}


@pytest.fixture(scope="module")
def driver(shop):
    library = shop.library(DRIVER, name="libcuda.so.1")
    library.with_name("libnvidia-ml.so.1").symlink_to(library)
    return library.parent


@pytest.fixture
def user(shop, driver):
    """Installs a guarded wheel, and runs a statement with no other package in sight."""

    def run(
        statement="import pkg",
        *,
        torch="2.11.0 13.0",
        init="print('loaded')",
        record=TIED,
        index="https://example.org/a&b",
        **env,
    ):
        other = dataclasses.replace(shop.record, **record)
        others = [
            dataclasses.replace(other, label="cu128.torch2.10", cuda="12.8", torch="2.10.0"),
            dataclasses.replace(other, label="cu130.torch2.11.turing", archs="7.5"),
        ]
        wheel = shop.stamp(
            shop.wheel({"pkg/__init__.py": init}),
            Guarding(["pkg"], others, index_url=index),
            **record,
        )
        site = shop.path("site")
        zipfile.ZipFile(wheel).extractall(site)
        if torch:
            version, _, cuda = torch.partition(" ")
            (site / "torch").mkdir()
            (site / "torch/__init__.py").write_text(TORCH)
            (site / "torch/version.py").write_text(
                f"__version__ = {version!r}\ncuda = {cuda or None!r}"
            )
        env = {"LD_LIBRARY_PATH": str(driver), "GPU": "90", "DRIVER": "13000", **env}
        command = [sys.executable, "-S", "-c", statement]
        return process.capture(command, env=env, cwd=site, check=False)

    return run


def test_a_fitting_machine_hears_nothing_and_torch_is_not_imported(user):
    assert user("import pkg, sys; assert 'torch' not in sys.modules") == (0, "loaded\n", "")


@pytest.mark.parametrize(
    ("torch", "words"),
    [
        ("2.10.0+cu128 12.8", 'pip install "pkg==0.1+cu128.torch2.10"'),
        (
            "2.11.0+cu128 12.8",
            "needs torch==2.11.* for CUDA 13, but torch 2.11.0+cu128 for CUDA 12.8",
        ),
        ("2.11.0+cpu", "without CUDA is installed.\nIt was built with torch 2.11.0. Install"),
        (None, "but no torch is installed"),
    ],
)
def test_another_torch_is_refused_before_the_package_runs(user, torch, words):
    done = user(torch=torch)
    assert (done.status, done.stdout) == (1, "")
    assert words in done.stderr.partition("ImportError: pkg 0.1+cu130.torch2.11 ")[2]


def test_the_advice_names_the_channel_or_else_gives_no_command(user):
    command = user(torch="2.10.0 12.8").stderr.partition("Install this build instead: ")[2]
    assert command.endswith(" --extra-index-url 'https://example.org/a&b/cu128.torch2.10/'\n")
    advice = user(torch="2.10.0 12.8", index=None).stderr.splitlines()[-1]
    assert "pkg 0.1+cu128.torch2.10" in advice and "pip install" not in advice


def test_the_stable_abi_takes_any_later_torch_and_any_cuda(user):
    stable = {"torch_abi": "stable", "stable_abi": "2.10"}
    assert user(torch="2.16.0 12.8", record=stable).status == 0
    assert "needs torch>=2.10 for CUDA" in user(torch="2.9.1 13.0", record=stable).stderr
    assert user(torch="2.9.1 13.0", record=stable, KERNELWRIGHT_GUARD="0").status == 0


def test_a_gpu_without_code_warns_at_import_and_raises_at_first_use(user):
    done = user(GPU="75")
    assert (done.status, done.stdout) == (0, "loaded\n")
    assert "can't run on Card (capability 7.5): it has code for 8.0;9.0+PTX" in done.stderr
    assert 'pip install "pkg==0.1+cu130.torch2.11.turing"' in done.stderr
    assert not user(GPU="75", CUDA_VISIBLE_DEVICES="").stderr
    first_use = "import pkg; pkg._kernelwright_guard.check_device()"
    assert "RuntimeError: pkg 0.1+cu130.torch2.11 can't run" in user(first_use, GPU="70").stderr
    assert user(first_use).status == 0


def test_an_old_driver_is_told(user):
    assert "needs a driver for CUDA 13, but this one stops at 12.8" in user(DRIVER="12080").stderr
    newer = {**TIED, "cuda": "13.2"}
    assert "only its PTX suits this GPU" in user(GPU="120", record=newer).stderr
    assert not user(record=newer).stderr


@pytest.mark.parametrize(
    "start",
    [
        "",
        "#!/bin/python\n# coding: utf-8",
        '\ufeff"""Doc 模型."""  # a remark',
        '"""Doc 模型."""\nfrom __future__ import (\n    annotations,\n); x = 1',
    ],
)
def test_the_call_finds_its_place_in_any_init_file(user, start):
    init = f"{start}\nprint(ascii(__doc__))"
    assert user(init=init).stdout == ascii("Doc 模型." if "Doc" in start else None) + "\n"
    assert user(init=init, torch=None).stdout == ""


def test_a_package_that_calls_the_guard_itself_is_left_alone(user):
    init = "print('first')\nfrom . import _kernelwright_guard\n_kernelwright_guard.check_torch()"
    assert user(init=init, torch=None)[:2] == (1, "first\n")


def test_a_package_that_is_not_there_is_refused(shop, refused):
    with refused(ConfigError, "unguardable-package", "'pkgs'", "'pkg'"):
        shop.stamp(shop.wheel({"pkg/__init__.py": ""}), Guarding(["pkgs"]))


def test_the_guards_rules_are_those_of_the_arch_model():
    chance = random.Random(0)

    def some():
        suffixes = ("", "", "a", "f")
        return frozenset(
            Arch(chance.randint(8, 12), chance.randint(0, 3), chance.choice(suffixes))
            for _ in range(chance.randint(0, 3))
        )

    for _ in range(2000):
        archs, device = ArchSet(some(), some()), (chance.randint(7, 13), chance.randint(0, 3))
        runs = archs.runs_natively_on(device) or archs.runs_through_ptx_on(device)
        reason = guard_module._why_not({"archs": str(archs), "cuda": "13.0"}, device, None)
        assert runs == (reason is None)
