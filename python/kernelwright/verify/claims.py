"""Is what a wheel says of itself true: its tags, names, RECORD and requirement on torch?"""

import csv
import io
import re
from collections.abc import Iterator

from packaging.specifiers import SpecifierSet
from packaging.tags import Tag, parse_tag
from packaging.utils import canonicalize_name, canonicalize_version

from kernelwright.binary.elf import Elf
from kernelwright.compat import labelled
from kernelwright.record import BuildRecord
from kernelwright.verify.linkage import PYTHON_SYMBOL
from kernelwright.verify.report import Expectations, Finding, TorchChoice, or_passed, some_symbols
from kernelwright.versions import Release, known_torches
from kernelwright.wheel.archive import Archive
from kernelwright.wheel.contents import Contents
from kernelwright.wheel.description import parse_headers
from kernelwright.wheel.libraries import TOO_NEW_ADVICE, limits_of, too_new

PLATFORM, PYTHON, NAMES, RECORD = "platform-tag", "python-tag", "names", "record"
TORCH_REQUIREMENT = "torch-requirement"

_VERSIONED_SUFFIX = re.compile(r"\.cpython-(\d+[a-z]*)-[^/]*\.so$")
_STRONG_HASHES = ("sha256", "sha384", "sha512")
_PATCHES = (0, 1, 99)


def check_file(contents: Contents, expect: Expectations) -> Iterator[Finding]:
    """Check what holds of the file as a whole, also if it is a combined wheel."""
    platforms = sorted({tag.platform for tag in contents.archive.tags})
    findings = [found for each in platforms for found in _platform_faults(contents, each)]
    if expect.platform and expect.platform not in platforms:
        message = f"It is tagged {', '.join(platforms)}, but {expect.platform} was requested."
        findings.append(Finding(PLATFORM, "failed", message, "Repair it for that platform."))
    yield from or_passed(findings, PLATFORM, f"Every binary fits {', '.join(platforms)}.")

    advice = "A wheel can't be renamed. Build it under the name that it should have."
    findings = [Finding(NAMES, "failed", fault, advice) for fault in _name_faults(contents)]
    yield from or_passed(findings, NAMES, "The file name, METADATA and WHEEL agree.")

    advice = "The wheel was changed after it was packed. Pack it again."
    faults = _record_faults(contents.archive)
    findings = [Finding(RECORD, "failed", fault, advice, member) for member, fault in faults]
    yield from or_passed(findings, RECORD, "RECORD lists every file with its hash.")


def check_python(contents: Contents) -> list[Finding]:
    advice = "Tag the wheel for the Python that built it, or build for the limited API."
    findings = [
        Finding(PYTHON, "failed", fault, advice, member)
        for member, elf in contents.binaries.items()
        for tag in sorted(contents.archive.tags, key=str)
        if (fault := _python_fault(contents, member, elf, tag))
    ]
    return or_passed(dict.fromkeys(findings), PYTHON, "Every extension's name fits the tag.")


def _platform_faults(contents: Contents, platform: str) -> Iterator[Finding]:
    for member, elf in contents.binaries.items():
        if not platform.endswith(f"_{elf.machine}"):
            message = f"It is built for {elf.machine} Linux, but the wheel is tagged {platform}."
            yield Finding(PLATFORM, "failed", message, "Remove it or correct the tag.", member)
        elif versions := too_new(elf, platform):
            message = f"It needs {', '.join(versions)}, which {platform} doesn't have."
            yield Finding(PLATFORM, "failed", message, TOO_NEW_ADVICE, member)
    if contents.binaries and not limits_of(platform):
        message = f"No limits on glibc and libstdc++ are known for {platform}."
        yield Finding(PLATFORM, "not-checked", message, "Repair it to a manylinux tag.")


def _python_fault(contents: Contents, member: str, elf: Elf, tag: Tag) -> str | None:
    promise = f"the wheel is tagged {tag.interpreter}-{tag.abi}"
    suffix = _VERSIONED_SUFFIX.search(member)
    if suffix and tag.abi != f"cp{suffix[1]}":
        # A wheel may carry one module per Python, and then one of them has to fit.
        stem = member[: suffix.start()]
        fitting = (f"{stem}.cpython-{tag.abi.removeprefix('cp')}-", f"{stem}.abi3.")
        if not any(other.startswith(fitting) for other in contents.binaries):
            return f"Its name is for cp{suffix[1]} alone, but {promise}."
    uses_python = not elf.is_program and any(map(PYTHON_SYMBOL.match, elf.undefined))
    if uses_python and tag.abi == "none" and not tag.interpreter.startswith("cp"):
        return f"It calls CPython's C API, but {promise}."
    return None


