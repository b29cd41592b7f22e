"""What is said about failed links, wheels without kernels and -lineinfo, with the real tools."""

import sys
import zipfile
from types import SimpleNamespace

import pytest

from kernelwright import process
from kernelwright.builder.diagnosis import compile_error
from kernelwright.errors import WrongWheelError
from kernelwright.pipeline.absent_kernels import require_kernels
from kernelwright.project.checkout.snapshot import Snapshot

NVCC = ("nvcc", "-c", "-arch=sm_80", "-Xcompiler=-fPIC")


class Build:
    """Several commands that share one journal, as those of a cell do."""

    def __init__(self, launcher, files):
        self.each, self.files = launcher, files
        for name, text in files.items():
            (launcher.project / name).write_text(text)
        launcher.journal.start()
        launcher.journal.start = lambda: None
        self.run = launcher.run

    def link_error(self, *arguments):
        self.run("g++", "-shared", *arguments, "-o", "_C.so", status=1)
        error = compile_error(self.each.last, str(self.each.project), self.each.journal)
        assert error.code == "link-failed"
        return error

    def require_kernels(self, *members):
        project = self.each.project
        with zipfile.ZipFile(wheel := project / "demo-1.0-py3-none-any.whl", "w") as archive:
            archive.writestr("demo-1.0.dist-info/METADATA", "Name: demo\nVersion: 1.0\n")
            archive.writestr("demo-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
            for name in members:
                archive.write(project / name, f"demo/{name}")
        snapshot = Snapshot(project, project, tuple(self.files), (".",), "")
        space = SimpleNamespace(journal=self.each.journal, project=project)
        require_kernels(wheel, space, snapshot)

    def refusal(self, *members):
        with pytest.raises(WrongWheelError) as caught:
            self.require_kernels(*members)
        assert caught.value.code == "no-kernels"
        return str(caught.value)


def test_a_kernel_template_of_another_file_names_the_source_and_a_cure_that_works(launcher):
    files = {
        "kernel.cu": "template <class T> __global__ void twice(T* x) { *x *= 2; }\n"
        "template __global__ void twice<float>(float*);\n",
        "use.cu": "template <class T> __global__ void twice(T* x);\n"
        'extern "C" void run(float* x) { twice<float><<<1, 1>>>(x); }\n',
    }
    build, cure = Build(launcher(), files), "-static-global-template-stub=false"
    for source in files:
        build.run(*NVCC, source)
    error = build.link_error("kernel.o", "use.o")
    assert "\nuse.cu: in function `run'" in error.message
    assert "twice<float>" in error.message and "host.cpp" not in error.message
    assert cure in error.advice

    for source in files:
        build.run(*NVCC, cure, source)
    build.run("g++", "-shared", "kernel.o", "use.o", "-o", "_C.so")


def test_flto_on_two_cuda_sources(launcher):
    build = Build(launcher(), {f"{name}.cu": f"__global__ void {name}() {{}}" for name in "ab"})
    for source in build.files:
        build.run(*NVCC, "-Xcompiler=-flto", source)
    error = build.link_error("-flto", "a.o", "b.o")
    assert "`fatbinData' is already defined" in error.message
    assert 'drop-flags = ["-flto"]' in error.advice


def test_a_library_over_2_gib(launcher):
    # Zeroed data lies as far from the code as device code would, and takes no disk.
    big = "static char {0}[3u << 29]; char* get_{0}() {{ return {0}; }}"
    build = Build(launcher(), {f"{name}.c": big.format(name) for name in "abc"})
    for source in build.files:
        build.run("gcc", "-c", "-fPIC", source)
    error = build.link_error("a.o", "b.o", "c.o")
    assert "c.c: in function `get_c'" in error.message
    assert "relocation truncated to fit" in error.message
    assert "over 2 GiB" in error.advice


def test_each_cause_of_a_wheel_without_kernels(launcher):
    build = Build(launcher(), {"ops.py": ""})
    assert "pure Python package" in build.refusal("ops.py")

    build = Build(build.each, {"host.c": "int host;"})
    build.run("gcc", "-shared", "-fPIC", "host.c", "-o", "host.so")
    said = build.refusal("host.so")
    assert "no .cu file" in said and "device-code = false" in said and "FORCE_CUDA" not in said

    guarded = "#ifdef WANTED\n__global__ void k() {}\n#endif\n"
    build = Build(build.each, {"k.cu": guarded})
    assert "did not compile k.cu" in build.refusal("host.so")
    assert "at run time, set device-code = false" in build.refusal("host.so", "k.cu")

    build.run(*NVCC, "k.cu")
    build.run("g++", "-shared", "k.o", "-o", "empty.so")
    assert "compiled k.cu, but no library got a kernel" in build.refusal("empty.so")

    build.run(*NVCC, "-DWANTED", "k.cu")
    build.run("g++", "-shared", "k.o", "-o", "libk.so")
    said = build.refusal()
    assert "made libk.so, but did not package it" in said and "FORCE_CUDA" not in said
    build.require_kernels("libk.so")


@pytest.mark.slow
def test_a_noxfiles_summary_names_the_cost_of_lineinfo(project, environment):
    kernels = "\n".join(
        f"__global__ void k{n}(float* x) {{ x[threadIdx.x] *= {n}.5f; }}" for n in range(600)
    )
    script = (
        "from kernelwright import SharedLibrary, setup\n"
        'flags = {"nvcc": ["-lineinfo"]}\n'
        'library = SharedLibrary("tiny_ops.libtiny", ["csrc/*.cu"], extra_compile_args=flags)\n'
        'setup(name="tiny-ops", version="1.0", packages=["tiny_ops"], ext_modules=[library])\n'
    )
    files = {
        "csrc/kernel.cu": kernels,
        "setup.py": script,
        "kernelwright.toml": 'archs = "8.0"\n',
        "noxfile.py": "import kernelwright.sessions\nkernelwright.sessions.register()\n",
    }
    command = [sys.executable, "-m", "nox", "-s", "build"]
    done = process.capture(command, env=environment.variables, cwd=project("tiny", files))
    hint = done.stdout.partition("Hint for ")[2]
    assert "% of the device code" in hint
    assert 'drop-flags = ["-lineinfo"]' in hint
