"""Every shape of the setup.py API, through the real compilers."""

import json
import platform
import shutil
import tarfile
import zipfile
from pathlib import Path

import pytest

from kernelwright.binary.elf import read_elf
from kernelwright.launcher.events import Compile
from kernelwright.launcher.journal import Journal

PROJECTS = Path(__file__).parents[2] / "projects"
AWKWARD = "a b$c:d'e,中文"
needs_hipcc = pytest.mark.skipif(
    not shutil.which("hipcc"), reason="needs hipcc, libamdhip64-dev and rocm-device-libs"
)


def unpacked(wheel, folder):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    return folder


def libraries_in(folder):
    return sorted(each.name.partition(".")[0] for each in folder.glob("*.so"))


def without_pybind11(root):
    """That module takes as long as all the others together."""
    lines = (root / "setup.py").read_text().splitlines()
    (root / "setup.py").write_text("\n".join(it for it in lines if "Pybind11Extension(" not in it))
    return root


@pytest.fixture(scope="module")
def toolbox(machine, tmp_path_factory):
    """The wheel's package, built from the sdist in an awkward folder and an ASCII locale."""
    top = tmp_path_factory.mktemp("toolbox")
    checkout = shutil.copytree(PROJECTS / "toolbox", top / "checkout")
    sdist, _ = machine.hook(checkout, "build_sdist", CUDA_HOME="/nowhere", CXX="/nowhere")
    with tarfile.open(sdist) as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            place = top / AWKWARD / member.name.partition("/")[2]
            place.parent.mkdir(parents=True, exist_ok=True)
            place.write_bytes(archive.extractfile(member).read())
    archs = {"TORCH_CUDA_ARCH_LIST": "", "TOOLBOX_CUDA_ARCH_LIST": "8.0 9.0"}
    wheel, log = machine.hook(top / AWKWARD, "build_wheel", LC_ALL="C", **archs)
    return unpacked(wheel, top / "wheel") / "toolbox", top / AWKWARD, log


def test_macros_tell_of_the_backend_the_toolkit_and_what_was_switched_on(machine, toolbox):
    package, _, log = toolbox
    assert machine.facts(package / "libcore.so") == {
        "__cplusplus": "202002L",
        "TOOLBOX_BACKEND_CUDA": "1",
        "TOOLBOX_CUDA_VERSION": "13000",
        "TOOLBOX_ABI_VERSION": "3",
        "TOOLBOX_WITH_WGMMA": "1",
        "TOOLBOX_HAS_SCALE": "1",
        "HAS_AMPERE": "1",
    }
    assert "Building for 8.0;9.0, from TOOLBOX_CUDA_ARCH_LIST." in log
    assert "Feature wgmma is on, for 9.0a." in log
    assert "Feature extras is off: absent was not found" in log
    assert "Using scale from vendor/scale." in log
    assert "Left out toolbox.libmac: it is for darwin" in log
    assert "libmac" not in libraries_in(package)


def test_sources_of_one_name_and_one_source_in_two_libraries_stay_apart(machine, toolbox):
    core, plain = toolbox[0] / "libcore.so", toolbox[0] / "libplain.so"
    functions = ("from_k_cu", "from_k_cpp", "from_a", "from_b")
    assert [machine.call(core, each) for each in functions] == [42, 14, 1, 2]
    for function in ("greeting", "greeting_by_nvcc"):
        assert machine.call(core, function, returns="c_char_p") == 'a, $b `c` "d"'
    assert machine.call(plain, "greeting", returns="c_char_p") == "hi"
    assert machine.facts(plain) == {"__cplusplus": "201703L", "TOOLBOX_BACKEND_CPU": "1"}


def test_each_source_gets_its_own_archs(machine, toolbox):
    assert machine.archs_of_kernels(toolbox[0] / "libcore.so") == {
        "_Z4fillPi": "8.0;9.0",
        "_Z9on_amperePi": "8.0",
        "_Z9on_hopperv": "9.0a",
    }


