"""test-gpu and the guard agree on a stable-ABI wheel that uses torch's libcudart."""

import shutil
import subprocess
from pathlib import Path

import pytest

from kernelwright.environment import Environment
from kernelwright.gpu_testing.wheels import system_misfit
from kernelwright.record import BuildRecord
from kernelwright.toolchain.torch import TorchInstall
from kernelwright.versions import Release
from kernelwright.wheel.archive import Member, file_member, pack
from kernelwright.wheel.description import describe_wheel


@pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")
@pytest.mark.parametrize("is_bundled", [False, True])
def test_a_shared_runtime_needs_a_torch_of_its_major(tmp_path, is_bundled):
    link = ["gcc", "-shared", "-nostdlib", "-xc", "/dev/null", "-xnone", "-Wl,--no-as-needed", "-o"]
    subprocess.run([*link, "libcudart.so.12"], cwd=tmp_path, check=True)
    subprocess.run([*link, "k.so", "libcudart.so.12"], cwd=tmp_path, check=True)
    record = BuildRecord("c", "cu128", "12.8", "", "", "2.10.0", "12.8", "stable", "3.12", "9.0")
    members = {"demo-1.dist-info/kernelwright.json": Member.of(record.to_json().encode())}
    for name in ["k.so", "libcudart.so.12"] if is_bundled else ["k.so"]:
        members[f"demo/{name}"] = file_member(tmp_path / name)
    wheel = describe_wheel(pack(tmp_path / "demo-1-py3-none-any.whl", members, Environment({})))

    assert (
        system_misfit(wheel, TorchInstall(Path(), "2.11.0+cu128", Release(12, 8), None, True))
        is None
    )
    misfit = system_misfit(wheel, TorchInstall(Path(), "2.11.0+cu130", Release(13, 0), None, True))
    assert misfit is None if is_bundled else "needs a torch for CUDA 12" in misfit
