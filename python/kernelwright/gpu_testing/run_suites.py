"""The steps of test-gpu and test-wheels: choose the wheels, test each, and sum up."""

import functools
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelwright.cell import TorchSource
from kernelwright.compat import cuda_in_label, is_torch
from kernelwright.devices import Device, find_gpus
from kernelwright.environment import Environment
from kernelwright.errors import KernelwrightError, ToolchainError
from kernelwright.files import locked, read_json, sha256_of, write_json
from kernelwright.gpu_testing.suite import Suite, Verdict
from kernelwright.gpu_testing.wheels import (
    find_wheels,
    host_misfit,
    machine_misfit,
    platform_of,
    system_misfit,
    title_of,
)
from kernelwright.ownership import ForeignFilesError
from kernelwright.pipeline.dist import Dist
from kernelwright.project.combined_wheels import CHANNEL
from kernelwright.project.planning import MatrixOverrides, Project, plan_matrix
from kernelwright.provision.home import using_installs
from kernelwright.reporting import say
from kernelwright.toolchain.python import Python, describe
from kernelwright.versions import Release, parse_python
from kernelwright.wheel.description import Description

RESULTS_NAME = "gpu-tests.json"
RESULTS_FORMAT = 1

_Verdicts = dict[Description, Verdict]


@dataclass(frozen=True)
class WheelTests:
    """A project's tests, to be run against each wheel under `folder`."""

    project: Project
    folder: Path
    env: Environment
    #: Whether to use this interpreter, and not one that is provisioned for each wheel.
    system: bool = False
    pytest_arguments: Sequence[str] = ()

    def on_gpu(self, *, required: bool) -> None:
        """Test each wheel that fits the first GPU, and record the results."""
        devices, driver, why_none = find_gpus(self.env)
        if not devices or driver is None:
            if required:
                raise KernelwrightError(
                    f"--require-gpu was given, but there is no GPU: {why_none}.",
                    "Run this on a machine with an NVIDIA GPU; `nvidia-smi` should list it.",
                    code="no-gpu",
                )
            say(f"Skipped the GPU tests: {why_none}.")
            return
        device = devices[0]
        wheels = find_wheels(self.folder)
        digests = {wheel.path: sha256_of(wheel.path) for wheel in wheels}
        misfit_of = functools.partial(machine_misfit, device=device, driver=driver)
        verdicts = self._test_all(wheels, misfit_of, device, f"On {device}, driver {driver}")
        results = [
            {
                "wheel": wheel.path.name,
                "sha256": digests[wheel.path],
                "gpu": device.name,
                "capability": str(Release(*device.capability)),
                "driver": driver.version,
                "driver_cuda": str(driver.cuda),
                "torch": verdict.torch,
                "counts": verdict.counts,
                "problem": verdict.problem,
                "passed": verdict.problem is None,
            }
            for wheel, verdict in verdicts.items()
        ]
        path = self.folder / RESULTS_NAME
        try:
            record_results(path, results, set(digests.values()))
        except (OSError, ForeignFilesError) as error:
            say(f"The results were not recorded in {path}: {error}.")
        self._require_passes(verdicts, "pytest's output is above.")

    def without_gpu(self) -> None:
        """Test each wheel without a GPU. Nothing is recorded, as this proves no kernel."""
        misfit_of = functools.partial(host_misfit, may_emulate=not self.system)
        verdicts = self._test_all(find_wheels(self.folder), misfit_of, None, "Without a GPU")
        advice = "pytest's output is above."
        if any(verdict.counts.get("failed") for verdict in verdicts.values()):
            advice += " A test that needs a GPU is skipped if it has @pytest.mark.gpu."
        self._require_passes(verdicts, advice)

    def _test_all(
        self,
        wheels: list[Description],
        misfit_of: Callable[[Description], str | None],
        device: Device | None,
        heading: str,
    ) -> _Verdicts:
        """Test the wheels that fit, and sum up under `heading` how every wheel fared."""
        env, system = self.env, None
        if self.system:
            system = describe(Path(sys.executable), env, start_torch=True)
            if not system.has_pytest:
                advice = "Install it there, or leave out --system."
                raise ToolchainError(f"{system.python} has no pytest.", advice, code="no-pytest")
        else:
            foreign = ("PYTHONPATH", "PYTHONHOME")
            env = Environment({k: v for k, v in env.variables.items() if k not in foreign})
        arguments = [*self.project.config.test_args, *self.pytest_arguments]
        suite = Suite(self.project.root, arguments, device, env)
        verdicts, left_out = {}, []
        for wheel in wheels:
            misfit = self._why_not_current(wheel) or misfit_of(wheel)
            if system and not misfit:
                misfit = system_misfit(wheel, system.torch)
            if misfit:
                left_out.append(f"not run {title_of(wheel)}: {misfit}")
            else:
                verdicts[wheel] = self._test(wheel, suite, system)
        if not verdicts:
            raise KernelwrightError(
                "\n".join([f"{heading}, no wheel can be tested:", *left_out]),
                "Build one that can" + (", or leave out --system." if system else "."),
                code="no-wheel-fits",
            )
        for line in ["", f"{heading}:", *map(_summary_line, verdicts.items()), *left_out]:
            say(line)
        return verdicts

    def _why_not_current(self, wheel: Description) -> str | None:
        """Return why the manifest of the build that made a wheel rules it out, if there is one."""
        channel = wheel.path.absolute().parent
        if not (wheel.record and channel.name.startswith((wheel.record.label, CHANNEL))):
            return None
        dist, path = Dist(channel.parent, self.project.root), f"{channel.name}/{wheel.path.name}"
        if path in dist.outdated():
            return "it is of earlier sources, or its cell has failed since"
        # If no wheel is listed as this project's, the folder was copied from elsewhere.
        own = {each.path for each in (*dist.entries().values(), *dist.combined().values())}
        if own and path not in own:
            return "the manifest doesn't list it as this project's"
        return None

    @using_installs()
    def _test(self, wheel: Description, suite: Suite, system: Python | None) -> Verdict:
        say(f"Testing {wheel.path.parent / title_of(wheel)}")
        python = system
        try:
            python = python or describe(self._provision(wheel), suite.env, start_torch=True)
            if suite.device:
                _require_working_torch(wheel, python)
            return suite.run(wheel, python)
        except KernelwrightError as error:
            torch = python.torch.version if python and python.torch else None
            return Verdict({}, str(error), torch)

    def _provision(self, wheel: Description) -> Path:
        """Return a Python with the torch that built `wheel` and all it needs, but not the wheel."""
        # --system must work without the tools that this needs.
        from kernelwright.provision.python_env import provision_python_env

        record = wheel.record
        assert record is not None
        needs = [str(each) for each in wheel.requirements if not is_torch(each)]
        built_with = record.torch if cuda_in_label(record.torch) else record.torch.partition("+")[0]
        provisioned = provision_python_env(
            parse_python(record.python, wheel.path.name),
            self._torch_sources.get(record.cell)
            or TorchSource(built_with, platform=platform_of(wheel)),
            Release.of(record.torch_cuda or record.cuda),
            ["pytest", *needs, *self.project.config.test_requires],
            self.env,
        )
        return provisioned.python

    @functools.cached_property
    def _torch_sources(self) -> dict[str, TorchSource]:
        """Where each cell's torch comes from, which a wheel's record doesn't say."""
        if self.project.config.system:
            return {}
        cells = plan_matrix(self.project, MatrixOverrides(), self.env).cells
        return {cell.id: cell.torch for cell in cells}

    def _require_passes(self, verdicts: _Verdicts, advice: str) -> None:
        failed = {title_of(wheel): each for wheel, each in verdicts.items() if each.problem}
        if not failed:
            return
        message = f"{len(failed)} of {len(verdicts)} wheels failed: {', '.join(failed)}."
        if missing := sorted({name for each in failed.values() for name in each.missing}):
            cure = "List their packages in the setting `test-requires`."
            if self.system:
                cure = "Install their packages here: --system doesn't install `test-requires`."
            advice = f"The tests import modules that are missing: {', '.join(missing)}. {cure}"
            raise KernelwrightError(message, advice, code="missing-test-requirement")
        raise KernelwrightError(message, advice, code="tests-failed")