def test_relocatable_code_is_device_linked_for_the_same_archs(machine, toolbox):
    library = toolbox[0] / "librdc.so"
    assert machine.archs_of_kernels(library)["_Z10call_twicePi"] == "8.0;9.0"
    assert not [name for name in read_elf(library).undefined if "cudaRegister" in name]


def test_host_code_links_the_runtime_the_driver_and_cublas(toolbox):
    elf = read_elf(toolbox[0] / "libhost.so")
    assert {"libcuda.so.1", "libcublas.so.13"} <= set(elf.needed)
    assert "cudaDeviceSynchronize" not in elf.undefined


def test_a_pybind11_module_does_without_torch(machine, toolbox):
    script = "import sys, toolbox._bind as m; print(m.on_gpu, 'torch' in sys.modules)"
    assert machine.run(toolbox[0].parent, "-c", script) == "True False\n"


def test_a_makefile_runs_out_of_tree_and_gets_the_archs(machine, toolbox):
    package, source, _ = toolbox
    assert machine.call(package / "libmade.so", "made") == 42
    assert machine.archs_of_kernels(package / "libmade.so") == {"_Z11made_kernelPi": "8.0;9.0"}
    assert sorted(each.name for each in (source / "native").iterdir()) == ["Makefile", "made.cu"]


def test_compile_commands_name_the_real_compilers(toolbox, toolchain):
    entries = json.loads((toolbox[1] / "build/compile_commands.json").read_text())
    commands = {Path(each["file"]).name: each["arguments"] for each in entries}
    assert commands["wgmma.cu"][0] == str(toolchain.toolkit.nvcc)
    assert "-gencode=arch=compute_90a,code=sm_90a" in commands["wgmma.cu"]
    assert commands["bind.cpp"][0] == toolchain.host.cxx[0]
    assert all(Path(each["file"]).is_file() for each in entries)


def test_the_same_tree_then_builds_for_the_cpu_and_without_native_code(machine, toolbox, tmp_path):
    root = shutil.copytree(toolbox[1], tmp_path / "tree")
    wheel, log = machine.hook(root, "build_wheel", TOOLBOX_BUILD_CUDA="Off", CUDA_HOME="/nowhere")
    package = unpacked(wheel, tmp_path / "cpu") / "toolbox"
    assert libraries_in(package) == ["_bind", "libcore", "libplain"]
    assert machine.call(package / "libcore.so", "fallback") == 3
    assert machine.facts(package / "libcore.so").keys() == {
        *("__cplusplus", "TOOLBOX_BACKEND_CPU", "TOOLBOX_ABI_VERSION"),
        *("TOOLBOX_HAS_SCALE", "ONLY_ON_CPU"),
    }
    assert "Left out toolbox.librdc: it is for cuda, and this build is for cpu." in log

    wheel, log = machine.hook(root, "build_wheel", TOOLBOX_BUILD_NATIVE="no", CXX="/nowhere")
    assert wheel.name == "toolbox-1.0-py3-none-any.whl"
    assert not libraries_in(unpacked(wheel, tmp_path / "pure") / "toolbox")
    assert "No native code is compiled" in log


@pytest.mark.parametrize(
    ("variables", "code", "facts"),
    [
        (
            {"TOOLBOX_ENABLE_EXTRAS": "YES"},
            "feature-unavailable",
            ["TOOLBOX_ENABLE_EXTRAS", "absent"],
        ),
        (
            {"TOOLBOX_ENABLE_WGMMA": "1", "TORCH_CUDA_ARCH_LIST": "8.0"},
            "feature-unavailable",
            ["TOOLBOX_ENABLE_WGMMA", "9.0"],
        ),
        ({"TOOLBOX_ENABLE_WGMA": "1"}, "unknown-feature", ["'wgmma'"]),
        (
            {"TOOLBOX_SCALE_PATH": "vendor/unit"},
            "missing-dependency",
            ["TOOLBOX_SCALE_PATH=", "include/scale.h"],
        ),
        ({"TOOLBOX_MAX_JOBS": "many"}, "bad-variable", ["TOOLBOX_MAX_JOBS='many'"]),
        ({"TOOLBOX_BACKEND": "rocm", "ROCM_HOME": "/nowhere"}, "bad-rocm-home", ["/nowhere"]),
        ({"TORCH_CUDA_ARCH_LIST": "native", "CUDA_VISIBLE_DEVICES": ""}, "no-gpu", ["native"]),
        ({"TORCH_CUDA_ARCH_LIST": "7.0"}, "arch-unsupported", ["7.0"]),
    ],
)
def test_what_cannot_be_had_is_refused_before_compiling(machine, project, variables, code, facts):
    output = machine.build(project("toolbox"), fails=True, **variables)
    assert f"Error code: {code}" in output and all(fact in output for fact in facts), output
    assert "Compiling" not in output


