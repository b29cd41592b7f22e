"""The compiles and links of a build, each with what it read and a way to run it again."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from kernelwright import process
from kernelwright.develop.sightings import Sightings, as_used_since, look_at
from kernelwright.launcher.command_line import DEPFILE_OPTIONS, CommandLine, read_gcc, read_nvcc
from kernelwright.launcher.dependency_files import prerequisites_in
from kernelwright.launcher.events import Invocation
from kernelwright.launcher.journal import Journal
from kernelwright.ownership import scratch_folder

_SHIM_OF_TOOL = {"cc": "gcc", "cxx": "g++"}


class Command(NamedTuple):
    """One call of a shim."""

    shim: str
    words: list[str]
    folder: str
    #: The variables that it had besides, or unlike, those that the build started with.
    variables: dict[str, str]
    output: str
    #: Its inputs and its output, as they were when it had run.
    files: Sightings
    #: False if it may have read more than `files`.
    knows_inputs: bool

    @property
    def line(self) -> CommandLine:
        return read_nvcc(self.words) if self.shim.endswith("/nvcc") else read_gcc(self.words)

    @property
    def sources(self) -> list[str]:
        return [os.path.normpath(os.path.join(self.folder, each)) for each in self.line.sources]

    def run(self, build_variables: Mapping[str, str], words: list[str] | None = None) -> bool:
        """Run it, or its compiler with other `words`. Returns whether that worked."""
        command = [self.shim, *(words or self.words)]
        variables = {**build_variables, **self.variables}
        return not process.capture(command, env=variables, cwd=self.folder, check=False).status


def commands_in(journal: Journal, build_variables: Mapping[str, str]) -> list[Command]:
    """Return the last successful command for each output, in the order in which they ended."""
    last: dict[str, Invocation] = {}
    for event in journal.events(Invocation):
        last.pop(event.output, None)
        if not event.status:
            last[event.output] = event
    look = functools.cache(look_at)  # Most headers are read by every source.
    commands = []
    for output, event in last.items():
        shim = journal.folder.parent / "bin" / _SHIM_OF_TOOL.get(event.tool, event.tool)
        own_variables = dict(event.variables.items() - build_variables.items())
        command = Command(
            str(shim),
            event.words,
            event.folder,
            own_variables,
            output,
            {},
            event.knows_inputs,
        )
        inputs = list(event.inputs)
        if not command.knows_inputs and command.sources:
            inputs += _headers_of(command, journal, build_variables)
        files = as_used_since(sorted(inputs), event.started_ns, look)
        commands.append(command._replace(files={**files, output: look(output)}))
    return commands


def _headers_of(command: Command, journal: Journal, variables: Mapping[str, str]) -> list[str]:
    """Ask the preprocessor what a command reads that the launcher ran without looking into it."""
    line = command.line.without(["", "-c", "-dc", "-dw", "-o", *DEPFILE_OPTIONS])
    headers = []
    with scratch_folder(journal.folder.parent, "headers-") as folder:
        rule = Path(folder, "rule")
        for source in command.line.sources:
            if command.run(variables, [*line.words, "-M", "-MF", str(rule), source]):
                headers += prerequisites_in(rule)
    return [os.path.join(command.folder, each) for each in headers]
