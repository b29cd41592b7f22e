"""The guard and the JIT loader keep copies of compat's rules. These tables hold them to it."""

import itertools
from types import SimpleNamespace

import pytest

from kernelwright import compat
from kernelwright.arch.sets import ArchSet
from kernelwright.companion import core_metadata
from kernelwright.jit.arch_choice import stamp_facts
from kernelwright.jit.spec import Spec
from kernelwright.jit.stamp import _torch_misfit, device_misfit
from kernelwright.versions import Release
from kernelwright.wheel import guard_module

NGC = "2.11.0a0+eb65b36.nv26.02"
TORCHES = ["2.10.0", "2.11.0+cu130", "2.11.1", "2.11.0.dev1+cu130", "2.11.0.dev2", NGC, "2.12.0"]
DEVICES = [(7, 5), (8, 0), (8, 7), (8, 9), (9, 0), (10, 0), (10, 3), (11, 0), (12, 1)]
DRIVERS = [None, Release(12, 4), Release(13, 0), Release(13, 2)]


@pytest.mark.parametrize("text", ["8.0", "8.0+PTX", "8.6-virtual", "8.7", "9.0a+PTX", "10.0f"])
@pytest.mark.parametrize("cuda", ["12.8", "13.0", "13.2"])
def test_every_copy_agrees_on_gpus_and_drivers(text, cuda):
    archs = ArchSet.from_canonical(text)
    for device, driver in itertools.product(DEVICES, DRIVERS):
        fits = compat.gpu_misfit(archs, Release.of(cuda), device, driver) is None
        guard = guard_module._why_not({"archs": text, "cuda": cuda}, device, driver)
        machine = SimpleNamespace(device=device, driver=driver, torch_cuda="")
        loader = device_misfit({**stamp_facts(archs), "cuda": cuda}, machine)
        assert (guard is None, loader is None) == (fits, fits), (device, driver)


@pytest.mark.parametrize("built", TORCHES)
@pytest.mark.parametrize("floor", [None, "2.10"])
def test_every_copy_agrees_on_torch_versions(monkeypatch, built, floor):
    admitted = compat.torches_that_load(built, floor)
    build = {"torch": str(admitted), "needs": "", "built_with": built, "cxx11_abi": None}
    stamp = {"torch": built, "stable_abi": floor or ""}
    for running in TORCHES:
        monkeypatch.setattr(guard_module, "_torch", lambda running=running: (running, "13.0"))
        # A requirement can't keep the pre-releases of its own release out, but a load can.
        is_snapshot = not floor and ("dev" in running or running == NGC) and running != built
        fits = admitted.contains(running, prereleases=True) and not is_snapshot
        loader = _torch_misfit(stamp, SimpleNamespace(torch=running))
        assert (guard_module._suits_torch(build), loader is None) == (fits, fits), running


def test_another_vendor_snapshot_of_one_version_does_not_fit_the_loader():
    other = SimpleNamespace(torch="2.11.0a0+a6c236b.nv26.03")
    assert NGC in _torch_misfit({"torch": NGC, "stable_abi": ""}, other)


@pytest.mark.parametrize("installed", [NGC, "2.11.0.dev1+cu130", "2.11.0"])
@pytest.mark.parametrize("floor", [None, "2.11"])
def test_a_kernel_cache_admits_the_torch_that_built_it(monkeypatch, tmp_path, installed, floor):
    for finder in ("installed_torch", "required_torch"):
        monkeypatch.setattr(core_metadata, finder, lambda: SimpleNamespace(version=installed))
    spec = Spec("k", "k.cu", root=str(tmp_path), stable_abi=floor)
    (line,) = core_metadata._torch_requirement([spec])
    assert compat.Requirement(line).specifier.contains(installed, prereleases=True)
