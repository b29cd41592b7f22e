"""Trimming must never change what host code does. Most cases would still compile if it did."""

import random
import subprocess

import pytest

from kernelwright.launcher.trim.trimmer import Trimmer

#: A library, and a program whose `value()` is 1 only if the right part of it is kept.
CASES = {
    "overload": (
        "inline int f(long) { return 0; }\ninline int f(int) { return 1; }",
        "int value() { return f(1); }",
    ),
    "token pasting": (
        "inline int get_one() { return 1; }\n#define CALL(name) get_##name()",
        "int value() { return CALL(one); }",
    ),
    "has include": (
        "#if __has_include(<lib.h>)\n#define FOUND 1\n#else\n#define FOUND 0\n#endif",
        "int value() { return FOUND; }",
    ),
    "argument-dependent lookup": (
        "template <class T> int f(T) { return 0; }\n"
        "template <class T> int call(T t) { return f(t); }\n"
        "namespace n { struct A {}; inline int f(A) { return 1; } }",
        "int value() { return call(n::A{}); }",
    ),
    "lookup by a derived class": (
        "struct Base {};\ninline int f(...) { return 0; }\n"
        "namespace n { struct A : Base {}; inline int f(Base) { return 1; } }",
        "int value() { return f(n::A{}); }",
    ),
    "lookup by one argument, conversion of another": (
        "inline int f(...) { return 0; }\n"
        "namespace n { struct A {}; struct W { W(int) {} }; inline int f(A, W) { return 1; } }",
        "int value() { return f(n::A{}, 2); }",
    ),
    "specialisation": (
        "template <class T> struct Trait { enum { v = 0 }; };\nstruct A {};\n"
        "template <> struct Trait<A> { enum { v = 1 }; };",
        "int value() { return Trait<A>::v; }",
    ),
    "partial specialisation": (
        "template <class T> struct Trait { enum { v = 0 }; };\n"
        "template <class T> struct Box {};\ninline Box<int> make() { return {}; }\n"
        "template <class T> struct Trait<Box<T>> { enum { v = 1 }; };",
        "int value() { return Trait<decltype(make())>::v; }",
    ),
    "function specialisation": (
        "template <class T> int f() { return 0; }\ntemplate <> inline int f<int>() { return 1; }",
        "int value() { return f<int>(); }",
    ),
    "operator": (
        "struct A { operator int() const { return 0; } };\n"
        "inline int operator+(A, A) { return 1; }",
        "int value() { return A{} + A{}; }",
    ),
    "implicit conversion": (
        "struct Wide { Wide(int) {} };\ninline int f(...) { return 0; }\n"
        "inline int f(Wide) { return 1; }",
        "int value() { return f(1); }",
    ),
    "conversion to a class that is defined later": (
        "struct Late;\ninline int f(...) { return 0; }\nint f(const Late&);\n"
        "struct Late { Late(int) {} };\ninline int f(const Late&) { return 1; }",
        "int value() { return f(1); }",
    ),
    "static initialiser": (
        "inline int count = 0;\nstruct Registrar { Registrar() { ++count; } };\n"
        "static Registrar registrar;",
        "int value() { return count; }",
    ),
    "initialiser that calls": (
        "inline int count = 0;\ninline int bump() { return ++count; }\n"
        "static const int unused = bump();",
        "int value() { return count; }",
    ),
    "initialiser of an inline member": (
        "inline int count = 0;\nstruct Registrar { Registrar(int) { ++count; } };\n"
        "class Unused { static inline int f(int = 0); inline static const Registrar r{1}; };",
        "int value() { return count; }",
    ),
    "initialiser of a specialised class's member": (
        "inline int count = 0;\ntemplate <class T> struct Unused {};\n"
        "template <> struct Unused<int> { static inline int number = ++count; };",
        "int value() { return count; }",
    ),
    "initialiser of a specialised variable": (
        "inline int count = 0;\ntemplate <class T> int unused = 0;\n"
        "template <> inline int unused<int> = ++count;",
        "int value() { return count; }",
    ),
    "initialiser of a member that points to a function": (
        "inline int count = 0;\ninline auto bump() { ++count; return +[] {}; }\n"
        "struct Unused { inline static void (*hook)() = bump(); };",
        "int value() { return count; }",
    ),
    "initialiser that counts": (
        "inline int count = 0;\nstatic const int unused = ++count;",
        "int value() { return count; }",
    ),
    "constructor attribute": (
        "inline int count = 0;\n__attribute__((constructor)) static void early() { count = 1; }",
        "int value() { return count; }",
    ),
    "detection by SFINAE": (
        "template <class T> auto has(T t, int) -> decltype(probe(t), 1) { return 1; }\n"
        "template <class T> int has(T, long) { return 0; }\n"
        "namespace n { struct A {}; void probe(A); }",
        "int value() { return has(n::A{}, 0); }",
    ),
    "completeness": (
        "struct Late;\ntemplate <class T> auto whole(int) -> decltype(sizeof(T), 1) { return 1; }\n"
        "template <class T> int whole(long) { return 0; }\nusing Name = Late;\nstruct Late {};",
        "int value() { return whole<Name>(0); }",
    ),
    "hiding": (
        "inline int f() { return 0; }\nnamespace n { inline int f() { return 1; }\n"
        "inline int g() { return f(); } }",
        "int value() { return n::g(); }",
    ),
    "a method and a function of one name": (
        "inline int f(int) { return 1; }\n"
        "struct A { int f(long); int g() { return ::f(0) * f(0); } };\n"
        "inline int A::f(long) { return 1; }",
        "int value() { return A{}.g(); }",
    ),
    "a method that is defined later": (
        "inline int f(int) { return 0; }\nstruct A { int f(long); int g() { return f(0); } };\n"
        "inline int A::f(long) { return 1; }",
        "int value() { return A{}.g(); }",
    ),
    "lookup from a system header": (
        "#include <algorithm>\nnamespace n { struct A { int x; };\n"
        "inline void swap(A& a, A&) { a.x = 1; } }",
        "int value() { n::A a[2] = {}; std::reverse(a, a + 2); return a->x; }",
    ),
    "using directive": (
        "namespace a { inline int f(int) { return 1; } }\n"
        "namespace b { using namespace a; }\ninline int f(long) { return 0; }",
        "using namespace b;\nint value() { return f(1); }",
    ),
    "inline namespace": (
        "namespace n { inline int f(long) { return 0; }\n"
        "inline namespace v2 { inline int f(int) { return 1; } } }",
        "int value() { return n::f(1); }",
    ),
    "range loop": (
        "namespace n { struct R { int x[1] = {1}; };\ninline int* begin(R& r) { return r.x; }\n"
        "inline int* end(R& r) { return r.x + 1; } }",
        "int value() { n::R r; for (int x : r) return x; return 0; }",
    ),
    "literal": (
        'constexpr int operator""_one(unsigned long long) { return 1; }',
        "int value() { return 5_one; }",
    ),
    "deduction guide": (
        "template <class T> struct Box { Box(T) {} enum { v = sizeof(T) }; };\n"
        "Box(int) -> Box<char>;",
        "int value() { return decltype(Box(1))::v; }",
    ),
    "packing": (
        "#pragma pack(push, 1)\nstruct Packed { char a; int b; };\n#pragma pack(pop)",
        "int value() { return sizeof(Packed) == 5; }",
    ),
    "braces in strings": (
        'inline const char* text() { return R"x(} ")x"; }\ninline char mark() { return \'}\'; }',
        "int value() { return text()[0] == mark(); }",
    ),
    "an override that doesn't say so": (
        "struct Base { virtual int f() { return 0; } operator int() { return f(); } };\n"
        "struct A : Base { int f() { return 1; } };",
        "int value() { A a; return a; }",
    ),
    "an override of a system header's method": (
        "#include <sstream>\nstruct A : std::streambuf { int sync() { return 1; } };",
        "int value() { return A{}.pubsync(); }",
    ),
    "a method that is detected": (
        "template <class T> auto has(T t, int) -> decltype(t.probe(), 1) { return 1; }\n"
        "template <class T> int has(T, long) { return 0; }\nstruct A { void probe() const; };",
        "int value() { return has(A{}, 0); }",
    ),
    "a method that another class's method calls": (
        "struct A { int inner() const { return 1; } };\n"
        "struct B { int outer() { return A{}.inner(); } };",
        "int value() { return B{}.outer(); }",
    ),
    "methods that the language calls": (
        "struct R { int x[1] = {1}; int* begin() { return x; } int* end() { return x + 1; } };",
        "int value() { for (int x : R{}) return x; return 0; }",
    ),
    "data members that look like methods": (
        "using Big = long;\nusing Rare = long;\ntemplate <class T> struct Box { long x; };\n"
        "struct A { void (*one)(int); const Big (two) = 0; Box<int(int)> three;\n"
        "Big const (*four); decltype(Big(1)) five;\n"
        "volatile Rare (six[1]); alignas(8) Big const (seven); };",
        "int value() { return sizeof(A) == 7 * 8; }",
    ),
    "access after an unused method": (
        "class A { void unused() {} public: void other(); int x = 1; };",
        "int value() { return A{}.x; }",
    ),
    "lines after an unused method": (
        "struct A {\nvoid unused() {" + 20 * "\n" + "}\nint f() { return __builtin_LINE(); } };",
        "int value() { return A{}.f() == 23; }",
    ),
    "a stream operator that a trait asks for": (
        "struct Out {};\nnamespace n { struct A; Out& operator<<(Out&, A); struct A {}; }",
        "template <class T> auto has(int) -> decltype(*(Out*)0 << T{}, 1) { return 1; }\n"
        "template <class T> int has(long) { return 0; }\nint value() { return has<n::A>(0); }",
    ),
    "an operator that a conversion reaches": (
        "namespace n { struct A { operator int() const { return 0; } };\n"
        "struct Any { template <class T> Any(T) {} };\n"
        "inline int operator<<(A, Any) { return 1; } }",
        'int value() { return n::A{} << "text"; }',
    ),
    "a registrar with a string": (
        "inline int count = 0;\nstruct Registrar { Registrar(const char*) { ++count; } };\n"
        'static Registrar r("name");',
        "int value() { return count; }",
    ),
    "a registrar with arguments that look like parameters": (
        "inline int count = 0;\nconstexpr int a = 1, b = 2;\n"
        "struct R { R(int) { ++count; } R(int*) { ++count; } };\n"
        "static R one(a * b);\nR two(a);\nstatic R three(new int);\nstatic R four(int(a) & b);",
        "int value() { return count == 4; }",
    ),
    "self-registration through a base template": (
        "inline int count = 0;\n"
        "template <class T> struct Base { static inline int id = ++count; Base() { (void)id; } };\n"
        "template <class T> struct Middle : Base<T> {};\nstruct A : Middle<A> { A() {} };",
        "int value() { return count; }",
    ),
    "self-registration by a member that is defined outside": (
        "inline int count = 0;\ntemplate <class T> struct Base { static int id; };\n"
        "template <class T> int Base<T>::id = ++count;\n"
        "struct A { int unnamed() { return Base<A>::id; } };",
        "int value() { return A{}, count; }",
    ),
    "self-registration by a variable template": (
        "inline int count = 0;\ntemplate <class T> inline int id = ++count;\n"
        "inline int unnamed() { return id<char>; }",
        "int value() { return count; }",
    ),
    "an initialiser that converts": (
        "inline int count = 0;\nstruct A { operator int() const { return ++count; } };\n"
        "constexpr A a;\nstatic const int unused = a;",
        "int value() { return count; }",
    ),
    "a specialisation after its caller": (
        "template <class T> int f(T) { return 0; }\n"
        "template <class T> int call(T t) { return f<T>(t); }\n"
        "template <> inline int f(int) { return 1; }",
        "int value() { return call(1); }",
    ),
    "a specialisation for an alias": (
        "template <class T> struct Trait { enum { v = 0 }; };\nusing Unnamed = long;\n"
        "template <> struct Trait<Unnamed> { enum { v = 1 }; };",
        "int value() { return Trait<long>::v; }",
    ),
    "lookup by a plain enum's namespace": (
        "template <class T> int f(T) { return 0; }\n"
        "template <class T> int call(T t) { return f(t); }\n"
        "namespace n { enum E { e }; inline int f(E) { return 1; } }\nusing n::e;",
        "int value() { return call(e); }",
    ),
    "a braced list among overloads": (
        "struct Pair { int a, b; };\nstruct Named { Named(int, int) {} };\n"
        "inline int f(Named, long) { return 0; }\ninline int f(Pair, int) { return 1; }",
        "int value() { Named{1, 2}; return f({1, 2}, 3); }",
    ),
    "a base of a class that is defined later": (
        "struct Base {};\nstruct Late;\ninline Late* make() { return nullptr; }\n"
        "inline int f(void*) { return 0; }\ninline int f(Base*) { return 1; }\n"
        "struct Late : Base {};",
        "int value() { return f(make()); }",
    ),
    "an inline namespace that is opened again": (
        "namespace n { inline int f(long) { return 0; } inline namespace v2 {} }\n"
        "namespace n::v2 { inline int f(int) { return 1; } }",
        "int value() { return n::f(1); }",
    ),
    "a namespace alias": (
        "namespace a::b { inline int f(int) { return 1; } inline int f(long) { return 0; } }\n"
        "namespace c { namespace d = a::b; }",
        "namespace e = c::d;\nint value() { return e :: f(1); }",
    ),
    "a using-directive of the project's": (
        "namespace a { inline int f(int) { return 1; } }",
        "namespace my { using namespace a; }\nint value() { return my::f(1); }",
    ),
    "a member that is defined in another namespace": (
        "inline int f(long) { return 0; }\n"
        "namespace n { inline int f(int) { return 1; } struct A { int g(); }; }\n"
        "inline int n::A::g() { return f(1); }",
        "int value() { return n::A{}.g(); }",
    ),
    "a raw string with a line marker and brackets": (
        'inline const char* text() { return R"-(}\n# 1 "x.h" 1\n#pragma )"\n)-"; }',
        'int value() { return !__builtin_strcmp(text(),"}\\n# 1 \\"x.h\\" 1\\n#pragma )\\"\\n"); }',
    ),
    "class operator new": (
        "inline int count = 0;\nstruct Arena {};\n"
        "inline void* operator new(unsigned long, Arena) { return &++count; }",
        "int value() { new (Arena{}) int; return count; }",
    ),
}
DEAD = """
inline int dead() { return does_not_compile; }
struct Dead { inline static int method(void (*)(int), int = 0) { return does_not_compile; } };
template <> inline bool dead<Dead>(Dead) = delete;
"""


