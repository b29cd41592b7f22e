"""Read a project, plan its cells, and find what each is built from. Nothing is written."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kernelwright.arch.sets import Arch
from kernelwright.cell import Backend, Cell, TorchSource
from kernelwright.config import Config, Target, load_config
from kernelwright.config.archs import requested_archs
from kernelwright.config.model import OutsideSettings
from kernelwright.config.values import is_one_torch
from kernelwright.devices import device_finder
from kernelwright.environment import Environment
from kernelwright.errors import ConfigError, InputError, KernelwrightError, did_you_mean
from kernelwright.matrix.expansion import (
    Axes,
    Binding,
    Dropped,
    Matrix,
    configured_archs,
    expand,
    settings_of,
)
from kernelwright.matrix.torch_builds import DEFAULT_TARGET, Pair, complete, is_selected
from kernelwright.platforms import Platform
from kernelwright.project.checkout.snapshot import Snapshot, take_snapshot
from kernelwright.project.companion_settings import Companion, inherit, settings_for_cells
from kernelwright.project.declared import binding_of
from kernelwright.project.own_torch import own_torch_range
from kernelwright.provision.torch.choice import TorchAxis
from kernelwright.versions import Release, running_python


class MatrixOverrides(NamedTuple):
    """The command line's changes to the matrix. Each field that is set replaces its axis."""

    cudas: Sequence[Release] = ()
    torches: Sequence[str] = ()
    pythons: Sequence[Release] = ()
    archs: Sequence[str] = ()
    system: bool = False
    #: Ids of the cells to keep.
    cells: Sequence[str] = ()
    backends: Sequence[Backend] = ()
    companions: Sequence[str] = ()
    platforms: Sequence[Platform] = ()


@dataclass(frozen=True)
class Project:
    """A project's folder and settings, and how its binaries depend on torch and Python."""

    root: Path
    config: Config
    binding: Binding

    @classmethod
    def at(cls, folder: Path, outside: OutsideSettings | None = None) -> Project:
        root = folder.resolve()
        if not any((root / name).is_file() for name in ("setup.py", "pyproject.toml")):
            problem = "has no setup.py or pyproject.toml" if root.is_dir() else "is not a folder"
            advice = "Name the folder that holds the project."
            raise InputError(f"{folder} {problem}.", advice, code="no-project")
        config = load_config(root, outside)
        if config.kernel_cache is not None:
            return cls(root, *settings_for_cells(root, config))
        return cls(root, config, binding_of(root, config))

    def companion(self, folder: str) -> Project:
        """Return the project in `folder`, with this one's matrix wherever it has none itself."""
        other = Project.at(self.root / folder, self.config.outside)
        return dataclasses.replace(other, config=inherit(other.config, self.config, self.root))


@dataclass(frozen=True)
class CompanionCell(Cell):
    """Its id ends in the folder's name. Its label doesn't, so it shares its runtime's channel."""

    #: Relative to the project whose matrix this is.
    folder: str = ""

    @property
    def tags(self) -> list[str]:
        return [*super().tags, re.sub(r"[^A-Za-z0-9.]+", "-", self.folder).strip("-.")]


def project_of(cell: Cell, project: Project) -> Project:
    """Return the project that a cell of `project`'s matrix builds, with that cell's settings."""
    if isinstance(cell, CompanionCell):
        project = project.companion(cell.folder)
    return dataclasses.replace(project, config=settings_of(cell, project.config, project.root))


def snapshot_of(project: Project, out: Path, env: Environment) -> Snapshot:
    """Return the files from which `project` is built, leaving out the output folder `out`.

    A kernel-cache project holds kernels of another project, its runtime. If it lies inside that
    one, the snapshot covers the runtime too, as that is where the kernels' sources are.
    """
    own = take_snapshot(project.root, project.config.copy, out, env)
    if project.config.kernel_cache is None:
        return own
    config = project.config
    runtime = Companion.at(project.root, config, Environment({}), config.config_settings).runtime
    if not project.root.is_relative_to(runtime):
        return own
    outer = take_snapshot(runtime, Project.at(runtime, config.outside).config.copy, out, env)
    is_inside = str((project.root / "pyproject.toml").relative_to(outer.top)) in outer.files
    return dataclasses.replace(outer, project=project.root) if is_inside else own


