from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

# The letters "arch" in a flag make torch leave out its own arch flags.
flags = {"cxx": ["-std=c++17"], "nvcc": ["-std=c++17", "-I/research/include"]}
sources = ["module.cpp", "kernel.cpp", "kernel.cu"]

setup(
    name="pkg",
    packages=["pkg"],
    ext_modules=[CUDAExtension("pkg._C", sources, extra_compile_args=flags)],
    cmdclass={"build_ext": BuildExtension.with_options(use_ninja=False)},
)
