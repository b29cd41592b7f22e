"""From settings to cells: every combination that can be built, and why the others can't."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kernelwright.arch.lists import ArchSupport
from kernelwright.arch.request import ArchRequest, FindDevices
from kernelwright.arch.sets import Arch, ArchSet
from kernelwright.cell import Backend, Cell, TorchAbi, TorchSource
from kernelwright.config import Config, Selector, Target
from kernelwright.config.archs import requested_archs
from kernelwright.config.model import UNNAMED, Override
from kernelwright.config.values import LATEST, is_one_torch
from kernelwright.errors import ArchError, ConfigError, did_you_mean
from kernelwright.matrix.torch_builds import Pair, is_selected, misfit
from kernelwright.platforms import Platform
from kernelwright.versions import FreeThreaded, Release, known_cudas


class Binding(NamedTuple):
    """What the project's binaries depend on, and so which axes can change them."""

    torch_abi: TorchAbi = "tied"
    any_python: bool = False
    #: The oldest torch that a stable-ABI binary compiles with and runs on.
    stable_abi: Release | None = None


class Dropped(NamedTuple):
    what: str
    reason: str


class Matrix(NamedTuple):
    cells: list[Cell]
    dropped: list[Dropped]
    notes: list[str]


class _Candidate(NamedTuple):
    pair: Pair
    python: Release
    archs: ArchRequest

    def __str__(self) -> str:
        archs = self.archs.name or self.archs.text
        cuda, torch = self.pair.cuda, self.pair.torch
        facts = [f"CUDA {cuda}", f"torch {torch.version}", f"Python {self.python}", archs]
        return ", ".join([*facts, *torch.platform.tags])


@dataclass(frozen=True)
class Axes:
    platforms: Sequence[Platform]
    #: These give the matrix's own pairs, and those that an entry of the settings stands for.
    pairs_on: Callable[[Platform], list[Pair]]
    pairs_of: Callable[[Target, Platform], list[Pair]]
    pythons: Sequence[Release]
    archs: Sequence[ArchRequest]
    include: Sequence[Selector] = ()
    exclude: Sequence[Selector] = ()
    system: bool = False
    backends: Sequence[Backend] = ("cuda",)
    #: In system mode, the archs that the installed nvcc lists.
    nvcc_archs: Collection[Arch] | None = None

    @property
    def pairs(self) -> list[Pair]:
        return [pair for platform in self.platforms for pair in self.pairs_on(platform)]


def configured_archs(config: Config, devices: FindDevices = tuple) -> list[ArchRequest]:
    """Return a request for each set in the settings, or else for the default set."""
    if UNNAMED in config.archs or not config.archs:
        return [requested_archs(config, devices)]
    return [config.arch_request(n, f"{config.origin}archs.{n}", devices) for n in config.archs]


def expand(
    axes: Axes, config: Config, project: Path, binding: Binding, devices: FindDevices
) -> Matrix:
    """Make a cell of each combination on the axes, or give the reason why it can't be built."""
    cells: dict[str, Cell] = {}
    dropped: list[Dropped] = []
    notes: list[str] = []
    # A companion inherits `exclude`, but may have other axes than those it is meant for.
    if not (config.inherits or axes.system):
        for key, selectors in (("exclude", axes.exclude), ("overrides", config.overrides)):
            for index, selector in enumerate(selectors):
                _check_selector(selector, f"{config.origin}{key}[{index}]", axes, config, devices)
    candidates = list(_candidates(axes, config, project, devices))
    for request in {candidate.archs for candidate in candidates}:
        # An arch that no toolkit can build is an error, and not a reason to drop a cell.
        request.resolve(ArchSupport(None, axes.nvcc_archs))
    for candidate in candidates:
        reason = None if axes.system else _misfit(candidate, binding)
        if reason:
            dropped.append(Dropped(str(candidate), reason))
            continue
        if candidate.pair.note:
            notes.append(candidate.pair.note)
        shape = (binding.torch_abi, binding.any_python, axes.system)
        bare = Cell(
            candidate.pair.cuda, candidate.pair.torch, candidate.python, ArchSet(), None, *shape
        )
        for backend in axes.backends:
            cell = dataclasses.replace(bare, backend=backend)
            if backend == "cuda" and config.device_code:
                try:
                    toolkit = ArchSupport(candidate.pair.cuda, axes.nvcc_archs)
                    archs = candidate.archs.resolve(toolkit, notes.append)
                except ArchError as error:
                    dropped.append(Dropped(str(candidate), f"{error.message} {error.advice}"))
                    continue
                cell = dataclasses.replace(cell, archs=archs, arch_name=candidate.archs.name)
            cells[cell.id] = _merged(cells.get(cell.id, cell), cell)
    ordered = sorted(cells.values(), key=lambda cell: cell.backend == "cpu")
    _refuse_shared_labels(ordered)
    return Matrix(ordered, dropped, list(dict.fromkeys(notes)))


