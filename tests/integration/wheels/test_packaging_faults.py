"""Each way in which a wheel goes wrong, planted in really compiled code."""

import random
import re
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

from kernelwright.arch.sets import Arch, ArchSet
from kernelwright.binary.elf import code_fingerprint, read_elf
from kernelwright.binary.fatbin import read_fatbins
from kernelwright.binary.tables import DamagedBinaryError
from kernelwright.environment import Environment
from kernelwright.errors import WrongWheelError
from kernelwright.verify.judge import Expectations, verify
from kernelwright.verify.trial_load import trial_load
from kernelwright.wheel.archive import open_wheel
from kernelwright.wheel.contents import read_contents

MACHINE = sysconfig.get_platform().removeprefix("linux-")
PLATFORM = f"manylinux_2_28_{MACHINE}"
PLAIN = "int answer() { return 42; }"
CALLS_HELPER = "int helper(); int answer() { return helper(); }"
HELPER = "int helper() { return 1; }"
TIED = "namespace c10 { bool get_tracing(); } bool f() { return c10::get_tracing(); }"
STABLE = 'extern "C" int aoti_torch_dtype_float32(); int f() { return aoti_torch_dtype_float32(); }'
archs = ArchSet.from_canonical


def binaries(wheel, folder):
    with open_wheel(wheel) as archive:
        return archive.extract_binaries(folder)


def torch_use(wheel):
    with read_contents(wheel) as contents:
        return contents.torch_use


def libraries_in(wheel):
    return [name for name in zipfile.ZipFile(wheel).namelist() if ".so" in name]


def test_a_right_wheel_passes_every_check_and_is_reproducible(shop, cuda_library, plain):
    built = shop.wheel({"pkg/cuda.so": cuda_library, "pkg/cpu.so": plain})
    wheel, again = (shop.stamp(shop.repair(built)) for _ in range(2))
    assert wheel.name == f"pkg-0.1+cu130-py3-none-{PLATFORM}.whl"
    assert wheel.read_bytes() == again.read_bytes()
    report = verify(wheel, Expectations(archs(shop.record.archs), platform=PLATFORM))
    report = report.plus(shop.load(wheel).values())
    assert [str(each) for each in report.findings if each.status not in ("passed", "note")] == []
    assert report.to_dict()["archs"] == shop.record.archs
    shipped = binaries(wheel, shop.path("x"))["pkg/cuda.so"]
    assert shipped.stat().st_size < cuda_library.stat().st_size
    assert code_fingerprint(shipped) == code_fingerprint(cuda_library) != code_fingerprint(plain)


@pytest.mark.parametrize(
    ("name", "wanted", "flags"),
    [
        ("toolchain", "7.5;9.0a+PTX;10.0f+PTX;12.0-virtual", []),
        ("toolchain", "8.0+PTX", ["-Xfatbin=-compress-all"]),
        ("toolchain", "8.0+PTX", ["-Xfatbin=-compress-all", "--compress-mode=speed", "-lineinfo"]),
        ("toolchain_12", "7.0;9.0a+PTX;10.0a;12.0+PTX", []),
        ("toolchain_12", "9.0;9.0a", ["-Xfatbin=-compress-all"]),
    ],
)
def test_fatbins_are_read_as_cuobjdump_reads_them(request, shop, name, wanted, flags):
    own = shop.with_toolchain(request.getfixturevalue(name))
    code = shop.kernel("one") + shop.kernel("two")
    built = own.cuda(code + "__device__ __noinline__ int no_kernel() { return 1; }", wanted, *flags)
    (fatbin,) = read_fatbins(built)
    assert fatbin.archs == archs(wanted)
    cuobjdump = own.toolchain.toolkit.root / "bin/cuobjdump"
    listed = re.findall(r"Fatbin (elf|ptx) code:.*?arch = (\w+)", own.run(cuobjdump, built), re.S)
    assert [(image.kind.replace("sass", "elf"), image.arch) for image in fatbin.images] == [
        (kind, Arch.from_nvcc(arch)) for kind, arch in listed
    ]
    kernels = set(re.findall(r"STO_ENTRY\s+(\S+)", own.run(cuobjdump, "-symbols", built)))
    assert len(kernels) == 2
    assert all(image.kernels() == kernels for image in fatbin.images)