def _name_faults(contents: Contents) -> Iterator[str]:
    archive = contents.archive
    metadata = contents.description.fields
    claims = {"METADATA": (metadata.get("Name", ""), metadata.get("Version", ""))}
    for folder in sorted({member.partition("/")[0] for member in archive.members if "/" in member}):
        if folder.endswith((".dist-info", ".data")):
            name, _, version = folder.rpartition(".")[0].rpartition("-")
            claims[f"the folder {folder}"] = (name, version)
    expected = (archive.name, canonicalize_version(archive.version))
    for source, (name, version) in claims.items():
        if (canonicalize_name(name), canonicalize_version(version.strip())) != expected:
            said = f"{name} {version}".strip() or "nothing"
            yield f"The file name says {archive.name} {archive.version}, but {source} says {said}."
    named = sorted(map(str, archive.tags))
    listed = _expanded(parse_headers(archive.read_metadata("WHEEL")).get_all("Tag", []))
    if named != listed:
        yield f"The file name has the tags {named}, but WHEEL has {listed}."
    if contents.record and labelled(archive.version, contents.record.label) != archive.version:
        yield f"The version {archive.version} lacks the recorded label {contents.record.label}."


def _expanded(tags: list[str]) -> list[str]:
    try:
        return sorted({str(tag) for text in tags for tag in parse_tag(text.strip())})
    except ValueError:
        return tags


def _record_faults(archive: Archive) -> Iterator[tuple[str, str]]:
    record = f"{archive.dist_info}/RECORD"
    text = (archive.read_metadata("RECORD") or b"").decode("utf-8", "replace")
    try:
        rows = filter(None, csv.reader(io.StringIO(text)))
        listed = {name: (hash_, size) for name, hash_, size in rows}
    except (ValueError, csv.Error):
        listed = {}
    if not listed:
        yield record, "It is missing or malformed."
        return
    for name in sorted(listed.keys() - archive.members.keys()):
        if not name.endswith("/"):
            yield name, "RECORD lists it, but it is not in the wheel."
    for name, member in archive.members.items():
        if name in (record, f"{record}.jws", f"{record}.p7s"):
            continue
        hash_, size = listed.get(name, ("", ""))
        algorithm = hash_.partition("=")[0]
        if algorithm not in _STRONG_HASHES:
            yield name, "RECORD has no hash for it."
        elif hash_ != archive.hash_of(name, algorithm) or size not in ("", str(member.size)):
            yield name, "Its hash or size is not the one in RECORD."


def check_torch_requirement(contents: Contents, torches: list[TorchChoice]) -> Finding:
    use, record, specifier = contents.torch_use, contents.record, contents.torch_specifier
    if use == "none":
        return Finding(TORCH_REQUIREMENT, "passed", "The binaries don't use torch.")
    if record and record.torch_abi not in (use, "tied"):
        claim = "only torch's stable ABI" if record.torch_abi == "stable" else "no torch"
        for member, symbols in contents.tying_symbols.items():
            message = f"It is declared to use {claim}, but calls {some_symbols(symbols)}."
            advice = "Replace those calls, or build one wheel per torch release."
            return Finding(TORCH_REQUIREMENT, "failed", message, advice, member)
        return _failed(
            f"It is declared to use {claim}, but links torch.", "Declare the stable ABI."
        )
    admitted = _admitted(specifier, record)
    said = f"requires torch{specifier}" if contents.requires_torch else "doesn't require torch"
    if record and not specifier.contains(record.torch, prereleases=True):
        return _failed(f"It was built against torch {record.torch}, but {said}.", "Admit that one.")
    if use == "tied":
        if len(admitted) != 1:
            pin = Release.of(record.torch) if record else "X.Y"
            message = f"It calls torch's C++ API, which changes with each release, but {said}."
            return _failed(message, f"Require torch=={pin}.*.")
        message = "The binaries are tied to one torch release, and the metadata pins one."
        return Finding(TORCH_REQUIREMENT, "passed", message)
    is_resolved_in_oldest = torches and not torches[0].is_given and torches[0].exports
    if record and record.torch_abi == "stable":
        floor = Release.of(record.stable_abi or record.torch)
        if admitted and admitted[0] < floor:
            message = f"It needs the stable ABI of torch {floor}, but {said}."
            return _failed(message, f"Require torch>={floor}.")
    elif not contents.requires_torch:
        return _failed(f"It uses torch's stable ABI, but {said}.", "Require torch, with a floor.")
    elif not record and not is_resolved_in_oldest:
        message = f"It {said}; with no build record, the floor that it needs is unknown."
        return Finding(TORCH_REQUIREMENT, "not-checked", message)
    message = "The binaries use only torch's stable ABI, and the metadata sets its floor."
    return Finding(TORCH_REQUIREMENT, "passed", message)


def _admitted(specifier: SpecifierSet, record: BuildRecord | None) -> list[Release]:
    """Return the releases that `specifier` admits, among the known, the named and those beside."""
    named = [each.version for each in specifier] + ([record.torch] if record else [])
    named = [version.removesuffix(".*") for version in named if re.match(r"\d+\.\d", version)]
    releases = {*known_torches(), *map(Release.of, named)}
    releases |= {
        Release(major, max(minor + step, 0)) for major, minor in releases for step in (-1, 1)
    }
    samples = [*named, *(f"{release}.{patch}" for release in releases for patch in _PATCHES)]
    return sorted({Release.of(each) for each in specifier.filter(samples, prereleases=True)})


def _failed(message: str, advice: str) -> Finding:
    return Finding(TORCH_REQUIREMENT, "failed", message, advice)
