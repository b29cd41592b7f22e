"""Kernels that are compiled in shares give the very bytes of a whole compile."""

import random
import string

import pytest

from kernelwright.files import TEMP_VARIABLE
from kernelwright.launcher.command_line import read_nvcc
from kernelwright.launcher.events import Shares
from kernelwright.launcher.gcc.preprocess import Trim
from kernelwright.launcher.nvcc.cuda_recipe import CudaRecipe
from kernelwright.launcher.prefix_map import PrefixMap
from kernelwright.launcher.shares import race
from kernelwright.launcher.shares.modules import tidied
from kernelwright.launcher.steps import Runner

SM90, SM120 = (f"-gencode=arch=compute_{n},code=[sm_{n},compute_{n}]" for n in (90, 120))

PROGRAM = string.Template("""#include <cassert>
#include <cstdio>
$declarations
$opening
template <class T, int N> __global__ void $bounds first(T* x, const T* y, int n) { T sum = y[N];
  $first
  x[threadIdx.x] = sum;
}
template <int N, class F>
__global__ void second(float* x, F f) {
  using T = float; const T* y = x + 64; int n = blockIdx.x; T sum = f(*x);
  $second
  if (sum > N) return;
  x[N] = sum; }
$linkage __global__ void plain(float* x, const float* y, int n) {
  using T = float; constexpr int N = 3; T sum = *y;
  $third
  *x = sum;
}
$closing
$explicit
void launch(float* x, double* d) {
  $launches
}
""")
#: What a source declares, and the statements by which kernels may use that.
FEATURES = {
    "device variable": ("__device__ int total;", ["sum += total;", "total = N;"]),
    "private variable": ("static __device__ float kept = 2;", ["sum *= kept;", "kept = sum;"]),
    "constant": ("__constant__ float table[8] = {1, 2};", ["sum += table[N % 8];"]),
    "variable template": (
        "template <int N> __device__ int each;",
        ["sum += each<N % 2>++;"],
    ),
    "static local": (
        "__device__ inline int& state() { static int value; return value; }",
        ["sum += state();", "state() = N;"],
    ),
    "kernel's static": ("", ["{ static int calls; sum += calls++; }"]),
    "local table": ("", ["{ const int odd[] = {1, 3, 5, N, 9}; sum += odd[n]; }"]),
    "shared": (
        "",
        ["{ __shared__ T s[N + 32]; s[threadIdx.x] = sum; __syncthreads(); sum += s[n]; }"],
    ),
    "common shared": ("__shared__ int staged[32];", ["staged[n] = N;", "sum += staged[n];"]),
    "dynamic shared": (
        "extern __shared__ float one[];\nextern __shared__ int other[];",
        ["one[n] = sum; sum += one[1];", "sum += other[n];"],
    ),
    "function pointer": (
        "__device__ float twice(float a) { return 2 * a; }\n"
        "__device__ float halve(float a) { return a / 2; }\n"
        "__device__ float (*chosen)(float) = twice;",
        ["sum = chosen(sum);", "chosen = halve;", "sum = (n ? twice : halve)(sum);"],
    ),
    "lambda": ("", ["sum = [&](auto a) { return a * y[N] + n; }(sum);"]),
    "non-inlined": (
        "__device__ __noinline__ float apart(float a, int b) { return a * b + 1; }",
        ["sum += apart(sum, N);", "sum += apart(sum, 2);", "sum += apart(sum, n);"],
    ),
    "own non-inlined": (
        "template <int N, class T> __device__ __noinline__ T own(T a) { return a * N; }",
        ["sum += own<N>(sum);"],
    ),
    "small callee": (
        "template <class T> __device__ T mix(const T* p, int k, int m) {\n"
        "  T a = 0;\n  for (int i = 0; i < k; ++i) a += p[i * m] * (i + m);\n  return a;\n}",
        ["sum += mix(y, 4, N);", "sum += mix(y, n, 2);", "sum += mix(y, N % 2, n);"],
    ),
    "large callee": (
        "__device__ float large(const float* p, float a) {\n"
        + "".join(f"  a = a * p[{i}] + (a > {i} ? p[{i + 1}] : 1 / a);\n" for i in range(90))
        + "  return a;\n}",
        ["sum += large((const float*)y, sum);", "if (N % 4 == 1) sum += large((float*)y, sum);"],
    ),
    "destructor": (
        "struct Scope { int* p; __device__ ~Scope() { *p += 1; } };",
        ["Scope scope{(int*)y};"],
    ),
    "maths": ("", ["sum = sinf(sum);", "sum = pow(double(sum), 1.5 + N);", "sum = sqrt(sum);"]),
    "switch": (
        "",
        ["switch (n) {" + "".join(f"case {i}: sum += y[{i * i}]; break;" for i in range(9)) + "}"],
    ),
    "assembly": ("", ['asm volatile("{\\n.reg .b32 t;\\nmov.b32 t, %0;\\n}\\n" :: "r"(n));']),
    "loop": ("", ["\n#pragma unroll\n  for (int i = 0; i < N + 2; ++i) sum += y[i] * sum;"]),
    "warning": ("", ["{ int idle; }"]),
    "strings": ("", ['if (N % 3 == 0) printf("%d", n);', "assert(n > N);"]),
}


