"""Runs pytest in the project's folder, against one wheel that is installed apart from it."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kernelwright import process
from kernelwright.devices import Device
from kernelwright.files import read_json, write_json
from kernelwright.gpu_testing.suite_python import Interpreter
from kernelwright.gpu_testing.wheels import CombinedBuild, link_required, packages_in
from kernelwright.reporting import say
from kernelwright.versions import Release
from kernelwright.wheel.archive import open_wheel
from kernelwright.wheel.description import Description

# Our plugin goes in under a name of its own, since the wheel may hold another kernelwright or none.
_PLUGINS = {
    "sitecustomize": Path(__file__).with_name("pin_imports.py"),
    "kernelwright_gpu_plugin": Path(__file__).parent.with_name("pytest_plugin.py"),
}
#: pytest also ends so when every module skips itself as it is imported.
_NO_TESTS_COLLECTED = 5


class Verdict(NamedTuple):
    counts: dict[str, int]
    #: None if the wheel passed.
    problem: str | None


class Suite(NamedTuple):
    project: Path
    arguments: Sequence[str]
    #: With None, the tests see no GPU, and those that are marked for one are skipped.
    device: Device | None

    def run(self, wheel: Description, interpreter: Interpreter) -> Verdict:
        with tempfile.TemporaryDirectory(prefix="kernelwright-test-") as name:
            scratch = _Scratch(Path(name).resolve())
            with open_wheel(wheel.path) as archive:
                archive.install(scratch.site)
            packages = packages_in(scratch.site)
            link_required(wheel, scratch.site, interpreter.import_path, scratch.folder)
            scratch.inject_plugins(packages)
            status = process.stream(
                [interpreter.python, "-m", "pytest", *self._options(scratch, packages)],
                say,
                env=scratch.variables_for(interpreter) | self._switches(wheel),
                cwd=self.project,
            )
            report = read_json(scratch.report)
            unused = [] if scratch.witness.exists() else packages
        if report is None:
            return Verdict({}, f"pytest ended with status {status} before it could report")
        counts = report["counts"]
        return Verdict(counts, self._problem(status, counts, report["problems"], unused))

    def _options(self, scratch: _Scratch, packages: list[str]) -> list[str]:
        # These are the long spellings, as the suite may have options under the short ones.
        return [
            *(word for plugin in _PLUGINS for word in ("-p", plugin)),
            *self._gpu_options(),
            f"--kernelwright-gpu-report={scratch.report}",
            *(f"--kernelwright-from-wheel={package}={scratch.site}" for package in packages),
            *self.arguments,
        ]

    def _gpu_options(self) -> list[str]:
        if self.device is None:
            return ["--kernelwright-skip-gpu"]
        return [
            "--kernelwright-require-gpu",
            "--kernelwright-gpu-unmarked",
            f"--kernelwright-gpu-capability={Release(*self.device.capability)}",
        ]

    def _switches(self, wheel: Description) -> dict[str, str]:
        """Returns the variables that hide the GPUs, and that choose a combined wheel's build."""
        switches = {}
        if self.device is None:
            switches["CUDA_VISIBLE_DEVICES"] = ""
        if isinstance(wheel, CombinedBuild) and wheel.record:
            # A build for the CPU is tested under the torch that built it, which has CUDA.
            switches["KERNELWRIGHT_CPU_BUILD"] = str(int(wheel.record.backend == "cpu"))
        return switches

    def _problem(
        self, status: int, counts: dict[str, int], problems: list[str], unused: list[str]
    ) -> str | None:
        if counts["failed"]:
            return f"{counts['failed']} of the tests failed"
        if problems and status == 1:
            return "; ".join(problems)
        if status not in (0, _NO_TESTS_COLLECTED):
            return f"pytest ended with status {status}"
        if problems:  # a conftest can reset the status
            return "; ".join(problems)
        if self.device and not counts["on_gpu"]:
            return "no GPU test ran"
        if not counts["passed"] and not counts["skipped"]:
            return "pytest found no tests"
        if unused and counts["passed"]:
            return f"the tests imported nothing from the wheel, which holds {', '.join(unused)}"
        return None


class _Scratch:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.site = folder / "lib/python/site-packages"
        self.plugins = folder / "plugins"
        self.report = folder / "report.json"
        #: Appears when any process imports a package from the wheel.
        self.witness = folder / "imported"

    def inject_plugins(self, packages: list[str]) -> None:
        pins = {"folder": str(self.site), "packages": packages, "witness": str(self.witness)}
        write_json(self.plugins / "pins.json", pins)
        for name, source in _PLUGINS.items():
            shutil.copyfile(source, self.plugins / f"{name}.py")

    def variables_for(self, interpreter: Interpreter) -> dict[str, str]:
        env = interpreter.env
        modules = [str(self.plugins), str(self.site), env.get("PYTHONPATH")]
        programs = [str(interpreter.python.parent), env.get("PATH") or os.defpath]
        return {
            **env.variables,
            "PYTHONPATH": os.pathsep.join(filter(None, modules)),
            "PATH": os.pathsep.join(programs),
            "PYTHONUNBUFFERED": "1",
        }
