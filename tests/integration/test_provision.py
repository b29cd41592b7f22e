import re
import sys
import zipfile

import pytest

from kernelwright import process
from kernelwright.arch.sets import Arch, ArchSet
from kernelwright.cell import Cell, TorchSource
from kernelwright.environment import Environment
from kernelwright.errors import ProvisionError
from kernelwright.files import write_atomically
from kernelwright.provision.conda.toolchain import provision_toolchain
from kernelwright.provision.downloads import missing_downloads
from kernelwright.provision.pins import UNLOCKED
from kernelwright.provision.python_env import provision_python_env, provision_wheel_tools
from kernelwright.reporting import reporting_to
from kernelwright.toolchain.host import probe_compile
from kernelwright.toolchain.toolkit import find_toolkits, nvcc_archs
from kernelwright.toolchain.view import toolkit_view
from kernelwright.versions import Release, known_torches

PYTHON = Release(*sys.version_info[:2])
CUDA = Release(13, 0)
NO_PROGRAMS = {"PATH": "/nonexistent"}
MANYLINUX_2_28 = {"GLIBC": (2, 28), "GLIBCXX": (3, 4, 24), "CXXABI": (1, 3, 11), "GCC": (7, 0, 0)}
SOURCE = """
#include <cuda/std/array>
#include <filesystem>
#include <stdexcept>
__global__ void kernel(float* x) { *x = 1; }
extern "C" int answer() {
  try { throw std::runtime_error(std::filesystem::path("/a/42").filename()); }
  catch (const std::exception& error) { return std::stoi(error.what()); }
}
"""


def run(*command, cwd=None):
    return process.capture(command, env=NO_PROGRAMS, cwd=cwd).stdout


def changed(environment, **variables):
    return Environment({**environment.variables, **{k: str(v) for k, v in variables.items()}})


def assert_builds_a_portable_library(toolchain, folder):
    toolkit, host, _ = toolchain
    (folder / "k.cu").write_text(SOURCE)
    flags = ["-std=c++17", "-arch=sm_80", "-Xcompiler=-fPIC"]
    run(toolkit.nvcc, "-ccbin", host.ccbin, *flags, "-c", "k.cu", cwd=folder)
    runtime = [f"-L{toolkit.library_dirs[0]}", "-lcudart_static", "-lrt", "-ldl", "-lpthread"]
    library = folder / "k.so"
    run(*host.cxx, "-shared", folder / "k.o", "-o", library, *runtime, *host.link_flags)
    listing = run(host.bin_dir / "readelf", "-d", "-V", library)
    assert not re.search("RPATH|RUNPATH", listing)
    needs = re.findall(r"Name: ([A-Z]+)_([\d.]+)", listing)
    assert "GLIBCXX" in dict(needs)
    for family, version in needs:
        assert tuple(map(int, version.split("."))) <= MANYLINUX_2_28[family]
    assert "sm_80" in run(toolkit.root / "bin/cuobjdump", "-lelf", library)
    call = "import ctypes, sys; print(ctypes.CDLL(sys.argv[1]).answer())"
    assert run(sys.executable, "-c", call, library) == "42\n"


def fake_wheel(folder, name, version, files, requires=()):
    info = f"{name}-{version}.dist-info"
    metadata = [f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}"]
    path = folder / f"{name}-{version}-py3-none-any.whl"
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as wheel:
        for member, text in {
            f"{info}/METADATA": "\nRequires-Dist: ".join([*metadata, *requires]),
            f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any",
            f"{info}/RECORD": "",
            **files,
        }.items():
            wheel.writestr(member, text)
    return path


def fake_torch(folder):
    version = "__version__ = '2.99.0+cu128'\ncuda = '12.8'"
    files = {"torch/__init__.py": "", "torch/version.py": version}
    return fake_wheel(folder, "torch", "2.99.0+cu128", files)


@pytest.fixture
def fresh_home(environment, tmp_path):
    return changed(environment, KERNELWRIGHT_HOME=tmp_path / "a $b:'\"家,c")


