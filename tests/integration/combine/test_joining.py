"""What is stored once, what is refused, and what `verify` makes of the result."""

import json
import zipfile

import pytest

from kernelwright import process
from kernelwright.binary.fatbin import read_fatbins
from kernelwright.errors import ConfigError, InputError, KernelwrightError
from kernelwright.verify.judge import verify
from kernelwright.wheel.archive import Member, open_wheel, pack
from kernelwright.wheel.description import describe_wheel

KERNEL = """
    __device__ float table[20000] = {NUMBER, 2, 3};
    __global__ void NAME(float* x) { x[threadIdx.x] = table[threadIdx.x] * NUMBER; }
"""
# This stands in for cudart, and sums what the host code registers with it.
REGISTRY = """
    #include <stdint.h>
    uint64_t sum;
    int number(void) { return NUMBER; }
    void **__cudaRegisterFatBinary(const unsigned char **wrapper) {
        const unsigned char *fatbin = wrapper[1];
        uint64_t size = 16 + *(uint64_t *)(fatbin + 8);
        for (uint64_t at = 0; at < size; at++) sum = sum * 31 + fatbin[at];
        return 0;
    }
    void __cudaRegisterFatBinaryEnd() {} void __cudaUnregisterFatBinary() {}
    void __cudaRegisterFunction() {} void __cudaRegisterVar() {}
"""
SUM = """
    import ctypes
    library = ctypes.CDLL("demo/libops.so")
    print(library.number(), ctypes.c_uint64.in_dll(library, "sum").value)
"""
TORCHES = ("2.11.0", "2.12.0", "2.14.0")
KERNELS = "demo.libs/kernels.build"


@pytest.fixture(scope="module")
def objects(shop):
    folder, (toolkit, host, _) = shop.new_folder(), shop.toolchain
    (folder / "kernel.cu").write_text(KERNEL)
    for name, number in (("common", 1), ("early", 2), ("late", 3)):
        command = [toolkit.nvcc, "-ccbin", host.ccbin, "-arch=sm_90", "-c", "kernel.cu"]
        command += ["-Xcompiler=-fPIC,-fno-threadsafe-statics,-fno-exceptions", "-o", f"{name}.o"]
        command += [f"-DNAME={name}", f"-DNUMBER={number}"]
        process.capture(command, env=shop.environment.variables, cwd=folder)
    return folder


def cells_with_kernels(shop, objects, *flags):
    launching = "__cudaGetKernel __cudaLaunchKernel __cudaPopCallConfiguration __cudaInitModule"
    source = REGISTRY + "".join(f"void {name}() {{}}\n" for name in launching.split())
    cells = []
    for number, (torch, own) in enumerate(zip(TORCHES, ("early", "early", "late"), strict=True)):
        parts = [objects / "common.o", objects / f"{own}.o", *flags]
        library = shop.library(source, f"-DNUMBER={number}", *parts)
        # A longer run path makes patchelf move tables, as it does in a cell.
        process.capture(
            [shop.patchelf, "--force-rpath", "--set-rpath", "$ORIGIN/" + "x" * 200, library],
            env=shop.environment.variables,
        )
        cells.append(shop.cell(torch, "13.0", {"demo/libops.so": library}, archs="9.0+PTX"))
    return cells


@pytest.fixture(scope="module")
def cells(shop, objects):
    return cells_with_kernels(shop, objects)


@pytest.fixture(scope="module")
def wheel(shop, cells):
    return shop.join(cells)


def changed(shop, wheel, name, change):
    with open_wheel(wheel) as archive:
        content = change(b"".join(archive.members[name].chunks()))
        members = archive.members | {name: Member.of(content)}
        return pack(shop.new_folder() / wheel.name, members, shop.environment)


def test_each_distinct_fatbin_is_stored_once(shop, cells, wheel):
    site, whole = shop.install(wheel), shop.install(cells[0]) / "demo/libops.so"
    kernels = [set(each.images[0].kernels()) for each in read_fatbins(site / KERNELS)]
    assert kernels == [{"_Z6commonPf"}, {"_Z5earlyPf"}, {"_Z4latePf"}]
    stored = list(site.glob("demo/.*"))
    assert len(stored) == 3
    assert all(each.stat().st_size < whole.stat().st_size - 150_000 for each in stored)


def test_each_build_registers_the_bytes_that_its_cell_did(shop, cells, wheel):
    site = shop.install(wheel)
    of_cells = [shop.run(shop.install(cell), SUM) for cell in cells]
    assert [each.split()[0] for each in of_cells] == ["0", "1", "2"]
    assert [shop.run(site, SUM, torch, "13.0") for torch in TORCHES] == of_cells


