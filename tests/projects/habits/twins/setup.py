from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension, CUDAExtension

relocatable = {"nvcc": ["-rdc=true"]}

setup(
    name="pkg",
    packages=["pkg"],
    ext_modules=[
        CppExtension("pkg._cpu", ["register.cpp"]),
        CUDAExtension("pkg._cuda", ["register.cpp", "kernel.cu"], extra_compile_args=relocatable),
    ],
    cmdclass={"build_ext": BuildExtension.with_options(no_python_abi_suffix=True)},
)
