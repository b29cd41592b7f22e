"""test-gpu with a pretend GPU and torch, and real wheels and pytest."""

import hashlib
import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from kernelwright.cell import TorchSource
from kernelwright.cli import main
from kernelwright.devices import Device, Driver, Gpus
from kernelwright.environment import Environment
from kernelwright.errors import InputError, KernelwrightError
from kernelwright.files import read_json
from kernelwright.gpu_testing import run_suites
from kernelwright.gpu_testing.suite import packages_in
from kernelwright.gpu_testing.wheels import find_wheels, machine_misfit, system_misfit
from kernelwright.pipeline.dist import Dist
from kernelwright.project.planning import Project
from kernelwright.record import BuildRecord
from kernelwright.reporting import reporting_to
from kernelwright.toolchain.torch import TorchInstall
from kernelwright.versions import Release
from kernelwright.wheel.archive import open_wheel
from kernelwright.wheel.description import describe_wheel

H100 = Device("H100", (9, 0))
DRIVER = Driver(Release(13, 0), "580.1")
FROM_WHEEL = "import demo\ndef test_it():\n    assert demo.ORIGIN == 'wheel'\n"
FAKE_TORCH = """
from types import SimpleNamespace
cuda = SimpleNamespace(is_available=lambda: {})
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def make_wheel(folder, label="cu130", *, tag="py3-none-any", files=None, metadata=None, **changes):
    facts = {"cuda": "13.0", "torch": "2.11.0", "torch_cuda": "13.0", "torch_abi": "stable"}
    facts |= {"nvcc": "", "host_compiler": "", "python": "3.12", "archs": "9.0"} | changes
    metadata = "Requires-Dist: torch>=2.10" if metadata is None else metadata
    path = folder / label / f"demo-1.0+{label}-{tag}.whl"
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for name, text in (files or {"demo/__init__.py": "ORIGIN = 'wheel'"}).items():
            archive.writestr(name, text)
        archive.writestr("demo-1.0.dist-info/METADATA", f"Name: demo\nVersion: 1.0\n{metadata}\n")
        if facts["archs"]:
            record = BuildRecord(cell=label, label=label, **facts)
            archive.writestr("demo-1.0.dist-info/kernelwright.json", record.to_json())
    return path


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A flat layout: the package's sources sit beside its tests."""
    monkeypatch.setattr(run_suites, "find_gpus", lambda env: Gpus([H100], DRIVER))
    write(tmp_path, {"site/torch/__init__.py": FAKE_TORCH.format(True)})
    write(tmp_path, {"site/torch/version.py": "__version__ = '2.11.0+cu130'\ncuda = '13.0'"})
    folder = tmp_path / "my project"
    write(folder, {"demo/__init__.py": "ORIGIN = 'checkout'", "tests/test_it.py": FROM_WHEEL})
    return folder


@pytest.fixture
def said():
    lines = []
    with reporting_to(lines.append):
        yield lines


