"""The commands from a tag to an index: `lock`, `release`, `index`, and those that test wheels."""

import argparse
import json
from pathlib import Path

from kernelwright.cli.options import Commands, add_command, add_matrix, add_project, planned
from kernelwright.environment import Environment
from kernelwright.errors import InputError
from kernelwright.files import write_if_changed
from kernelwright.project.planning import MatrixOverrides, Project, plan_matrix, require_cells
from kernelwright.reporting import to_stdout

_STEPS = ("sdist", "build", "self-check", "combine", "test", "assemble")


def add_commands(commands: Commands) -> None:
    _add_test_commands(commands)
    details = """Their versions and hashes go into kernelwright.lock. While that file exists, builds
        install nothing else, so run this again when the matrix or the build requirements change."""
    summary = "Pin every package that the matrix installs."
    add_matrix(add_command(commands, "lock", lock, summary, details))

    details = """The tree must be clean, and its commit tagged with the project's version. Every
        cell is built from the sdist, checked against the plain compile, and tested if there is a
        GPU. The result has the wheels, the sdist, SBOMs and checksums. Nothing is uploaded."""
    summary = "Make a verified release of this commit."
    parser = add_command(commands, "release", release, summary, details)
    add_project(parser)
    for name, meaning in (
        ("--nightly", "need no tag, and put the commit's time and hash into the version"),
        ("--require-gpu", "fail unless at least one wheel passes its tests on a GPU"),
        ("--list-groups", "print the groups of cells that share kernels, as JSON, and stop"),
    ):
        parser.add_argument(name, action="store_true", help=meaning)
    meaning = "run only this step; can be repeated (default: all, in this order)"
    parser.add_argument("--step", action="append", choices=_STEPS, help=meaning)
    meaning = "with --step build or self-check: only this group, or the likes of cu130-torch2.11"
    parser.add_argument("--group", metavar="NAME", help=meaning)
    for name, meaning in (
        ("--parts", "where the steps leave their results for each other (default: build/release)"),
        ("--out", "the folder that the release replaces (default: release)"),
    ):
        parser.add_argument(name, type=Path, metavar="DIR", help=meaning)

    details = """Any web server can serve it to pip and uv. Each variant gets a channel of its own,
        and earlier releases stay listed. Wheels of earlier sources are named, and left out."""
    parser = add_command(commands, "index", index, "Add wheels to a static package index.", details)
    parser.add_argument("dist", type=Path, metavar="DIST", help="the output of build or release")
    parser.add_argument("--out", type=Path, metavar="DIR", required=True, help="the index's folder")
    meaning = "link to the files at this address, and copy none into the index"
    parser.add_argument("--base-url", metavar="URL", help=meaning)
    meaning = "let a wheel replace a listed one that has the same name and other bytes"
    parser.add_argument("--replace", action="store_true", help=meaning)


def _add_test_commands(commands: Commands) -> None:
    summary = "Run the project's tests on its built wheels, on a GPU."
    details = """Each wheel that fits the first visible GPU is tested with pytest, under the Python
        and torch that built it. The results go into gpu-tests.json beside the wheels."""
    on_gpu = add_command(commands, "test-gpu", test, summary, details)
    meaning = "fail, rather than skip, if there is no GPU"
    on_gpu.add_argument("--require-gpu", action="store_true", help=meaning)
    summary = "Run the project's tests on its built wheels, without a GPU."
    details = "Every wheel for this platform is tested. Tests with the `gpu` marker are skipped."
    for parser in (on_gpu, add_command(commands, "test-wheels", test, summary, details)):
        meaning = "the project's folder, in which pytest runs (default: the current one)"
        parser.add_argument("--project", type=Path, default=Path(), metavar="DIR", help=meaning)
        meaning = "look for wheels in this folder and those below it (default: dist)"
        parser.add_argument("--wheels", type=Path, metavar="DIR", help=meaning)
        meaning = "use this interpreter with its own torch and pytest, and download nothing"
        parser.add_argument("--system", action="store_true", help=meaning)
        parser.add_argument("pytest_args", nargs="*", help="after --, more arguments for pytest")


def test(options: argparse.Namespace, env: Environment) -> None:
    from kernelwright.gpu_testing.run_suites import WheelTests

    project, arguments = Project.at(options.project), [*options.pytest_args, *options.passed_on]
    folder = options.wheels or project.root / "dist"
    tests = WheelTests(project, folder, env, options.system, arguments)
    if "require_gpu" in options:
        tests.on_gpu(required=options.require_gpu)
    else:
        tests.without_gpu()


def lock(options: argparse.Namespace, env: Environment) -> None:
    from kernelwright.provision.pins import LOCK_NAME
    from kernelwright.release.locking import resolve_lock

    # The earlier lock must not decide which torches the new one gets.
    project, matrix = planned(options, Environment({**env.variables, "KERNELWRIGHT_LOCKED": "0"}))
    resolved = resolve_lock(project, matrix.cells, env)
    write_if_changed(project.root / LOCK_NAME, resolved.text())
    to_stdout(f"Wrote {project.root / LOCK_NAME}. Commit it: builds now install nothing else.")


def release(options: argparse.Namespace, env: Environment) -> None:
    from kernelwright.release import uploads
    from kernelwright.release.assemble import assemble
    from kernelwright.release.own_requirement import require_buildable
    from kernelwright.release.parts import Parts, require_replaceable
    from kernelwright.release.steps import Steps, cells_of_group, groups_of

    project = Project.at(options.project)
    matrix = plan_matrix(project, MatrixOverrides(), env)
    require_cells(matrix)
    parts = Parts(options.parts or project.root / "build/release")
    steps = Steps(project, matrix.cells, parts, env)
    # Mistakes show before the work, and not after it.
    uploads.check_file_count(len(matrix.cells) + len(steps.combinations), env)
    uploads.pypi_cells(project.config, matrix.cells)
    if options.list_groups:
        to_stdout(json.dumps(list(groups_of(matrix.cells))))
        return
    wanted, out = options.step or _STEPS, options.out or project.root / "release"
    cells = matrix.cells
    if options.group is not None:
        if not set(wanted) <= {"build", "self-check"}:
            advice = "Use it with --step build, --step self-check or both."
            raise InputError("--group builds a part of a release.", advice)
        cells = cells_of_group(options.group, cells)
    if "sdist" in wanted and not options.nightly:  # A nightly's sdist is not published.
        require_buildable(project.root)
    if "assemble" in wanted:
        require_replaceable(out)
    for each in matrix.dropped:
        to_stdout(f"Dropped {each.what}: {each.reason}")
    if "sdist" in wanted:
        steps.make_sdist(nightly=options.nightly)
    if "build" in wanted:
        steps.build(cells)
    if "self-check" in wanted:
        steps.self_check(cells, options.group)
    if "combine" in wanted:
        steps.combine()
    if "test" in wanted:
        steps.test(require_gpu=options.require_gpu)
    if "assemble" in wanted:
        assemble(steps, out, require_gpu=options.require_gpu)


def index(options: argparse.Namespace, env: Environment) -> None:
    from kernelwright.release.index import add_to_index

    listed = add_to_index(options.dist, options.out, options.base_url, replace=options.replace)
    channels = ", ".join(sorted({each.channel for each in listed}))
    to_stdout(f"Wrote {options.out / 'index.html'}. Wheels: {len(listed)}. Channels: {channels}.")