def run_trimmed(each, library, program):
    """The dead code shows that the text was trimmed, as no compiler takes it."""
    folder = each.project.parent / "library"
    folder.mkdir(exist_ok=True)
    (folder / "lib.h").write_text(library + DEAD)
    source = f"#include <lib.h>\n{program}\nint main() {{ return value(); }}\n"
    (each.project / "a.cpp").write_text(source)
    each.run("g++", "-std=c++17", f"-I{folder}", "-c", "a.cpp")
    subprocess.run([each.settings.ccbin, "a.o"], cwd=each.project, check=True)
    return subprocess.run([each.project / "a.out"]).returncode


class Program:
    """Builds with the trimmer and the real compiler alone, which is far quicker than a launcher."""

    def __init__(self, compiler, folder):
        self._compiler, self._folder = [*compiler, "-std=c++17", "-I.", "-Ilibrary"], folder
        (folder / "library").mkdir()

    def build(self, files, *, trim=True, system=(), flags=()):
        """Compiles a.cpp as the launcher does: trimmed, or else loosely trimmed."""
        for name, text in files.items():
            (self._folder / name).write_text(text)
        whole = self._run("-E", "a.cpp").stdout
        for self.loose in (False, True):
            trimmer = Trimmer(["library/"] if trim else [], system, vendors=["/"])
            (self._folder / "a.ii").write_bytes(trimmer.trim(whole, loose=self.loose).text)
            done = self._run("a.ii", *flags)
            if done.returncode == 0:
                break
        return done

    def value(self, library, program, *, trim=True, system=(), **files):
        files["library/lib.h"] = library + (DEAD if trim else "")
        files["a.cpp"] = f"#include <lib.h>\n{program}\nint main() {{ return value(); }}\n"
        done = self.build(files, trim=trim, system=system)
        assert done.returncode == 0, done.stderr.decode()
        return subprocess.run([self._folder / "a.out"]).returncode

    def _run(self, *arguments):
        return subprocess.run([*self._compiler, *arguments], cwd=self._folder, capture_output=True)


