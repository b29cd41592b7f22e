"""Kernels that are declared once, and then come prebuilt or are compiled on first use.

What a warm load imports (spec, routes, sources, stamp, fit, machine, torch_style) uses only the
lightest parts of the standard library: no typing, re, json, pathlib or dataclasses.
"""

from kernelwright.jit.routes import Found
from kernelwright.jit.spec import Family, Kernels, Spec
from kernelwright.jit.torch_style import load, load_inline

__all__ = ["Family", "Found", "Kernels", "Spec", "load", "load_inline"]
