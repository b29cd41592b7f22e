import shlex

import pytest

from kernelwright.builder.diagnosis import compile_error, script_error
from kernelwright.config.loading import read_outside
from kernelwright.errors import InputError
from kernelwright.files import write_atomically, write_json
from kernelwright.launcher.cache.sccache import refuse_broken_pair
from kernelwright.launcher.events import Compile
from kernelwright.launcher.journal import Journal
from kernelwright.launcher.shims import SETTINGS_NAME
from kernelwright.text import with_set_options


def explained(messages):
    return compile_error(Compile(["/p/k.cu"], "k.o", 1, messages), "/p")


def test_only_the_first_real_error_is_shown():
    error = explained(
        "/p/error.h(1): warning: unused\n"
        "/p/k.cu(3): error: first\n    code\n/p/k.cu(4): error: next"
    )
    assert error.message == "k.cu did not compile:\nk.cu(3): error: first\n    code"


@pytest.mark.parametrize(
    ("message", "cure"),
    [
        ("nvcc fatal   : Unsupported gpu architecture 'compute_70'", 'arch-flags = "override"'),
        ("all.h:4: error: #error C++20 or later compatible compiler is required", "cxx-std = 20"),
        ("k.cu:1:10: fatal error: cutlass/cutlass.h: No such file or directory", "build-requires"),
        ("k.cu:1:10: fatal error: THC/THC.h: No such file or directory", "torch 1.10"),
        ('k.cu(2): error: namespace "cub" has no member "Max"', "CUDA 12.9"),
        ('k.cu(2): error: identifier "FLT_MAX" is undefined', '["cfloat"]'),
        ('k.cu(2): error: namespace "thrust" has no member "sort"', '["thrust/sort.h"]'),
        ("k.cpp:2:1: error: 'uint32_t' does not name a type", '["cstdint"]'),
        ("k.cpp:2:6: error: \u2018uintptr_t\u2019 is not a member of \u2018std\u2019", "cstdint"),
        ("k.cpp:2:6: error: 'optional' in namespace 'std' does not name a", '["optional"]'),
        ("ld: cannot find -lnvrtc: No such file or directory", "libnvrtc was not found"),
    ],
)
def test_common_errors_come_with_their_cure(message, cure):
    assert cure in explained(message).advice


def test_a_setup_script_that_fails_is_told_by_its_last_exception():
    error = script_error(["Traceback:", "  x", "ModuleNotFoundError: No module named 'psutil'", ""])
    assert error.code == "script-failed" and "No module named 'psutil'" in error.message
    assert "build-requires" in error.advice


@pytest.mark.parametrize(
    "line",
    [
        "ninja: error: '{}/src/k.cu', needed by '/b/k.o', missing and no known rule to make it",
        "cc1plus: fatal error: src/k.cu: No such file or directory",
        "make: *** No rule to make target 'src/k.cu', needed by 'k.o'.  Stop.",
    ],
)
def test_a_source_that_an_sdist_lacks_is_named(tmp_path, line):
    (tmp_path / "PKG-INFO").touch()
    lines = [line.format(tmp_path), "RuntimeError: Error compiling objects for extension"]
    error = script_error(lines, str(tmp_path))
    assert error.code == "missing-source"
    assert " src/k.cu" in error.message and "git+URL" in error.advice


@pytest.mark.parametrize(
    ("header", "advice"),
    [
        ("cub/cub.cuh", "$CUDA_HOME/include/cccl"),
        ("stdio.h", "/usr/include, "),
        ("stdio.h", "--system"),
    ],
)
def test_a_header_that_is_elsewhere_is_located(tmp_path, header, advice):
    write_atomically(tmp_path / "cuda/include/cccl/cub/cub.cuh", "")
    write_json(tmp_path / SETTINGS_NAME, {"cuda_home": str(tmp_path / "cuda")})
    said = f"k.cpp:1:10: fatal error: {header}: No such file or directory"
    error = compile_error(Compile(["/p/k.cpp"], "k.o", 1, said), "/p", Journal(tmp_path))
    assert error.code == "header-not-searched" and advice in error.advice


@pytest.mark.parametrize(
    ("advice", "given"),
    [
        ("Too old. Set cxx-std = 17.", {"cxx-std": 17}),
        ('Or set arch-flags = "override".', {"arch-flags": "override"}),
        ('Set drop-flags = ["-flto"], or not.', {"drop-flags": ["-flto"]}),
        ("Then set device-code = false.", {"device-code": False}),
        ("List it under `build-requires`.", {"build-requires": "NAME"}),
        ("Set it under `env`.", {"env": {"NAME": "VALUE"}}),
    ],
)
def test_advice_as_an_option_is_one_that_the_command_takes(advice, given):
    words = shlex.split(with_set_options(advice))
    assert read_outside(None, [words[words.index("--set") + 1].rstrip(".,")]).of() == given


def test_sccache_is_refused_with_an_nvcc_that_it_misreads():
    refuse_broken_pair("sccache 0.16.0", "13.2.51")
    refuse_broken_pair("sccache 0.18.0", "13.3.1")
    with pytest.raises(InputError) as raised:
        refuse_broken_pair("sccache 0.16.0", "13.3.1")
    assert raised.value.code == "old-sccache"


def test_a_shim_that_met_a_full_disk_is_the_cause():
    lines = [
        "kernelwright: error: [Errno 28] No space left on device: 'a.so'",
        "error: command '/work/launcher/bin/gcc' failed with exit code 1",
    ]
    assert script_error(lines).code == "disk-full"
