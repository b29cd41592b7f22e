import json
import random
import re

import pytest
from packaging.version import Version

from kernelwright.arch.lists import archs_of
from kernelwright.compat import cuda_in_label
from kernelwright.environment import Environment
from kernelwright.errors import InputError
from kernelwright.project.planning import MatrixOverrides, Project, plan_matrix, require_cells
from kernelwright.versions import Release, known_torches

pytestmark = pytest.mark.usefixtures("on_x86_64")

TWO_BY_TWO = """\
python = ["3.11", "3.12"]
targets = [{ cuda = "12.8", torch = "2.10.0" }, { cuda = "13.0", torch = "2.11.0" }]
"""
OURS = "from kernelwright import CUDAExtension, Pybind11Extension, SharedLibrary as Plain\n"
STABLE = "CUDAExtension('a', 'a.cu', stable_abi='2.10')\n"


@pytest.fixture
def plan(tmp_path):
    def make(settings="", script="", **choices):
        (tmp_path / "kernelwright.toml").write_text(settings)
        (tmp_path / "setup.py").write_text(script)
        return plan_matrix(Project.at(tmp_path), MatrixOverrides(**choices), Environment({}))

    return make


def ids(matrix):
    return [cell.id for cell in matrix.cells]


def test_with_no_settings_the_default_set_is_built_and_said(plan):
    matrix = plan()
    assert [cell.label for cell in matrix.cells] == ["cu130.torch2.11"]
    assert "7.5;8.0;8.6;9.0;10.0;12.0+PTX" in matrix.notes[-1]


@pytest.mark.parametrize(
    ("script", "first", "count"),
    [
        ("", "cu128-torch2.10-py3.11-default", 4),
        (STABLE, "cu128-torch2.10-py3.11-default", 4),  # not our API
        (OURS + STABLE, "cu128-default", 2),
        (OURS + STABLE + "Plain('b', 'b.cu')", "cu128-default", 2),
        (OURS + STABLE + "CUDAExtension('b', 'b.cu')", "cu128-torch2.10-py3.11-default", 4),
        (OURS + "CUDAExtension('a', 'a.cu', stable_abi=x)", "cu128-torch2.10-py3.11-default", 4),
        (OURS + "Pybind11Extension('a', 'a.cu')", "cu128-py3.11-default", 4),
        (OURS + "Plain('b', 'b.cu')", "cu128-default", 2),
    ],
)
def test_axes_that_cannot_change_the_binary_collapse(plan, script, first, count):
    found = ids(plan(TWO_BY_TWO, script))
    assert (found[0], len(found)) == (first, count)


def test_cpu_cells_come_once_and_last(plan):
    settings = TWO_BY_TWO + 'backends = ["cuda", "cpu"]\narchs = { a = "8.0", b = "9.0" }'
    assert ids(plan(settings, OURS + STABLE)) == ["cu128-a", "cu128-b", "cu130-a", "cu130-b", "cpu"]
    assert [cell.label for cell in plan(settings, backends=["cpu"]).cells] == [
        *["cpu.torch2.10"] * 2,
        *["cpu.torch2.11"] * 2,
    ]
    assert ids(plan(settings, OURS + STABLE, cudas=[Release(13, 0)])) == ["cu130-a", "cu130-b"]


def test_a_project_without_device_code_has_no_arch_axis(plan):
    assert ids(plan(TWO_BY_TWO + "device-code = false", OURS + STABLE)) == ["cu128", "cu130"]
    assert ids(plan("device-code = false", OURS + STABLE, archs=["9.0"])) == ["cu130"]


def test_exclude_and_include(plan):
    settings = TWO_BY_TWO + 'exclude = [{ cuda = "12.8" }, { python = "3.11" }]\n'
    settings += 'include = [{ cuda = "12.8", python = "3.13", archs = "7.0" }]'
    assert ids(plan(settings)) == ["cu130-torch2.11-py3.12-default", "cu128-torch2.10-py3.13-sm70"]


def test_a_cell_that_cannot_be_built_is_dropped_with_the_reason(plan, refused):
    matrix = plan(TWO_BY_TWO + 'archs = "7.0"', OURS + STABLE)
    assert ids(matrix) == ["cu128-sm70"]
    assert "CUDA 13.0 can't build 7.0" in matrix.dropped[0].reason
    with refused(InputError, "no-cells", re.compile(r"CUDA 13\.0\b.* 12\.8")):
        require_cells(plan('targets = [{ cuda = "12.8", torch = "2.11.0+cu130" }]'))


@pytest.mark.parametrize(
    ("settings", "choices", "code", "fact"),
    [
        ('archs = "8.0 sm_9O"', {}, "bad-archs", "kernelwright.toml: archs: 'sm_9O'"),
        ('archs = { a-b = "8.0", a_b = "9.0" }', {}, "same-label", "a_b"),
        ('targets = [{ torch = "2.9.0" }, { torch = "2.9.1" }]', {}, "same-cell-name", "2.9.1"),
        ("", {"cells": ["cu13"]}, "unknown-cell", "'cu13'"),
    ],
)
def test_a_matrix_that_makes_no_sense_is_refused(plan, settings, choices, code, fact, refused):
    with refused(InputError, code, fact):
        plan(settings, **choices)


def random_settings(rng):
    def some(*items):
        return rng.sample(items, rng.randint(1, min(3, len(items))))

    pairs = [("12.6", "2.7.0"), ("12.8", "2.10.0"), ("13.0", "2.11.0"), ("12.8", "2.11.0")]
    sets = [("default", "default"), ("old", "7.0 8.0"), ("h-1", "9.0a"), ("new", "12.0f+PTX")]
    return {
        "python": [json.dumps(each) for each in some("3.10", "3.12", "3.14")],
        "backends": [json.dumps(each) for each in some("cuda", "cpu")],
        "targets": [f'{{ cuda = "{cuda}", torch = "{torch}" }}' for cuda, torch in some(*pairs)],
        "archs": [f'{name} = "{text}"' for name, text in some(*sets)],
    }


def as_toml(settings):
    lists = {key: ", ".join(items) for key, items in settings.items()}
    return "\n".join(f"{k} = {{{v}}}" if k == "archs" else f"{k} = [{v}]" for k, v in lists.items())


@pytest.mark.parametrize("seed", range(40))
def test_any_matrix_has_buildable_distinct_cells_whatever_the_order(plan, seed):
    rng = random.Random(seed)
    settings, script = random_settings(rng), rng.choice(["", OURS + STABLE])
    matrix = plan(as_toml(settings), script)
    assert matrix.cells or matrix.dropped
    assert len({(cell.label, cell.python) for cell in matrix.cells}) == len(matrix.cells)
    for cell in matrix.cells:
        facts = known_torches()[cell.torch.release]
        assert Version(f"1+{cell.label}").local == cell.label
        assert set(cell.archs.archs) <= archs_of(cell.cuda)
        assert bool(cell.archs) == (cell.backend == "cuda")
        assert (cuda_in_label(cell.torch.version) or facts.cuda) == cell.cuda
        assert facts.oldest_python <= cell.python <= facts.newest_python
    backwards = {key: items[::-1] for key, items in settings.items()}
    assert set(plan(as_toml(backwards), script).cells) == set(matrix.cells)
