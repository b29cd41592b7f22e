"""Import what was just installed, as its user will."""

import contextlib
import re
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from packaging.utils import canonicalize_name

from kernelwright import process
from kernelwright.binary.elf import MODULE_ENTRIES, read_elf
from kernelwright.binary.tables import DamagedBinaryError
from kernelwright.devices import find_gpus
from kernelwright.environment import Environment
from kernelwright.errors import WrongWheelError
from kernelwright.reporting import say

#: Each name is printed before its import, as a crash would leave no other trace of it.
_SCRIPT = """
import importlib, os, sys
del sys.path[:sys.path[0] == ""]
for name in sys.argv[1:]:
    print("\\0" + name, flush=True)
    importlib.import_module(name)
print("\\0", flush=True)
os._exit(0)
"""
_NEEDS_A_GPU = re.compile(
    r"libcuda\.so|libnvidia-ml|NVIDIA driver|active drivers"
    r"|\bno (?:CUDA |supported )?(?:GPU|device)"
    r"|CUDA (?:is not available|driver|device)|requires? (?:an? )?(?:CUDA|GPU|NVIDIA)",
    re.IGNORECASE,
)
#: Many a wheel holds such folders by accident.
_STRAYS = re.compile(r"tests?|testing|bench\w*|examples?|docs?|scripts|tools|build\w*|csrc|_.*")
_SECONDS = 900
_LINES_SHOWN = 8


class ImportFailedError(WrongWheelError):
    code = "import-failed"


def modules_in(folder: Path, name: str) -> list[str]:
    """Return what to import of an unpacked wheel: its main packages, then its compiled modules."""
    packages, others, compiled = [], [], []
    for entry in sorted(folder.iterdir()):
        stem = entry.name.partition(".")[0]
        is_namesake = canonicalize_name(stem) == name
        if entry.is_dir() and entry.name.isidentifier():
            if is_namesake or any(entry.rglob("*.so")):
                packages.append(stem)
            elif (entry / "__init__.py").exists() and not _STRAYS.fullmatch(stem):
                others.append(stem)
        elif entry.suffix == ".py" and is_namesake:
            packages.append(stem)
        elif entry.suffix == ".so":
            with contextlib.suppress(DamagedBinaryError):
                if read_elf(entry).exported & {start + stem for start in MODULE_ENTRIES}:
                    compiled.append(stem)
    return [*(packages or others), *compiled]


def require_imports(
    modules: Sequence[str], python: Path, variables: Mapping[str, str], env: Environment
) -> None:
    """Raise unless `python` imports them all. One that asks for an absent GPU is let off."""
    left = list(dict.fromkeys(modules))
    while set(left) - {"torch"}:
        with tempfile.TemporaryDirectory(prefix="kernelwright-") as folder:
            command = [str(python), "-B", "-c", _SCRIPT, *left]
            done = process.capture(
                command, env=variables, cwd=folder, check=False, timeout=_SECONDS
            )
        failed = (
            done.stdout.rpartition("\0")[2].partition("\n")[0] if "\0" in done.stdout else left[0]
        )
        if not failed:
            say(f"Imported {', '.join(each for each in left if each != 'torch')}")
            return
        last_lines = done.stderr.strip().splitlines()[-_LINES_SHOWN:]
        cause = "\n".join(last_lines) or f"Python ended with status {done.status}."
        if not _NEEDS_A_GPU.search("".join(last_lines[-2:])) or find_gpus(env).devices:
            message = f"`import {failed}` failed, so your environment is as it was:\n{cause}"
            raise ImportFailedError(message)
        say(f"{failed} can't be imported without a GPU, so that was not checked: {last_lines[-1]}")
        left.remove(failed)
