"""Start a wheel's check of torch when it may first be needed.

kernelwright copies this file into a wheel, and a .pth file calls it at each start of Python. So it
does next to nothing until torch, ctypes or one of the wheel's extensions is imported.
PYTEST_DONT_REWRITE keeps pytest from warning of that early import, if the wheel has a plugin.
"""

import sys


class _Watcher:
    """An import finder that finds nothing."""

    def __init__(self, check: str, modules: set[str]) -> None:
        self._check, self._modules = check, modules

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in self._modules:
            self._modules.discard(name)
            try:
                __import__(self._check).check_on_load()
            except Exception:
                # The wheel was uninstalled, or torch is broken. Neither may fail another import.
                self._modules.clear()


def watch(check: str, extensions: list[str]) -> None:
    """Have the module `check` look at torch before any of the wheel's binaries is loaded."""
    # Python reads the .pth files of a virtual environment twice.
    if any(isinstance(finder, _Watcher) for finder in sys.meta_path):
        return
    watcher = _Watcher(check, {"torch", "ctypes", *extensions})
    sys.meta_path.insert(0, watcher)
    for name in sys.modules.keys() & {"torch", "ctypes"}:
        watcher.find_spec(name)