@pytest.fixture
def program(toolchain, tmp_path):
    return Program(toolchain[1].cxx, tmp_path)


@pytest.mark.parametrize("case", CASES)
def test_host_code_behaves_as_with_the_whole_library(program, case):
    assert program.value(*CASES[case]) == 1


@pytest.mark.parametrize("system", [[], ["./local.h"]])
def test_a_system_header_finds_the_overloads_that_a_library_adds(program, system):
    library = (
        "struct Half { operator float() const { return 0; } };\n"
        "namespace std { inline int root(float) { return 0; } inline int root(Half) { return 1; } }"
    )
    local = {"local.h": "template <class T> int root_of(T x) { return std::root(x); }"}
    use = "#include <local.h>\nint value() { return root_of(Half{}); }"
    assert program.value(library, use, system=system, **local) == 1


@pytest.mark.parametrize(
    "late",
    [
        "struct Late { Late(int n) : x{n} {} int x; };",
        "struct Late { template <class T> Late(T n) { x = n; } int x; };",
        "struct Late { Late(int); int x; };\ninline Late::Late(int) { x = 1; }",
        "static int one() { return 1; }\nstruct Late { Late(int) {} int x = one(); };",
        "struct Late { inline Late(int) {} int x = 1; ~Late() { x = 2; } };",
    ],
)
@pytest.mark.parametrize("optimise", ["-O0", "-O2"])
def test_a_trap_fails_the_compile_if_and_only_if_it_is_needed(program, late, optimise):
    files = {
        "library/early.h": "struct Late;\nint take(const Late&);",
        "library/late.h": late,
    }
    start = "#include <early.h>\n#include <late.h>\n"
    flags = ["-c", optimise, "-Wall", "-Wextra"]
    done = program.build({**files, "a.cpp": start + "auto* unused = &take;"}, flags=flags)
    assert (done.returncode, done.stderr, program.loose) == (0, b"", False)
    done = program.build({**files, "a.cpp": start + "int f() { return take(1); }"}, flags=flags)
    assert (done.returncode, program.loose) == (0, True)


