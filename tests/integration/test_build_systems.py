"""CMake and meson projects, in real cells."""

import json
import subprocess
import sys
import zipfile

import pytest


def only_wheel(root):
    (entry,) = json.loads((root / "dist/manifest.json").read_text())["wheels"]
    return entry


def test_cmakes_native_archs_are_the_cells(cli, project, tmp_path):
    root = project("cmake")
    done = cli("build", root, "--cuda", "13.0", "--archs", "8.0 9.0a")
    assert "Compiled csrc/twice.cu" in done.stdout
    assert "CMakeCUDACompiler" not in done.stdout
    assert only_wheel(root)["archs"] == "8.0;9.0a"
    with zipfile.ZipFile(root / "dist" / only_wheel(root)["path"]) as wheel:
        wheel.extractall(tmp_path / "site")
    script = "import cmake_ops; print(cmake_ops.answer())"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path / "site") == b"42\n"


@pytest.mark.slow
def test_meson_finds_cuda(cli, project):
    root = project("meson")
    cli("build", root, "--cuda", "13.0", "--archs", "8.0")
    assert only_wheel(root)["archs"] == "8.0"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "script", "line", "cause"),
    [
        ("cmake", "CMakeLists.txt", "find_package(Absent REQUIRED)", "Error at CMakeLists.txt:"),
        ("meson", "meson.build", "find_program('Absent')", "meson failed:\nmeson.build:"),
    ],
    ids=["cmake", "meson"],
)
def test_a_missing_package_is_the_cause_and_not_a_probe(cli, project, name, script, line, cause):
    root = project(name)
    with (root / script).open("a") as file:
        print(line, file=file)
    said = cli(
        "build", root, "--cuda", "13.0", "--archs", "8.0", status=1, code="configure-failed"
    ).stderr
    assert cause in said
    assert "Absent was not found" in said
    assert "did not link" not in said
