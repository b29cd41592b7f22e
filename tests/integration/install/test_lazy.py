"""`install --lazy` compiles a source's kernels when one is first named to CUDA.

Without a GPU every call then fails in CUDA. With one, and its toolkit, the results are checked too.
"""

import functools
import importlib.util
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from kernelwright.devices import find_gpus
from kernelwright.environment import Environment
from kernelwright.launcher.lazy import deferring
from kernelwright.provision import home

from .conftest import User

HAS_GPU = bool(find_gpus(Environment.current()).devices and shutil.which("nvcc"))
COMPILING = re.compile(r"Compiling the kernels of (\w+)\.cu")

#: Each becomes a source of its own, which must leave 7 in `*out`.
WAYS = {
    "launch": "fill<7><<<1, 1>>>(out);",
    "attribute": """
        if (cudaFuncSetAttribute(fill<7>, cudaFuncAttributeMaxDynamicSharedMemorySize, 65536))
            return;
        fill<7><<<1, 1, 65536>>>(out);""",
    "occupancy": """
        int blocks = 0;
        cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, fill<7>, 32, 0);
        if (blocks) fill<7><<<1, 1>>>(out);""",
    "by_address": "void* words[] = {&out}; cudaLaunchKernel((void*)fill<7>, 1, 1, words, 0, 0);",
    "extended": """
        cudaLaunchConfig_t config = {1, 1};
        cudaLaunchKernelEx(&config, fill<7>, out);""",
    "symbol": """
        int five = 5;
        cudaMemcpyToSymbol(added, &five, sizeof five);
        fill<2><<<1, 1>>>(out);""",
    "capture": """
        cudaStream_t stream = 0; cudaGraph_t graph = 0; cudaGraphExec_t ready = 0;
        cudaStreamCreate(&stream);
        cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
        fill<7><<<1, 1, 0, stream>>>(out);
        cudaStreamEndCapture(stream, &graph);
        cudaGraphInstantiate(&ready, graph, 0);
        cudaGraphLaunch(ready, stream);""",
    "node": """
        cudaGraph_t graph = 0; cudaGraphNode_t node; cudaGraphExec_t ready = 0;
        void* words[] = {&out};
        cudaKernelNodeParams parameters = {(void*)fill<7>, 1, 1, 0, words};
        cudaGraphCreate(&graph, 0);
        cudaGraphAddKernelNode(&node, graph, nullptr, 0, &parameters);
        cudaGraphInstantiate(&ready, graph, 0);
        cudaGraphLaunch(ready, 0);""",
}
SOURCE = """
static __device__ int added;
template <int N> static __global__ void fill(int* out) { *out = N + added; }
void %s(int* out) { %s }
"""
OTHERS = {
    "first.cu": "template <int N> __global__ void twin(int* out) { *out = N; }\n"
    "void first(int* out) { twin<7><<<1, 1>>>(out); }",
    "second.cu": "template <int N> __global__ void twin(int* out) { *out = N; }\n"
    "__global__ void one_more(int* out) { *out += 1; }\n"
    "void second(int* out) { twin<7><<<1, 1>>>(out); one_more<<<1, 1>>>(out); }",
    "managed.cu": "__managed__ int seven = 7;\n__global__ void copy(int* out) { *out = seven; }\n"
    "void managed(int* out) { copy<<<1, 1>>>(out); }",
    "broken.cu": '__global__ void bad() { asm("no.such.instruction;"); }\n'
    "void broken(int*) { bad<<<1, 1>>>(); }",
}
NAMES = [*WAYS, *(Path(each).stem for each in OTHERS)]
MODULE = """
#include <Python.h>
#include <cuda_runtime.h>
#include <stdexcept>
#include <string>
%s
static PyObject* call(PyObject*, PyObject* argument) {
  std::string name = PyUnicode_AsUTF8(argument);
  int *out = nullptr, result = -1;
  cudaMalloc(&out, sizeof result);
  cudaMemset(out, 0, sizeof result);
  try { %s } catch (const std::exception& error) {
    return PyErr_Format(PyExc_RuntimeError, "%%s", error.what());
  }
  cudaDeviceSynchronize();
  cudaMemcpy(&result, out, sizeof result, cudaMemcpyDeviceToHost);
  return PyLong_FromLong(result);
}
static PyMethodDef methods[] = {{"call", call, METH_O}, {}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "ways", nullptr, -1, methods};
PyMODINIT_FUNC PyInit_ways() { return PyModule_Create(&module); }
"""
SCRIPT = """
from glob import glob
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension
setup(name="ways", version="1.0", cmdclass={"build_ext": BuildExtension},
      ext_modules=[CUDAExtension("ways", ["module.cpp", *sorted(glob("*.cu"))])])
"""


def write_project(root, names):
    root.mkdir(exist_ok=True)
    sources = {f"{name}.cu": SOURCE % (name, code) for name, code in WAYS.items()} | OTHERS
    for name in names:
        (root / f"{name}.cu").write_text(sources[f"{name}.cu"])
    declared = "".join(f"void {name}(int*);\n" for name in names)
    calls = "".join(f'if (name == "{name}") {name}(out);\n' for name in names)
    (root / "module.cpp").write_text(MODULE % (declared, calls))
    (root / "setup.py").write_text(SCRIPT)
    return root


