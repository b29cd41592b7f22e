"""From the wheel that the project built to one that is repaired, labelled and proven."""

import contextlib
import dataclasses
import json
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import kernelwright
from kernelwright.arch.sets import ArchSet
from kernelwright.cell import Cell
from kernelwright.environment import Environment
from kernelwright.errors import KernelwrightError, WrongWheelError
from kernelwright.files import digest, write_atomically
from kernelwright.launcher.cache.store import Store
from kernelwright.launcher.events import Declarations, KeptArchFlags, Link, SpecificArchs
from kernelwright.pipeline.absent_kernels import compiles_at_run_time
from kernelwright.pipeline.status import CellLog
from kernelwright.pipeline.tools import Tools
from kernelwright.pipeline.workspace import Workspace
from kernelwright.project.planning import MatrixOverrides, Project, plan_matrix
from kernelwright.provision.torch.parts import FULL_TORCH, TorchFinder, exports_of
from kernelwright.record import BuildRecord, RequiredLibrary, SourceArchs
from kernelwright.reporting import reporting_to
from kernelwright.stamps import stamps_of
from kernelwright.verify.inventory import kernel_digests
from kernelwright.verify.judge import verify
from kernelwright.verify.report import Expectations, Finding, Report, SavingNote, as_text
from kernelwright.verify.trial_load import CHECK, Probe, started_probe, trial_load
from kernelwright.wheel.archive import Archive
from kernelwright.wheel.contents import Contents, read_contents
from kernelwright.wheel.description import describe_wheel
from kernelwright.wheel.repair import libraries_of_requirements, repair
from kernelwright.wheel.stamping import Guarding, stamp

NOT_LOADED = Finding(
    CHECK,
    "not-checked",
    "It was built from torch's headers, so there is no torch to load it under.",
    f"{FULL_TORCH}=1 installs one.",
)
_OWN_SUFFIXES = (".py", ".json", ".c", ".cpp", ".h")


@contextlib.contextmanager
def preparing_to_finish(cell: Cell, tools: Tools, env: Environment) -> Iterator[Probe | None]:
    """While a cell that is tied to torch builds, import torch for its trial load."""
    if cell.torch_abi != "tied" or tools.python.has_only_headers:
        yield None
        return
    threading.Thread(target=exports_of, args=[tools.torch], daemon=True).start()
    with started_probe(tools.python.python, env, with_torch=True) as probe:
        yield probe


class _Settings(NamedTuple):
    """What decides the finished wheel and its verdict, besides files. It is part of the key."""

    record: BuildRecord
    guarding: Guarding
    platform: str | None
    #: The libraries that the wheel's requirements bring, by name.
    offered: dict[str, RequiredLibrary]
    overrides_pin: bool
    max_bytes: int | None
    any_python: bool
    #: Whether to say how one wheel could serve more machines, which an install has no use for.
    advises: bool


