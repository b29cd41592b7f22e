"""The `install` command, which builds a project for an environment and installs it there."""

import argparse
from pathlib import Path

from kernelwright.cli.build import build_display
from kernelwright.cli.options import SOURCE_HELP, Commands, add_command, add_settings
from kernelwright.config.loading import read_outside
from kernelwright.environment import Environment
from kernelwright.errors import InputError
from kernelwright.project.checkout.git import submodule_notes
from kernelwright.reporting import to_stderr, to_stdout


def add_commands(commands: Commands) -> None:
    summary = "Build a project for your Python, torch and GPUs, and install it."
    details = """It needs no CUDA toolkit and no compiler. What the project requires is installed
        too. Your torch stays, and so does every other package unless a requirement rules it out.
        If anything fails, the environment is left as it was."""
    parser = add_command(commands, "install", install, summary, details)
    parser.add_argument("source", metavar="SOURCE", help=SOURCE_HELP)
    parser.add_argument(
        "--into",
        type=Path,
        metavar="ENV",
        help="the environment's folder or interpreter (default: the active one)",
    )
    parser.add_argument(
        "--archs",
        metavar="LIST",
        help="like 9.0 or H100 (default: TORCH_CUDA_ARCH_LIST and this machine's GPUs)",
    )
    parser.add_argument(
        "--system", action="store_true", help="use the installed CUDA toolkit and compiler"
    )
    parser.add_argument(
        "-e", "--editable", action="store_true", help="build in place, and after each edit"
    )
    parser.add_argument("--debug", action="store_true", help="with -e: add line information")
    add_settings(parser)


def install(options: argparse.Namespace, env: Environment) -> int:
    from kernelwright.develop.editable import install_editable
    from kernelwright.install.packages import install_wheel
    from kernelwright.install.sources import opened, with_needed_settings
    from kernelwright.install.staging import undo_unfinished
    from kernelwright.install.target import TargetRun, cell_for, dist_for, find_target
    from kernelwright.provision.python_packages.index_settings import with_pip_of

    if options.debug and not options.editable:
        raise InputError("--debug is for an editable install.", "Add -e.")
    given = {"torch-pin": "override", **read_outside(options.config, options.set)}
    target = find_target(options.into, env)
    undo_unfinished(target.site_dir)
    env = with_pip_of(target.prefix, env)
    to_stdout(f"For Python {target.release} and torch {target.torch.version} in {target.prefix}")
    system = options.system or given.get("system", False)
    if options.editable:
        checkout, debug = Path(options.source), options.debug
        install_editable(checkout, target, options.archs, given, env, system=system, debug=debug)
        to_stdout(
            f"\nInstalled {checkout.resolve()} as editable. An import after an edit rebuilds it."
        )
        return 0
    with opened(options.source, env, target.release) as source:
        if not source.is_fetched:
            to_stdout(f"From the folder {source.folder.resolve()}")
        project = with_needed_settings(source.folder, given, target.torch.release, env)
        for note in submodule_notes(project.root):
            to_stdout(note)
        cell = cell_for(target, project, options.archs, env, system=system)
        dist = dist_for(source.name, target, env)
        if dist.folder.is_dir():
            dist.folder.touch()  # One that is long unused is pruned.
        with build_display(env) as watch:
            run = TargetRun(project, dist, env, watch=watch, target=target)
            (outcome,) = run.build([cell])
    if outcome.error:
        to_stderr(f"\n{outcome.error.report()}\nFull log: {dist.log_of(cell.id)}")
        return outcome.error.exit_status
    assert outcome.entry
    wheel = dist.folder / outcome.entry.path
    install_wheel(wheel, target, env, source.extras)
    name, version, *_ = wheel.name.split("-")
    to_stdout(f"\nInstalled {name} {version} into {target.prefix}.\nIts wheel is kept at {wheel}")
    return 0
