"""Kernels are compiled once, and what is reused equals what a cold compile gives."""

import random
import string
import subprocess
import time

import pytest

from kernelwright.launcher.command_line import read_nvcc
from kernelwright.launcher.events import Cubins, Unshared
from kernelwright.launcher.gcc.preprocess import Trim
from kernelwright.launcher.nvcc.cuda_recipe import CudaRecipe
from kernelwright.launcher.nvcc.kernel_reuse import KernelReuse
from kernelwright.launcher.prefix_map import PrefixMap
from kernelwright.launcher.steps import Runner

SM80, SM90 = (f"-gencode=arch=compute_{n},code=sm_{n}" for n in (80, 90))
SOURCE = """#include <torch.h>
{above}
namespace {{
__device__ int calls;
template <int N> __global__ void scale(float* x) {{
  int idle;
  x[threadIdx.x] *= torch_factor() * N + atomicAdd(&calls, 1);
}}
}}
int launch(float* x) {{ scale<{factor}><<<1, 32>>>(x); return {result} + torch_version(); }}
"""
TORCH = """{padding}
inline int torch_version() {{ return {version}; }}
inline __device__ int torch_factor() {{ return 7; }}
"""


def compile_version(each, *flags, version=1, above="", factor=3, result=0):
    library = each.project.parent / "library"
    library.mkdir(exist_ok=True)
    (library / "torch.h").write_text(TORCH.format(padding="\n" * version, version=version))
    (each.project / "k.cu").write_text(SOURCE.format(above=above, factor=factor, result=result))
    time.sleep(0.02)
    said = each.run("nvcc", "-c", "k.cu", f"-I{library}", SM80, *flags).stderr
    return (each.project / "k.o").read_bytes(), said.replace(str(each.project), "")


@pytest.mark.parametrize("tools", ["toolchain", "toolchain_12"])
def test_another_torch_standard_and_host_code_reuse_the_kernels(launcher, tools, request):
    tools = request.getfixturevalue(tools)
    warm = launcher("warm", tools=tools, front_end_share=0)
    compile_version(warm, "-std=c++17")
    assert {"cicc", "ptxas"} <= set(warm.steps_run)

    edit = {"version": 2, "above": "\n\nint added() { return 1; }", "result": 5}
    reused = compile_version(warm, "-std=c++20", **edit)
    assert not {"cicc", "ptxas"} & set(warm.steps_run)
    assert "k.cu(8): warning" in reused[1]
    assert reused == compile_version(launcher("cold", tools=tools), "-std=c++20", **edit)

    compile_version(warm, factor=4)
    assert {"cicc", "ptxas"} <= set(warm.steps_run)


WITH_CUB = """#include <cub/block/block_load.cuh>
#include <cuda/std/concepts>
using Swap = decltype(cuda::std::ranges::swap);
template <class T> __device__ const char* name_of() { return __PRETTY_FUNCTION__; }
template <class T> __global__ void k(const char** x) { *x = name_of<%s>(); }
void launch(const char** x) { k<%s><<<1, 1>>>(x); }
"""


@pytest.mark.parametrize(
    ("types", "is_shared"),
    [(("int", "int"), True), (("int", "Swap"), False), (("Swap", "int"), False)],
    ids=["unused", "in a symbol", "in a string"],
)
def test_standards_share_kernels_with_cub_unless_its_namespace_shows(launcher, types, is_shared):
    def compile_as(each, standard, below=""):
        (each.project / "k.cu").write_text(WITH_CUB % types + below)
        time.sleep(0.02)
        each.run("nvcc", "-c", "k.cu", SM80, standard)
        return (each.project / "k.o").read_bytes()

    warm = launcher("warm", front_end_share=0)
    compile_as(warm, "-std=c++17")
    made = compile_as(warm, "-std=c++20")
    assert ("cicc" not in warm.steps_run) == is_shared
    assert made == compile_as(launcher("cold"), "-std=c++20")
    compile_as(warm, "-std=c++20", below="int added() { return 1; }")
    assert "cicc" not in warm.steps_run


IN_LAMBDAS = """#include <cub/block/block_load.cuh>
struct Log { Log(); };
template <int N> __global__ void k(float* x) {
  using Load = cub::BlockLoad<float, 128, 4, cub::BLOCK_LOAD_WARP_TRANSPOSE>;
  __shared__ Load::TempStorage storage;
  float items[4];
  Load(storage).Load(x, items, N);
  *x = items[2];
}
template <int N> void launch(float* x) { [&] { [&] { %s k<N><<<N, 128>>>(x); }(); }(); }
void launch_all(float* x) { launch<1>(x), launch<2>(x); }
"""


