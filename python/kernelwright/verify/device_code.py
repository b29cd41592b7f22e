"""Does every kernel have code for every arch that was asked for, and at what size?"""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kernelwright.arch.gpus import is_gfx
from kernelwright.arch.sets import Arch, ArchSet, Capability
from kernelwright.binary.demangle import demangle
from kernelwright.record import BuildRecord
from kernelwright.text import size_text
from kernelwright.verify.gpus import Gpu, known_capabilities
from kernelwright.verify.inventory import (
    DeviceObject,
    Inventory,
    Target,
    Targets,
    canonical,
    digest_of,
    gfx_in,
    targets_in,
)
from kernelwright.verify.report import (
    Expectations,
    Finding,
    Sizes,
    or_passed,
    shortened,
    some_symbols,
)
from kernelwright.wheel.contents import Binaries

CHECK, UNREACHABLE, SIZE = "device-code", "unreachable-images", "size"

_FIRST_MAJOR_THAT_STILL_GROWS = 10
_FAR_FUTURE = (99, 0)
_KERNELS_NAMED = 3

#: A kernel, with the member that holds it.
Kernel = tuple[str, str]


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
            return any(target.runs_on(gpu.target) for target in targets)

        return serves(self.built_for) and not all(map(serves, self.limits_of(kernel)))


def recorded_targets(text: str) -> Targets:
    words = text.replace(";", " ").split()
    archs = ArchSet.from_canonical(" ".join(word for word in words if not is_gfx(word)))
    return targets_in(archs, filter(is_gfx, words))


def check(
    contents: Binaries,
    objects: Sequence[DeviceObject],
    request: RequiredTargets,
    inventory: Inventory,
) -> list[Finding]:
    """Judge the kernels in `objects`, which are those of the inventory that were built here."""
    findings = list(_unreadable_or_unlinked(contents, inventory))
    found = found_targets(objects)
    is_declared_without = contents.record is not None and contents.record.only_calls_cuda
    if request.wanted and not objects and not findings and not is_declared_without:
        message = f"The wheel has no kernels, but {canonical(request.wanted)} was requested."
        advice = (
            "See whether setup.py adds its CUDA sources only when it sees a GPU, or hides compile "
            "errors. Many projects have a switch such as FORCE_CUDA=1."
        )
        findings.append(Finding(CHECK, "failed", message, advice))
    if objects and contents.record and contents.record.backend == "cpu":
        message = f"It was built for the CPU alone, but holds kernels for {canonical(found)}."
        findings.append(Finding(CHECK, "failed", message, "Leave its device sources out."))
    for member, group in itertools.groupby(objects, lambda each: each.member):
        own = list(group)
        if request.wanted:
            findings += _against_request(member, own, request)
        else:
            findings += _against_each_other(member, own, contents.binaries[member].machine)
    if not objects:
        return findings or [Finding(CHECK, "note", "It has no kernels.")]
    if request.wanted:
        unless = ", or what its source was declared for" if request.declared else ""
        return or_passed(findings, CHECK, f"Every kernel has {canonical(request.wanted)}{unless}.")
    said = f"The kernels of each binary run on the same GPUs. In all: {canonical(found)}."
    return or_passed(findings, CHECK, said)


def check_none_deferred(inventory: Inventory) -> list[Finding]:
    message = "It is from `install --lazy`, so its kernels are not in it."
    advice = "Build it without --lazy."
    return [Finding(CHECK, "failed", message, advice, each) for each in sorted(inventory.deferred)]


def check_reach(contents: Binaries, objects: Sequence[DeviceObject]) -> list[Finding]:
    wasted: dict[str, Counter[Target]] = defaultdict(Counter)
    reached: dict[tuple[str, tuple[Target, ...]], set[int]] = {}
    for each in (each for each in objects if not each.relocatable):
        machine = contents.binaries[each.member].machine
        kind = (machine, tuple(part.target for part in each.parts))
        if kind not in reached:
            reached[kind] = _reached(each, machine)
        for index, part in enumerate(each.parts):
            if index not in reached[kind] and part.stored_bytes and part.target.kind != "lto":
                wasted[each.member][part.target] += part.stored_bytes
    findings = []
    for member, sizes in wasted.items():
        message = (
            f"No GPU would load {size_text(sizes.total())} of {_spell(frozenset(sizes))}: "
            "each one that could has a better image in the same object."
        )
        findings.append(Finding(UNREACHABLE, "warning", message, "That only adds size.", member))
    return or_passed(findings, UNREACHABLE, "Some GPU loads each image.") if objects else []


def found_targets(objects: Sequence[DeviceObject]) -> Targets:
    return frozenset().union(*(held for each in objects for held in each.kernels_by_targets()))


