"""Run the reference ops by each of the four routes. Needs torch, nvcc, `build` and a GPU.

It builds the plain wheel, the native wheel and the kernel-cache wheel from this checkout.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
#: A wrong CUDA_HOME or CXX is an error, so no other compiler is looked for.
NO_COMPILER = dict.fromkeys(("PATH", "CUDA_HOME", "CC", "CXX"), "/nowhere")
USE_THE_OPS = """
import sys, torch, kernelwright_ops as ops
from torch.nn import functional
print(ops._binary.served())
if sys.argv[1] == "run":
    x, weight = torch.randn(33, 512, device="cuda"), torch.randn(512, device="cuda")
    expected = functional.rms_norm(x, [512], weight, 1e-6)
    torch.testing.assert_close(ops.rms_norm(x, weight), expected)
    torch.testing.assert_close(ops.silu_and_mul(x), functional.silu(x[:, :256]) * x[:, 256:])
    print("  results match torch's on", torch.cuda.get_device_name())
"""


def installed(name: str, project: str, work: Path, archs: str, **variables: str) -> Path:
    """Builds one wheel from a copy of the checkout, and unpacks it."""
    copy, site = work / f"{name}-source", work / name
    for folder in ("python", "csrc", "kernel-cache"):
        shutil.copytree(ROOT / folder, copy / folder, symlinks=True)
    for file in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, copy)
    command = [sys.executable, "-m", "build", "--wheel", "-nx", "-o", "out", project]
    variables |= {"TORCH_CUDA_ARCH_LIST": archs, "KERNELWRIGHT_CACHE_DIR": str(work / "building")}
    done = subprocess.run(
        command, cwd=copy, env=os.environ | variables, capture_output=True, text=True
    )
    if done.returncode:
        raise SystemExit(f"The {name} wheel did not build:\n{done.stdout}{done.stderr}")
    (wheel,) = copy.glob("out/*.whl")
    print(wheel.name, flush=True)
    shutil.unpack_archive(wheel, site, "zip")
    shutil.rmtree(copy)
    return site


def route_of(sites: list[Path], cache: Path, action: str, variables: dict[str, str]) -> str:
    places = {"PYTHONPATH": ":".join(map(str, sites)), "KERNELWRIGHT_CACHE_DIR": str(cache)}
    done = subprocess.run(
        [sys.executable, "-c", USE_THE_OPS, action],
        env=os.environ | places | variables,
        cwd=cache.parent,
        capture_output=True,
        text=True,
    )
    print(done.stdout + done.stderr[-1500:], flush=True)
    if done.returncode:
        return "no compiler" if "/nowhere" in done.stderr else "a failure"
    return done.stdout.partition(": ")[2].partition(" (")[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--archs", default="native", help="of the prebuilt wheels")
    parser.add_argument("--load-only", action="store_true", help="where there is no GPU")
    options = parser.parse_args()
    action = "load" if options.load_only else "run"
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        work, archs = Path(folder), options.archs
        native = pool.submit(installed, "native", ".", work, archs, KERNELWRIGHT_BUILD_NATIVE="1")
        companion = pool.submit(installed, "companion", "kernel-cache", work, archs)
        plain, empty, used = installed("plain", ".", work, archs), work / "empty", work / "used"
        found = {
            "no compiler": route_of([plain], empty, action, NO_COMPILER),
            "compile": route_of([plain], used, action, {}),
            "cache": route_of([plain], used, action, NO_COMPILER),
            "kernel-cache wheel": route_of([plain, companion.result()], empty, action, NO_COMPILER),
            "extension": route_of([native.result()], empty, action, NO_COMPILER),
        }
    wrong = [f"{route}, where {due} was due" for due, route in found.items() if route != due]
    if wrong:
        raise SystemExit("\n".join(wrong))
    print("All four routes served, and with no compiler and nothing built, the import failed.")


if __name__ == "__main__":
    main()
