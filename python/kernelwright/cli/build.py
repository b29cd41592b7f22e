"""The `build` command, and `shell`, which enters a cell without building it."""

import argparse
import contextlib
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from kernelwright import process
from kernelwright.cell import Cell
from kernelwright.cli.options import Commands, add_command, add_matrix, planned
from kernelwright.environment import Environment
from kernelwright.errors import InputError
from kernelwright.pipeline.dist import Dist
from kernelwright.pipeline.status import Watch
from kernelwright.pipeline.summary import keep_row, summary
from kernelwright.project.combined_wheels import Combination, combinations
from kernelwright.project.declared import build_system
from kernelwright.reporting import reporting_to, to_stderr, to_stdout


def add_commands(commands: Commands) -> None:
    details = """Each cell runs the project's own build in a private copy of its folder. A wheel
    that comes out as it was is reported as unchanged. A cell that fails keeps its last wheel."""
    parser = add_command(
        commands, "build", build, "Build, repair and verify a project's matrix.", details
    )
    add_matrix(parser, any_source=True)
    parser.add_argument("--out", type=Path, metavar="DIR", help="where wheels go (default: dist)")
    for name, meaning in (
        ("--combine", "also join the cells of each Python into one wheel, in dist/combined"),
        ("--force", "report a wheel as built, and combine again, even if nothing changed"),
        ("--verbose", "show the build's output and every compiler command"),
        ("--report", "show time and peak memory by source, arch and step"),
        ("--self-check", "also compile the plain way, and fail if the code differs"),
        ("--plain", "no trimming, no splitting into steps and no cache"),
    ):
        parser.add_argument(name, action="store_true", help=meaning)
    parser.add_argument("--no-summary", action="store_true", help=argparse.SUPPRESS)

    parser = add_command(commands, "shell", shell, "Open a shell in one cell's private copy.")
    add_matrix(parser, any_source=True)
    parser.add_argument("-c", dest="command", metavar="COMMAND", help="run this, and leave")


def build(options: argparse.Namespace, env: Environment) -> int:
    from kernelwright.pipeline.combining import combine_in_dist
    from kernelwright.pipeline.run import Run

    project, matrix = planned(options, env)
    for line in matrix.notes:
        to_stdout(line)
    for each in matrix.dropped:
        to_stdout(f"Dropped {each.what}: {each.reason}")
    dist = Dist(options.out or project.root / "dist", options.origin)
    env = with_switches(env, options.verbose, options.plain, options.self_check)
    force = options.force or options.self_check
    to_combine = []
    if options.combine or project.config.combine:
        to_combine = _combinations_with(matrix.cells, options, env)
    with build_display(env) as watch:
        is_fetched = isinstance(options.origin, str)
        run = Run(
            project, dist, env, force, options.report, watch=watch, advises_options=is_fetched
        )
        outcomes = run.build(matrix.cells) + combine_in_dist(run, to_combine)
    status = 0
    for name, seconds, entry, error, unchanged, hints in outcomes:
        keep_row(dist, name, seconds, entry, unchanged, hints)
        if error:
            to_stderr(f"\n{error.report(name)}\nFull log: {dist.log_of(name)}")
            status = max(status, error.exit_status)
    if not options.no_summary:
        to_stdout(f"\n{summary(dist, [name for name, *_ in outcomes])}")
    return status


@contextlib.contextmanager
def build_display(env: Environment) -> Iterator[Watch | None]:
    """Show the builds that run in this block. Nothing live is left on the screen after it."""
    # Some CI services give a job a terminal, and then keep every redrawn line in its log.
    can_redraw = sys.stdout.isatty() and env.get("TERM") != "dumb" and not env.get("CI")
    if not can_redraw or env.switch("KERNELWRIGHT_VERBOSE"):
        yield None
        return
    from kernelwright.cli.live_lines import live_lines  # rich is slow to import

    with live_lines() as lines, reporting_to(lines.show):
        yield lines.watch


def _combinations_with(
    cells: Sequence[Cell], options: argparse.Namespace, env: Environment
) -> list[Combination]:
    """Return the combined wheels that these cells belong to. --cell doesn't narrow those."""
    _, whole = planned(argparse.Namespace(**{**vars(options), "cell": []}), env)
    return [each for each in combinations(whole.cells) if set(each.cells).intersection(cells)]


def shell(options: argparse.Namespace, env: Environment) -> int:
    from kernelwright.pipeline.run import Run

    project, matrix = planned(options, env)
    if len(matrix.cells) > 1:
        ids = ", ".join(cell.id for cell in matrix.cells)
        raise InputError(f"The matrix has several cells: {ids}.", "Choose one with --cell.")
    run = Run(project, Dist(project.root / "dist"), env)
    with run.entering(matrix.cells[0]) as space:
        command = ["/bin/sh", "-c", options.command]
        if not options.command:
            command = [env.get("SHELL") or "/bin/sh"]
            to_stdout(
                f"A copy of the project, set up as {matrix.cells[0].id}. It goes when you leave."
            )
            backend = build_system(space.project).backend.partition(":")[0]
            to_stdout(f"""Build with: python -c 'import {backend} as b; b.build_wheel("dist")'""")
        return process.attach(command, env=space.variables, cwd=space.project)


def with_switches(
    env: Environment, verbose: bool, plain: bool, self_check: bool = False
) -> Environment:
    """Return the environment with the variables that these options stand for."""
    switches = (
        (verbose, "KERNELWRIGHT_VERBOSE", "1"),
        (self_check, "KERNELWRIGHT_SELF_CHECK", "1"),
        (plain, "KERNELWRIGHT_FAST", "0"),
    )
    for _, name, _ in switches:
        env.switch(name)  # a wrong value is refused once, and not by every cell
    return Environment({**env.variables, **{name: value for on, name, value in switches if on}})
