"""The `warm` command, which compiles JIT kernels ahead of their first use."""

import argparse
from pathlib import Path

from kernelwright.cli.options import Commands, add_command
from kernelwright.config.archs import requested_archs
from kernelwright.config.loading import has_settings, load_config
from kernelwright.devices import device_finder
from kernelwright.environment import Environment
from kernelwright.reporting import to_stderr, to_stdout
from kernelwright.text import table_text

_DETAILS = (
    "A kernel that is declared with kernelwright.jit is otherwise compiled at its first call. "
    "Kernels that are built already are passed over, and one that fails doesn't stop the others."
)


def add_commands(commands: Commands) -> None:
    parser = add_command(
        commands, "warm", warm, "Compile a package's kernels into the cache.", _DETAILS
    )
    parser.add_argument(
        "targets",
        nargs="*",
        default=["."],
        metavar="PACKAGE",
        help="an installed package, a project's folder (default: this one), or a declaration file",
    )
    parser.add_argument(
        "--archs", metavar="LIST", help="compile for these archs, and not for the GPU in use"
    )
    parser.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="NAME",
        help="only this kernel or family; takes wildcards, and can be repeated",
    )
    parser.add_argument(
        "--explain", action="store_true", help="say what would serve each, and compile nothing"
    )
    parser.add_argument("--verbose", action="store_true", help="show the compilers' progress")


def warm(options: argparse.Namespace, env: Environment) -> int:
    from kernelwright.jit import declarations
    from kernelwright.jit.build import warming
    from kernelwright.jit.machine import Machine
    from kernelwright.jit.routes import Search

    packages = [declarations.find_kernels(target) for target in options.targets]
    specs = declarations.select(
        [spec for each in packages for spec in each], options.only, "--only"
    )
    request = None
    if options.archs is not None:
        # Named sets are those of the project that is warmed, or else of the current folder.
        folders = filter(Path.is_dir, map(Path, options.targets))
        project = next(filter(has_settings, folders), Path())
        request = requested_archs(load_config(project), device_finder(env), given=options.archs)
    if options.explain:
        machine = Machine(env.variables)
        for spec in specs:
            to_stdout(str(Search(spec, machine, request).first()))
        return 0
    verbose = options.verbose or bool(env.switch("KERNELWRIGHT_VERBOSE"))
    results = warming.warm(specs, request, env, verbose=verbose)
    failures: dict[str, list[warming.Warmed]] = {}
    for each in results:
        if each.error:
            failures.setdefault(str(each.error), []).append(each)
    for alike in failures.values():
        assert alike[0].error
        to_stderr("\n" + alike[0].error.report(", ".join(each.spec.full_name for each in alike)))
    rows = [[e.spec.full_name, e.result, f"{e.seconds:.1f} s", e.detail] for e in results]
    to_stdout(table_text(["kernel", "result", "time", "library"], rows))
    return max((each.error.exit_status for each in results if each.error), default=0)