def test_an_unusual_library_is_kept_whole(shop, objects, capsys):
    pointer = shop.new_folder() / "pointer.s"
    pointer.write_text('.section .nv_fatbin,"a"\n.globl mine\nmine: .quad 0\n')
    cells = cells_with_kernels(shop, objects, pointer, "-Wl,-z,noexecstack")
    site = shop.install(shop.join(cells))
    assert not (site / KERNELS).exists()
    assert "keeps its device code, as it exports its device code" in capsys.readouterr().out
    assert shop.run(site, SUM, "2.12.0", "13.0") == shop.run(shop.install(cells[1]), SUM)


def test_the_same_cells_give_the_same_bytes_in_any_order(shop, cells, wheel):
    assert shop.join(cells[::-1]).read_bytes() == wheel.read_bytes()


def test_it_requires_exactly_its_torches(wheel):
    (torch,) = describe_wheel(wheel).requirements
    offered = ["2.10.0", "2.11.1", "2.12.0+cu130", "2.13.0", "2.14.3", "2.15.0.dev1", "2.15.0"]
    admitted = torch.specifier.filter(offered, prereleases=True)
    assert list(admitted) == ["2.11.1", "2.12.0+cu130", "2.14.3"]
    assert wheel.name.startswith("demo-1.0-py3")


def test_verify_judges_every_build(wheel):
    report = verify(wheel)
    assert report.ok, report.failures
    assert str(report.archs) == "9.0+PTX"
    assert {"combined", "device-code", "record"} <= {f.check for f in report.with_status("passed")}


def test_verify_names_the_build_whose_kernels_changed(shop, wheel):
    damaged = changed(shop, wheel, KERNELS, lambda old: old.replace(b"_Z4latePf", b"_Z4hatePf"))
    (failure,) = verify(damaged).failures
    assert failure.check == "combined" and "cu130.torch2.14" in failure.message


def test_verify_refuses_a_wider_requirement(shop, wheel):
    name = "demo-1.0.dist-info/METADATA"
    wider = changed(shop, wheel, name, lambda old: old.replace(b"!=2.13.*,", b""))
    assert [each.check for each in verify(wider).failures] == ["torch-requirement"]


@pytest.mark.parametrize("value", [None, 7, "x", [], {}, [-1, 2], [1 << 60, 1 << 60], [[1]]])
def test_a_damaged_layout_is_refused_clearly(shop, wheel, value):
    build = ["builds", 0]
    edits = [*build, "libraries", "demo/libops.so", "edits"]
    paths = [["kernels"], ["builds"], [*build, "record"], [*build, "libraries"]]
    for path in paths + [[*edits, key] for key in ("patches", "section", "cut", "fatbins")]:

        def damage(old, path=path):
            fields = holder = json.loads(old)
            for key in path[:-1]:
                holder = holder[key]
            holder[path[-1]] = value
            return json.dumps(fields).encode()

        damaged = changed(shop, wheel, "demo-1.0.dist-info/kernelwright-combined.json", damage)
        try:
            assert not verify(damaged).ok, path
        except InputError as error:
            assert "kernelwright-combined.json" in error.message


@pytest.fixture(scope="module")
def differing(shop):
    one, two = (shop.library(f"int number(void) {{ return {n}; }}") for n in (1, 2))
    old = {"demo/version.py": "old", "demo/libops.so": one, "demo/libextra.so": one}
    new = {"demo/version.py": "new", "demo/libops.so": two}
    return [shop.cell(t, "13.0", files) for t, files in zip(TORCHES, (old, new, new), strict=True)]


def test_differing_files_are_named_with_the_setting(shop, differing):
    with pytest.raises(ConfigError) as caught:
        shop.join(differing)
    assert caught.value.message.split("\n")[1:] == [
        "  demo/libextra.so: missing from cu130.torch2.12, cu130.torch2.14",
        "  demo/version.py: differs between cu130.torch2.11 and cu130.torch2.12, cu130.torch2.14",
    ]
    assert "combine-files" in caught.value.advice


@pytest.mark.parametrize(
    ("choice", "text"), [("newest", b"new"), ("oldest", b"old"), ("omit", None)]
)
def test_the_setting_settles_them_and_equal_libraries_are_stored_once(
    shop, differing, choice, text
):
    with zipfile.ZipFile(shop.join(differing, {"*.py": choice, "*.so": "omit"})) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    assert files.get("demo/version.py") == text
    assert "demo/libextra.so" not in files
    assert sum(name.endswith(".build") for name in files) == 2