def test_the_launcher_compiles_again_with_every_body_after_a_trap(launcher):
    each = launcher()
    library = each.project.parent / "library"
    library.mkdir()
    (library / "late.h").write_text("struct Late { int one() { return 1; } };")
    header = "struct Late;\nextern Late* late;\n#include <late.h>\n"
    program = "decltype(late) late;\nint value() { return late->one(); }"
    assert run_trimmed(each, header, program) == 1
    assert each.last.how.startswith("loosely trimmed")


def test_a_name_that_the_library_makes_ambiguous_is_still_an_error(program):
    source = "#include <lib.h>\nusing namespace at;\nint pad = 1;\nint main() { return pad; }"
    done = program.build({"library/lib.h": "namespace at { void pad(int); }", "a.cpp": source})
    assert b"ambiguous" in done.stderr


def test_a_library_file_that_is_included_in_a_function_stays_whole(program):
    use = "int value() { int n = 0; auto add = [&](int x) { n += x; };\n#include <list.h>\n}"
    assert program.value("", use, **{"library/list.h": "add(1);\nreturn (n);"}) == 1


def test_a_live_class_loses_the_methods_that_nothing_names(launcher):
    library = "struct A { int f() { return 1; } auto unnamed(int, char) const { no_such(); } };"
    assert run_trimmed(launcher(), library, "int value() { return A{}.f(); }") == 1


