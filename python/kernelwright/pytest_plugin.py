"""The `gpu` marker, and checks that a green run really tested a wheel on a GPU.

This loads in every pytest run, and test-gpu copies it alone into environments that lack
kernelwright. So at the top it imports only pytest and the standard library.
"""

from __future__ import annotations

import collections
import functools
import json
import re
import sys
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pytest

_CAPABILITY = re.compile(r"(\d+)\.(\d)([af]?)")
#: Names the running checks, and the attribute that carries their data from xdist's workers.
_KEY = "kernelwright_gpu"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("kernelwright", "GPU tests")
    if group.options:  # the copy and the entry point are both loaded; the first one serves
        return
    group.addoption(
        "--require-gpu", action="store_true", help="fail with no GPU, or if no GPU test ran"
    )
    group.addoption(
        "--gpu-unmarked",
        action="store_true",
        help="if the suite has no gpu marker, take all of it for GPU tests",
    )
    group.addoption(
        "--from-wheel",
        action="append",
        default=[],
        metavar="PACKAGE=DIR",
        help="fail if PACKAGE is imported from anywhere but DIR, where its wheel is installed",
    )
    group.addoption(
        "--gpu-capability", metavar="X.Y", help="the GPU's capability, to save asking the driver"
    )
    group.addoption("--gpu-report", metavar="FILE", help="write the test counts here, as JSON")


def pytest_configure(config: pytest.Config) -> None:
    if config.pluginmanager.has_plugin(_KEY):
        return
    config.addinivalue_line(
        "markers",
        'gpu(capability=None): needs a GPU: "9.0" or newer, "9.0a" exactly, or the "10.0f" family',
    )
    config.pluginmanager.register(_GpuChecks(config), _KEY)


class _GpuChecks:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.wheel_folders = dict(map(_package_and_folder, config.option.from_wheel))
        self.suite_has_markers = False
        self.outcomes: dict[str, str] = {}
        self.ran_on_gpu: set[str] = set()
        self.strays: dict[str, str] = {}

    @functools.cached_property
    def device(self) -> tuple[int, int] | str:
        """The capability of the first visible GPU, or why there is none."""
        if self.config.option.gpu_capability:
            return _capability(self.config.option.gpu_capability, "--gpu-capability")[0]
        from kernelwright.devices import find_gpus
        from kernelwright.environment import Environment

        gpus = find_gpus(Environment.current())
        return gpus.devices[0].capability if gpus.devices else f"no GPU: {gpus.why_none}"

    @property
    def all_are_gpu_tests(self) -> bool:
        return self.config.option.gpu_unmarked and not self.suite_has_markers

    @property
    def requires_gpu(self) -> bool:
        return self.config.option.require_gpu and not self.config.option.collectonly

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
            reason = _why_not(wanted, self.device)
            if reason:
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
        if self.config.option.gpu_report:
            self.write_report(
                Path(self.config.invocation_params.dir, self.config.option.gpu_report)
            )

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
    """For each package with a module from outside its wheel, the first such file."""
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
