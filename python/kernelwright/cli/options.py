"""Options that several commands share."""

import argparse
import contextlib
import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from kernelwright.config import values
from kernelwright.config.loading import read_outside
from kernelwright.config.model import OutsideSettings
from kernelwright.environment import Environment
from kernelwright.files import digest
from kernelwright.matrix.expansion import Matrix
from kernelwright.project.checkout.git import submodule_notes
from kernelwright.project.planning import MatrixOverrides, Project, plan_matrix, require_cells
from kernelwright.reporting import masked, reporting_to, to_stderr

T = TypeVar("T")

#: What `add_subparsers` returns, whose class argparse keeps private.
Commands = Any
Handler = Callable[[argparse.Namespace, Environment], int | None]

SOURCE_HELP = "a folder, an sdist, git+URL[@ref], or a requirement such as name==1.2"


def add_command(
    commands: Commands, name: str, run: Handler, summary: str, details: str = ""
) -> argparse.ArgumentParser:
    """Add a command. The list of commands shows its `summary`, and its own help `details` too."""
    description = " ".join([summary, *details.split()])
    parser: argparse.ArgumentParser = commands.add_parser(
        name, help=summary, description=description
    )
    parser.set_defaults(run=run)
    return parser


def add_project(parser: argparse.ArgumentParser) -> None:
    meaning = "the project's folder (default: the current one)"
    parser.add_argument(
        "project", nargs="?", type=Path, default=Path(), metavar="DIR", help=meaning
    )


def add_settings(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("settings", "These win over the project's own.")
    group.add_argument(
        "--config", type=Path, metavar="FILE", help="more settings, as in kernelwright.toml"
    )
    group.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="one setting, such as cxx-std=20 or env.FORCE_CUDA=1, which wins over --config; a key "
        "that is set again gets every value if it takes a list, and else the last",
    )


def _run_on_source(run: Handler, options: argparse.Namespace, env: Environment) -> int | None:
    """Run a command with the folder of its source in `options.project`, fetching it if need be."""
    from kernelwright.install.remedies import with_needed_settings
    from kernelwright.install.sources.facts import declared_package, require_native_sources
    from kernelwright.install.sources.fetching import opened

    outside = read_outside(options.config, options.set)
    with contextlib.ExitStack() as stack:
        with reporting_to(to_stderr):  # The standard output may be JSON.
            source = stack.enter_context(opened(options.project, env))
            require_native_sources(source)
            given = outside.of(source.name, declared_package(source).name)
            fetched = f"{source.name}-{digest(masked(options.project))[:8]}"
            options.origin = fetched if source.is_fetched else source.folder
            options.project = source.folder
            options.outside = OutsideSettings.of(source.folder, given)
            if source.is_fetched:
                project = with_needed_settings(source.folder, given, None, env)
                options.outside = project.config.outside
        if source.is_fetched and "out" in options and options.out is None:
            options.out = Path("dist", source.name)
        return run(options, env)


def add_matrix(parser: argparse.ArgumentParser, *, any_source: bool = False) -> None:
    """With `any_source`, the command takes more than a folder, and settings from outside it."""
    parser.set_defaults(outside=None)
    if any_source:
        parser.add_argument("project", nargs="?", default=".", metavar="SOURCE", help=SOURCE_HELP)
        add_settings(parser)
        parser.set_defaults(run=functools.partial(_run_on_source, parser.get_default("run")))
    else:
        add_project(parser)
    axes = parser.add_argument_group(
        "matrix", "An axis that is named here replaces that of the settings. All can be repeated."
    )
    for name, metavar, meaning in (
        ("--cuda", "V", "CUDA toolkit, such as 13.0"),
        ("--torch", "V", "torch: a version, a range such as '>=2.10', latest or nightly"),
        ("--python", "V", "Python, such as 3.12"),
        ("--archs", "LIST", "one arch set: a name, or a list such as '8.0 9.0+PTX'"),
        ("--platform", "NAME", "x86_64 or aarch64; by default this machine's"),
        ("--backend", "NAME", "cuda, or cpu for cells without device code"),
        ("--companion", "DIR", "also build this project, such as a kernel-cache wheel"),
        ("--cell", "ID", "only this cell of the matrix, by the id that `plan` shows"),
    ):
        axes.add_argument(name, action="append", default=[], metavar=metavar, help=meaning)
    axes.add_argument(
        "--system", action="store_true", help="use the installed toolkit, compiler and torch"
    )


def planned(options: argparse.Namespace, env: Environment) -> tuple[Project, Matrix]:
    """Read the project and plan its matrix with these options. An empty matrix is refused."""
    overrides = MatrixOverrides(
        _each(options.cuda, values.cuda, "--cuda"),
        _torches(options.torch),
        _each(options.python, values.python, "--python"),
        options.archs,
        options.system,
        options.cell,
        _each(options.backend, values.matrix_backend, "--backend"),
        options.companion,
        _each(options.platform, values.platform, "--platform"),
    )
    project = Project.at(options.project, options.outside)
    matrix = plan_matrix(project, overrides, env)
    require_cells(matrix)
    matrix.notes.extend(submodule_notes(project.root))
    return project, matrix


def _torches(given: list[str]) -> list[str]:
    """Read the values of --torch. In a range, a comma joins clauses and doesn't make a list."""
    choices = []
    for text in given:
        if values.is_one_torch(text):
            choices += _each([text], values.torch_choice, "--torch")
        else:
            choices.append(values.torch_choice(text, "--torch"))
    return choices


def _each(given: list[str], read: values.Reader[T], origin: str) -> list[T]:
    """Read an option's values, of which each may be a list such as 12.8,13.0."""
    return [read(word, origin) for text in given for word in re.split(r"[\s,;]+", text.strip())]
