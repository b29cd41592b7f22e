"""A CPython to build with: an installed one, conda-forge's, or an emulated one."""

import contextlib
import os
import shlex
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from kernelwright.data import table
from kernelwright.environment import Environment
from kernelwright.errors import KernelwrightError
from kernelwright.files import link, write_atomically
from kernelwright.platforms import Platform
from kernelwright.provision.conda.channel import CondaInstall
from kernelwright.provision.pins import CondaPackage, Pins, Prefixes
from kernelwright.toolchain.python import describe
from kernelwright.toolchain.toolkit import is_program
from kernelwright.versions import Release, abi_tag

_EMULATOR = "emulator"
#: What every manylinux system has besides glibc, and so what wheels expect to find.
_SYSTEM_PACKAGES = ("libstdcxx", "libgcc", "libgomp", "libzlib")
_SYSTEM_LIBRARIES = ("libstdc++", "libgcc_s", "libatomic", "libgomp", "libz")
_RUN_ANY_PROGRAM = """\
#!/bin/sh
program=$(command -v "$1") && shift || exit 127
[ "$(head -c 2 "$program")" = '#!' ] && exec "$program" "$@"
exec {qemu} "$program" "$@"
"""


def provision_interpreter(
    python: Release, platform: Platform, env: Environment, pins: Pins
) -> Path:
    """Return an interpreter of this version, installing one if need be."""
    # An installed one would bring its own headers and compiler flags into a locked build.
    if platform.is_here and not pins.is_locked and (installed := find_interpreter(python, env)):
        return installed
    install = interpreter_install(python, platform)
    prefix, _ = install.ensure(env, pins)
    return prefix / install.essential


def repair_interpreter(python: Release, platform: Platform, env: Environment, pins: Pins) -> None:
    """Install our own Python again if it is half deleted, as environments may rest on it."""
    install = interpreter_install(python, platform)
    if install.directory(env, pins).folder.exists():
        install.ensure(env, pins)


def emulator_of(python: Path) -> Path:
    """Return the script, beside this emulated Python, that runs any program of its platform."""
    return python.resolve().with_name(_EMULATOR)


def interpreter_install(python: Release, platform: Platform) -> CondaInstall:
    """Describe the install of conda-forge's Python. Another platform's comes with qemu-user."""
    number, program = Release(*python), f"bin/python{python}"
    specs = {"": [f"python={number}", f"python_abi {number}.* *_{abi_tag(python)}"]}
    if not platform.is_here:
        specs[""] += _SYSTEM_PACKAGES
        glibc = f"sysroot_{platform.conda_subdir}={table('pins')['glibc']}"
        specs[_EMULATOR] = [f"qemu-execve-{platform}", glibc]

    def finish(prefix: Path, prefixes: Prefixes) -> list[CondaPackage]:
        if not platform.is_here:
            _emulate(prefix / program, platform)
        return [package for packages in prefixes.values() for package in packages]

    return CondaInstall(
        Path("pythons", platform.qualified(f"cpython-{python}")),
        [platform.conda_subdir],
        f"Python {python}{platform.remark} from conda-forge",
        program,
        lambda fetch: {folder: fetch(its, folder) for folder, its in specs.items()},
        finish,
        platform,
    )


def _emulate(python: Path, platform: Platform) -> None:
    """Put a script in the place of the interpreter, so that it starts like any of this machine.

    Only this Python is emulated. The programs that it starts, such as compilers, run natively.
    """
    prefix = python.parents[1]
    # qemu looks for every absolute path in this folder first, so it holds nothing but libraries.
    root = prefix / _EMULATOR / "root"
    libraries = list((prefix / _EMULATOR).glob("*/sysroot/lib64/*.so.*"))
    libraries += [each for name in _SYSTEM_LIBRARIES for each in prefix.glob(f"lib/{name}.so.?")]
    for library in libraries:
        for folder in ("lib", "lib64"):
            link(root / folder / library.name, library)
    qemu = shlex.join([f"{prefix}/{_EMULATOR}/bin/qemu-execve-{platform}", "-L", str(root)])
    real = shutil.copy(python, f"{python}-{platform}")
    # With the script's own name, Python finds its venv, and gives that name as sys.executable.
    script = f'#!/bin/sh\nexec {qemu} -0 "$0" {shlex.quote(real)} "$@"\n'
    write_atomically(python, script, executable=True)
    write_atomically(emulator_of(python), _RUN_ANY_PROGRAM.format(qemu=qemu), executable=True)


def find_interpreter(python: Release, env: Environment) -> Path | None:
    """Return an installed Python that can build extensions. Each candidate is started once."""
    for program in filter(is_program, _candidates(python, env)):
        with contextlib.suppress(KernelwrightError):
            found = describe(program, env, isolated=True)
            is_usual = found.implementation == "cpython" and not found.is_debug_build
            if is_usual and found.release == python and has_whole_headers(found.include_dir):
                return found.base_python  # The program may be a shim, or a venv's.
    return None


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


def has_whole_headers(include: Path) -> bool:
    """Whether our GCC can compile with the Python headers in this folder."""
    config = include / "pyconfig.h"
    if not (config.is_file() and (include / "Python.h").is_file()):
        return False
    # Debian's only forwards to a file in /usr/include, where a compiler with a sysroot never looks.
    return b"-linux-gnu/python" not in config.read_bytes()
