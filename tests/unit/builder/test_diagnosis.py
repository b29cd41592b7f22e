import pytest

from kernelwright.builder.diagnosis import compile_error, script_error
from kernelwright.errors import InputError
from kernelwright.launcher.cache.sccache import refuse_broken_pair
from kernelwright.launcher.events import Compile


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
        ("k.cu:1:10: fatal error: cutlass/cutlass.h: No such file or directory", "submodule"),
        ("k.cu:1:10: fatal error: THC/THC.h: No such file or directory", "no longer has THC/THC.h"),
        ("ld: cannot find -lnvrtc: No such file or directory", "libnvrtc was not found"),
    ],
)
def test_common_errors_come_with_their_cure(message, cure):
    assert cure in explained(message).advice


def test_a_setup_script_that_fails_is_told_by_its_last_exception():
    error = script_error(["Traceback:", "  x", "ModuleNotFoundError: No module named 'psutil'", ""])
    assert "No module named 'psutil'" in error.message
    assert "build-requires" in error.advice


def test_sccache_is_refused_with_an_nvcc_that_it_misreads():
    refuse_broken_pair("sccache 0.16.0", "13.2.51")
    refuse_broken_pair("sccache 0.18.0", "13.3.1")
    with pytest.raises(InputError) as raised:
        refuse_broken_pair("sccache 0.16.0", "13.3.1")
    assert raised.value.code == "old-sccache"
