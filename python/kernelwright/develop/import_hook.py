"""Brings the binaries of an editable install up to date before they are loaded.

kernelwright copies this file and its stamps module into the environment, where a .pth file calls
`install` at every start of Python. So it imports nothing until the project is asked for.
"""

import _imp
import os
import sys

#: Set for a rebuild and all that it starts, which may import the project in their turn.
REBUILDING = "KERNELWRIGHT_REBUILDING"
#: Two lines of JSON, with the stamp of every input at a time when nothing needed building. The
#: first has what people edit, and the second the headers of torch and the compilers. The hooks that
#: earlier releases installed read it too. True stands for a path that only has to exist.
STAMP_NAME = "stamp"
#: Holds the version of the torch that the binaries are tied to, if they are.
TORCH_NAME = "torch-version"
#: Holds the time at which the script last began to run, and the top-level names that it installed.
PACKAGES_NAME = "packages"


class Rebuilder:
    """An import finder that finds nothing, but first rebuilds what is about to be loaded."""

    def __init__(
        self, folder: str, command: list[str], top_names: list[str], binaries: list[str]
    ) -> None:
        self._folder, self._command, self._top_names = folder, command, set(top_names)
        self._binaries = binaries
        self._file_names = {os.path.basename(each) for each in binaries}
        self._has_checked = self._watches_ctypes = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if name in self._top_names:
            self.refresh()
        elif name == "ctypes":
            self.watch_ctypes()

    def watch_extensions(self) -> None:
        """Rebuild before an extension module is loaded, whether by its name or by its path."""
        real_create = _imp.create_dynamic

        def create_dynamic(spec, *file):  # type: ignore[no-untyped-def]
            self._before_loading(spec.origin)
            return real_create(spec, *file)

        _imp.create_dynamic = create_dynamic

    def watch_ctypes(self) -> None:
        """Rebuild before ctypes opens a binary by its path, as torch.ops.load_library does."""
        if self._watches_ctypes:
            return
        self._watches_ctypes = True
        import _ctypes

        holder = sys.modules.get("ctypes")
        owner, attribute = (holder, "_dlopen") if holder else (_ctypes, "dlopen")
        real_dlopen = getattr(owner, attribute)

        def dlopen(path: "str | None", *mode: int) -> object:
            self._before_loading(path)
            return real_dlopen(path, *mode)

        setattr(owner, attribute, dlopen)

    def refresh(self) -> None:
        if not self._is_fresh():
            self.rebuild()
        self._require_its_torch()
        self._has_checked = True

    def has_binary_in(self, folder: str) -> bool:
        return any(each.startswith(f"{folder}/") for each in self._binaries)

    def _before_loading(self, path: "str | None") -> None:
        name = os.fsdecode(path or "")
        if os.path.islink(name):
            name = os.path.realpath(name)
        if os.path.basename(name) in self._file_names:
            binaries = map(os.path.realpath, self._binaries)
            if name in self._file_names or os.path.realpath(name) in binaries:
                self.refresh()

    def _is_fresh(self) -> bool:
        import json

        from kernelwright.stamps import first_changed

        try:
            with open(os.path.join(self._folder, STAMP_NAME), "rb") as file:
                edited, installed = file.readlines()
            stamps = json.loads(edited) | ({} if self._has_checked else json.loads(installed))
        except (OSError, ValueError):
            return False
        asked_for = {path: stamps.pop(path) for path in list(stamps) if stamps[path] is True}
        return all(map(os.path.exists, asked_for)) and not first_changed(stamps)

    def rebuild(self, *new_package: str) -> None:
        """Run the rebuild, which prints progress to stderr and the cause of a failure to stdout."""
        import importlib
        import subprocess

        if not os.path.exists(self._command[0]):
            raise ImportError(
                f"This editable install is rebuilt by {self._command[0]}, which is gone. "
                "Run `kernelwright install -e` again."
            )
        done = subprocess.run(
            [*self._command, *new_package],
            env={**os.environ, REBUILDING: "1"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            check=False,
        )
        if done.returncode:
            cause = done.stdout.decode(errors="replace").strip()
            raise ImportError(cause or f"The rebuild ended with status {done.returncode}.")
        importlib.invalidate_caches()

    def _require_its_torch(self) -> None:
        """Refuse a torch that a rebuild doesn't see, such as one on this process's PYTHONPATH."""
        with open(os.path.join(self._folder, TORCH_NAME)) as file:
            built_for = file.read()
        running = built_for and _torch_version()
        if running and running != built_for:
            raise ImportError(
                f"This editable install was built for torch {built_for}, and this is torch "
                f"{running}. Run `kernelwright install -e` again, with that torch."
            )


class Packages:
    """The last finder, for the packages that the backend's own finder doesn't know.

    Those were added after this process or the install began, or hold only binaries.
    """

    def __init__(self, rebuilder: Rebuilder, folder: str, homes: list[str]) -> None:
        self._rebuilder, self._folder, self._homes = rebuilder, folder, homes

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        top, stem = name.partition(".")[0], name.replace(".", "/")
        places = [f"{home}/{stem}{suffix}" for home in self._homes for suffix in ("", ".py")]
        place = next(filter(os.path.exists, places), None)
        if place is None or (top != name and not self._rebuilder.has_binary_in(place)):
            return None
        from importlib.machinery import PathFinder

        self._rebuilder.refresh()
        if top == name and is_new_package(self._folder, place):
            self._rebuilder.rebuild(place)
        is_installed = top in _last_packages(self._folder)[1]
        folders = self._homes if top == name else [os.path.dirname(place)]
        return PathFinder.find_spec(name, folders) if is_installed else None


def is_new_package(folder: str, place: str) -> bool:
    """Tell whether a module or folder may be one that the script would install if it ran again."""
    started_ns, names = _last_packages(folder)
    name = os.path.basename(place).removesuffix(".py")
    return name not in (*names, "build") and os.stat(place).st_ctime_ns > started_ns


def _last_packages(folder: str) -> tuple[int, list[str]]:
    with open(os.path.join(folder, PACKAGES_NAME), encoding="utf-8") as file:
        started_ns, *names = file.read().split()
    return int(started_ns), names


def _torch_version() -> str:
    """Return the version of the torch that this process has or would import, if there is one."""
    from importlib.machinery import PathFinder

    spec = getattr(sys.modules.get("torch"), "__spec__", None) or PathFinder.find_spec("torch")
    if not (spec and spec.origin):
        return ""
    try:
        with open(os.path.join(os.path.dirname(spec.origin), "version.py")) as file:
            lines = [line for line in file if line.startswith("__version__")]
    except OSError:
        return ""
    return lines[0].partition("=")[2].strip("'\" \n") if lines else ""


def install(
    folder: str, command: list[str], top_names: list[str], binaries: list[str], homes: list[str]
) -> None:
    # A virtual environment may read its .pth files twice.
    if REBUILDING in os.environ or any(isinstance(each, Rebuilder) for each in sys.meta_path):
        return
    rebuilder = Rebuilder(folder, command, top_names, binaries)
    sys.meta_path.insert(0, rebuilder)
    sys.meta_path.append(Packages(rebuilder, folder, homes))  # type: ignore[arg-type]
    rebuilder.watch_extensions()
    if "ctypes" in sys.modules:
        rebuilder.watch_ctypes()
