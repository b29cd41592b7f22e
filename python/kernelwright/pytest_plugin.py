"""The `gpu` marker, and checks that a green run really tested a wheel on a GPU.

This loads in every pytest run, and does nothing in projects that don't use kernelwright. test-gpu
copies it alone into environments that lack kernelwright, so at the top it imports only pytest and
the standard library.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import json
import os
import re
import sys
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

_CAPABILITY = re.compile(r"(\d+)\.(\d)([af]?)")
#: Names the running checks, and the attribute that carries their data from xdist's workers.
_KEY = "kernelwright_gpu"
_MARKER = 'gpu(capability=None): needs a GPU: "9.0" or newer, "9.0a" exactly, or the "10.0f" family'
_ENTRY_POINT = "kernelwright"
_PROJECT_FILES = ("pyproject.toml", "setup.py")
#: A project uses kernelwright if one of these names it.
_TELLING_FILES = (*_PROJECT_FILES, "noxfile.py", "dist/manifest.json")
_OPTIONS: dict[str, dict[str, Any]] = {
    "require-gpu": {"action": "store_true", "help": "fail with no GPU, or if no GPU test ran"},
    "skip-gpu": {"action": "store_true", "help": "skip the GPU tests, even if there is a GPU"},
    "gpu-unmarked": {
        "action": "store_true",
        "help": "if the suite has no gpu marker, take all of it for GPU tests",
    },
    "from-wheel": {
        "action": "append",
        "metavar": "PACKAGE=DIR",
        "help": "fail if PACKAGE is imported from anywhere but DIR, where its wheel is installed",
    },
    "gpu-capability": {"metavar": "X.Y", "help": "the GPU's capability, to save asking the driver"},
    "gpu-report": {"metavar": "FILE", "help": "write the test counts here, as JSON"},
}


def pytest_addoption(parser: pytest.Parser, pluginmanager: pytest.PytestPluginManager) -> None:
    # When a conftest file loads this plugin, the hook below has been called already.
    if any(name.endswith("conftest.py") for name, _ in pluginmanager.list_name_plugin()):
        _switch_on(parser, pluginmanager)


@pytest.hookimpl(hookwrapper=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Iterator[None]:
    """Switch the plugin on where it is wanted, once the suite has declared its own options."""
    is_wanted = _was_named(early_config) or _is_our_project(early_config)
    if is_wanted:
        _hide_option_values(early_config, args)
    yield
    typed = {word.partition("=")[0] for word in args}
    ours = {flag for name in _OPTIONS for flag in _free_flags(name, parser)}
    if is_wanted or typed & ours:
        _switch_on(parser, early_config.pluginmanager)


def _was_named(config: pytest.Config) -> bool:
    """Whether the plugin was asked for, and not loaded merely because it is installed."""
    by_entry_point = config.pluginmanager.get_plugin(_ENTRY_POINT) is sys.modules[__name__]
    return not by_entry_point or _ENTRY_POINT in config.known_args_namespace.plugins


def _is_our_project(config: pytest.Config) -> bool:
    """Whether the nearest project around the tests uses kernelwright."""
    for folder in (config.rootpath, *config.rootpath.parents):
        if os.path.isfile(folder / "kernelwright.toml"):
            return True
        for name in _TELLING_FILES:
            with contextlib.suppress(OSError):
                if b"kernelwright" in (folder / name).read_bytes():
                    return True
        if any(os.path.isfile(folder / name) for name in _PROJECT_FILES):
            break
    return False


def _hide_option_values(config: pytest.Config, args: list[str]) -> None:
    """Keep pytest from taking the FILE of `--gpu-report FILE` for a place to find tests in."""
    paths = config.known_args_namespace.file_or_dir
    for flag, value in itertools.pairwise(args):
        name = flag.removeprefix("--").removeprefix("kernelwright-")
        if flag.startswith("--") and "metavar" in _OPTIONS.get(name, {}) and value in paths:
            paths.remove(value)


def _free_flags(name: str, parser: pytest.Parser) -> list[str]:
    """Return the flags for one of our options. A suite that has the short one keeps it."""
    # pytest has no public way to list the options that exist.
    options = [each for group in (parser._anonymous, *parser._groups) for each in group.options]
    dest = name.replace("-", "_")
    if any(f"--{name}" in each.names() or each.dest == dest for each in options):
        return [f"--kernelwright-{name}"]
    return [f"--{name}", f"--kernelwright-{name}"]


def _switch_on(parser: pytest.Parser, plugins: pytest.PytestPluginManager) -> None:
    if plugins.has_plugin(_KEY):  # The copy and the entry point are both loaded; the first serves.
        return
    group = parser.getgroup("kernelwright", "GPU tests")
    dests = {}
    for name, settings in _OPTIONS.items():
        flags = _free_flags(name, parser)
        dests[name] = flags[0].removeprefix("--").replace("-", "_")
        group.addoption(*flags, dest=dests[name], **settings)
    plugins.register(_GpuChecks(dests), _KEY)


class _GpuChecks:
    def __init__(self, dests: dict[str, str]) -> None:
        self.dests = dests
        self.suite_has_markers = False
        self.outcomes: dict[str, str] = {}
        self.ran_on_gpu: set[str] = set()
        self.skipped_gpu_tests: set[str] = set()
        self.strays: dict[str, str] = {}

    def option(self, name: str) -> Any:
        return self.config.getoption(self.dests[name], None)

    def pytest_configure(self, config: pytest.Config) -> None:
        self.config = config
        self.wheel_folders = dict(map(_package_and_folder, self.option("from-wheel") or ()))
        config.addinivalue_line("markers", _MARKER)

    @functools.cached_property
    def suite_declares_marker(self) -> bool:
        lines = self.config.getini("markers")
        return any(re.match(r"gpu\s*([(:]|$)", line) for line in lines if line != _MARKER)

    @functools.cached_property
    def device(self) -> tuple[int, int] | str:
        """The capability of the first visible GPU, or why there is none."""
        if self.option("skip-gpu"):
            return "no GPU in this run"
        if self.option("gpu-capability"):
            return _capability(self.option("gpu-capability"), "--gpu-capability")[0]
        from kernelwright.devices import find_gpus
        from kernelwright.environment import Environment

        gpus = find_gpus(Environment.current())
        return gpus.devices[0].capability if gpus.devices else f"no GPU: {gpus.why_none}"

    @property
    def all_are_gpu_tests(self) -> bool:
        return self.option("gpu-unmarked") and not self.suite_has_markers

    @property
    def requires_gpu(self) -> bool:
        return self.option("require-gpu") and not self.config.option.collectonly

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        if self.requires_gpu and isinstance(self.device, str):
            pytest.exit(f"--require-gpu, but there is {self.device}", pytest.ExitCode.TESTS_FAILED)

    @pytest.hookimpl(tryfirst=True)
    def pytest_pycollect_makemodule(self, module_path: Path) -> None:
        # A module that skips itself on import yields no tests whose markers we could see.
        if self.all_are_gpu_tests and re.search(rb"\bmark\.gpu\b", module_path.read_bytes()):
            self.suite_has_markers = True

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        if item.get_closest_marker("gpu"):
            self.suite_has_markers = True

    @pytest.hookimpl(hookwrapper=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> Iterator[None]:
        yield  # to conftest files that add markers, and to deselection
        if any(item.get_closest_marker("gpu") for item in items):
            self.suite_has_markers = True
        if self.all_are_gpu_tests:
            for item in items:
                item.add_marker("gpu")

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        for marker in item.iter_markers("gpu"):
            wanted = marker.args[0] if marker.args else marker.kwargs.get("capability")
            is_capability = isinstance(wanted, str) and _CAPABILITY.fullmatch(wanted)
            if self.suite_declares_marker and not is_capability:
                wanted = None  # It means something of the suite's own, such as a number of GPUs.
            if reason := _why_not(wanted, self.device):
                item.add_marker(pytest.mark.skip(reason=reason))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, None]:
        report = (yield).get_result()
        if item.get_closest_marker("gpu") and not (self.all_are_gpu_tests and _torch_is_idle()):
            setattr(report, _KEY, True)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.outcomes[report.nodeid] = report.outcome

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        decides = report.when == "call" or not report.passed
        if decides and self.outcomes.get(report.nodeid) != "failed":
            self.outcomes[report.nodeid] = report.outcome
        if report.when == "call" and not report.skipped and getattr(report, _KEY, False):
            self.ran_on_gpu.add(report.nodeid)
        if report.skipped and getattr(report, _KEY, False):
            self.skipped_gpu_tests.add(report.nodeid)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self.strays.update(getattr(node, "workeroutput", {}).get(_KEY, {}))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self.strays.update(_stray_modules(self.wheel_folders))
        if hasattr(self.config, "workeroutput"):
            self.config.workeroutput[_KEY] = self.strays
            return
        green = (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
        if self.problems() and session.exitstatus in green:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        if self.option("gpu-report"):
            self.write_report(Path(self.config.invocation_params.dir, self.option("gpu-report")))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        for problem in self.problems():
            terminalreporter.write_line(f"FAILED: {problem}", red=True, bold=True)

    def problems(self) -> list[str]:
        found = [
            f"{name} was imported from {file}, not from the wheel in {self.wheel_folders[name]}"
            for name, file in sorted(self.strays.items())
        ]
        if self.requires_gpu and not self.ran_on_gpu:
            found.append("no GPU test ran: each was skipped or deselected, or there is none")
        return found

    def write_report(self, path: Path) -> None:
        tally = collections.Counter(self.outcomes.values())
        counts = {outcome: tally[outcome] for outcome in ("passed", "failed", "skipped")}
        counts["on_gpu"] = len(self.ran_on_gpu)
        if self.option("skip-gpu"):
            counts["gpu_skipped"] = len(self.skipped_gpu_tests)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"format": 1, "counts": counts, "problems": self.problems()}))


def _capability(text: object, origin: str) -> tuple[tuple[int, int], str]:
    found = _CAPABILITY.fullmatch(text) if isinstance(text, str) else None
    if not found:
        raise pytest.UsageError(
            f'{origin}: {text!r} is not a capability. Write it like "8.0", "9.0a" or "10.0f".'
        )
    return (int(found[1]), int(found[2])), found[3]


def _why_not(wanted: object, device: tuple[int, int] | str) -> str | None:
    # Read first, so that a misspelt marker is caught on machines with no GPU too.
    least, suffix = ((0, 0), "") if wanted is None else _capability(wanted, "the gpu marker")
    if isinstance(device, str):
        return device
    fits, wording = {
        "": (device >= least, "{}.{} or newer"),
        "a": (device == least, "exactly {}.{}"),
        "f": (device >= least and device[0] == least[0], "{0}.{1} or a newer {0}.x"),
    }[suffix]
    if fits:
        return None
    return f"needs a GPU of capability {wording.format(*least)}, not {device[0]}.{device[1]}"


def _torch_is_idle() -> bool:
    """Whether torch is loaded but has not touched a GPU, as when only CPU tests have run."""
    cuda = sys.modules.get("torch.cuda")
    return cuda is not None and not cuda.is_initialized()


def _package_and_folder(text: str) -> tuple[str, Path]:
    package, _, folder = text.partition("=")
    if not package or not folder:
        raise pytest.UsageError(f"--from-wheel: {text!r} is not of the form PACKAGE=DIR.")
    return package, Path(folder).resolve()


def _stray_modules(wheel_folders: dict[str, Path]) -> dict[str, str]:
    """Map each package that has a module from outside its wheel to the first such file."""
    strays: dict[str, str] = {}
    for package, folder in wheel_folders.items():
        for name, module in list(sys.modules.items()):
            if not f"{name}.".startswith(f"{package}."):
                continue
            # Lazy modules run code on getattr, and aliases keep the name that they were born with.
            facts = getattr(module, "__dict__", {})
            file = facts.get("__file__") if facts.get("__name__") == name else None
            if file and not Path(file).resolve().is_relative_to(folder):
                strays.setdefault(package, file)
    return strays
