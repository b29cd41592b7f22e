"""The commands that build nothing: `init`, `plan`, `archs` and `doctor`."""

import argparse
import dataclasses
import json
from pathlib import Path

from kernelwright.arch.lists import ArchSupport
from kernelwright.cell import Cell
from kernelwright.cli.options import Commands, add_command, add_matrix, add_project, planned
from kernelwright.config import load_config, values
from kernelwright.devices import device_finder
from kernelwright.environment import Environment
from kernelwright.reporting import to_stderr, to_stdout
from kernelwright.text import size_text, table_text

PLAN_FORMAT = 1


def add_commands(commands: Commands) -> None:
    details = """The settings follow the project's own requirement on torch, and hold the switches
        that its setup.py needs. No existing file is overwritten."""
    parser = add_command(
        commands, "init", init, "Write settings and a noxfile for a project.", details
    )
    add_project(parser)
    meaning = "also write GitHub workflows, for releases and for pull requests"
    parser.add_argument("--workflow", action="store_true", help=meaning)

    details = "It also says why any cell was dropped. Nothing is installed, built or written."
    parser = add_command(
        commands, "plan", plan, "List the cells, and what they would download.", details
    )
    add_matrix(parser, any_source=True)
    parser.add_argument("--json", action="store_true", help="print one JSON object")

    parser = add_command(commands, "archs", archs, "Print an arch list in canonical form.")
    meaning = "archs such as 8.0 or sm_90a, or the name of a built-in set or of the project's"
    parser.add_argument("list", nargs="+", metavar="LIST", help=meaning)
    meaning = (
        "narrow built-in sets to what this toolkit builds, and refuse other archs that it lacks"
    )
    parser.add_argument("--cuda", metavar="V", help=meaning)

    details = """It lists the toolkits, compiler, torch, driver and GPUs, says which a build would
        choose and why, and tries one compile. The exit status is 1 if there is a conflict."""
    parser = add_command(
        commands, "doctor", doctor, "Show what is installed, and what conflicts.", details
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def init(options: argparse.Namespace, env: Environment) -> None:
    from kernelwright.adopt.init import add_workflows, adopt

    adopt(options.project, env)
    if options.workflow:
        add_workflows(options.project)


def archs(options: argparse.Namespace, env: Environment) -> None:
    cuda = values.cuda(options.cuda, "--cuda") if options.cuda is not None else None
    text = " ".join(options.list)
    request = load_config(Path()).arch_request(text, "The arch list", device_finder(env))
    to_stdout(str(request.resolve(ArchSupport(cuda), to_stderr)))


def doctor(options: argparse.Namespace, env: Environment) -> int:
    from kernelwright.adopt.doctor import examine

    findings = examine(env)
    to_stdout(json.dumps(findings.to_dict(), indent=2) if options.json else str(findings))
    return 1 if findings.conflicts else 0


def plan(options: argparse.Namespace, env: Environment) -> None:
    from kernelwright.project.own_torch import headers_suffice
    from kernelwright.project.planning import project_of
    from kernelwright.provision.downloads import missing_downloads
    from kernelwright.provision.pins import active_lock, pins_for

    env = dataclasses.replace(env, read_only=True)
    project, matrix = planned(options, env)
    lock, needs = active_lock(project.root, env), []
    for cell in matrix.cells:
        pins = pins_for(cell, lock)
        needs.append((cell, pins, headers_suffice(project_of(cell, project).root, cell, env, pins)))
    downloads = missing_downloads(needs, env)
    total = sum(downloads.values())
    cells = [_facts(cell) for cell in matrix.cells]
    if options.json:
        answer = {
            "format": PLAN_FORMAT,
            "cells": cells,
            "dropped": [each._asdict() for each in matrix.dropped],
            "downloads": list(downloads),
            "download_bytes": total,
            "notes": matrix.notes,
        }
        to_stdout(json.dumps(answer, indent=2))
        return
    to_stdout(table_text(list(cells[0]), [list(each.values()) for each in cells]))
    sizes = [f"{what}: {size_text(size)}" for what, size in downloads.items()]
    for heading, lines in (
        ("Notes", matrix.notes),
        ("Dropped", [f"{each.what}: {each.reason}" for each in matrix.dropped]),
        (f"To download, about {size_text(total)}", sizes),
    ):
        if lines:
            to_stdout("\n  ".join([f"\n{heading}:", *lines]))
    if not downloads:
        to_stdout("\nThere is nothing large to download.")


def _facts(cell: Cell) -> dict[str, str]:
    return {
        "id": cell.id,
        "cuda": str(cell.cuda),
        "torch": cell.torch.version,
        "python": str(cell.python),
        "archs": str(cell.archs),
        "label": cell.label,
        "platform": str(cell.platform),
    }
