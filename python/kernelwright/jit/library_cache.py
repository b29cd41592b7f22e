"""Loadable libraries in the user's cache. Each is one file, which appears whole or not at all.

They lie among the store's entries, so that the same cap and pruning apply. A name is the key and
the file's checksum: processes that race write the same file, or each its own.

A fingerprint leaves out compilers, settings and system headers, as it also has to fit wheels from
other machines. So a compile appends a listing of them to its library, where the loader ignores it.
A load compares that with the present. It starts no compiler, and reads a file only if it has to.
"""

from __future__ import annotations

import contextlib
import os
import zlib

from kernelwright.jit.machine import PYTHON, Machine, recall, remember, text_of, tvm_ffi_version
from kernelwright.jit.source_fingerprint import digest_of
from kernelwright.jit.stamp import Stamp, covers
from kernelwright.stamps import UNSETTLED, stamp_of, stamps_as_read

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

    from kernelwright.arch.sets import Capability
    from kernelwright.jit.kernel import Kernel

#: compile.store's, whose module is slow to import.
STORE_FOLDER = "compile-1"

_KEY_FORMAT = 3
_STEERING_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")
_LENGTH_BYTES = 8
_CHOICES = ("the C++ compiler", "nvcc", "the project's settings", "the compilers' variables")
_SETTINGS = ("cxx-std", "drop-flags", "fast =", "fast=")
_VARIABLES = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "NVCC_CCBIN")


def key_of(spec: Kernel, sources: str, machine: Machine) -> str:
    """Return the cache key, from what is known without a compiler. Stamps tell the archs apart."""
    is_native = "=native" in " ".join((*spec.cxx_flags, *spec.nvcc_flags))
    cpu = text_of("/proc/cpuinfo", 1 << 13).splitlines() if is_native else []
    return digest_of(
        [
            [_KEY_FORMAT, sources, os.uname().machine],
            [machine.torch if spec.uses_torch else ""],
            [machine.torch_cuda if spec.cuda else ""],
            [PYTHON if spec.needs_one_python else ""],
            [tvm_ffi_version() if spec.binding == "tvm-ffi" else ""],
            [machine.get(name) for name in _STEERING_VARIABLES if spec.cuda],
            [line for line in cpu if line.startswith(("flags", "Features"))][:1],
        ]
    )


def entries(spec: Kernel, sources: str, machine: Machine) -> list[str]:
    """Return the paths of the cached libraries that have this kernel's key."""
    key = key_of(spec, sources, machine)
    folder = os.path.join(machine.cache_dir, STORE_FOLDER, key[:2])
    try:
        names = sorted(os.listdir(folder))
    except OSError:
        return []
    return [os.path.join(folder, name) for name in names if name.startswith(f"{key}.")]


def place_of(library: str, spec: Kernel, sources: str, machine: Machine) -> str:
    """Return the path that a newly built library gets in the cache."""
    key = key_of(spec, sources, machine)
    return os.path.join(machine.cache_dir, STORE_FOLDER, key[:2], f"{key}.{checksum(library)}.so")


def unusable(
    path: str, stamp: Stamp, spec: Kernel, machine: Machine, *, by_variable: bool
) -> str | None:
    """Return why a cached library with a fitting stamp still can't serve, or None.

    With no torch, CUDA_HOME gives the CUDA major. With no GPU, TORCH_CUDA_ARCH_LIST gives the
    archs.
    """
    major = machine.cuda_major if spec.cuda and not machine.torch_cuda else ""
    if major and not stamp["cuda"].startswith(f"{major}."):
        return f"it was built with CUDA {stamp['cuda']}, and CUDA_HOME has CUDA {major}"
    listed = machine.get("TORCH_CUDA_ARCH_LIST") if by_variable else ""
    is_listed = set(listed.replace(";", " ").split()) <= {*stamp["archs"].split(";")}
    if spec.cuda and not is_listed and machine.device is None:
        from kernelwright.jit.arch_choice import lacking, usual_request

        if absent := lacking(stamp, spec, usual_request(spec, machine)):
            return f"it lacks {absent}, which TORCH_CUDA_ARCH_LIST asks for"
    return difference(path, stamp, spec, machine) if is_intact(path) else f"{path} is damaged"


def is_intact(path: str) -> bool:
    """Tell whether a library has the checksum in its name, and mark it as just used."""
    with contextlib.suppress(OSError):
        os.utime(path)  # Pruning takes the least recently used.
    return path.endswith(f".{_content_of(path)}.so")


def listing(
    spec: Kernel, machine: Machine, inputs: Iterable[str], started_ns: int, cards: list[Capability]
) -> bytes:
    """Return what to append to a library whose compile began at `started_ns` and read `inputs`.

    `cards` are the machine's GPUs, if the archs were chosen by them.
    """
    choices = _choices(spec, machine)
    fields = [str(cards or ""), *choices]
    paths = sorted({*inputs, *filter(None, choices[:2])})
    for path, stamp in stamps_as_read(paths, started_ns).items():
        fields += [path, str(stamp), "unknown" if stamp == UNSETTLED else _content_of(path)]
    text = os.fsencode("\0".join(fields))
    return text + len(text).to_bytes(_LENGTH_BYTES, "little")


def difference(library: str, stamp: Stamp, spec: Kernel, machine: Machine) -> str | None:
    """Return what has changed since an intact library was compiled, or None if nothing has."""
    with open(library, "rb") as file:
        file.seek(-_LENGTH_BYTES, os.SEEK_END)
        length = int.from_bytes(file.read(), "little")
        file.seek(-_LENGTH_BYTES - length, os.SEEK_END)
        cards, *fields = os.fsdecode(file.read(length)).split("\0")
    choices, files = fields[: len(_CHOICES)], fields[len(_CHOICES) :]
    present = _choices(spec, machine)
    for before, now in zip(choices[:2], present[:2], strict=True):
        if before and not now and not os.path.exists(before):
            return None  # The cache was brought to a machine that can't compile, as a wheel is.
    # A process loads a kernel only once, and may go on to use it on its other cards.
    for card in machine.devices if cards else ():
        if str(card) not in cards and not covers(f"{stamp['sass']} {stamp['ptx']}", card):
            return "it has no code for this machine's {}.{} card".format(*card)
    for name, before, now in zip(_CHOICES, choices, present, strict=True):
        # A package that was installed from a checkout without settings has none either.
        if now and now != (before or digest_of([])):
            return f"{name} changed"

    moved = []
    for path, before, content in zip(files[::3], files[1::3], files[2::3], strict=True):
        if (now := str(stamp_of(path))) != before:
            moved.append((path, now, content))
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