def test_the_matrix_has_a_cpu_cell_and_records_what_was_declared(cli, project):
    root = without_pybind11(project("toolbox"))
    done = cli("build", root)
    wheels = json.loads((root / "dist/manifest.json").read_text())["wheels"]
    records = {each["record"]["label"]: each["record"] for each in wheels}
    assert records.keys() == {"cu130.sm80.sm90", "cpu"}
    cuda, cpu = records["cu130.sm80.sm90"], records["cpu"]
    assert cuda["features"] == {"wgmma": True, "extras": False}
    assert cpu["features"] == {"wgmma": False, "extras": False}
    assert cuda["dependencies"] == {"scale": "vendor/scale", "unit": "vendor/unit"}
    limited = {each["source"]: each["archs"] for each in cuda["source_archs"]}
    assert limited == {"csrc/ampere.cu": "8.0", "csrc/wgmma.cu": "9.0a"}
    assert (cpu["backend"], cpu["archs"]) == ("cpu", "")
    name = f"toolbox-1.0+cpu-py3-none-manylinux_2_28_{platform.machine()}.whl"
    assert (root / "dist/cpu" / name).is_file()
    assert "Feature wgmma is on, for 9.0a." in done.stdout


def test_an_editable_torch_install_follows_its_headers(machine, project, tmp_path):
    root = project("torch_shapes", folder=AWKWARD)
    machine = machine.setting(KERNELWRIGHT_CACHE_DIR=str(tmp_path / f"cache {AWKWARD}"))
    wheel, _ = machine.hook(root, "build_editable")
    assert "-cp310-abi3-" in wheel.name
    script = "import torch, pair._device; print(torch.ops.pair.answer())"
    assert machine.run(root, "-c", script) == "42\n"
    assert machine.archs_of_kernels(root / "pair/_device.abi3.so") == {"_Z4fillPi": "9.0"}
    host = root / "pair/_host.abi3.so"
    assert "cudaGetErrorName" not in read_elf(host).undefined

    (root / "common/answer.cuh").write_text("constexpr int kAnswer = 43;")
    machine.build(root)
    (journal,) = map(Journal, tmp_path.glob("cache */builds/*/"))
    how = {Path(each.sources[0]).name: each.how for each in journal.events(Compile) if each.sources}
    assert how["answer.cpp"] == "cached" != how["kernel.cu"]
    assert machine.run(root, "-c", script) == "43\n"

    sdist, _ = machine.hook(root, "build_sdist")
    with tarfile.open(sdist) as archive:
        assert "pair-1.0/common/answer.cuh" in archive.getnames()


def test_no_object_crosses_between_toolkits(machine, project, declaring, toolchain, toolchain_12):
    source = '__global__ void k() {}\nextern "C" int major() { return __CUDACC_VER_MAJOR__; }'
    root = project(files=declaring("SharedLibrary('libtiny', 'k.cu')", k_cu=source))
    for tools, major in ((toolchain_12, 12), (toolchain, 13), (toolchain_12, 12)):
        wheel, _ = machine.hook(root, "build_wheel", CUDA_HOME=tools.toolkit.root)
        assert wheel.name == f"tiny-1.0-py3-none-linux_{platform.machine()}.whl"
        assert machine.call(unpacked(wheel, root / "seen") / "libtiny.so", "major") == major