def test_an_explicit_instantiation_has_all_its_methods(launcher):
    each, library = launcher(), "template <class T> struct A { void unnamed() {} };"
    assert run_trimmed(each, library, "template struct A<int>;\nint value() { return 1; }") == 1
    assert b"unnamed" in (each.project / "a.o").read_bytes()


def test_unused_c_declarations_leave_no_trace(launcher):
    each = launcher()
    assert run_trimmed(each, 'extern "C" { int old(); }', "int value() { return 1; }") == 1
    newer = 'extern "C" { extern "C" { int added(); } }'
    assert run_trimmed(each, newer, "int value() { return 1; }") == 1
    assert each.steps_run.count("trim") == 1
    assert "compile" not in each.steps_run


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(n, marks=pytest.mark.slow) for n in range(6, 60))]
)
def test_random_overloads_resolve_as_with_the_whole_library(program, seed):
    chance = random.Random(seed)
    spaces = ["a", "b", "a::c"]
    types = ["int", "long", "double"]
    lines = ["inline int f(...) { return 0; }"]
    for number in range(1, 40):
        space = chance.choice(spaces)
        if number % 3 == 1:
            base = f": {chance.choice(types[3:])}" if types[3:] and chance.random() < 0.5 else ""
            body = f"struct T{number} {base} {{}};"
            types.append(f"::{space}::T{number}")
        else:
            body = f"inline int f({chance.choice(types)}, char (*)[{number}] = 0)"
            body += f" {{ return {number}; }}"
        lines.append(f"namespace {space} {{ {body} }}")
    lines += [
        "template <class T> auto call(T t, int) -> decltype(f(t)) { return f(t); }",
        "template <class T> int call(T, long) { return 50; }",
    ]
    calls = " + 3 * ".join(f"call({name}{{}}, 0)" for name in chance.sample(types, 3))
    library, use = "\n".join(lines), f"int value() {{ return {calls}; }}"
    assert program.value(library, use) == program.value(library, use, trim=False)


