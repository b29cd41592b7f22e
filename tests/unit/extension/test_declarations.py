"""From a declaration to its commands, with no compiler."""

import platform
import random
import re
from pathlib import Path

import pytest

from kernelwright import (
    CUTLASS,
    CUTLASS_FMHA,
    CUDAExtension,
    Dependency,
    Feature,
    MakeLibrary,
    SharedLibrary,
    Sources,
)
from kernelwright.arch.gpus import read_gfx
from kernelwright.arch.limit import ArchLimit
from kernelwright.arch.sets import ArchSet
from kernelwright.builder import hipify
from kernelwright.builder.build_plan import plan_libraries
from kernelwright.builder.context import TO_SHIP, BuildContext, Compilers, Duties
from kernelwright.config import Config
from kernelwright.config.switches import Switches
from kernelwright.environment import Environment
from kernelwright.errors import InputError, KernelwrightError, ToolchainError
from kernelwright.extension.building import asked_backend, compilers_for
from kernelwright.extension.selection import Selector
from kernelwright.toolchain import rocm
from kernelwright.toolchain.host import HostCompiler
from kernelwright.toolchain.toolkit import toolkit_at
from kernelwright.toolchain.torch import TorchInstall
from kernelwright.versions import Release

archs = ArchSet.from_canonical


def touch(*paths, text=""):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


@pytest.fixture(autouse=True)
def in_a_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("kernelwright.extension.selection.import_path", lambda: [tmp_path / "site"])
    touch("a.cpp", "b.cpp", "k.cu", "w.cu", "h.hip")


def context_for(request, backend="cuda", cuda=(13, 0), torch="2.11.0"):
    install = TorchInstall(Path("/torch"), torch, Release(13, 0), None, True)
    host = HostCompiler(("gcc",), ("g++",), Path("g++"), "")
    compilers = Compilers(host, None, None, install, Path("/python"))
    if backend == "cuda":
        toolkit = toolkit_at(Path("/cuda"), Path("/cuda/bin/nvcc"), str(Release(*cuda)), "a test")
        compilers = compilers._replace(toolkit=toolkit, view=toolkit)
    if backend == "rocm":
        compilers = compilers._replace(rocm=rocm.RocmSdk(Path("/rocm"), Release(7, 0), Path(), ""))
    wanted = archs(request if backend == "cuda" else "")
    gfx = request.split() if backend == "rocm" else ()
    return BuildContext(compilers, wanted, Path("/build"), Path.cwd(), gfx)


def select(extension, request="9.0", backend="cuda", cuda=(13, 0), duties=None, **variables):
    context = context_for(request, backend, cuda)._replace(duties=duties or Duties())
    selector = Selector(context, Switches(Environment(variables), "P"), print)
    return selector.library(extension.group(), extension.library(backend, "P"))


def names(library):
    return sorted(source.name for source in library.sources)


def commands(extension, torch="2.11.0"):
    site = context_for("9.0", torch=torch)
    return [action.command for action in plan_libraries([select(extension)], site).actions]


@pytest.mark.parametrize(
    ("limit", "kept"),
    [
        ("9.0a", "9.0a"),
        ("sm_90", "9.0;9.0a"),
        (">= 9.0, <12.0", "9.0;9.0a;10.0;10.3f"),
        (">10.3", "12.0+PTX"),
        ("10.0f", "10.3f"),
        ("gfx90a", ""),
    ],
)
def test_a_limit_narrows_the_request(limit, kept):
    request = archs("8.0 9.0 9.0a 10.0 10.3f 12.0+PTX")
    assert str(ArchLimit.read(limit, "archs").of(request)) == kept


def test_any_limit_or_gfx_list_is_read_or_refused_by_its_origin():
    rng, request = random.Random(0), archs("8.0 9.0a 12.0+PTX")
    pieces = [*"<>= ,;:.+-af9", "9.0", "8.6", "sm_", "gfx", "90a", "gfx942", ":xnack-", "²"]
    for _ in range(3000):
        text = "".join(rng.choices(pieces, k=rng.randrange(5)))
        try:
            assert not ArchLimit.read(text, "here").of(request).minus(request)
        except InputError as error:
            assert error.message.startswith("here")
        try:
            targets = read_gfx(text, "here")
        except InputError as error:
            assert error.message.startswith("here")
        else:
            assert read_gfx(";".join(targets), "here") == targets


def test_a_gfx_target_with_features_is_one_token():
    found = read_gfx("mi200;gfx942:xnack-:sramecc+", "PYTORCH_ROCM_ARCH")
    assert found == ("gfx90a", "gfx942:sramecc+:xnack-")


