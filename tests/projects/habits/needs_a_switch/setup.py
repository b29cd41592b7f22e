import os

from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

sources = ["module.cpp"]
if os.getenv("FORCE_CUDA", "0") == "1":
    sources.append("kernel.cu")

setup(
    name="pkg",
    packages=["pkg"],
    ext_modules=[CUDAExtension("pkg._C", sources)],
    cmdclass={"build_ext": BuildExtension},
)
