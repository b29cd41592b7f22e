"""Judge a wheel or a library by its own bytes. Nothing in it is run, and no toolkit is needed.

Each build of a combined wheel is judged as the ordinary wheel that it came from.
"""

import dataclasses
import tempfile
from collections.abc import Iterator
from pathlib import Path

from packaging.specifiers import SpecifierSet

from kernelwright.binary.tables import ELF_MAGIC, DamagedBinaryError
from kernelwright.combine.joining import restore
from kernelwright.combine.layout import (
    Build,
    Layout,
    build_for,
    read_layout,
    served_text,
    torches_served,
)
from kernelwright.errors import InputError
from kernelwright.platforms import Platform
from kernelwright.verify import claims, device_code, gpu_fit, linkage
from kernelwright.verify.inventory import archs_in, gfx_in, take_inventory, targets_in
from kernelwright.verify.report import Expectations, Finding, GpuRow, Report, TorchChoice
from kernelwright.versions import Release
from kernelwright.wheel.contents import Binaries, Contents, read_contents
from kernelwright.wheel.libraries import matches

_GRAFTED = "*.libs/*"
COMBINED = "combined"

#: These are about the file itself, and a build that was put together again can't tell.
_OF_THE_WHOLE = (claims.NAMES, claims.RECORD, claims.PLATFORM, linkage.RUN_PATHS)


