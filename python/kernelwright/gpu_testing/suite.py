"""Run pytest in the project's folder, against one wheel that is installed apart from it."""

import importlib.metadata
import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from kernelwright import process
from kernelwright.devices import Device
from kernelwright.environment import Environment
from kernelwright.files import read_json, write_atomically, write_json
from kernelwright.gpu_testing.wheels import CombinedBuild
from kernelwright.reporting import say
from kernelwright.toolchain.python import Python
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
# find_packages() often ships these by accident, and pytest has to take them from the checkout.
_SUITE_NAMES = {"test", "tests", "conftest"}
_MISSING_MODULE = re.compile(r"ModuleNotFoundError: No module named '([\w.]+)'")


class Verdict(NamedTuple):
    counts: dict[str, int]
    #: None if the wheel passed.
    problem: str | None
    #: The version of torch that the tests ran under.
    torch: str | None = None
    #: Modules that the tests could not import, other than the wheel's own.
    missing: Sequence[str] = ()


class Suite(NamedTuple):
    project: Path
    arguments: Sequence[str]
    #: With None, the tests see no GPU, and those that are marked for one are skipped.
    device: Device | None
    env: Environment

    def run(self, wheel: Description, python: Python) -> Verdict:
        missing: set[str] = set()

        def show(line: str) -> None:
            missing.update(_MISSING_MODULE.findall(line))
            say(line)

        with tempfile.TemporaryDirectory(prefix="kernelwright-test-") as name:
            scratch = Path(name).resolve()
            site, report_file = scratch / "lib/python/site-packages", scratch / "report.json"
            # The witness appears when any process imports a package from the wheel.
            plugins, witness = scratch / "plugins", scratch / "imported"
            with open_wheel(wheel.path) as archive:
                archive.install(site)
            packages = packages_in(site)
            link_required(wheel, site, python.import_dirs, scratch)
            _write_console_scripts(site, scratch / "bin", python.python)
            pins = {"folder": str(site), "packages": packages, "witness": str(witness)}
            write_json(plugins / "pins.json", pins)
            # These are the long spellings, as the suite may have options under the short ones.
            options = [*self._gpu_options(), f"--kernelwright-gpu-report={report_file}"]
            options += [f"--kernelwright-from-wheel={package}={site}" for package in packages]
            for plugin, source in _PLUGINS.items():
                shutil.copyfile(source, plugins / f"{plugin}.py")
                options += ["-p", plugin]
            programs = [scratch / "bin", python.python.parent]
            variables = self._variables(wheel, [plugins, site], programs)
            command = [str(python.python), "-m", "pytest", *options, *self.arguments]
            status = process.stream(command, show, env=variables, cwd=self.project)
            report = read_json(report_file)
            unused = [] if witness.exists() else packages
        own = tuple(f"{package}." for package in packages)
        others = sorted(name for name in missing if not f"{name}.".startswith(own))
        torch = python.torch.version if python.torch else None
        if report is None:
            problem = f"pytest ended with status {status} before it could report"
            return Verdict({}, problem, torch, others)
        verdict = self._problem(status, report["counts"], report["problems"], unused)
        return Verdict(report["counts"], verdict, torch, others)

    def _gpu_options(self) -> list[str]:
        if self.device is None:
            return ["--kernelwright-skip-gpu"]
        return [
            "--kernelwright-require-gpu",
            "--kernelwright-gpu-unmarked",
            f"--kernelwright-gpu-capability={Release(*self.device.capability)}",
        ]

    def _variables(
        self, wheel: Description, modules: list[Path], programs: list[Path]
    ) -> dict[str, str]:
        """Return the tests' variables, with these folders first on the two search paths."""
        variables = {**self.env.variables, "PYTHONUNBUFFERED": "1"}
        for name, folders, usual in (("PYTHONPATH", modules, ""), ("PATH", programs, os.defpath)):
            entries = [*map(str, folders), self.env.get(name) or usual]
            variables[name] = os.pathsep.join(filter(None, entries))
        if self.device is None:
            variables["CUDA_VISIBLE_DEVICES"] = ""
        if isinstance(wheel, CombinedBuild) and wheel.record:
            # A build for the CPU is tested under the torch that built it, which has CUDA.
            variables["KERNELWRIGHT_CPU_BUILD"] = str(int(wheel.record.backend == "cpu"))
        return variables

    def _problem(
        self, status: int, counts: dict[str, int], problems: list[str], unused: list[str]
    ) -> str | None:
        if counts["failed"]:
            return f"{counts['failed']} of the tests failed"
        if status not in (0, _NO_TESTS_COLLECTED) and not (problems and status == 1):
            return f"pytest ended with status {status}"
        if problems:  # These count even if a conftest has reset the status.
            return "; ".join(problems)
        if self.device and not counts["on_gpu"]:
            return "no GPU test ran"
        if not counts["passed"] and not counts["skipped"]:
            return "pytest found no tests"
        if unused and counts["passed"]:
            return f"the tests imported nothing from the wheel, which holds {', '.join(unused)}"
        return None


def _write_console_scripts(site: Path, folder: Path, python: Path) -> None:
    """Write the commands that an installer would, so that tests don't run those of another copy."""
    for installed in importlib.metadata.distributions(path=[str(site)]):
        for script in installed.entry_points.select(group="console_scripts"):
            function = f"pkgutil.resolve_name('{script.module}:{script.attr}')"
            code = f"import pkgutil, sys; del sys.path[0], sys.argv[0]; sys.exit({function}())"
            text = f'#!/bin/sh\nexec {shlex.join([str(python), "-c", code])} "$0" "$@"\n'
            write_atomically(folder / Path(script.name).name, text, executable=True)


def link_required(
    wheel: Description, site: Path, import_path: Sequence[Path], scratch: Path
) -> None:
    """Let the run paths of an unpacked wheel reach the libraries of its requirements.

    Links are made only below `scratch`. They add no Python file, so they shadow no package.
    """
    for library in wheel.record.required_libraries if wheel.record else ():
        installed = (Path(folder, library.path) for folder in import_path)
        source = next(filter(Path.is_file, installed), None)
        place = (site / library.path).parent.resolve()
        if source is None or not place.is_relative_to(scratch):
            continue
        # It finds the libraries beside it through the folder that it was loaded from.
        place.mkdir(parents=True, exist_ok=True)
        for sibling in {source, *source.parent.glob("lib*.so*")}:
            if not (place / sibling.name).exists():
                (place / sibling.name).symlink_to(sibling)


def packages_in(site: Path) -> list[str]:
    """List the outermost packages and modules. A namespace package is shared, so it is entered."""
    found = set()
    for file in site.rglob("*"):
        if file.suffix not in (".py", ".so"):
            continue
        path = PurePosixPath(file.relative_to(site))
        regular = [each for each in path.parents[:-1] if (site / each / "__init__.py").exists()]
        parts = regular[-1].parts if regular else (*path.parent.parts, path.name.split(".")[0])
        if all(part.isidentifier() for part in parts) and parts[0] not in _SUITE_NAMES:
            found.add(".".join(parts))
    return sorted(found)
