import random

import pytest

from kernelwright.builder.diagnosis import (
    build_system_error,
    compile_error,
    script_error,
    was_printed,
)
from kernelwright.launcher.events import Compile
from kernelwright.launcher.journal import Journal

LD = "/tools/bin/x86_64-conda-linux-gnu-ld"
GAVE_UP = "collect2: error: ld returned 1 exit status\n"
CMAKE = """\
-- Found Python
CMake Error at /p/CMakeLists.txt:4 (find_package):
  By not providing "FindThing.cmake" this project has asked for it.

  Could not find a package configuration file provided by
  "Thing" with any of the following names:


-- Configuring incomplete, errors occurred!
"""
MESON = """\
Run-time dependency thing found: NO

../meson.build:4:6: \x1b[1;31mERROR:\x1b[0m Dependency "thing" not found, tried pkgconfig

A full log can be found at /p/meson-log.txt
"""


def link(messages):
    return Compile([], "/p/build/_C.so", 1, messages)


@pytest.mark.parametrize(
    ("reason", "cure"),
    [
        ("k.o: relocation R_X86_64_32 against `x' can't be used; recompile with -fPIC", "-fPIC"),
        ("a.o:(.text+0x3): relocation truncated to fit: R_X86_64_PC32 against `.bss'", "2 GiB"),
        ("b.o:(.data+0x0): multiple definition of `x'; a.o: first defined here", "inline"),
        ("libold.a: error adding symbols: file in wrong format", ""),
    ],
)
def test_a_link_is_told_by_the_linkers_reason(reason, cure):
    error = compile_error(link(f"{LD}: {reason}\n{GAVE_UP}"), "/p")
    assert error.message == f"_C.so did not link:\n{reason}"
    assert cure in error.advice and bool(cure) == bool(error.advice)


def test_an_undefined_function_is_named_with_its_source_and_no_false_cure(tmp_path):
    journal = Journal(tmp_path)
    journal.add(Compile(["/p/csrc/use.cu"], "/p/build/dir/use.cu.o"))
    messages = (
        f"{LD}: dir/use.cu.o: in function `run':\n"
        f"host.cpp:(.text+0xa4): undefined reference to `helper()'\n{GAVE_UP}"
    )
    error = compile_error(link(messages), "/p", journal)
    assert "csrc/use.cu: in function `run':\n undefined reference to `helper()'" in error.message
    assert not error.advice
    messages = f"{LD}: dir/use.cu.o:host.cpp:(.text+0x0): multiple definition of `x'\n{GAVE_UP}"
    error = compile_error(link(messages), "/p", journal)
    assert error.code == "link-failed" and "\ncsrc/use.cu: multiple definition" in error.message


@pytest.mark.parametrize(
    ("output", "start", "missing"),
    [
        (CMAKE, "CMake failed:\nCMake Error at CMakeLists.txt:4", "Thing"),
        (MESON, "meson failed:\nmeson.build:4:6: ERROR: Dependency", "thing"),
    ],
)
def test_a_build_system_is_told_by_its_own_error(output, start, missing):
    error = build_system_error(output.splitlines(), "/p")
    assert error.message.startswith(start)
    assert "Configuring" not in error.message and "full log" not in error.message
    assert error.advice.startswith(f"{missing} was not found")


def test_a_probe_that_failed_in_silence_is_no_cause():
    probe = link("nvcc fatal   : Don't know what to do with '__cmake_determine_cuda'\n")
    assert not was_printed(probe, CMAKE.splitlines())
    assert was_printed(link("\x1b[01mk.cu:1: error:\x1b[m\x1b[K no"), ["k.cu:1: error: no"])


def test_any_mix_of_such_output_gives_an_error(tmp_path):
    pieces = [*(CMAKE + MESON + GAVE_UP).split(" "), "\n", "{0}", "\udcff", "a.o", f"{LD}: "]
    chance = random.Random(1)
    for _ in range(300):
        text = " ".join(chance.choices(pieces, k=chance.randrange(40)))
        assert compile_error(link(text), "/p", Journal(tmp_path)).message.startswith("_C.so")
        assert script_error(text.splitlines()).message
        error = build_system_error(text.splitlines(), "/p")
        assert error is None or error.code == "configure-failed"
