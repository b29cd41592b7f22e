"""Will it run on the GPUs that were named? With none named, on which of the usual ones?"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kernelwright.arch.sets import TEGRA, ArchSet
from kernelwright.compat import gpu_misfit
from kernelwright.data import table
from kernelwright.verify.device_code import Kernel, RequiredTargets
from kernelwright.verify.gpus import ARM, DriverLevel, Gpu, driver_for, first_cuda, usual_gpus
from kernelwright.verify.inventory import DeviceObject, Image, canonical
from kernelwright.verify.report import Expectations, Finding, GpuRow, some_symbols
from kernelwright.versions import Release
from kernelwright.wheel.contents import Binaries

CHECK = "gpu"

_FIRST_WITH_ZSTD = Release(12, 4)
_BUILD_FOR_IT = "Build for that GPU."
_WORDS = {
    "native": "Runs natively on",
    "ptx": "Runs through PTX on",
    "partly": "Runs only in part on",
    "cannot": "Can't run on",
    "unknown": "May need a newer driver on",
}


def check(
    contents: Binaries,
    objects: Sequence[DeviceObject],
    request: RequiredTargets,
    expect: Expectations,
) -> tuple[list[GpuRow], list[Finding]]:
    if not objects:
        return [], [_without_kernels(contents, gpu, expect.driver) for gpu in expect.gpus]
    launched = [each for each in objects if not each.relocatable]
    makers = sorted({_is_amds(each) for each in objects})
    verdicts = []
    for gpu in expect.gpus or [gpu for amd in makers for gpu in usual_gpus(amd=amd)]:
        # A wheel for both makers loads only the objects for this GPU's.
        of_its_maker = [each for each in launched if _is_amds(each) == isinstance(gpu.target, str)]
        verdict = _Verdict(gpu, expect.driver, _wrong_machine(contents, gpu))
        for each in of_its_maker or launched:
            verdict.add(each, request)
        verdicts.append(verdict)
    rows = [verdict.row() for verdict in verdicts]
    if expect.gpus:
        findings = [found for verdict in verdicts for found in verdict.findings()]
        return rows, [*findings, *_about_arm_hosts(contents, expect.gpus)]
    groups = {words: [row.gpu for row in rows if row.verdict == k] for k, words in _WORDS.items()}
    summary = " ".join(f"{words} {', '.join(names)}." for words, names in groups.items() if names)
    if expect.driver and all(row.verdict == "cannot" for row in rows):
        return rows, [Finding(CHECK, "failed", f"With driver {expect.driver}: {summary}")]
    return rows, [Finding(CHECK, "note", summary)]


class _Verdict:
    """What a driver will do with each kernel on one GPU. Nothing runs on a `wrong_machine`."""

    def __init__(self, gpu: Gpu, driver: DriverLevel | None, wrong_machine: str | None) -> None:
        self.gpu, self.driver, self.wrong_machine = gpu, driver, wrong_machine
        self.native: set[Kernel] = set()
        self.ptx: set[Kernel] = set()
        #: Those that can't run, by the reason and the advice.
        self.cannot: dict[tuple[str, str], set[Kernel]] = defaultdict(set)
        #: Those that the project declared for other GPUs.
        self.left_out: set[Kernel] = set()
        #: What the driver must support for the kernels that have code.
        self.cuda: Release | None = None

    def add(self, each: DeviceObject, request: RequiredTargets) -> None:
        if self.wrong_machine:
            kernels = ((each.member, name) for name in each.kernels)
            self.cannot[self.wrong_machine, _BUILD_FOR_IT].update(kernels)
            return
        part = each.image_for(self.gpu.target)
        held = part.kernels & each.kernels if part else frozenset()
        for kernel in ((each.member, name) for name in each.kernels - held):
            if request.is_left_out(kernel, self.gpu):
                self.left_out.add(kernel)
            else:
                self.cannot[_why_no_code(each, part), _BUILD_FOR_IT].add(kernel)
        if not part or not held:
            return
        group = self.ptx if part.target.kind == "ptx" else self.native
        if need := max(_driver_needs(each, part, self.gpu), default=None):
            self.cuda = max(need.cuda, self.cuda or need.cuda)
            if self.driver and self.driver.cuda < need.cuda and not self.driver.or_newer:
                reason = f"{need.what} needs driver {driver_for(need.cuda)} or newer"
                group = self.cannot[reason, need.advice]
        group.update((each.member, name) for name in held)

    def row(self) -> GpuRow:
        # A template can be in several objects, and any of them may be the one that is launched.
        failing = set().union(*self.cannot.values())
        ptx, native = self.ptx - failing, self.native - self.ptx - failing
        if not (native or ptx):
            outcome = "cannot"
        elif failing:
            outcome = "partly"
        elif self.driver and self.driver.or_newer and self.cuda and self.driver.cuda < self.cuda:
            outcome = "unknown"
        else:
            outcome = "ptx" if ptx else "native"
        counts = len(native), len(ptx), len(failing), len(self.left_out)
        oldest_driver = driver_for(self.cuda) if self.cuda else None
        worst_first = sorted(self.cannot, key=lambda each: -len(self.cannot[each]))
        reasons = tuple(reason for reason, _ in worst_first)
        return GpuRow(str(self.gpu), outcome, *counts, oldest_driver, reasons)

    def findings(self) -> Iterator[Finding]:
        row, driver = self.row(), self.driver
        place = f"{self.gpu} with driver {driver}" if driver else str(self.gpu)
        for (reason, advice), kernels in self.cannot.items():
            for member in sorted({member for member, _ in kernels}):
                names = some_symbols(name for holder, name in kernels if holder == member)
                message = f"{place} can't run {names}: {reason}."
                yield Finding(CHECK, "failed", message, advice, member)
        if self.left_out:
            names = some_symbols(name for _, name in self.left_out)
            message = f"{place} can't run {names}, as declared for their sources."
            yield Finding(CHECK, "failed" if row.verdict == "cannot" else "note", message)
        needs = f"driver {row.oldest_driver} or newer"
        if row.verdict == "unknown":
            message = f"It needs a {needs} on {self.gpu}, and driver {driver} is not in our table."
            advice = "Give the CUDA version that nvidia-smi shows."
            yield Finding(CHECK, "not-checked", message, advice)
        elif row.verdict in ("native", "ptx"):
            condition = f", given {needs}" if row.oldest_driver and not driver else ""
            advice = "The driver compiles PTX at the first launch." if row.ptx else ""
            yield Finding(CHECK, "passed", f"{_WORDS[row.verdict]} {place}{condition}.", advice)


class _DriverNeed(NamedTuple):
    """Something that works only with a driver for this CUDA release or a newer one."""

    cuda: Release
    what: str
    advice: str = "Update the driver."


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


def _why_no_code(each: DeviceObject, chosen: Image | None) -> str:
    if chosen:
        return f"left out of the image for {chosen.target}, which the driver chooses"
    return f"compiled only for {canonical(part.target for part in each.parts)}"


def _without_kernels(contents: Binaries, gpu: Gpu, driver: DriverLevel | None) -> Finding:
    """Judge a wheel without kernels. If it was declared so, it runs wherever its CUDA does."""
    record = contents.record
    if record is None or not record.only_calls_cuda or isinstance(gpu.target, str):
        return Finding(CHECK, "failed", f"It has no kernels of its own to run on {gpu}.")
    cuda = Release.of(record.cuda)
    if reason := _wrong_machine(contents, gpu) or gpu_misfit(ArchSet(), cuda, gpu.target):
        return Finding(CHECK, "failed", f"{gpu} can't run it: {reason}.")
    needed = max(Release(cuda.major, 0), first_cuda(gpu.target) or Release(0, 0))
    condition = f"driver {driver_for(needed)} or newer"
    if driver and driver.cuda < needed:
        message = f"It needs {condition} on {gpu}, and was given driver {driver}."
        return Finding(CHECK, "not-checked" if driver.or_newer else "failed", message)
    message = f"It only calls CUDA {cuda}, which runs on {gpu}, given {condition}."
    return Finding(CHECK, "passed", message)


def _foreign_to_arm(contents: Binaries) -> str:
    """Name the machines that the binaries are for, or nothing if Arm is among them."""
    machines = {elf.machine for elf in contents.binaries.values()}
    return "" if ARM in machines else ", ".join(sorted(machines))


def _wrong_machine(contents: Binaries, gpu: Gpu) -> str | None:
    machines = _foreign_to_arm(contents)
    if machines and gpu.target in TEGRA:
        return f"a Tegra part needs its own code in an {ARM} binary, and this is for {machines}"
    return None


def _about_arm_hosts(contents: Binaries, gpus: Sequence[Gpu]) -> Iterator[Finding]:
    machines = _foreign_to_arm(contents)
    for gpu in gpus:
        # These products come only with an Arm processor, unlike others of their capability.
        if machines and gpu.name in table("gpus")["beside_arm"].split(", "):
            message = f"{gpu} comes only in {ARM} machines, and this is for {machines}."
            yield Finding(CHECK, "warning", message, "Only its device code was judged.")


def _is_amds(each: DeviceObject) -> bool:
    return each.parts[0].target.kind == "gfx"
