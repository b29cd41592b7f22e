"""Wheels beside their requirements, on Tegra, and with their package in purelib."""

import shutil
import sys
import venv
import zipfile

import pytest

from kernelwright import process
from kernelwright.gpu_testing.suite import link_required
from kernelwright.gpu_testing.wheels import find_wheels
from kernelwright.reporting import reporting_to
from kernelwright.verify.gpus import read_gpu
from kernelwright.verify.judge import Expectations, verify
from kernelwright.versions import Release
from kernelwright.wheel.archive import open_wheel
from kernelwright.wheel.contents import read_contents
from kernelwright.wheel.repair import libraries_of_requirements

PYTHON = Release(*sys.version_info[:2])
HELPER = "int helper() { return 1; }"
CALLS_HELPER = "int helper(); int answer() { return helper(); }"


def install(site, name, files, requires=()):
    info = site / f"{name}-1.0.dist-info"
    info.mkdir()
    fields = [f"Name: {name}", "Version: 1.0", *(f"Requires-Dist: {each}" for each in requires)]
    (info / "METADATA").write_text("\n".join(fields))
    (info / "RECORD").write_text("".join(f"{path},,\n" for path in files))
    for path, source in files.items():
        (site / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, site / path)


@pytest.fixture(scope="module")
def helper(shop):
    return shop.library(HELPER, name="libhelper.so.1")


@pytest.fixture(scope="module")
def caller(shop, helper):
    return shop.library(CALLS_HELPER, helper)


@pytest.fixture
def site(tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    return tmp_path / f"env/lib/python{PYTHON}/site-packages"


def offered(wheel, site):
    with read_contents(wheel) as contents:
        return libraries_of_requirements(contents, [site], PYTHON)


@pytest.mark.parametrize("path", ["pkg/lib/libhelper.so.1", "../../libhelper.so.1"])
def test_a_library_of_a_requirement_is_reached_there(shop, helper, caller, site, tmp_path, path):
    install(site, "core", {path: helper})
    built = shop.wheel({"pkg/own/k.so": caller}, requires=["core"])
    required = offered(built, site)
    repaired = shop.repair(built, library_dirs=[helper.parent], required=required)
    wheel = shop.stamp(repaired, required_libraries=list(required.values()), archs="")
    assert [name for name in zipfile.ZipFile(wheel).namelist() if ".so" in name] == ["pkg/own/k.so"]
    assert verify(wheel).ok
    assert shop.load(wheel, tmp_path / "env/bin/python")["pkg/own/k.so"].status == "passed"
    without = shop.load(wheel)["pkg/own/k.so"]
    assert (without.status, without.advice) == ("not-checked", "Install core.")

    (found,), apart = find_wheels(wheel.parent), tmp_path / "apart/lib/python/site-packages"
    with open_wheel(found.path) as archive:
        archive.install(apart)
    link_required(found, apart, [str(site)], tmp_path / "apart")
    load = f"import ctypes; ctypes.CDLL({str(apart / 'pkg/own/k.so')!r})"
    assert process.capture([sys.executable, "-c", load], env={}, check=False).status == 0


@pytest.mark.parametrize(
    ("path", "requires", "through"),
    [
        ("core/libhelper.so", "Core", "core"),
        ("core/libhelper.so.1", "meta[gpu]", "meta"),
        ("core/libhelper.so.1", "meta", None),
        ("core/libhelper.so.1", "core; extra == 'more'", None),
        ("core/libhelper.so.1", "core; python_version < '3'", None),
        ("core.libs/libhelper.so.1", "core", None),
    ],
)
def test_only_what_every_user_gets_counts(shop, helper, caller, site, path, requires, through):
    install(site, "core", {path: helper})
    install(site, "meta", {}, ["core; extra == 'gpu'"])
    found = offered(shop.wheel({"pkg/k.so": caller}, requires=[requires]), site)
    assert {name: each.requirement for name, each in found.items()} == (
        {"libhelper.so.1": through} if through else {}
    )


def test_a_version_that_users_will_not_get_is_told(shop, helper, caller, site):
    install(site, "core", {"core/libhelper.so.1": helper})
    lines = []
    with reporting_to(lines.append):
        offered(shop.wheel({"pkg/k.so": caller}, requires=["core>=2"]), site)
    assert "core 1.0, which the build has, but users get core>=2" in lines[0]


def test_a_package_in_purelib_moves_to_the_top(shop, plain):
    folder = "pkg-0.1.data/purelib/pkg"
    wheel = shop.repair(shop.wheel({f"{folder}/libk.so": plain, f"{folder}/__init__.py": ""}))
    assert {"pkg/libk.so", "pkg/__init__.py"} <= set(zipfile.ZipFile(wheel).namelist())
    assert verify(wheel).ok


def test_tegra_needs_a_binary_for_its_own_machine(shop, said):
    library = shop.cuda_library(shop.cuda(shop.kernel("k"), "8.6+PTX"))
    binary, orin = bytearray(library.read_bytes()), read_gpu("Orin", "")
    binary[18] = 62  # The ELF header's number for x86-64.
    library.write_bytes(binary)
    assert said(library, "gpu", naming=["aarch64", "x86_64"], gpus=[orin])
    assert "aarch64" in said(library, "gpu", "warning", gpus=[read_gpu("GH200", "")])
    binary[18] = 183  # That for aarch64.
    library.write_bytes(binary)
    assert verify(library, Expectations(gpus=[orin])).gpus[0].verdict == "ptx"
