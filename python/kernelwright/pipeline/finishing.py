"""From the wheel that the project built to one that is repaired, labelled and proven."""

from __future__ import annotations

import contextlib
import dataclasses
import platform
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path

from packaging.utils import parse_wheel_filename

import kernelwright
from kernelwright.arch.sets import ArchSet
from kernelwright.cell import Cell, TorchAbi
from kernelwright.config import Config
from kernelwright.data import table
from kernelwright.environment import Environment
from kernelwright.errors import KernelwrightError, WrongWheelError
from kernelwright.launcher.events import KeptArchFlags, Link, SpecificArchs
from kernelwright.pipeline.status.log import CellLog
from kernelwright.pipeline.tools import Tools
from kernelwright.pipeline.workspace import Workspace
from kernelwright.project.declared import declared_in
from kernelwright.project.planning import MatrixOverrides, Project, plan_matrix
from kernelwright.provision.torch.exports import TorchFinder, exports_of
from kernelwright.provision.torch.headers import FULL_TORCH
from kernelwright.record import BuildRecord, RequiredLibrary
from kernelwright.verify.inventory import kernel_digests
from kernelwright.verify.judge import Expectations, Finding, Report, verify
from kernelwright.verify.probe_process import Probe, started_probe
from kernelwright.verify.rendering import as_text
from kernelwright.verify.report import SavingNote
from kernelwright.verify.trial_load import CHECK, trial_load
from kernelwright.wheel.contents import Contents, read_contents
from kernelwright.wheel.repair import repair
from kernelwright.wheel.required_libraries import libraries_of_requirements
from kernelwright.wheel.stamping import Guarding, stamp

NOT_LOADED = Finding(
    CHECK,
    "not-checked",
    "It was built from torch's headers, so there is no torch to load it under.",
    f"{FULL_TORCH}=1 installs one.",
)


@contextlib.contextmanager
def preparing_to_finish(cell: Cell, tools: Tools, env: Environment) -> Iterator[Probe | None]:
    """While a cell that is tied to torch builds, import torch for its trial load."""
    if cell.torch_abi != "tied" or tools.python.has_only_headers:
        yield None
        return
    threading.Thread(target=exports_of, args=[tools.torch], daemon=True).start()
    with started_probe(tools.python.python, env, with_torch=True) as probe:
        yield probe


def finish(
    built: Path,
    cell: Cell,
    project: Project,
    tools: Tools,
    space: Workspace,
    env: Environment,
    log: CellLog,
    torch_probe: Probe | None = None,
) -> tuple[Path, BuildRecord, Report]:
    config = project.config
    tag = None if cell.system else _manylinux_tag()
    strip = shutil.which("strip", path=space.variables["PATH"]) if config.strip else None
    offered: dict[str, RequiredLibrary] = {}

    def find_required(contents: Contents) -> dict[str, RequiredLibrary]:
        site_dirs = tools.python.site_dirs
        offered.update(libraries_of_requirements(contents, site_dirs, cell.python))
        return offered

    repaired = repair(
        built,
        space.folder / "repaired",
        tools=tools.wheel_tools,
        strip=Path(strip) if strip else None,
        platform=tag,
        library_dirs=_library_folders(space, tools),
        exclude=config.external_libraries,
        find_required=find_required,
        env=env,
    )
    _require_any_python(repaired, cell)
    with read_contents(repaired) as contents:
        torch_use, needs_torch = contents.torch_use, contents.needs_torch
        needed, shares_runtime = contents.needed_libraries, contents.shares_runtime
    required = [offered[name] for name in sorted(needed & offered.keys())]
    for library in required:
        log.say(f"Not bundled: {library.path}, which comes with {library.requirement}")
    record = _record(torch_use, cell, project, tools, space)
    record = dataclasses.replace(record, required_libraries=required)
    others = _other_builds(record, cell, project, env) if config.guard else []
    guarding = Guarding(config.guard, others, shares_runtime, config.index_url)
    overrides_pin = config.torch_pin == "override"
    stamped = space.folder / "stamped"
    wheel = stamp(repaired, stamped, record, env, guarding, overrides_pin=overrides_pin)
    finder = TorchFinder([tools.torch], None, env)
    expect = Expectations(platform=tag, max_bytes=config.max_wheel_size, find_torches=finder)
    report = verify(wheel, expect)
    if report.ok:
        report = report.plus(_loaded(wheel, needs_torch, config, tools, space, env, torch_probe))
    _require_sound(report, space, log)
    return wheel, record, report


