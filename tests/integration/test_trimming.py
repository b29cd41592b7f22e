"""Trimming must never change what host code does. Most cases would still compile if it did."""

import random
import subprocess

import pytest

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


@pytest.mark.parametrize("case", CASES)
def test_host_code_behaves_as_with_the_whole_library(launcher, case):
    assert run_trimmed(launcher(), *CASES[case]) == 1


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
def test_random_overloads_resolve_as_with_the_whole_library(launcher, seed):
    chance, each = random.Random(seed), launcher()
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
    library, program = "\n".join(lines), f"int value() {{ return {calls}; }}"

    (each.project / "whole.cpp").write_text(
        f"{library}\n{program}\nint main() {{ return value(); }}"
    )
    subprocess.run([each.settings.ccbin, "-std=c++17", "whole.cpp"], cwd=each.project, check=True)
    expected = subprocess.run([each.project / "a.out"]).returncode
    assert run_trimmed(each, library, program) == expected
