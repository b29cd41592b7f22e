"""A combined wheel in dist/, in an index, under test-gpu and on its way to PyPI."""

import json
import os
import sys

import pytest

from kernelwright import process
from kernelwright.config import Config
from kernelwright.devices import Device, Driver, Gpus
from kernelwright.environment import Environment
from kernelwright.files import sha256_of
from kernelwright.gpu_testing import run_suites
from kernelwright.pipeline.dist import CombinedEntry, Dist
from kernelwright.project.planning import Project
from kernelwright.release.index import add_to_index
from kernelwright.release.uploads import choose_for_pypi
from kernelwright.reporting import reporting_to
from kernelwright.versions import Release
from kernelwright.wheel.description import describe_wheel

TORCH = {
    "__init__.py": "import types\nfrom . import version\n__version__ = version.__version__\n"
    "cuda = types.SimpleNamespace(is_available=lambda: True)",
    "version.py": "__version__ = '2.11.0+cu130'\ncuda = '13.0'",
}
PACKAGE = "import ctypes\nnumber = ctypes.CDLL(__path__[0] + '/libops.so').number()"
SUITE = "import demo, pytest\n@pytest.mark.gpu\ndef test_it():\n    assert demo.number == 11"


@pytest.fixture(scope="module")
def cells(shop):
    found = []
    for minor, cuda in ((10, "12.8"), (11, "13.0"), (14, "13.0")):
        library = shop.library(f"int number(void) {{ return {minor}; }}")
        files = {"demo/__init__.py": PACKAGE, "demo/libops.so": library}
        found.append(shop.cell(f"2.{minor}.0", cuda, files))
    return found


@pytest.fixture(scope="module")
def wheel(shop, cells):
    return shop.join(cells)


@pytest.fixture
def dist(tmp_path, cells, wheel):
    dist = Dist(tmp_path / "dist")
    dist.prepare()
    entries = [dist.publish(each, describe_wheel(each).record, "9.0", "sources") for each in cells]
    inputs = {each.cell: each.sha256 for each in entries}
    about = (f"combined/{wheel.name}", sha256_of(wheel), 1, "9.0", "sources", {}, inputs, "")
    dist.publish_combined(wheel, CombinedEntry("combined", *about))
    return dist


def test_it_is_outdated_when_a_cell_fails_and_goes_when_one_changes(dist, wheel, cells, tmp_path):
    dist.note_sources({".": "sources"})
    assert dist.holds(dist.combined()["combined"])
    dist.note_failure("cu130.torch2.14")
    assert f"combined/{wheel.name}" in dist.outdated()
    other = tmp_path / cells[2].name
    other.write_bytes(cells[2].read_bytes() + b"\0")
    dist.publish(other, describe_wheel(cells[2]).record, "9.0", "sources")
    assert not dist.combined()
    assert not (dist.folder / "combined" / wheel.name).exists()


@pytest.mark.parametrize("base_url", [None, "https://example.org/v1.0"])
def test_the_root_of_an_index_lists_it_alone(dist, wheel, tmp_path, base_url):
    for _ in range(2):
        add_to_index(dist.folder, tmp_path / "site", base_url, replace=False)
    (listed,) = json.loads((tmp_path / "site/demo/index.json").read_text())["files"]
    assert listed["url"] == f"{base_url or '../combined/demo'}/{wheel.name}"
    page = (tmp_path / "site/index.html").read_text()
    assert page.index("serves torch 2.10 for CUDA 12; 2.11, 2.14 for CUDA 13") < page.index(
        "<form>"
    )
    assert '<a href="demo/">demo</a>' in page


def test_pip_installs_it_from_the_root(dist, tmp_path, shop):
    add_to_index(dist.folder, tmp_path / "site", None, replace=False)
    pip = [
        sys.executable,
        "-m",
        "pip",
        "--isolated",
        "install",
        "--no-deps",
        "--no-compile",
        "demo",
    ]
    options = ["--index-url", (tmp_path / "site").as_uri(), "--target", tmp_path / "installed"]
    process.capture([*pip, *options, "--disable-pip-version-check"], env={})
    code = "import demo; print(demo.number)"
    assert shop.run(tmp_path / "installed", code, "2.14.0", "13.0") == "14"


def test_test_gpu_runs_the_build_that_this_torch_takes(dist, tmp_path, monkeypatch):
    gpus = Gpus([Device("H100", (9, 0))], Driver(Release(13, 0), "580.1"))
    monkeypatch.setattr(run_suites, "find_gpus", lambda env: gpus)
    files = {f"site/torch/{name}": text for name, text in TORCH.items()}
    for name, text in {**files, "project/test_it.py": SUITE}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "project/setup.py").touch()
    env = Environment({"PATH": os.environ["PATH"], "PYTHONPATH": str(tmp_path / "site")})
    project, said = Project.at(tmp_path / "project"), []
    with reporting_to(said.append):
        run_suites.WheelTests(project, dist.folder / "combined", env, True).on_gpu(required=True)
    results = json.loads((dist.folder / "combined/gpu-tests.json").read_text())["results"]
    assert [each["counts"]["passed"] for each in results] == [1]
    assert "[cu130.torch2.14]: torch 2.11.0+cu130 does not take this build" in said[-1]


def test_pypi_gets_a_pinned_wheel_only_with_a_note(cells, wheel):
    assert choose_for_pypi([wheel], cells[:1], Config()) == ([wheel], [])
    chosen, notes = choose_for_pypi(
        [wheel], cells[:1], Config(pypi_size_limit=wheel.stat().st_size - 1)
    )
    assert chosen == cells[:1]
    assert "over the limit" in notes[0]
    assert "pins torch==2.10.*" in notes[1]
    assert "combine = true" in choose_for_pypi([], cells[:1], Config())[1][0]
