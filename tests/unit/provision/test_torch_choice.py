"""Which builds of torch a matrix gets: from the tables, the indexes and the lock file."""

import platform
import random

import pytest

from kernelwright.cli import main
from kernelwright.config import values
from kernelwright.errors import ConfigError, InputError
from kernelwright.matrix.torch_builds import known_versions
from kernelwright.platforms import Platform
from kernelwright.project.combined_wheels import combinations
from kernelwright.project.own_torch import own_torch_range
from kernelwright.project.planning import (
    MatrixOverrides,
    Project,
    plan_matrix,
    project_of,
    require_cells,
)
from kernelwright.provision.pins import Lock
from kernelwright.release.steps import groups_of
from kernelwright.versions import FreeThreaded, Release, parse_python

NEWEST = str(known_versions()[-1])
NEEDS_CUDA = ["cuda-toolkit[cublas,cudart]==13.4.1; platform_system == 'Linux'"]


@pytest.fixture
def root(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/setup.py").touch()
    return tmp_path / "project"


@pytest.fixture
def plan(root, env_with, stand_in, on_x86_64):
    stand_in.publish("simple", "cuda-toolkit", "13.4.1")

    def make(settings="", variables=(), **options):
        python = "" if "python = [" in settings else 'python = "3.12"\n'
        (root / "kernelwright.toml").write_text(f'{python}archs = "9.0"\n{settings}')
        env = env_with(**dict(variables))
        return plan_matrix(Project.at(root), MatrixOverrides(**options), env)

    return make


def builds(matrix):
    return [f"{cell.torch.version} {cell.cuda}" for cell in matrix.cells]


def lock(root, *entries):
    names = {f"torch-{torch}-cuda{cuda}-py3.12": [] for torch, cuda in map(str.split, entries)}
    (root / "kernelwright.lock").write_text(Lock("linux-64", {}, names).text())


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ('torch = ">=2.9,<2.12"', ["2.9.1 12.8", "2.10.0 12.8", "2.11.0 13.0"]),
        ('torch = ["2.12.*", "2.9.0"]', ["2.12.1 13.0", "2.9.0 12.8"]),
        ('torch = "~=2.12.0,!=2.12.1"', ["2.12.0 13.0"]),
        ('cuda = ["12.8", "13.0"]', ["2.10.0 12.8", "2.11.0 13.0"]),
        ('torch = "2.11.0"\ncuda = "12.8"', ["2.11.0+cu128 12.8"]),
        ('torch = "2.11.0+cu128"', ["2.11.0+cu128 12.8"]),
        ('torch = "2.11.0+cu130"', ["2.11.0 13.0"]),
        ('torch = "2.9.1"\ncuda = "12.6"', ["2.9.1+cu126 12.6"]),
        ('torch = ">=2.9,<2.12"\nexclude = [{ torch = "<2.11" }]', ["2.11.0 13.0"]),
        ('torch = "2.11.0"\ntargets = [{ cuda = "12.8" }]', ["2.11.0 13.0", "2.10.0 12.8"]),
    ],
)
def test_the_tables_answer_without_a_request(plan, stand_in, settings, expected):
    assert builds(plan(settings)) == expected
    assert not stand_in.requests


def test_each_listed_cuda_is_built_where_it_is_published(plan, stand_in):
    matrix = plan('torch = ">=2.10,<2.13"\ncuda = ["12.8", "13.0"]')
    assert [(cell.label, cell.torch.index) for cell in matrix.cells] == [
        ("cu128.torch2.10.sm90", None),
        ("cu128.torch2.11.sm90", f"{stand_in.url}/whl/cu128"),
        ("cu130.torch2.10.sm90", f"{stand_in.url}/whl/cu130"),
        ("cu130.torch2.11.sm90", None),
        ("cu130.torch2.12.sm90", None),
    ]
    assert "2.12.1 for CUDA 12.8" in matrix.dropped[0].reason


