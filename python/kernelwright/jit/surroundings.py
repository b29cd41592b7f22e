"""What a cached library was made with besides its own sources: compilers, settings, system headers.

The fingerprint leaves these out, as it also has to fit wheels from other machines. So a compile
appends a list of them to its library, where the loader ignores it, and a load compares that list
with the present. It starts no compiler, and reads a file only if its stamp has moved.
"""

from __future__ import annotations

import os
import zlib

from kernelwright.jit.machine import Machine, recall, remember, text_of
from kernelwright.jit.source_fingerprint import digest_of
from kernelwright.stamps import UNSETTLED, stamp_of, stamps_as_read

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from kernelwright.jit.kernel import Kernel

_LENGTH_BYTES = 8
_CHOICES = ("the C++ compiler", "nvcc", "the project's settings", "the compilers' variables")
_SETTINGS = ("cxx-std", "drop-flags", "fast =", "fast=")
_VARIABLES = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "NVCC_CCBIN")


def listing(spec: Kernel, machine: Machine, inputs: Iterable[str], started_ns: int) -> bytes:
    """Return what to append to a library whose compile began at `started_ns` and read `inputs`."""
    choices = _choices(spec, machine)
    fields = list(choices)
    paths = sorted({*inputs, *filter(None, choices[:2])})
    for path, stamp in stamps_as_read(paths, started_ns).items():
        fields += [path, str(stamp), "unknown" if stamp == UNSETTLED else _content_of(path)]
    text = os.fsencode("\0".join(fields))
    return text + len(text).to_bytes(_LENGTH_BYTES, "little")


def difference(library: str, spec: Kernel, machine: Machine) -> str | None:
    """Return what has changed since an intact library was compiled, or None if nothing has."""
    with open(library, "rb") as file:
        file.seek(-_LENGTH_BYTES, os.SEEK_END)
        length = int.from_bytes(file.read(), "little")
        file.seek(-_LENGTH_BYTES - length, os.SEEK_END)
        fields = os.fsdecode(file.read(length)).split("\0")
    choices, files = fields[: len(_CHOICES)], fields[len(_CHOICES) :]
    present = _choices(spec, machine)
    for before, now in zip(choices[:2], present[:2], strict=True):
        if before and not now and not os.path.exists(before):
            return None  # The cache was brought to a machine that can't compile, as a wheel is.
    for name, before, now in zip(_CHOICES, choices, present, strict=True):
        # A package that was installed from a checkout without settings has none either.
        if now and now != (before or digest_of([])):
            return f"{name} changed"

    moved = []
    for path, stamp, content in zip(files[::3], files[1::3], files[2::3], strict=True):
        if (stamp_now := str(stamp_of(path))) != stamp:
            moved.append((path, stamp_now, content))
    # Every stamp moves in a container's image, so the answer is kept for the next process.
    if moved and recall(key := f"unchanged-{digest_of(moved)}") is None:
        for path, _, content in moved:
            if _content_of(path) != content:
                return f"{path} changed"
        remember(key, "")
    return None


def checksum(path: str) -> str:
    value = 0
    with open(path, "rb", buffering=0) as file:
        while block := file.read(1 << 18):
            value = zlib.crc32(block, value)
        return f"{value:08x}{file.tell():x}"


def _content_of(path: str) -> str:
    try:
        return digest_of(sorted(os.listdir(path))) if os.path.isdir(path) else checksum(path)
    except OSError:
        return "absent"


def _choices(spec: Kernel, machine: Machine) -> list[str]:
    """Return a text for each of _CHOICES. It is empty for one that isn't to be had here."""
    words = [word for word in machine.get("CXX").split() if not word.startswith("-")]
    home = machine.get("CUDA_HOME") or machine.get("CUDA_PATH")
    nvcc = _program(f"{home}/bin/nvcc" if home else "nvcc", machine) if spec.cuda else ""
    texts = [text_of(file) for file in spec.settings_files()]
    relevant = [text for text in texts if any(key in text for key in _SETTINGS)]
    return [
        _program(words[-1] if words else "c++", machine),
        nvcc,
        digest_of(relevant) if texts else "",
        digest_of([machine.get(name) for name in _VARIABLES]),
    ]


def _program(name: str, machine: Machine) -> str:
    for folder in [""] if "/" in name else machine.get("PATH").split(os.pathsep):
        if os.access(path := os.path.join(folder, name), os.X_OK):
            return os.path.realpath(path)
    return ""
