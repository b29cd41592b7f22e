"""Runs inside the project's own build, in the cell's Python, from `sitecustomize`.

It uses only the standard library, and patches modules as the project imports them.
"""

import atexit
import errno
import gc
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import FrameType, ModuleType
from typing import Any

from kernelwright.errors import ERROR_EVENT
from kernelwright.launcher.events import ScriptError, UnsetVariables
from kernelwright.launcher.journal import Journal
from kernelwright.launcher.settings import CELL_VARIABLE, EMULATOR_VARIABLE, Settings, hold
from kernelwright.pipeline.hook import pretend_gpu, setuptools_compiler

#: `os.getenv` and `os.environ.get` pass through these on their way to the variable.
_GO_BETWEENS = ("os", "collections.abc", "_collections_abc")


def install() -> None:
    if CELL_VARIABLE not in os.environ:
        return
    hold(os.environ[CELL_VARIABLE])
    settings = Settings.read(os.environ[CELL_VARIABLE])
    journal = Journal(settings.folder)
    atexit.register(gc.freeze)  # Collecting torch's objects at exit would take most of a second.
    _note_unset_variables(settings, journal)

    def note_our_error(event: str, arguments: tuple[Any, ...]) -> None:
        if event == ERROR_EVENT:
            (error,) = arguments
            journal.add(ScriptError(error.message, error.advice, error.exit_status, error.code))

    sys.addaudithook(note_our_error)
    patches = {
        "torch.utils.cpp_extension": lambda torch: setuptools_compiler.patch_torch(torch, settings),
        "setuptools": lambda _: setuptools_compiler.patch(settings, journal),
    }
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":  # The cell hides the real devices.
        patches["torch"] = lambda torch: pretend_gpu.pretend(torch, settings, journal)
    if EMULATOR_VARIABLE in os.environ:
        _emulate_foreign_programs(os.environ[EMULATOR_VARIABLE])
    sys.meta_path.insert(0, _AfterImport(patches))


class _AfterImport:
    def __init__(self, patches: dict[str, Callable[[ModuleType], None]]) -> None:
        self._patches = patches

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in self._patches else None
        if spec and spec.loader:
            loader: Any = spec.loader
            run = loader.exec_module

            def run_and_patch(module: ModuleType) -> None:
                # Collecting would take a fifth of the time to import torch.
                was_collecting = gc.isenabled()
                gc.disable()
                try:
                    run(module)
                finally:
                    if was_collecting:
                        gc.freeze()
                        gc.enable()
                self._patches[name](module)

            loader.exec_module = run_and_patch
        return spec


def _emulate_foreign_programs(emulator: str) -> None:
    """Let a script, or meson, run the programs that it has compiled for the target."""
    import subprocess

    kind: Any = subprocess.Popen
    start = kind.__init__

    def start_or_emulate(self: object, args: Any, *more: Any, **options: Any) -> None:
        try:
            start(self, args, *more, **options)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            vars(self).clear()
            words = [args] if isinstance(args, str | bytes | os.PathLike) else args
            start(self, [emulator, *words], *more, **options)

    kind.__init__ = start_or_emulate


def _note_unset_variables(settings: Settings, journal: Journal) -> None:
    """Note the variables that the build script asks for, as one may be the switch it needs."""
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
