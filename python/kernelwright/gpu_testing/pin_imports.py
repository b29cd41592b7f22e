"""Make a wheel's packages come from the wheel, whatever is put on sys.path later.

This is never imported under this name. It is copied, as sitecustomize.py, into a folder on the
tests' PYTHONPATH, and so also holds in xdist's workers and in processes that tests start.

PYTEST_DONT_REWRITE, as it is loaded before pytest.
"""

import json
import os
import site
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec

_HERE = os.path.dirname(__file__)


class WheelFinder:
    def __init__(self, folder: str, packages: list[str], witness: str) -> None:
        self.folder = folder
        self.packages = packages
        self.witness = witness

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self.packages:
            return None
        open(self.witness, "a").close()
        return PathFinder.find_spec(name, [os.path.join(self.folder, *name.split(".")[:-1])])


def pytest_addoption() -> None:
    """Move our finder back in front of pytest's import hook. pytest calls this on its plugins."""
    sys.meta_path.sort(key=lambda finder: not isinstance(finder, WheelFinder))


def _run_the_sitecustomize_that_we_hide() -> None:
    spec = PathFinder.find_spec("sitecustomize", [each for each in sys.path if each != _HERE])
    if spec and spec.loader:
        spec.loader.exec_module(module_from_spec(spec))


def _pin() -> None:
    with open(os.path.join(_HERE, "pins.json"), encoding="utf-8") as file:
        finder = WheelFinder(**json.load(file))
    sys.meta_path.insert(0, finder)
    site.addsitedir(finder.folder)  # for the wheel's .pth files


if __name__ == "sitecustomize":
    _run_the_sitecustomize_that_we_hide()
    _pin()