def finish(
    built: Path,
    cell: Cell,
    project: Project,
    tools: Tools,
    space: Workspace,
    env: Environment,
    log: CellLog,
    torch_probe: Probe | None = None,
) -> tuple[Path, BuildRecord, str]:
    """Return the finished wheel, its record, and the archs that its kernels were found to have.

    Repair and verification are cached. The trial load runs the wheel's code, which may depend on
    anything, so it runs each time.
    """
    config = project.config
    record = _record(cell, project, tools, space)
    recommends = config.guard and tools.duties.portable
    others = _other_builds(record, cell, project, env) if recommends else []
    strip = shutil.which("strip", path=space.variables["PATH"]) if config.strip else None
    programs = [strip or "", tools.wheel_tools / "auditwheel", tools.wheel_tools / "patchelf"]
    torch_files = [tools.torch.root / "version.py", *sorted(tools.torch.library_dir.glob("*.so"))]
    with read_contents(built) as contents:
        is_for_install = not (tools.duties.portable or cell.archs)
        if is_for_install and not contents.binaries and compiles_at_run_time(built):
            return built, record, ""
        settings = _Settings(
            record,
            Guarding(config.guard, others, config.index_url),
            platform=None if cell.system else cell.platform.wheel_tag,
            offered=libraries_of_requirements(contents, tools.python.site_dirs, cell.python),
            overrides_pin=config.torch_pin == "override",
            max_bytes=config.max_wheel_size,
            any_python=cell.any_python,
            advises=tools.duties.portable,
        )
        stamps = stamps_of(map(str, [*programs, *torch_files]))
        inputs = digest(own_recipe(env), repr(settings), repr(stamps))
        key, own_binaries = _key(contents.archive, inputs), len(contents.binaries)

    store = Store(env.cache_dir)
    entry = store.get(key)
    if entry is None:
        repaired = repair(
            built,
            space.folder / "repaired",
            tools=tools.wheel_tools,
            strip=Path(strip) if strip else None,
            platform=settings.platform,
            library_dirs=_library_folders(space, tools),
            exclude=record.external_libraries,
            required=settings.offered,
            env=env,
        )
        with read_contents(repaired) as contents:
            if len(contents.binaries) > own_binaries:
                # Only auditwheel knows which files it would bundle today, and all that those need.
                # So such a wheel is repaired each time, and the rest goes by the repaired bytes.
                key = _key(contents.archive, inputs)
                entry = store.get(key)
            if entry is None:
                entry = _stamp_and_verify(contents, settings, tools, space, env, log)
                store.put(key, entry)

    outcome = _Outcome(*json.loads(entry["outcome"]))
    wheel = space.folder / "finished" / outcome.name
    write_atomically(wheel, entry["wheel"])
    log.detail(outcome.report)
    for line in outcome.said:
        log.say(line)
    loaded = [NOT_LOADED]
    if not (outcome.needs_torch and tools.python.has_only_headers):
        python, stubs = tools.python.python, space.view.stub_dirs
        external = record.external_libraries
        loaded = trial_load(
            wheel, python, env, stub_dirs=stubs, external=external, torch_probe=torch_probe
        )
    _require_sound(Report(wheel.name, tuple(loaded)), space, log)
    for finding in loaded:
        (log.say if finding.status == "not-checked" else log.detail)(f"{finding.status}: {finding}")
    return wheel, describe_wheel(wheel).record or record, outcome.archs


class _Outcome(NamedTuple):
    """What the cache holds beside a finished wheel."""

    name: str
    archs: str
    needs_torch: bool
    report: str
    said: list[str]


def own_recipe(env: Environment) -> str:
    """Return a digest of kernelwright's own code and tables, and of the date that it packs with."""
    package = Path(kernelwright.__file__).parent
    files = sorted(each for each in package.rglob("*.*") if each.suffix in _OWN_SUFFIXES)
    return digest(env.get("SOURCE_DATE_EPOCH") or "", *(each.read_bytes() for each in files))


def _key(archive: Archive, inputs: str) -> str:
    """Return a wheel's key in the cache. The dates and the order of its members don't count."""
    parts = [inputs, archive.path.name]
    for name in sorted(archive.members.keys() - {f"{archive.dist_info}/RECORD"}):
        parts += [name, str(archive.members[name].executable), archive.hash_of(name, "sha256")]
    return digest(*parts)


