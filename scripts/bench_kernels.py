"""Time the reference kernels against a device-to-device copy and against torch.compile.

Needs a GPU and an install with the kernels. Prints the tables of the measurements page.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import kernelwright_ops as ops

INPUT_BYTES = 512 << 20  # ten times the largest L2 cache
BATCHES, CALLS = 7, 10
BF16, F32 = torch.bfloat16, torch.float32


@dataclass(frozen=True)
class Case:
    kernel: Callable[..., Any]
    formula: Callable[..., Any]
    arguments: tuple[Any, ...]
    moved_bytes: int | None = None  # if not all of the arguments and results, once each


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * weight).to(x.dtype)


def add_rms_norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight), total


def silu_and_mul(x: Tensor) -> Tensor:
    gate, up = x.float().chunk(2, dim=-1)
    return (torch.nn.functional.silu(gate) * up).to(x.dtype)


def rope(x: Tensor, positions: Tensor, cos_sin: Tensor, interleaved: bool) -> Tensor:
    cos, sin = cos_sin[positions, None].chunk(2, dim=-1)
    u, v = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, dim=-1)
    turned = [(u * cos - v * sin).to(x.dtype), (v * cos + u * sin).to(x.dtype)]
    return torch.stack(turned, dim=-1).flatten(-2) if interleaved else torch.cat(turned, dim=-1)


def kv_block_copy(cache: Tensor, pairs: Tensor) -> None:
    cache[pairs[:, 1]] = cache[pairs[:, 0]]


def kv_quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    scales = (x.float().abs().amax(-1) / 127).clamp(min=torch.finfo(F32).tiny)
    return (x * scales.reciprocal()[..., None]).round().to(torch.int8), scales


def kv_dequantize(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return (codes * scales[..., None]).to(dtype)


def ternary_linear(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    codes, step = kv_quantize(x)
    quarters = enumerate(codes.int().chunk(4))
    products = sum(((weight.int() >> 2 * q & 3) - 1) * part for q, part in quarters)
    return (torch.sum(products, dim=-1, dtype=torch.int32) * (step * scales)).to(x.dtype)


def matrix(width: int, dtype: torch.dtype) -> Tensor:
    return torch.randn(INPUT_BYTES // dtype.itemsize // width, width, dtype=dtype, device="cuda")


def norm_case(width: int, dtype: torch.dtype, residual: bool) -> Case:
    x = matrix(width, dtype)
    if residual:
        return Case(ops.rms_norm, add_rms_norm, (x, x[0].clone(), 1e-6, matrix(width, dtype)))
    return Case(ops.rms_norm, rms_norm, (x, x[0].clone()))


def silu_case(width: int, dtype: torch.dtype) -> Case:
    return Case(ops.silu_and_mul, silu_and_mul, (matrix(2 * width, dtype),))


def rope_case(heads: int, interleaved: bool) -> Case:
    x = matrix(heads * 128, BF16).view(-1, heads, 128)
    positions = torch.arange(len(x), device="cuda") % 8192
    return Case(ops.rope, rope, (x, positions, torch.randn(8192, 128, device="cuda"), interleaved))


def copy_case(block_bytes: int) -> Case:
    cache = torch.cat([matrix(block_bytes // 2, BF16)] * 2)
    pairs = torch.randperm(len(cache), device="cuda").view(-1, 2)
    return Case(ops.kv_block_copy, kv_block_copy, (cache, pairs), cache.nbytes)


def quantize_case(width: int) -> Case:
    return Case(ops.kv_quantize, kv_quantize, (matrix(width, BF16),))


def dequantize_case(width: int) -> Case:
    return Case(ops.kv_dequantize, kv_dequantize, (*ops.kv_quantize(matrix(width, BF16)), BF16))


def ternary_case(width: int) -> Case:
    rows = ops.pack_ternary(torch.randint(-1, 2, (1024, width), device="cuda"))
    weight = rows.repeat(INPUT_BYTES // rows.nbytes, 1)
    x, scales = (
        torch.randn(width, dtype=BF16, device="cuda"),
        torch.rand(len(weight), device="cuda"),
    )
    return Case(ops.ternary_linear, ternary_linear, (x, weight, scales))


def cases() -> Iterator[tuple[str, Callable[[], Case]]]:
    for name, residual in (("`rms_norm`", False), ("`rms_norm` with a residual", True)):
        for width in (128, 4096, 8192, 65536, 4099):
            yield f"{name} | width {width}", partial(norm_case, width, BF16, residual)
        yield f"{name} | width 4096, float32", partial(norm_case, 4096, F32, residual)
    for width in (128, 14336, 4099):
        yield f"`silu_and_mul` | output width {width}", partial(silu_case, width, BF16)
    yield "`rope` | 32 heads of 128", partial(rope_case, 32, False)
    yield "`rope` | 8 heads of 128", partial(rope_case, 8, False)
    yield "`rope` | 32 heads of 128, interleaved", partial(rope_case, 32, True)
    for kib in (4, 32):
        yield f"`kv_block_copy` | shuffled blocks of {kib} KiB", partial(copy_case, kib << 10)
    for width in (64, 128):
        yield f"`kv_quantize` | width {width}", partial(quantize_case, width)
    for width in (64, 128, 99):
        yield f"`kv_dequantize` | width {width}", partial(dequantize_case, width)
    for width in (4096, 16384):
        yield f"`ternary_linear` | one row of {width}", partial(ternary_case, width)


def gpu_seconds(*calls: Callable[[], object]) -> list[float]:
    """Each call's median time. They take turns, in CUDA graphs, which leave Python out."""
    graphs = [torch.cuda.CUDAGraph() for _ in calls]
    for call, graph in zip(calls, graphs, strict=True):
        call()
        with torch.cuda.graph(graph):
            for _ in range(CALLS):
                call()
    rounds = [[replay_seconds(graph) / CALLS for graph in graphs] for _ in range(BATCHES)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def replay_seconds(graph: torch.cuda.CUDAGraph) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.replay()  # keeps the GPU busy while the timed one is queued
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1000


def cpu_seconds(call: Callable[[], object]) -> float:
    def once() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return statistics.median([once() for _ in range(250)][50:])


def compiled(formula: Callable[..., Any]) -> Any:
    torch.compiler.reset()
    return torch.compile(formula, fullgraph=True, dynamic=False)


def bytes_of(case: Case) -> int:
    result = case.kernel(*case.arguments)
    values = (*case.arguments, *(result if isinstance(result, tuple) else (result,)))
    return case.moved_bytes or sum(each.nbytes for each in values if isinstance(each, Tensor))


def memory_bound(only: str) -> None:
    source, target = matrix(4096, BF16), matrix(4096, BF16)
    # Not in a graph, where a copy becomes a different kind of node.
    copy_rate = 2 * source.nbytes / copy_seconds(target, source)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: ", end="")
    print(f"a copy moves {copy_rate / 1e12:.2f} TB/s\n")
    print("| kernel | input | share of a copy | `torch.compile` |\n|---|---|---|---|")
    for label, make in cases():
        if only in label:
            case = make()
            calls = [partial(f, *case.arguments) for f in (case.kernel, compiled(case.formula))]
            ours, theirs = (bytes_of(case) / each / copy_rate for each in gpu_seconds(*calls))
            print(f"| {label} | {ours:.1%} | {theirs:.1%} |", flush=True)


def copy_seconds(target: Tensor, source: Tensor) -> float:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(BATCHES + 2)]
    for event in events:
        for _ in range(CALLS):
            target.copy_(source)
        event.record()
    torch.cuda.synchronize()
    times = [float(a.elapsed_time(b)) for a, b in pairwise(events[1:])]
    return statistics.median(times) / CALLS / 1000


