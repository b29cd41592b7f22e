"""The self-check with the real compilers: it catches each kind of difference, and only those."""

import pytest

from kernelwright.files import write_atomically

#: FAST is 1 in the text that the launcher preprocesses, and 0 in a plain compile.
TWO_FACED_GCC = """#!/bin/sh
case "$*" in *" -fno-working-directory "*) fast=1;; *) fast=0;; esac
# Asked what it would do, it denies all, or the launcher would not trim.
case "$*" in *"-###"*) exec {0} "$@";; esac
exec {0} -DFAST=$fast "$@"
"""
#: Each source, and a word that the error must have.
HOST_DIFFERENCES = {
    "code": ("int f(int x) { return x + 1 + FAST; }", "_Z1fi"),
    "overload": (
        "void g(int); void g(long);\n#if FAST\nvoid f() { g(1); }\n#else\n"
        "void f() { g(1L); }\n#endif",
        "_Z1gl",
    ),
    "table": ("static const int t[] = {1, 2, 3, FAST}; int f(int i) { return t[i]; }", "_ZL1t"),
    "local-table": ("int f(int i) { static int t[99] = {1, 0, FAST}; return t[i]; }", "_ZZ1fiE1t"),
    "global": ("int answer = 41 + FAST;", "answer"),
    "bss-size": ("char room[64 + FAST];", "room"),
    "alignment": ("alignas(64 << FAST) char room[8];", "room"),
    "tls": ("thread_local int mine = 1 + FAST;", "mine"),
    "tls-size": ("thread_local char mine[1 + FAST];", "mine"),
    "upper-half": ("double f() { return FAST ? 2.0 : 4.0; }", "_Z1fv"),
    "lower-half": ("double f() { return FAST ? 0x1.0000000000001p0 : 1.0; }", "_Z1fv"),
    "long-double": ("long double f() { return FAST ? 3.0L : 6.0L; }", "_Z1fv"),
    "string": ('const char* f() { return FAST ? "one" : "two"; }', "two"),
    "after-a-nul": ('const char* f() { return FAST ? "a\\0b" : "a\\0c"; }', "_Z1fv"),
    "wide-string": ('const wchar_t* f() { return FAST ? L"ab" : L"ac"; }', "_Z1fv"),
    "string-in-data": ('const char* names[] = {"a", FAST ? "b" : "c"};', "names"),
    "pointer": ("extern int a, b; int* chosen = FAST ? &a : &b;", "chosen"),
    "addend": ("extern int a[2]; int* chosen = a + FAST;", "chosen"),
    "vtable": (
        "struct A { virtual void f(); virtual void g(); };\nstruct B : A { void f();\n"
        "#if FAST\nvoid g();\n#endif\n}; void B::f() {}",
        "_ZTV1B",
    ),
    "only-initialiser": ("int g();\n#if !FAST\nstatic int x = g();\n#endif", ".init_array"),
    "one-initialiser": (
        "int g(); static int x = g();\n#if !FAST\nstatic int y = g();\n#endif",
        "static_init",
    ),
    "order": (
        "#define RUN(f) __attribute__((constructor)) static void f() {}\n"
        "#if FAST\nRUN(a) RUN(b)\n#else\nRUN(b) RUN(a)\n#endif",
        ".init_array",
    ),
    "priority": ("__attribute__((constructor(200 + FAST))) void f() {}", ".init_array.00201"),
    "finaliser": ("#if !FAST\n__attribute__((destructor)) static void f() {}\n#endif", ".fini"),
    "instantiation": (
        "template <class T> T f(T x) { return x; }\n#if !FAST\ntemplate int f(int);\n#endif",
        "only the plain compile has",
    ),
    "kept-variable": ("#if !FAST\n__attribute__((used)) static int id = 1;\n#endif", "_ZL2id"),
    "visibility": ('#if FAST\n__attribute__((visibility("hidden")))\n#endif\nint x = 1;', "x"),
    "catch": (
        "#if FAST\nusing E = int;\n#else\nusing E = char;\n#endif\n"
        "void g(); void f() { try { g(); } catch (E&) {} }",
        "on exceptions",
    ),
    "noexcept": ("void g(); void f() noexcept(FAST) { g(); }", "on exceptions"),
    "unnamed-type": (
        "static struct { int get() { return FAST; } } one; int f() { return one.get(); }",
        "_Z1fv",
    ),
}
SASS, PTX = "-gencode=arch=compute_90,code=sm_90", "-gencode=arch=compute_90,code=compute_90"
DEVICE_DIFFERENCES = """
__global__ void code(float* x) { *x += 1 + FAST; }
__constant__ double constants[2] = {1, FAST ? 2.0 : 4.0};
__device__ int table[3] = {1, 2, FAST};
__device__ char room[8 + FAST];
__global__ void __launch_bounds__(128 << FAST) bounded() {}
__global__ void sharing(int* x) { __shared__ int s[32 << FAST]; s[*x] = 1; *x = s[x[1]]; }
#if !FAST
__global__ void dropped() {}
#endif
"""
LIBRARY = """
#include <new>
#include <stdexcept>
struct { int get() { return 1; } } static unnamed_and_unused;
template <class T> struct Base { T value; Base() : value(1) {} };
static int unused_too() { struct Derived : Base<int> {}; return Derived().value; }
template <class T> struct Pooled {
    Pooled() { harmless(); }
    static void harmless() {}
    static void* operator new(size_t, int* place) { return place; }
    static void operator delete(void*, int*) {}
};
static void leaves_functions_with_no_caller(int* place) {
    new (place) Pooled<int>;
    new (place) Base<int>;
}
inline double only_for_unused(double x) { return x * 1.5; }
static const char* unused(double x) {
    try { return only_for_unused(x) > 2.5 ? "large" : "small"; } catch (int) { return "none"; }
}
#define REQUIRE(x) do { if (!(x)) { throw std::runtime_error(#x); } } while (0)
inline int used(int x) { REQUIRE(x > 1); return x; }
"""
HOST_CODE = """
#include "library.h"
namespace { struct Shape { virtual ~Shape() {} virtual double area() { return 2.5; } }; }
static struct { int get() { return 2; } } unnamed;
static int first = used(Base<int>().value + 1);
thread_local int mine = 3;
const char* words[] = {"small", "a\\0b", __FILE__};
double f(int x) {
    for (;;) { REQUIRE(x); switch (x) { case 1: break; case 2: continue; default: x--; } break; }
    try { return Shape().area() + unnamed.get() + first; } catch (std::exception&) { return 0.5; }
}
"""
DEVICE_CODE = """
#include <cassert>
#include <cstdio>
static __device__ int counter = 1;
namespace v2 { namespace {
__constant__ float weights[2] = {1, 2};
__device__ int* place = &counter;
template <class T> __global__ void scale(T* x) { assert(x); *x *= weights[*place]; }
} }
static __global__ void say() { __shared__ int s[4]; s[counter] = 1; printf("%d", s[1]); }
void go(float* x) { v2::scale<<<1, 1>>>(x); say<<<1, 1>>>(); }
"""