def plan_matrix(project: Project, overrides: MatrixOverrides, env: Environment) -> Matrix:
    """Return the project's cells, with those that were dropped and the reasons."""
    matrix = _own_matrix(project, overrides, project.root, env)
    return _only(_with_companions(matrix, project, overrides, env), overrides.cells)


def _own_matrix(
    project: Project, overrides: MatrixOverrides, lock_folder: Path, env: Environment
) -> Matrix:
    """Return the project's matrix, without the cells of its companions."""
    config = project.config
    notes: list[str] = []
    torches = functools.cache(lambda each: TorchAxis(project.root, lock_folder, each, notes, env))

    def pairs_of(target: Target, platform: Platform) -> list[Pair]:
        return torches(platform).pairs_of(target)

    devices = device_finder(env)
    archs = [requested_archs(config, devices, given=text) for text in overrides.archs]
    archs = archs or configured_archs(config, devices)
    running = running_python()
    if overrides.system or config.system:
        target, listed = _installed_target(overrides, running, env)
        pairs = [complete(target, project.root)]
        axes = Axes([Platform.here()], lambda _: pairs, pairs_of, [running], archs)
        axes = dataclasses.replace(axes, system=True, nvcc_archs=listed)
    else:
        is_narrowed = overrides.cudas or overrides.torches or overrides.pythons or overrides.archs
        pythons = overrides.pythons or config.python or [running]
        platforms = overrides.platforms or config.platform or [Platform.here()]
        include = [] if is_narrowed else list(config.include)
        if overrides.platforms:
            include = [each for each in include if each.platform in (None, *platforms)]
        pairs_on = functools.cache(lambda each: _pairs(config, overrides, torches(each)))
        axes = Axes(platforms, pairs_on, pairs_of, pythons, archs, include, config.exclude)
    axes = dataclasses.replace(axes, backends=_backends(config, overrides))
    matrix = expand(axes, config, project.root, project.binding, devices)
    matrix.notes.extend(dict.fromkeys(notes))
    matrix.notes.extend(_note_on_own_range(project, matrix.cells))
    if not (overrides.archs or config.archs) and matrix.cells and matrix.cells[0].archs:
        matrix.notes.append(
            f"No archs were named, so the default set is built: {matrix.cells[0].archs}."
        )
    if overrides.archs and not config.device_code:
        matrix.notes.append(
            "--archs changes nothing, as device-code is false: the wheel fits any GPU that its "
            "CUDA does."
        )
    return matrix


def outside_own_range(project: Project, env: Environment) -> list[str]:
    """Return the note on torches that the project rules out, as far as our tables tell offline."""
    offline = Environment({**env.variables, "UV_OFFLINE": "1"}, read_only=True)
    try:
        matrix = _own_matrix(project, MatrixOverrides(), project.root, offline)
    except KernelwrightError:
        return []  # `plan` will say what is wrong.
    return _note_on_own_range(project, matrix.cells)


def _note_on_own_range(project: Project, cells: Sequence[Cell]) -> list[str]:
    """Return a note on the torches of these cells that the project's own requirement rules out."""
    own = own_torch_range(project.root)
    versions = dict.fromkeys(cell.torch.version for cell in cells if cell.torch_abi != "none")
    outside = [each for each in versions if not own.contains(each, prereleases=True)]
    if not outside:
        return []
    return [
        f"The project requires torch{own}, which rules out {', '.join(outside)}. "
        "Widen that requirement, or build for other torches."
    ]


def _with_companions(
    matrix: Matrix, project: Project, overrides: MatrixOverrides, env: Environment
) -> Matrix:
    """Return the matrix with the cells of each of the project's companions added."""
    cells, dropped, notes = list(matrix.cells), list(matrix.dropped), list(matrix.notes)
    named = (*project.config.companions, *overrides.companions)
    for folder in dict.fromkeys(
        os.path.relpath(project.root / each, project.root) for each in named
    ):
        companion = project.companion(folder)
        if companion.root == project.root or companion.config.companions:
            raise ConfigError(f"{folder} can't be a companion, as it has companions itself.")
        own = _own_matrix(companion, overrides, project.root, env)
        cells += [CompanionCell(**vars(cell), folder=folder) for cell in own.cells]
        dropped += [Dropped(f"{folder}, {each.what}", each.reason) for each in own.dropped]
        notes += [each for each in own.notes if each not in notes]
    return Matrix(cells, dropped, notes)


