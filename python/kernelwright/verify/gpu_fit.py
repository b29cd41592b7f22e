"""Will it run on the GPUs that were named? With none named, on which of the usual ones?"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from kernelwright.arch.sets import TEGRA, ArchSet
from kernelwright.compat import gpu_misfit
from kernelwright.verify.gpus import (
    ARM,
    DriverLevel,
    Gpu,
    driver_for,
    first_cuda,
    is_beside_arm,
    usual_gpus,
)
from kernelwright.verify.inventory import DeviceObject
from kernelwright.verify.report import Expectations, Finding, GpuRow, some_symbols
from kernelwright.verify.verdicts import Obstacle, RequiredTargets, Verdict, judge
from kernelwright.versions import Release
from kernelwright.wheel.contents import Binaries

CHECK = "gpu"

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
    gpus = expect.gpus or [gpu for amd in makers for gpu in usual_gpus(amd=amd)]
    verdicts = []
    for gpu in gpus:
        candidates = _of_its_maker(launched, gpu)
        if reason := _wrong_machine(contents, gpu):
            kernels = {(each.member, name) for each in candidates for name in each.kernels}
            cannot = {Obstacle(reason): kernels}
            verdicts.append(Verdict(gpu, set(), set(), cannot, set(), None, False))
        else:
            verdicts.append(judge(candidates, gpu, expect.driver, request.is_left_out))
    rows = [_row(verdict) for verdict in verdicts]
    if expect.gpus:
        findings = [found for each in verdicts for found in _findings(each, expect.driver)]
        return rows, [*findings, *_about_arm_hosts(contents, expect.gpus)]
    groups = {words: [row.gpu for row in rows if row.verdict == k] for k, words in _WORDS.items()}
    summary = " ".join(f"{words} {', '.join(names)}." for words, names in groups.items() if names)
    if expect.driver and all(row.verdict == "cannot" for row in rows):
        return rows, [Finding(CHECK, "failed", f"With driver {expect.driver}: {summary}")]
    return rows, [Finding(CHECK, "note", summary)]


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
        if machines and is_beside_arm(gpu):
            message = f"{gpu} comes only in {ARM} machines, and this is for {machines}."
            yield Finding(CHECK, "warning", message, "Only its device code was judged.")


def _is_amds(each: DeviceObject) -> bool:
    return each.parts[0].target.kind == "gfx"


def _of_its_maker(objects: list[DeviceObject], gpu: Gpu) -> list[DeviceObject]:
    """Return the objects for this GPU's maker, as a wheel for both loads only those."""
    return [each for each in objects if _is_amds(each) == isinstance(gpu.target, str)] or objects


def _row(verdict: Verdict) -> GpuRow:
    worst_first = sorted(verdict.cannot, key=lambda each: -len(verdict.cannot[each]))
    return GpuRow(
        str(verdict.gpu),
        verdict.outcome,
        native=len(verdict.native),
        ptx=len(verdict.ptx),
        cannot=len(verdict.failing),
        left_out=len(verdict.left_out),
        oldest_driver=driver_for(verdict.cuda) if verdict.cuda else None,
        reasons=tuple(each.reason for each in worst_first),
    )


def _findings(verdict: Verdict, driver: DriverLevel | None) -> Iterator[Finding]:
    place = f"{verdict.gpu} with driver {driver}" if driver else str(verdict.gpu)
    for (reason, advice), kernels in verdict.cannot.items():
        for member in sorted({member for member, _ in kernels}):
            names = some_symbols(name for holder, name in kernels if holder == member)
            yield Finding(CHECK, "failed", f"{place} can't run {names}: {reason}.", advice, member)
    if verdict.left_out:
        names = some_symbols({name for _, name in verdict.left_out})
        message = f"{place} can't run {names}, as declared for their sources."
        yield Finding(CHECK, "note" if verdict.native or verdict.ptx else "failed", message)
    needs = f"driver {driver_for(verdict.cuda)} or newer" if verdict.cuda else None
    if verdict.outcome == "unknown":
        message = f"It needs a {needs} on {verdict.gpu}, and driver {driver} is not in our table."
        yield Finding(CHECK, "not-checked", message, "Give the CUDA version that nvidia-smi shows.")
    elif verdict.outcome in ("native", "ptx"):
        condition = f", given {needs}" if needs and not driver else ""
        advice = "The driver compiles PTX at the first launch." if verdict.ptx else ""
        yield Finding(CHECK, "passed", f"{_WORDS[verdict.outcome]} {place}{condition}.", advice)