def test_host_code_in_a_launching_lambda_does_not_compile_the_kernels(launcher):
    def compile_with(each, statement):
        (each.project / "k.cu").write_text(IN_LAMBDAS % statement)
        time.sleep(0.02)
        said = each.run("nvcc", "-c", "k.cu", SM80, "--expt-relaxed-constexpr").stderr
        return (each.project / "k.o").read_bytes(), said

    warm = launcher("warm", front_end_share=0)
    compile_with(warm, "")
    made = compile_with(warm, "Log log;")
    assert "cicc" not in warm.steps_run
    assert made == compile_with(launcher("cold"), "Log log;")


def test_the_host_compile_does_not_depend_on_the_working_folder(launcher):
    each = launcher()
    (each.project / "k.cu").write_text("__global__ void k(int* x) { *x = 1; }")
    for number, folder in enumerate((each.project / "a", each.project / "b")):
        folder.mkdir()
        each.journal.start()
        words = ["-c", str(each.project / "k.cu"), SM80, "--extended-lambda", f"-DUNUSED={number}"]
        subprocess.run(each.command("nvcc", *words), cwd=folder, check=True)
    assert "preprocess" in each.steps_run
    assert "compile" not in each.steps_run


def test_cells_side_by_side_wait_for_one_result(launcher):
    cells = [launcher(name, front_end_share=0) for name in "ab"]
    cells[1].settings = cells[1].settings._replace(cache_dir=cells[0].settings.cache_dir)
    children = []
    for number, each in enumerate(cells):
        kernel = "__global__ void k(int* x) { *x = 1; }"
        (each.project / "k.cu").write_text("\n" * number + f"int n = {number};\n{kernel}")
        children.append(
            subprocess.Popen(each.command("nvcc", "-c", "k.cu", SM80), cwd=each.project)
        )
    assert [child.wait() for child in children] == [0, 0]
    steps = cells[0].steps_run + cells[1].steps_run
    assert (steps.count("cicc"), steps.count("ptxas")) == (1, 1)


def test_the_self_check_compiles_the_kernels_for_one_torch_only(launcher):
    each = launcher(front_end_share=0, self_check=True)
    compile_version(each)
    assert "plain" in each.steps_run
    compile_version(each, version=2)
    assert each.last.checked.startswith("1 kernels")
    assert not {"plain", "cicc", "ptxas"} & set(each.steps_run)


def test_a_first_compile_does_not_pay_for_a_key(launcher):
    each = launcher(front_end_share=0)
    compile_version(each, "-diag-suppress=177")
    assert "kernel key" not in each.steps_run
    for version, keys in ((2, 2), (3, 1)):
        compile_version(each, "-diag-suppress=177", version=version)
        assert "cicc" not in each.steps_run
        assert each.steps_run.count("kernel key") <= keys


def test_a_small_file_does_not_pay_for_a_key(launcher):
    each = launcher()
    for version in (1, 2):
        compile_version(each, version=version)
        assert "kernel key" not in each.steps_run
    assert "ptxas" not in each.steps_run


def test_line_info_that_keeps_cells_from_sharing_is_noticed(launcher):
    each = launcher(front_end_share=0)
    for version in (1, 2):
        compile_version(each, "-lineinfo", version=version)
    assert "cicc" in each.steps_run
    assert each.journal.events(Unshared)
    assert each.journal.events(Cubins)[0].line_info_bytes > 0


# ptxas notes its options. With the first ones, a second digit would not fit the note's padding.
@pytest.mark.parametrize(
    "flags",
    [
        [SM80],
        [SM80, "-lineinfo"],
        ["-arch=sm_120", "-Xptxas=-v"],
        [SM80, "-Xptxas=-e=_Z1kILi0EEvPi"],
    ],
)
def test_the_number_of_cores_never_changes_the_bytes(launcher, flags):
    bulk = f'asm volatile("/* {"x" * 200_000} */");'  # Only much PTX is given threads.
    source = f"template <int N> __global__ void k(int* x) {{ {bulk} x[N] = *x; }}\n"
    source += "".join(f"template __global__ void k<{n}>(int*);\n" for n in range(8))
    made = set()
    for cores in (1, 64):
        each = launcher(str(cores), cores=cores, memory_bytes=1 << 40, verbose=True)
        (each.project / "k.cu").write_text(source)
        assert "--split-compile" in each.run("nvcc", "-c", "k.cu", *flags).stderr
        assert flags[0] != SM80 or list(each.steps_run).count("ptxas") == 1
        made.add((each.project / "k.o").read_bytes())
    assert len(made) == 1


