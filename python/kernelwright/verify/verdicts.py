"""Which targets each kernel must have, and what the driver will do with it on a given GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from kernelwright.arch.gfx import is_gfx
from kernelwright.arch.sets import Arch, ArchSet, Capability
from kernelwright.record import BuildRecord
from kernelwright.verify.gpus import DriverLevel, Gpu, driver_for, first_cuda, gfx_runs_on
from kernelwright.verify.inventory import (
    DeviceObject,
    Image,
    Target,
    canonical,
    digest_of,
    targets_in,
)
from kernelwright.verify.report import Expectations
from kernelwright.versions import Release

Outcome = Literal["native", "ptx", "partly", "cannot", "unknown"]

_FIRST_WITH_ZSTD = Release(12, 4)
_PREFERENCE = {"": 0, "f": 1, "a": 2}

#: A kernel, with the member that holds it.
Kernel = tuple[str, str]
Targets = frozenset[Target]


class Obstacle(NamedTuple):
    """Why some kernels can't run on a GPU, and what to do about it."""

    reason: str
    advice: str = "Build for that GPU."


class Verdict(NamedTuple):
    gpu: Gpu
    native: set[Kernel]
    ptx: set[Kernel]
    #: Those that can't run, by the reason.
    cannot: dict[Obstacle, set[Kernel]]
    #: Those that the project declared for other GPUs.
    left_out: set[Kernel]
    #: What the driver must support for the kernels that have code.
    cuda: Release | None
    #: Whether that is beyond what is known of the given driver.
    driver_in_doubt: bool

    @property
    def failing(self) -> set[Kernel]:
        return set().union(*self.cannot.values())

    @property
    def outcome(self) -> Outcome:
        if not (self.native or self.ptx):
            return "cannot"
        if self.cannot:
            return "partly"
        return "unknown" if self.driver_in_doubt else "ptx" if self.ptx else "native"


class _DriverNeed(NamedTuple):
    """Something that works only with a driver for this CUDA release or a newer one."""

    cuda: Release
    what: str
    advice: str = "Update the driver."


def judge(
    objects: Sequence[DeviceObject],
    gpu: Gpu,
    driver: DriverLevel | None,
    is_left_out: Callable[[Kernel, Gpu], bool],
) -> Verdict:
    native: set[Kernel] = set()
    ptx: set[Kernel] = set()
    cannot: dict[Obstacle, set[Kernel]] = {}
    left_out, needs = set(), []
    for each in objects:
        part = chosen_image(each, gpu.target)
        held = part.kernels & each.kernels if part else frozenset()
        for kernel in ((each.member, name) for name in each.kernels - held):
            if is_left_out(kernel, gpu):
                left_out.add(kernel)
            else:
                cannot.setdefault(Obstacle(_why_no_code(each, part)), set()).add(kernel)
        if not part or not held:
            continue
        group = ptx if part.target.kind == "ptx" else native
        if need := max(_driver_needs(each, part, gpu), default=None):
            needs.append(need.cuda)
            if driver and driver.cuda < need.cuda and not driver.or_newer:
                reason = f"{need.what} needs driver {driver_for(need.cuda)} or newer"
                group = cannot.setdefault(Obstacle(reason, need.advice), set())
        group.update((each.member, name) for name in held)
    cuda = max(needs, default=None)
    in_doubt = bool(driver and cuda and driver.or_newer and driver.cuda < cuda)
    # A template can be in several objects, and any of them may be the one that is launched.
    failing = set().union(*cannot.values())
    ptx -= failing
    return Verdict(gpu, native - ptx - failing, ptx, cannot, left_out, cuda, in_doubt)


def chosen_image(each: DeviceObject, device: Capability | str) -> Image | None:
    """Return the image that the driver loads: machine code before PTX, and the nearest arch."""
    fitting = [part for part in each.parts if runs_on(part.target.kind, part.target.arch, device)]
    return max(fitting, key=_rank, default=None)


