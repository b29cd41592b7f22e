"""Which cells are joined, and which torches the result admits."""

import random
import re

import pytest

from kernelwright.combine.layout import build_for, torches_served
from kernelwright.environment import Environment
from kernelwright.errors import ConfigError
from kernelwright.project.combined_wheels import combinations
from kernelwright.project.planning import MatrixOverrides, Project, plan_matrix
from kernelwright.record import BuildRecord

pytestmark = pytest.mark.usefixtures("on_x86_64")

TARGETS = 'targets = [{ torch = "2.10.0" }, { torch = "2.11.0" }]\n'


def planned(folder, settings):
    (folder / "setup.py").write_text("")
    (folder / "kernelwright.toml").write_text(settings)
    cells = plan_matrix(Project.at(folder), MatrixOverrides(), Environment({})).cells
    return {
        each.id: (each.channel, [cell.label for cell in each.cells]) for each in combinations(cells)
    }


def test_there_is_one_for_each_python_and_arch_set(tmp_path):
    sets = '[archs]\nbig-iron = "9.0a"\ndefault = "8.0"\n'
    found = planned(
        tmp_path, f'python = ["3.11", "3.12"]\nbackends = ["cuda", "cpu"]\n{TARGETS}{sets}'
    )
    assert {name: channel for name, (channel, _) in found.items()} == {
        "combined-py3.11": "combined",
        "combined-py3.12": "combined",
        "combined-py3.11-big-iron": "combined.big.iron",
        "combined-py3.12-big-iron": "combined.big.iron",
    }
    assert sorted(found["combined-py3.12-big-iron"][1]) == [
        "cpu.torch2.10",
        "cpu.torch2.11",
        "cu128.torch2.10.big.iron",
        "cu130.torch2.11.big.iron",
    ]


def test_a_list_that_depends_on_cuda_is_one_set(tmp_path):
    found = planned(tmp_path, f'python = ["3.11"]\narchs = "all-major"\n{TARGETS}')
    assert [(name, len(labels)) for name, (_, labels) in found.items()] == [("combined-py3.11", 2)]


def test_a_project_without_torch_is_refused_before_it_is_built(tmp_path, refused):
    with refused(ConfigError, "not-combinable", "torch", "`combine`", re.compile(r"^cu\d+")):
        planned(tmp_path, f'torch-abi = "none"\n{TARGETS}')


@pytest.mark.parametrize("seed", range(30))
def test_the_requirement_admits_a_release_only_if_a_build_serves_it(seed):
    chance = random.Random(seed)
    records = []
    for minor in chance.sample(range(6, 22), chance.randint(1, 5)):
        floor = f"2.{minor - 1}" if chance.random() < 0.15 else None
        abi = "stable" if floor else "tied"
        records.append(
            BuildRecord("", "", "13.0", "", "", f"2.{minor}.0", "13.0", abi, "", "", floor)
        )
    for version in ["1.13.1", "3.0.0", *(f"2.{minor}.1+cu130" for minor in range(25))]:
        is_served = build_for(records, version, "13.0") is not None
        assert torches_served(records).contains(version) == is_served, version
