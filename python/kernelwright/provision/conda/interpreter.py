"""A CPython that can build extensions: an installed one if it fits, else conda-forge's."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from kernelwright import process
from kernelwright.environment import Environment
from kernelwright.errors import CommandError
from kernelwright.provision.conda.channel import CondaInstall, subdir
from kernelwright.provision.pins import Pins
from kernelwright.toolchain.toolkit import is_program
from kernelwright.versions import FreeThreaded, Release, abi_tag

_DESCRIBE = """
import json, sys, sysconfig
kind = [sys.implementation.name, *sys.version_info[:2], sys.abiflags]
print(json.dumps([kind, sys._base_executable, sysconfig.get_path("include")]))
"""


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
        done = process.capture([program, "-IB", "-c", _DESCRIBE], env=env.variables, timeout=60)
        kind, executable, include = json.loads(done.stdout)
    except (CommandError, ValueError):
        return None
    abi_flags = "t" if isinstance(python, FreeThreaded) else ""
    fits = kind == ["cpython", *python, abi_flags] and _has_whole_headers(Path(include))
    return Path(executable).resolve() if fits else None


def _has_whole_headers(include: Path) -> bool:
    config = include / "pyconfig.h"
    if not (config.is_file() and (include / "Python.h").is_file()):
        return False
    # Debian's only forwards to a file in /usr/include, where a compiler with a sysroot never looks.
    return b"-linux-gnu/python" not in config.read_bytes()
