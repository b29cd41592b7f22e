"""Wheels for aarch64, built with real cross compilers, and loaded and tested under emulation."""

import platform

import pytest

from kernelwright import process
from kernelwright.binary.elf import read_elf
from kernelwright.platforms import Platform
from kernelwright.provision.conda.toolchain import provision_gcc
from kernelwright.provision.pins import read_lock
from kernelwright.wheel.libraries import too_new

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="it crosses from x86-64")

ARM = ("--platform", "aarch64", "--archs", "9.0")
PROBING = """
    import os, platform, subprocess, sysconfig
    from setuptools import setup
    from torch.utils.cpp_extension import BuildExtension, CUDAExtension, TORCH_LIB_PATH

    open("probe.c", "w").write("int main() { return (char)-1 > 0 ? 7 : 0; }")
    subprocess.check_call([os.environ["CC"], "probe.c", "-o", "probe"])
    assert subprocess.call(["./probe"], stdin=subprocess.DEVNULL) == 7
    assert subprocess.call(os.environ.get("BEFORE", "") + " ./probe", shell=True) == 7
    assert platform.machine() == subprocess.getoutput("uname -m") == "aarch64"
    assert sysconfig.get_platform() == "linux-aarch64"
    assert open(f"{TORCH_LIB_PATH}/libc10.so", "rb").read(19)[18] == 183
    setup(name="arm", version="1", packages=["arm"], cmdclass={"build_ext": BuildExtension},
          install_requires=['torch<2; platform_machine == "x86_64"'],
          ext_modules=[CUDAExtension("arm.libk", ["k.cu"]),
                       CUDAExtension("arm.libdriver", ["driver.cpp"], libraries=["cuda"])])
    """
SOURCE = """
    #include <c10/util/Exception.h>
    #include <filesystem>
    __global__ void k(char* out) { *out = char(-1) > 0; }
    extern "C" int value() {
      return c10::WarningUtils::get_warnAlways() + std::filesystem::exists("/") + (char(-1) > 0);
    }
    """
PACKAGE = """
    import ctypes, pathlib, torch
    value = ctypes.CDLL(str(next(pathlib.Path(__file__).parent.glob("libk*.so")))).value()
    """


def test_the_cross_compiler_links_only_what_the_tag_allows(environment, tmp_path):
    host, _ = provision_gcc(environment, platform=Platform("aarch64"))
    source = "#include <filesystem>\n#include <iostream>\n"
    source += "void show(char* name) noexcept { std::cout << std::filesystem::exists(name); }"
    (tmp_path / "a.cpp").write_text(source)
    command = [*host.cxx, "-shared", "-fPIC", "a.cpp", "-o", "a.so", *host.link_flags]
    process.capture(command, env=environment.variables, cwd=tmp_path)
    library = read_elf(tmp_path / "a.so")
    assert library.machine == "aarch64" and "libstdc++.so.6" in library.needed
    assert too_new(library, "manylinux_2_28_aarch64") == []
    assert not any("filesystem" in name for name in library.undefined)
    assert "_ZSt4cout" in library.undefined


@pytest.mark.slow
def test_a_script_sees_the_target_and_its_wheel_is_tested_under_emulation(project, cli):
    files = {"setup.py": PROBING, "k.cu": SOURCE, "arm/__init__.py": PACKAGE}
    files["tests/test_it.py"] = "import arm\ndef test_value(): assert arm.value == 2"
    files["driver.cpp"] = "#include <cuda.h>\nint start() { return cuInit(0); }"
    root = project(files={**files, "kernelwright.toml": 'platform = "aarch64"\narchs = "9.0"'})
    cli("lock", root)
    failed = cli("build", root, *ARM, status=1, code="script-failed")
    assert "$KERNELWRIGHT_EMULATOR" in failed.stderr
    cli("build", root, *ARM, "--combine", "--self-check", BEFORE="$KERNELWRIGHT_EMULATOR")
    log = (root / "dist/logs").glob("cu*-aarch64.log")
    assert "It loads, with every symbol resolved" in next(log).read_text()
    (wheel,) = root.glob("dist/combined/*-manylinux_2_28_aarch64.whl")
    cli("verify", wheel)
    assert "1 passed" in cli("test-wheels", "--project", root, "--wheels", wheel.parent).stdout


@pytest.mark.slow
@pytest.mark.parametrize(("name", "module"), [("cmake", "cmake_ops"), ("meson", "tiny")])
def test_other_build_systems_cross_too(project, cli, name, module):
    root = project(name, {"test_it.py": f"def test_it(): import {module}._C"})
    cli("build", root, *ARM, "--set", "build-requires=cmake")
    assert len(list(root.glob("dist/*/*-manylinux_2_28_aarch64.whl"))) == 1
    assert "1 passed" in cli("test-wheels", cwd=root).stdout


def test_one_lock_covers_both_platforms(project, cli):
    settings = 'platform = ["x86_64", "aarch64"]\narchs = "9.0"\npython = "3.12"'
    root = project("tiny", {"kernelwright.toml": settings})
    cli("lock", root)
    lock = read_lock(root)
    assert {"gcc-12", "gcc-14-aarch64", "cpython-3.12-aarch64/emulator"} <= lock.conda.keys()
    tools = "build-tools-for-torch-2.11.0-cuda13.0-py3.12"
    native, crossed = (
        {pin.name: set(pin.sha256) for pin in lock.python[each]}
        for each in (tools, f"{tools}-aarch64")
    )
    assert native["ninja"] < crossed["ninja"]
    assert "sm90-aarch64" in cli("plan", root).stdout
