"""The `verify` command, which judges a wheel or a library by its bytes."""

from __future__ import annotations

import argparse
import json
import re
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from kernelwright.arch.gpus import read_gfx
from kernelwright.arch.sets import ArchSet
from kernelwright.cli.options import Commands, add_command
from kernelwright.config import load_config
from kernelwright.devices import device_finder, find_gpus
from kernelwright.environment import Environment, parse_size
from kernelwright.errors import InputError
from kernelwright.reporting import reporting_to, to_stderr, to_stdout
from kernelwright.versions import Release

if TYPE_CHECKING:
    from kernelwright.verify.gpus import DriverLevel, Gpu
    from kernelwright.verify.report import Expectations

_DETAILS = """
    It checks the device code for each GPU, the symbols in each torch, the libraries, the tags and
    the metadata. It needs no GPU, toolkit or torch, and runs none of the wheel's code unless --load
    is given. The exit status is 1 if a check failed, and 2 if an option or the file is refused.
"""


def add_commands(commands: Commands) -> None:
    parser = add_command(
        commands, "verify", verify, "Judge a wheel or a library by its bytes.", _DETAILS
    )
    meaning = "wheels or shared libraries, each of which gets its own report"
    parser.add_argument("wheels", nargs="+", type=Path, metavar="WHEEL", help=meaning)
    for name, metavar, meaning in (
        ("--gpu", "NAME", "a GPU that it must run on, such as T4, 9.0, gfx942 or native"),
        ("--torch", "V", "resolve symbols in this torch: a version, a wheel or a folder"),
        ("--prebuilt", "GLOB", "files in the wheel whose archs are not judged"),
        ("--external", "GLOB", "libraries that the user's machine provides"),
    ):
        repeated = f"{meaning}; can be repeated"
        parser.add_argument(name, action="append", default=[], metavar=metavar, help=repeated)
    for name, metavar, meaning in (
        ("--archs", "LIST", "what every kernel must be built for (default: as recorded)"),
        ("--driver", "V", "the NVIDIA driver, such as 570.86, or its CUDA version"),
        ("--torch-index", "URL", "the package index that torch comes from"),
        ("--max-size", "SIZE", "fail if the file is larger than this, such as 100M"),
    ):
        parser.add_argument(name, metavar=metavar, help=meaning)
    parser.add_argument("--offline", action="store_true", help="download no torch exports")
    parser.add_argument(
        "--load", type=_program, metavar="PYTHON", help="also load it there, which runs its code"
    )
    parser.add_argument("--strict", action="store_true", help="fail on what could not be checked")
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--json", action="store_true", help="print one JSON object")
    forms.add_argument("--markdown", action="store_true", help="print Markdown, for a CI summary")


def verify(options: argparse.Namespace, env: Environment) -> int:
    return max(_verify_one(wheel, options, env) for wheel in options.wheels)


def _verify_one(wheel: Path, options: argparse.Namespace, env: Environment) -> int:
    from kernelwright.verify import judge
    from kernelwright.verify.report import as_markdown, as_text
    from kernelwright.verify.trial_load import trial_load

    if options.load and judge.is_library(wheel):
        raise InputError("--load takes a wheel, and not a library on its own.")
    with reporting_to(to_stderr):
        report = judge.verify(wheel, _expectations(wheel, options, env))
    if options.load:
        report = report.plus(trial_load(wheel, options.load, env, external=options.external))
    if options.json:
        to_stdout(json.dumps(report.to_dict(strict=options.strict), indent=2))
    else:
        to_stdout((as_markdown if options.markdown else as_text)(report, strict=options.strict))
    return int(not report.passes(strict=options.strict))


def _expectations(wheel: Path, options: argparse.Namespace, env: Environment) -> Expectations:
    from kernelwright.provision.torch.parts import TorchFinder, read_torch
    from kernelwright.verify.report import Expectations

    is_amd = bool(
        options.archs and re.search(r"(?i)gfx|\b(mi|rx ?|w)\d|\b[cr]dna\b", options.archs)
    )
    is_nvidia = options.archs is not None and not is_amd
    gpus, driver = _machine(options, env)
    torches = [read_torch(each, options.torch_index, "--torch") for each in options.torch]
    if options.offline:
        env = Environment({**env.variables, "UV_OFFLINE": "1"})
    return Expectations(
        archs=_expected_archs(options.archs, wheel, env) if is_nvidia else None,
        gfx=read_gfx(options.archs, "--archs") if is_amd else (),
        prebuilt=options.prebuilt,
        external=options.external,
        gpus=gpus,
        driver=driver,
        max_bytes=None if options.max_size is None else parse_size(options.max_size, "--max-size"),
        find_torches=TorchFinder(torches, options.torch_index, env),
    )


def _expected_archs(text: str, wheel: Path, env: Environment) -> ArchSet:
    """Read --archs as a build in this folder would, with the CUDA that the wheel records."""
    from kernelwright.verify.judge import is_library
    from kernelwright.wheel.description import describe_wheel

    record = None if is_library(wheel) else describe_wheel(wheel).record
    request = load_config(Path()).arch_request(text, "--archs", device_finder(env))
    return request.expected_from(Release.of(record.cuda) if record else None)


def _machine(options: argparse.Namespace, env: Environment) -> tuple[list[Gpu], DriverLevel | None]:
    from kernelwright.verify.gpus import DriverLevel, Gpu, read_driver, read_gpu

    names = [name.strip() for text in options.gpu for name in re.split("[,;]", text)]
    gpus = [read_gpu(name, "--gpu") for name in names if name != "native"]
    driver = None if options.driver is None else read_driver(options.driver, "--driver")
    if "native" in names:
        here = find_gpus(env)
        if not here.devices or not here.driver:
            raise InputError(f"--gpu native: {here.why_none}.", "Name a GPU, such as H100.")
        gpus += [Gpu(device.name, device.capability) for device in here.devices]
        driver = driver or DriverLevel(str(here.driver), here.driver.cuda)
    return list(dict.fromkeys(gpus)), driver


def _program(name: str) -> Path:
    if found := shutil.which(name):
        return Path(found)
    raise argparse.ArgumentTypeError(f"{name!r} is not a program")