def _stamp_and_verify(
    repaired: Contents,
    settings: _Settings,
    tools: Tools,
    space: Workspace,
    env: Environment,
    log: CellLog,
) -> dict[str, bytes]:
    """Return the entry for the cache, or raise if the wheel is not the one that was asked for."""
    archive, offered = repaired.archive, settings.offered
    if settings.any_python and not all(tag.abi in ("abi3", "none") for tag in archive.tags):
        raise WrongWheelError(
            f"{settings.record.cell} is built once for every Python, but gave {archive.path.name}.",
            'Build for the limited API (py_limited_api), or set python-abi = "tied".',
            code="not-for-every-python",
        )
    required = [offered[name] for name in sorted(repaired.needed_libraries & offered.keys())]
    said = [f"Not bundled: {each.path}, which comes with {each.requirement}" for each in required]
    record = dataclasses.replace(settings.record, required_libraries=required)
    if repaired.torch_use == "none":
        record = dataclasses.replace(record, torch_abi="none", stable_abi=None)
    guarding, folder = settings.guarding, space.folder / "stamped"
    is_lazy = bool(tools.duties.lazy_command)
    with reporting_to(said.append):
        wheel = stamp(
            archive.path,
            folder,
            record,
            env,
            guarding,
            overrides_pin=settings.overrides_pin,
            compress=not is_lazy,  # Such a wheel is never kept, and its jobs are compressed.
        )
    expect = Expectations(
        platform=settings.platform,
        max_bytes=settings.max_bytes,
        is_lazy=is_lazy,
        find_torches=TorchFinder([tools.torch], None, env),
    )
    report = verify(wheel, expect)
    _require_sound(report, space, log)
    for finding in report.findings:
        if finding.status in ("warning", "not-checked"):
            said.append(f"{finding.status}: {finding}")
        elif (finding.check, finding.status) == ("gpu", "note") or (
            settings.advises and isinstance(finding, SavingNote)
        ):
            said.append(finding.text)
    outcome = _Outcome(wheel.name, str(report.archs), repaired.needs_torch, as_text(report), said)
    return {"wheel": wheel.read_bytes(), "outcome": json.dumps(outcome).encode()}


def _library_folders(space: Workspace, tools: Tools) -> list[Path]:
    """Return the folders in which the linker found libraries, and then the toolchain's own."""
    named = [Path(each) for event in space.journal.events(Link) for each in event.folders]
    real = [folder for folder in named if folder.name != "stubs"]
    return list(dict.fromkeys([*real, *space.view.library_dirs, tools.torch.library_dir]))


def _record(cell: Cell, project: Project, tools: Tools, space: Workspace) -> BuildRecord:
    toolkit, host, _ = tools.toolchain
    floor = project.binding.stable_abi or cell.torch.release
    features: dict[str, bool] = {}
    dependencies: dict[str, str] = {}
    objects = {}
    for declared in space.journal.events(Declarations):  # Only our own build_ext writes these.
        features.update(declared.features)
        dependencies.update(declared.dependencies)
        for each in declared.source_archs:
            objects[each["member"], each["source"], each["archs"]] = Path(each["object"])
    specific = " ".join(event.archs for event in space.journal.events(SpecificArchs))
    return BuildRecord(
        cell=cell.id,
        # What is installed keeps its own version, which a package may compare at import.
        label=cell.label if tools.duties.portable else "",
        cuda=str(cell.cuda),
        nvcc=toolkit.version,
        host_compiler=host.version,
        torch=tools.torch.version,
        torch_cuda=str(tools.torch.cuda),
        torch_abi=cell.torch_abi,
        python=str(cell.python),
        archs=str(cell.archs),
        stable_abi=str(floor) if cell.torch_abi == "stable" else None,
        backend=cell.backend,
        kernelwright=kernelwright.__version__,
        notes=space.journal.notes(),
        features=features,
        dependencies=dependencies,
        source_archs=[
            SourceArchs(*source, kernels=kernel_digests(file)) for source, file in objects.items()
        ],
        prebuilt=list(project.config.prebuilt),
        external_libraries=list(project.config.external_libraries),
        cxx11_abi=tools.torch.cxx11_abi,
        specific_archs=str(ArchSet.from_canonical(specific)),
    )


def _other_builds(
    record: BuildRecord, cell: Cell, project: Project, env: Environment
) -> list[BuildRecord]:
    """Return the other builds that the guard may recommend.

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
        if each.platform == cell.platform
    ]


def _require_sound(report: Report, space: Workspace, log: CellLog) -> None:
    if report.ok:
        return
    log.detail(as_text(report))
    kept = sorted(each.text for each in space.journal.events(KeptArchFlags))
    blame_flags = kept and any(each.check == "device-code" for each in report.failures)
    heading = f"{report.wheel} is not the wheel that was asked for:"
    raise WrongWheelError(
        "\n".join([heading, *map(str, report.failures)]),
        f'{kept[0]} Set arch-flags = "override" to replace them.' if blame_flags else "",
        code="failed-verification",
    )
