"""Reference CUDA kernels for inference, in float32, float16 and bfloat16."""

from __future__ import annotations

from typing import overload

import torch
from torch import Tensor

from kernelwright_ops._binary import load_ops
from kernelwright_ops._fakes import register_fakes

__all__ = ["rms_norm", "silu_and_mul"]

_ops = load_ops()
register_fakes()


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
    _refuse_gradients("rms_norm", x, weight, residual)
    if residual is None:
        return _ops.rms_norm.default(x, weight, eps)
    return _ops.add_rms_norm.default(x, residual, weight, eps)


def silu_and_mul(x: Tensor) -> Tensor:
    """`silu(gate) * up`, where `gate` and `up` are the halves of x's last dimension."""
    _refuse_gradients("silu_and_mul", x)
    return _ops.silu_and_mul.default(x)


def _refuse_gradients(op: str, *inputs: Tensor | None) -> None:
    # torch would only warn, and then train without these gradients.
    if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in inputs):
        raise RuntimeError(
            f"{op} has no backward pass, but an input requires a gradient. "
            "Call it under torch.no_grad() or torch.inference_mode()."
        )