def test_damage_anywhere_is_refused_or_harmless(shop, full_object, plain):
    chance = random.Random(0)
    target, refused = shop.path("damaged"), 0
    for original in [full_object.read_bytes(), plain.read_bytes()] * 150:
        damaged = bytearray(original)
        for _ in range(chance.choice([3, 30, 300])):
            damaged[chance.randrange(len(damaged))] = chance.randrange(256)
        target.write_bytes(damaged)
        try:
            read_elf(target)
            [image.kernels() for fatbin in read_fatbins(target) for image in fatbin.images]
        except DamagedBinaryError:
            refused += 1
    assert 0 < refused < 300


def test_a_truncated_library_fails(said, shop, plain):
    cut = shop.path("cut.so")
    cut.write_bytes(plain.read_bytes()[:2000])
    assert "pkg/cut.so: " in said(shop.wheel({"pkg/cut.so": cut}), "binaries")


def test_a_wheel_without_kernels_fails(said, shop, plain, refused):
    empty = shop.cuda_library(shop.cuda("int no_kernels;", "8.0"))
    wheel = shop.wheel({"pkg/a.so": plain, "pkg/b.so": empty})
    assert said(wheel, "device-code", naming=["no kernels", "8.0"], archs=archs("8.0"))
    with refused(WrongWheelError, "no-compiled-code"):
        shop.repair(shop.wheel({}))


def test_one_object_that_lacks_an_arch_is_named(said, shop, full_object, cuda_library):
    mixed = shop.cuda_library(full_object, shop.cuda(shop.kernel("narrow"), "8.0"))
    wheel = shop.wheel({"pkg/mixed.so": mixed, "pkg/right.so": cuda_library})
    wanted = archs(shop.record.archs)
    message = said(wheel, "device-code", archs=wanted)
    assert all(
        fact in message
        for fact in ("pkg/mixed.so: ", "9.0 machine code", "9.0 PTX", "narrow(float*)")
    )
    assert "whole" not in message
    assert not said(wheel, "device-code", archs=wanted, prebuilt=["*/mixed.so"])


def test_ptx_and_suffixes_count_and_extra_archs_only_warn(said, shop, cuda_library):
    wheel = shop.wheel({"pkg/k.so": cuda_library})
    assert "8.0 PTX" in said(wheel, "device-code", archs=archs("8.0+PTX"))
    assert "9.0a machine code" in said(wheel, "device-code", archs=archs("9.0a"))
    assert not said(wheel, "device-code", archs=archs("8.0"))
    assert "9.0 machine code" in said(wheel, "device-code", "warning", archs=archs("8.0"))


def test_relocatable_code_needs_a_device_link_with_the_same_archs(said, shop):
    code = shop.kernel("child") + "__global__ void parent() { child<<<1, 1>>>(0); }"
    compiled = shop.cuda(code, shop.record.archs, "-rdc=true")

    def faults(linked_for):
        objects = [compiled]
        if linked_for:
            objects.append(shop.path("link.o"))
            shop.nvcc("-dlink", compiled, "-o", objects[1], *archs(linked_for).nvcc_flags())
        wheel = shop.wheel({"pkg/k.so": shop.cuda_library(*objects, "-lcudadevrt")})
        wanted = archs(shop.record.archs)
        return "".join(said(wheel, "device-code", s, archs=wanted) for s in ("failed", "warning"))

    assert not faults(shop.record.archs)
    assert "9.0 machine code" in faults("8.0")
    assert "-rdc=true" in faults(None)


def test_absolute_run_paths_fail_until_repaired(said, shop):
    library = shop.library(PLAIN, "-Wl,-rpath,/build/machine:$ORIGIN/lib:relative")
    wheel = shop.wheel({"pkg/k.so": library})
    assert "'/build/machine'" in said(wheel, "run-paths")
    assert "'relative'" in said(wheel, "run-paths")
    shipped = binaries(shop.repair(wheel), shop.path("x"))["pkg/k.so"]
    assert read_elf(shipped).run_paths == ("$ORIGIN/lib",)
    assert b"/build/machine" not in shipped.read_bytes()


