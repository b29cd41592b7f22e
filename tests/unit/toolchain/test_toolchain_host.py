import pytest

from kernelwright.environment import Environment
from kernelwright.errors import InputError, ToolchainError
from kernelwright.files import write_atomically
from kernelwright.toolchain.host import find_host_compiler, probe_compile
from kernelwright.toolchain.toolkit import Toolkit

GCC = r"printf '#define __GNUC__ 12\n#define __GNUC_MINOR__ 4\n#define __GNUC_PATCHLEVEL__ 0\n'"


def script(path, body):
    write_atomically(path, f"#!/bin/sh\n{body}\n", executable=True)
    return path


@pytest.fixture
def env_with(tmp_path):
    for name in ("ccache", "gcc-12", "g++-12", "cc", "c++"):
        script(tmp_path / name, GCC)
    base = {"PATH": str(tmp_path), "KERNELWRIGHT_HOME": str(tmp_path / "home")}
    return lambda **variables: Environment(base | variables)


def test_a_wrapped_cc_gives_the_same_cxx_and_a_bare_ccbin(tmp_path, env_with):
    host = find_host_compiler(env_with(CC="ccache gcc-12 -m64"))
    assert host.cxx == (str(tmp_path / "ccache"), str(tmp_path / "g++-12"), "-m64")
    assert (host.ccbin, host.version) == (tmp_path / "g++-12", "GCC 12.4.0")


def test_the_default_comes_from_path(tmp_path, env_with, refused):
    host = find_host_compiler(env_with())
    assert (host.cc, host.cxx) == ((str(tmp_path / "cc"),), (str(tmp_path / "c++"),))
    with refused(ToolchainError, "no-compiler", "CXX"):
        find_host_compiler(env_with(PATH=str(tmp_path / "empty")))


@pytest.mark.parametrize("value", ["g++-99", "ccache g++-99", "'c++", "''"])
def test_a_wrong_cxx_is_named(env_with, value, refused):
    with refused(InputError, "bad-variable", "CXX="):
        find_host_compiler(env_with(CXX=value))


@pytest.mark.parametrize(
    ("output", "cure"),
    [
        ("error: unsupported GNU version! gcc versions later than 13 are", "GCC 13 or older"),
        ("mathcalls.h(79): error: exception specification is incompatible", "glibc is newer"),
        ("fatal error: cuda_runtime.h: No such file or directory", "incomplete"),
    ],
)
def test_a_failed_probe_gives_the_error_and_its_cure(tmp_path, env_with, output, cure, refused):
    nvcc = script(tmp_path / "nvcc", f"echo '{output}' >&2; exit 1")
    toolkit = Toolkit(tmp_path, nvcc, "12.4.131", (), (), (), "PATH")
    for _ in range(2):  # a failure is never remembered as a pass
        with refused(ToolchainError, "toolchain-broken", cure) as caught:
            probe_compile(toolkit, find_host_compiler(env_with()), env_with())
        assert output in caught.value.message


def test_a_passed_probe_is_remembered_for_that_compiler(tmp_path, env_with):
    nvcc = script(tmp_path / "nvcc", f"echo run >> {tmp_path}/runs")
    toolkit = Toolkit(tmp_path, nvcc, "13.0.88", (), (), (), "PATH")
    for cxx in ("c++", "c++", "g++-12"):
        probe_compile(toolkit, find_host_compiler(env_with(CXX=cxx)), env_with())
    assert (tmp_path / "runs").read_text().split() == ["run", "run"]
