"""Will it run on the GPUs that were named? With none named, on which of the usual ones?"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from kernelwright.wheel.gpus import DriverLevel, Gpu, driver_for, usual_gpus
from kernelwright.wheel.inventory import DeviceObject
from kernelwright.wheel.report import Expectations, Finding, GpuRow, some_symbols
from kernelwright.wheel.request import Request
from kernelwright.wheel.verdicts import Verdict, judge

CHECK = "gpu"

_WORDS = {
    "native": "Runs natively on",
    "ptx": "Runs through PTX on",
    "partly": "Runs only in part on",
    "cannot": "Can't run on",
    "unknown": "May need a newer driver on",
}


def check(
    objects: Sequence[DeviceObject], request: Request, expect: Expectations
) -> tuple[list[GpuRow], list[Finding]]:
    if not objects:
        message = "It has no kernels of its own to run on {}."
        return [], [Finding(CHECK, "failed", message.format(gpu)) for gpu in expect.gpus]
    launched = [each for each in objects if not each.relocatable]
    makers = sorted({_is_amds(each) for each in objects})
    gpus = expect.gpus or [gpu for amd in makers for gpu in usual_gpus(amd=amd)]
    verdicts = [
        judge(_of_its_maker(launched, gpu), gpu, expect.driver, request.is_left_out) for gpu in gpus
    ]
    rows = [_row(verdict) for verdict in verdicts]
    if expect.gpus:
        return rows, [found for each in verdicts for found in _findings(each, expect.driver)]
    groups = {words: [row.gpu for row in rows if row.verdict == k] for k, words in _WORDS.items()}
    summary = " ".join(f"{words} {', '.join(names)}." for words, names in groups.items() if names)
    if expect.driver and all(row.verdict == "cannot" for row in rows):
        return rows, [Finding(CHECK, "failed", f"With driver {expect.driver}: {summary}")]
    return rows, [Finding(CHECK, "note", summary)]


def _is_amds(each: DeviceObject) -> bool:
    return each.parts[0].target.kind == "gfx"


def _of_its_maker(objects: list[DeviceObject], gpu: Gpu) -> list[DeviceObject]:
    """A wheel with libraries for both makers loads those of one."""
    return [each for each in objects if _is_amds(each) == isinstance(gpu.target, str)] or objects


def _row(verdict: Verdict) -> GpuRow:
    return GpuRow(
        str(verdict.gpu),
        verdict.outcome,
        native=len(verdict.native),
        ptx=len(verdict.ptx),
        cannot=len(verdict.failing),
        left_out=len(verdict.left_out),
        oldest_driver=driver_for(verdict.cuda) if verdict.cuda else None,
        reasons=tuple(sorted(verdict.cannot, key=lambda reason: -len(verdict.cannot[reason]))),
    )


def _findings(verdict: Verdict, driver: DriverLevel | None) -> Iterator[Finding]:
    place = f"{verdict.gpu} with driver {driver}" if driver else str(verdict.gpu)
    for reason, kernels in verdict.cannot.items():
        for member in sorted({member for member, _ in kernels}):
            names = some_symbols(name for holder, name in kernels if holder == member)
            advice = "Update the driver." if "needs driver" in reason else "Build for that GPU."
            if reason.startswith("PTX"):
                advice = "Update the driver, or build machine code for that GPU."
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