def test_a_glob_leaves_a_source_to_the_group_that_names_it():
    elsewhere = "aarch64" if platform.machine() == "x86_64" else "x86_64"
    parts = [Sources("*.cpp"), Sources("b.cpp", platforms=elsewhere), "*.cu"]
    extension = CUDAExtension("m", [*parts, Sources(Path().glob("w.*"), archs="9.0a")])
    assert names(select(extension)) == ["a.cpp", "k.cu"]
    assert names(select(extension, "9.0a 12.0")) == ["a.cpp", "k.cu", "w.cu"]


def test_a_source_that_is_added_afterwards_is_built():
    extension = CUDAExtension("m", "a.cpp")
    extension.sources.append("b.cpp")
    assert names(select(extension)) == ["a.cpp", "b.cpp"]


@pytest.mark.parametrize(
    ("backend", "request_", "sources", "libraries"),
    [
        ("cuda", "9.0", ["a.cpp", "k.cu"], ["m", "cublas", "cuda"]),
        ("rocm", "gfx90a", ["a.cpp", "h.hip", "k.cu"], ["m", "hipblas"]),
        ("cpu", "", ["a.cpp", "b.cpp"], ["m", "gomp"]),
    ],
)
def test_sources_and_libraries_follow_the_backend(backend, request_, sources, libraries):
    parts = ["a.cpp", "k.cu", "h.hip", Sources("b.cpp", backends="cpu", libraries="gomp")]
    extension = CUDAExtension("m", parts, libraries=["m", "cublas", "cuda"])
    library = select(extension, request_, backend)
    assert (names(library), library.libraries) == (sources, libraries)


@pytest.mark.parametrize(
    ("adds", "request_", "cuda", "built"),
    [
        ("9.0a", "8.0 9.0+PTX", (13, 0), "9.0a"),
        ("9.0a", "9.0a", (13, 0), "9.0a"),
        ("9.0a", "8.0+PTX 12.0", (13, 0), None),
        ("10.0f", "10.0", (12, 8), None),
        ("10.0f", "10.3", (12, 9), "10.0f"),
    ],
)
def test_a_feature_adds_its_arch_only_where_it_is_targeted_and_possible(
    adds, request_, cuda, built
):
    extension = CUDAExtension("m", ["k.cu", Feature("fast", ["w.cu", "a.cpp"], adds_archs=adds)])
    library = select(extension, request_, cuda=cuda)
    assert ("P_WITH_FAST" in dict(library.macros)) == bool(built)
    assert names(library) == (["a.cpp", "k.cu", "w.cu"] if built else ["k.cu"])
    if built:
        assert str(library.options_of(Path.cwd() / "w.cu").archs or request_) == built


def test_a_feature_goes_with_its_device_code_and_takes_inner_features_along(refused):
    inner = Feature("inner", "b.cpp")
    outer = Feature("outer", ["a.cpp", Sources("w.cu", archs=">=8.0"), inner], default=False)
    extension = CUDAExtension("m", ["k.cu", outer])
    assert names(select(extension)) == ["k.cu"]
    assert names(select(extension, P_ENABLE_OUTER="On")) == ["a.cpp", "b.cpp", "k.cu", "w.cu"]
    with refused(KernelwrightError, "feature-unavailable"):
        select(extension, "7.5", P_ENABLE_OUTER="1")
    assert select(extension, backend="cpu", duties=TO_SHIP, P_ENABLE_OUTER="1") is None


def test_cutlass_is_taken_from_the_first_place_that_has_it(refused):
    places = ["site/tilelang/3rdparty/cutlass", "site/flashinfer/data/cutlass", "site/torch"]
    extension = CUDAExtension("m", "k.cu", dependencies=[CUTLASS.at("mine")])
    for place in [*places, "site/cutlass_library/source", "mine"]:
        touch(f"{place}/include/cutlass/cutlass.h")
        assert select(extension).include_dirs == [Path.cwd() / place / "include"]
    for named in ("site/torch", "site/torch/include"):
        library = select(extension, P_CUTLASS_PATH=named)
        assert library.include_dirs == [Path.cwd() / "site/torch/include"]
    with refused(KernelwrightError, "missing-dependency"):
        select(extension, P_CUTLASS_PATH="site")


