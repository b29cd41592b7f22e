"""What a companion takes from its parent, and how its own keys are overridden."""

import pytest

from kernelwright.config import load_config
from kernelwright.environment import Environment
from kernelwright.errors import InputError
from kernelwright.project.companion_settings import Companion
from kernelwright.project.planning import MatrixOverrides, Project, plan_matrix, project_of

pytestmark = pytest.mark.usefixtures("on_x86_64")

PARENT = """
companions = ["extra"]
kernels = "kernels.py"
python = ["3.11", "3.12"]
targets = [{ cuda = "12.8", torch = "2.10.0" }]
archs = { ampere = "8.0", hopper = "9.0" }
exclude = [{ python = "3.12", archs = "hopper" }]
ptx = "highest"
fast = false
drop-flags = ["-G"]
"""
KERNELS = "from kernelwright.jit import Kernels\nk = Kernels('p', __file__)\nk.add('a', 'a.cu')"


@pytest.fixture
def parent(tmp_path):
    def write(companion, settings=PARENT):
        (tmp_path / "extra").mkdir()
        for folder, text in ((tmp_path, settings), (tmp_path / "extra", companion)):
            (folder / "setup.py").touch()
            (folder / "kernelwright.toml").write_text(text)
        (tmp_path / "kernels.py").write_text(KERNELS)
        return Project.at(tmp_path)

    return write


def cells_of(project):
    cells = plan_matrix(project, MatrixOverrides(), Environment({})).cells
    extra = [cell for cell in cells if cell.id.endswith("-extra")]
    return [cell for cell in cells if cell not in extra], extra


@pytest.mark.parametrize("settings", ["", "[kernel-cache]"])
def test_any_companion_lands_in_its_parents_channels(parent, settings):
    own, extra = cells_of(parent(settings))
    assert len(own) == 3
    assert [(c.label, c.python, c.archs) for c in extra] == [
        (c.label, c.python, c.archs) for c in own
    ]


def test_its_own_axis_wins_though_the_parent_excludes_other_values(parent):
    _, extra = cells_of(parent('archs = { ada = "8.9" }'))
    assert [str(cell.archs) for cell in extra] == ["8.9+PTX", "8.9+PTX"]


def test_a_torch_wheel_is_still_found_from_the_parents_folder(parent, tmp_path):
    name = "torch-2.10.0+cu128-cp311-cp311-linux_x86_64.whl"
    (tmp_path / name).touch()
    settings = f'companions = "extra"\npython = "3.11"\ntargets = {{ torch-wheel = "{name}" }}'
    (own,), (extra,) = cells_of(parent("", settings))
    assert extra.torch == own.torch


@pytest.mark.parametrize(("settings", "inherits"), [("", False), ("[kernel-cache]", True)])
def test_only_a_kernel_cache_compiles_with_its_parents_settings(parent, settings, inherits):
    project = parent(settings)
    config = project_of(cells_of(project)[1][0], project).config
    assert (config.fast, config.drop_flags) == ((False, ("-G",)) if inherits else (True, ()))


def test_config_settings_beat_variables_which_beat_the_file(parent):
    root = (
        parent('kernel-cache = { label = "file", archs = "8.0", build-dir = "b" }').root / "extra"
    )
    variables = {
        "KERNELWRIGHT_KERNEL_CACHE_LABEL": "variable",
        "KERNELWRIGHT_KERNEL_CACHE_INCREMENTAL": "0",
        "TORCH_CUDA_ARCH_LIST": "8.6",
        "TVM_FFI_CUDA_ARCH_LIST": "8.9",
    }
    given = {"label": "setting", "specs": ["a,b", "c"], "verbose": ""}
    companion = Companion.at(root, load_config(root), Environment(variables), given)
    assert vars(companion.settings) == {
        "runtime": "..",
        "specs": ("a", "b", "c"),
        "archs": "8.9",
        "label": "setting",
        "build_dir": "b",
        "verbose": True,
        "incremental": False,
    }
    assert companion.origins["archs"] == "TVM_FFI_CUDA_ARCH_LIST"


def test_a_misspelt_key_is_refused_as_any_other_is(tmp_path, refused):
    (tmp_path / "kernelwright.toml").write_text('kernel-cache = { spec = "a" }')
    with refused(InputError, "unknown-setting", "'spec'", "'specs'"):
        load_config(tmp_path)
