"""The fast path says what the plain compile says, and refuses what it refuses."""

import ctypes
import re
import subprocess

import pytest

from kernelwright.launcher.command_line import read_nvcc

LIBRARY = "inline int used() { return 1; }\n[[deprecated]] inline int old() { return 2; }\n"
#: Each source, and whether it can still be trimmed.
SOURCES = {
    "silent": ("int f(int a) {\n  if (a) return 1;\n  return used();\n}", True),
    "unused variable": ("int f() {\n  int idle = 0;  // why\n  return used();\n}", True),
    "odd spacing": ("int f() {\n  int   /* a */ idle;\n  return used();\n}", False),
    "beside a macro": (
        "#define TWO (1 + 1)\nint f(int a, unsigned b) {\n\treturn a * TWO * 3 < b;\n}",
        False,
    ),
    "after a macro's line": (
        "#define TWO (1 + 1)\nint f() {\n  int idle;\n  return TWO;\n}",
        True,
    ),
    "in a macro": ("#define LESS(a, b) a < b\nint f(int a, unsigned b) { return LESS(a, b); }", 0),
    "only after expansion": ("#define SAME(a, b) a == b\nint f(int a) { return SAME(a, a); }", 0),
    "indentation": ("int f(int a) {\n  if (a)\n    a++;\n    a++;\n  return a;\n}", False),
    "one line": ("int f(int a) {\n  while (a) a--; a++;\n  return a;\n}", False),
    "two statements": (
        "#define TWICE(a) a++; a++\nint f(int a) {\n  if (a) TWICE(a);\n  return a;\n}",
        False,
    ),
    "a macro's own guard": (
        "#define CHECK(a) do { if (a) return 1; used(); } while (0)\n"
        "int f(int a) {\n  CHECK(a);\n  return a;\n}",
        True,
    ),
    "error": ("int f() {\n  return   missing(used());\n}", None),
}


def both_ways(launcher, name, source, *flags, library=LIBRARY, status=0):
    """Compares the messages, and returns the fast compile's launcher and messages."""
    fast = launcher()
    folder = fast.project.parent / "library"
    folder.mkdir()
    (folder / "lib.h").write_text(library)
    (fast.project / name).write_text(f"#include <lib.h>\n{source}\n")
    tool = {"cu": "nvcc", "cpp": "g++", "c": "gcc"}[name.partition(".")[2]]
    arguments = ["-c", fast.project / name, f"-I{folder}", *flags]
    said = fast.run(tool, *arguments, status=status).stderr
    real = {"nvcc": [fast.settings.nvcc, "-ccbin", fast.settings.ccbin], "gcc": fast.settings.cc}
    command = [*real.get(tool, fast.settings.cxx), *arguments, "-o", "plain.o"]
    plain = subprocess.run(command, cwd=fast.project, capture_output=True, text=True)
    assert bool(plain.returncode) == bool(status)
    assert said == plain.stderr
    return fast, said


@pytest.mark.parametrize("case", SOURCES)
def test_host_messages_equal_the_plain_ones(launcher, case):
    source, is_trimmed = SOURCES[case]
    fast, said = both_ways(launcher, "a.cpp", source, "-Wall", status=int(is_trimmed is None))
    assert ("^" in said) == (case not in ("silent", "only after expansion", "a macro's own guard"))
    if is_trimmed is not None:
        assert fast.last.how.startswith("trimmed" if is_trimmed else "own file")


@pytest.mark.parametrize("name", ["a.cpp", "k.cu"])
@pytest.mark.parametrize("body", ["return used() + misspelt;", "return used()"])
def test_a_typo_is_shown_after_one_try(launcher, name, body):
    fast, _ = both_ways(launcher, name, f"int f() {{\n  {body}\n}}", status=1)
    assert max(map(fast.steps_run.count, ("compile", "cudafe++", "cicc"))) == 1