HOST_HEADER = """
#ifdef __CUDA_ARCH__
#define HOST_ONLY does_not_compile
#else
#define HOST_ONLY 0
#endif
inline int function() { return HOST_ONLY; }
constexpr int three() { return 3; }
inline auto deduced() { return 1.5; }
inline __host__ __device__ int shared() { return 5; }
struct Empty { Empty() {} ~Empty() {} int value; };
struct A {
  int method() const { return HOST_ONLY; }
  operator int() const { return HOST_ONLY; }
  int later();
  __device__ int on_device() { return 7; }
  template <class F> void apply(F f) { f(0); }
  static constexpr int data[1]{11};
};
inline int A::later() { return HOST_ONLY; }
"""
CUDA_HEADER = """
template <class T> __global__ void of_library(T* x) { *x = 1; }
template <class T> void start(T* x) { of_library<<<1, 1>>>(x); }
inline void start_for_floats(float* x) { start(x); }
"""
DEVICE_PROGRAM = """
#include <ATen/cuda/kernels.h>
#include <c10/host.h>
__device__ Empty variable;
template <class T> __global__ void kernel(T* x) {
  constexpr int first = A::data[0];
  *x = T(three() + shared() + A{}.on_device() + first + variable.value);
}
int launch(float* x) {
  start_for_floats(x);
  A{}.apply([](auto zero) { kernel<<<1, 1>>>(static_cast<decltype(zero + deduced())*>(nullptr)); });
  return function() + A{}.method() + A{}.later() + A{};
}
"""


def test_device_passes_skip_host_bodies_and_lose_no_kernel(launcher):
    def compile_with(host_header, **settings):
        each = launcher(str(len(settings)), **settings)
        library = each.project.parent / "library"
        for name, text in {"c10/host.h": host_header, "ATen/cuda/kernels.h": CUDA_HEADER}.items():
            (library / name).parent.mkdir(parents=True)
            (library / name).write_text(text)
        (each.project / "k.cu").write_text(DEVICE_PROGRAM)
        flags = ["-arch=sm_90", "--expt-relaxed-constexpr"]
        assert not each.run("nvcc", "-c", "k.cu", f"-I{library}", *flags).stderr
        return each.last

    assert compile_with(HOST_HEADER).how == "trimmed"
    checked = compile_with(HOST_HEADER.replace("does_not_compile", "0"), self_check=True)
    assert checked.how == "trimmed"
    assert "2 kernels" in checked.checked


