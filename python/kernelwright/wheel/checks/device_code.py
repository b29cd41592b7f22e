"""Does every object that has kernels hold every arch that was asked for?"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from kernelwright.arch import ArchSet
from kernelwright.binary.fatbin import Fatbin, read_fatbins
from kernelwright.binary.tables import DamagedBinaryError
from kernelwright.wheel.contents import Contents
from kernelwright.wheel.libraries import matches
from kernelwright.wheel.report import Expectations, Finding, or_passed, some_symbols

CHECK = "device-code"

_GRAFTED = "*.libs/*"
# Dynamic parallelism links in libcudadevrt, whose own kernels come for NVIDIA's choice of archs.
_DEVICE_RUNTIME_KERNELS = ("*memcpy_3d_device*", "*memset_3d_device*")


class DeviceObject(NamedTuple):
    """A fatbin that has kernels."""

    fatbin: Fatbin
    kernels: frozenset[str]
    archs: ArchSet


def check(contents: Contents, expect: Expectations) -> tuple[ArchSet, list[Finding]]:
    findings: list[Finding] = []
    objects: dict[str, list[DeviceObject]] = {}
    for member, elf in contents.binaries.items():
        if not elf.sections or matches(member, (*expect.prebuilt, _GRAFTED)):
            continue
        if any(name.startswith("__cudaRegisterLinkedBinary") for name in elf.undefined):
            message = "It was compiled with -rdc=true, but never device-linked."
            findings.append(Finding(CHECK, "failed", message, "Add the device link.", member))
        try:
            objects[member] = device_objects(elf.path)
        except DamagedBinaryError as error:
            message = f"Its device code can't be read: {error.message}."
            findings.append(Finding(CHECK, "failed", message, "Build it again.", member))
    every = [each for group in objects.values() for each in group]
    found = _union(each.archs for each in every)
    if not expect.archs:
        message = f"No archs were requested. It holds {found or 'no device code'}."
        return found, [*findings, Finding(CHECK, "not-checked", message)]
    if not every and not findings:
        findings.append(_no_device_code(expect.archs))
    for member, group in objects.items():
        findings += _compare(member, group, expect.archs)
    return found, or_passed(findings, CHECK, f"Every object with kernels holds {expect.archs}.")


def device_objects(path: Path) -> list[DeviceObject]:
    """Sources without kernels and idle device links leave empty fatbins, which don't count."""
    objects = [
        DeviceObject(fatbin, kernels, fatbin.archs)
        for fatbin in read_fatbins(path)
        if (kernels := fatbin.some_kernels())
        and not all(matches(name, _DEVICE_RUNTIME_KERNELS) for name in kernels)
    ]
    inputs = [each for each in objects if each.fatbin.relocatable]
    return [_with_linked_archs(each, inputs) for each in objects]


def _with_linked_archs(each: DeviceObject, inputs: list[DeviceObject]) -> DeviceObject:
    if each.fatbin.relocatable:
        # The device link turns LTO code into machine code, and its output is judged too.
        return each._replace(archs=each.archs.union(ArchSet(each.fatbin.archs_of("lto"))))
    # A device link writes no PTX. On a newer GPU, the driver links that of its inputs.
    sources = [source.archs.ptx for source in inputs if source.kernels & each.kernels]
    ptx = frozenset.intersection(*sources) if sources else frozenset()
    return each._replace(archs=each.archs.union(ArchSet(ptx=ptx)))


def _compare(member: str, objects: list[DeviceObject], wanted: ArchSet) -> Iterator[Finding]:
    lacking: dict[ArchSet, set[str]] = defaultdict(set)
    for each in objects:
        if wanted.minus(each.archs):
            lacking[each.archs] |= each.kernels
    for held, kernels in lacking.items():
        yield Finding(
            CHECK,
            "failed",
            f"No {_spell(wanted.minus(held))} for {some_symbols(kernels)}: "
            f"compiled for {held}, but {wanted} was requested.",
            "Remove arch flags that the project sets itself, or declare the file as prebuilt.",
            member,
        )
    if extra := _union(each.archs for each in objects).minus(wanted):
        message = f"It also holds {_spell(extra)}, which was not requested."
        yield Finding(CHECK, "warning", message, "That only adds size.", member)


def _no_device_code(wanted: ArchSet) -> Finding:
    return Finding(
        CHECK,
        "failed",
        f"The wheel has no kernels, but {wanted} was requested.",
        "See whether setup.py adds its CUDA sources only when it sees a GPU, or hides compile "
        "errors. Many projects have a switch such as FORCE_CUDA=1.",
    )


def _union(sets: Iterable[ArchSet]) -> ArchSet:
    return functools.reduce(ArchSet.union, sets, ArchSet())


def _spell(archs: ArchSet) -> str:
    kinds = (("machine code", archs.sass), ("PTX", archs.ptx))
    return " or ".join(
        f"{', '.join(map(str, sorted(members)))} {kind}" for kind, members in kinds if members
    )
