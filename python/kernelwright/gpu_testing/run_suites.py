"""The steps of test-gpu and test-wheels: choose the wheels, test each, and sum up."""

from __future__ import annotations

import argparse
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from kernelwright.cell import TorchSource
from kernelwright.devices import Device, Driver, find_gpus
from kernelwright.environment import Environment
from kernelwright.errors import InputError, KernelwrightError, ToolchainError
from kernelwright.files import sha256_of
from kernelwright.gpu_testing.results import RESULTS_NAME, Outcome, Result, record_results
from kernelwright.gpu_testing.suite import Suite, Verdict
from kernelwright.gpu_testing.suite_python import Interpreter, describe, provision_for
from kernelwright.gpu_testing.wheel_fit import host_misfit, machine_misfit, system_misfit
from kernelwright.gpu_testing.wheels import find_wheels, title_of
from kernelwright.ownership import ForeignFilesError
from kernelwright.provision.home.in_use import using_installs
from kernelwright.reporting import say
from kernelwright.versions import Release
from kernelwright.wheel.description import Description


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--require-gpu", action="store_true", help="fail, rather than skip, if there is no GPU"
    )
    add_wheel_arguments(parser)


def add_wheel_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments that test-gpu and test-wheels share."""
    parser.add_argument(
        "--wheels", type=Path, metavar="DIR", help="where to look for wheels (default: dist)"
    )
    parser.add_argument(
        "--system",
        action="store_true",
        help="use this interpreter with its own torch and pytest, and download nothing",
    )
    parser.add_argument("pytest_args", nargs="*", help="after --, more arguments for pytest")


def run_gpu_tests(
    project: Path,
    options: argparse.Namespace,
    *,
    test_args: Sequence[str],
    test_requires: Sequence[str],
    env: Environment,
    torch_sources: Mapping[str, TorchSource] | None = None,
) -> Outcome:
    """Tests each wheel that fits the first GPU, and records the results.

    `torch_sources` says, by cell id, where a torch came from if not from the default index.
    """
    devices, driver, why_none = find_gpus(env)
    if not devices or driver is None:
        if options.require_gpu:
            raise KernelwrightError(
                f"--require-gpu was given, but there is no GPU: {why_none}.",
                "Run this on a machine with an NVIDIA GPU; `nvidia-smi` should list it.",
            )
        return Outcome(f"no GPU: {why_none}", [])
    device = devices[0]
    say(f"Testing on {device}, driver {driver}")

    folder = options.wheels or project / "dist"
    wheels = _wheels_under(folder)
    system = describe(Path(sys.executable), env) if options.system else None
    misfit_of = functools.partial(machine_misfit, device=device, driver=driver)
    chosen, left_out = _choose(wheels, misfit_of, system, f"{device} with driver {driver}")
    interpreter_for = _interpreters(system, torch_sources, test_requires, env)
    suite = Suite(project, [*test_args, *options.pytest_args], device)
    results = [_test(wheel, interpreter_for, suite, device, driver) for wheel in chosen]
    for line in ["", f"On {device}, driver {driver}:", *map(str, results), *left_out]:
        say(line)
    _record(folder / RESULTS_NAME, results, wheels)
    _require_passes(results)
    return Outcome(None, results)


def run_wheel_tests(
    project: Path,
    options: argparse.Namespace,
    *,
    test_args: Sequence[str],
    test_requires: Sequence[str],
    env: Environment,
    torch_sources: Mapping[str, TorchSource] | None = None,
) -> None:
    """Tests each wheel without a GPU. Nothing is recorded, as this proves no kernel."""
    wheels = _wheels_under(options.wheels or project / "dist")
    system = describe(Path(sys.executable), env) if options.system else None
    chosen, left_out = _choose(wheels, host_misfit, system, "this machine")
    interpreter_for = _interpreters(system, torch_sources, test_requires, env)
    suite = Suite(project, [*test_args, *options.pytest_args], None)
    lines, failed = [], []
    for wheel in chosen:
        title = title_of(wheel)
        say(f"Testing {wheel.path.parent / title}")
        try:
            with using_installs():
                counts, problem = suite.run(wheel, interpreter_for(wheel))
        except KernelwrightError as error:
            counts, problem = {}, str(error)
        if problem:
            failed.append(title)
            lines.append(f"FAILED  {title}: {problem}")
        else:
            tests = "{passed} passed, {skipped} skipped ({gpu_skipped} for a GPU)".format(**counts)
            lines.append(f"{'passed ' if counts['passed'] else 'skipped'} {title}: {tests}")
    for line in ["", "Without a GPU:", *lines, *left_out]:
        say(line)
    if failed:
        raise KernelwrightError(
            f"{len(failed)} of {len(chosen)} wheels failed: {', '.join(failed)}.",
            "pytest's output is above. A test that needs a GPU is skipped if it has "
            "@pytest.mark.gpu.",
        )


def _interpreters(
    system: Interpreter | None,
    torch_sources: Mapping[str, TorchSource] | None,
    test_requires: Sequence[str],
    env: Environment,
) -> Callable[[Description], Interpreter]:
    """Returns a function that gives the Python to test a wheel with."""

    def interpreter_for(wheel: Description) -> Interpreter:
        assert wheel.record is not None
        torch = (torch_sources or {}).get(wheel.record.cell)
        return system or provision_for(wheel, torch, test_requires, env)

    return interpreter_for


def _wheels_under(folder: Path) -> list[Description]:
    wheels = find_wheels(folder)
    if not wheels:
        raise InputError(
            f"There is no wheel under {folder}.",
            "Run `nox -s build` first, or name the folder that holds the wheels with --wheels.",
        )
    return wheels


def _choose(
    wheels: list[Description],
    misfit_of: Callable[[Description], str | None],
    system: Interpreter | None,
    machine: str,
) -> tuple[list[Description], list[str]]:
    """Returns the wheels that fit, and a line about each of the others."""
    chosen, left_out = [], []
    for wheel in wheels:
        misfit = misfit_of(wheel)
        if system and not misfit:
            misfit = system_misfit(wheel, system.torch)
        if misfit:
            left_out.append(f"not run {title_of(wheel)}: {misfit}")
        else:
            chosen.append(wheel)
    if not chosen:
        raise KernelwrightError(
            "\n".join([f"No wheel fits {machine}:", *left_out]),
            "Build one that does" + (", or leave out --system." if system else "."),
        )
    return chosen, left_out


@using_installs()
def _test(
    wheel: Description,
    interpreter_for: Callable[[Description], Interpreter],
    suite: Suite,
    device: Device,
    driver: Driver,
) -> Result:
    say(f"Testing {wheel.path.parent / title_of(wheel)}")
    digest, torch = sha256_of(wheel.path), None
    try:
        interpreter = interpreter_for(wheel)
        torch = interpreter.torch
        _require_working_torch(wheel, interpreter)
        verdict = suite.run(wheel, interpreter)
    except KernelwrightError as error:
        verdict = Verdict({}, str(error))
    return Result(
        wheel=wheel.path.name,
        sha256=digest,
        gpu=device.name,
        capability=str(Release(*device.capability)),
        driver=driver.version,
        driver_cuda=str(driver.cuda),
        torch=torch.version if torch else None,
        counts=verdict.counts,
        problem=verdict.problem,
    )


def _require_working_torch(wheel: Description, interpreter: Interpreter) -> None:
    # Else a suite that asks torch would skip its GPU tests, or quietly run them on the CPU.
    torch = interpreter.torch
    if torch and not torch.sees_gpu and wheel.record and wheel.record.torch_abi != "none":
        raise ToolchainError(
            f"torch {torch.version}, for CUDA {torch.cuda}, can't use the GPU.",
            "Check that the driver is new enough for it.",
        )


def _record(path: Path, results: list[Result], wheels: list[Description]) -> None:
    try:
        record_results(path, results, {sha256_of(wheel.path) for wheel in wheels})
    except OSError as error:
        say(f"The results were not recorded in {path}: {error.strerror}.")
    except ForeignFilesError as error:
        say(f"The results were not recorded in {path}: {error.message}.")


def _require_passes(results: list[Result]) -> None:
    failed = [result.wheel for result in results if not result.passed]
    if failed:
        raise KernelwrightError(
            f"{len(failed)} of {len(results)} wheels failed on the GPU: {', '.join(failed)}.",
            "The summary above says why, and pytest's output is above that.",
        )
