"""What a matrix would have to download, found without network or writes."""

import functools
from collections.abc import Iterable

from kernelwright.cell import Cell
from kernelwright.environment import Environment
from kernelwright.provision.conda.interpreter import find_interpreter, interpreter_install
from kernelwright.provision.conda.toolchain import gcc_install, toolkit_install
from kernelwright.provision.install_dir import InstallDir
from kernelwright.provision.pins import Pins
from kernelwright.provision.python_env import wheel_tools_dir
from kernelwright.provision.torch.full_install import torch_dir
from kernelwright.provision.torch.parts import headers_dir

# The usual size of each download, in MiB. A torch's libraries serve all its Pythons.
_TOOLKIT, _GCC, _PYTHON, _WHEEL_TOOLS = 100, 130, 60, 1
_TORCH, _TORCH_LIBRARIES, _TORCH_HEADERS = 700, 2300, 600


def missing_downloads(needs: Iterable[tuple[Cell, Pins, bool]], env: Environment) -> dict[str, int]:
    """Return each install that is absent or half deleted, in words, with the bytes to download.

    Each need is a cell, its pins, and whether torch's headers are enough for it. The estimate takes
    uv's and conda's caches to be empty, and leaves out the project's own build requirements.
    """
    # Looking for a Python starts a process, so it is done once for each version.
    has_python = functools.cache(lambda python: find_interpreter(python, env) is not None)
    sizes: dict[InstallDir, int] = {}
    torches = set()
    for cell, pins, only_headers in needs:
        if not cell.system:
            whole_torch = torch_dir(cell.python, cell.torch, env, pins)
            sizes[toolkit_install(cell.cuda, cell.platform).directory(env, pins)] = _TOOLKIT
            sizes[gcc_install(cell.platform, cell.cuda).directory(env, pins)] = _GCC
            if only_headers:
                sizes[headers_dir(cell.torch, env)] = _TORCH_HEADERS
            else:
                libraries = 0 if cell.torch in torches else _TORCH_LIBRARIES
                sizes.setdefault(whole_torch, _TORCH + libraries)
                torches.add(cell.torch)
            needs_ours = pins.is_locked or not cell.platform.is_here
            if needs_ours or not (whole_torch.contents() or has_python(cell.python)):
                python = interpreter_install(cell.python, cell.platform)
                sizes[python.directory(env, pins)] = _PYTHON
        sizes[wheel_tools_dir(env, pins)] = _WHEEL_TOOLS
    return {each.description: size << 20 for each, size in sizes.items() if not each.is_whole()}
