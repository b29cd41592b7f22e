"""A cell, and a pip build, notice changes to what they read outside the project."""

import ctypes
import subprocess
import sys
import zipfile

SETUP = """
import os
from kernelwright import SharedLibrary, setup

up = os.path.abspath("..")
library = SharedLibrary(
    "probe.lib",
    ["a.cpp"],
    include_dirs=["../include"],
    library_dirs=["../dep"],
    libraries=[":libdep.a"],
    extra_compile_args={"cxx": [f'-DTABLE="{up}/table.txt"']},
)
setup(name="probe", version="1", packages=["probe"], ext_modules=[library])
"""
SOURCE = r"""
#include <digit.h>
asm(".pushsection .rodata\ntable:\n.incbin" " \"" TABLE "\"\n.popsection");
extern "C" __attribute__((visibility("hidden"))) const char table[];
extern "C" int archived();
extern "C" int value() { return 100 * DIGIT + 10 * archived() + table[0] - '0'; }
"""


def edits(top):
    """Yields the value that the library must have, after each edit."""

    def archive(digit):
        (top / "dep/d.c").write_text(f"int archived() {{ return {digit}; }}")
        subprocess.run("cc -fPIC -c d.c && ar rcs libdep.a d.o", shell=True, cwd=top / "dep")

    for name in ("dep", "v1", "v2"):
        (top / name).mkdir()
    for digit in (1, 2):
        (top / f"v{digit}/digit.h").write_text(f"#define DIGIT {digit}\n")
    (top / "include").symlink_to("v1")
    (top / "table.txt").write_text("1")
    archive(1)
    yield 111
    archive(2)
    yield 121
    (top / "table.txt").write_text("2")
    yield 122
    (top / "include").unlink()
    (top / "include").symlink_to("v2")
    yield 222


def value_of(content, place):
    place.write_bytes(content)
    return ctypes.CDLL(str(place)).value()


def test_a_cell_is_unchanged_only_until_an_outside_input_changes(cli, project, tmp_path):
    settings = "device-code = false\n"
    files = {"setup.py": SETUP, "a.cpp": SOURCE, "probe/__init__.py": ""}
    root = project(files={**files, "kernelwright.toml": settings}, folder="top/project")
    for expected in edits(root.parent):
        assert "verified" in cli("build", root).stdout
        with zipfile.ZipFile(next(root.glob("dist/*/*.whl"))) as wheel:
            assert value_of(wheel.read("probe/lib.so"), tmp_path / f"{expected}.so") == expected
        assert "unchanged" in cli("build", root).stdout


def test_a_build_in_place_is_never_stale(environment, project, tmp_path):
    files = {"setup.py": SETUP, "a.cpp": SOURCE, "probe/__init__.py": ""}
    root = project(files=files, folder="top/project")

    def build():
        command = [sys.executable, "setup.py", "build_ext", "--inplace"]
        done = subprocess.run(command, cwd=root, env=environment.variables, capture_output=True)
        assert done.returncode == 0, done.stderr

    for expected in edits(root.parent):
        build()
        content = (root / "probe/lib.so").read_bytes()
        assert value_of(content, tmp_path / f"{expected}.so") == expected