def require_cells(matrix: Matrix) -> None:
    """Refuse a matrix without cells, saying why each was dropped."""
    if not matrix.cells:
        reasons = "".join(f"\n  {each.what}: {each.reason}" for each in matrix.dropped)
        reasons = reasons or " `exclude` matches them all."
        raise ConfigError(f"There is no cell to build.{reasons}", code="no-cells")


def _backends(config: Config, overrides: MatrixOverrides) -> Sequence[Backend]:
    names_gpu = overrides.cudas or overrides.archs
    return overrides.backends or (["cuda"] if names_gpu else config.backends)


def _pairs(config: Config, overrides: MatrixOverrides, axis: TorchAxis) -> list[Pair]:
    """Return the pairs of toolkit and torch that the settings and the options ask for."""
    if not (overrides.cudas or overrides.torches):
        targets = config.all_targets() or [DEFAULT_TARGET]
        return list(dict.fromkeys(pair for target in targets for pair in axis.pairs_of(target)))
    # A configured target that fits also says where its torch comes from.
    configured = [pair for target in config.targets for pair in axis.pairs_of(target)]
    cudas: Sequence[Release | None] = overrides.cudas or config.cuda or (None,)
    torches: Sequence[str | None] = overrides.torches or config.torch or (None,)
    pairs: list[Pair] = []
    if not overrides.torches:
        pairs += [pair for pair in configured if config.torch and pair.cuda in cudas]
    for cuda, torch in itertools.product(cudas, torches):
        fitting = [pair for pair in configured if cuda in (None, pair.cuda)]
        if torch is None or is_one_torch(torch):
            fitting = [pair for pair in fitting if not torch or is_selected(pair.torch, torch)]
            pairs += fitting or axis.pairs_of(Target(cuda, torch))
            continue
        for found in axis.pairs_of(Target(cuda, torch)):
            same_release = [pair for pair in fitting if pair.torch.release == found.torch.release]
            pairs += [pair for pair in same_release if is_selected(pair.torch, torch)] or [found]
    return list(dict.fromkeys(pairs))


def _installed_target(
    overrides: MatrixOverrides, running: Release, env: Environment
) -> tuple[Target, Collection[Arch] | None]:
    """Return the target of system mode, and an arch reader for its toolkit."""
    from kernelwright.provision.python_env import current_python_env
    from kernelwright.toolchain.toolkit import choose_toolkit, find_toolkits, nvcc_archs

    if not all(each.is_here for each in overrides.platforms):
        raise InputError(
            f"System mode builds with what is installed, and so only for {Platform.here()}.",
            "Leave out --platform, or system mode.",
        )
    python = current_python_env(env)
    assert python.torch is not None
    torches = [str(Release.of(each)) if is_one_torch(each) else each for each in overrides.torches]
    has_torch = all(is_selected(TorchSource(python.torch.version), each) for each in torches)
    if not has_torch or any(each != running for each in overrides.pythons):
        raise InputError(
            f"System mode builds for what is installed: torch {python.torch.version} "
            f"on Python {running}.",
            "Leave out --torch and --python, or system mode.",
        )
    wanted = next(iter(overrides.cudas), None)
    toolkit = choose_toolkit(find_toolkits(env, python.site_dirs), python.torch, wanted).toolkit
    return Target(toolkit.release, python.torch.version), nvcc_archs(toolkit, env)


def _only(matrix: Matrix, ids: Sequence[str]) -> Matrix:
    known = [cell.id for cell in matrix.cells]
    for each in ids:
        if each not in known:
            advice = did_you_mean(each, known)
            raise InputError(f"There is no cell {each!r}.", advice, code="unknown-cell")
    return Matrix([cell for cell in matrix.cells if cell.id in ids], [], []) if ids else matrix