def _summary_line(tested: tuple[Description, Verdict]) -> str:
    wheel, (counts, problem, torch, _) = tested
    if problem:
        return f"FAILED  {title_of(wheel)}: {problem}"
    if "gpu_skipped" in counts:
        tests = "{passed} passed, {skipped} skipped ({gpu_skipped} for a GPU)".format(**counts)
    else:
        tests = "{passed} passed ({on_gpu} on the GPU), {skipped} skipped".format(**counts)
        tests += f", torch {torch}" if torch else ""
    return f"{'passed ' if counts['passed'] else 'skipped'} {title_of(wheel)}: {tests}"


def _require_working_torch(wheel: Description, python: Python) -> None:
    # Else a suite that asks torch would skip its GPU tests, or quietly run them on the CPU.
    torch = python.torch
    if torch and not python.torch_sees_gpu and wheel.record and wheel.record.torch_abi != "none":
        raise ToolchainError(
            f"torch {torch.version}, for CUDA {torch.cuda}, can't use the GPU.",
            "Check that the driver is new enough for it.",
        )


def record_results(path: Path, results: list[dict[str, Any]], wheel_digests: set[str]) -> None:
    """Add results to the file. Those for another GPU or torch stay if their wheel is unchanged."""

    def setting(entry: dict[str, Any]) -> list[object]:
        return [entry.get(key) for key in ("sha256", "gpu", "torch")]

    replaced = [setting(entry) for entry in results]
    with locked(path.with_name(f".{path.name}.lock"), transient=True):  # One run for each GPU.
        match read_json(path):
            case {"format": version, "results": [*entries]} if version == RESULTS_FORMAT:
                stored = [entry for entry in entries if isinstance(entry, dict)]
            case _ if path.exists():
                raise ForeignFilesError("it holds something other than this kernelwright's results")
            case _:
                stored = []
        current = [entry for entry in stored if str(entry.get("sha256")) in wheel_digests]
        kept = [entry for entry in current if setting(entry) not in replaced]
        write_json(path, {"format": RESULTS_FORMAT, "results": kept + results})
