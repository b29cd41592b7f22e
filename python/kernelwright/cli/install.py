"""The commands for a user's own environment: `install`, `add` and `run`."""

import argparse
import dataclasses
import functools
import signal
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernelwright import process
from kernelwright.cli.build import build_display, with_switches
from kernelwright.cli.options import Commands, add_command, add_settings
from kernelwright.config.loading import merged, read_outside
from kernelwright.environment import Environment
from kernelwright.errors import InputError
from kernelwright.reporting import reporting_to, to_stderr, to_stdout

if TYPE_CHECKING:
    from kernelwright.install.sources.order import Order
    from kernelwright.install.target.description import TargetEnvironment

_SOURCE_HELP = "a requirement such as name==1.2, a folder, an sdist, a wheel or git+URL[@ref]"


def add_commands(commands: Commands) -> None:
    summary = (
        "Install extensions for your Python, torch and GPUs: prebuilt if one fits, or compiled."
    )
    details = """It needs no CUDA toolkit and no compiler. What they require is installed too. Your
        torch stays, and so does every other package unless a requirement rules it out. If anything
        fails, even the final import, the environment is left as it was."""
    parser = add_command(commands, "install", install, summary, details)
    parser.add_argument("sources", nargs="*", metavar="SOURCE", help=_SOURCE_HELP)
    parser.add_argument(
        "-r",
        "--requirement",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="also what this requirements file lists",
    )
    _add_into(parser)
    for names, meaning in (
        ("--no-deps", "leave out what they require"),
        (
            "--rebuild",
            "all that kernelwright installed there, again for the present torch and GPUs",
        ),
        ("--lazy", "compile each source's kernels only when one of them is first called"),
        ("-e --editable", "build one folder in place, and again after each edit"),
        ("--debug", "with -e: add line information"),
    ):
        parser.add_argument(*names.split(), action="store_true", help=meaning)
    _add_ways(parser)

    summary = "Install extensions in a uv project, and record them so that `uv sync` keeps them."
    parser = add_command(commands, "add", add, summary)
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help=_SOURCE_HELP)
    parser.set_defaults(requirement=[], no_deps=False, rebuild=False, lazy=False)
    _add_ways(parser)

    summary = "Run a command with our toolkit, compiler and cache."
    details = "That serves packages which compile at run time, such as deepspeed."
    parser = add_command(commands, "run", run, summary, details)
    parser.add_argument("command", nargs="+", metavar="COMMAND", help="put -- before it")
    _add_into(parser)
    _add_machine(parser)


def _add_into(parser: argparse.ArgumentParser) -> None:
    meaning = "the environment's folder or interpreter (default: the active one, or a .venv)"
    parser.add_argument("--into", type=Path, metavar="ENV", help=meaning)


def _add_machine(parser: argparse.ArgumentParser) -> None:
    meaning = "like 9.0 or H100 (default: TORCH_CUDA_ARCH_LIST and this machine's GPUs)"
    parser.add_argument("--archs", metavar="LIST", help=meaning)
    meaning = "use the installed CUDA toolkit and compiler"
    parser.add_argument("--system", action="store_true", help=meaning)


def _add_ways(parser: argparse.ArgumentParser) -> None:
    _add_machine(parser)
    for names, metavar, meaning in (
        ("--index", "URL", "look for wheels on this index first"),
        ("-f --find-links", "DIR_OR_URL", "look for wheels in this folder or page first"),
    ):
        parser.add_argument(
            *names.split(), action="append", default=[], metavar=metavar, help=meaning
        )
    for names, meaning in (
        ("--no-binary", "compile every extension, even if a wheel fits"),
        ("--dry-run", "only say what would be taken, built and changed"),
        ("--plain", "no trimming, no splitting into steps and no cache"),
        ("-v --verbose", "show the build's output and every compiler command"),
    ):
        parser.add_argument(*names.split(), action="store_true", help=meaning)
    add_settings(parser)


def install(options: argparse.Namespace, env: Environment) -> None:
    from kernelwright.install.target.description import find_target

    is_one_folder = len(options.sources) == 1 and not (options.requirement or options.rebuild)
    if options.debug and not options.editable:
        raise InputError("--debug is for an editable install.", "Add -e.")
    if options.editable and (options.dry_run or options.lazy or not is_one_folder):
        raise InputError("-e takes one folder, and no -r, --rebuild, --lazy or --dry-run.")
    if options.lazy and options.plain:
        raise InputError("--lazy works by the steps that --plain switches off.", "Keep one.")
    if not (options.sources or options.requirement or options.rebuild):
        raise InputError("Nothing was named.", "Give a SOURCE, -r FILE or --rebuild.")
    target = find_target(options.into, env)
    env = _prepared(target, options, env)
    if options.editable:
        _install_editable(options, target, env)
        return
    _install_order(options, target, env, len)
    if options.rebuild:
        _rebuild_editables(options, target, env)