def test_an_option_replaces_only_its_own_axis(plan):
    settings = 'torch = ">=2.10,<2.12"\ncuda = "13.0"'
    assert builds(plan(settings, cudas=[Release(12, 8)])) == ["2.10.0 12.8", "2.11.0+cu128 12.8"]
    assert builds(plan(settings, torches=["2.12.0"])) == ["2.12.0 13.0"]


def test_an_unpublished_pair_says_which_torch_stands_in(plan):
    matrix = plan('torch = "2.11.0"\ncuda = "13.1"')
    assert builds(matrix) == ["2.11.0 13.1"]
    assert "the one for CUDA 13.0 is used" in matrix.notes[0]


def test_newer_releases_are_found_on_the_indexes(plan, stand_in, tmp_path):
    for version in ("2.90.0", "2.90.1", "2.91.0rc1"):
        stand_in.publish_torch("simple", version, "13.4", abi="cp312", needs=NEEDS_CUDA)
    stand_in.publish_torch("whl/cu132", "2.90.1+cu132", "13.2", abi="cp312")
    assert builds(plan(f'torch = ">={NEWEST}"'))[1:] == ["2.90.1 13.4"]
    stand_in.missing_status = 403
    assert builds(plan('torch = "latest"\ncuda = "13.2"')) == ["2.90.1+cu132 13.2"]
    assert not plan('torch = "latest"\ncuda = "13.0"').notes
    matrix = plan('torch = "latest"\npython = ["3.12", "3.13"]')
    assert builds(matrix) == ["2.90.1 13.4"]
    assert "exists for Python 3.12, not 3.13" in matrix.dropped[0].reason
    stand_in.requests.clear()
    plan('torch = "latest"')
    assert not stand_in.requests
    assert not (tmp_path / "home").exists() and not (tmp_path / "user/.cache").exists()


@pytest.mark.parametrize("variables", [{"UV_OFFLINE": "1"}, {}])
def test_without_an_index_the_tables_serve_with_a_note(plan, stand_in, variables):
    stand_in.login = "not:given"
    matrix = plan('torch = "latest"', variables)
    assert [cell.torch.version for cell in matrix.cells] == [NEWEST]
    assert "Our tables serve" in matrix.notes[0]
    assert bool(stand_in.requests) != bool(variables)


def test_nightlies_come_from_their_channel(plan, stand_in):
    for day in ("20270101", "20270102"):
        stand_in.publish_torch("whl/nightly/cu130", f"2.90.0.dev{day}+cu130", "13.0", abi="cp312")
    for wanted, day in (("nightly", "20270102"), ("2.90.0.dev20270101", "20270101")):
        (cell,) = plan(f'torch = "{wanted}"\ncuda = "13.0"').cells
        assert cell.torch.version == f"2.90.0.dev{day}+cu130"
        assert cell.torch.index == f"{stand_in.url}/whl/nightly/cu130"


@pytest.fixture
def arm_torches(stand_in):
    for channel, version, cuda in (
        ("whl/cu129", "2.8.0+cu129", "12.9"),
        ("simple", "2.9.1", None),
        ("whl/cu128", "2.10.0+cu128", "12.8"),
        ("simple", "2.11.0", "13.0"),
        ("simple", "2.13.0", "13.0"),
    ):
        stand_in.publish_torch(channel, version, cuda, abi="cp312", machine="aarch64")


@pytest.mark.parametrize("here", ["x86_64", "aarch64"])
def test_aarch64_gets_builds_that_have_cuda(plan, arm_torches, monkeypatch, here):
    monkeypatch.setattr(platform, "machine", lambda: here)
    matrix = plan('torch = ">=2.8,<2.12"\n' + 'platform = "arm64"' * (here == "x86_64"))
    assert builds(matrix) == ["2.8.0+cu129 12.9", "2.10.0+cu128 12.8", "2.11.0 13.0"]
    assert matrix.cells[-1].id == "cu130-torch2.11-py3.12-sm90-aarch64"