@pytest.mark.parametrize("name", ["toolchain", "toolchain_12"])
def test_a_toolchain_needs_nothing_from_the_machine(request, name, tmp_path):
    assert_builds_a_portable_library(request.getfixturevalue(name), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("cuda", sorted({each.cuda for each in known_torches().values()}), ids=str)
def test_the_toolkit_of_every_known_torch_can_be_provisioned(cuda, environment, tmp_path):
    toolchain = provision_toolchain(cuda, environment)
    assert toolchain.toolkit.release == cuda
    assert_builds_a_portable_library(toolchain, tmp_path)


def test_a_toolchain_works_from_an_awkward_home_and_then_offline(fresh_home, tmp_path, refused):
    toolchain = provision_toolchain(CUDA, fresh_home)
    assert_builds_a_portable_library(toolchain, tmp_path)
    assert all(len(package.sha256) == 64 for package in toolchain.packages)
    offline = changed(fresh_home, KERNELWRIGHT_CONDA_CHANNEL=tmp_path / "nowhere")
    assert provision_toolchain(CUDA, offline) == toolchain
    with refused(ProvisionError, "download-failed", "nowhere", "KERNELWRIGHT_CONDA_CHANNEL"):
        provision_toolchain(Release(12, 8), offline)


def test_a_toolkit_that_does_not_exist_is_explained(environment, refused):
    with refused(ProvisionError, "no-fitting-package", "cuda-version=12.7"):
        provision_toolchain(Release(12, 7), environment)


def test_a_real_nvcc_is_found_behind_a_wrapper(toolchain, environment, tmp_path):
    script = f'#!/bin/sh\nexec {toolchain.toolkit.nvcc} -ccbin {toolchain.host.ccbin} "$@"'
    write_atomically(tmp_path / "nvcc", script, executable=True)
    found = find_toolkits(Environment({"PATH": str(tmp_path)}), [])[0]
    assert found.nvcc.samefile(toolchain.toolkit.nvcc)
    assert found.version == toolchain.toolkit.version
    archs = nvcc_archs(found, environment)
    assert Arch(9, 0) in archs and Arch(7, 0) not in archs
    probe_compile(found, toolchain.host, environment)


def test_a_view_serves_host_sources_that_use_the_math_libraries(toolchain, torch_env, tmp_path):
    view = toolkit_view(toolchain.toolkit, torch_env.site_dirs, tmp_path / "cuda")
    headers = ["cublas_v2.h", "cusparse.h", "cusolverDn.h", "curand.h", "cuda/std/array", "cuda.h"]
    (tmp_path / "a.cpp").write_text("".join(f"#include <{name}>\n" for name in headers))
    folders = [f"-I{view.root}/include", f"-L{view.root}/lib64", f"-L{view.root}/lib64/stubs"]
    libraries = ["-lcudart", "-lcublas", "-lcuda", "-lcudadevrt"]
    run(*toolchain.host.cxx, "-shared", "-fPIC", "a.cpp", *folders, *libraries, cwd=tmp_path)
    assert "release 13.0" in run(view.root / "bin/cuobjdump", "--version")


def test_a_requirement_never_brings_a_second_torch(fresh_home, tmp_path):
    source = TorchSource("2.99.0", wheel=fake_torch(tmp_path / "my wheels"))
    addon = fake_wheel(tmp_path, "addon", "1.0", {"addon.py": "import torch"}, ["torch<2.9"])
    requirements = ["torch", f"addon @ {addon.as_uri()}"]
    made = provision_python_env(PYTHON, source, Release(12, 8), requirements, fresh_home)
    script = "import addon, numpy, setuptools; print(addon.torch.__path__[0])"
    assert run(made.python, "-c", script).strip() == str(made.torch.root)
    assert {"addon==1.0", "torch==2.99.0+cu128"} <= set(made.packages)
    offline = changed(fresh_home, UV_OFFLINE=1, UV_NO_CACHE=1)
    again = provision_python_env(PYTHON, source, Release(12, 8), requirements, offline)
    assert again == made


def test_torch_comes_from_a_named_index_and_its_cuda_is_checked(fresh_home, tmp_path, refused):
    wheel = fake_torch(tmp_path / "index/torch")
    wheel.with_name("index.html").write_text(f'<a href="{wheel.name}">{wheel.name}</a>')
    source = TorchSource("2.99.0", index=(tmp_path / "index").as_uri())
    with refused(ProvisionError, "wrong-torch-build", "CUDA 12.8", "CUDA 13"):
        provision_python_env(PYTHON, source, CUDA, [], fresh_home)
    said = []
    with reporting_to(said.append):
        provision_python_env(PYTHON, source, Release(12, 9), [], fresh_home)
    assert "minor difference" in said[0]


def test_a_projects_uv_settings_do_not_leak(environment, tmp_path, monkeypatch):
    (tmp_path / "uv.toml").write_text("no-index = true")
    monkeypatch.chdir(tmp_path)
    inside = changed(environment, KERNELWRIGHT_HOME=tmp_path / "home", VIRTUAL_ENV=tmp_path)
    made = provision_python_env(PYTHON, None, CUDA, [], inside)
    assert made.torch is None
    assert run(made.prefix / "bin/ninja", "--version")


def test_downloads_are_listed_until_they_are_made(toolchain, torch_env, environment, tmp_path):
    cell = Cell(CUDA, TorchSource("2.11.0"), PYTHON, ArchSet.from_canonical("9.0"))
    listed = str(
        missing_downloads(
            [(cell, UNLOCKED, False)], changed(environment, KERNELWRIGHT_HOME=tmp_path)
        )
    )
    assert all(name in listed for name in ("CUDA 13.0", "GCC", "torch 2.11.0", "auditwheel"))
    assert not list(tmp_path.iterdir())
    assert "patchelf" in run(provision_wheel_tools(environment) / "patchelf", "--version")
    assert missing_downloads([(cell, UNLOCKED, False)], environment) == {}


def test_a_python_that_is_not_installed_comes_from_conda_forge(fresh_home, tmp_path):
    python = Release(3, 12 if PYTHON.minor == 13 else 13)
    bare = changed(fresh_home, PYENV_ROOT=tmp_path, UV_PYTHON_INSTALL_DIR=tmp_path, **NO_PROGRAMS)
    made = provision_python_env(python, None, CUDA, [], bare)
    assert run(made.python, "-V").startswith(f"Python {python}.")
    assert run(made.python, "-c", "import sys; print(sys.base_prefix)").startswith(str(bare.home))
