"""Run setup.py once for each trial of a plan, up to its call of `setup`, and note its extensions.

This runs in the cell's Python. Each trial is a fork, so that torch is imported only once.
"""

import contextlib
import importlib
import json
import os
import runpy
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

_SECONDS_FOR_EACH = 120


def main() -> None:
    folder, at_once = Path(sys.argv[1]), int(sys.argv[2])
    importlib.import_module("setuptools")
    if b"torch" in Path("setup.py").read_bytes():
        with contextlib.suppress(ImportError):
            importlib.import_module("torch.utils.cpp_extension")
    for number, (name, value) in enumerate(json.loads((folder / "plan.json").read_bytes())):
        if number >= at_once:
            os.wait()
        if not os.fork():
            try:
                _run_script(name, value, folder / f"{number}.json")
            finally:
                os._exit(1)
    with contextlib.suppress(ChildProcessError):
        while True:
            os.wait()


def _run_script(name: str, value: str | None, result: Path) -> None:
    def setup(*, ext_modules: Sequence[Any] | None = None, **others: object) -> NoReturn:
        found = {each.name: list(map(str, each.sources)) for each in ext_modules or ()}
        result.write_text(json.dumps(found))
        os._exit(0)

    signal.alarm(_SECONDS_FOR_EACH)
    sys.argv = ["setup.py", "bdist_wheel"]
    if value is not None:
        os.environ[name] = value
    elif name:
        sys.argv.append(name)
    for module in ("setuptools", "distutils.core"):
        vars(importlib.import_module(module))["setup"] = setup
    runpy.run_path(os.path.abspath("setup.py"), run_name="__main__")
