"""The `plan` command, which lists a matrix without building it."""

from __future__ import annotations

import argparse
import dataclasses
import json
from collections.abc import Iterable

from kernelwright.cell import Cell
from kernelwright.cli.options import Commands, add_command, add_matrix, planned
from kernelwright.environment import Environment
from kernelwright.project.planning import Project
from kernelwright.reporting import to_stdout
from kernelwright.text import table_text

PLAN_FORMAT = 1


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "plan", plan, "List the cells, and what they would download.")
    add_matrix(parser, any_source=True)
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def plan(options: argparse.Namespace, env: Environment) -> None:
    env = dataclasses.replace(env, read_only=True)
    project, matrix = planned(options, env)
    cells = [_facts(cell) for cell in matrix.cells]
    downloads = _downloads(matrix.cells, project, env)
    if options.json:
        dropped = [each._asdict() for each in matrix.dropped]
        answer = {"cells": cells, "dropped": dropped, "downloads": downloads, "notes": matrix.notes}
        to_stdout(json.dumps({"format": PLAN_FORMAT, **answer}, indent=2))
        return
    to_stdout(table_text(list(cells[0]), [list(each.values()) for each in cells]))
    for heading, lines in (
        ("Notes", matrix.notes),
        ("Dropped", [f"{each.what}: {each.reason}" for each in matrix.dropped]),
        ("To download", downloads),
    ):
        if lines:
            to_stdout("\n  ".join([f"\n{heading}:", *lines]))


def _downloads(cells: Iterable[Cell], project: Project, env: Environment) -> list[str]:
    from kernelwright.project.companions import project_of
    from kernelwright.project.own_torch import headers_suffice
    from kernelwright.provision.downloads import missing_downloads
    from kernelwright.provision.lock_file import active_lock, pins_for

    lock = active_lock(project.root, env)
    needs = []
    for cell in cells:
        pins = pins_for(cell, lock)
        needs.append((cell, pins, headers_suffice(project_of(cell, project).root, cell, env, pins)))
    return [each.description for each in missing_downloads(needs, env)]


def _facts(cell: Cell) -> dict[str, str]:
    return {
        "id": cell.id,
        "cuda": str(cell.cuda),
        "torch": cell.torch.version,
        "python": str(cell.python),
        "archs": str(cell.archs),
        "label": cell.label,
    }
