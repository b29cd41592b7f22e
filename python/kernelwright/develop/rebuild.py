"""The program that an import starts when a time stamp differs."""

from __future__ import annotations

import os
from pathlib import Path

from kernelwright import process
from kernelwright.develop.last_build import LastBuild
from kernelwright.develop.replay import replay
from kernelwright.develop.request import Request, lock_of
from kernelwright.environment import Environment
from kernelwright.errors import KernelwrightError
from kernelwright.files import locked
from kernelwright.reporting import notify, reporting_to, say, to_stdout


def main(folder: str) -> int:
    """Bring an editable install up to date. The cause of a failure goes to standard output."""
    process.end_with_parent()
    try:
        with process.stopping_on_signals(), reporting_to(notify):
            _rebuild(Path(folder))
    except KeyboardInterrupt:
        to_stdout("The rebuild was interrupted.")
        return 130
    except (KernelwrightError, OSError) as error:
        # It is shown here too, as many packages catch the ImportError and go on without kernels.
        notify(f"error: {error}")
        to_stdout(str(error))
        return 1
    return 0


def _rebuild(folder: Path) -> None:
    request = Request.read(folder)
    project = Path(request.project)
    with locked(lock_of(folder)):
        # Only a date may have changed, or another process may have built while we waited.
        last = LastBuild.read(folder)
        change = last.stamp_if_unchanged(folder)
        if change is None:
            return
        shown = os.path.normpath(change.path).removeprefix(f"{project}/")
        reason = f"{shown} changed" if change.path else "its last build did not finish"
        say(f"rebuilding {project.name}, as {reason}")
        if change.needs_script:
            from kernelwright.develop.editable import build_with_script  # It is slow to import.

            env = request.environment(Environment.current())
            last = build_with_script(request, folder, env)
        else:
            last = replay(last, project)
            last.write(folder)
        last.stamp_if_unchanged(folder)
