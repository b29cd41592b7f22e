"""Tell the programs of a build that it is for another platform.

The build script needs no telling, as it runs in that platform's Python. The programs that it starts
run natively, and would take this machine for the target.
"""

import shlex
import shutil
from pathlib import Path

from kernelwright.files import link, write_atomically
from kernelwright.launcher.settings import EMULATOR_VARIABLE
from kernelwright.platforms import Platform
from kernelwright.provision.conda.interpreter import emulator_of
from kernelwright.toolchain.python import Python

_CMAKE_TOOLCHAIN = """\
set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR {platform})
set(CMAKE_CROSSCOMPILING_EMULATOR "$ENV{{{variable}}}")
# CMake would run a program to learn this, and without the emulator.
set(CMAKE_CUDA_ARCHITECTURES_NATIVE "$ENV{{CUDAARCHS}}")
# Nor does it ask the interpreter in a cross build, so it would find this machine's headers.
set(Python_INCLUDE_DIR [==[{include}]==] CACHE PATH "")
set(Python3_INCLUDE_DIR [==[{include}]==] CACHE PATH "")
# torch's own FindCUDA looks nowhere else in a cross build.
set(ENV{{CUDA_TOOLKIT_ROOT}} "$ENV{{CUDA_HOME}}")
"""


def prepare_crossing(platform: Platform, python: Python, shims: Path) -> dict[str, str]:
    """Add to the folder of shims, and return the variables that the build needs."""
    emulator = emulator_of(python.python)
    uname = shlex.quote(shutil.which("uname") or "/bin/uname")
    script = f'#!/bin/sh\n{uname} "$@" | sed s/{Platform.here()}/{platform}/g\n'
    write_atomically(shims / "uname", script, executable=True)
    # The emulator's own path may have characters that a Makefile can't take.
    link(shims / emulator.name, emulator)
    toolchain = shims.with_name("toolchain.cmake")
    text = _CMAKE_TOOLCHAIN.format(
        platform=platform, variable=EMULATOR_VARIABLE, include=python.include_dir
    )
    write_atomically(toolchain, text)
    return {EMULATOR_VARIABLE: str(shims / emulator.name), "CMAKE_TOOLCHAIN_FILE": str(toolchain)}
