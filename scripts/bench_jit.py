"""Time kernelwright.jit beside torch.utils.cpp_extension. Needs torch and a CUDA toolkit.

Every figure is from a fresh process that has already imported torch.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

LOADERS = {"kernelwright": "kernelwright.jit", "torch": "torch.utils.cpp_extension"}

ATEN_KERNEL = """
#include <ATen/cuda/CUDAContext.h>

template <typename T>
__global__ void scale_kernel(const T* x, T* out, float factor, int64_t size) {
  int64_t i = blockIdx.x * int64_t(blockDim.x) + threadIdx.x;
  if (i < size) out[i] = x[i] * factor;
}

torch::Tensor scale(torch::Tensor x, double factor) {
  TORCH_CHECK(x.is_cuda() && x.is_contiguous(), "x must be a contiguous CUDA tensor");
  auto out = torch::empty_like(x);
  AT_DISPATCH_FLOATING_TYPES(x.scalar_type(), "scale", [&] {
    scale_kernel<<<(x.numel() + 255) / 256, 256, 0, at::cuda::getCurrentCUDAStream()>>>(
        x.data_ptr<scalar_t>(), out.data_ptr<scalar_t>(), factor, x.numel());
  });
  return out;
}
"""
OP_SOURCES = {
    "kernel.cu": "__global__ void idle() {}\nvoid launch() { idle<<<1, 1>>>(); }\n",
    "op.cpp": "#include <torch/csrc/stable/library.h>\nvoid launch();\n"
    'STABLE_TORCH_LIBRARY(bench, m) { m.def("launch() -> ()"); }\n'
    "STABLE_TORCH_LIBRARY_IMPL(bench, CompositeExplicitAutograd, m) {\n"
    '  m.impl("launch", TORCH_BOX(&launch));\n}\n',
}
#: The clock runs over the loader's import and the call, and over the call alone.
TIMED = """
import time, torch
started = time.perf_counter()
{setup}
imported = time.perf_counter()
result = {call}
ended = time.perf_counter()
{check}
print(ended - started, ended - imported)
"""
INLINE_CALL = (
    "loader.load_inline('scale', 'torch::Tensor scale(torch::Tensor x, double factor);', "
    f"{ATEN_KERNEL!r}, functions='scale')"
)
INLINE_CHECK = (
    "assert not torch.cuda.is_available() or result.scale(torch.ones(9).cuda(), 2).sum() == 18"
)
LOAD_CALL = f"loader.load('op', {list(OP_SOURCES)}, is_python_module=False)"


class Bench:
    def __init__(self, folder: Path, archs: str) -> None:
        self.folder = folder
        self.variables = {
            **os.environ,
            "KERNELWRIGHT_CACHE_DIR": str(folder / "kernelwright-cache"),
            "TORCH_EXTENSIONS_DIR": str(folder / "torch-cache"),
            "TORCH_NO_COMPILER_WRAPPER": "1",
            "TORCH_CUDA_ARCH_LIST": archs,
        }
        self.variables.pop("PYTHONDONTWRITEBYTECODE", None)  # installed packages have bytecode

    def timed(self, call: str, module: str = "torch", check: str = "") -> list[float]:
        code = TIMED.format(setup=f"import {module} as loader", call=call, check=check)
        command = [sys.executable, "-c", code]
        printed = subprocess.check_output(command, env=self.variables, cwd=self.folder, text=True)
        return [float(each) for each in printed.split()[-2:]]

    def cold(self) -> dict[str, float]:
        # Otherwise whoever comes first also pays for reading the compilers and headers from disk.
        self.timed(INLINE_CALL, LOADERS["kernelwright"])
        shutil.rmtree(self.variables["KERNELWRIGHT_CACHE_DIR"])
        return {
            f"cold load_inline, {name} (s)": self.timed(INLINE_CALL, module, INLINE_CHECK)[0]
            for name, module in LOADERS.items()
        }

    def warm(self, rounds: int) -> dict[str, float]:
        for name, text in OP_SOURCES.items():
            (self.folder / name).write_text(text)
        self.timed(LOAD_CALL, LOADERS["torch"])
        self.timed(LOAD_CALL, LOADERS["kernelwright"], "open('path', 'w').write(result)")
        bare = f"torch.ops.load_library({(self.folder / 'path').read_text()!r})"
        calls = {name: (LOAD_CALL, module) for name, module in LOADERS.items()}
        calls["the library alone"] = (bare, "torch")
        runs = [{name: self.timed(*call) for name, call in calls.items()} for _ in range(rounds)]
        return {
            f"warm {what}, {name} (ms)": 1000 * statistics.median(run[name][index] for run in runs)
            for index, what in enumerate(("import and load", "load"))
            for name in calls
        }


def ratios(figures: dict[str, float]) -> dict[str, float]:
    found = {}
    for name, ours in figures.items():
        what, _, who = name.partition(", ")
        if who.startswith("kernelwright"):
            found[f"{what}: times faster"] = figures[name.replace("kernelwright", "torch")] / ours
            if alone := figures.get(name.replace("kernelwright", "the library alone")):
                found[f"{what}: added (ms)"] = ours - alone
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("cold", "warm"))
    parser.add_argument("--archs", default="9.0", help="what both loaders compile for")
    parser.add_argument("--rounds", type=int, default=5, help="warm loads to take the median of")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    figures: dict[str, float] = {}
    for part in [options.only] if options.only else ["cold", "warm"]:
        with tempfile.TemporaryDirectory(prefix="bench-jit-") as folder:
            bench = Bench(Path(folder), options.archs)
            figures |= bench.cold() if part == "cold" else bench.warm(options.rounds)
    figures |= ratios(figures)
    lines = (f"{value:8.1f}  {name}" for name, value in figures.items())
    print(json.dumps(figures, indent=2) if options.json else "\n".join(lines))


if __name__ == "__main__":
    main()
