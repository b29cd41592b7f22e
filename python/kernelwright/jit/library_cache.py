"""Loadable libraries in the user's cache. Each is one file, which appears whole or not at all.

They lie among the store's entries, so that the same cap and pruning apply. A name is the key and
the file's checksum: processes that race write the same file, or each its own.
"""

from __future__ import annotations

import contextlib
import os

from kernelwright.jit import surroundings
from kernelwright.jit.source_fingerprint import digest_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kernelwright.jit.kernel import Kernel
    from kernelwright.jit.machine import Machine
    from kernelwright.jit.stamp import Stamp

#: compile.store's, whose module is slow to import.
STORE_FOLDER = "compile-1"

_KEY_FORMAT = 2
_STEERING_VARIABLES = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS")


def key_of(spec: Kernel, sources: str, machine: Machine) -> str:
    """Return the cache key, from what is known without a compiler. Stamps tell the archs apart."""
    flags = " ".join((*spec.cxx_flags, *spec.nvcc_flags))
    return digest_of(
        [
            [_KEY_FORMAT, sources, os.uname().machine],
            [machine.torch if spec.uses_torch else ""],
            [machine.torch_cuda if spec.cuda else ""],
            [machine.python if spec.needs_one_python else ""],
            [machine.tvm_ffi if spec.binding == "tvm-ffi" else ""],
            [machine.get(name) for name in _STEERING_VARIABLES if spec.cuda],
            [_cpu_features() if "=native" in flags else ""],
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
    key, checksum = key_of(spec, sources, machine), surroundings.checksum(library)
    return os.path.join(machine.cache_dir, STORE_FOLDER, key[:2], f"{key}.{checksum}.so")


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
    return surroundings.difference(path, spec, machine) if is_intact(path) else f"{path} is damaged"


def is_intact(path: str) -> bool:
    """Tell whether a library has the checksum in its name, and mark it as just used."""
    try:
        intact = path.endswith(f".{surroundings.checksum(path)}.so")
    except OSError:
        return False
    with contextlib.suppress(OSError):
        os.utime(path)  # pruning takes the least recently used
    return intact


def _cpu_features() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as file:
        return next((line for line in file if line.startswith(("flags", "Features"))), "")
    return ""
