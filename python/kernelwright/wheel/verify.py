"""Judge a wheel by its own bytes. Nothing in it is run, and no toolkit is needed."""

from __future__ import annotations

from pathlib import Path

from kernelwright.wheel.checks import device_code, linkage, metadata, tags, torch_requirement
from kernelwright.wheel.contents import read_contents
from kernelwright.wheel.report import Expectations, Finding, Report

__all__ = ["Expectations", "Finding", "Report", "verify"]

_CHECKS = (
    tags.check_platform,
    tags.check_python,
    linkage.check_run_paths,
    linkage.check_needed,
    linkage.check_bundled,
    metadata.check_names,
    metadata.check_record,
    torch_requirement.check,
)


def verify(wheel: Path, expect: Expectations | None = None) -> Report:
    """Faults become findings. Only a file that can't be read as a wheel raises."""
    expect = expect or Expectations()
    with read_contents(wheel) as contents:
        findings = [
            Finding("binaries", "failed", f"Can't be read: {reason}.", "Build it again.", member)
            for member, reason in contents.damaged.items()
        ]
        archs, about_device_code = device_code.check(contents, expect)
        findings += about_device_code
        for check in _CHECKS:
            findings += check(contents, expect)
    return Report(wheel.name, tuple(findings), archs)
