"""The probe against a stand-in driver, which is a real shared library."""

import shutil
import subprocess
from pathlib import Path

import pytest

from kernelwright.devices import Device, Driver, find_gpus
from kernelwright.environment import Environment

DRIVER = r"""
#include <stdlib.h>
#include <string.h>
static const char* visible(void) {
  const char* chosen = getenv("CUDA_VISIBLE_DEVICES");
  return chosen ? chosen : "0,1";
}
int cuDriverGetVersion(int* version) { *version = 12080; return 0; }
int cuInit(int flags) { if (getenv("CRASH")) abort(); return *visible() ? 0 : 100; }
int cuGetErrorName(int error, const char** name) { *name = "CUDA_ERROR_NO_DEVICE"; return 0; }
int cuDeviceGetCount(int* count) { *count = (strlen(visible()) + 1) / 2; return 0; }
int cuDeviceGet(int* card, int index) { *card = visible()[2 * index] - '0'; return 0; }
int cuDeviceGetName(char* to, int size, int card) { strcpy(to, card ? "H100" : "L4"); return 0; }
int cuDeviceGetAttribute(int* value, int key, int card) {
  *value = key == 75 ? (card ? 9 : 8) : key == 76 ? (card ? 0 : 9) : -1;
  return 0;
}
int nvmlInit_v2(void) { return getenv("NO_NVML") != 0; }
int nvmlSystemGetDriverVersion(char* text, int size) { strcpy(text, "570.86.15"); return 0; }
"""


@pytest.fixture(scope="module")
def driver_folder(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    folder = tmp_path_factory.mktemp("driver")
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / "libcuda.so.1"]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    (folder / "libnvidia-ml.so.1").symlink_to("libcuda.so.1")
    return folder


@pytest.fixture
def env(driver_folder):
    return lambda **more: Environment({"LD_LIBRARY_PATH": str(driver_folder), **more})


def test_lists_the_devices_without_loading_the_driver_here(env, driver_folder):
    devices, driver, why_none = find_gpus(env())
    assert devices == [Device("L4", (8, 9)), Device("H100", (9, 0))]
    assert (driver, why_none) == (Driver((12, 8), "570.86.15"), None)
    assert str(driver_folder) not in Path("/proc/self/maps").read_text()


def test_only_the_second_card_is_visible(env):
    assert find_gpus(env(CUDA_VISIBLE_DEVICES="1")).devices == [Device("H100", (9, 0))]


def test_says_when_the_devices_are_hidden(env):
    gpus = find_gpus(env(CUDA_VISIBLE_DEVICES=""))
    assert gpus.devices == []
    assert "CUDA_ERROR_NO_DEVICE), with CUDA_VISIBLE_DEVICES=''" in gpus.why_none


def test_the_management_library_is_optional(env):
    assert str(find_gpus(env(NO_NVML="1")).driver) == "for CUDA 12.8"


def test_a_driver_that_crashes_is_no_gpu(env):
    devices, driver, why_none = find_gpus(env(CRASH="1"))
    assert (devices, driver) == ([], None)
    assert why_none.startswith("asking the NVIDIA driver ended in status -6")


def test_a_driver_that_does_not_load_is_no_gpu(tmp_path):
    (tmp_path / "libcuda.so.1").write_text("")
    gpus = find_gpus(Environment({"LD_LIBRARY_PATH": str(tmp_path)}))
    assert (gpus.devices, gpus.driver) == ([], None)
    assert "libcuda.so.1" in gpus.why_none
