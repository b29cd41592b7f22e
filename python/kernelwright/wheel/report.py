"""What is asked of a wheel, and what was found in it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from kernelwright.arch import ArchSet
from kernelwright.binary.demangle import demangle

Status = Literal["passed", "failed", "not-checked", "warning"]

REPORT_FORMAT = 1
_NAMES_SHOWN = 3
_LONGEST_NAME = 120


@dataclass(frozen=True)
class Expectations:
    #: What every object with kernels must hold.
    archs: ArchSet | None = None
    #: Globs of members that were not compiled for this request.
    prebuilt: Sequence[str] = ()
    #: Globs of libraries that the user's machine provides: `repair`'s `exclude`.
    external: Sequence[str] = ()
    #: A platform tag that the wheel must carry.
    platform: str | None = None


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    message: str
    advice: str = ""
    member: str | None = None

    def __str__(self) -> str:
        where = f"{self.member}: " if self.member else ""
        return f"{self.check}: {where}{self.message} {self.advice}".rstrip()


@dataclass(frozen=True)
class Report:
    wheel: str
    findings: tuple[Finding, ...]
    #: Every arch that some kernel was compiled for, prebuilt members aside.
    archs: ArchSet = field(default_factory=ArchSet)

    @property
    def ok(self) -> bool:
        return not self.failures

    @property
    def failures(self) -> list[Finding]:
        return self.with_status("failed")

    def with_status(self, status: Status) -> list[Finding]:
        return [finding for finding in self.findings if finding.status == status]

    def plus(self, findings: Iterable[Finding]) -> Report:
        return dataclasses.replace(self, findings=(*self.findings, *findings))

    def to_dict(self) -> dict[str, Any]:
        return {
            "format": REPORT_FORMAT,
            "wheel": self.wheel,
            "ok": self.ok,
            "archs": str(self.archs),
            "findings": [dataclasses.asdict(finding) for finding in self.findings],
        }


def or_passed(findings: Iterable[Finding], check: str, message: str) -> list[Finding]:
    """The findings, or one that says that the check passed."""
    return list(findings) or [Finding(check, "passed", message)]


def some_symbols(names: Iterable[str]) -> str:
    """The first few, demangled, and a count of the rest."""
    ordered = sorted(names)
    spelled = (demangle(name) for name in ordered[:_NAMES_SHOWN])
    shown = ", ".join(n if len(n) <= _LONGEST_NAME else f"{n[:_LONGEST_NAME]}..." for n in spelled)
    rest = len(ordered) - _NAMES_SHOWN
    return f"{shown} and {rest} more" if rest > 0 else shown