def test_the_parts_of_cutlass_never_come_from_another_copy(refused):
    touch(f"site/torch/{CUTLASS.marker}", f"site/flashinfer/data/cutlass/{CUTLASS_FMHA.marker}")
    with refused(
        ToolchainError, "missing-dependency", re.compile(r"cutlass_fmha .*site-packages/torch")
    ):
        select(CUDAExtension("m", "k.cu", dependencies=[CUTLASS_FMHA]))


def test_a_wrong_path_is_an_error_even_for_an_optional_feature(refused):
    extension = CUDAExtension("m", ["k.cu", Feature("gemm", "w.cu", dependencies=[CUTLASS])])
    assert names(select(extension)) == ["k.cu"]
    with refused(KernelwrightError, "missing-dependency"):
        select(extension, P_CUTLASS_PATH="/nowhere")


def test_a_circle_of_dependencies_is_refused(refused):
    first = Dependency("a", "a.cpp", ".", needs=[Dependency("b", "", needs=[Dependency("a", "")])])
    with refused(InputError, "circular-dependency", "a -> b -> a"):
        select(CUDAExtension("m", "k.cu", dependencies=[first]))


@pytest.mark.parametrize(
    ("declare", "code", "fact"),
    [
        (lambda: CUDAExtension("my-pkg._C", "k.cu"), "bad-extension", "'my-pkg._C'"),
        (lambda: CUDAExtension("m", "src/*.cu"), "missing-source", "src/*.cu"),
        (lambda: CUDAExtension("m", ["k.cu", "k.h"]), "not-a-source", "k.h"),
        (lambda: CUDAExtension("m", [["k.cu"]]), "bad-extension", "['k.cu']"),
        (lambda: CUDAExtension("m", []), "no-sources", " m "),
        (lambda: CUDAExtension("m", "k.cu", backend="cuda"), "bad-extension", "'backends'"),
        (lambda: CUDAExtension("m", "k.cu", backends="hip"), "bad-extension", "'hip'"),
        (lambda: CUDAExtension("m", "k.cu", platforms="x86-64"), "bad-extension", "x86_64"),
        (lambda: CUDAExtension("m", "k.cu", cxx_std=21), "bad-setting", "14, 17, 20 or 23"),
        (lambda: CUDAExtension("m", "k.cu", stable_abi=2.10), "bad-extension", "stable_abi=2.1 "),
        (
            lambda: CUDAExtension("m", "k.cu", dependencies=["cutlass"]),
            "bad-extension",
            "'cutlass'",
        ),
        (
            lambda: CUDAExtension("m", "k.cu", extra_compile_args={"nvvc": []}),
            "bad-extension",
            "'nvcc'",
        ),
        (lambda: CUDAExtension("m", Sources("k.cu", archs="hopper")), "bad-archs", "'hopper'"),
        (lambda: CUDAExtension("m", Sources("k.cu", archs=9.0)), "bad-extension", "9.0"),
        (lambda: CUDAExtension("m", Sources("k.cu", flags="-O2 -g")), "bad-extension", "'-O2 -g'"),
        (lambda: CUDAExtension("m", Feature("a b", "k.cu")), "bad-extension", "'a b'"),
        (lambda: SharedLibrary("m", "k.cu", stable_abi="2.10"), "bad-extension", "stable_abi."),
        (lambda: MakeLibrary("m", "."), "no-makefile", "Makefile"),
    ],
)
def test_a_wrong_declaration_ends_setup_py_with_a_message(declare, code, fact):
    with pytest.raises(SystemExit) as caught:
        declare()
    assert str(caught.value).endswith(f"Error code: {code}") and fact in str(caught.value)


@pytest.mark.parametrize(("torch", "flag"), [("2.11.0", "-std=c++17"), ("2.14.0", "-std=c++20")])
def test_the_standard_comes_from_torch(torch, flag):
    host, device, *_ = commands(CUDAExtension("m", ["a.cpp", "k.cu"]), torch)
    assert flag in host
    assert flag in device


@pytest.mark.parametrize(
    ("keywords", "code"),
    [
        ({"cxx_std": 17}, "cxx-std-too-old"),
        ({"extra_compile_args": {"nvcc": ["-std", "c++17"]}}, "cxx-std-too-old"),
        ({"extra_compile_args": {"nvcc": ["-arch=sm_80"]}}, "own-arch-flags"),
        ({"stable_abi": "2.15"}, "torch-too-old"),
        ({"rdc": True}, "rdc-unsupported"),
    ],
)
def test_what_cannot_compile_is_explained_first(keywords, code, refused):
    parts = ["k.cu", Feature("fast", "w.cu", adds_archs="9.0a")]
    with refused(KernelwrightError, code):
        commands(CUDAExtension("m", parts, **keywords), "2.14.0")


