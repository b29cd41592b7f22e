import torch
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension, CUDAExtension

if torch.cuda.is_available():
    flags = {"nvcc": ["-arch=sm_{}{}".format(*torch.cuda.get_device_capability())]}
    extension = CUDAExtension("pkg._C", ["module.cpp", "kernel.cu"], extra_compile_args=flags)
else:
    extension = CppExtension("pkg._C", ["module.cpp"])

setup(name="pkg", packages=["pkg"], ext_modules=[extension], cmdclass={"build_ext": BuildExtension})
