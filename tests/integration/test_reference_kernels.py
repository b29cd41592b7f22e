"""The repository's own setup.py, in the two shapes that the default matrix leaves out."""

import shutil
import sys
import sysconfig
from pathlib import Path

import pytest

from kernelwright import process
from kernelwright.binary.fatbin import read_fatbins

ROOT = Path(__file__).parents[2]
CELL = ["--cuda", "13.0", "--torch", "2.11.0", "--python", "{}.{}".format(*sys.version_info)]

CHECK_CPU_BUILD = """
import pathlib, pytest, torch, kernelwright_ops as ops

assert ops.built_ops() == {"ternary_linear"}
with pytest.raises(RuntimeError, match="silu_and_mul is not in this build .* with CUDA"):
    ops.silu_and_mul(torch.ones(2))
with pytest.raises(RuntimeError, match="KERNELWRIGHT_ENABLE_INT8_MATMUL=1"):
    ops.int8_matmul(torch.ones(2), torch.ones(2))

flags = pathlib.Path("/proc/cpuinfo").read_text().split()
usable = [isa for isa, flag in [("avx512", "avx512bw"), ("avx2", "avx2")] if flag in flags]
assert ops.cpu_isas() == [*usable, "portable"]

# Naming a capability lifts the gpu marker, and these cases use no GPU.
options = ["-q", "-p", "no:cacheprovider", "--gpu-capability=9.0", "-k", "cpu and not cuda"]
raise SystemExit(pytest.main([*options, "tests/gpu/test_ternary_linear.py"]))
"""


@pytest.fixture
def build(cli, tmp_path):
    """Builds one cell of a copy of the repository, and returns the unpacked wheel."""

    def run(*options, **variables):
        root = tmp_path / "checkout"
        for name in ("python", "csrc"):
            shutil.copytree(ROOT / name, root / name, symlinks=True)
        for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
            shutil.copy(ROOT / name, root)
        cli("build", root, *CELL, *options, **variables)
        (wheel,) = root.glob("dist/*/*.whl")
        shutil.unpack_archive(wheel, tmp_path / "wheel", "zip")
        return tmp_path / "wheel"

    return run


def test_the_cpu_build_passes_the_ternary_tests(build, torch_env, environment):
    wheel = build("--backend", "cpu")
    (library,) = wheel.glob("kernelwright_ops/_C*.so")
    assert not list(read_fatbins(library))

    borrow_pytest = f"import sys; sys.path.append({sysconfig.get_path('purelib')!r})"
    command = [torch_env.python, "-c", borrow_pytest + CHECK_CPU_BUILD]
    env = {**environment.variables, "PYTHONPATH": str(wheel), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = process.capture(command, env=env, cwd=ROOT, check=False)
    assert done.status == 0, done.output
    assert " passed" in done.stdout


@pytest.mark.slow
def test_the_cutlass_feature_gives_each_kernel_its_own_archs(build, environment, tmp_path):
    install = ["pip", "install", "--no-deps", "--target", tmp_path, "nvidia-cutlass==4.2.0.0"]
    process.capture([sys.executable, "-m", "uv", *install], env=environment.variables)
    wheel = build(
        "--archs",
        "7.5 9.0",
        KERNELWRIGHT_ENABLE_INT8_MATMUL=1,
        KERNELWRIGHT_CUTLASS_PATH=tmp_path / "cutlass_library/source",
    )
    (library,) = wheel.glob("kernelwright_ops/_C*.so")

    def archs_of(word):
        return {
            str(fatbin.archs)
            for fatbin in read_fatbins(library)
            if any(word in name for image in fatbin.images for name in image.kernels())
        }

    assert archs_of("rope_kernel") == {"7.5;9.0"}
    assert archs_of("MmaMultistage") == {"9.0"}
    assert archs_of("Sm90TmaGmma") == {"9.0a"}