def test_flags_that_merely_spell_arch_leave_the_archs_alone():
    flags = {"nvcc": ["-I/research/inc", "-Xcompiler=-march=x86-64-v3"]}
    device = commands(CUDAExtension("m", "k.cu", extra_compile_args=flags))[0]
    assert "-gencode=arch=compute_90,code=sm_90" in device


def test_nvccs_flags_are_translated_for_hipcc_or_refused_by_name(refused):
    flags = ["--use_fast_math", "-O3", "-D", "A=1", "-Xcompiler", "-Wall,-fopenmp", "-t4"]
    assert hipify.hipcc_flags(flags, "m") == ["-ffast-math", "-O3", "-DA=1", "-Wall", "-fopenmp"]
    with refused(InputError, "no-hipcc-flag", "-Xptxas -v"):
        hipify.hipcc_flags(["-Xptxas", "-v"], "m")
    with refused(KernelwrightError, "own-arch-flags"):
        hipify.check_flags(["--offload-arch=gfx90a"], "m")


@pytest.mark.parametrize(
    ("variables", "backend"),
    [({}, None), ({"P_BUILD_CUDA": "FALSE"}, "cpu"), ({"P_BACKEND": "ROCm"}, "rocm")],
)
def test_the_backend_can_be_asked_for(variables, backend):
    assert asked_backend(Switches(Environment(variables), "P")) == backend


def test_two_requests_for_a_backend_must_agree(refused):
    with refused(InputError, "conflicting-settings", "P_BACKEND", "P_BUILD_CUDA"):
        asked_backend(Switches(Environment({"P_BACKEND": "cpu", "P_BUILD_CUDA": "1"}), "P"))


def test_rocm_is_found_in_its_wheel_or_every_place_is_listed(tmp_path, monkeypatch, refused):
    monkeypatch.setattr(rocm, "USUAL_HOME", tmp_path / "opt/rocm")
    monkeypatch.setattr(rocm, "SYSTEM_HOME", tmp_path / "usr")
    sdk = tmp_path / "_rocm_sdk_core"
    touch(sdk / "bin/hipcc")
    (sdk / "bin/hipcc").chmod(0o755)
    places = re.compile(r"(?s)ROCM_HOME.*_rocm_sdk_core \(pip\).*libamdhip64.*opt/rocm.*usr")
    with refused(ToolchainError, "no-toolkit", places):
        rocm.find_rocm(Environment({}), None, [tmp_path])
    version = "#define HIP_VERSION_MAJOR 7\n#define HIP_VERSION_MINOR 1\n"
    touch(sdk / "lib/libamdhip64.so.7", sdk / "include/hip/hip_version.h", text=version)
    found = rocm.find_rocm(Environment({}), None, [tmp_path])
    assert (found.release, found.runtime) == ((7, 1), sdk / "lib/libamdhip64.so.7")


def test_an_aarch64_host_takes_the_sbsa_layout(tmp_path, monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    touch("targets/sbsa-linux/include/cuda.h", "targets/sbsa-linux/lib/stubs/libcuda.so")
    toolkit = toolkit_at(tmp_path, tmp_path / "bin/nvcc", "13.0", "a test")
    assert toolkit.include_dirs == (tmp_path / "targets/sbsa-linux/include",)
    assert toolkit.stub_dirs == (tmp_path / "targets/sbsa-linux/lib/stubs",)


@pytest.mark.parametrize(
    ("sources", "variables", "falls_back"),
    [
        (["a.cpp", Feature("gpu", "k.cu")], {}, True),
        (["a.cpp", Feature("gpu", "k.cu")], {"P_BUILD_CUDA": "1"}, False),
        (["a.cpp", "k.cu"], {}, False),
    ],
)
def test_only_optional_device_code_does_without_a_toolkit(
    monkeypatch, sources, variables, falls_back, refused
):
    def without_toolkit(backend, *_, **__):
        if backend == "cuda":
            raise ToolchainError("No CUDA toolkit was found.", code="no-toolkit")
        return backend

    monkeypatch.setattr("kernelwright.extension.building.installed_compilers", without_toolkit)
    monkeypatch.setattr("kernelwright.extension.building.installed_torch", lambda: None)
    arguments = ([SharedLibrary("m", sources)], Config(), Switches(Environment(variables), "P"))
    if falls_back:
        assert compilers_for(*arguments) == "cpu"
    else:
        with refused(KernelwrightError, "no-toolkit"):
            compilers_for(*arguments)
