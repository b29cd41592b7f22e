"""The commands for someone who starts out: `init` and `doctor`."""

from __future__ import annotations

import argparse
import json

from kernelwright.cli.options import Commands, add_command, add_project
from kernelwright.environment import Environment
from kernelwright.reporting import to_stdout


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "init", init, "Write a noxfile and settings for a project.")
    add_project(parser)
    parser.add_argument("--workflow", action="store_true", help="also write a GitHub workflow")
    parser = add_command(commands, "doctor", doctor, "Show what is installed, and what conflicts.")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def init(options: argparse.Namespace, env: Environment) -> None:
    from kernelwright.adopt.add_workflow import add_workflow
    from kernelwright.adopt.init import adopt

    adopt(options.project)
    if options.workflow:
        add_workflow(options.project)


def doctor(options: argparse.Namespace, env: Environment) -> int:
    from kernelwright.adopt.doctor import examine

    findings = examine(env)
    to_stdout(json.dumps(findings.to_dict(), indent=2) if options.json else str(findings))
    return 1 if findings.conflicts else 0
