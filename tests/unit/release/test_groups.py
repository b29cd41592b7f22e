"""Which cells share a machine, and in which order it builds them."""

import dataclasses
import functools

from kernelwright.arch.sets import ArchSet
from kernelwright.cell import Cell, TorchSource
from kernelwright.errors import InputError
from kernelwright.platforms import Platform
from kernelwright.release.steps import cells_of_group, groups_of, torch_by_torch
from kernelwright.versions import Release

x86_torch = functools.partial(TorchSource, platform=Platform("x86_64"))
CELLS = [
    Cell(Release.of(cuda), x86_torch(torch), Release(3, python), ArchSet.from_canonical(a), name)
    for python in (11, 12)
    for cuda, torch in (("12.8", "2.10.0"), ("13.0", "2.11.0"), ("13.0", "2.14.0"))
    for name, a in (("default", "8.0;9.0"), ("hopper", "9.0a"))
]


def test_a_group_has_every_torch_and_python_of_its_toolkit_and_archs():
    cpu = dataclasses.replace(CELLS[-1], archs=ArchSet.from_canonical(""), backend="cpu")
    sizes = {name: len(cells) for name, cells in groups_of([*CELLS, cpu]).items()}
    assert sizes == {
        "cu128-default": 2,
        "cu128-hopper": 2,
        "cu130-default": 4,
        "cu130-hopper": 4,
        "cu130": 1,
    }


def test_a_group_is_built_one_torch_at_a_time():
    batches = torch_by_torch(cells_of_group("cu130-hopper", CELLS))
    torches = [[cell.torch.version for cell in batch] for batch in batches]
    assert torches == [["2.11.0", "2.11.0"], ["2.14.0", "2.14.0"]]


def test_the_cells_of_one_torch_can_be_named_too(refused):
    assert [cell.torch.version for cell in cells_of_group("cu130-torch2.14", CELLS)] == [
        "2.14.0"
    ] * 4
    with refused(InputError, "unknown-group", "'cu130-hopper'"):
        cells_of_group("cu130-hoper", CELLS)
