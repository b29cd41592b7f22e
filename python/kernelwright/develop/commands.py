"""The compiles and links of a build, each with what it read and a way to run it again."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from kernelwright import process
from kernelwright.develop.sightings import Sightings, Survey
from kernelwright.launcher.command_line import (
    DEPFILE_OPTIONS,
    FOLDER_OPTIONS,
    Argument,
    CommandLine,
    read_gcc,
    read_nvcc,
)
from kernelwright.launcher.dependency_files import prerequisites_in
from kernelwright.launcher.events import Invocation
from kernelwright.launcher.journal import Journal
from kernelwright.launcher.settings import COMPILER_VARIABLES
from kernelwright.ownership import scratch_folder
from kernelwright.stamps import UNSETTLED

_SHIM_OF_TOOL = {"cc": "gcc", "cxx": "g++"}
_INCLUDE_VARIABLES = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")


class Command(NamedTuple):
    """One call of a shim."""

    shim: str
    words: list[str]
    folder: str
    #: Its values of the variables that compilers read.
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

    @property
    def host_line(self) -> CommandLine:
        """The arguments as GCC would get them, without nvcc's lists and its -Xcompiler."""
        if not self.shim.endswith("/nvcc"):
            return self.line
        arguments = []
        for each in self.line.without(["-Xcompiler"]):
            is_list = "," in each.value and each.name != "-D"
            parts = [Argument.of(each.name, part) for part in each.value.split(",")]
            arguments += parts if is_list else [each]
        handed_on = re.findall(r"""[^,\s"']+""", " ".join(self.line.values("-Xcompiler")))
        return CommandLine([*arguments, *read_gcc(handed_on)])

    def run(self, build_variables: Mapping[str, str], words: list[str] | None = None) -> bool:
        """Run it, or its compiler with other `words`. Return whether that worked."""
        others = [name for name in build_variables if not re.fullmatch(COMPILER_VARIABLES, name)]
        variables = {name: build_variables[name] for name in others} | self.variables
        command = [self.shim, *(words or self.words)]
        return not process.capture(command, env=variables, cwd=self.folder, check=False).status


def commands_in(journal: Journal, variables: Mapping[str, str], survey: Survey) -> list[Command]:
    """Return the last successful command for each output, in the order in which they ended."""
    last: dict[str, Invocation] = {}
    for event in journal.events(Invocation):
        last.pop(event.output, None)
        if not event.status:
            last[event.output] = event
    commands = []
    for output, event in last.items():
        shim = str(journal.folder.parent / "bin" / _SHIM_OF_TOOL.get(event.tool, event.tool))
        command = Command(
            shim, event.words, event.folder, event.variables, output, {}, event.knows_inputs
        )
        # A list without folders would not show a new header that shadows another.
        has_places = not command.sources or any(map(os.path.isdir, event.inputs))
        is_listed = event.knows_inputs and has_places
        unlisted = [] if is_listed else _unlisted_inputs(command, journal, variables)
        paths = sorted({*event.inputs, *(unlisted or ()), output})
        files = survey.as_used_since(paths, event.started_ns)
        if unlisted is None and all(map(os.path.exists, command.sources)):
            files[command.sources[0]] = UNSETTLED  # So it runs at every import.
        commands.append(command._replace(files=files))
    return commands


def _unlisted_inputs(
    command: Command, journal: Journal, variables: Mapping[str, str]
) -> list[str] | None:
    """Return what a command depends on that the launcher ran without looking into it.

    That includes the places where a new header or library would be found first. Return None if the
    preprocessor can't list the headers.
    """
    rest = command.line.without(["", "-c", "-dc", "-dw", "-o", *DEPFILE_OPTIONS])
    paths = []
    with scratch_folder(journal.folder.parent, "headers-") as folder:
        rule = folder / "rule"
        for source in command.line.sources:
            if not command.run(variables, [*rest.words, "-M", "-MF", str(rule), source]):
                return None
            paths += prerequisites_in(rule)

    line = command.host_line
    searched = line.values(*FOLDER_OPTIONS)
    for name in _INCLUDE_VARIABLES:
        searched += filter(None, command.variables.get(name, "").split(":"))
    searched += [os.path.dirname(source) for source in command.sources]
    # A header may have been named with any tail of its folder's path, as in <sys/types.h>.
    holders = {Path(header).parent for header in paths}
    tails = {Path(*each.parts[start:]) for each in holders for start in range(len(each.parts))}
    rivals = [Path(command.folder, folder, tail) for folder in searched for tail in tails]
    paths += [*searched, *map(str, holders), *map(str, filter(Path.is_dir, rivals))]

    for folder_name in line.values("-L") + command.variables.get("LIBRARY_PATH", "").split(":"):
        for name in line.values("-l"):
            paths += [os.path.join(folder_name, f"lib{name}{end}") for end in (".so", ".a")]
    return [os.path.join(command.folder, each) for each in (*paths, *_files_named_by(command))]


def _files_named_by(command: Command) -> list[str]:
    """Return the files that a command's options name, also in a response file."""
    words = list(command.words)
    for name in re.findall(r"(?:^|[\0,])@([^\0,]+)", "\0".join(words)):
        if (file := Path(command.folder, name)).is_file():
            words += file.read_text(errors="replace").split()
    parts = [part for word in words for part in re.split("[,=@\"']", word)]
    return [part for part in parts if os.path.isfile(os.path.join(command.folder, part))]