def _misfit(candidate: _Candidate, binding: Binding) -> str | None:
    if binding.any_python and isinstance(candidate.python, FreeThreaded):
        return (
            "The project's wheel is not tied to one Python, and abi3 doesn't cover free-threaded "
            'ones. For a wheel of its own, set python-abi = "tied" and leave the limited API.'
        )
    return misfit(candidate.pair, candidate.python, binding.stable_abi)


def _candidates(
    axes: Axes, config: Config, project: Path, devices: FindDevices
) -> Iterator[_Candidate]:
    for each in itertools.product(axes.pairs, axes.pythons, axes.archs):
        if not any(_matches(_Candidate(*each), selector, project) for selector in axes.exclude):
            yield _Candidate(*each)
    for index, extra in enumerate(axes.include):
        platforms = [extra.platform] if extra.platform else axes.platforms
        fitting = [pair for each in platforms for pair in _included_pairs(extra, each, axes)]
        origin = f"{config.origin}include[{index}].archs"
        for each in itertools.product(
            fitting,
            [extra.python] if extra.python else axes.pythons,
            [config.arch_request(extra.archs, origin, devices)] if extra.archs else axes.archs,
        ):
            yield _Candidate(*each)


def _included_pairs(extra: Selector, platform: Platform, axes: Axes) -> list[Pair]:
    fitting = [pair for pair in axes.pairs_on(platform) if _matches_pair(pair, extra)]
    # A range stands for all its releases, and not only for the matrix's.
    is_range = extra.torch and not is_one_torch(extra.torch)
    if is_range or extra.torch_index or extra.torch_wheel or not fitting:
        own_target = Target(extra.cuda, extra.torch, extra.torch_index, extra.torch_wheel)
        return axes.pairs_of(own_target, platform)
    return fitting


def _check_selector(
    selector: Selector, origin: str, axes: Axes, config: Config, devices: FindDevices
) -> None:
    """Refuse a value that no cell can have, as a misspelt entry would silently do nothing."""
    if selector.torch == LATEST:
        raise ConfigError(f"{origin}.torch can't be {LATEST!r}.", "Name a version or a range.")
    if selector.archs and not config.archs:
        config.arch_request(selector.archs, f"{origin}.archs", devices).resolve()
    for key, known in _values_to_select(axes, config, selector).items():
        value = getattr(selector, key.replace("-", "_"))
        if value is not None and str(value) not in known:
            raise ConfigError(
                f"{origin}.{key}: no cell has {str(value)!r}.",
                did_you_mean(str(value), known) if known else "Remove that key.",
                code="unmatched-selector",
            )


