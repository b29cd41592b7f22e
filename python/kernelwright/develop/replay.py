"""Bring the binaries up to date without the build script, by running its commands again."""

from __future__ import annotations

import functools
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from kernelwright.builder.diagnosis import compile_error
from kernelwright.develop.commands import Command, commands_in
from kernelwright.develop.last_build import LastBuild
from kernelwright.develop.sightings import first_difference, look_at
from kernelwright.errors import BuildError
from kernelwright.files import replacing
from kernelwright.launcher.events import Compile
from kernelwright.launcher.journal import Journal
from kernelwright.launcher.settings import CELL_VARIABLE, Settings


def replay(last: LastBuild, project: Path) -> LastBuild:
    """Run the commands whose files changed, copy the binaries in place, and return the record."""
    variables = last.variables
    journal = Journal(Settings.read(variables[CELL_VARIABLE]).folder)
    journal.start()

    def run(command: Command) -> None:
        if not command.run(variables):
            failures = [event for event in journal.events(Compile) if event.status]
            if not failures:
                raise BuildError(f"{command.shim} did not start.", "Install the project again.")
            raise compile_error(failures[0], str(project), journal)

    look = functools.cache(look_at)
    compiles = [command for command in last.commands if command.line.compiles]
    stale = [command for command in compiles if first_difference(command.files, look)]
    with ThreadPoolExecutor(int(variables["MAX_JOBS"])) as pool:
        list(pool.map(run, stale))
    for command in last.commands:
        if not command.line.compiles and first_difference(command.files):
            run(command)
    again = {command.output: command for command in commands_in(journal, variables)}

    for binary, origin in last.origins.items():
        is_stale = origin in again or look_at(binary) != last.binaries[binary]
        if is_stale and binary != origin:
            # A new file, as a running process may have the old one mapped.
            with replacing(Path(binary)) as scratch:
                shutil.copy(origin, scratch)
    commands = [
        command._replace(files=again[command.output].files) if command.output in again else command
        for command in last.commands
    ]
    return last._replace(commands=commands, binaries={path: look_at(path) for path in last.origins})