@pytest.mark.parametrize("mode", [[], ["-rdc=true"]])
def test_one_source_can_be_in_a_library_twice(launcher, mode):
    each = launcher(archs="8.0")
    kernel = "namespace { __global__ void k(int* x) { *x = VALUE; } }"
    (each.project / "k.cu").write_text(f"{kernel}\nvoid NAME() {{ k<<<1, 1>>>(0); }}")
    for name, value in (("a", 0x1111), ("b", 0x2222)):
        macros = [f"-DNAME={name}", f"-DVALUE={value}"]
        each.run("nvcc", "-c", "k.cu", "-o", f"{name}.o", SM80, "-Xcompiler=-fPIC", *macros, *mode)
    folders = [f"-L{folder}" for folder in each.toolkit.library_dirs]
    each.run("g++", "-shared", "a.o", "b.o", *folders, "-o", "both.so")
    dump = [each.toolkit.nvcc.with_name("cuobjdump"), "-sass", each.project / "both.so"]
    code = subprocess.run(dump, capture_output=True, text=True).stdout
    assert "00001111" in code and "00002222" in code

    (each.project / "copy.o").write_bytes((each.project / "a.o").read_bytes())
    assert "the same names" in each.run("g++", "-shared", "a.o", "copy.o", status=1).stderr


#: Stands in for cuda_runtime.h, which would take nine tenths of the time of each compile.
RUNTIME = """
#define __global__ __attribute__((global))
#define __device__ __attribute__((device))
#define __host__ __attribute__((host))
#define __constant__ __attribute__((constant))
#define __shared__ __attribute__((shared))
struct __attribute__((device_builtin)) uint3 { unsigned x, y, z; };
struct __attribute__((device_builtin)) dim3 {
  unsigned x, y, z;
  __host__ __device__ constexpr dim3(unsigned x = 1) : x(x), y(1), z(1) {}
};
extern "C" {
extern const uint3 __attribute__((device_builtin)) threadIdx;
__host__ __device__ unsigned __cudaPushCallConfiguration(dim3, dim3, unsigned long = 0, void* = 0);
}
"""
PROGRAM = string.Template("""$comment
$blank_lines
#include "runtime.h"
$host_above
constexpr int kShared = $shared;
$pack
struct $alignment Pair { char tag; $member value; };
__constant__ int table[2] = {1, $table};
$variable __device__ int counter = $counter;
inline __host__ __device__ int where(int line = __builtin_LINE()) { return line; }
$inlining __device__ float helper(float a, float b) { return $formula; }
$namespace {
template <class T, int N> __global__ void $bounds kernel(T* $restrict x, const T* y, Pair p) {
  $idle
  __shared__ $volatile T staged[$staged];
  $pragma
  for (int i = 0; i < N * kShared; ++i) x[i] += helper(y[i], p.value) + table[i & 1];
  staged[threadIdx.x] = *x;
  $assume
  $assembly
  x[1] = staged[1] + counter + $position;
}
}
using namespace outer;
int launch(float* x) {
  $host_body
  kernel<float, $size><<<$blocks, kShared>>>(x, x, {});
  $other_launch
  [&] { $in_lambda kernel<float, 1><<<1, 1>>>(x, x, {}); }();
  return where();
}
$host_below
""")
#: The first of each is the usual one. A number stands for any value at all.
HOST_EDITS = {
    "comment": ["", "// {n}", "/* {n}\n*/"],
    "blank_lines": ["", "\n", "\n\n\n", "#line {n}"],
    "host_above": ["", "static int a() {{ return {n}; }}", "int b = {n};", "struct S{n} {{}};"],
    "host_body": ["", "x += {n};", "auto f = [] {{ return {n}; }}; x += f();"],
    "host_below": ["", "int c{n}() {{ return 1; }}", 'const char* t = R"({n}\n)";'],
    "blocks": ["1", "{n}"],
    "in_lambda": ["", "struct Log {{ ~Log() {{}} }} log;", 'const char* s = "{n}<<<"; x += *s;'],
    "std": ["-std=c++17", "-std=c++20"],
}
DEVICE_EDITS = {
    "shared": ["4", "5", "32"],
    "pack": ["", "#pragma pack(1)"],
    "alignment": ["", "alignas(16)"],
    "member": ["float", "int", "double"],
    "table": ["2", "3"],
    "variable": ["", "static", "volatile", "__attribute__((aligned(64)))"],
    "counter": ["0", "9"],
    "inlining": ["inline", "__attribute__((noinline))", "__attribute__((always_inline)) inline"],
    "formula": ["a * b + 1", "a / b", "a * b + 1.0", "a * b - 0.f", "a * b + 0.f"],
    "namespace": ["namespace outer", "namespace outer {{}} namespace"],
    "bounds": ["", "__attribute__((launch_bounds(64)))", "__attribute__((launch_bounds(64, 2)))"],
    "restrict": ["", "__restrict__"],
    "idle": ["", "int idle;"],
    "volatile": ["", "volatile"],
    "staged": ["32", "64"],
    "pragma": ["", "#pragma unroll", "#pragma unroll 1", "#pragma unroll 2"],
    "assume": ["", "__builtin_assume(threadIdx.x < 4);"],
    "assembly": ["", 'asm volatile("membar.gl;");', 'asm volatile("membar.cta;" ::: "memory");'],
    "position": [
        *("0", "__LINE__", "__builtin_LINE()", "where()", "where() % 2", "(where() > 35)"),
        *("sizeof(char[__builtin_LINE()])", "__builtin_FILE()[1]", 'sizeof("<<<")'),
    ],
    "size": ["2", "3"],
    "other_launch": ["", "kernel<float, 7><<<1, 1>>>(x, x, {{}});", "(void)kernel<int, 2>;"],
    "flag": [
        *("-O2", "--use_fast_math", "-fmad=false", "-prec-div=false", "-ftz=true", "-restrict"),
        *("-lineinfo", "-G", "-g", "-rdc=true", "-extra-device-vectorization", "-Xcicc=-O1"),
    ],
}


