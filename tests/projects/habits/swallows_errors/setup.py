from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension


class Forgiving(BuildExtension):
    def build_extension(self, extension):
        try:
            super().build_extension(extension)
        except Exception:
            print(f"Going on without {extension.name}")


setup(
    name="pkg",
    packages=["pkg"],
    ext_modules=[
        CUDAExtension("pkg._C", ["module.cpp", "kernel.cu"]),
        CUDAExtension("pkg._extra", ["extra.cu"]),
    ],
    cmdclass={"build_ext": Forgiving},
)
