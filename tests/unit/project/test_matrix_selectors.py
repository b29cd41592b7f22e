"""Entries of `exclude` and `include` that name what the matrix doesn't have."""

import re

import pytest

from kernelwright.environment import Environment
from kernelwright.errors import InputError
from kernelwright.project.planning import MatrixOverrides, Project, plan_matrix
from kernelwright.versions import Release

pytestmark = pytest.mark.usefixtures("on_x86_64")

MATRIX = """\
python = ["3.11", "3.12"]
archs = { default = "8.0", hopper = "9.0a" }
targets = [
    { cuda = "12.8", torch = "2.10.0" },
    { cuda = "13.0", torch = "2.11.0", torch-index = "https://example.org/cu130" },
]
"""


@pytest.fixture
def cells(tmp_path):
    def plan(settings, **choices):
        (tmp_path / "kernelwright.toml").write_text(settings)
        (tmp_path / "setup.py").write_text("")
        return plan_matrix(Project.at(tmp_path), MatrixOverrides(**choices), Environment({})).cells

    return plan


@pytest.mark.parametrize(
    ("entry", "advice"),
    [
        ('archs = "hoper"', "Did you mean 'hopper'"),
        ('archs = "Hopper"', "Did you mean 'hopper'"),
        ('archs = "9.0a"', "Choose from: default, hopper"),
        ('cuda = "12.9"', "Did you mean '12.8'"),
        ('torch = "2.1.0"', "Did you mean '2.1[01].0'"),
        ('python = "3.13"', "Did you mean '3.1[12]'"),
        ('torch-index = "https://example.org/cu13"', "Did you mean '.*/cu130'"),
        ('torch-wheel = "torch.whl"', "Remove that key"),
    ],
)
def test_a_value_that_no_cell_has_is_refused(cells, entry, advice, refused):
    named = re.compile(rf"exclude\[0\]\.{entry.split()[0]}: .*\n{advice}")
    with refused(InputError, "unmatched-selector", named):
        cells(f"{MATRIX}exclude = [{{ {entry} }}]")


@pytest.mark.parametrize("key", ["include", "exclude"])
def test_a_misspelt_set_is_refused_where_none_is_configured(cells, key, refused):
    with refused(InputError, "bad-archs", "'hoper'", "'hopper'"):
        cells(f'{key} = [{{ archs = "hoper" }}]')


@pytest.mark.parametrize(
    "entry", ['archs = "hopper"', 'torch = "2.10"', 'torch-index = "https://example.org/cu130"']
)
def test_each_key_leaves_out_only_its_cells(cells, entry):
    assert len(cells(f"{MATRIX}exclude = [{{ {entry} }}]")) == 4


def test_an_entry_may_be_for_cells_that_this_run_does_not_plan(cells):
    settings = MATRIX + 'exclude = [{ cuda = "12.8", python = "3.11", archs = "hopper" }]'
    assert cells(settings, cudas=[Release(13, 0)], pythons=[Release(3, 12)], archs=["8.6"])
    assert cells('exclude = [{ cuda = "12.8", python = "3.14", archs = "ada" }]')