def _unreadable_or_unlinked(contents: Binaries, inventory: Inventory) -> Iterator[Finding]:
    for member, kinds in inventory.unread.items():
        message = f"It has device code of {', '.join(sorted(kinds))}, which no verdict counts."
        yield Finding(CHECK, "not-checked", message, member=member)
    for member, reason in inventory.damaged.items():
        message = f"Its device code can't be read: {reason}."
        yield Finding(CHECK, "failed", message, "Build it again.", member)
    for member, elf in contents.binaries.items():
        if any(name.startswith("__cudaRegisterLinkedBinary") for name in elf.undefined):
            message = "It was compiled with -rdc=true, but never device-linked."
            yield Finding(CHECK, "failed", message, "Add the device link.", member)


def _against_request(
    member: str, objects: list[DeviceObject], request: RequiredTargets
) -> Iterator[Finding]:
    faults: dict[tuple[Targets, Targets, bool], set[str]] = defaultdict(set)
    for each in objects:
        groups = each.kernels_by_targets()
        whole = frozenset().union(*groups)
        for held, kernels in groups.items():
            for name in kernels if request.declared or request.wanted - held else ():
                if lacking := request.lacking((member, name), held):
                    faults[lacking, held, lacking <= whole].add(name)
    for (lacking, held, others_have_it), kernels in faults.items():
        yield Finding(
            CHECK,
            "failed",
            f"No {_spell(lacking)} for {some_symbols(kernels)}: compiled for {canonical(held)}, "
            f"but {canonical(request.wanted)} was requested.",
            "Its source has it for other kernels. Put `#if __CUDA_ARCH__` inside the kernel's "
            "body, not around it."
            if others_have_it
            else "Remove arch flags that the project sets itself, limit the source's archs, or "
            "declare the file as prebuilt.",
            member,
        )
    declared = (targets for limits in request.declared.values() for targets in limits)
    if extra := found_targets(objects).difference(request.wanted, request.specific, *declared):
        message = f"It also holds {_spell(extra)}, which was not requested."
        yield Finding(CHECK, "warning", message, "That only adds size.", member)


def _against_each_other(
    member: str, objects: list[DeviceObject], machine: str
) -> Iterator[Finding]:
    groups: dict[Targets, set[str]] = defaultdict(set)
    for each in objects:
        for held, kernels in each.kernels_by_targets().items():
            groups[held] |= kernels
    every = frozenset().union(*groups)
    devices: set[Capability | str] = {*known_capabilities(machine), *gfx_in(every)}
    served = {
        held: {str(Gpu("", each)) for each in devices if any(t.runs_on(each) for t in held)}
        for held in groups
    }
    for held, kernels in sorted(groups.items(), key=lambda item: -len(item[1])):
        if lost := set().union(*served.values()) - served[held]:
            message = f"Only {canonical(held)} for {some_symbols(kernels)}."
            gpus = sorted(lost, key=lambda each: (len(each), each))
            advice = f"Its other kernels also run on {', '.join(gpus)}."
            yield Finding(CHECK, "warning", message, advice, member)


def _reached(each: DeviceObject, machine: str) -> set[int]:
    """Return the indexes of the images that some present or future GPU would load."""
    devices: set[Capability | str] = {*known_capabilities(machine), _FAR_FUTURE}
    for _, arch in (part.target for part in each.parts):
        if not isinstance(arch, Arch):
            return set(range(len(each.parts)))  # a bundle holds each target once
        devices.add(arch.capability)
        if arch.major >= _FIRST_MAJOR_THAT_STILL_GROWS:
            devices |= {(arch.major, 9), (arch.major + 1, 0)}
    chosen = [each.image_for(device) for device in devices]
    return {index for index, part in enumerate(each.parts) if any(part is one for one in chosen)}


def _spell(targets: Targets) -> str:
    words = {"sass": "machine code", "ptx": "PTX", "lto": "LTO code", "gfx": "code"}
    kinds = {word: sorted(t for t in targets if t.kind == kind) for kind, word in words.items()}
    return " or ".join(
        f"{', '.join(str(each.arch) for each in members)} {word}"
        for word, members in kinds.items()
        if members
    )


def check_size(sizes: Sizes, expect: Expectations) -> list[Finding]:
    if expect.max_bytes is None:
        return []
    actual, limit = size_text(sizes.file), size_text(expect.max_bytes)
    if sizes.file <= expect.max_bytes:
        return [Finding(SIZE, "passed", f"It is {actual}, within the budget of {limit}.")]
    message = (
        f"It is {actual}, {size_text(sizes.file - expect.max_bytes)} over the budget of {limit}."
    )
    if not sizes.per_arch:
        return [Finding(SIZE, "failed", message)]
    archs = ", ".join(f"{arch}: {size_text(size)}" for arch, size in sizes.per_arch.items())
    largest = list(sizes.per_kernel.items())[:_KERNELS_NAMED]
    kernels = ", ".join(f"{shortened(demangle(name))}: {size_text(n)}" for name, n in largest)
    message += f" Device code before zipping: {archs}. Largest kernels: {kernels}."
    advice = "Build for fewer archs, split them into sets, or pass --compress-mode=size to nvcc."
    return [Finding(SIZE, "failed", message, advice)]