def test_torchs_spelling_of_a_device_link_and_a_feature_that_only_adds_an_arch(
    machine, project, declaring
):
    flags = "{'nvcc': ['-rdc=true'], 'nvcc_dlink': ['-Xnvlink=--verbose']}"
    extensions = f"""
        SharedLibrary('librdc', 'csrc/rdc_*.cu', dlink=True, extra_compile_args={flags}),
        SharedLibrary('libboth', ['csrc/k.cu', Feature('hopper', adds_archs='9.0a')],
            include_dirs=['include'], extra_compile_args=['-I/research/inc'])"""
    root = project("toolbox", declaring(extensions))
    (root / "pyproject.toml").unlink()
    assert "nvlink info" in machine.build(root)
    assert machine.archs_of_kernels(root / "librdc.so")["_Z10call_twicePi"] == "9.0"
    assert machine.archs_of_kernels(root / "libboth.so") == {"_Z4fillPi": "9.0;9.0a"}


def test_a_build_without_ninja_runs_one_job_at_a_time(machine, project):
    script = """
        from setuptools import setup
        from kernelwright import BuildExtension, SharedLibrary
        setup(name="tiny", py_modules=[], ext_modules=[SharedLibrary("libtiny", "*.c")],
              cmdclass={"build_ext": BuildExtension.with_options(use_ninja=False)})
        """
    # A second compiler that ran beside the first could not make the folder.
    compiler = '#!/bin/sh\nmkdir "$0.busy" || exit 9\ngcc "$@"; s=$?; rmdir "$0.busy"; exit $s\n'
    sources = {f"{name}.c": f"int {name}(void) {{ return 5; }}" for name in "abcd"}
    root = project(files={"setup.py": script, "alone": compiler, **sources})
    (root / "alone").chmod(0o755)
    machine.build(root, CC=root / "alone", MAX_JOBS=4, KERNELWRIGHT_FAST=0)
    assert machine.call(root / "libtiny.so", "d") == 5


@needs_hipcc
def test_the_same_declaration_builds_for_rocm(machine, project, cli, torch_env):
    """The package index has no ROCm torch, so this one is a version file and a real hipify."""
    site = project(
        files={"torch/version.py": "__version__ = '2.11.0'\nhip = '5.2.0'"}, folder="site"
    )
    (site / "torch/utils").symlink_to(torch_env.torch.root / "utils")
    machine = machine.setting(PYTHONPATH=f"{site}:{machine.variables['PYTHONPATH']}")
    root = without_pybind11(project("toolbox"))
    before = {each: each.read_bytes() for each in root.glob("[ci]*/**/*") if each.is_file()}
    rocm = {"PYTORCH_ROCM_ARCH": "gfx90a:xnack-;gfx1030"}
    log = machine.build(root, CC="gcc", CXX="g++", PATH="/usr/bin:/bin", **rocm)
    core = root / "toolbox/libcore.so"
    assert {each: each.read_bytes() for each in root.glob("[ci]*/**/*") if each.is_file()} == before
    assert "Feature wgmma is off" in log
    assert machine.facts(core)["TOOLBOX_BACKEND_ROCM"] == "1"
    assert machine.call(core, "from_k_cu") == 42
    elf = read_elf(core)
    assert any(name.startswith("libamdhip64.so.") for name in elf.needed)
    assert not elf.run_paths

    entries = json.loads((root / "build/compile_commands.json").read_text())
    for entry in entries:
        offloads = "--offload-arch=gfx90a:xnack-" in entry["arguments"]
        assert offloads == ("-ffast-math" in entry["arguments"]) == entry["file"].endswith(".cu")
    assert "gfx1030" in cli("verify", core, "--archs", "gfx90a:xnack- gfx1030").stdout
    assert "gfx908" in cli("verify", core, "--archs", "gfx908", status=1).output


def test_asking_for_a_part_of_a_feature_that_is_off_is_an_error(machine, project, declaring):
    sources = "['a.c', Feature('outer', Feature('inner', 'b.c'), default=False)]"
    root = project(files=declaring(f"SharedLibrary('libtiny', {sources})", a_c="", b_c=""))
    assert "Error code: feature-unavailable" in machine.build(
        root, fails=True, KERNELWRIGHT_ENABLE_INNER=1
    )
