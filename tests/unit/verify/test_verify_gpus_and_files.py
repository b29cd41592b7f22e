"""GPUs by the names that users type, wheels without kernels, and files that are no wheels."""

import os
import zipfile
from pathlib import Path

import pytest

from kernelwright.arch.sets import TEGRA, ArchSet
from kernelwright.cli import main
from kernelwright.devices import Device, Driver
from kernelwright.gpu_testing.wheels import find_wheels, machine_misfit
from kernelwright.record import BuildRecord
from kernelwright.verify.gpus import read_driver, read_gpu
from kernelwright.verify.judge import Expectations, verify
from kernelwright.versions import Release
from kernelwright.wheel import guard_module

NO_KERNELS = BuildRecord("cell", "", "13.0", "", "", "2.11.0", "13.0", "none", "3.11", archs="")


def wheel_with(folder, members):
    path = folder / "p-1-py3-none-any.whl"
    own = {
        "p-1.dist-info/METADATA": "Name: p\nVersion: 1",
        "p-1.dist-info/WHEEL": "Tag: py3-none-any",
        "p-1.dist-info/kernelwright.json": NO_KERNELS.to_json(),
    }
    with zipfile.ZipFile(path, "w") as file:
        for name, content in (own | members).items():
            file.writestr(name, content)
    return path


def statuses(report, check):
    return [finding.status for finding in report.findings if finding.check == check]


@pytest.mark.parametrize(
    ("name", "capability"),
    [
        ("NVIDIA RTX 4500 Ada Generation", "8.9"),
        ("NVIDIA RTX 2000E Ada Generation", "8.9"),
        ("NVIDIA RTX A1000 6GB Laptop GPU", "8.6"),
        ("NVIDIA T4G", "7.5"),
        ("Tesla V100S-PCIE-32GB", "7.0"),
        ("Rubin", "10.7"),
        ("Quadro T1000", "7.5"),
        ("Quadro P4000", "6.1"),
        ("Quadro RTX 4000", "7.5"),
        ("NVIDIA TITAN X (Pascal)", "6.1"),
        ("GeForce GTX TITAN X", "5.2"),
        ("RTX3060Ti", "8.6"),
        ("4090D", "8.9"),
        ("A6000", "8.6"),
        ("RTX 2050", "8.6"),
        ("NVIDIA RTX PRO 4500 Blackwell", "12.0"),
        ("Jetson Nano", "5.3"),
        ("Jetson Orin Nano", "8.7"),
    ],
)
def test_names(name, capability):
    assert read_gpu(name, "--gpu").target == Release.of(capability)


@pytest.mark.parametrize(
    ("archs", "device", "runs"),
    [
        ("8.0;8.6", (8, 7), False),
        ("8.7", (8, 7), True),
        ("8.7", (8, 9), False),
        ("8.0+PTX", (8, 7), True),
        ("7.0", (7, 2), False),
        ("10.0f+PTX", (10, 1), False),
        ("10.0f", (10, 7), True),
    ],
)
def test_tegra_shares_no_machine_code(archs, device, runs):
    held = ArchSet.from_canonical(archs)
    assert (held.runs_natively_on(device) or held.runs_through_ptx_on(device)) == runs
    assert (guard_module._why_not({"archs": archs, "cuda": "13.0"}, device, None) is None) == runs
    assert guard_module._TEGRA == TEGRA


@pytest.mark.parametrize(
    ("gpu", "driver", "fits"),
    [("H100", "13.0", True), ("T4", "13.2", True), ("V100", "13.0", False), ("T4", "12.8", False)],
)
def test_a_wheel_without_kernels_fits_any_gpu_that_its_cuda_does(tmp_path, gpu, driver, fits):
    wheel, card = wheel_with(tmp_path, {}), read_gpu(gpu, "")
    archs = ArchSet.from_canonical("9.0")
    report = verify(wheel, Expectations(archs, gpus=[card], driver=read_driver(driver, "")))
    assert statuses(report, "gpu") == ["passed" if fits else "failed"]
    assert statuses(report, "device-code") == ["note"]
    machine = Device(gpu, card.target), Driver(Release.of(driver), None)
    assert (machine_misfit(find_wheels(tmp_path)[0], *machine) is None) == fits


@pytest.mark.parametrize(
    ("member", "status"),
    [("data/__init__.py", "passed"), ("p-1.data/data/x", "passed"), ("p-2.data/data/x", "failed")],
)
def test_only_a_dot_data_folder_names_a_version(tmp_path, member, status):
    assert statuses(verify(wheel_with(tmp_path, {member: ""})), "names") == [status]


@pytest.mark.parametrize("make", [os.mkfifo, Path.mkdir, lambda path: path.symlink_to(os.devnull)])
@pytest.mark.parametrize("name", ["p-1-py3-none-any.whl", "libk.so"])
def test_only_a_regular_file_is_opened(tmp_path, capsys, make, name):
    make(tmp_path / name)
    assert main(["verify", str(tmp_path / name)]) == 2
    said = capsys.readouterr().err
    assert "Error code: damaged-wheel" in said and name in said and "regular file" in said