def program(chance, features):
    def statements():
        used = chance.sample(features, chance.randint(1, len(features)))
        return "\n  ".join(chance.choice(FEATURES[name][1]) for name in used)

    launches = [
        f"first<{kind}, {n}><<<1, 1>>>({name}, {name}, 0);"
        for kind, name in (("float", "x"), ("double", "d"))
        for n in chance.sample(range(12), chance.randint(1, 4))
    ]
    launches += [
        f"second<{n}><<<1, 1>>>(x, [] __device__(float a) {{ return a + {n}; }});"
        for n in chance.sample(range(12), chance.randint(0, 2))
    ]
    chance.shuffle(launches)
    is_private = chance.random() < 0.25
    explicit = "template __global__ void first<float, 20>(float*, const float*, int);"
    return PROGRAM.substitute(
        declarations="\n".join(FEATURES[name][0] for name in features),
        opening="namespace {" * is_private,
        closing="}" * is_private,
        bounds=chance.choice(["", "__launch_bounds__(32 * (N + 1))"]),
        linkage=chance.choice(["", "static", 'extern "C"']),
        first=statements(),
        second=statements(),
        third=statements(),
        explicit=chance.choice(["", explicit * (not is_private)]),
        launches="\n  ".join([*launches, "plain<<<1, 1>>>(x, x, 0);"]),
    )


def cicc_step(each, flags):
    runner, source = Runner(each.settings, "k.cu", each.variables), each.project / "k.cu"
    words = ["-c", str(source), "--extended-lambda", "-ccbin", each.settings.ccbin, *flags]
    names = PrefixMap(each.settings.roots)
    recipe = CudaRecipe(each.settings.nvcc, read_nvcc(words), runner, names)
    (cicc,) = recipe.listing.cicc
    text = recipe.preprocessor.run(recipe.preprocess_call(cicc), Trim.NONE).text
    return recipe.tools.cicc(cicc, text, []), runner


def is_joined_and_equal(each, source, flags):
    """Whether the source came from shares. If so, its PTX must be that of the whole compile."""
    each.journal.start()
    (each.project / "k.cu").write_text(source)
    step, runner = cicc_step(each, flags)
    made = race.compile_kernels(step, runner, lambda stub: None)
    (outcome,) = each.journal.events(Shares)
    print(outcome.why or "joined")
    if outcome.why:
        return False
    alone = each.settings._replace(shares=1, cache_dir=f"{each.settings.cache_dir}-whole")
    whole = race.compile_kernels(step, Runner(alone, "k.cu", each.variables), print)["code.ptx"]
    assert made["code.ptx"] == tidied(whole), source
    if "-lineinfo" in flags:
        assert code_in(whole) == code_in(runner.here(step)["code.ptx"]), source
    return True


def code_in(ptx):
    return [line for line in ptx.splitlines() if not line.startswith(b"\t.loc\t")]


def try_seeds(launcher, seeds, tools):
    joined = 0
    for seed in seeds:
        chance = random.Random(seed)
        features = chance.sample(sorted(FEATURES), chance.randint(1, 4))
        print(seed, features, end=" ")
        is_old = seed % 3 == 0
        flags = [SM120 if seed % 4 == 1 else SM90, *chance.choice([[], ["-lineinfo"]])]
        flags += chance.choice([[], ["--use_fast_math"], ["-std=c++20"]])
        each = launcher(str(seed), tools=tools[is_old], shares=chance.randint(2, 3))
        joined += is_joined_and_equal(each, program(chance, features), flags)
    return joined


def test_generated_sources_give_the_ptx_of_a_whole_compile(launcher, toolchain, toolchain_12):
    assert try_seeds(launcher, [*range(8), 277, 294], [toolchain, toolchain_12]) >= 2


COSTLY = """
template <int N> __global__ void costly(float* x) {
  float sum = x[N];
#pragma unroll
  for (int i = 0; i < 300; ++i) sum = sum * x[i + N] + (sum > i ? x[i] : 1 / sum);
  x[threadIdx.x] = sum;
}
template <int... N> void launch(float* x, std::integer_sequence<int, N...>) {
  (costly<N><<<1, 1>>>(x), ...);
}
void launch(float* x) { launch(x, std::make_integer_sequence<int, 72>()); }
"""


def test_idle_cores_compile_shares_and_the_object_is_the_same(launcher, tmp_path):
    objects = []
    for cores in (1, 4):
        each = launcher(str(cores), cores=cores)
        (tmp_path / f"budget-{cores}").mkdir(0o700)
        each.variables[TEMP_VARIABLE] = str(tmp_path / f"budget-{cores}")
        (each.project / "k.cu").write_text(f"#include <utility>{COSTLY}")
        each.run("nvcc", "-c", "k.cu", SM90)
        objects.append((each.project / "k.o").read_bytes())
        assert [event.shares > 1 for event in each.journal.events(Shares)] == [True] * (cores > 1)
    assert objects[0] == objects[1]


@pytest.mark.slow
@pytest.mark.parametrize("first", range(8, 308, 50))
def test_many_more_generated_sources(launcher, toolchain, toolchain_12, first):
    assert try_seeds(launcher, range(first, first + 50), [toolchain, toolchain_12]) >= 10