def test_messages_of_a_cuda_source_have_their_line_and_caret(launcher):
    source = "__global__ void k() { int idle; }\nint f(int a, unsigned b) { return a < b; }"
    fast, said = both_ways(launcher, "k.cu", source, "-arch=sm_80", "-Xcompiler=-Wall")
    assert fast.last.how == "trimmed"
    assert "never referenced" in said
    assert "2 | " not in said and "3 | int f(int a" in said


@pytest.mark.parametrize(
    ("name", "flags"), [("a.cpp", ["-Wall", "-Werror"]), ("k.cu", ["-Werror", "all-warnings"])]
)
def test_a_fatal_warning_in_unused_library_code_fails_the_compile(launcher, name, flags):
    library = "inline void never_called() { int idle; }"
    both_ways(launcher, name, "int x;", *flags, library=library, status=1)


def run_value(each, *objects):
    each.run("g++", "-shared", *objects, "-o", "a.so")
    return ctypes.CDLL(str(each.project / "a.so"))


def test_a_target_pragma_in_c_defines_its_macros(launcher):
    source = (
        '#pragma GCC target("avx2")\n#ifdef __AVX2__\nint lanes = 8;\n#else\nint lanes = 1;\n#endif'
    )
    fast, _ = both_ways(launcher, "a.c", source, "-fPIC", library="int unused(void);")
    assert ctypes.c_int.in_dll(run_value(fast, "a.o"), "lanes").value == 8


@pytest.mark.parametrize(("name", "flags"), [("a.cpp", []), ("k.cu", ["-arch=sm_80"])])
def test_a_raw_string_that_looks_like_a_line_marker_is_untouched(launcher, name, flags):
    text = 'first\n# 1 "shader.glsl" 1\nlast'
    fast, _ = both_ways(launcher, name, f'const char* text = R"x({text})x";', *flags)
    assert text.encode() in (fast.project / name).with_suffix(".o").read_bytes()


@pytest.mark.parametrize(
    "command",
    [
        ["g++", "-march=native", "a.cpp"],
        ["gcc", "@flags", "a.cpp"],
        ["nvcc", "-Xcompiler", "-O2,-march=native", "k.cu"],
        ["nvcc", "--compiler-options='-march=native'", "k.cu"],
    ],
)
def test_a_cell_refuses_this_machines_processor_unless_the_flag_is_dropped(launcher, command):
    each = launcher()
    for name in ("a.cpp", "k.cu"):
        (each.project / name).write_text("#ifdef __SSE4_2__\n#error native\n#endif\n")
    (each.project / "flags").write_text("-O2\n-march=native\n")
    assert "-march=native builds for this machine" in each.run(*command, "-c", status=1).stderr
    if "@flags" not in command:
        each.settings = each.settings._replace(drop_flags=["-march=native"])
        each.run(*command, "-c")
        assert each.journal.notes() == ["drop-flags: -march=native was left out."]


@pytest.mark.parametrize("tools", ["toolchain", "toolchain_12"])
def test_every_option_in_nvccs_help_is_read_rightly(tools, request):
    nvcc = request.getfixturevalue(tools).toolkit.nvcc
    text = subprocess.run([nvcc, "--help"], capture_output=True, text=True).stdout
    options = re.findall(r"^(--\S+) +(\S.*?)? *\((-\S+)\) *$", text, re.MULTILINE)
    assert len(options) > 100
    for long, value, short in options:
        # The help shows no value for this one, though it takes one.
        takes_value = bool(value) or long in ("--dependency-output", "--qpp-config")
        for spelling in (long, short):
            line = read_nvcc([spelling, "word"])
            assert line.inputs == ([] if takes_value else ["word"]), spelling
            assert line.has("-l") == (long == "--library"), spelling
    assert read_nvcc(["-ltorch", "-libverbs", "-linker"]).values("-l") == [
        "torch",
        "ibverbs",
        "inker",
    ]
