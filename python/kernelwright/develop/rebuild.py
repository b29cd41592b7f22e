"""The program that an import starts when a stamp differs. Every installed hook calls `main`."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kernelwright import process
from kernelwright.builder.diagnosis import compile_error
from kernelwright.develop.commands import Command, commands_in
from kernelwright.develop.import_hook import is_new_package
from kernelwright.develop.last_build import Change, LastBuild
from kernelwright.develop.request import Request, lock_of
from kernelwright.develop.sightings import Survey, look_at
from kernelwright.environment import Environment
from kernelwright.errors import BuildError, KernelwrightError
from kernelwright.files import locked, replacing, sha256_of
from kernelwright.launcher.events import Compile
from kernelwright.launcher.journal import Journal
from kernelwright.reporting import notify, reporting_to, say, to_stdout


def main(folder: str, new_package: str = "") -> int:
    """Bring an editable install up to date. The cause of a failure goes to standard output.

    `new_package` is the place of something in the checkout that an import could not find.
    """
    process.end_with_parent()
    try:
        with process.stopping_on_signals(), reporting_to(notify):
            _rebuild(Path(folder), new_package)
    except KeyboardInterrupt:
        to_stdout("The rebuild was interrupted.")
        return 130
    except (KernelwrightError, OSError) as error:
        text = error.report() if isinstance(error, KernelwrightError) else f"error: {error}"
        # It is shown here too, as many packages catch the ImportError and go on without kernels.
        notify(text)
        to_stdout(text.removeprefix("error: "))
        return 1
    return 0


def _rebuild(folder: Path, new_package: str) -> None:
    Request.read(folder, whole=False)  # The lock would bring back a folder that is gone.
    with locked(lock_of(folder)):
        # Only a date may have changed, or another process may have built while we waited.
        request, last = Request.read(folder), LastBuild.read(folder)
        project, env = request.project, request.environment(Environment.current())
        change = last.stamp_if_unchanged(folder, project)
        if new_package and is_new_package(str(folder), new_package):
            change = Change(new_package, needs_script=True)
        if change is None:
            return
        shown = os.path.normpath(change.path).removeprefix(f"{project}/")
        reason = f"{shown} changed" if change.path else "its last build is unfinished or outdated"
        say(f"rebuilding {os.path.basename(project)}, as {reason}")
        if not change.needs_script:
            last = _replay(last, project, env)
            last.write(folder)
            # An edit may have come meanwhile, or a command's output may be an earlier one's input.
            change = last.stamp_if_unchanged(folder, project)
        if change:
            from kernelwright.develop.editable import build_with_script  # It is slow to import.

            build_with_script(request, folder, env)


def _replay(last: LastBuild, project: str, env: Environment) -> LastBuild:
    """Run the commands whose files changed, copy the binaries in place, and return the record."""
    journal = Journal(Path(last.commands[0].shim).parents[1])
    journal.start()

    def run(command: Command) -> None:
        if not command.run(env.variables):
            failures = [event for event in journal.events(Compile) if event.status]
            if not failures:
                raise BuildError(f"{command.shim} did not start.", "Install the project again.")
            raise compile_error(failures[0], project, journal)

    comparison = last.comparison()
    compiles = [command for command in last.commands if command.line.compiles]
    stale = [command for command in compiles if comparison.first_difference(command.files)]
    with ThreadPoolExecutor(last.jobs) as pool:
        list(pool.map(run, stale))
    for command in last.commands:
        if not command.line.compiles and last.comparison().first_difference(command.files):
            run(command)
    survey = Survey([*last.binaries, *(command.output for command in last.commands)])
    again = {command.output: command for command in commands_in(journal, env.variables, survey)}

    written = set(again)
    for binary, origin in last.origins.items():
        is_stale = origin in again or look_at(binary) != last.binaries[binary]
        if is_stale and binary != origin:
            # A new file, as a running process may have the old one mapped.
            with replacing(Path(binary)) as scratch:
                shutil.copy(origin, scratch)
            written.add(binary)
    renewed = {path: sha256_of(path) for path in written.intersection(last.products)}
    return last._replace(
        commands=[again.get(command.output, command) for command in last.commands],
        binaries={path: look_at(path) for path in last.origins},
        products={**last.products, **renewed},
    )
