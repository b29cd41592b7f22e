"""Runs inside the project's own build, and notes what decides which commands that build runs.

Those are the files that the script runs or reads, the folders that it lists, and the paths whose
existence it asks for. It uses only the standard library.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import pathlib
import sys
import tempfile
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from kernelwright.develop import programs
from kernelwright.develop.sightings import Sighting, look_at
from kernelwright.launcher.events import ScriptReads
from kernelwright.launcher.journal import Journal
from kernelwright.launcher.settings import CELL_VARIABLE, Settings

#: What these read goes into the metadata, or is noted in another way.
_PACKAGING = ("setuptools", "distutils", "_distutils_hack", "pkg_resources", "wheel")
_LISTS_FILES_TO_SHIP = "setuptools.command.egg_info"
_IMPORT_SYSTEM = ("importlib", "_frozen_importlib", "_frozen_importlib_external", "zipimport")
#: How the names of setuptools' two temporary folders for an editable build end.
_BUILD_FOLDER_SUFFIXES = (".build-temp", ".build-lib")


def install() -> None:
    if CELL_VARIABLE not in os.environ:
        return
    settings = Settings.read(os.environ[CELL_VARIABLE])
    _keep_build_folders(settings.folder)
    programs.watch(settings, Journal(settings.folder))
    watch = _Watch(settings)
    sys.addaudithook(watch.on_event)
    for owner, names in (
        (os.path, ("exists", "isfile", "isdir")),
        (pathlib.Path, ("exists", "is_file", "is_dir")),
    ):
        for name in names:
            setattr(owner, name, watch.noting_questions(getattr(owner, name)))
    atexit.register(watch.report)


def _keep_build_folders(launcher_folder: str) -> None:
    """Have setuptools build in folders that last, so that one object can be replaced later."""

    class KeptIfForBuild(tempfile.TemporaryDirectory):  # type: ignore[type-arg]
        def __new__(cls, suffix: str | None = None, *args: Any, **kwargs: Any) -> Any:
            if suffix not in _BUILD_FOLDER_SUFFIXES:
                return super().__new__(cls)
            folder = os.path.join(launcher_folder, suffix.lstrip("."))
            os.makedirs(folder, exist_ok=True)
            return contextlib.nullcontext(folder)

    tempfile.TemporaryDirectory = KeptIfForBuild  # type: ignore[assignment, misc]


class _Watch:
    """The sightings of one Python process, each from the first time that it used the path."""

    def __init__(self, settings: Settings) -> None:
        self._journal = Journal(settings.folder)
        installed = (sys.prefix, sys.base_prefix, settings.roots["site-packages"])
        ours = (os.path.dirname(settings.folder), settings.cache_dir)
        volatile = ("/proc", "/sys", "/dev")
        self._left_out = tuple(f"{each}/" for each in (*installed, *ours, *volatile))
        self._seen: dict[str, Sighting] = {}
        self._written: set[str] = set()
        #: Taking a sighting raises events too.
        self._thread = threading.local()

    def on_event(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "exec":
            file = getattr(arguments[0], "co_filename", "<")
            if not file.startswith("<"):
                self._note(file, look_at, whoever_asks=True)
        elif event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR):
            if not isinstance(arguments[0], int):
                self._written.add(_absolute(arguments[0]))
        elif event in ("open", "os.listdir", "os.scandir"):
            self._note(arguments[0] or ".", look_at)

    def noting_questions(self, ask: Callable[..., bool]) -> Callable[..., bool]:
        @functools.wraps(ask)
        def ask_and_note(path: Any, *args: Any, **kwargs: Any) -> bool:
            self._note(path, os.path.exists)
            return ask(path, *args, **kwargs)

        return ask_and_note

    def report(self) -> None:
        seen = {path: each for path, each in self._seen.items() if path not in self._written}
        self._journal.add(ScriptReads(seen))

    def _note(
        self, name: Any, look: Callable[[str], Sighting], *, whoever_asks: bool = False
    ) -> None:
        if getattr(self._thread, "is_looking", False):
            return
        if not isinstance(name, str | bytes | os.PathLike):
            return
        path = _absolute(name)
        is_known = not isinstance(self._seen.get(path, False), bool)
        if is_known or f"{path}/".startswith(self._left_out):
            return
        if whoever_asks or _is_the_projects_doing():
            self._thread.is_looking = True
            try:
                self._seen[path] = look(path)
            except ValueError:
                pass  # No file can have this name.
            finally:
                self._thread.is_looking = False


def _absolute(name: Any) -> str:
    return os.path.join(os.getcwd(), os.fsdecode(name))


def _is_the_projects_doing() -> bool:
    """Whether the present call serves the project's script, rather than imports or packaging."""
    callers = []
    frame: FrameType | None = sys._getframe()
    while frame:
        callers.append(frame.f_globals.get("__name__") or "")
        frame = frame.f_back
    if _LISTS_FILES_TO_SHIP in callers:
        return False
    for module in callers:
        package = module.partition(".")[0]
        if package in _PACKAGING or package in _IMPORT_SYSTEM:
            return False
        if module != __name__ and package not in sys.stdlib_module_names:
            return True
    return False