def test_a_library_that_some_builds_lack_says_so(shop, differing):
    site = shop.install(shop.join(differing, {"*": "newest"}))
    code = "import ctypes; print(ctypes.CDLL('demo/libextra.so').number())"
    assert shop.run(site, code, "2.11.0", "13.0") == "1"
    assert "is not part of demo 1.0's build cu130.torch2.14" in shop.run(
        site, code, "2.14.0", "13.0"
    )


def test_each_build_may_bundle_a_library_of_its_own(shop):
    cells = []
    for number, torch in enumerate(TORCHES[:2]):
        name = f"libbundled-{number}.so"
        bundled = shop.library(f"int number(void) {{ return {number}; }}", name=name)
        linking = [f"-L{bundled.parent}", f"-l:{name}", "-Wl,-rpath,$ORIGIN/../demo.libs"]
        library = shop.library(
            "int number(void); int next(void) { return number() + 1; }", *linking
        )
        files = {"demo/libops.so": library, f"demo.libs/{name}": bundled}
        cells.append(shop.cell(torch, "13.0", files))
    site, code = (
        shop.install(shop.join(cells)),
        "import ctypes; print(ctypes.CDLL('demo/libops.so').next())",
    )
    assert [shop.run(site, code, torch, "13.0") for torch in TORCHES[:2]] == ["1", "2"]


def test_only_a_limit_of_every_cell_stays_in_the_requirement(shop):
    cells = [shop.cell(t, "13.0", {}, requires=f"torch[x]=={t},!=2.11.1") for t in TORCHES[:2]]
    (torch,) = describe_wheel(shop.join(cells)).requirements
    assert str(torch) == "torch[x]!=2.11.1,<2.13,>=2.11"


def test_a_stable_build_serves_later_torches_of_its_cuda(shop):
    cells = []
    for torch, cuda in (("2.10.0", "12.8"), ("2.11.0", "13.0")):
        library = shop.library(f"int number(void) {{ return {cuda[:2]}; }}")
        files = {"demo/__init__.py": "", "demo/libops.so": library}
        cells.append(
            shop.cell(torch, cuda, files, guard=["demo"], torch_abi="stable", stable_abi="2.10")
        )
    wheel = shop.join(cells)
    assert [str(each) for each in describe_wheel(wheel).requirements] == ["torch>=2.10"]
    code = """
        import ctypes, demo
        print(ctypes.CDLL("demo/libops.so").number(), demo._kernelwright_guard._this()["cuda"])
    """
    assert (
        shop.run(shop.install(wheel), code, "3.0.0", "13.2", CUDA_VISIBLE_DEVICES="") == "13 13.0"
    )


def test_cells_that_no_loader_could_tell_apart_are_refused(shop):
    first = shop.cell("2.11.0", "13.0", {})
    for other, code in (
        (shop.cell("2.12.0", "13.0", {}, version="1.1"), "cells-differ"),
        (shop.cell("2.12.0", "13.0", {}, torch_abi="none"), "not-combinable"),
        (shop.cell("2.11.1", "13.0", {}, cell="other"), "not-combinable"),
    ):
        with pytest.raises(KernelwrightError) as caught:
            shop.join([first, other])
        assert caught.value.code == code


def test_the_check_of_torch_serves_all_builds_and_their_differing_packages(shop):
    tied = shop.library("", name="libc10.so")
    library = shop.library("", "-Wl,--no-as-needed,-rpath,$ORIGIN/..", f"-L{tied.parent}", "-lc10")
    files = {"demo/__init__.py": "", "demo/libops.so": library, "more/__init__.py": ""}
    cells = [
        shop.cell("2.11.0", "13.0", files),
        shop.cell("2.12.0", "13.0", files | {"more/libmore.so": library}),
    ]
    site = shop.install(shop.join(cells, {"*.so": "newest"}))
    (site / tied.name).symlink_to(tied)
    code = """
        import ctypes, demo, threading
        threading.Thread(target=ctypes.CDLL, args=["demo/libops.so"]).start()
    """
    assert [shop.run(site, code, torch, "13.0") for torch in ("2.11.0", "2.12.0")] == ["", ""]
    refusal = shop.run(site, code, "2.13.0", "13.0")
    assert "ImportError: demo 1.0 has no build for" in refusal and "SystemError" not in refusal
