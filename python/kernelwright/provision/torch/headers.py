"""As much of torch as compiling and linking need: its headers, and a stub of each library."""

from __future__ import annotations

import functools
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kernelwright import process
from kernelwright.binary.torch_exports import Library, TorchExports
from kernelwright.cell import TorchSource
from kernelwright.environment import Environment
from kernelwright.files import write_atomically
from kernelwright.ownership import scratch_folder
from kernelwright.provision.install_dir import InstallDir
from kernelwright.provision.python_packages import uv
from kernelwright.provision.python_packages.wheel_parts import fetch_files, locate
from kernelwright.provision.torch.exports import provision_exports
from kernelwright.provision.torch.full_install import (
    place_of,
    require_torch,
    requirement_of,
    source_identity,
)
from kernelwright.reporting import reporting_here
from kernelwright.toolchain.host import HostCompiler
from kernelwright.toolchain.torch import TorchInstall
from kernelwright.versions import Release

FULL_TORCH = "KERNELWRIGHT_FULL_TORCH"

_WANTED = re.compile(
    r"(torch|nvidia/\w+)/include/.*[^/]|torch/(version|utils/cpp_extension)\.py"
    r"|torch/share/cmake/Torch/TorchConfig\.cmake|torch-[^/]+\.dist-info/METADATA"
)
_NO_IMPORT = f'raise ImportError("This build has only torch\'s headers. Set {FULL_TORCH}=1.")\n'
_THREAD_LOCAL = 6
_DOWNLOADS_AT_ONCE = 4


def headers_dir(source: TorchSource, env: Environment) -> InstallDir:
    return InstallDir.named(
        env.home / "envs" / f"headers-torch-{source.release}",
        source_identity(source),
        f"the headers and link stubs of torch {source.version} from {place_of(source)}",
        "torch/lib/libtorch_cpu.so",
    )


def provision_headers(
    python: Release, source: TorchSource, host: HostCompiler, env: Environment
) -> tuple[TorchInstall, list[str]]:
    """Install torch's headers and link stubs, laid out as in site-packages, for every Python."""
    directory = headers_dir(source, env)

    def install() -> tuple[str, ...]:
        found = locate([requirement_of(source)], python, source.index, env, with_needs=True)
        wheels = [each for each in found if each.name == "torch" or each.name.startswith("nvidia-")]
        fetch = functools.partial(
            fetch_files, is_wanted=_WANTED.fullmatch, folder=directory.folder, env=env
        )
        with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            list(pool.map(reporting_here(fetch), wheels))
        write_atomically(directory.folder / "torch/__init__.py", _NO_IMPORT)
        exports = provision_exports(source, env)
        write_stubs(exports, directory.folder / "torch/lib", host, env)
        return uv.installed_packages([directory.folder])

    packages = directory.ensure(install, env)
    return require_torch(directory.folder, directory), packages


def write_stubs(exports: TorchExports, folder: Path, host: HostCompiler, env: Environment) -> None:
    """Write a stub of each library, with the real one's name, symbols and torch dependencies."""
    for name in sorted(exports.libraries, key=lambda each: len(exports.loaded_with([each]))):
        library = exports.libraries[name]
        needed = [folder / each for each in library.needed if (folder / each).exists()]
        command: process.Command = [*host.cc, "-shared", "-nostdlib", "-s", f"-Wl,-soname,{name}"]
        with scratch_folder(folder, "stub-") as scratch:
            source = scratch / f"{name}.s"
            write_atomically(source, _assembly(library))
            inputs: process.Command = [source, "-Wl,--no-as-needed", *needed]
            process.capture([*command, *inputs, "-o", folder / name], env=env.variables)


def _assembly(library: Library) -> str:
    lines = ['.section .note.GNU-stack,"",%progbits']
    for name in sorted(library.exported):
        kind = library.types.get(name)
        # Those without a type, such as _end, are the linker's own.
        if kind != 0 and re.fullmatch(r"[\w.$]+", name, re.ASCII):
            section, word = (".text", "function") if kind is None else (".bss", "object")
            if kind == _THREAD_LOCAL:
                section, word = '.section .tbss,"awT",%nobits', "tls_object"
            lines.append(f"{section}; .globl {name}; .type {name},%{word}; {name}: .zero 4")
    return "\n".join(lines) + "\n"