COUNTER = "int count;\ntemplate <class T> struct Site { static inline int id = ++count; };\n"
DETECTOR = """
template <class T, class = void> struct Has { enum { v = 0 }; };
template <class T> struct Has<T, decltype(void(%s))> { enum { v = 1 }; };
template <class T> int ask() { return Has<T>::v; }
"""
#: A library, the project's text before it, and its text after it. Removing the unused code of the
#: library would change what `main` returns, or whether it compiles.
INTERFERING = {
    "a macro that registers": (
        "inline void unused() { hook(); }",
        COUNTER + "#define hook() (void)Site<int>::id",
        "int main() { return count; }",
    ),
    "a macro that breaks": ("inline void unused(int N) {}", "#define N 4", "int main() {}"),
    "a macro of the command": ("inline void unused(int GIVEN) {}", "", "int main() {}"),
    "an overload that registers": (
        "template <class T> void call(T t) { hook(t); }\n"
        "namespace n { struct A {}; }\ninline void unused() { call(n::A{}); }",
        "",
        COUNTER + "namespace n { template <class T> void hook(T) { (void)Site<T>::id; } }\n"
        "int main() { return count; }",
    ),
    "a member that is defined outside its template": (
        "template <class T> void call(T t) { hook(t); }\n"
        "struct A {};\ninline void unused() { call(A{}); }",
        "",
        "int count;\ntemplate <class T> struct Site { static int id; };\n"
        "template <class T> int Site<T>::id(++count);\n"
        "template <class T> void hook(T) { (void)Site<T>::id; }\nint main() { return count; }",
    ),
    "an overload of a C function": (
        "inline int unused() { return toupper('a'); }",
        "#include <ctype.h>\nint toupper(char) = delete;",
        "int main() {}",
    ),
    "a global operator": (
        "inline bool unused(div_t a) { return a == 1; }",
        "#include <stdlib.h>\nbool operator==(div_t, long);\nbool operator==(div_t, double);",
        "int main() {}",
    ),
    "a using-directive": (
        "inline int size;\ninline int unused() { return size; }",
        "namespace mine { int size; }\nusing namespace mine;",
        "int main() {}",
    ),
    "a late specialisation": (
        "template <class T> struct Trait {};\ninline void unused() { Trait<int> t; }",
        "",
        "template <> struct Trait<int> {};\nint main() {}",
    ),
    "an operator that a trait has looked for": (
        DETECTOR % "-T{}" + "namespace n { struct A {}; }\nconstexpr int unused = Has<n::A>::v;",
        "",
        "namespace n { void operator-(A); }\nint main() { return ask<n::A>(); }",
    ),
    "a class that a trait has found incomplete": (
        DETECTOR % "sizeof(T)" + "struct Late;\nconstexpr int unused = Has<Late>::v;",
        "",
        "struct Late {};\nint main() { return ask<Late>(); }",
    ),
    "a trait whose answer changes within the library": (
        DETECTOR % "sizeof(T)" + "struct L;\nconstexpr int unused = Has<L>::v;\nstruct L {};",
        "",
        "int main() { return Has<L>::v; }",
    ),
}


def lay_out(each, library, before, after):
    """Write a.cpp, and return the flags that it needs."""
    folder = each.project.parent / "library"
    folder.mkdir()
    (folder / "lib.h").write_text(library)
    (each.project / "a.cpp").write_text(f"{before}\n#include <lib.h>\n{after}\n")
    return ["-std=c++17", f"-I{folder}", "-DGIVEN=4"]


@pytest.mark.parametrize("case", INTERFERING)
def test_a_project_that_reaches_into_the_library_gets_the_plain_result(launcher, case):
    each = launcher()
    flags = lay_out(each, *INTERFERING[case])

    def outcome(*compiler):
        if subprocess.run([*compiler, *flags, "-c", "a.cpp"], cwd=each.project).returncode:
            return "refused"
        subprocess.run([each.settings.ccbin, "a.o"], cwd=each.project, check=True)
        return subprocess.run([each.project / "a.out"]).returncode

    assert outcome(*each.command("g++")) == outcome(each.settings.ccbin)


def test_a_cuda_source_steps_aside_too(launcher):
    each = launcher()
    flags = lay_out(each, *INTERFERING["a macro that registers"])
    each.run("nvcc", *flags, "-x", "cu", "-c", "a.cpp")
    assert each.last.how.startswith("untrimmed, after: the project's macro hook")
    assert b"Site" in (each.project / "a.o").read_bytes()


def test_ordinary_code_around_the_library_stays_trimmed(launcher):
    library = """
        #if defined(GIVEN) && THREADS  // N
        #endif
        namespace n { template <class T> struct Trait {}; inline int MAX = 0; int used(int); }
    """
    before = """
        #define THREADS 256
        #define MAX(a, b) a
        #define dead 1
        #undef dead
        struct Mine { static inline int zero() { return 0; } };
        template <class T> struct Own { static constexpr int size = 1; };
        template <> struct Own<int> {};
        template <class T> T twice(T x) { return x + x; }
        template <> int twice(int);
        Mine operator+(Mine, Mine);
    """
    after = """
        #define method 1
        namespace n { template <> struct Trait<Mine> {}; int used(Mine); int my_kernel(int); }
        using namespace n;
    """
    each = launcher()
    each.run("g++", *lay_out(each, library + DEAD, before, after), "-c", "a.cpp")
    assert each.last.how == "trimmed"