@pytest.fixture
def two_faced(launcher, toolchain, tmp_path):
    script = tmp_path / "bin/g++"
    write_atomically(script, TWO_FACED_GCC.format(toolchain.host.ccbin), executable=True)
    return launcher(self_check=True, cxx=[str(script)], ccbin=str(script))


def compile_text(each, name, text, *flags, status=0):
    """Each source includes a library's header, so that there is something to trim."""
    include = each.project.with_name("library")
    write_atomically(include / "library.h", LIBRARY)
    write_atomically(include / "small.h", "inline int unused() { return 1; }\n")
    write_atomically(each.project / name, text + "\n")
    tool = "nvcc" if name.endswith(".cu") else "g++"
    return each.run(tool, "-c", each.project / name, f"-I{include}", "-O2", *flags, status=status)


@pytest.mark.parametrize(("text", "word"), HOST_DIFFERENCES.values(), ids=HOST_DIFFERENCES)
def test_a_difference_on_the_host_fails_the_compile(two_faced, text, word):
    error = compile_text(two_faced, "a.cpp", f'{text}\n#include "small.h"', status=1).stderr
    assert "host sections differ" in error
    assert word in error
    assert not (two_faced.project / "a.o").exists()


@pytest.mark.parametrize(
    ("arch", "names"),
    [
        (SASS, [".text._Z4code", ".nv.constant3", ".nv.global.init", ".nv.global in"]),
        (PTX, ["_Z4codePf in the ptx", "constants in", "table in", "room in", "_Z7boundedv in"]),
    ],
    ids=["sass", "ptx"],
)
def test_each_difference_on_the_device_is_named(two_faced, arch, names):
    if arch == SASS:
        names = [*names, ".nv.info._Z7boundedv", ".nv.shared._Z7sharing"]
    text = f'#include "small.h"\n{DEVICE_DIFFERENCES}'
    error = compile_text(two_faced, "k.cu", text, arch, status=1).stderr
    assert "device sections differ" in error
    assert [name for name in [*names, "_Z7droppedv"] if name not in error] == []


def test_the_host_data_of_a_cuda_source_is_compared(two_faced):
    text = '#include "small.h"\n__global__ void k() {}\nint answer = 41 + FAST;'
    assert ".data.answer" in compile_text(two_faced, "k.cu", text, SASS, status=1).stderr


@pytest.mark.parametrize("flags", [["-fPIC"], ["-g", "-fno-pie"]], ids=" ".join)
def test_what_trimming_rightly_removes_is_no_difference(launcher, flags):
    each = launcher(self_check=True)
    compile_text(each, "a.cpp", HOST_CODE, *flags)
    assert each.last.how == "trimmed"
    assert each.last.checked.startswith("0 kernels and ")


@pytest.mark.parametrize(
    ("tools", "flags"),
    [
        ("toolchain", [SASS, PTX, "-lineinfo"]),
        ("toolchain_12", [SASS, PTX, "-rdc=true"]),
        pytest.param("toolchain", [SASS, PTX, "-rdc=true"], marks=pytest.mark.slow),
        pytest.param("toolchain", ["-arch=sm_120"], marks=pytest.mark.slow),
        pytest.param("toolchain", [SASS, "-G"], marks=pytest.mark.slow),
        pytest.param("toolchain_12", ["-arch=sm_75"], marks=pytest.mark.slow),
    ],
)
def test_private_names_are_no_difference(launcher, request, tools, flags):
    each = launcher(self_check=True, tools=request.getfixturevalue(tools))
    compile_text(each, "k.cu", DEVICE_CODE + HOST_CODE, *flags)
    assert each.last.checked.startswith("2 kernels and ")