@pytest.fixture
def gate(project, said):
    def call(*arguments, settings="", folder="dist", system=True, gpu=True, entry_points=False):
        write(project, {"setup.py": "", "kernelwright.toml": settings})
        variables = {"PATH": os.environ["PATH"], "PYTHONPATH": str(project.parent / "site")}
        if not entry_points:
            variables["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
        env = Environment(variables)
        tests = run_suites.WheelTests(Project.at(project), project / folder, env, system, arguments)
        if not gpu:
            return tests.without_gpu()
        tests.on_gpu(required=True)
        return (read_json(project / folder / "gpu-tests.json") or {}).get("results")

    return call


def test_no_gpu_skips_before_looking_for_wheels(gate, project, monkeypatch, said, refused):
    monkeypatch.setattr(run_suites, "find_gpus", lambda env: Gpus([], None, "no driver"))
    with refused(KernelwrightError, "no-gpu"):
        gate()
    assert main(["test-gpu", "--project", str(project)]) == 0
    assert said == ["Skipped the GPU tests: no driver."]


def test_missing_and_damaged_wheels_are_named(gate, project, refused):
    with refused(KernelwrightError, "no-wheels"):
        gate()
    write(project, {"dist/demo-1-py3-none-any.whl": "cut short"})
    with refused(InputError, "damaged-wheel", "any.whl"):
        gate()


def test_fails_if_no_wheel_fits(gate, project, refused):
    make_wheel(project / "dist", archs="8.0")
    with refused(KernelwrightError, "no-wheel-fits", re.compile(r"H100.*\n.* 8\.0")):
        gate()


def test_every_wheel_that_fits_is_tested_and_recorded(gate, project, said, refused):
    dist = project.parent / "elsewhere"
    make_wheel(dist, "bad", files={"demo.py": "ORIGIN = 'a broken wheel'"})
    good = make_wheel(dist, "good")
    make_wheel(dist, "old", archs="7.5")
    with refused(KernelwrightError, "tests-failed", "1 of 2", "demo-1.0+bad"):
        gate(folder=dist)

    assert [line.split(" demo")[0].strip() for line in said[-3:]] == ["FAILED", "passed", "not run"]
    stored = json.loads((dist / "gpu-tests.json").read_text())
    assert (stored["format"], stored["results"][0]["passed"]) == (1, False)
    assert stored["results"][1] == {
        "wheel": good.name,
        "sha256": hashlib.sha256(good.read_bytes()).hexdigest(),
        "gpu": "H100",
        "capability": "9.0",
        "driver": "580.1",
        "driver_cuda": "13.0",
        "torch": "2.11.0+cu130",
        "counts": {"passed": 1, "failed": 0, "skipped": 0, "on_gpu": 1},
        "problem": None,
        "passed": True,
    }


def test_results_from_other_gpus_stay_while_their_wheel_does(gate, project):
    digest = hashlib.sha256(make_wheel(project / "dist").read_bytes()).hexdigest()
    runs = [(digest, "A100"), (digest, "H100"), ("rebuilt since", "L4")]
    earlier = [{"sha256": sha, "gpu": gpu, "torch": "2.11.0+cu130"} for sha, gpu in runs]
    write(project, {"dist/gpu-tests.json": json.dumps({"format": 1, "results": earlier})})
    gate()
    stored = json.loads((project / "dist/gpu-tests.json").read_text())["results"]
    assert [(each["gpu"], each.get("passed")) for each in stored] == [
        ("A100", None),
        ("H100", True),
    ]


def publish(dist, wheel, sources):
    dist.note_sources({".": sources})
    dist.publish(wheel, describe_wheel(wheel).record, "9.0", sources)


@pytest.mark.parametrize(("gpu", "folder"), [(True, "dist"), (False, "dist/cu130")])
def test_a_wheel_that_is_not_current_is_never_passed(gate, project, tmp_path, gpu, folder, refused):
    dist = Dist(project / "dist", project)
    publish(dist, make_wheel(tmp_path), "first")
    dist.note_sources({".": "second"})
    with refused(KernelwrightError, "no-wheel-fits"):
        gate(gpu=gpu, folder=folder)
    dist.note_sources({".": "first"})
    dist.note_failure("cu130")
    with refused(KernelwrightError, "no-wheel-fits"):
        gate(gpu=gpu, folder=folder)


def test_another_projects_wheel_is_left_out_unless_the_folder_was_copied(gate, project, tmp_path):
    theirs = make_wheel(tmp_path, "cu128").rename(tmp_path / "other-1.0+cu128-py3-none-any.whl")
    publish(Dist(project / "dist", tmp_path / "other"), theirs, "theirs")
    assert [each["wheel"] for each in gate()] == [theirs.name]
    (project / "dist/gpu-tests.json").unlink()
    ours = make_wheel(tmp_path)
    publish(Dist(project / "dist", project), ours, "ours")
    assert [each["wheel"] for each in gate()] == [ours.name]


def test_passes_where_results_cannot_be_written(gate, project, said):
    make_wheel(project / "dist")
    (project / "dist/gpu-tests.json").mkdir()
    gate()
    assert "not recorded" in said[-1]


EDITABLE = """
import os, sys, importlib.machinery as m
class Finder:
    def find_spec(name, path=None, target=None):
        return m.PathFinder.find_spec(name, ["."]) if name == "demo" else None
sys.meta_path.insert(0, Finder)
os.hooked = True
"""
IN_A_CHILD = """
import subprocess, sys
def test_it():
    subprocess.run([sys.executable, "-c", "import demo; assert demo.ORIGIN == 'wheel'"], check=True)
"""


@pytest.mark.parametrize(
    "files",
    [
        {"conftest.py": "import sys; sys.path.insert(0, '.'); import demo"},
        {"tests/__init__.py": ""},
        {"pytest.ini": "[pytest]\npythonpath = .\naddopts = --import-mode=importlib"},
        {"../site/sitecustomize.py": EDITABLE, "conftest.py": "import os; os.hooked"},
        {"tests/test_it.py": IN_A_CHILD},
    ],
    ids=["conftest", "rootdir", "pythonpath", "editable", "child process"],
)
def test_the_checkout_never_shadows_the_wheel(gate, project, files):
    make_wheel(project / "dist", files={"demo/__init__.py": "ORIGIN = 'wheel'", "tests/a.py": ""})
    write(project, files)
    assert gate()[0]["counts"]["on_gpu"] == 1


@pytest.mark.parametrize("arguments", [[], ["-n", "1"]], ids=["alone", "xdist"])
def test_a_wheel_that_is_itself_a_pytest_plugin(gate, project, arguments):
    """pytest's own import hook takes over such a wheel's packages. Ours is one."""
    plugin = Path(run_suites.__file__).parent.with_name("pytest_plugin.py").read_text()
    files = {
        "demo/__init__.py": "ORIGIN = 'wheel'",
        "demo/plugin.py": plugin,
        "demo-1.0.dist-info/entry_points.txt": "[pytest11]\ndemo = demo.plugin",
        "demo-1.0.dist-info/RECORD": "demo/__init__.py,,\ndemo/plugin.py,,\n",
    }
    make_wheel(project / "dist", files=files)
    assert gate(*arguments, entry_points=True)[0]["passed"]


BY_PATH = """
import importlib.util as u, sys
sys.modules["demo"] = u.module_from_spec(u.spec_from_file_location("demo", "demo/__init__.py"))
def test_it(): pass
"""


@pytest.mark.parametrize(
    ("test", "problem"),
    [
        (BY_PATH, "demo was imported from"),
        ("def test_it(): pass", "imported nothing from the wheel, which holds demo"),
        ("import demo, pytest\ndef test_it(): pytest.skip()", "no GPU test ran"),
        ("import demo, os\ndef test_it(): os._exit(0)", "status 0 before it could report"),
        ("import demo.missing", "1 of the tests failed"),
    ],
    ids=["checkout", "unused", "skipped", "exited", "import error"],
)
def test_a_run_that_proves_nothing_fails(gate, project, said, test, problem, refused):
    make_wheel(project / "dist")
    write(project, {"tests/test_it.py": test})
    with refused(KernelwrightError, "tests-failed"):
        gate()
    assert problem in said[-1]


def test_a_torch_that_cannot_use_the_gpu_fails(gate, project, said):
    make_wheel(project / "dist")
    write(project, {"../site/torch/__init__.py": FAKE_TORCH.format(False)})
    with pytest.raises(KernelwrightError):
        gate()
    assert "can't use the GPU" in said[-1]


def test_arguments_reach_pytest(gate, project):
    make_wheel(project / "dist")
    write(project, {"more/test_more.py": FROM_WHEEL + "def test_bad(): assert False"})
    outcome = gate("-k", "not bad", settings='test-args = ["more"]')
    assert outcome[0]["counts"]["passed"] == 1


MARKED = """
import os, pytest
@pytest.mark.gpu("9.0")
def test_kernel(): assert False
@pytest.mark.skip
def test_other(): pass
def test_no_gpu_is_visible(): assert os.environ["CUDA_VISIBLE_DEVICES"] == ""
"""


def test_without_a_gpu_every_wheel_runs_and_gpu_tests_are_counted(gate, project, said):
    make_wheel(project / "dist", "cpu", backend="cpu", torch_abi="tied")
    make_wheel(project / "dist", "old", archs="7.5")
    make_wheel(project / "dist", "win", tag="py3-none-win_amd64")
    write(project, {"tests/test_marked.py": MARKED})
    gate(gpu=False)
    for line in said[-3:-1]:
        assert line.endswith(": 2 passed, 2 skipped (1 for a GPU)")
    assert said[-1].startswith("not run demo-1.0+win")
    assert not (project / "dist/gpu-tests.json").exists()


@pytest.mark.parametrize(
    ("test", "problem"),
    [
        ("import demo\ndef test_it(): assert False", "1 of the tests failed"),
        ("def test_it(): pass", "imported nothing from the wheel"),
        ("import demo", "pytest found no tests"),
    ],
    ids=["failed", "unused", "empty"],
)
def test_without_a_gpu_a_wheel_can_fail(gate, project, said, test, problem, refused):
    make_wheel(project / "dist")
    write(project, {"tests/test_it.py": test})
    with refused(KernelwrightError, "tests-failed"):
        gate(gpu=False)
    assert problem in said[-1]


@pytest.mark.parametrize(
    ("name", "gpu"), [("conftest.py", False), ("tests/test_it.py", False), ("conftest.py", True)]
)
def test_a_missing_test_dependency_is_named_with_its_setting(gate, project, name, gpu, refused):
    make_wheel(project / "dist")
    write(project, {name: "import demo, no_such_helper"})
    with refused(KernelwrightError, "missing-test-requirement") as caught:
        gate(gpu=gpu)
    advice = caught.value.advice
    assert "no_such_helper" in advice and "test-requires" in advice and "mark" not in advice


def test_the_wheels_own_commands_are_on_the_path(gate, project, said):
    files = {
        "demo/__init__.py": "import sys\ndef main(): print('wheel', *sys.argv[1:])",
        "demo-1.0.dist-info/entry_points.txt": "[console_scripts]\ndemo-tool = demo:main",
    }
    make_wheel(project / "dist", files=files)
    test = "def test_it(): assert subprocess.check_output(['demo-tool', 'a']) == b'wheel a\\n'"
    write(project, {"tests/test_it.py": f"import subprocess\n{test}"})
    gate(gpu=False)
    assert said[-1].startswith("passed")


def test_a_suite_that_skips_itself_whole_is_not_called_passed(gate, project, said):
    make_wheel(project / "dist")
    write(project, {"tests/test_it.py": "import pytest\npytest.skip(allow_module_level=True)"})
    gate(gpu=False)
    assert said[-1].startswith("skipped demo")


def test_system_mode_needs_none_of_the_build_tools():
    script = "import sys, kernelwright.gpu_testing.run_suites; print(*sys.modules)"
    variables = {"PYTHONPATH": str(Path(run_suites.__file__).parents[2])}
    loaded = subprocess.check_output([sys.executable, "-c", script], env=variables, text=True)
    tools = {"elftools", "filelock", "psutil", "rattler", "rich", "setuptools", "uv", "wheel"}
    assert tools.isdisjoint(loaded.split())


def test_provisions_what_the_wheel_was_built_with(gate, project, monkeypatch):
    asked = []

    def provision(*arguments):
        asked.append(arguments[:4])
        return SimpleNamespace(python=Path(sys.executable))

    monkeypatch.setattr("kernelwright.provision.python_env.provision_python_env", provision)
    needs = "Requires-Dist: torch>=2.10\nRequires-Dist: numpy>=2"
    make_wheel(project / "dist", "a", metadata=needs, torch_abi="none")
    make_wheel(project / "dist", "b", metadata=needs, torch_abi="none")
    nightly = TorchSource("2.11.0", index="nightly")
    monkeypatch.setattr(run_suites.WheelTests, "_torch_sources", {"b": nightly})
    assert len(gate(settings='test-requires = ["einops"]', system=False)) == 2
    assert asked == [
        ((3, 12), torch, (13, 0), ["pytest", "numpy>=2", "einops"])
        for torch in (TorchSource("2.11.0"), nightly)
    ]


@pytest.mark.parametrize(
    ("wheel", "reason"),
    [
        ({"archs": "9.0a", "cuda": "13.2"}, None),
        ({"archs": "8.0+PTX", "cuda": "12.8"}, None),
        ({"archs": "8.0+PTX", "cuda": "13.2"}, "only its PTX suits 9.0"),
        ({"archs": "8.6;10.0+PTX"}, "none of it runs on 9.0"),
        ({"cuda": "14.0"}, "needs a driver for CUDA 14"),
        ({"tag": "py3-none-win_amd64"}, "it is for win_amd64"),
        ({"archs": ""}, "no build record"),
        ({"files": {"demo_kernel_cache/op.so": ""}}, "it is a kernel-cache wheel"),
        ({"files": {"demo_kernel_cache/op.so": "", "demo/__init__.py": ""}}, None),
        ({"backend": "cpu", "cuda": ""}, "it is a cpu build"),
    ],
)
def test_fit_to_the_machine(tmp_path, wheel, reason):
    make_wheel(tmp_path, **wheel)
    misfit = machine_misfit(find_wheels(tmp_path)[0], H100, DRIVER)
    assert reason in misfit if reason else misfit is None


CU130 = TorchInstall(Path(), "2.11.0+cu130", Release(13, 0), None, True)


@pytest.mark.parametrize(
    ("wheel", "torch", "reason"),
    [
        ({"cuda": "12.8"}, CU130, None),
        ({"cuda": "13.2", "torch_abi": "tied"}, CU130, None),
        ({"cuda": "12.8", "torch_abi": "tied"}, CU130, "needs a torch for CUDA 12"),
        ({"metadata": "Requires-Dist: torch==2.10.*"}, CU130, "needs torch==2.10.*"),
        ({"metadata": "Requires-Dist: torch<2; extra == 'old'"}, CU130, None),
        ({"metadata": "Requires-Python: <3.9"}, CU130, "needs Python <3.9"),
        ({"tag": "cp38-cp38-any"}, CU130, "it is for cp38-cp38"),
        ({}, TorchInstall(Path(), "2.11.0+cpu", None, None, True), "needs a CUDA build"),
        ({}, None, "this Python has none"),
        ({"torch_abi": "none", "metadata": ""}, None, None),
    ],
)
def test_fit_to_the_system_interpreter(tmp_path, wheel, torch, reason):
    make_wheel(tmp_path, **wheel)
    misfit = system_misfit(find_wheels(tmp_path)[0], torch)
    assert reason in misfit if reason else misfit is None


def test_finds_the_packages_of_any_layout(tmp_path):
    names = [
        "a/__init__.py",
        "a/sub/__init__.py",
        "a.libs/libx-12ab.so",
        "b.cpython-312-x86_64-linux-gnu.so",
        "demo-1.0.data/platlib/c.py",
        "demo-1.0.data/scripts/tool.py",
        "shared/d/__init__.py",
        "tests/__init__.py",
    ]
    make_wheel(tmp_path, files=dict.fromkeys(names, ""))
    with open_wheel(find_wheels(tmp_path)[0].path) as archive:
        archive.install(tmp_path / "site")
    assert packages_in(tmp_path / "site") == ["a", "b", "c", "shared.d"]
