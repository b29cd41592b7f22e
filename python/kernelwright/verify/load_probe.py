"""Run by `trial_load` under the wheel's interpreter, so it uses only the standard library.

It waits for a plan, loads each library in a process of its own, and writes what happened.
"""

import contextlib
import ctypes
import gc
import importlib
import importlib.machinery
import importlib.util
import json
import os
import resource
import signal
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

LOADED, REFUSED, LACKS_PACKAGE = 0, 70, 71

_SECONDS_TO_IMPORT, _POLL_SECONDS = 300, 0.02


def main(plan_file: str, results_file: str, *preloaded: str) -> None:
    parent = os.getppid()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    gc.disable()  # Collecting would take a fifth of the time to import torch.
    signal.alarm(_SECONDS_TO_IMPORT)
    for name in preloaded:
        importlib.import_module(name)
    signal.alarm(0)
    while not os.path.exists(plan_file):
        if os.getppid() != parent:
            os._exit(1)
        time.sleep(_POLL_SECONDS)
    plan = json.loads(Path(plan_file).read_bytes())
    if plan is None:  # The build gave no wheel that needs this process.
        os._exit(0)
    site = Path(plan["site"])
    # With these links, $ORIGIN run paths find what they will find once the wheel is installed.
    _link_entries([Path(folder) for folder in sys.path], site)
    for library in Path(sys.prefix, "lib").glob("*.so*"):
        (site.parents[1] / library.name).symlink_to(library)
    sys.path.insert(0, str(site))
    results = []
    for planned in plan["libraries"]:
        absent = [path for path in planned["required"] if not (site / path).exists()]
        results.append({**_in_child(planned, plan["seconds"]), "not_installed": absent})
    Path(results_file).write_text(json.dumps(results))
    os._exit(0)  # torch takes a while to shut down


def _link_entries(sources: list[Path], target: Path) -> None:
    """Link the folders and libraries in `sources` into `target`, merging namespace packages."""
    by_name: dict[str, list[Path]] = {}
    for source in filter(os.path.isdir, sources):
        for entry in source.iterdir():
            if entry.is_dir() or (entry.name.startswith("lib") and ".so" in entry.name):
                by_name.setdefault(entry.name, []).append(entry)
    for name, entries in by_name.items():
        place = target / name
        holders = [place, *entries] if place.exists() else entries
        if len(holders) > 1 and _is_namespace(holders[0]):
            place.mkdir(exist_ok=True)
            _link_entries(entries, place)
        elif not place.exists():
            place.symlink_to(entries[0])


def _is_namespace(folder: Path) -> bool:
    return folder.is_dir() and not (folder / "__init__.py").exists()


def _in_child(library: dict[str, Any], seconds: int) -> dict[str, Any]:
    with tempfile.TemporaryFile() as output:
        child = os.fork()
        if not child:
            try:
                os.dup2(output.fileno(), 1)
                os.dup2(output.fileno(), 2)
                signal.alarm(seconds)
                status = _attempt(library)
                # A library may call exit(0) while it loads, so success is said in words.
                os.write(1, b"\0done")
                os._exit(status)
            finally:
                os._exit(1)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        output.seek(max(output.seek(0, os.SEEK_END) - 4000, 0))
        text, finished, _ = output.read().decode(errors="replace").partition("\0done")
        return {"status": status, "finished": bool(finished), "output": text}


def _attempt(library: dict[str, Any]) -> int:
    try:
        for stub in library["stubs"]:
            ctypes.CDLL(stub)
        for path in library["required"]:
            _import_owner(path)
        ctypes.CDLL(library["path"], os.RTLD_NOW)
        if library["module"]:
            _initialise(library["module"], library["path"])
    except BaseException as error:
        os.write(2, f"{type(error).__name__}: {error}".encode(errors="replace"))
        return LACKS_PACKAGE if _lacks_package(error) else REFUSED
    return LOADED


def _import_owner(library: str) -> None:
    """Import the package that holds a library, which then loads it in its own way."""
    folders = library.split("/")[:-1]
    if folders and all(folder.isidentifier() for folder in folders):
        # A package that can't be imported without a GPU leaves the run path to find its library.
        with contextlib.suppress(Exception):
            importlib.import_module(".".join(folders))


def _initialise(name: str, path: str) -> None:
    """Run PyInit without importing the parent package."""
    loader = importlib.machinery.ExtensionFileLoader(name, path)
    spec = importlib.machinery.ModuleSpec(name, loader, origin=path)
    loader.exec_module(importlib.util.module_from_spec(spec))


def _lacks_package(error: BaseException) -> bool:
    # pybind11 keeps only the text of the first error, and numpy's C API replaces it.
    text = str(error)
    return isinstance(error, ImportError) and (
        "No module named" in text or ("numpy" in text and not importlib.util.find_spec("numpy"))
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
