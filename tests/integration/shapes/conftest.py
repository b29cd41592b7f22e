"""A user's machine, on which setup.py runs outside any cell."""

import copy
import shutil
from pathlib import Path

import pytest

import kernelwright
from kernelwright import process
from kernelwright.binary.fatbin import read_fatbins

CALL = """
import ctypes, sys
function = getattr(ctypes.CDLL(sys.argv[1]), sys.argv[2])
function.restype = getattr(ctypes, sys.argv[3])
result = function(*map(int, sys.argv[4:]))
print(result.decode() if isinstance(result, bytes) else result, end="")
"""


class Machine:
    """A user's machine, on which a toolkit, a compiler and torch are installed."""

    def __init__(self, environment, toolchain, torch_env, folder):
        self.python = torch_env.python
        (folder / "kernelwright").symlink_to(Path(kernelwright.__file__).parent)
        self.variables = {
            **environment.variables,
            "PYTHONPATH": str(folder),
            "PATH": f"{toolchain.host.bin_dir}:{environment.variables['PATH']}",
            "CUDA_HOME": str(toolchain.toolkit.root),
            "CC": process.show(toolchain.host.cc),
            "CXX": process.show(toolchain.host.cxx),
            "TORCH_CUDA_ARCH_LIST": "9.0",
        }

    def run(self, root, *arguments, fails=False, **variables):
        env = {**self.variables, **{name: str(value) for name, value in variables.items()}}
        done = process.capture([self.python, *arguments], env=env, cwd=root, check=False)
        assert bool(done.status) == fails, done.output
        assert "Traceback" not in done.output, done.output
        return done.output

    def setting(self, **variables):
        other = copy.copy(self)
        other.variables = {**self.variables, **variables}
        return other

    def build(self, root, **options):
        return self.run(root, "setup.py", "build_ext", "--inplace", **options)

    def hook(self, root, name, **options):
        """Calls one hook of our backend, and returns the file that it wrote and its output."""
        shutil.rmtree(root / "out", ignore_errors=True)
        script = f"import kernelwright.backend as backend; backend.{name}('out')"
        output = self.run(root, "-c", script, **options)
        (file,) = (root / "out").iterdir()
        return file, output

    def call(self, library, function, *arguments, returns="c_int"):
        text = self.run("/", "-c", CALL, library, function, returns, *map(str, arguments))
        return int(text) if returns == "c_int" else text

    def facts(self, library):
        pairs = (
            line.split("=") for line in self.call(library, "facts", returns="c_char_p").split()
        )
        return {name: value for name, value in pairs if name != value}

    @staticmethod
    def archs_of_kernels(library):
        """By the kernel's mangled name."""
        fatbins = [each for each in read_fatbins(library) if not each.relocatable]
        return {
            name: str(it.archs) for it in fatbins for image in it.images for name in image.kernels()
        }


@pytest.fixture(scope="session")
def machine(environment, toolchain, torch_env, tmp_path_factory):
    return Machine(environment, toolchain, torch_env, tmp_path_factory.mktemp("installed"))


@pytest.fixture
def declaring():
    """The files of a project with these extensions. The keyword k_cu stands for k.cu."""
    return _declaring


def _declaring(extensions, **files):
    names = "CUTLASS_FMHA, CUTLASS_UTIL, MEM_EFF_ATTENTION, CUDAExtension, Feature, SharedLibrary"
    script = f"from kernelwright import {names}, setup\n"
    script += f"setup(name='tiny', version='1.0', py_modules=[], ext_modules=[{extensions}])\n"
    return {"setup.py": script, **{name.replace("_", "."): text for name, text in files.items()}}