@pytest.fixture
def user(tmp_path, request, cli):
    cli = functools.partial(cli, KERNELWRIGHT_CACHE_DIR=tmp_path / "cache")
    if not HAS_GPU:
        return User(tmp_path / "env", request.getfixturevalue("torch_env").torch.site_dir, cli)
    user = User(tmp_path / "env", Path(importlib.util.find_spec("torch").origin).parents[1], cli)
    user.install = functools.partial(cli, "install", "--into", user.prefix, "--system")
    return user


def start(user, *names):
    script = "import sys, torch, ways; print(*map(ways.call, sys.argv[1:]))"
    command = [user.prefix / "bin/python", "-c", script, *names]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def compiled_by(child, *results):
    printed, said = child.communicate()
    assert child.returncode == 0, said
    assert list(map(int, printed.split())) == [each if HAS_GPU else -1 for each in results]
    return COMPILING.findall(said)


def test_each_source_is_compiled_once_at_its_first_call(user, tmp_path, cli):
    said = user.install(write_project(tmp_path / "ways", NAMES), "--lazy").stdout
    assert "managed.cu was compiled at once" in said
    assert said.count("Installing what compiles kernels") <= 1
    assert compiled_by(start(user, *WAYS, "managed"), *[7] * (len(WAYS) + 1)) == list(WAYS)
    assert compiled_by(start(user, *WAYS), *[7] * len(WAYS)) == []

    ranks = [start(user, "second", "first") for _ in range(3)]
    assert sorted(name for each in ranks for name in compiled_by(each, 8, 7)) == ["first", "second"]

    error = start(user, "broken").communicate()[1]
    assert re.search(r"RuntimeError: .*broken\.cu.*without --lazy.*\n.*ptxas", error), error

    shutil.rmtree(tmp_path / "ways")
    shutil.rmtree(tmp_path / "cache")
    assert compiled_by(start(user, "launch"), 7) == ["launch"]

    (library,) = user.site.glob("ways*.so")
    assert "install --lazy" in cli("verify", library, status=1).stdout


def test_the_same_command_without_lazy_finishes_the_rest(user, tmp_path):
    listed = tmp_path / "requirements.txt"
    listed.write_text(f"ways @ {write_project(tmp_path / 'ways', ['launch', 'node']).as_uri()}")
    user.install("-r", listed, "--lazy")
    assert compiled_by(start(user, "launch"), 7) == ["launch"]
    homes = Environment.current().home
    assert not list(homes.glob("installs/ways-*/*.whl"))
    needed = [each for each in homes.glob("*/*.needed-by/*") if tmp_path in each.resolve().parents]
    installs = [each.parent.with_suffix("") for each in needed]
    assert len(installs) == (1 if HAS_GPU else 2)
    assert not any(map(home._remove_install, installs))

    commands = user.install("-r", listed, "-v").stdout
    assert re.findall(r"/cicc .*?(\w+)\.cu", commands) == ["node"]
    assert compiled_by(start(user, "launch", "node"), 7, 7) == []
    assert not any(map(Path.exists, needed))
    shutil.rmtree(next(homes.glob("installs/ways-*/*.whl")).parent)


@pytest.mark.parametrize("tools", ["toolchain", "toolchain_12"])
def test_every_call_of_the_runtime_that_names_a_kernel_is_wrapped(tools, request):
    header = request.getfixturevalue(tools).toolkit.include_dirs[0] / "cuda_runtime_api.h"
    wrapped = dict(re.findall(r"^WRAP\((\w+), (.*)\)$", deferring._RUNTIME.read_text(), re.M))
    calls = re.findall(r"^ *extern .*CUDARTAPI (cuda\w+)\(([^;]*)\);", header.read_text(), re.M)
    checked = 0
    for name, parameters in calls:
        for letter, parameter in zip("abcdefghij", parameters.split(","), strict=False):
            if re.search(r"const void ?\* ?(func|symbol|entry)", parameter):
                assert wrapped.get(name) == f"Named({letter})"
                checked += 1
    assert checked > 25


def test_a_missing_toolkit_is_an_error_that_gives_the_cure(launcher, tmp_path):
    from kernelwright.launcher.lazy.job import command_for

    package = str(Path(deferring.__file__).parents[3])
    each = launcher(lazy_command=command_for(sys.executable, package, str(tmp_path / "cache")))
    toolkit = shutil.copytree(each.toolkit.root, tmp_path / "toolkit", symlinks=True)
    each.settings = each.settings._replace(nvcc=str(toolkit / "bin/nvcc"))
    main = "int main() { try { k<<<1, 1>>>(); } catch (std::exception& e) { puts(e.what()); } }"
    source = f"#include <cstdio>\n#include <exception>\n__global__ void k() {{}}\n{main}"
    (each.project / "k.cu").write_text(source)
    each.run("nvcc", "-c", "k.cu", "-arch=sm_90")
    folders = [f"-L{folder}" for folder in each.toolkit.library_dirs]
    each.run("g++", "k.o", *folders, "-lcudart_static", "-ldl", "-lrt", "-o", "k")
    shutil.rmtree(toolkit)
    said = subprocess.check_output(each.project / "k", text=True)
    assert "without --lazy" in said
    assert "is gone" in said
