"""What each kernel runs on, judged from really compiled code."""

import json
import random
import re
import shutil
import struct
import zlib
from pathlib import Path

import pytest

from kernelwright import process
from kernelwright.arch.sets import ArchSet
from kernelwright.binary.fatbin import read_fatbins
from kernelwright.binary.tables import read_sections, section_named
from kernelwright.record import SourceArchs
from kernelwright.verify.gpus import read_driver, read_gpu
from kernelwright.verify.inventory import has_kernels, kernel_digests
from kernelwright.verify.judge import Expectations, verify

archs = ArchSet.from_canonical
#: Two kernels, joined by `fatbinary --concat --compress-all` of CUDA 13.5, with a name and options.
CONCATENATED = (Path(__file__).parents[2] / "data/concatenated.fatbin").read_bytes()


def row(path, gpu, driver=None):
    expect = Expectations(gpus=[read_gpu(gpu, "")], driver=driver and read_driver(driver, ""))
    report = verify(path, expect)
    (found,) = report.gpus
    statuses = {each.status for each in report.findings if each.check == "gpu"}
    assert ("failed" in statuses) == (found.verdict in ("cannot", "partly"))
    return found


@pytest.fixture(scope="module")
def special_object(shop):
    return shop.cuda(shop.kernel("special"), "9.0a+PTX;10.0f")


@pytest.fixture(scope="module")
def mixed(shop, full_object, special_object):
    return shop.cuda_library(full_object, special_object)


@pytest.mark.parametrize(
    ("gpu", "driver", "verdict", "reason"),
    [
        ("T4", None, "cannot", "compiled only for 8.0;9.0+PTX"),
        ("NVIDIA GeForce RTX 4090", None, "native", None),
        ("H100", "580.65.06", "native", None),
        ("H100", "570.86", "cannot", "code from CUDA 13 needs driver 580"),
        ("B200", "13.0", "ptx", None),
        ("B200", "12.9", "cannot", "needs driver 580"),
        ("gfx942", None, "cannot", "compiled only for"),
    ],
)
def test_verdicts_for_machine_code_and_ptx(cuda_library, gpu, driver, verdict, reason):
    found = row(cuda_library, gpu, driver)
    assert found.verdict == verdict
    assert reason in found.reasons[0] if reason else not found.reasons


def test_a_targets_run_on_one_chip_and_f_targets_on_their_family(shop, special_object, mixed):
    alone = shop.cuda_library(special_object)
    verdicts = {gpu: row(alone, gpu).verdict for gpu in ("8.9", "9.0", "10.0", "10.3", "12.0")}
    assert list(verdicts.values()) == ["cannot", "native", "native", "native", "cannot"]
    assert row(mixed, "12.0")[1:5] == ("partly", 0, 1, 1)


def test_ptx_and_zstd_need_a_newer_driver_than_machine_code(shop, toolchain_12):
    old = shop.with_toolchain(toolchain_12)
    usual, packed = (
        old.cuda_library(old.cuda(old.kernel("k"), "8.0+PTX", *flags))
        for flags in ([], ["-Xfatbin=-compress-all", "--compress-mode=size"])
    )
    assert row(usual, "A100", "535").verdict == "native"
    assert "PTX from CUDA 12.8 needs driver 570" in row(usual, "H100", "535").reasons[0]
    assert row(usual, "H100", "570").verdict == "ptx"
    assert "code from CUDA 12 needs driver 525" in row(usual, "A100", "470").reasons[0]
    assert "zstd needs driver 550" in row(packed, "A100", "535").reasons[0]


def test_a_kernel_that_one_arch_leaves_out_is_caught_if_the_host_can_launch_it(said, shop):
    code = f"""
        {shop.kernel("everywhere")}
        #if __CUDA_ARCH__ != 900
        {shop.kernel("forgotten")}
        #endif
        #if __CUDA_ARCH__ == 800
        __global__ void unknown_to_the_host() {{}}
        #endif
    """
    library = shop.cuda_library(shop.cuda(code, "8.0+PTX;9.0;10.0"))
    message = said(library, "device-code", archs=archs("8.0;9.0"))
    assert "9.0 machine code for forgotten(float*):" in message
    assert "`#if __CUDA_ARCH__`" in message
    assert row(library, "H100").reasons == (
        "left out of the image for 9.0, which the driver chooses",
    )


