"""Note the programs that a build script starts whose inputs can't be known.

Such a program may read any file, so an editable install then watches the whole checkout.
"""

from __future__ import annotations

import os
import re
import shlex
import shutil
import sys
from collections.abc import Mapping
from types import FrameType
from typing import Any

from kernelwright.launcher.events import Untracked
from kernelwright.launcher.journal import Journal
from kernelwright.launcher.settings import CELL_VARIABLE, Settings

#: These only describe the machine.
_DESCRIBING = ("which", "uname", "ldconfig", "lsb_release")
_VERSION_QUESTIONS = (["--version"], ["-V"])
#: With these, git brings in more than the checkout, whose state the cell knows.
_GIT_DOWNLOADS = frozenset(("clone", "fetch", "pull", "ls-remote", "--remote"))
#: Their ninja files run nothing but the shims.
_NINJA_WRITERS = ("torch.utils.cpp_extension", "kernelwright.builder.", "kernelwright.extension.")
_SHELL_SYNTAX = re.compile(r"[|&;<>()$`*?\[\n]")
_DISCARDED_ERRORS = re.compile(r"\s2>\s*(&1|/dev/null)")
#: With one of these options, Python does not load our `sitecustomize`.
_ISOLATING_OPTION = re.compile(r"-[a-zA-Z]*[IES][a-zA-Z]*")
#: The variables that made this process load the hook, before a script could change them.
_HOOK_VARIABLES = {name: os.environ.get(name) for name in ("PYTHONPATH", CELL_VARIABLE)}


def watch(settings: Settings, journal: Journal) -> None:
    """Add an event to the journal for each such program that this process starts."""

    def on_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "os.system":
            program, words, variables = "/bin/sh", ["sh", "-c", arguments[0]], None
        elif event in ("subprocess.Popen", "os.exec", "os.posix_spawn"):
            program, words, variables = arguments[0], arguments[1], arguments[-1]
        else:
            return
        command = _without_shell([os.fsdecode(word) for word in (program, *words[1:])])
        passed = os.environ if variables is None else variables
        decoded = {os.fsdecode(name): os.fsdecode(value) for name, value in passed.items()}
        if not _has_known_inputs(command, decoded, settings):
            journal.add(Untracked(os.path.basename(command[0])))

    sys.addaudithook(on_event)


def _without_shell(command: list[str]) -> list[str]:
    """The command inside `sh -c`, if it is a single plain one."""
    if len(command) != 3 or command[:2] != ["/bin/sh", "-c"]:
        return command
    script = _DISCARDED_ERRORS.sub("", command[2])
    try:
        words = shlex.split(script)
    except ValueError:
        return command
    return words if words and not _SHELL_SYNTAX.search(script) else command


def _has_known_inputs(command: list[str], variables: Mapping[str, str], settings: Settings) -> bool:
    program, *arguments = command
    name = os.path.basename(program)
    if name in _DESCRIBING or arguments in _VERSION_QUESTIONS:
        return True
    if name == "git":
        return _GIT_DOWNLOADS.isdisjoint(arguments)
    if name == "ninja":
        return _starting_module().startswith(_NINJA_WRITERS)
    found = os.path.realpath(shutil.which(program, path=variables.get("PATH")) or program)
    if found == os.path.realpath(sys.executable):
        return _loads_this_hook(arguments, variables)
    # A shim notes what its compiler reads.
    return os.path.dirname(found) == os.path.realpath(f"{settings.folder}/bin")


def _loads_this_hook(arguments: list[str], variables: Mapping[str, str]) -> bool:
    """Whether a Python that starts so is watched as this one is."""
    if any(map(_ISOLATING_OPTION.fullmatch, arguments)):
        return False
    return all(variables.get(name) == value for name, value in _HOOK_VARIABLES.items())


def _starting_module() -> str:
    """The name of the module that is starting a program, past the helpers that do so for it."""
    frame: FrameType | None = sys._getframe()
    while frame:
        module: str = frame.f_globals.get("__name__", "")
        if module not in (__name__, "subprocess", "contextlib", "kernelwright.process"):
            return module
        frame = frame.f_back
    return ""