def int8_products() -> None:
    kernels = ["auto", "sm80"]
    print(f"\n| int8 TOP/s | {' | '.join(kernels)} | `torch.compile` |\n|---|---|---|---|")
    for m, n, k in ((512, 8192, 8192), (4096, 4096, 4096), (8192, 8192, 8192)):
        a, b = (torch.randint(-128, 128, (r, k), dtype=torch.int8, device="cuda") for r in (m, n))
        ours = [partial(ops.int8_matmul, a, b, kernel) for kernel in kernels]
        times = gpu_seconds(*ours, partial(compiled(lambda a, b: torch._int_mm(a, b.T)), a, b))
        print(f"| {m}×{n}×{k} |", *(f"{2 * m * n * k / each / 1e12:.0f} |" for each in times))


def ternary_on_cpu() -> None:
    weight, x = torch.randint(-1, 2, (4096, 4096)).to(BF16), torch.randn(1, 4096, dtype=BF16)
    packed, scales, isas = ops.pack_ternary(weight), torch.ones(4096), ops.cpu_isas()
    ours = [partial(ops.ternary_linear, x, packed, scales, isa) for isa in isas]
    theirs = [partial(torch.nn.functional.linear, x, weight), partial(torch.mv, weight, x[0])]
    models = [
        line for line in Path("/proc/cpuinfo").read_text().split("\n") if "model name" in line
    ]
    print(f"\n{models[0].partition(': ')[2] if models else 'CPU'}: 4096×4096, in microseconds\n")
    print(f"| threads | {' | '.join(isas)} | bfloat16 `linear` | bfloat16 `mv` |")
    print("|---" * (len(isas) + 3) + "|")
    for threads in sorted({1, torch.get_num_threads()}):
        torch.set_num_threads(threads)
        print(f"| {threads} |", *(f"{cpu_seconds(call) * 1e6:.0f} |" for call in ours + theirs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="TEXT", help="kernels whose name has TEXT")
    only = parser.parse_args().only
    torch.manual_seed(0)
    if torch.cuda.is_available() and "rms_norm" in ops.built_ops():
        memory_bound(only)
        if only in "int8_matmul" and "int8_matmul" in ops.built_ops():
            int8_products()
    else:
        print("No GPU, or no CUDA kernels: timing the CPU alone.")
    if only in "ternary_linear":
        ternary_on_cpu()


if __name__ == "__main__":
    main()
