"""The shapes of each op's outputs, which torch.compile needs in order to trace it."""

from collections.abc import Callable

import torch
from torch import Tensor


def register_fakes() -> frozenset[str]:
    """Registers those of the ops that the loaded binary has, and returns their names."""
    built = frozenset(name for name in _FAKES if hasattr(torch.ops.kernelwright_ops, name))
    for name in built:
        torch.library.register_fake(f"kernelwright_ops::{name}", _FAKES[name])
    return built


def _like_x(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


def _add_rms_norm(x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return _like_x(x), _like_x(x)


def _silu_and_mul(x: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-1], x.shape[-1] // 2))


def _kv_quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=torch.int8), x.new_empty(x.shape[:-1], dtype=torch.float32)


def _kv_dequantize(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    return codes.new_empty(codes.shape, dtype=dtype)


def _ternary_linear(x: Tensor, weight: Tensor, *_: object) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


def _int8_matmul(a: Tensor, b: Tensor, kernel: str) -> Tensor:
    return a.new_empty((*a.shape[:-1], b.shape[0]), dtype=torch.int32)


_FAKES: dict[str, Callable[..., object]] = {
    "rms_norm": _like_x,
    "add_rms_norm": _add_rms_norm,
    "silu_and_mul": _silu_and_mul,
    "rope": _like_x,
    "kv_block_copy": lambda *_: None,
    "kv_quantize": _kv_quantize,
    "kv_dequantize": _kv_dequantize,
    "ternary_linear": _ternary_linear,
    "int8_matmul": _int8_matmul,
}
