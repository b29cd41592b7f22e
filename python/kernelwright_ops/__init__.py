"""Reference kernels for inference, in float32, float16 and bfloat16."""

from typing import overload

import torch
from torch import Tensor

from kernelwright_ops._binary import load_ops
from kernelwright_ops._fakes import register_fakes

__all__ = [
    "built_ops",
    "cpu_isas",
    "int8_matmul",
    "kv_block_copy",
    "kv_dequantize",
    "kv_quantize",
    "pack_ternary",
    "rms_norm",
    "rope",
    "silu_and_mul",
    "ternary_linear",
]

_ops = load_ops()
_BUILT = register_fakes()


@overload
def rms_norm(x: Tensor, weight: Tensor, eps: float = ..., residual: None = ...) -> Tensor: ...
@overload
def rms_norm(
    x: Tensor, weight: Tensor, eps: float = ..., residual: Tensor = ...
) -> tuple[Tensor, Tensor]: ...
def rms_norm(
    x: Tensor, weight: Tensor, eps: float = 1e-6, residual: Tensor | None = None
) -> Tensor | tuple[Tensor, Tensor]:
    """`x / sqrt(mean(x ** 2) + eps) * weight`, over the last dimension.

    With `residual`, normalizes `x + residual` instead, and returns the result and that sum.
    """
    _check_call("rms_norm", x, weight, residual)
    if residual is None:
        return _ops.rms_norm.default(x, weight, eps)
    return _ops.add_rms_norm.default(x, residual, weight, eps)


def silu_and_mul(x: Tensor) -> Tensor:
    """`silu(gate) * up`, where `gate` and `up` are the halves of x's last dimension."""
    _check_call("silu_and_mul", x)
    return _ops.silu_and_mul.default(x)


def rope(x: Tensor, positions: Tensor, cos_sin: Tensor, interleaved: bool = False) -> Tensor:
    """Rotates each head of `x`, [..., heads, width], by the angles of its token's position.

    A row of `cos_sin` holds a position's n cosines and then its n sines. Angle i turns items i and
    n + i, or 2i and 2i + 1 if `interleaved`. Items from 2n on are copied.
    """
    _check_call("rope", x, cos_sin)
    return _ops.rope.default(x, positions, cos_sin, interleaved)


def kv_block_copy(cache: Tensor, pairs: Tensor, dim: int = 0) -> None:
    """Copies blocks along `dim` in place, for each (source, destination) row of `pairs`.

    (-1, -1) is padding. A destination must not appear in any other pair.
    """
    _check_call("kv_block_copy", cache)
    _ops.kv_block_copy.default(cache, pairs, dim)


def kv_quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """int8 codes, and for each row a float32 scale that maps its largest magnitude to 127."""
    _check_call("kv_quantize", x)
    codes, scales = _ops.kv_quantize.default(x)
    return codes, scales


def kv_dequantize(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """`codes * scales[..., None]`, as `dtype`."""
    _check_call("kv_dequantize", scales)
    return _ops.kv_dequantize.default(codes, scales, dtype)


def pack_ternary(weight: Tensor) -> Tensor:
    """Packs a matrix of -1, 0 and 1 for `ternary_linear`, four weights to a byte."""
    if weight.dim() != 2 or weight.shape[1] % 64 or not weight.shape[1]:
        raise ValueError(
            "pack_ternary: weight must be a matrix whose width is a positive multiple of 64, "
            f"but has shape {list(weight.shape)}"
        )
    if not ((weight == 0) | (weight.abs() == 1)).all():
        raise ValueError("pack_ternary: every weight must be -1, 0 or 1")
    first, second, third, fourth = (weight + 1).to(torch.uint8).chunk(4, dim=1)
    return (first | second << 2 | third << 4 | fourth << 6).contiguous()


def ternary_linear(x: Tensor, weight: Tensor, scales: Tensor, isa: str = "auto") -> Tensor:
    """`x @ (ternary * scales[:, None]).T`, where `weight` is `pack_ternary(ternary)`.

    Each row of `x` is first rounded to int8, as by `kv_quantize`. On the CPU, `isa` may name one
    of `cpu_isas()`.
    """
    _check_call("ternary_linear", x, scales)
    return _ops.ternary_linear.default(x, weight, scales, isa)


def int8_matmul(a: Tensor, b: Tensor, kernel: str = "auto") -> Tensor:
    """The exact `a @ b.T` of int8 matrices, as int32. `kernel` may be "sm80" or "sm90a"."""
    _check_call("int8_matmul")
    return _ops.int8_matmul.default(a, b, kernel)


def cpu_isas() -> list[str]:
    """The instruction sets that `ternary_linear` can use on this processor, fastest first."""
    return str(_ops.cpu_isas.default()).split()


def built_ops() -> frozenset[str]:
    """The names of the kernels that this build holds."""
    return _BUILT.intersection(__all__)


def _check_call(op: str, *inputs: Tensor | None) -> None:
    if op not in _BUILT:
        needs = "KERNELWRIGHT_ENABLE_INT8_MATMUL=1" if op == "int8_matmul" else "CUDA"
        raise RuntimeError(f"{op} is not in this build of the kernels. It needs one with {needs}.")
    # torch would only warn, and then train without these gradients.
    if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in inputs):
        raise RuntimeError(
            f"{op} has no backward pass, but an input requires a gradient. "
            "Call it under torch.no_grad() or torch.inference_mode()."
        )
