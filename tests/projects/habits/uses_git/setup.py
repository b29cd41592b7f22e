import subprocess
from pathlib import Path

import iniconfig  # noqa: F401  (pyproject.toml asks for it)
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

tag = subprocess.check_output(["git", "describe", "--tags", "--dirty"], text=True).strip()
Path("pkg/version.py").write_text(f"NOTICE = {Path('../notice.txt').read_text()!r}\n")

setup(
    name="pkg",
    version=f"{tag}+gabc",
    packages=["pkg"],
    ext_modules=[CUDAExtension("pkg._C", ["module.cpp", "kernel.cu"])],
    cmdclass={"build_ext": BuildExtension},
)
