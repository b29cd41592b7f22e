"""Judge a wheel or a library by its own bytes. Nothing in it is run, and no toolkit is needed."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from kernelwright.binary.tables import ELF_MAGIC
from kernelwright.combine.layout import read_layout
from kernelwright.errors import InputError
from kernelwright.verify.checks import (
    abi,
    device_code,
    gpu_fit,
    linkage,
    metadata,
    private_runtime,
    size,
    symbols,
    tags,
    torch_requirement,
)
from kernelwright.verify.combined import verify_combined
from kernelwright.verify.inventory import archs_in, gfx_in, take_inventory
from kernelwright.verify.report import Expectations, Finding, Report, TorchChoice
from kernelwright.verify.required_targets import RequiredTargets
from kernelwright.wheel.contents import Binaries, Contents, read_contents
from kernelwright.wheel.libraries import matches

__all__ = ["Expectations", "Finding", "Report", "is_library", "verify"]

_GRAFTED = "*.libs/*"
_PACKAGING_CHECKS = (
    tags.check_platform,
    tags.check_python,
    linkage.check_needed,
    linkage.check_bundled,
    metadata.check_names,
    metadata.check_record,
)


def verify(path: Path, expect: Expectations | None = None) -> Report:
    """Runs every check on a wheel or a library, and reports each fault as a finding.

    Only a file that is neither a wheel nor a library raises.
    """
    expect = expect or Expectations()
    if is_library(path):
        library = Binaries({path.name: path})
        if not library.binaries:
            reason = library.damaged.get(path.name, "it has not been linked")
            raise InputError(f"{path} is not a usable library: {reason}.")
        return _judge(path, library, expect, _torches(library, expect))
    with read_contents(path) as contents:
        if layout := read_layout(contents.archive):
            return verify_combined(contents, layout, expect, verify)
        if record := contents.record:
            expect = dataclasses.replace(
                expect,
                prebuilt=(*expect.prebuilt, *record.prebuilt),
                external=(*expect.external, *record.external_libraries),
            )
        torches = _torches(contents, expect)
        return (
            _judge(path, contents, expect, torches)
            .plus(found for check in _PACKAGING_CHECKS for found in check(contents, expect))
            .plus(torch_requirement.check(contents, torches))
        )


def is_library(path: Path) -> bool:
    try:
        if not path.is_file():  # Opening a pipe would wait for its writer.
            return False
        with path.open("rb") as file:
            return file.read(len(ELF_MAGIC)) == ELF_MAGIC
    except OSError:
        return False


def _judge(
    path: Path, contents: Binaries, expect: Expectations, torches: list[TorchChoice]
) -> Report:
    """Runs the checks that need only the binaries, and no packaging."""
    request, inventory = (
        RequiredTargets.of(expect, contents.record),
        take_inventory(contents.binaries),
    )
    foreign = (*expect.prebuilt, _GRAFTED)
    own = [each for each in inventory.objects if not matches(each.member, foreign)]
    rows, about_gpus = gpu_fit.check(contents, own, request, expect)
    sizes = size.measure(path.stat().st_size, inventory)
    findings = (
        *_unread(contents),
        *device_code.check(contents, own, request, inventory),
        *device_code.check_reach(contents, own),
        *about_gpus,
        *size.check(sizes, expect),
        *symbols.check(contents, torches),
        *abi.check_python(contents),
        *abi.check_torch(contents),
        *private_runtime.check(contents),
        *linkage.check_run_paths(contents),
    )
    found = device_code.found_targets(own)
    return Report(path.name, findings, archs_in(found), gfx_in(found), tuple(rows), sizes)


def _unread(contents: Binaries) -> list[Finding]:
    findings = [
        Finding("binaries", "failed", f"Can't be read: {reason}.", "Build it again.", member)
        for member, reason in contents.damaged.items()
    ]
    message = "Only 64-bit little-endian binaries are read."
    others = (member for member, elf in contents.binaries.items() if not elf.sections)
    findings += [Finding("binaries", "not-checked", message, member=each) for each in others]
    names = contents.archive.members if isinstance(contents, Contents) else {}
    unknown = sorted(names.keys() - contents.binaries.keys() - contents.damaged.keys())
    foreign = (name for name in unknown if name.endswith((".so", ".pyd", ".dll", ".dylib")))
    message = "It is named like a library, but is not one for Linux."
    findings += [Finding("binaries", "not-checked", message, member=each) for each in foreign]
    return findings


def _torches(contents: Binaries, expect: Expectations) -> list[TorchChoice]:
    if contents.torch_use == "none" or not expect.find_torches:
        return []
    return expect.find_torches(contents.torch_specifier, contents.python)
