"""A build outside any cell follows all that its compilers read, and not just the files' dates."""

import os
import subprocess
import sys

import pytest

SETUP = """
from kernelwright import SharedLibrary, setup
library = SharedLibrary("libtiny", ["a.c", "b.cpp"], include_dirs=["first", "second"])
setup(name="tiny", version="1", py_modules=[], ext_modules=[library])
"""
FILES = {
    "setup.py": SETUP,
    "a.c": "#ifndef C\n#define C 0\n#endif\nint from_c(void) { return C; }\n",
    "b.cpp": """
        #include <digit.h>
        #include <far.h>
        #ifndef CXX
        #define CXX 0
        #endif
        extern "C" int from_c();
        extern "C" int value() { return 1000 * DIGIT + 100 * FAR + 10 * CXX + from_c(); }
        """,
    "first/other.h": "",
    "second/digit.h": "#define DIGIT 1\n",
    "one/far.h": "#define FAR 1\n",
    "two/far.h": "#define FAR 2\n",
}


@pytest.mark.parametrize("fast", ["1", "0"])
def test_variables_and_shadowing_headers_reach_a_second_build(project, tmp_path, fast):
    root = project(files=FILES)

    def value(function="value", **variables):
        variables |= {"KERNELWRIGHT_FAST": fast, "KERNELWRIGHT_CACHE_DIR": str(tmp_path / "cache")}
        build = [sys.executable, "setup.py", "build_ext", "--inplace"]
        subprocess.run(build, cwd=root, env=os.environ | variables, check=True)
        call = f"import ctypes; print(ctypes.CDLL('./libtiny.so').{function}())"
        return int(subprocess.check_output([sys.executable, "-c", call], cwd=root))

    assert value(CPATH=str(root / "one")) == 1100
    (root / "first/digit.h").write_text("#define DIGIT 2\n")
    assert value(CPATH=str(root / "two")) == 2200
    flags = {"CFLAGS": "-DC=4 -std=c11", "CXXFLAGS": "-DCXX=3", "CPPFLAGS": "-Ione"}
    assert value("alias", LDFLAGS="-Wl,--defsym=alias=value", **flags) == 2134
