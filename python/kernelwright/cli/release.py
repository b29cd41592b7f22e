"""The `lock`, `release` and `index` commands."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING

from kernelwright.cell import Cell
from kernelwright.cli import gpu
from kernelwright.cli.options import Commands, add_command, add_matrix, add_project, planned
from kernelwright.environment import Environment
from kernelwright.errors import InputError
from kernelwright.files import write_if_changed
from kernelwright.gpu_testing import add_arguments as add_test_arguments
from kernelwright.project.planning import MatrixOverrides, Project, plan_matrix, require_cells
from kernelwright.reporting import to_stdout

if TYPE_CHECKING:
    from kernelwright.release.steps import Steps

_STEPS = ("sdist", "build", "self-check", "combine", "test", "assemble")


def add_commands(commands: Commands) -> None:
    add_matrix(add_command(commands, "lock", lock, "Pin every package that the matrix installs."))

    parser = add_command(commands, "release", release, "Make a verified release of this commit.")
    add_project(parser)
    for name, meaning in (
        ("--nightly", "need no tag, and put the commit into the version"),
        ("--require-gpu", "fail unless the wheels are tested on a GPU"),
        ("--list-groups", "print the groups of cells that share kernels, as JSON, and stop"),
    ):
        parser.add_argument(name, action="store_true", help=meaning)
    parser.add_argument("--step", action="append", choices=_STEPS, help="default: all, in order")
    parser.add_argument(
        "--group", metavar="NAME", help="with --step build or self-check: only these cells"
    )
    for name, meaning in (
        ("--parts", "what the steps hand to each other (default: build/release)"),
        ("--out", "where the release goes (default: release)"),
    ):
        parser.add_argument(name, type=Path, metavar="DIR", help=meaning)

    parser = add_command(commands, "index", index, "Add wheels to a static package index.")
    parser.add_argument("dist", type=Path, metavar="DIST", help="the output of build or release")
    parser.add_argument("--out", type=Path, metavar="DIR", required=True, help="the index")
    parser.add_argument("--base-url", metavar="URL", help="link to the files there; copy none")
    parser.add_argument(
        "--replace", action="store_true", help="let a wheel replace another of the same name"
    )


def lock(options: argparse.Namespace, env: Environment) -> None:
    from kernelwright.provision.pins import LOCK_NAME
    from kernelwright.release.locking import resolve_lock

    # The earlier lock must not decide which torches the new one gets.
    project, matrix = planned(options, Environment({**env.variables, "KERNELWRIGHT_LOCKED": "0"}))
    resolved = resolve_lock(project, matrix.cells, env)
    write_if_changed(project.root / LOCK_NAME, resolved.text())
    to_stdout(f"Wrote {project.root / LOCK_NAME}. Commit it: builds now install nothing else.")


def release(options: argparse.Namespace, env: Environment) -> None:
    from kernelwright.adopt.origin import own_requirement
    from kernelwright.release.assemble import assemble, require_replaceable, summary
    from kernelwright.release.buildable import require_buildable
    from kernelwright.release.combining import released_combinations
    from kernelwright.release.groups import groups_of
    from kernelwright.release.parts import Parts
    from kernelwright.release.steps import Steps
    from kernelwright.release.upload_limits import pypi_cells

    project = Project.at(options.project)
    matrix = plan_matrix(project, MatrixOverrides(), env)
    require_cells(matrix)
    if options.list_groups:
        to_stdout(json.dumps(list(groups_of(matrix.cells))))
        return
    wanted, out = options.step or _STEPS, options.out or project.root / "release"
    cells = _cells_to_build(matrix.cells, options)
    pypi_cells(project.config, matrix.cells)  # mistakes show before the work, not after it
    released_combinations(project.config, matrix.cells)
    if "sdist" in wanted and not options.nightly:  # A nightly's sdist is not published.
        require_buildable(project.root, own_requirement)
    if "assemble" in wanted:
        require_replaceable(out)
    for each in matrix.dropped:
        to_stdout(f"Dropped {each.what}: {each.reason}")
    parts = Parts(options.parts or project.root / "build/release")
    steps = Steps(project, matrix.cells, parts, env)
    if "sdist" in wanted:
        steps.make_sdist(nightly=options.nightly)
    if "build" in wanted:
        steps.build(cells)
    if "self-check" in wanted:
        steps.self_check(cells, options.group)
    if "combine" in wanted:
        steps.combine()
    if "test" in wanted:
        _test(steps, options.require_gpu)
    if "assemble" in wanted:
        to_stdout(f"\n{summary(assemble(steps, out, require_gpu=options.require_gpu), out)}")


def index(options: argparse.Namespace, env: Environment) -> None:
    from kernelwright.release.index import add_to_index

    listed = add_to_index(options.dist, options.out, options.base_url, replace=options.replace)
    channels = ", ".join(sorted({each.channel for each in listed}))
    to_stdout(f"Wrote {options.out / 'index.html'}. Wheels: {len(listed)}. Channels: {channels}.")


def _cells_to_build(cells: list[Cell], options: argparse.Namespace) -> list[Cell]:
    """Returns the cells that --group names, or all of them if it was not given."""
    from kernelwright.release.groups import cells_of_group

    if options.group is None:
        return cells
    if not options.step or not set(options.step) <= {"build", "self-check"}:
        raise InputError(
            "--group builds a part of a release.",
            "Use it with --step build, --step self-check or both.",
        )
    return cells_of_group(options.group, cells)


def _test(steps: Steps, require_gpu: bool) -> None:
    """Run `test-gpu` on the wheels among the release's parts."""
    steps.source()
    steps.discard_other_cells()
    parser = argparse.ArgumentParser()
    add_test_arguments(parser)
    options = parser.parse_args([f"--wheels={steps.parts.wheels}"])
    options.project, options.require_gpu, options.passed_on = steps.project.root, require_gpu, []
    gpu.test_gpu(options, steps.env)
