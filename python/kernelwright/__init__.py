"""Build PyTorch CUDA extensions into wheels that are known to run."""

from __future__ import annotations

__version__ = "0.2.0"
__all__ = [
    "CUTLASS",
    "CUTLASS_FMHA",
    "CUTLASS_UTIL",
    "MEM_EFF_ATTENTION",
    "BuildExtension",
    "CUDAExtension",
    "CppExtension",
    "Dependency",
    "Feature",
    "MakeLibrary",
    "Pybind11Extension",
    "SharedLibrary",
    "Sources",
    "setup",
]

TYPE_CHECKING = False  # importing typing would slow every start of the launcher
if TYPE_CHECKING:
    from kernelwright.extension import (
        CUTLASS,
        CUTLASS_FMHA,
        CUTLASS_UTIL,
        MEM_EFF_ATTENTION,
        BuildExtension,
        CppExtension,
        CUDAExtension,
        Dependency,
        Feature,
        MakeLibrary,
        Pybind11Extension,
        SharedLibrary,
        Sources,
        setup,
    )
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import importlib

        return getattr(importlib.import_module("kernelwright.extension"), name)