@pytest.mark.parametrize("settings", ['torch = "2.9.1"', 'torch = "2.12.1"'])
def test_a_torch_without_an_aarch64_build_is_refused_with_those_that_have_one(
    plan, arm_torches, refused, settings
):
    with refused(ConfigError, "no-cells", "aarch64", "builds of 2.11.0, 2.13.0."):
        require_cells(plan(f'platform = "aarch64"\n{settings}'))


def test_a_torch_wheel_for_another_platform_is_refused(plan, root, refused):
    wheel = root / "torch-2.11.0+cu130-cp312-cp312-manylinux_2_28_x86_64.whl"
    wheel.touch()
    with refused(ConfigError, "no-cells", "is not for aarch64"):
        require_cells(plan(f'platform = "aarch64"\ntargets = [{{ torch-wheel = "{wheel}" }}]'))


def test_platform_is_an_axis_that_entries_select(plan, arm_torches):
    def ids(settings, **options):
        cells = plan(f'torch = ["2.11.0", "2.13.0"]\n{settings}', **options).cells
        return [cell.id.removeprefix("cu130-torch").replace("-py3.12-sm90", "") for cell in cells]

    both, one = 'platform = ["x86_64", "aarch64"]\n', '[{ platform = "aarch64", torch = "2.11" }]'
    assert ids(both) == ["2.11", "2.13", "2.11-aarch64", "2.13-aarch64"]
    assert ids(f"{both}exclude = {one}") == ["2.11", "2.13", "2.13-aarch64"]
    assert ids(f"include = {one}") == ["2.11", "2.13", "2.11-aarch64"]
    assert ids(f"include = {one}", platforms=[Platform("x86_64")]) == ["2.11", "2.13"]


def test_each_platform_has_its_own_groups_and_combined_wheels(plan, arm_torches):
    cells = plan('torch = ["2.11.0", "2.13.0"]\nplatform = ["x86_64", "aarch64"]').cells
    assert groups_of(cells) == {"cu130-sm90": cells[:2], "cu130-sm90-aarch64": cells[2:]}
    assert combinations(cells) == [
        ("combined-py3.12", "combined", cells[:2]),
        ("combined-py3.12-aarch64", "combined", cells[2:]),
    ]


def test_a_lock_fixes_the_choice(plan, stand_in, root):
    stand_in.publish_torch("simple", "2.90.0", "13.4", abi="cp312", needs=NEEDS_CUDA)
    lock(root, "2.12.0 13.0", "2.13.0 13.0")
    assert builds(plan('torch = ">=2.12"')) == ["2.12.0 13.0", "2.13.0 13.0"]
    assert builds(plan('torch = "latest"')) == ["2.13.0 13.0"]
    lock(root, "2.80.0 13.3", "2.81.0.dev1+cu132 13.2")
    assert builds(plan('torch = "latest"')) == ["2.80.0 13.3"]
    assert builds(plan('torch = "nightly"\ncuda = "13.2"')) == ["2.81.0.dev1+cu132 13.2"]
    assert not stand_in.requests
    assert builds(plan('torch = "latest"', {"KERNELWRIGHT_LOCKED": "0"})) == ["2.90.0 13.4"]


def test_a_lock_on_the_build_from_pypi_still_holds(plan, root):
    lock(root, "2.9.1 12.6")
    assert builds(plan('targets = [{ cuda = "12.6", torch = "2.9.1" }]')) == ["2.9.1 12.6"]


def test_overrides_reach_only_their_cells(plan, root):
    matrix = plan("""
        torch = ["2.11.0", "2.14.0"]
        backends = ["cuda", "cpu"]
        env = { A = "all", B = "all" }
        overrides = [
            { torch = ">=2.14", env = { A = "new" }, cxx-std = 20 },
            { backend = "cpu", env = { B = "cpu" } },
            { archs = "9.0", torch = "2.11", build-requires = ["x"] },
        ]""")
    configs = [project_of(cell, Project.at(root)).config for cell in matrix.cells]
    assert [(*each.env.values(), each.cxx_std, *each.build_requires) for each in configs] == [
        ("all", "all", None, "x"),
        ("new", "all", 20),
        ("all", "cpu", None),
        ("new", "cpu", 20),
    ]


