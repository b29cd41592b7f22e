"""The thin setup.py: a list of extensions, and the setuptools command that builds it."""

from kernelwright.extension.command import BuildExtension
from kernelwright.extension.declare import CppExtension, CUDAExtension
from kernelwright.extension.distribution import setup

__all__ = ["BuildExtension", "CUDAExtension", "CppExtension", "setup"]
