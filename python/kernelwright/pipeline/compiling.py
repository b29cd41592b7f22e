"""Run the project's own build, and refuse a result that didn't come about as it should."""

import collections
import contextlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from kernelwright.binary.elf import code_fingerprint
from kernelwright.binary.tables import DamagedBinaryError
from kernelwright.builder.diagnosis import (
    build_system_error,
    compile_error,
    script_error,
    was_printed,
)
from kernelwright.config import Config
from kernelwright.errors import BuildError, InputError, KernelwrightError, WrongWheelError
from kernelwright.launcher.events import Compile, Link, ScriptError
from kernelwright.launcher.journal import Journal
from kernelwright.pipeline.status import CellLog, SourceCounter, repeating
from kernelwright.pipeline.workspace import Workspace
from kernelwright.project.checkout.git import submodule_notes
from kernelwright.project.checkout.snapshot import Snapshot
from kernelwright.wheel.contents import read_contents
from kernelwright.wheel.libraries import matches

_PROGRESS_SECONDS = 0.5
#: The compiles that run beside a failed one may print many warnings after its error.
_KEPT_LINES = 50_000


def build_wheel(space: Workspace, config: Config, snapshot: Snapshot, log: CellLog) -> Path:
    """Run the project's build backend in the cell, and return the wheel that it wrote."""
    own_files = {str(space.top / name) for name in (*snapshot.files, *snapshot.ignored)}
    phase = "comparing" if space.settings.self_check else "compiling"
    cores = space.settings.cores
    counter = SourceCounter(space.journal, space.project, own_files, log, phase, cores)
    output: collections.deque[str] = collections.deque(maxlen=_KEPT_LINES)

    def on_line(line: str) -> None:
        output.append(line)
        counter.read_output(line)
        log.detail(line)

    log.progress.enter("setting up")
    with repeating(counter.update, _PROGRESS_SECONDS):
        wheel = space.call_backend("wheel", config.config_settings, on_line)
    counter.update()
    return require_success(wheel, output, own_files.__contains__, space)


def require_success(
    built: Path | None, output: Sequence[str], is_own: Callable[[str], bool], space: Workspace
) -> Path:
    """Return what was built, or raise why nothing was or why a source that `is_own` failed."""
    # A failure doesn't count if the project repeated the compile with success.
    last = {(*each.sources, each.output): each for each in space.journal.events(Compile)}
    failures = [event for event in last.values() if event.status]
    of_project = [
        each for each in failures if any(map(is_own, map(os.path.normpath, each.sources)))
    ]
    if built is None:
        cause = _cause(output, failures, of_project, space)
        # An empty submodule may explain any absent file, but other failures have to name it.
        evidence = {
            **dict.fromkeys(("missing-header", "missing-source")),
            **dict.fromkeys(("script-failed", "configure-failed"), cause.message),
            "header-not-searched": " ".join(line for line in output if "-I" in line),
        }
        if notes := submodule_notes(space.project, evidence.get(cause.code, "")):
            raise BuildError(cause.message, notes[0], code=cause.code)
        raise cause
    if of_project:
        error = compile_error(of_project[0], str(space.project), space.journal)
        message = f"setup.py went on although {error.message}"
        raise WrongWheelError(message, error.advice, code="swallowed-error")
    return built


def require_compiled_here(wheel: Path, journal: Journal, config: Config) -> None:
    """Refuse a wheel with a binary that this build did not link, unless `prebuilt` lists it."""
    linked = set()
    for event in journal.events(Link):
        with contextlib.suppress(DamagedBinaryError):
            linked.add(code_fingerprint(Path(event.copy)))
    with read_contents(wheel) as contents:
        foreign = [
            member
            for member, elf in contents.binaries.items()
            if not matches(member, config.prebuilt) and code_fingerprint(elf.path) not in linked
        ]
    if foreign:
        raise WrongWheelError(
            f"{', '.join(foreign)} did not come from this build's compilers.",
            "If setup.py downloads a prebuilt wheel, set its switch (often <NAME>_FORCE_BUILD) "
            "under `env`. If the file is left over from another build, remove it. If it is "
            "meant to ship as it is, list it under `prebuilt`.",
            code="foreign-binary",
        )


def _cause(
    output: Sequence[str], failures: list[Compile], of_project: list[Compile], space: Workspace
) -> KernelwrightError:
    """Return the error that stopped a build. `of_project` are the failures of its own sources.

    Build systems try the compiler with commands that may fail, and keep their messages to
    themselves. So a failure counts above all if the build printed it.
    """
    project, journal = str(space.project), space.journal
    for failure in [*of_project, *failures]:
        if was_printed(failure, output):
            return compile_error(failure, project, journal)
    if error := build_system_error(output, project):
        return error
    if of_project:
        return compile_error(of_project[0], project, journal)
    if ours := journal.events(ScriptError):
        kind = InputError if ours[-1].status == InputError.exit_status else BuildError
        return kind(ours[-1].message, ours[-1].advice, code=ours[-1].code)
    return script_error(output, project)
