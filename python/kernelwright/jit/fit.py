"""Say why a built library can't serve here. Each function returns None when it can.

These rules copy those of `compat`, which is too slow to import on every load.
"""

from __future__ import annotations

from kernelwright.jit.machine import Machine, release_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from kernelwright.arch.sets import Capability
    from kernelwright.jit.stamp import Stamp


def misfit(stamp: Stamp, sources: str | None, machine: Machine, *, any_major: bool) -> str | None:
    """Check a library's sources, Python, torch and CUDA. `device_misfit` checks the GPU.

    With `any_major`, a stable-ABI library may be from another CUDA major than torch's.
    """
    if sources and sources not in stamp["sources"].split():
        return "it was built from other sources or flags"
    if stamp["python"] not in ("", machine.python):
        return f"it is for {stamp['python']}, and this is {machine.python}"
    if reason := _torch_misfit(stamp, machine) or _tvm_ffi_misfit(stamp["tvm_ffi"], machine):
        return reason
    if stamp["cuda"] and not _has_torchs_major(stamp, machine):
        if stamp["torch"] and not machine.torch_cuda:
            return f"it needs a CUDA build of torch, which {machine.torch} is not"
        if machine.torch_cuda and not (any_major and (stamp["stable_abi"] or not stamp["torch"])):
            return f"it was built with CUDA {stamp['cuda']}, and torch with {machine.torch_cuda}"
    return None


def device_misfit(stamp: Stamp, machine: Machine) -> str | None:
    device = machine.device
    if device is None:
        return None
    is_native = runs_natively(stamp, device)
    if not (is_native or _covers(stamp["ptx"], device)):
        held = stamp["archs"] or "no GPU"
        return "it has code for {}, and the GPU in use is {}.{}".format(held, *device)
    if is_native and _has_torchs_major(stamp, machine):
        return None
    driver, cuda = machine.driver, release_of(stamp["cuda"])
    if driver and (driver[0] < cuda[0] if is_native else driver < cuda):
        what = "it" if is_native else "its PTX"
        return "{} needs a driver for CUDA {}.{}, and this one stops at {}.{}".format(
            what, *cuda, *driver
        )
    return None


def runs_natively(stamp: Stamp, device: Capability) -> bool:
    return _covers(stamp["sass"], device)


def _covers(ranges: str, device: Capability) -> bool:
    bounds = (each.split("-") for each in ranges.split())
    return any(int(low) <= 10 * device[0] + device[1] <= int(high) for low, high in bounds)


def _has_torchs_major(stamp: Stamp, machine: Machine) -> bool:
    return stamp["cuda"].partition(".")[0] == machine.torch_cuda.partition(".")[0]


def _torch_misfit(stamp: Stamp, machine: Machine) -> str | None:
    built, running, floor = stamp["torch"], machine.torch, stamp["stable_abi"]
    if not built:
        return None
    if not running:
        return "it needs torch, and there is none"
    if floor:
        fits = release_of(running) >= release_of(floor)
        return None if fits else f"it needs torch {floor} or newer, and this is {running}"
    # Nightlies and vendors' snapshots of one release differ in their C++ symbols.
    are_final = all(each.partition("+")[0].replace(".", "").isdigit() for each in (built, running))
    if are_final:
        fits = release_of(built) == release_of(running)
    else:
        fits = built.partition("+cu")[0] == running.partition("+cu")[0]
    return None if fits else f"it was built for torch {built}, and this is {running}"


def _tvm_ffi_misfit(built: str, machine: Machine) -> str | None:
    def numbers(version: str) -> list[int]:
        return [int(part) for part in version.split(".")[:3] if part.isdigit()]

    if not built:
        return None
    ours, theirs = numbers(built), numbers(running := machine.tvm_ffi)
    fits = ours[:2] == theirs[:2] and ours <= theirs
    return None if fits else f"it needs tvm-ffi {built}, and this is {running or 'not installed'}"
