"""Which check counts for which source of a release."""

import dataclasses

import pytest

from kernelwright.arch.sets import ArchSet
from kernelwright.cell import Cell, TorchSource
from kernelwright.launcher.events import Compile
from kernelwright.launcher.prefix_map import PrefixMap
from kernelwright.project.planning import CompanionCell
from kernelwright.release import coverage
from kernelwright.release.parts import BuiltWheel, CheckedCell
from kernelwright.versions import Release

ARCHS = ArchSet.from_canonical("8.0;9.0;12.0+PTX")
CELL = Cell(Release(13, 0), TorchSource("2.11.0"), Release(3, 12), ARCHS, "default")
CHECK = CheckedCell(CELL.id, "12.0+PTX", coverage.setting_of(CELL), "2.11.0", ["a.cu"])


def built(cell, sources, torch=None):
    record = {"torch": torch or cell.torch.version, "archs": str(cell.archs)}
    return BuiltWheel(cell.id, "w.whl", "", "", "", False, record, [], [], False, sources)


def compiled(source, how, status=0, **facts):
    return Compile([source], "k.o", status, how=how, **{"plain": how == "plain", **facts})


def test_only_a_plain_compile_needs_no_check():
    events = [
        compiled("/p/plain.cu", "plain"),
        compiled("/p/own.cpp", "cached", plain=True),
        compiled("/p/cached.cu", "cached"),
        compiled("/p/csrc/../new.cu", "some new way"),
        compiled("/p/checked.cu", "trimmed", checked="2 kernels"),
        compiled("/p/twice.cu", "trimmed"),
        compiled("/p/twice.cu", "plain"),
        compiled("/p/failed.cu", "trimmed", status=1),
        compiled("/w/tmp/pip-q8x/generated.cu", "untrimmed"),
    ]
    assert coverage.compile_modes(events, PrefixMap({"project": "/p", "work": "/w"})) == {
        "plain.cu": "plain",
        "own.cpp": "plain",
        "cached.cu": "fast",
        "new.cu": "fast",
        "checked.cu": "checked",
        "twice.cu": "fast",
        "/build/work/tmp/*/generated.cu": "fast",
    }


def test_one_python_and_one_arch_are_enough():
    cell = dataclasses.replace(CELL, python=Release(3, 13), archs=ArchSet.from_canonical("7.5"))
    wheel = built(cell, {"a.cu": "fast", "b.c": "plain", "turing.cu": "fast"})
    first, second, _ = coverage.source_records(cell, wheel, [CHECK])
    assert first["checked_in"] == {"cell": CELL.id, "archs": "12.0+PTX"}
    assert second == {"file": "b.c", "torch": "2.11.0", "how": "plain"}
    assert coverage.unchecked_sources(cell, wheel, [CHECK]) == ["turing.cu"]


@pytest.mark.parametrize(
    ("cell", "torch"),
    [
        (dataclasses.replace(CELL, torch=TorchSource("2.12.0")), None),
        (dataclasses.replace(CELL, torch=TorchSource("2.10.0"), torch_abi="stable"), None),
        (CELL, "2.11.0+custom"),
        (dataclasses.replace(CELL, cuda=Release(12, 8)), None),
        (dataclasses.replace(CELL, backend="cpu"), None),
        (CompanionCell(**vars(CELL), folder="extra"), None),
    ],
    ids=["torch", "stable-abi", "torch-build", "cuda", "backend", "companion"],
)
def test_a_check_does_not_count_for_another(cell, torch):
    wheel = built(cell, {"a.cu": "fast"}, torch)
    assert coverage.unchecked_sources(cell, wheel, [CHECK]) == ["a.cu"]


@pytest.mark.parametrize(
    ("archs", "tried"),
    [(str(ARCHS), ["12.0+PTX", "8.0", str(ARCHS)]), ("9.0-virtual", ["9.0-virtual"]), ("", [""])],
)
def test_the_cheap_arch_sets_come_first(archs, tried):
    cell = dataclasses.replace(CELL, archs=ArchSet.from_canonical(archs))
    assert [str(each) for each in coverage.archs_to_try(cell)] == tried
