"""From settings to cells: every combination that can be built, and why the others can't."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kernelwright.arch import ArchSet
from kernelwright.arch_list import ArchReader, builtin_sets, split_tokens
from kernelwright.cell import Backend, Cell, TorchAbi, TorchSource
from kernelwright.config import Config, Selector, Target
from kernelwright.config.model import UNNAMED
from kernelwright.errors import ArchError, ConfigError
from kernelwright.targets import Pair, complete, misfit
from kernelwright.versions import Release


class ArchRequest(NamedTuple):
    name: str | None
    text: str
    origin: str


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


class _Wish(NamedTuple):
    pair: Pair
    python: Release
    archs: ArchRequest

    def __str__(self) -> str:
        archs = self.archs.name or self.archs.text
        return (
            f"CUDA {self.pair.cuda}, torch {self.pair.torch.version}, Python {self.python}, {archs}"
        )


@dataclass(frozen=True)
class Axes:
    targets: Sequence[Target]
    pythons: Sequence[Release]
    archs: Sequence[ArchRequest]
    include: Sequence[Selector] = ()
    exclude: Sequence[Selector] = ()
    system: bool = False
    backends: Sequence[Backend] = ("cuda",)


def configured_archs(config: Config) -> list[ArchRequest]:
    if UNNAMED in config.archs:
        return [arch_request(config.archs[UNNAMED], f"{config.origin}archs", config)]
    named = [ArchRequest(name, name, f"{config.origin}archs.{name}") for name in config.archs]
    return named or [ArchRequest("default", "default", "the default arch set")]


def arch_request(text: str, origin: str, config: Config) -> ArchRequest:
    """A list that is just the name of a set goes by that name."""
    name = " ".join(split_tokens(text)).lower()
    is_named = name in config.archs or (name in builtin_sets() and "+" not in name)
    return ArchRequest(name if name and is_named else None, text, origin)


def expand(
    axes: Axes, config: Config, project: Path, binding: Binding, reader: ArchReader
) -> Matrix:
    cells: dict[str, Cell] = {}
    dropped: list[Dropped] = []
    notes: list[str] = []
    wishes = list(_wishes(axes, config, project))
    for request in {wish.archs for wish in wishes}:
        reader.read(request.text, request.origin)  # what no toolkit can build is an error
    for wish in wishes:
        reason = misfit(wish.pair, wish.python, binding.stable_abi) if not axes.system else None
        if reason:
            dropped.append(Dropped(str(wish), reason))
            continue
        shape = (binding.torch_abi, binding.any_python, axes.system)
        bare = Cell(wish.pair.cuda, wish.pair.torch, wish.python, ArchSet(), None, *shape)
        for backend in axes.backends:
            cell = dataclasses.replace(bare, backend=backend)
            if backend == "cuda" and config.device_code:
                try:
                    fitted = dataclasses.replace(reader, cuda=wish.pair.cuda)
                    resolved = fitted.read(wish.archs.text, wish.archs.origin)
                except ArchError as error:
                    dropped.append(Dropped(str(wish), f"{error.message} {error.advice}"))
                    continue
                notes += resolved.notes
                cell = dataclasses.replace(cell, archs=resolved.archs, arch_name=wish.archs.name)
            cells[cell.id] = _merged(cells.get(cell.id, cell), cell)
    ordered = sorted(cells.values(), key=lambda cell: cell.backend == "cpu")
    _refuse_shared_labels(ordered)
    return Matrix(ordered, dropped, list(dict.fromkeys(notes)))


def _wishes(axes: Axes, config: Config, project: Path) -> Iterator[_Wish]:
    pairs = [complete(target, project) for target in axes.targets]
    wishes = [_Wish(*each) for each in itertools.product(pairs, axes.pythons, axes.archs)]
    yield from (wish for wish in wishes if not any(_matches(wish, each) for each in axes.exclude))
    for index, extra in enumerate(axes.include):
        own_target = Target(extra.cuda, extra.torch, extra.torch_index, extra.torch_wheel)
        fitting = [pair for pair in pairs if _matches_pair(pair, extra)]
        origin = f"{config.origin}include[{index}].archs"
        for each in itertools.product(
            (not (extra.torch_index or extra.torch_wheel) and fitting)
            or [complete(own_target, project)],
            [extra.python] if extra.python else axes.pythons,
            [arch_request(extra.archs, origin, config)] if extra.archs else axes.archs,
        ):
            yield _Wish(*each)


def _matches(wish: _Wish, selector: Selector) -> bool:
    return (
        _matches_pair(wish.pair, selector)
        and selector.python in (None, wish.python)
        and selector.archs in (None, wish.archs.name, wish.archs.text)
    )


def _matches_pair(pair: Pair, selector: Selector) -> bool:
    torch = pair.torch
    return selector.cuda in (None, pair.cuda) and (
        selector.torch in (None, torch.version, str(torch.release), f"{torch.version}.0")
    )


def _merged(kept: Cell, other: Cell) -> Cell:
    """Cells with one id make one wheel. The oldest torch and Python build it."""
    other_torch = kept.torch_abi == "tied" and kept.torch != other.torch and kept.backend != "cpu"
    if kept.archs != other.archs or other_torch:
        raise ConfigError(
            f"Two cells would both be called {kept.id}: one for torch {_spell(kept.torch)} with "
            f"{kept.archs}, and one for torch {_spell(other.torch)} with {other.archs}.",
            "Keep one torch of each minor release for a CUDA version.",
        )
    return min(kept, other, key=lambda cell: (cell.torch.release, cell.python))


def _refuse_shared_labels(cells: list[Cell]) -> None:
    for first, second in itertools.combinations(cells, 2):
        if first.label == second.label and first.arch_name != second.arch_name:
            raise ConfigError(
                f"{first.id} and {second.id} would both be labelled {first.label}.",
                "Rename one of the arch sets.",
            )


def _spell(torch: TorchSource) -> str:
    return torch.wheel.name if torch.wheel else torch.version
