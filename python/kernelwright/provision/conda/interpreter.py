"""A CPython that can build extensions: an installed one if it fits, else conda-forge's."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from kernelwright.environment import Environment
from kernelwright.errors import KernelwrightError
from kernelwright.provision.conda.channel import CondaInstall, subdir
from kernelwright.provision.pins import Pins
from kernelwright.toolchain.python import describe
from kernelwright.toolchain.toolkit import is_program
from kernelwright.versions import Release, abi_tag


def provision_interpreter(python: Release, env: Environment, pins: Pins) -> Path:
    """Return an interpreter of this version, installing one if need be."""
    # An installed one would bring its own headers and compiler flags into a locked build.
    if not pins.is_locked and (installed := find_interpreter(python, env)):
        return installed
    install = interpreter_install(python)
    prefix, _ = install.ensure(env, pins)
    return prefix / install.essential


def repair_interpreter(python: Release, env: Environment, pins: Pins) -> None:
    """Install our own Python again if it is half deleted, as environments may rest on it."""
    install = interpreter_install(python)
    if install.directory(env, pins).folder.exists():
        install.ensure(env, pins)


def interpreter_install(python: Release) -> CondaInstall:
    """Describe the install of conda-forge's build of this Python."""
    number = Release(*python)
    abi = f"python_abi {number}.* *_{abi_tag(python)}"
    return CondaInstall(
        Path("pythons", f"cpython-{python}"),
        [subdir()],
        f"Python {python} from conda-forge",
        f"bin/python{python}",
        lambda fetch: {"": fetch([f"python={number}", abi], "")},
    )


def find_interpreter(python: Release, env: Environment) -> Path | None:
    """Return an installed Python that can build extensions. Each candidate is started once."""
    programs = filter(is_program, _candidates(python, env))
    return next(filter(None, (_usable(program, python, env) for program in programs)), None)


def _candidates(python: Release, env: Environment) -> Iterator[Path]:
    name = f"python{python}"
    yield Path(sys.base_prefix, "bin", name)
    home = Path(env.get("HOME") or os.path.expanduser("~"))
    pyenv = Path(env.get("PYENV_ROOT") or home / ".pyenv", "versions")
    managed = Path(env.get("UV_PYTHON_INSTALL_DIR") or home / ".local/share/uv/python")
    for collection in (pyenv, managed):
        yield from sorted(collection.glob(f"*/bin/{name}"), reverse=True)
    for folder in filter(None, (env.get("PATH") or "").split(os.pathsep)):
        yield Path(folder, name)


def _usable(program: Path, python: Release, env: Environment) -> Path | None:
    """Return the interpreter behind `program`, which may be a shim or a venv's, if it fits."""
    try:
        found = describe(program, env, isolated=True)
    except KernelwrightError:
        return None
    is_usual = found.implementation == "cpython" and not found.is_debug_build
    fits = is_usual and found.release == python and _has_whole_headers(found.include_dir)
    return found.base_python if fits else None


def _has_whole_headers(include: Path) -> bool:
    config = include / "pyconfig.h"
    if not (config.is_file() and (include / "Python.h").is_file()):
        return False
    # Debian's only forwards to a file in /usr/include, where a compiler with a sysroot never looks.
    return b"-linux-gnu/python" not in config.read_bytes()