def test_symbols_newer_than_the_tag(said, shop, refused):
    script = shop.path("versions")
    script.write_text("GLIBCXX_3.4.30 { *; };")
    newer = shop.library(HELPER, f"-Wl,--version-script={script}", name="libstdc++.so.6")
    files = {"pkg/k.so": shop.library(CALLS_HELPER, newer)}
    assert "GLIBCXX_3.4.30" in said(shop.wheel(files, f"py3-none-{PLATFORM}"), "platform-tag")
    assert not said(shop.wheel(files, f"py3-none-manylinux_2_35_{MACHINE}"), "platform-tag")
    with refused(WrongWheelError, "too-new-for-tag", "pkg/k.so", "GLIBCXX_3.4.30"):
        shop.repair(shop.wheel(files))
    assert not shop.out_dir.exists()
    assert f"manylinux_2_35_{MACHINE}" in shop.repair(shop.wheel(files), platform=None).name


@pytest.mark.parametrize(
    ("member", "tag", "check"),
    [
        ("k.so", "py3-none-any", "platform-tag"),
        ("k.so", "py3-none-manylinux_2_28_s390x", "platform-tag"),
        ("k.cpython-311-x86_64-linux-gnu.so", f"cp312-cp312-{PLATFORM}", "python-tag"),
        ("k.cpython-311-x86_64-linux-gnu.so", f"cp311-abi3-{PLATFORM}", "python-tag"),
        ("k.cpython-311-x86_64-linux-gnu.so", f"py3-none-{PLATFORM}", "python-tag"),
        ("libgomp-a34b3233.so.1.0.0", f"py3-none-{PLATFORM}", "bundled-libraries"),
        ("libtorch_cpu-0123abcd.so", f"py3-none-{PLATFORM}", "bundled-libraries"),
        ("libcuda-0123abcd.so.580.65.06", f"py3-none-{PLATFORM}", "bundled-libraries"),
    ],
)
def test_members_that_contradict_the_tag_or_must_not_ship(said, shop, plain, member, tag, check):
    assert member in said(shop.wheel({f"pkg/{member}": plain}, tag), check)


def test_only_libraries_without_another_provider_are_bundled(said, shop, refused):
    provided = ["libtorch_cpu.so", "libc10.so", "libgomp.so.1", "libcuda.so.1"]
    provided += ["libcudart.so.12", "libcublas.so.14"]
    needs = [shop.library(name=name) for name in (*provided, "libcurl.so.4", "libtheirs.so")]
    wheel = shop.wheel({"pkg/k.so": shop.library(TIED, *needs)})
    assert "libcurl.so.4" in said(wheel, "needed-libraries")
    with refused(WrongWheelError, "library-not-found", "libtheirs.so"):
        shop.repair(wheel, library_dirs=[needs[-2].parent])
    assert not shop.out_dir.exists()
    folders = [library.parent for library in needs]
    repaired = shop.repair(wheel, library_dirs=folders, exclude=["libtheirs*"])
    assert {Path(name).name.split("-")[0] for name in libraries_in(repaired)} == {"k.so", "libcurl"}
    assert not said(repaired, "needed-libraries", external=["libtheirs*"])


def test_a_library_in_the_wheel_is_reached_and_not_copied(shop):
    # The helper leans on a symbol of its loader, so it can't be loaded alone.
    helper = shop.library("int answer(); int helper() { return answer(); }", name="libhelper.so")
    library = shop.library(CALLS_HELPER, helper, f"-Wl,-rpath,{helper.parent}")
    files = {"pkg/k.so": library, "pkg/lib/libhelper.so": helper}
    repaired = shop.repair(shop.wheel(files))
    assert libraries_in(repaired) == list(files)
    assert [each.status for each in shop.load(repaired).values()] == ["passed"]


def test_a_torch_free_library_gets_its_own_cuda_runtime(shop, full_object):
    repaired = shop.repair(shop.wheel({"pkg/k.so": shop.library("", full_object, "-lcudart")}))
    assert any(name.startswith("pkg.libs/libcudart-") for name in libraries_in(repaired))
    assert verify(repaired, Expectations(archs(shop.record.archs))).ok
    assert shop.load(repaired)["pkg/k.so"].status == "passed"


def test_a_torch_free_library_finds_cublas_in_its_package(said, shop, torch_env):
    files = {"pkg/k.so": shop.library(PLAIN, shop.library(name="libcublas.so.13"))}
    assert "nvidia-cublas" in said(shop.wheel(files), "needed-libraries")
    repaired = shop.repair(shop.wheel(files, requires=["nvidia-cublas"]))
    assert verify(repaired).ok
    assert shop.load(repaired, torch_env.python)["pkg/k.so"].status == "passed"