def runs_on(kind: str, arch: Arch | str, device: Capability | str) -> bool:
    if isinstance(arch, str) or isinstance(device, str):
        return isinstance(arch, str) and isinstance(device, str) and gfx_runs_on(arch, device)
    if kind == "ptx":
        return arch.ptx_runs_on(device)
    return kind == "sass" and arch.sass_runs_on(device)


def _rank(part: Image) -> tuple[bool, Capability, int]:
    kind, arch = part.target
    if isinstance(arch, str):
        return "generic" not in arch, (0, 0), arch.count(":")
    return kind == "sass", arch.capability, _PREFERENCE[arch.suffix]


def _why_no_code(each: DeviceObject, chosen: Image | None) -> str:
    if chosen:
        return f"left out of the image for {chosen.target}, which the driver chooses"
    return f"compiled only for {canonical(part.target for part in each.parts)}"


def _driver_needs(each: DeviceObject, part: Image, gpu: Gpu) -> Iterator[_DriverNeed]:
    if isinstance(gpu.target, str):
        return
    if cuda := first_cuda(gpu.target):
        yield _DriverNeed(cuda, "a GPU of this kind")
    if toolkit := max(filter(None, (other.toolkit for other in each.parts)), default=None):
        yield _DriverNeed(Release(toolkit.major, 0), f"code from CUDA {toolkit.major}")
    if part.target.kind == "ptx" and part.toolkit:
        advice = "Update the driver, or build machine code for that GPU."
        yield _DriverNeed(part.toolkit, f"PTX from CUDA {part.toolkit}", advice)
    if part.compression == "zstd":
        yield _DriverNeed(_FIRST_WITH_ZSTD, "code compressed with zstd")


@dataclass(frozen=True)
class RequiredTargets:
    wanted: Targets
    #: What the record says that the whole wheel was built for.
    built_for: Targets
    #: By member and the digest of a kernel's name. A template can be in several sources.
    declared: dict[tuple[str, str], list[Targets]]
    #: The a and f targets that the build used in place of plain ones, and that count as those.
    specific: Targets = frozenset()

    @classmethod
    def of(cls, expect: Expectations, record: BuildRecord | None) -> RequiredTargets:
        built_for = recorded_targets(record.archs) if record else frozenset()
        declared: dict[tuple[str, str], list[Targets]] = {}
        for source in record.source_archs if record else ():
            targets = recorded_targets(source.archs)
            for digest in source.kernels.split():
                declared.setdefault((source.member, digest), []).append(targets)
        specific = recorded_targets(record.specific_archs) if record else frozenset()
        return cls(targets_in(expect.archs, expect.gfx) or built_for, built_for, declared, specific)

    def limits_of(self, kernel: Kernel) -> list[Targets]:
        member, name = kernel
        return self.declared.get((member, digest_of(name)), []) if self.declared else []

    def lacking(self, kernel: Kernel, held: Targets) -> Targets:
        for kind, arch in held & self.specific:
            if isinstance(arch, Arch):
                held |= {Target(kind, Arch(*arch.capability))}
        # A limit excuses only what the build was asked for, and so had the chance to compile.
        beyond = self.wanted - self.built_for
        limits = self.limits_of(kernel)
        if self.wanted != self.built_for:
            limits = [(each & self.wanted) | beyond for each in limits]
        return min((each - held for each in limits or [self.wanted]), key=len)

    def is_left_out(self, kernel: Kernel, gpu: Gpu) -> bool:
        """Whether the wheel is for this GPU, and the kernel was declared not to be."""

        def serves(targets: Targets) -> bool:
            return any(runs_on(kind, arch, gpu.target) for kind, arch in targets)

        return serves(self.built_for) and not all(map(serves, self.limits_of(kernel)))


def recorded_targets(text: str) -> Targets:
    words = text.replace(";", " ").split()
    archs = ArchSet.from_canonical(" ".join(word for word in words if not is_gfx(word)))
    return targets_in(archs, filter(is_gfx, words))
