"""Translate nvcc's flags for hipcc. A flag that we don't know is refused, never dropped."""

from __future__ import annotations

import re
from collections.abc import Sequence

from kernelwright.errors import InputError
from kernelwright.launcher.command_line import Argument, read_nvcc

#: By name, without the leading dashes. An empty list: clang does that anyway, or has no use for it.
_TRANSLATED = {
    "use_fast_math": ["-ffast-math"],
    "lineinfo": ["-gline-tables-only"],
    "G": ["-g"],
    "ftz=true": ["-fgpu-flush-denormals-to-zero"],
    "ftz=false": ["-fno-gpu-flush-denormals-to-zero"],
    "fmad=true": ["-ffp-contract=fast"],
    "fmad=false": ["-ffp-contract=off"],
    "rdc=true": ["-fgpu-rdc"],
    "rdc=false": [],
    "expt-relaxed-constexpr": [],
    "expt-extended-lambda": [],
    "extended-lambda": [],
}
_ONLY_STEER_NVCC = ("-t", "-diag-suppress", "-Xfatbin", "-compress-mode")
_SAME_MEANING = re.compile(r"-(?:O[0-3s]?|g\d?|w|W[\w=+-]+|f[\w=+-]+|m[\w=.+-]+)")


def from_nvcc(flags: Sequence[str], name: str) -> list[str]:
    """Return hipcc's counterparts of nvcc's flags. `name` is their owner, for messages."""
    return [word for argument in read_nvcc(flags) for word in _translated(argument, name)]


def check(flags: Sequence[str], name: str) -> None:
    """Refuse the hipcc flags that a project may not set itself."""
    if any(flag.startswith(("--offload-arch", "--amdgpu-target")) for flag in flags):
        raise InputError(
            f"{name} has arch flags among its hipcc arguments.",
            "Remove them. Targets come from PYTORCH_ROCM_ARCH.",
            code="own-arch-flags",
        )
    if "-fgpu-rdc" in flags:
        raise InputError(
            f"{name} asks for relocatable device code, which is supported only with CUDA.",
            'Declare it with backends="cuda".',
            code="rdc-unsupported",
        )


def _translated(argument: Argument, name: str) -> list[str]:
    option, value, words = argument
    spelled = f"{option}={value}" if value else option
    if spelled.lstrip("-") in _TRANSLATED:
        return _TRANSLATED[spelled.lstrip("-")]
    if option in _ONLY_STEER_NVCC:
        return []
    if option in ("-D", "-U", "-I", "-O", "-m"):
        return [option + value]
    if option in ("-isystem", "-include"):
        return [option, value]
    if option == "-Xcompiler":
        return re.split(r"[,\s]+", value.strip("\"' "))
    if option == "-std" or (not value and _SAME_MEANING.fullmatch(option)):
        return [spelled]
    raise InputError(
        f"{name}: hipcc has no counterpart that we know for nvcc's {' '.join(words)}.",
        'List its flags under the key "hipcc" of extra_compile_args, which then replaces "nvcc".',
    )
