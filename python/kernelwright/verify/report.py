"""What is asked of a wheel, what was found in it, and that as text or Markdown."""

from __future__ import annotations

import dataclasses
import heapq
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from packaging.specifiers import SpecifierSet

from kernelwright.arch.sets import ArchSet
from kernelwright.binary.demangle import demangle
from kernelwright.binary.torch_exports import TorchExports
from kernelwright.platforms import Platform
from kernelwright.text import size_text, table_text
from kernelwright.verify.gpus import DriverLevel, Gpu
from kernelwright.versions import Release

#: A note is neither good nor bad.
Status = Literal["passed", "failed", "not-checked", "warning", "note"]

REPORT_FORMAT = 1
_NAMES_SHOWN = 3
_LONGEST_NAME = 120
_STD_STRING = "std::__cxx11::basic_string<char, std::char_traits<char>, std::allocator<char> >"
_Table = tuple[Sequence[str], list[list[str]]]
_WIDTH = 100
_ORDER: tuple[Status, ...] = ("failed", "not-checked", "warning", "note", "passed")
_VERDICTS = {
    "native": "runs natively",
    "ptx": "runs through PTX",
    "partly": "runs in part",
    "cannot": "can't run",
    "unknown": "not checked",
}
_KERNELS_SHOWN = 5
#: More of one check and status are only counted. JSON has them all.
_FINDINGS_SHOWN = 8


class TorchChoice(NamedTuple):
    """A torch to resolve symbols in."""

    #: Such as "the oldest that it admits".
    origin: str
    #: None if they could not be had, for the reason in `problem`.
    exports: TorchExports | None
    problem: str = ""
    #: Whether this very build of torch was asked for, and not found by the wheel's metadata.
    is_given: bool = True


#: From the torch releases that a wheel admits, its Python if it is for just one, and its platform.
FindTorches = Callable[[SpecifierSet, Release | None, Platform], list[TorchChoice]]


@dataclass(frozen=True)
class Expectations:
    #: What every kernel must have. With neither these nor `gfx`, what the build record says.
    archs: ArchSet | None = None
    #: Globs of members that were not compiled for this request.
    prebuilt: Sequence[str] = ()
    #: Globs of libraries that the user's machine provides: `repair`'s `exclude`.
    external: Sequence[str] = ()
    #: A platform tag that the wheel must carry.
    platform: str | None = None
    gfx: Sequence[str] = ()
    #: What it must run on.
    gpus: Sequence[Gpu] = ()
    driver: DriverLevel | None = None
    max_bytes: int | None = None
    #: Whether kernels may be left to their first call, which only this machine could serve.
    is_lazy: bool = False
    #: Called only for a wheel that uses torch.
    find_torches: FindTorches | None = None


@dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    message: str
    advice: str = ""
    member: str | None = None

    def __str__(self) -> str:
        return f"{self.check}: {self.text}"

    def within(self, builds: str) -> Finding:
        """Return the finding as one about these builds of a combined wheel."""
        return dataclasses.replace(self, message=f"[{builds}] {self.message}")

    @property
    def text(self) -> str:
        where = f"{self.member}: " if self.member else ""
        return printable(f"{where}{self.message} {self.advice}".rstrip())


class SavingNote(Finding):
    """A note that says how the project could do with fewer wheels. A build shows it."""


class GpuRow(NamedTuple):
    gpu: str
    verdict: str
    #: Counts of kernels. `left_out` are those that were declared for other GPUs.
    native: int
    ptx: int
    cannot: int
    left_out: int
    oldest_driver: str | None
    reasons: tuple[str, ...]


class Sizes(NamedTuple):
    file: int
    #: Largest first, as stored in the binaries and so before zipping.
    per_arch: Mapping[str, int]
    #: The largest few, by mangled name.
    per_kernel: Mapping[str, int]


@dataclass(frozen=True)
class Report:
    wheel: str
    findings: tuple[Finding, ...]
    #: Every target that some kernel was compiled for, prebuilt members aside.
    archs: ArchSet = field(default_factory=ArchSet)
    gfx: tuple[str, ...] = ()
    gpus: tuple[GpuRow, ...] = ()
    sizes: Sizes = Sizes(0, {}, {})

    @property
    def ok(self) -> bool:
        return not self.failures

    @property
    def failures(self) -> list[Finding]:
        return self.with_status("failed")

    def passes(self, *, strict: bool) -> bool:
        return self.ok and not (strict and self.with_status("not-checked"))

    def with_status(self, status: Status) -> list[Finding]:
        return [finding for finding in self.findings if finding.status == status]

    def plus(self, findings: Iterable[Finding]) -> Report:
        return dataclasses.replace(self, findings=(*self.findings, *findings))

    def to_dict(self, *, strict: bool = False) -> dict[str, Any]:
        return {
            "format": REPORT_FORMAT,
            "wheel": self.wheel,
            "ok": self.passes(strict=strict),
            "archs": str(self.archs),
            "gfx": list(self.gfx),
            "findings": [dataclasses.asdict(finding) for finding in self.findings],
            "gpus": [row._asdict() for row in self.gpus],
            "bytes": self.sizes._asdict(),
        }