def verify(path: Path, expect: Expectations | None = None) -> Report:
    """Run every check on a wheel or a library, and report each fault as a finding.

    Only a file that is neither a wheel nor a library raises.
    """
    expect = expect or Expectations()
    if is_library(path):
        library = Binaries({path.name: path})
        if not library.binaries:
            reason = library.damaged.get(path.name, "it has not been linked")
            raise InputError(f"{path} is not a usable library: {reason}.", code="damaged-binary")
        return _judge(path, library, expect, _torches(library, expect))
    with read_contents(path) as contents:
        if layout := read_layout(contents.archive):
            return _verify_combined(contents, layout, expect)
        if record := contents.record:
            expect = dataclasses.replace(
                expect,
                prebuilt=(*expect.prebuilt, *record.prebuilt),
                external=(*expect.external, *record.external_libraries),
            )
        torches = _torches(contents, expect)
        return (
            _judge(path, contents, expect, torches)
            .plus(claims.check_file(contents, expect))
            .plus(claims.check_python(contents))
            .plus(linkage.check_needed(contents, expect.external))
            .plus(linkage.check_bundled(contents))
            .plus([claims.check_torch_requirement(contents, torches)])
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
    """Run the checks that need only the binaries, and no packaging."""
    request = device_code.RequiredTargets.of(expect, contents.record)
    inventory = take_inventory(contents.binaries)
    foreign = (*expect.prebuilt, _GRAFTED)
    own = [each for each in inventory.objects if not matches(each.member, foreign)]
    rows, about_gpus = gpu_fit.check(contents, own, request, expect)
    sizes = inventory.sizes(path)
    findings = (
        *_unread(contents),
        *([] if expect.is_lazy else device_code.check_none_deferred(inventory)),
        *device_code.check(contents, own, request, inventory),
        *device_code.check_reach(contents, own),
        *about_gpus,
        *device_code.check_size(sizes, expect),
        *linkage.check_symbols(contents, torches),
        *linkage.check_python(contents),
        *linkage.check_torch(contents),
        *linkage.check_private_runtime(contents),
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
    return expect.find_torches(contents.torch_specifier, contents.python, contents.platform)


def _verify_combined(contents: Contents, layout: Layout, expect: Expectations) -> Report:
    reports: dict[str, Report] = {}
    findings: list[Finding] = []
    unserved: dict[str, None] = {}
    for build in layout.builds:
        label = build.record.label
        with tempfile.TemporaryDirectory(prefix="kernelwright-") as folder:
            try:
                wheel = restore(contents, layout, build, Path(folder))
            except DamagedBinaryError as error:
                message = f"The build {label} is damaged: {error.message}."
                findings.append(Finding(COMBINED, "failed", message, "Combine it again."))
            else:
                reports[label] = verify(wheel, _expected_of(build, layout, expect, unserved))
    for loader in sorted(layout.loaders - contents.binaries.keys()):
        message = "This loader is not a readable library."
        findings.append(Finding(COMBINED, "failed", message, "Combine it again.", loader))
    served = served_text(layout.records)
    for torch in unserved:
        message = f"It has no build for {torch}, only for {served}."
        findings.append(Finding(COMBINED, "failed", message))
    if not findings:
        message = f"It serves {served}, each with the libraries that its cell verified."
        findings.append(Finding(COMBINED, "passed", message))

    sizes = take_inventory(contents.binaries).sizes(contents.archive.path)
    findings += _merged(reports)
    findings += _check_requirement(contents, layout)
    findings += device_code.check_size(sizes, expect)
    findings += linkage.check_run_paths(contents)
    findings += claims.check_file(contents, expect)
    found = {target for report in reports.values() for target in targets_in(report.archs)}
    name = contents.archive.path.name
    return Report(name, tuple(findings), archs_in(found), (), _gpu_rows(reports), sizes)


def _expected_of(
    build: Build, layout: Layout, expect: Expectations, unserved: dict[str, None]
) -> Expectations:
    """A torch that was given counts only for its own build. `unserved` collects any with none."""
    record, find_torches = build.record, expect.find_torches
    own = torches_served([record])
    if record.torch_abi == "tied":
        own = SpecifierSet(f"=={record.torch.partition('+')[0]}")

    def own_torches(
        _: SpecifierSet, python: Release | None, platform: Platform
    ) -> list[TorchChoice]:
        assert find_torches is not None
        found = []
        for choice in find_torches(own, python, platform):
            torch = choice.exports
            if torch and choice.is_given:
                facts = (torch.version, torch.cuda, torch.cxx11_abi)
                if not build_for(layout.records, *facts):
                    unserved[f"torch {torch.version}"] = None
                if not build_for([record], *facts):
                    continue
            found.append(choice)
        return found

    expect = dataclasses.replace(
        expect, max_bytes=None, find_torches=own_torches if find_torches else None
    )
    if record.backend == "cpu" and any(each.backend != "cpu" for each in layout.records):
        return dataclasses.replace(expect, archs=None, gpus=(), driver=None)
    return expect


def _merged(reports: dict[str, Report]) -> Iterator[Finding]:
    """Yield each finding once. One that holds for only some builds names them."""
    holders: dict[Finding, dict[str, None]] = {}
    for label, report in reports.items():
        for finding in report.findings:
            is_of_own_pin = (finding.check, finding.status) == (claims.TORCH_REQUIREMENT, "passed")
            if finding.check not in _OF_THE_WHOLE and not is_of_own_pin:
                holders.setdefault(finding, {})[label] = None
    for finding, labels in holders.items():
        yield finding if len(labels) == len(reports) else finding.within(", ".join(labels))


def _check_requirement(contents: Contents, layout: Layout) -> list[Finding]:
    wanted, said = torches_served(layout.records), contents.torch_specifier
    admits_all = all(said.contains(record.torch) for record in layout.records)
    if admits_all and set(wanted) <= set(said):
        message = f"It requires torch{said}, which admits the releases that it holds and no other."
        return [Finding(claims.TORCH_REQUIREMENT, "passed", message)]
    message = f"It requires torch{said}, but holds builds for {served_text(layout.records)}."
    return [Finding(claims.TORCH_REQUIREMENT, "failed", message, f"Require torch{wanted}.")]


def _gpu_rows(reports: dict[str, Report]) -> tuple[GpuRow, ...]:
    """One row for each GPU, or one for each verdict where the builds disagree."""
    by_gpu: dict[str, dict[GpuRow, list[str]]] = {}
    for label, report in reports.items():
        for row in report.gpus:
            by_gpu.setdefault(row.gpu, {}).setdefault(row, []).append(label)
    rows = []
    for verdicts in by_gpu.values():
        for row, labels in verdicts.items():
            builds = f" [{', '.join(labels)}]" if len(verdicts) > 1 else ""
            rows.append(row._replace(gpu=row.gpu + builds))
    return tuple(rows)
