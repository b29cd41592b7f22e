"""Loads the compiled kernels, which register themselves as torch ops."""

from __future__ import annotations

import importlib
import importlib.util
from typing import Any

import torch

_MODULE = "kernelwright_ops._C"


def load_ops() -> Any:
    """The namespace of the ops. The binary links to torch's libraries, so torch comes first."""
    if importlib.util.find_spec(_MODULE) is None:
        raise ImportError(
            "This copy of kernelwright was installed without its compiled kernels.\n"
            "In a checkout, run `nox -s build` and install a wheel from dist/, or compile them "
            "with `KERNELWRIGHT_BUILD_NATIVE=1 pip install --no-build-isolation .`",
            name=_MODULE,
        )
    try:
        importlib.import_module(_MODULE)
    except ImportError as error:
        raise ImportError(
            f"The compiled kernels did not load under torch {torch.__version__}: {error}\n"
            "They need a CUDA build of torch 2.10 or later.",
            name=_MODULE,
        ) from error
    return torch.ops.kernelwright_ops
