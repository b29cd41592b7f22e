"""Which archs a kernel is compiled for, given the GPU in use, a list and its own limits."""

import itertools
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from kernelwright.arch.limit import ArchLimit
from kernelwright.arch.request import ArchRequest
from kernelwright.arch.sets import Arch, ArchSet
from kernelwright.config import Config, load_config
from kernelwright.config.archs import TORCH_VARIABLE, requested_archs
from kernelwright.environment import Environment
from kernelwright.jit.kernel import Kernel
from kernelwright.jit.machine import Machine
from kernelwright.jit.stamp import Stamp
from kernelwright.launcher.adjust import archs_in
from kernelwright.launcher.command_line import read_nvcc
from kernelwright.versions import Release

_ANY_LATER_GPU = 9999


def usual_request(spec: Kernel, machine: Machine) -> ArchRequest:
    """Return the request of a plain load, which always includes the GPU in use."""
    own = archs_in(read_nvcc(spec.nvcc_flags))
    in_use = (machine.device,) if machine.device else ()
    request = requested_archs(
        Config() if own else settings_for(spec),
        lambda: machine.devices,
        given=str(own) or None,
        origin="its nvcc flags",
        # A load that finds its kernel built reads no settings, so it knows no project's prefix.
        env=Environment({TORCH_VARIABLE: machine.get(TORCH_VARIABLE)}),
        gpus=lambda: in_use,
    )
    # A process loads a kernel only once, and may go on to use it on its other cards.
    others = set(machine.devices) - set(in_use) if request.source == "gpus" else ()
    return replace(request, must_run_on=in_use, should_run_on=tuple(sorted(others)))


def settings_for(spec: Kernel) -> Config:
    """Return the settings of the project that holds the kernel. An installed package has none."""
    files = spec.settings_files()
    return load_config(Path(files[0]).parent) if files else Config()


def archs_for(spec: Kernel, archs: ArchSet) -> ArchSet:
    """Fit the requested archs to a kernel's limits. None are left if it is for other GPUs."""
    limits = [ArchLimit.read(text, f"{spec.name}: archs") for text in _limit_texts(spec)]
    return admitted(
        spec, ArchSet(frozenset(_with_needed_suffix(a, limits) for a in archs.sass), archs.ptx)
    )


def admitted(spec: Kernel, archs: ArchSet) -> ArchSet:
    return ArchLimit.read(spec.archs, f"{spec.name}: archs").of(archs) if spec.archs else archs


def lacking(stamp: Stamp, spec: Kernel, request: ArchRequest) -> ArchSet:
    """Return the archs that `request` asks for and a built library doesn't hold."""
    wanted = archs_for(spec, request.expected_from(Release.of(stamp["cuda"])))
    return wanted.minus(ArchSet.from_canonical(stamp["archs"]))


def stamp_facts(archs: ArchSet) -> dict[str, str]:
    """Return the stamp's fields about archs. They hold ranges, which a load checks cheaply."""

    def ranges(members: Iterable[Arch], is_ptx: bool) -> str:
        return " ".join(span for each in sorted(members) for span in _ranges(each, is_ptx))

    return {"archs": str(archs), "sass": ranges(archs.sass, False), "ptx": ranges(archs.ptx, True)}


def _limit_texts(spec: Kernel) -> list[str]:
    return [*filter(None, [spec.archs]), *spec.source_archs.values()]


def _with_needed_suffix(arch: Arch, limits: list[ArchLimit]) -> Arch:
    """Turn 9.0 into 9.0a where sources need that, as a GPU reports itself without a suffix."""

    def served(each: Arch) -> int:
        return sum(bool(limit.of(ArchSet(frozenset({each})))) for limit in limits)

    suffixes = () if arch.suffix or arch.major < 9 else "a" if arch.major == 9 else "fa"
    return max([arch, *(arch._replace(suffix=each) for each in suffixes)], key=served)


def _number(arch: Arch) -> int:
    return 10 * arch.major + arch.minor


def _ranges(arch: Arch, is_ptx: bool) -> list[str]:
    """List the capabilities that run this code, such as 80-86 and 88-89 around a Tegra part."""
    if is_ptx and not arch.suffix:
        return [f"{_number(arch)}-{_ANY_LATER_GPU}"]
    family = range(_number(arch), 10 * arch.major + 10)
    ranges = []
    for runs, group in itertools.groupby(family, lambda each: arch.sass_runs_on(divmod(each, 10))):
        numbers = list(group)
        if runs:
            ranges.append(f"{numbers[0]}-{numbers[-1]}")
    return ranges