@pytest.mark.parametrize(
    ("settings", "code", "fact"),
    [
        ('torch = ">=two"', "bad-torch-range", "'>=two'"),
        ('torch = "newest"', "bad-torch-version", "'newest'"),
        ('torch = ">=9"', "no-such-torch", ">=9"),
        ('torch = "2.11.0+cpu"', "wrong-torch-build", "2.11.0+cpu"),
        ('torch = "nightly"', "no-such-torch", "nightly"),
        (
            'targets = [{ torch = ">=2.10", torch-wheel = "t.whl" }]',
            "conflicting-settings",
            "targets[0]",
        ),
        ('overrides = [{ python = "3.13", cxx-std = 20 }]', "unmatched-selector", "'3.13'"),
        ('python = ["3.12t"]', "unsupported-python", "3.13t"),
    ],
)
def test_nonsense_is_refused(plan, settings, code, fact, refused):
    with refused(InputError, code, fact):
        plan(settings)


def test_a_free_threaded_python_has_cells_of_its_own(plan):
    matrix = plan('python = ["3.14", "3.14t", "cp313t"]\ntorch = "2.14.0"')
    assert [cell.tags[2] for cell in matrix.cells] == ["py3.14", "py3.14t"]
    assert "does not exist for Python 3.13t" in matrix.dropped[0].reason
    assert len({parse_python("3.14t", ""), FreeThreaded(3, 14), Release(3, 14)}) == 2


@pytest.mark.parametrize(
    "files",
    [
        {"pyproject.toml": "[project]\ndependencies = ['torchvision<1', 'Torch<2.11']"},
        {"setup.cfg": "[options]\ninstall_requires =\n  numpy\n  torch<2.11"},
        {"setup.py": "A = ['torch<2.11']\nsetup(install_requires=A, tests_require=['torch<2'])"},
        {"setup.py": "setup(install_requires=read('needs.txt'))", "needs.txt": "torch<2.11 # why"},
    ],
)
def test_a_torch_outside_the_projects_own_range_is_named(plan, root, files):
    for name, text in files.items():
        (root / name).write_text(text)
    assert str(own_torch_range(root)) == "<2.11"
    assert "torch<2.11, which rules out 2.11.0." in plan('torch = ">=2.10,<2.12"').notes[0]


@pytest.mark.parametrize(
    ("own", "written", "is_outside"),
    [
        (">=2.4,<2.12", ">=2.6,<2.12", False),
        ("==2.9.0", ">=2.9,==2.9.0", False),
        ("<2", None, True),
    ],
)
def test_init_writes_a_range_that_the_project_admits(root, capsys, own, written, is_outside):
    (root / "setup.py").write_text(f"setup(install_requires=['torch{own}'])")
    assert main(["init", str(root)]) == 0
    assert ("rules out" in capsys.readouterr().out) == is_outside
    if written:
        assert f'torch = "{written}"' in (root / "kernelwright.toml").read_text()


def test_a_range_in_an_option_keeps_its_comma(root, capsys, on_x86_64):
    assert main(["plan", str(root), "--python=3.12", "--torch", ">=2.10, <2.12"]) == 0
    cells = capsys.readouterr().out.split("\n\n")[0].splitlines()[2:]
    assert [line.split()[2] for line in cells] == ["2.10.0", "2.11.0"]


def test_any_text_is_read_or_refused():
    rng = random.Random(0)
    words = [*"2 . 11 * , < >= == = ~= + cu128 latest é".split(), " "]
    for _ in range(2000):
        try:
            choice = values.torch_choice("".join(rng.choices(words, k=rng.randint(0, 6))), "x")
        except InputError:
            continue
        assert values.torch_choice(choice, "x") == choice
