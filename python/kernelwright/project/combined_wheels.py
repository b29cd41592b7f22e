"""Which cells of a matrix go into which combined wheel."""

from collections.abc import Sequence
from typing import NamedTuple

from packaging.version import Version

from kernelwright.cell import Cell
from kernelwright.combine.layout import unbound_to_torch
from kernelwright.errors import ConfigError
from kernelwright.platforms import Platform
from kernelwright.project.planning import CompanionCell

#: The folder in dist/ and the channel of an index. Further arch sets add their names to it.
CHANNEL = "combined"

_AS_IN_A_LABEL = str.maketrans("-_+", "...")


class Combination(NamedTuple):
    """The cells of one Python, arch set and platform."""

    #: Such as combined-py3.12, in the place of a cell's id.
    id: str
    channel: str
    cells: list[Cell]


def combinations(cells: Sequence[Cell]) -> list[Combination]:
    """Companions and cells for a pre-release of torch are in none. Raise if that leaves none."""
    own = [cell for cell in cells if not isinstance(cell, CompanionCell)]
    own = [cell for cell in own if not Version(cell.torch.version).is_prerelease]
    if not own:
        raise ConfigError(
            "There is nothing to combine, as no cell is for a released torch.",
            "Add one, or leave out `combine`.",
            code="not-combinable",
        )
    if unbound := [cell for cell in own if cell.torch_abi == "none"]:
        raise unbound_to_torch(unbound[0].id)
    alike: dict[tuple[str, Platform], list[Cell]] = {}
    for cell in own:
        python = "" if cell.any_python else f"py{cell.python}"
        alike.setdefault((python, cell.platform), []).append(cell)

    set_names = _arch_set_names([cell for cell in own if cell.backend != "cpu"])
    usual = "default" if "default" in set_names.values() else next(iter(set_names.values()), "")
    found = []
    for (python, platform), same_python in alike.items():
        names = [set_names[cell.id] for cell in same_python if cell.id in set_names]
        for name in dict.fromkeys(names or [usual]):
            # A cell for the CPU has no archs, and joins every set.
            joined = [cell for cell in same_python if set_names.get(cell.id, name) == name]
            suffix = "" if name == usual else name
            channel = ".".join(filter(None, [CHANNEL, suffix])).translate(_AS_IN_A_LABEL)
            tags = filter(None, [CHANNEL, python, suffix, *platform.tags])
            found.append(Combination("-".join(tags), channel, joined))
    return found


def _arch_set_names(cells: Sequence[Cell]) -> dict[str, str]:
    """Name each cell's arch set, by cell id."""
    # One list with no name can come out differently for each CUDA, and is still one set.
    unnamed = [(cell.cuda, cell.torch, cell.python) for cell in cells if not cell.arch_name]
    is_one_list = len(set(unnamed)) == len(unnamed)
    first = next((cell.archs.label for cell in cells if not cell.arch_name and cell.archs), "")
    return {
        cell.id: cell.arch_name or (first if is_one_list else cell.archs.label) for cell in cells
    }
