"""Choose how a build is shown: live on a terminal, and as plain lines anywhere else."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

from kernelwright.environment import Environment
from kernelwright.pipeline.status import Watch
from kernelwright.reporting import reporting_to


@contextlib.contextmanager
def build_display(env: Environment) -> Iterator[Watch | None]:
    """Show the builds that run in this block. Nothing live is left on the screen after it."""
    # Some CI services give a job a terminal, and then keep every redrawn line in its log.
    can_redraw = sys.stdout.isatty() and env.get("TERM") != "dumb" and not env.get("CI")
    if not can_redraw or env.switch("KERNELWRIGHT_VERBOSE"):
        yield None
        return
    from kernelwright.cli.live_lines import live_lines  # rich is slow to import

    with live_lines() as lines, reporting_to(lines.show):
        yield lines.watch