def _manylinux_tag() -> str:
    return f"manylinux_{table('pins')['glibc'].replace('.', '_')}_{platform.machine()}"


def _library_folders(space: Workspace, tools: Tools) -> list[Path]:
    """Returns the folders in which the linker found libraries, and then the toolchain's own."""
    named = [Path(each) for event in space.journal.events(Link) for each in event.folders]
    real = [folder for folder in named if folder.name != "stubs"]
    return list(dict.fromkeys([*real, *space.view.library_dirs, tools.torch.library_dir]))


def _record(
    torch_use: TorchAbi, cell: Cell, project: Project, tools: Tools, space: Workspace
) -> BuildRecord:
    toolkit, host, _ = tools.toolchain
    torch_abi = "none" if torch_use == "none" else cell.torch_abi
    floor = project.binding.stable_abi or cell.torch.release
    declared = declared_in(space.journal)
    specific = " ".join(event.archs for event in space.journal.events(SpecificArchs))
    return BuildRecord(
        cell=cell.id,
        label=cell.label,
        cuda=str(cell.cuda),
        nvcc=toolkit.version,
        host_compiler=host.version,
        torch=tools.torch.version,
        torch_cuda=str(tools.torch.cuda),
        torch_abi=torch_abi,
        python=str(cell.python),
        archs=str(cell.archs),
        stable_abi=str(floor) if torch_abi == "stable" else None,
        backend=cell.backend,
        kernelwright=kernelwright.__version__,
        notes=space.journal.notes(),
        features=declared.features,
        dependencies=declared.dependencies,
        source_archs=[
            dataclasses.replace(source, kernels=kernel_digests(compiled))
            for source, compiled in declared.objects.items()
        ],
        prebuilt=list(project.config.prebuilt),
        external_libraries=list(project.config.external_libraries),
        cxx11_abi=tools.torch.cxx11_abi,
        specific_archs=str(ArchSet.from_canonical(specific)),
    )


def _other_builds(
    record: BuildRecord, cell: Cell, project: Project, env: Environment
) -> list[BuildRecord]:
    """Returns the other builds that the guard may recommend.

    They come from the configured matrix, so it doesn't matter which cells this run builds.
    """
    config = project.config
    try:
        cells = (
            plan_matrix(project, MatrixOverrides(), env).cells
            if config.all_targets() or config.archs
            else []
        )
    except KernelwrightError:
        return []
    return [
        dataclasses.replace(
            record,
            label=each.label,
            cuda=str(each.cuda),
            torch=each.torch.version,
            archs=str(each.archs),
            specific_archs="",
            backend=each.backend,
            cxx11_abi=record.cxx11_abi if each.torch == cell.torch else None,
        )
        for each in cells
        if each.label != cell.label and (each.any_python or each.python == cell.python)
    ]


def _loaded(
    wheel: Path,
    needs_torch: bool,
    config: Config,
    tools: Tools,
    space: Workspace,
    env: Environment,
    torch_probe: Probe | None,
) -> list[Finding]:
    if needs_torch and tools.python.has_only_headers:
        return [NOT_LOADED]
    stubs, external = space.view.stub_dirs, config.external_libraries
    return trial_load(
        wheel, tools.python.python, env, stub_dirs=stubs, external=external, torch_probe=torch_probe
    )


def _require_any_python(wheel: Path, cell: Cell) -> None:
    tags = parse_wheel_filename(wheel.name)[3]
    if cell.any_python and not all(tag.abi in ("abi3", "none") for tag in tags):
        raise WrongWheelError(
            f"{cell.id} is built once for every Python, but gave {wheel.name}.",
            'Build for the limited API (py_limited_api), or set python-abi = "tied".',
        )


def _require_sound(report: Report, space: Workspace, log: CellLog) -> None:
    log.detail(as_text(report))
    for finding in report.findings:
        if finding.status in ("warning", "not-checked"):
            log.say(f"{finding.status}: {finding}")
        elif isinstance(finding, SavingNote) or (finding.check, finding.status) == ("gpu", "note"):
            log.say(finding.text)
    if not report.ok:
        kept = sorted(each.text for each in space.journal.events(KeptArchFlags))
        blame_flags = kept and any(each.check == "device-code" for each in report.failures)
        raise WrongWheelError(
            "\n".join(
                [f"{report.wheel} is not the wheel that was asked for:", *map(str, report.failures)]
            ),
            f'{kept[0]} Set arch-flags = "override" to replace them.' if blame_flags else "",
        )