def add(options: argparse.Namespace, env: Environment) -> None:
    from kernelwright.install import uv_project

    root, target = uv_project.find_project(env)
    record = functools.partial(uv_project.record, root=root, env=env)
    _install_order(options, target, _prepared(target, options, env), record)


def run(options: argparse.Namespace, env: Environment) -> int:
    from kernelwright.install.target.description import find_target
    from kernelwright.install.target.lending import lent_variables
    from kernelwright.install.target.staging import undo_unfinished
    from kernelwright.provision.home import keep_holds_after_exec
    from kernelwright.provision.python_packages.index_settings import with_pip_of

    target = find_target(options.into, env, to_change=False)
    with reporting_to(to_stderr):  # The standard output is the command's.
        undo_unfinished(target.site_dir)
        env = with_pip_of(target.prefix, env)
        variables = lent_variables(target, options.archs, env, system=options.system)
    # The command takes our place, so that signals and the exit status are its own.
    keep_holds_after_exec()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and that would be inherited.
    process.become(options.command, env=variables)


def _prepared(
    target: "TargetEnvironment", options: argparse.Namespace, env: Environment
) -> Environment:
    from kernelwright.install.target.staging import undo_unfinished
    from kernelwright.provision.python_packages.index_settings import with_pip_of

    undo_unfinished(target.site_dir)
    to_stdout(f"For Python {target.release} and torch {target.torch.version} in {target.prefix}")
    return with_pip_of(target.prefix, with_switches(env, options.verbose, options.plain))


def _empty_order(options: argparse.Namespace) -> "Order":
    from kernelwright.install.sources.order import EVERY_PACKAGE, Order

    order = Order(no_deps=options.no_deps, lazy=options.lazy)
    order.add_places(options.index, options.find_links)
    order.no_binary.update([EVERY_PACKAGE] * options.no_binary)
    return order


def _install_order(
    options: argparse.Namespace,
    target: "TargetEnvironment",
    env: Environment,
    then: Callable[[Any], object],
) -> None:
    from kernelwright.install import installer, receipts
    from kernelwright.install.building import Options
    from kernelwright.install.sources.order import Wanted

    given = read_outside(options.config, options.set)
    order = _empty_order(options)
    order.wanted += map(Wanted.read, options.sources)
    for file in options.requirement:
        order.add_file(file, target.release, env)
    for name, stored in receipts.add_installed(order, target).items() if options.rebuild else ():
        given.by_package[name] = merged(stored, given.by_package.get(name, {}))
    if not order.wanted:
        to_stdout("There is no package to install.")
        return
    system = options.system or given.common.get("system", False)
    with build_display(env) as watch:
        how = Options(options.archs, system, given, watch)
        installer.install(order, target, how, env, then, dry_run=options.dry_run)


def _install_editable(
    options: argparse.Namespace, target: "TargetEnvironment", env: Environment
) -> None:
    from kernelwright.develop.editable import install_editable

    checkout = Path(options.sources[0])
    given = {
        "torch-pin": "override",
        **read_outside(options.config, options.set).of(checkout.resolve().name),
    }
    system = options.system or given.get("system", False)
    install_editable(
        checkout,
        target,
        options.archs,
        given,
        env,
        _empty_order(options),
        system=system,
        debug=options.debug,
    )
    to_stdout(f"\nInstalled {checkout.resolve()} as editable. An import after an edit rebuilds it.")


def _rebuild_editables(
    options: argparse.Namespace, target: "TargetEnvironment", env: Environment
) -> None:
    from kernelwright.develop.editable import install_editable
    from kernelwright.develop.request import requests_in

    for request in requests_in(target.prefix, env):
        to_stdout(
            f"{'Would rebuild' if options.dry_run else 'Rebuilding'} the editable {request.project}"
        )
        if not options.dry_run:
            own = Environment({**request.variables, **env.variables})
            flags = {"system": request.system, "debug": request.debug}
            order = dataclasses.replace(_empty_order(options), no_deps=request.no_deps)
            install_editable(
                Path(request.project), target, options.archs, request.settings, own, order, **flags
            )
