"""GPUs and drivers as users name them, and the CUDA release that each needs or offers."""

import re
from typing import NamedTuple

from kernelwright.arch.gpus import EDITION, gpu_named, is_gfx, known_gpus, processor_of
from kernelwright.arch.sets import TEGRA, Capability
from kernelwright.data import table
from kernelwright.errors import InputError, did_you_mean
from kernelwright.versions import Release

ARM = "aarch64"

_CAPABILITY = re.compile(r"(?:sm_?)?([3-9]|[12]\d)\.?(\d)", re.ASCII)
_DRIVER = re.compile(r"r?([3-9]\d\d)(?:\.\d+){0,2}", re.ASCII)
_CUDA = re.compile(r"(?:cuda|cu)?[-_ ]?([12]\d)\.?(\d)", re.ASCII)
# The PTX of CUDA 11.x is 7.x, and so on, but for the exceptions in the table.
_PTX_MAJOR_TO_CUDA = 4


class Gpu(NamedTuple):
    name: str
    #: NVIDIA's compute capability, or AMD's target.
    target: Capability | str

    def __str__(self) -> str:
        target = self.target if isinstance(self.target, str) else str(Release(*self.target))
        return f"{self.name} ({target})" if self.name else target


class DriverLevel(NamedTuple):
    text: str
    #: The newest CUDA release that it supports.
    cuda: Release
    #: True for a driver newer than our table, which may support more than `cuda`.
    or_newer: bool = False

    def __str__(self) -> str:
        return self.text


def read_gpu(text: str, origin: str) -> Gpu:
    """Read a GPU from 9.0, sm_90, gfx942 or a product name, also as nvidia-smi prints it."""
    word = text.strip().lower()
    if found := _CAPABILITY.fullmatch(word):
        return _typical((int(found[1]), int(found[2])))
    if is_gfx(word):
        return _typical(word)
    words = re.findall(r"[a-z0-9]+", EDITION.sub("", word))[:12]
    runs = [words[start:end] for end in range(len(words) + 1) for start in range(end)]
    for run in sorted(runs, key=len, reverse=True):
        if gpu := gpu_named("".join(run)):
            name, target = gpu
            return Gpu(name, target if is_gfx(target) else Release.of(target))
    close = did_you_mean("".join(words), known_gpus())
    raise InputError(
        f"{origin}: {text!r} is not a GPU that kernelwright knows.",
        "Give its capability, such as 8.6, or its AMD target, such as gfx942."
        + (f" {close}" if close.startswith("Did") else ""),
    )


def read_driver(text: str, origin: str) -> DriverLevel:
    """Read a driver from 570.86.15, or from the CUDA version that nvidia-smi shows."""
    word, branches = text.strip().lower(), _branches()
    if found := _DRIVER.fullmatch(word):
        branch = int(found[1])
        cuda = max((branches[each] for each in branches if each <= branch), default=Release(9, 0))
        beyond = branch > max(branches)
        return DriverLevel(f"{word} (CUDA {cuda}{' or newer' if beyond else ''})", cuda, beyond)
    if found := _CUDA.fullmatch(word):
        cuda = Release(int(found[1]), int(found[2]))
        return DriverLevel(f"for CUDA {cuda}", cuda)
    raise InputError(
        f"{origin}: {text!r} is not a driver version.",
        "Write it like 570.86.15, or give the CUDA version that nvidia-smi shows, such as 12.8.",
    )


def usual_gpus(*, amd: bool = False) -> list[Gpu]:
    if amd:
        return [_typical(target) for target in table("gpus")["usual_amd"].split()]
    return [_typical(Release.of(each)) for each in table("gpus")["usual"].split()]


def known_capabilities(machine: str) -> list[Capability]:
    """Return the capabilities of the GPUs that exist for a machine such as x86_64."""
    known = [Release.of(each) for each in table("gpus")["nvidia"]]
    return [each for each in known if machine == ARM or each not in TEGRA]


def first_cuda(device: Capability) -> Release | None:
    """Return the CUDA release of the first driver that supported this GPU."""
    known = table("gpus")["first_cuda"].get(str(Release(*device)))
    return Release.of(known) if known else None


def cuda_of_ptx(version: tuple[int, int]) -> Release:
    known = table("gpus")["ptx"].get(str(Release(*version)))
    return Release.of(known) if known else Release(version[0] + _PTX_MAJOR_TO_CUDA, version[1])


def driver_for(cuda: Release) -> str:
    """Name the oldest driver for a CUDA release, such as 570 (CUDA 12.8)."""
    branch = next((branch for branch, offers in _branches().items() if offers >= cuda), None)
    return f"{branch} (CUDA {cuda})" if branch else f"for CUDA {cuda}"


def gfx_runs_on(code: str, device: str) -> bool:
    """Whether AMD code runs on a GPU. A feature that either leaves out can have any setting."""
    covered = table("gpus")["generic"].get(processor_of(code), processor_of(code)).split()
    settings = {*code.split(":")[1:], *device.split(":")[1:]}
    agree = len({each[:-1] for each in settings}) == len(settings)
    return processor_of(device) in covered and agree


def _branches() -> dict[int, Release]:
    return {int(branch): Release.of(cuda) for branch, cuda in table("gpus")["drivers"].items()}


def _typical(target: Capability | str) -> Gpu:
    if isinstance(target, str):
        names = table("gpus")["amd"].get(processor_of(target), "")
    else:
        names = table("gpus")["nvidia"].get(str(Release(*target)), "")
    return Gpu(names.partition(",")[0], target)
