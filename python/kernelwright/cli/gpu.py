"""The `test-gpu` and `test-wheels` commands, which run a project's tests on its built wheels."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from kernelwright.cli.options import Commands, add_command
from kernelwright.environment import Environment
from kernelwright.gpu_testing import add_arguments, run_gpu_tests
from kernelwright.gpu_testing.run_suites import add_wheel_arguments, run_wheel_tests
from kernelwright.project.planning import MatrixOverrides, Project, plan_matrix
from kernelwright.reporting import to_stdout

T = TypeVar("T")


def add_commands(commands: Commands) -> None:
    for name, run, add_own_arguments, where in (
        ("test-gpu", test_gpu, add_arguments, "on a GPU"),
        ("test-wheels", test_wheels, add_wheel_arguments, "without a GPU"),
    ):
        summary = f"Run the project's tests on its built wheels, {where}."
        parser = add_command(commands, name, run, summary)
        parser.add_argument("--project", type=Path, default=Path(), metavar="DIR")
        add_own_arguments(parser)


def test_gpu(options: argparse.Namespace, env: Environment) -> None:
    outcome = _run(run_gpu_tests, options, env)
    if outcome.skipped_because:
        to_stdout(f"Skipped: {outcome.skipped_because}.")


def test_wheels(options: argparse.Namespace, env: Environment) -> None:
    _run(run_wheel_tests, options, env)


def _run(run_tests: Callable[..., T], options: argparse.Namespace, env: Environment) -> T:
    """Call `run_tests` with the project's settings."""
    project = Project.at(options.project)
    config = project.config
    options.pytest_args += options.passed_on
    cells = []
    if not (options.system or config.system):
        cells = plan_matrix(project, MatrixOverrides(), env).cells
    return run_tests(
        project.root,
        options,
        test_args=config.test_args,
        test_requires=config.test_requires,
        env=env,
        torch_sources={cell.id: cell.torch for cell in cells},
    )
