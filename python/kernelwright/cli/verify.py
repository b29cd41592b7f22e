"""`verify`."""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from kernelwright.arch_list import ArchReader
from kernelwright.cli.options import Commands, add_command
from kernelwright.environment import Environment


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "verify", verify, "Judge a wheel by its bytes.")
    parser.add_argument("wheel", type=Path, metavar="WHEEL")
    parser.add_argument("--archs", metavar="LIST", help="what every kernel must be built for")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--strict", action="store_true", help="fail on what could not be checked")


def verify(options: argparse.Namespace, env: Environment) -> int:
    from kernelwright.wheel import verify as checks

    archs = ArchReader().read(options.archs, "--archs").archs if options.archs else None
    report = checks.verify(options.wheel, checks.Expectations(archs))
    if options.json:
        print(json.dumps(report.to_dict(), indent=2))
    else:
        print(*(f"{finding.status}: {finding}" for finding in report.findings), sep="\n")
    return int(not report.ok or (options.strict and bool(report.with_status("not-checked"))))