def or_passed(findings: Iterable[Finding], check: str, message: str) -> list[Finding]:
    """Return the findings, or if there are none, one that says that the check passed."""
    return list(findings) or [Finding(check, "passed", message)]


def some_symbols(names: Iterable[str]) -> str:
    """Name the first few symbols, demangled, and count the rest."""
    every = set(names)
    spelled = {shortened(demangle(name)): 0 for name in heapq.nsmallest(_NAMES_SHOWN, every)}
    shown, rest = ", ".join(spelled), len(every) - len(spelled)
    return f"{shown} and {rest} more" if rest > 0 else shown


def shortened(name: str) -> str:
    name = name.replace(_STD_STRING, "std::string")
    return name if len(name) <= _LONGEST_NAME else f"{name[:_LONGEST_NAME]}..."


def printable(text: str) -> str:
    """Escape control characters, so that text from a wheel can't steer a terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def as_text(report: Report, *, strict: bool = False) -> str:
    headings, rows = _findings(report)
    indent = len(table_text(headings, [[*row[:2], "x"] for row in rows]).splitlines()[-1]) - 1
    wrapped = [
        [*(row[:2] if not number else ("", "")), line]
        for row in rows
        for number, line in enumerate(
            textwrap.wrap(row[2], _WIDTH - indent, break_long_words=False, break_on_hyphens=False)
        )
    ]
    tables = (table_text(*each) for each in (*_details(report), (headings, wrapped)))
    return "\n\n".join([*tables, _outcome(report, strict)])


def as_markdown(report: Report, *, strict: bool = False) -> str:
    blocks = [f"### {_escaped(_outcome(report, strict))}"]
    for headings, rows in (_findings(report), *_details(report)):
        cells = [headings, ["---"] * len(headings), *([*map(_escaped, row)] for row in rows)]
        blocks.append("\n".join(f"| {' | '.join(row)} |" for row in cells))
    return "\n\n".join(blocks) + "\n"


def _outcome(report: Report, strict: bool) -> str:
    counts = ((len(report.with_status(each)), each.replace("-", " ")) for each in _ORDER[:3])
    listed = ", ".join(
        f"{n} {word}{'s' * (n > 1 and word == 'warning')}" for n, word in counts if n
    )
    word = "passed" if report.passes(strict=strict) else "FAILED"
    return f"{printable(report.wheel)}: {word}" + (f" ({listed})" if listed else "")


def _findings(report: Report) -> _Table:
    rows = []
    for status in _ORDER:
        findings, word = report.with_status(status), status.replace("-", " ")
        for check in dict.fromkeys(finding.check for finding in findings):
            texts = [finding.text for finding in findings if finding.check == check]
            if len(texts) > _FINDINGS_SHOWN + 1:
                texts[_FINDINGS_SHOWN:] = [f"And {len(texts) - _FINDINGS_SHOWN} more: see --json."]
            rows += [[word, check, text] for text in texts]
    return ("status", "check", "finding"), rows


def _details(report: Report) -> Iterator[_Table]:
    if report.gpus:
        yield ("GPU", "verdict", "oldest driver", "why"), [_gpu(row) for row in report.gpus]
    if archs := report.sizes.per_arch.items():
        yield ("arch", "device code"), [[printable(a), size_text(size)] for a, size in archs]
    if kernels := list(report.sizes.per_kernel.items())[:_KERNELS_SHOWN]:
        rows = [[size_text(size), printable(shortened(demangle(n)))] for n, size in kernels]
        yield ("all archs", "largest kernels"), rows


def _gpu(row: GpuRow) -> list[str]:
    total, why = row.native + row.ptx + row.cannot, []
    if row.verdict == "partly":
        why.append(f"{row.cannot} of {total} kernels can't")
    if row.ptx and row.ptx < total:
        why.append(f"{row.ptx} of {total} kernels use PTX")
    if row.left_out:
        why.append(f"{row.left_out} declared for other GPUs")
    if row.reasons:
        why.append(printable(row.reasons[0]) + (", and others" if row.reasons[1:] else ""))
    return [row.gpu, _VERDICTS[row.verdict], row.oldest_driver or "", "; ".join(why)]


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~#$@!:]", r"\\\g<0>", text)
