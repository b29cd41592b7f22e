"""The shapes of each op's outputs, which torch.compile needs in order to trace it."""

from __future__ import annotations

import torch
from torch import Tensor


def register_fakes() -> None:
    torch.library.register_fake("kernelwright_ops::rms_norm", _rms_norm)
    torch.library.register_fake("kernelwright_ops::add_rms_norm", _add_rms_norm)
    torch.library.register_fake("kernelwright_ops::silu_and_mul", _silu_and_mul)


def _rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x.new_empty(x.shape)


def _add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape)


def _silu_and_mul(x: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-1], x.shape[-1] // 2))
