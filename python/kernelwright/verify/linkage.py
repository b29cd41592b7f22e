"""Will the loader find every library, and only one copy of those that must be unique?"""

from __future__ import annotations

import posixpath

from packaging.utils import canonicalize_name

from kernelwright.verify.report import Expectations, Finding, Status, or_passed
from kernelwright.wheel.contents import Binaries, Contents, is_portable, reaches
from kernelwright.wheel.libraries import matches, nvidia_package, provider_of, stem_of

RUN_PATHS, NEEDED, BUNDLED = "run-paths", "needed-libraries", "bundled-libraries"

_Fault = tuple[Status, str, str]
_HARM_OF_A_COPY = {
    "torch": "A second copy of torch in one process crashes or loses operators.",
    "openmp": "A second OpenMP runtime beside torch's ignores its thread settings.",
    "driver": "The driver's libraries must be those of the user's kernel module.",
}


def check_run_paths(contents: Binaries) -> list[Finding]:
    advice = "Only paths that start with $ORIGIN mean the same on another machine."
    findings = (
        Finding(RUN_PATHS, "failed", f"It looks for libraries in {entry!r}.", advice, member)
        for member, elf in contents.binaries.items()
        for entry in elf.run_paths
        if not is_portable(entry)
    )
    return or_passed(findings, RUN_PATHS, "Every run path starts with $ORIGIN.")


def check_needed(contents: Contents, expect: Expectations) -> list[Finding]:
    findings = (
        Finding(NEEDED, *fault, member)
        for member, elf in contents.binaries.items()
        for library in elf.needed
        if not matches(library, expect.external)
        and (fault := _needed_fault(contents, member, library))
    )
    return or_passed(findings, NEEDED, "Every needed library has a provider.")


def check_bundled(contents: Contents) -> list[Finding]:
    findings = []
    for member, elf in contents.binaries.items():
        name = posixpath.basename(member)
        provider = provider_of(name) or provider_of(elf.soname or name)
        if provider in _HARM_OF_A_COPY and not contents.is_torch_itself:
            message = f"It must not be bundled. {_HARM_OF_A_COPY[provider]}"
            findings.append(Finding(BUNDLED, "failed", message, "Leave it out.", member))
        elif provider == "cuda" and contents.torch_use != "none":
            message = "torch already installs this library."
            findings.append(Finding(BUNDLED, "warning", message, "Leave it out.", member))
    return or_passed(findings, BUNDLED, "No library of torch, OpenMP or the driver is bundled.")


def _needed_fault(contents: Contents, member: str, library: str) -> _Fault | None:
    if holders := contents.members_named(library):
        # A run path is inherited from whoever loaded the library.
        loaders = contents.loaders(member)
        if any(
            reaches(contents, each, holder) for each in (member, *loaders) for holder in holders
        ):
            return None
        message = f"No run path leads to {holders[0]}, so that has to be loaded first."
        return "warning", message, "Add a run path that starts with $ORIGIN."
    if contents.requirement_with(library):
        return None
    provider = provider_of(library)
    if provider is None or not library.startswith(f"{stem_of(library)}.so"):
        message = f"It needs {library}, which is neither in the wheel nor on every machine."
        return "failed", message, "Bundle it, or exclude it if another package provides it."
    if provider == "cuda":
        return _cuda_fault(contents, library)
    if provider in ("openmp", "rocm") and not (contents.needs_torch or contents.is_torch_itself):
        message = f"It needs {library}, which only torch or the system's packages provide."
        return "warning", message, "Require torch, or say so in the project's instructions."
    return None


def _cuda_fault(contents: Contents, library: str) -> _Fault | None:
    package = canonicalize_name(f"nvidia-{nvidia_package(library)}")
    required = [canonicalize_name(each.name) for each in contents.requirements]
    has_one_torch = contents.torch_use == "tied" or contents.pins_torch
    if has_one_torch or any(name.startswith((package, "cuda-toolkit")) for name in required):
        return None
    if contents.needs_torch or contents.is_torch_itself:
        message = f"It needs {library}, which a torch for another CUDA major doesn't install."
        return "warning", message, f"Link it statically, or require {package} for this CUDA."
    message = f"It needs {library}, and nothing that the wheel requires installs that."
    return "failed", message, f"Require torch, or {package} for this CUDA."