def kernels_of(each, flags):
    """Runs the device side of a compile up to the PTX, in this process."""
    each.journal.start()
    runner, source = Runner(each.settings, "k.cu", each.variables), each.project / "k.cu"
    words = ["-c", str(source), SM90, "-D__CUDA_RUNTIME_H__", "-ccbin", each.settings.ccbin, *flags]
    recipe = CudaRecipe(
        each.settings.nvcc, read_nvcc(words), runner, PrefixMap(each.settings.roots)
    )
    (cicc,) = recipe.listing.cicc
    call = recipe.preprocess_call(cicc)
    text = recipe.preprocessor.run(call, Trim.NONE).text
    step = recipe.tools.cicc(cicc, text, [])

    def run(runner):
        has_debug_info = recipe.listing.host_compile.line.has_debug_info
        reuse = KernelReuse(step, has_debug_info, recipe.preprocessor, runner)
        with reuse.kernels() as kernels:
            kernels.remember()
        return kernels[:3]

    warm = run(runner)
    was_reused = "kernel key" in each.steps_run and "cicc" not in each.steps_run
    if "cicc" in each.steps_run:
        return warm, warm, False
    empty = each.project.parent / f"cold/{time.time_ns()}"
    cold = each.settings._replace(cache_dir=str(empty), front_end_share=1e9)
    return warm, run(Runner(cold, "k.cu", each.variables)), was_reused


@pytest.mark.parametrize(
    ("seed", "edits"), [(1, 30), pytest.param(2, 1000, marks=pytest.mark.slow)]
)
def test_no_edit_is_served_kernels_that_differ_from_a_cold_compile(launcher, seed, edits):
    each, chance = launcher(front_end_share=0), random.Random(seed)
    (each.project / "runtime.h").write_text(RUNTIME)
    choices = HOST_EDITS | DEVICE_EDITS
    usual = {name: variants[0].format() for name, variants in choices.items()}
    state, reused = dict(usual), 0
    for _ in range(edits):
        name = chance.choice(list(HOST_EDITS if chance.random() < 0.55 else DEVICE_EDITS))
        if name in DEVICE_EDITS and chance.random() < 0.7:
            # Staying near the usual kernels, an edit meets the results that it could be taken for.
            state |= {other: usual[other] for other in DEVICE_EDITS}
        before = state[name]
        while state[name] == before:
            state[name] = chance.choice(choices[name]).format(n=chance.randrange(1, 999))
        (each.project / "k.cu").write_text(PROGRAM.substitute(state))
        warm, cold, was_reused = kernels_of(each, [state["std"], state["flag"]])
        assert warm == cold, {name: text for name, text in state.items() if text != usual[name]}
        reused += was_reused
    print(f"{reused} of {edits} edits reused kernels")
    assert reused >= edits // 5
