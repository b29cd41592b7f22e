"""Loads the kernels, which register themselves as torch ops: prebuilt, or else compiled now."""

import importlib
import importlib.util
from typing import Any

import torch

from kernelwright.errors import KernelwrightError, ToolchainError
from kernelwright.jit import Spec
from kernelwright_ops._kernels import cpu_ops, ops

#: Only a built wheel has it.
_GUARD = "kernelwright_ops._kernelwright_guard"


def load_ops() -> Any:
    """The namespace of the ops. `served()` tells where they came from."""
    guard = importlib.import_module(_GUARD) if importlib.util.find_spec(_GUARD) else None
    if guard:
        # A GPU that the wheel lacks is left to the loader, which can compile for it.
        guard.check_torch()
    try:
        return _load()
    except KernelwrightError as error:
        raise ImportError(f"The kernels could not be loaded. {error}", name=__package__) from None


def served() -> str:
    """Which route served the ops, and why those before it didn't."""
    return str(ops.served or cpu_ops.served)


def _load() -> Any:
    if not torch.version.cuda:
        return cpu_ops.load()
    if _is_built(ops) or torch.cuda.device_count():
        return ops.load()
    # With no GPU, the CPU's ops are worth having where the others can't be had at once.
    if _is_built(cpu_ops):
        return cpu_ops.load()
    try:
        return ops.load()
    except ToolchainError:
        return cpu_ops.load()


def _is_built(spec: Spec) -> bool:
    return spec.find().route != "compile"
