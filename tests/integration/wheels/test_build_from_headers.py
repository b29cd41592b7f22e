"""A whole build on our own API, with only torch's headers and link stubs."""

import re
import sys
import zipfile

import pytest

from kernelwright import cli as command
from kernelwright import process
from kernelwright.arch.sets import ArchSet
from kernelwright.cell import Cell, TorchSource
from kernelwright.environment import Environment
from kernelwright.project import own_torch
from kernelwright.versions import Release

SETUP = """
    from kernelwright import CUDAExtension, setup

    setup(name="tiny", version="1", packages=["tiny"],
          ext_modules=[CUDAExtension("tiny._C", ["k.cu", "use.cpp"], stable_abi="2.10")])
"""
FILES = {
    "setup.py": SETUP,
    "kernelwright.toml": """
        targets = [{ cuda = "13.0", torch = "2.11.0" }]
        archs = { default = "9.0", turing = "7.5" }
        guard = ["tiny"]
    """,
    "tiny/__init__.py": "import torch\nfrom tiny import _C\n",
    "k.cu": "__global__ void k() {} void run() { k<<<1, 1>>>(); }",
    "use.cpp": """
        #include <torch/csrc/inductor/aoti_torch/c/shim.h>
        int used = aoti_torch_dtype_float32();
    """,
}


def test_a_wheel_built_from_headers_loads_under_the_real_torch(
    project, environment, torch_env, monkeypatch, capsys
):
    root = project(files=FILES)
    monkeypatch.setattr(own_torch, "installed_torch", lambda *arguments: None)
    monkeypatch.setenv("KERNELWRIGHT_CACHE_DIR", str(environment.cache_dir))
    build = ["build", str(root), "--cell", "cu130-default"]
    assert command.main(build) == 0
    said = "".join(capsys.readouterr())
    assert re.search("not-checked: trial-load: .*headers", said)
    assert "Can't run on V100 (7.0), T4 (7.5)" in said

    (wheel,) = root.glob("dist/*/*.whl")
    zipfile.ZipFile(wheel).extractall(root / "site")
    script = "import tiny; print(tiny._kernelwright_guard.BUILD['others'][0]['version'])"
    done = process.capture([torch_env.python, "-c", script], env={}, cwd=root / "site")
    assert done.stdout == "1+cu130.turing\n"

    settings = root / "kernelwright.toml"
    settings.write_text(settings.read_text() + 'max-wheel-size = "10K"\n')
    assert command.main(build) == 1
    said = "".join(capsys.readouterr())
    assert "Error code: failed-verification" in said
    assert re.search(r"size: .* 10\.0 KiB.* 9\.0: ", said)


@pytest.mark.parametrize(
    ("addition", "variables", "suffice"),
    [
        ("import os.path, setuptools", {}, True),
        ("import torch", {}, False),
        ("import helpers", {}, False),
        ("libraries = ['cublas']", {}, False),
        ("", {"KERNELWRIGHT_FULL_TORCH": "1"}, False),
    ],
)
def test_what_needs_the_whole_torch(project, tmp_path, addition, variables, suffice):
    root = project(files={"setup.py": f"{SETUP}    {addition}"})
    cell = Cell(Release(13, 0), TorchSource("2.11.0"), Release(*sys.version_info[:2]), ArchSet())
    env = Environment({"KERNELWRIGHT_HOME": str(tmp_path / "home"), **variables})
    assert own_torch.headers_suffice(root, cell, env) is suffice