def test_a_source_may_have_the_archs_that_were_declared_for_it(said, shop, special_object, mixed):
    wheel = shop.wheel({"pkg/k.so": mixed})
    assert said(wheel, "device-code", "warning", naming=[" 9.0a+PTX;10.0f ", "special"])
    assert "special(float*)" in said(shop.stamp(wheel), "device-code")

    def limited(text):
        source = SourceArchs("pkg/k.so", "special.cu", text, kernel_digests(special_object))
        return shop.stamp(wheel, source_archs=[source])

    declared = limited("9.0a+PTX;10.0f")
    assert not said(declared, "device-code") + said(declared, "device-code", "warning")
    assert row(declared, "A100")[1:6] == ("native", 1, 0, 0, 1)
    assert row(declared, "T4").cannot == 2
    assert said(limited("8.0;9.0a"), "device-code", naming=["8.0 machine code", "special"])
    assert not said(limited("9.0a"), "device-code", naming=["9.0a machine code", "special"])
    assert said(limited("10.0a"), "device-code", naming=["10.0a machine code", "special"])
    assert "CPU" in said(shop.stamp(wheel, archs="", backend="cpu"), "device-code")


def test_images_that_no_gpu_would_load_are_reported(said, shop, cuda_library):
    wasteful = shop.cuda_library(shop.cuda(shop.kernel("k"), "8.0+PTX;9.0+PTX;9.0a"))
    assert said(wasteful, "unreachable-images", "warning", naming=["9.0 machine code", "8.0 PTX"])
    assert said(cuda_library, "unreachable-images", "passed")


def test_bytes_are_those_that_cuobjdump_extracts_and_a_budget_names_them(said, shop, mixed):
    folder = shop.path("x").parent
    process.capture(
        [shop.toolchain.toolkit.root / "bin/cuobjdump", "-xelf", "all", mixed], env={}, cwd=folder
    )
    sizes = verify(mixed).sizes
    (cubin,) = folder.glob("*.sm_80.cubin")
    assert sizes.per_arch["8.0"] == pytest.approx(cubin.stat().st_size, abs=8)
    assert sum(sizes.per_kernel.values()) == sum(sizes.per_arch.values())
    message = said(mixed, "size", max_bytes=1000)
    assert re.search(
        r"over the budget of 1000 B.* 9\.0a: [\d.]+ KiB.* special\(float\*\): ", message
    )
    assert said(mixed, "size", "passed", max_bytes=mixed.stat().st_size)


def test_device_code_that_unpacks_without_end_is_refused(said, shop, cuda_library):
    ptx = next(i for f in read_fatbins(cuda_library) for i in f.images if i.kind == "ptx")
    content, bomb = cuda_library.read_bytes(), shop.path("bomb.so")
    at = content.rindex(struct.pack("<Q", ptx.unpacked_bytes), 0, ptx.offset)
    bomb.write_bytes(content[:at] + struct.pack("<Q", 1 << 40) + content[at + 8 :])
    assert "unpacks to over" in said(bomb, "device-code")


@pytest.fixture(scope="module")
def with_fatbin(shop):
    """Make a library that holds the given bytes, which are as many as those of CONCATENATED."""
    fatbin, source = shop.path("fatbin"), shop.path("fatbin.s")
    fatbin.write_bytes(CONCATENATED)
    source.write_text(f'.section .nv_fatbin,"a"\n.incbin "{fatbin}"\n')
    library = shop.library("", source, "-Wl,-z,noexecstack")
    content = library.read_bytes()

    def make(changed):
        library.write_bytes(content.replace(CONCATENATED, changed))
        return library

    return make


def test_concatenated_images_are_read(with_fatbin):
    library = with_fatbin(CONCATENATED)
    (fatbin,) = read_fatbins(library)
    assert [(each.kind, str(each.arch)) for each in fatbin.images] == [
        ("ptx", "9.0"),
        ("ptx", "8.0"),
        ("sass", "10.0f"),
        ("sass", "10.3"),
    ]
    assert all(each.kernels() == {"_Z3onePf", "_Z3twoPf"} for each in fatbin.images)
    assert [row(library, gpu).verdict for gpu in ("B200", "A100", "T4")] == [
        "native",
        "ptx",
        "cannot",
    ]


@pytest.mark.parametrize("at", [16, 88], ids=["entry", "part"])
def test_an_unknown_kind_of_entry_is_told(said, with_fatbin, at):
    library = with_fatbin(CONCATENATED[:at] + b"\0\2" + CONCATENATED[at + 2 :])
    assert "0x200" in said(library, "device-code", "not-checked")
    assert not verify(library).passes(strict=True)