def test_the_torch_requirement_must_match_the_symbols(said, shop, plain):
    tied, stable = ({"pkg/k.so": shop.library(code)} for code in (TIED, STABLE))
    uses = [torch_use(shop.wheel(files)) for files in (tied, stable, {"pkg/k.so": plain})]
    assert uses == ["tied", "stable", "none"]
    code = "namespace at { struct T; int operator+(T&, int); int f(T& t) { return t + 1; } }"
    assert torch_use(shop.wheel({"pkg/k.so": shop.library(code)})) == "tied"
    check = "torch-requirement"
    for loose in ([], ["torch"], ["torch>=2.11"], ["torch>=2.16"], ["torch==2.11.*; extra=='x'"]):
        assert "C++ API" in said(shop.wheel(tied, requires=loose), check)
    for pin in ("torch==2.11.0", "torch~=2.11.0", "torch>=2.11,<2.12", "torch==2.11.0+cu130"):
        assert not said(shop.wheel(tied, requires=[pin]), check)
    for torch in ("2.11.0+cu130", "2.17.0.dev20270101+cu132"):
        assert not said(shop.stamp(shop.wheel(tied), torch_abi="tied", torch=torch), check)
    claim = {"torch_abi": "stable", "stable_abi": "2.10"}
    assert not said(shop.stamp(shop.wheel(stable), **claim), check)
    assert "c10::get_tracing()" in said(shop.stamp(shop.wheel(tied), **claim), check)
    assert "no torch" in said(shop.stamp(shop.wheel(stable)), check)


def test_torch_symbols_are_resolved_against_the_real_torch(shop, torch_env):
    links = [f"-L{torch_env.torch.library_dir}", "-ltorch_cpu", "-lc10"]
    files = {"pkg/ok.so": shop.library(STABLE, *links), "pkg/bad.so": shop.library(TIED, *links)}
    found = shop.load(shop.repair(shop.wheel(files)), torch_env.python)
    assert found["pkg/ok.so"].status == "passed"
    assert "undefined symbol: c10::get_tracing()" in found["pkg/bad.so"].message


def test_each_library_is_loaded_alone_and_its_fate_is_told(shop):
    at_load = "#include <stdlib.h>\n#include <unistd.h>\nint x = ({}, 0);".format
    init = """extern "C" void* PyImport_ImportModule(const char*);
        extern "C" void* PyInit_{}() {{ return {}; }}""".format
    twin = at_load('getenv("TWIN") ? abort() : (void)setenv("TWIN", "1", 1)')
    cases = {
        "cpu": (twin, "passed", "loads"),
        "gpu": (twin, "passed", "loads"),
        "lazy": (CALLS_HELPER, "failed", "undefined symbol: helper()"),
        "crash": (at_load("abort()"), "failed", "crashed (Aborted)"),
        "exits": (at_load("exit(0)"), "failed", "ended the process"),
        "hangs": (at_load("pause()"), "failed", "did not finish"),
        "init": (init("init", "0"), "failed", "SystemError"),
        "dep": (init("dep", 'PyImport_ImportModule("absent")'), "not-checked", "'absent'"),
    }
    files = {f"pkg/{name}.so": shop.library(case[0]) for name, case in cases.items()}
    found = shop.load(shop.wheel({**files, "pkg/tool": Path("/bin/true")}), seconds=3)
    assert found.keys() == files.keys()
    for name, (_, status, words) in cases.items():
        assert found[f"pkg/{name}.so"].status == status
        assert words in found[f"pkg/{name}.so"].message


def test_the_driver_comes_from_its_stub_and_nothing_from_ambient_paths(shop):
    driver, helper = (shop.library(HELPER, name=name) for name in ("libcuda.so.1", "libh.so"))
    files = {
        f"pkg/{n}.so": shop.library(CALLS_HELPER, i) for n, i in (("a", driver), ("b", helper))
    }
    driver.rename(driver.with_name("libcuda.so"))
    env = Environment({**shop.env.variables, "LD_LIBRARY_PATH": str(helper.parent)})
    found = trial_load(shop.wheel(files), Path(sys.executable), env, stub_dirs=[driver.parent])
    assert [finding.status for finding in found] == ["passed", "failed"]
