"""From the wheel that the project built to one that is repaired, labelled and proven."""

from __future__ import annotations

import platform
import shutil
from pathlib import Path

from packaging.utils import parse_wheel_filename

import kernelwright
from kernelwright.cell import Cell
from kernelwright.data import table
from kernelwright.environment import Environment
from kernelwright.errors import WrongWheelError
from kernelwright.pipeline.log import CellLog
from kernelwright.pipeline.planning import Project
from kernelwright.pipeline.tools import Tools
from kernelwright.pipeline.workspace import Workspace
from kernelwright.record import BuildRecord
from kernelwright.wheel.repair import repair
from kernelwright.wheel.stamp import stamp, torch_use
from kernelwright.wheel.trial_load import trial_load
from kernelwright.wheel.verify import Expectations, Report, verify

_OWN_FLAGS_KEPT = "The project's own arch flags were kept"


def finish(
    built: Path,
    cell: Cell,
    project: Project,
    tools: Tools,
    space: Workspace,
    env: Environment,
    log: CellLog,
) -> tuple[Path, BuildRecord, Report]:
    config, view = project.config, space.view
    tag = None if cell.system else _manylinux_tag()
    strip = shutil.which("strip", path=space.variables["PATH"]) if config.strip else None
    repaired = repair(
        built,
        space.folder / "repaired",
        tools=tools.wheel_tools,
        strip=Path(strip) if strip else None,
        platform=tag,
        library_dirs=_library_folders(space, tools),
        exclude=config.external_libraries,
        env=env,
        say=log.say,
    )
    _require_any_python(repaired, cell)
    record = _record(repaired, cell, project, tools, space)
    wheel = stamp(repaired, space.folder / "stamped", record, env)
    report = verify(
        wheel, Expectations(cell.archs, config.prebuilt, config.external_libraries, tag)
    )
    if report.ok:
        stubs, external = view.stub_dirs, config.external_libraries
        report = report.plus(
            trial_load(wheel, tools.python.python, env, stub_dirs=stubs, external=external)
        )
    _require_sound(report, record, log)
    return wheel, record, report


def _manylinux_tag() -> str:
    return f"manylinux_{table('pins')['glibc'].replace('.', '_')}_{platform.machine()}"


def _library_folders(space: Workspace, tools: Tools) -> list[Path]:
    """Where the links found their libraries, and then where the toolchain keeps its own."""
    named = [Path(each) for event in space.journal.events("link") for each in event["folders"]]
    real = [folder for folder in named if folder.name != "stubs"]
    return list(dict.fromkeys([*real, *space.view.library_dirs, tools.torch.library_dir]))


def _record(
    wheel: Path, cell: Cell, project: Project, tools: Tools, space: Workspace
) -> BuildRecord:
    toolkit, host, _ = tools.toolchain
    torch_abi = "none" if torch_use(wheel) == "none" else cell.torch_abi
    floor = project.binding.stable_abi or cell.torch.release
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
        kernelwright=kernelwright.__version__,
        notes=space.journal.notes(),
    )


def _require_any_python(wheel: Path, cell: Cell) -> None:
    tags = parse_wheel_filename(wheel.name)[3]
    if cell.any_python and not all(tag.abi in ("abi3", "none") for tag in tags):
        raise WrongWheelError(
            f"{cell.id} is built once for every Python, but gave {wheel.name}.",
            'Build for the limited API (py_limited_api), or set python-abi = "tied".',
        )


def _require_sound(report: Report, record: BuildRecord, log: CellLog) -> None:
    for finding in report.findings:
        say = log.say if finding.status in ("warning", "not-checked") else log.detail
        say(f"{finding.status}: {finding}")
    if not report.ok:
        kept = [note for note in record.notes if note.startswith(_OWN_FLAGS_KEPT)]
        blame_flags = kept and any(each.check == "device-code" for each in report.failures)
        raise WrongWheelError(
            "\n".join(
                [f"{report.wheel} is not the wheel that was asked for:", *map(str, report.failures)]
            ),
            f'{kept[0]} Set arch-flags = "override" to replace them.' if blame_flags else "",
        )
