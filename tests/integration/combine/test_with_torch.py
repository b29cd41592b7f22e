"""`combine = true` on a project of torch's own builder, under two real torches."""

import json
import subprocess
import sys

import pytest

from kernelwright import process
from kernelwright.cell import TorchSource
from kernelwright.files import sha256_of
from kernelwright.provision.python_env import provision_python_env
from kernelwright.versions import Release

pytestmark = pytest.mark.slow

FILES = {
    ".gitignore": "__pycache__\n.nox\n",
    "noxfile.py": "import kernelwright.sessions\nkernelwright.sessions.register()\n",
    "kernelwright.toml": """
        targets = [{ torch = "2.10.0" }, { torch = "2.11.0" }]
        archs = "9.0"
        guard = ["light"]
        combine = true
        """,
    "light/__init__.py": """
        import pathlib, torch
        (library,) = pathlib.Path(__file__).parent.glob("_C*.so")
        torch.ops.load_library(library)
        """,
    "kernel.cu": "__global__ void step(float* x) { x[threadIdx.x] += 1; }",
    "ops.cpp": """
        #include <torch/library.h>
        #include <torch/version.h>
        TORCH_LIBRARY(light, m) { m.def("built_for", [] { return int64_t{TORCH_VERSION_MINOR}; }); }
        """,
    "setup.py": """
        from setuptools import setup
        from torch.utils.cpp_extension import BuildExtension, CUDAExtension

        setup(
            name="light",
            version="1.0",
            packages=["light"],
            ext_modules=[CUDAExtension("light._C", ["kernel.cu", "ops.cpp"])],
            cmdclass={"build_ext": BuildExtension},
        )
        """,
}


def test_from_nox_sessions_to_a_release(project, cli, environment, shop):
    root = project(files=FILES)
    for command in ("init", "add .", "commit -m Start", "tag v1.0"):
        git = ["git", "-c", "user.name=t", "-c", "user.email=t@t", *command.split()]
        subprocess.run(git, cwd=root, check=True, capture_output=True)
    nox = [sys.executable, "-m", "nox", "-s", "build"]
    output = process.capture(nox, env=environment.variables, cwd=root).output
    assert (output.count("Waits for"), output.count("Combining 2 cells")) == (1, 1)
    assert "Combining" not in cli("build", root).output

    (wheel,) = (root / "dist/combined").iterdir()
    site, python = shop.install(wheel), Release(*sys.version_info[:2])
    for minor, cuda in ((10, Release(12, 8)), (11, Release(13, 0))):
        env = provision_python_env(python, TorchSource(f"2.{minor}.0"), cuda, [], environment)
        code = "import light, torch; print(torch.ops.light.built_for())"
        assert process.capture([env.python, "-c", code], env={}, cwd=site).stdout == f"{minor}\n"
    cli("verify", wheel, "--torch", env.torch.library_dir.parent, "--load", env.python)

    cli("release", root, "--step=sdist", "--step=build", "--step=self-check")
    done = cli("release", root, "--step=assemble", status=1, code="incomplete-release")
    assert "--step combine" in done.stderr
    cli(
        "release", root, "--step=combine", "--step=test", "--step=assemble", CUDA_VISIBLE_DEVICES=""
    )
    manifest = json.loads((root / "release/release.json").read_text())
    assert [each["file"] for each in manifest["pypi"]] == [wheel.name, "light-1.0.tar.gz"]
    released = manifest["wheels"][-1]
    assert (released["channel"], len(released["combines"])) == ("combined", 2)
    assert sha256_of(root / "release/pypi" / wheel.name) == released["sha256"]
    cli("index", root / "release", "--out", root / "site")
    assert wheel.name in (root / "site/light/index.html").read_text()