def _values_to_select(axes: Axes, config: Config, selector: Selector) -> dict[str, set[str]]:
    """Return, for each key of a selector, the values that the settings and options give it.

    An axis that the settings leave open is not listed, as another run may give it any value.
    """
    targets = config.all_targets()
    if isinstance(selector, Override):
        targets += [each for each in config.include if each.cuda or each.torch or each.torch_wheel]
    exact = [each for each in targets if each.torch is None or is_one_torch(each.torch)]
    pairs = axes.pairs
    for target, platform in itertools.product(exact, {*axes.platforms, *config.platform}):
        pairs += axes.pairs_of(target, platform)
    values = {
        "cuda": {str(pair.cuda) for pair in pairs},
        "torch-index": {target.torch_index for target in targets if target.torch_index},
        "torch-wheel": {target.torch_wheel for target in targets if target.torch_wheel},
    }
    version = selector.torch if selector.torch and is_one_torch(selector.torch) else None
    if not config.all_targets() or exact != targets:
        values["cuda"].update(map(str, known_cudas()))
    elif version and not any(is_selected(pair.torch, version) for pair in pairs):
        values["torch"] = {pair.torch.version for pair in pairs}
    if config.python:
        values["python"] = {str(python) for python in (*config.python, *axes.pythons)}
        if isinstance(selector, Override):
            values["python"].update(str(each.python) for each in config.include if each.python)
    requests = [*configured_archs(config), *axes.archs]
    if config.archs and all(selector.archs != request.text for request in requests):
        values["archs"] = {request.name or request.text for request in requests}
        if isinstance(selector, Override):
            values["archs"].update(each.archs for each in config.include if each.archs)
    return values


def settings_of(cell: Cell, config: Config, project: Path) -> Config:
    """Return the settings, with each entry of `overrides` that picks this cell applied."""
    for entry in config.overrides:
        archs = config.arch_request(cell.arch_name or str(cell.archs), "the cell's archs")
        candidate = _Candidate(Pair(cell.cuda, cell.torch), cell.python, archs)
        is_picked = _matches(candidate, dataclasses.replace(entry, archs=None), project)
        if is_picked and entry.backend in (None, cell.backend) and _has_archs(cell, entry, config):
            config = entry.applied_to(config)
    return config


def _has_archs(cell: Cell, selector: Selector, config: Config) -> bool:
    if selector.archs in (None, cell.arch_name):
        return True
    request = config.arch_request(selector.archs or "", f"{config.origin}overrides")
    return request.name is None and request.resolve() == cell.archs


def _matches(candidate: _Candidate, selector: Selector, project: Path) -> bool:
    torch = candidate.pair.torch
    wheel = project / os.path.expanduser(selector.torch_wheel) if selector.torch_wheel else None
    return (
        _matches_pair(candidate.pair, selector)
        and selector.torch_index in (None, torch.index)
        and wheel in (None, torch.wheel)
        and selector.platform in (None, torch.platform)
        and selector.python in (None, candidate.python)
        and selector.archs in (None, candidate.archs.name, candidate.archs.text)
    )


def _matches_pair(pair: Pair, selector: Selector) -> bool:
    has_torch = selector.torch is None or is_selected(pair.torch, selector.torch)
    return has_torch and selector.cuda in (None, pair.cuda)


def _merged(kept: Cell, other: Cell) -> Cell:
    """Merge two cells with one id, which make one wheel. The older torch and Python build it."""
    other_torch = kept.torch_abi == "tied" and kept.torch != other.torch and kept.backend != "cpu"
    if kept.archs != other.archs or other_torch:
        raise ConfigError(
            f"Two cells would both be called {kept.id}: one for torch {_spell(kept.torch)} with "
            f"{kept.archs}, and one for torch {_spell(other.torch)} with {other.archs}.",
            "Keep one torch of each minor release for a CUDA version.",
            code="same-cell-name",
        )
    # Of two builds of one torch, a +cpu cell takes the one from the user's own index.
    return min(
        kept,
        other,
        key=lambda cell: (cell.torch.release, cell.python, bool(cell.torch.index), cell.cuda),
    )


def _refuse_shared_labels(cells: list[Cell]) -> None:
    for first, second in itertools.combinations(cells, 2):
        if first.label == second.label and first.arch_name != second.arch_name:
            raise ConfigError(
                f"{first.id} and {second.id} would both be labelled {first.label}.",
                "Rename one of the arch sets.",
                code="same-label",
            )


def _spell(torch: TorchSource) -> str:
    return torch.wheel.name if torch.wheel else torch.version
