"""Note the variables that a project's build script asks for, as one may be the switch it needs."""

from __future__ import annotations

import atexit
import os
import sys
from types import FrameType
from typing import Any

from kernelwright.launcher.events import UnsetVariables
from kernelwright.launcher.journal import Journal
from kernelwright.launcher.settings import Settings

#: `os.getenv` and `os.environ.get` pass through these on their way to the variable.
_GO_BETWEENS = ("os", "collections.abc", "_collections_abc")


def watch(settings: Settings, journal: Journal) -> None:
    project = os.path.join(settings.roots["project"], "")
    unset: set[str] = set()
    kind: Any = type(os.environ)
    look_up = kind.__getitem__

    def noting_look_up(environ: object, name: str) -> object:
        try:
            return look_up(environ, name)
        except KeyError:
            if _file_that_asked(sys._getframe(1)).startswith(project):
                unset.add(os.fsdecode(name))
            raise

    def report() -> None:
        if unset:
            journal.add(UnsetVariables(sorted(unset)))

    kind.__getitem__ = noting_look_up
    atexit.register(report)


def _file_that_asked(frame: FrameType) -> str:
    while frame.f_back and frame.f_globals.get("__name__") in _GO_BETWEENS:
        frame = frame.f_back
    # setuptools runs setup.py from a string, so only its globals have the file's name.
    file = frame.f_globals.get("__file__")
    return os.path.abspath(file) if isinstance(file, str) else ""