def test_unknown_entries_alone_are_not_taken_for_no_kernels(said, with_fatbin):
    library = with_fatbin(CONCATENATED.replace(b"\0\1\1\1", b"\0\2\1\1"))
    assert has_kernels(library)
    assert not said(library, "device-code", archs=archs("9.0"))


def test_damage_to_a_concatenation_is_refused_or_harmless(with_fatbin):
    chance, outcomes = random.Random(0), set()
    for _ in range(100):
        damaged = bytearray(CONCATENATED)
        damaged[chance.randrange(16, 328)] = chance.randrange(256)
        outcomes.add(verify(with_fatbin(damaged)).ok)
    assert outcomes == {True, False}


def test_the_command_takes_prebuilt_members_and_external_libraries(cli, shop, cuda_library):
    needy = shop.library("", shop.library(name="libtheirs.so.1"))
    narrow = shop.cuda_library(shop.cuda(shop.kernel("narrow"), "8.0"))
    wheel = shop.wheel({"pkg/k.so": cuda_library, "pkg/narrow.so": narrow, "pkg/needy.so": needy})

    def failing(*options, status=1):
        done = cli("verify", wheel, "--archs=8.0;9.0", "--json", *options, status=status)
        findings = json.loads(done.stdout)["findings"]
        return {each["check"] for each in findings if each["status"] == "failed"}

    assert failing("--prebuilt=*/narrow.so") == {"needed-libraries"}
    assert failing("--external=libtheirs*") == {"device-code"}
    assert not failing("--prebuilt=*/narrow.so", "--external=libtheirs*", status=0)


def test_the_command_prints_a_table_json_or_markdown(cli, shop, cuda_library):
    wheel = shop.stamp(shop.repair(shop.wheel({"pkg/a|<b>.so": cuda_library})))
    table = cli("verify", wheel, "--gpu", "a100,B200", "--strict").stdout
    assert re.search(r"B200 \(10\.0\) +runs through PTX +580 \(CUDA 13\.0\)", table)
    assert table.endswith(f"{wheel.name}: passed\n")
    found = json.loads(cli("verify", wheel, "--gpu=7.5", "--json", status=1).stdout)
    assert (found["ok"], found["gpus"][0]["verdict"]) == (False, "cannot")
    assert found["bytes"]["file"] == wheel.stat().st_size
    page = cli("verify", wheel, "--gpu=T4", "--max-size=1K", "--markdown", status=1).stdout
    assert r"| failed | gpu | pkg/a\|\<b\>.so\: T4 (7.5) can't run whole(float\*)" in page
    assert "| failed | size |" in page


def test_what_was_not_checked_fails_only_when_strict(cli, shop, plain):
    wheel = shop.wheel({"pkg/k.so": plain})
    assert re.search("not checked +platform-tag", cli("verify", wheel).stdout)
    assert "FAILED (1 not checked)" in cli("verify", wheel, "--strict", status=1).stdout


@pytest.mark.skipif(not shutil.which("hipcc"), reason="needs hipcc and libamdhip64-dev")
def test_rocm_bundles_are_read_plain_and_compressed(said, shop):
    source, library = shop.path("k.hip"), shop.path("k.so")
    source.write_text(f"#include <hip/hip_runtime.h>\n{shop.kernel('amd')}")
    targets = ["--offload-arch=gfx90a:xnack-", "--offload-arch=gfx1030"]
    variables = {**shop.env.variables, "HIP_PLATFORM": "amd"}
    process.capture(["hipcc", "-shared", "-fPIC", *targets, source, "-o", library], env=variables)
    # This hipcc can't compress, so its bundle is packed here as later ones pack it.
    content, packed = library.read_bytes(), shop.path("packed.so")
    with library.open("rb") as file:
        section = section_named(read_sections(file), ".hip_fatbin")
    start, size = section.offset, section.size
    body = zlib.compress(content[start : start + size])
    bundle = b"CCOB" + struct.pack("<HHQQ8x", 3, 0, 32 + len(body), size) + body
    packed.write_bytes(content[:start] + bundle.ljust(size, b"\0") + content[start + size :])
    for each in (library, packed):
        assert verify(each).gfx == ("gfx1030", "gfx90a:xnack-")
        assert said(each, "device-code", naming=["gfx942 code", "amd(float*)"], gfx=["gfx942"])
        verdicts = [row(each, gpu).verdict for gpu in ("MI250X", "gfx90a:xnack+", "MI300X", "H100")]
        assert verdicts == ["native", "cannot", "cannot", "cannot"]
