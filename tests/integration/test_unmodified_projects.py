"""Projects whose setup.py knows nothing of kernelwright, with the real toolchain and torch."""

import json
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest

HABITS = Path(__file__).parents[1] / "projects/habits"
ONE_CELL = ("--torch", "2.11.0", "--archs", "8.0")


@pytest.fixture
def habit(project):
    def copy(name, settings=None, folder="project"):
        files = {"kernelwright.toml": settings} if settings else {}
        root = project("habits/common", files, folder=folder)
        shutil.copytree(HABITS / name, root, dirs_exist_ok=True)
        return root

    return copy


def wheels(root):
    return json.loads((root / "dist/manifest.json").read_text())["wheels"]


def git(root, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    return subprocess.check_output(["git", *identity, *arguments], cwd=root, text=True)


def test_a_project_that_asks_the_gpu_gets_the_cells_answer(cli, habit):
    root = habit("asks_the_gpu")
    refused = cli("build", root, "--archs", "8.0 9.0", status=1, code="failed-verification")
    assert "torch.cuda.get_device_capability() got the cell's answer, (8, 0)" in refused.stdout
    assert "device-code: " in refused.stderr and "9.0 machine code" in refused.stderr
    assert 'arch-flags = "override"' in refused.stderr
    assert not list(root.glob("dist/*/*.whl"))

    (root / "kernelwright.toml").write_text('arch-flags = "override"')
    cli("build", root, "--archs", "8.0 9.0")
    (wheel,) = wheels(root)
    assert wheel["archs"] == "8.0;9.0"
    assert wheel["path"].endswith("manylinux_2_28_x86_64.whl")
    assert any("-arch=sm_80 was replaced" in note for note in wheel["record"]["notes"])


def test_no_device_code_fails_and_init_finds_the_switch(cli, habit):
    root = habit("needs_a_switch")
    cli("build", root, *ONE_CELL, status=1, code="no-kernels")

    cli("init", root)
    # torch refuses every f target, and a cell ignores these two variables.
    ambient = {"TORCH_CUDA_ARCH_LIST": "7.5", "CUDA_HOME": "/nowhere"}
    built = cli("build", root, "--torch", "2.11.0", "--archs", "10.0f", **ambient)
    assert "can't be asked for 10.0f" in built.stdout
    assert wheels(root)[0]["archs"] == "10.0f"


def test_a_swallowed_compile_error_fails_the_cell(cli, habit):
    done = cli("build", habit("swallows_errors"), *ONE_CELL, status=1, code="swallowed-error")
    assert 'extra.cu(1): error: identifier "no_such_name" is undefined' in done.stderr


def test_a_binary_from_elsewhere_fails_the_cell(cli, habit, tmp_path):
    root = habit("downloads_a_binary")
    cli("init", root)
    cli("build", root, *ONE_CELL)
    with zipfile.ZipFile(root / "dist" / wheels(root)[0]["path"]) as wheel:
        release = wheel.extract("pkg/libkernel.so", tmp_path)

    (root / "kernelwright.toml").unlink()
    done = cli("build", root, *ONE_CELL, status=1, code="foreign-binary", PKG_RELEASE=release)
    assert "pkg/libkernel.so" in done.stderr
    (kept,) = wheels(root)
    assert kept["outdated"] and (root / "dist" / kept["path"]).exists()


def test_without_ninja_and_with_flags_that_mislead_torch(cli, habit):
    root = habit("without_ninja", "cxx-std = 20", folder="a $b: 'c' 核")
    done = cli("build", root, *ONE_CELL, LC_ALL="C", PYTHONCOERCECLOCALE=0, PYTHONUTF8=0)
    assert "cxx-std: -std=c++20 replaced -std=c++17" in done.stdout
    assert "no arch flags, so those for 8.0 were added" in done.stdout
    assert "compiled side by side" in done.stdout
    assert wheels(root)[0]["archs"] == "8.0"


def test_a_torch_free_makefile_finds_an_ordinary_toolkit(cli, habit):
    root = habit("calls_make", 'torch-abi = "none"')
    cli("build", root, *ONE_CELL)
    (entry,) = wheels(root)
    assert entry["path"].startswith("cu130.sm80/")
    with zipfile.ZipFile(root / "dist" / entry["path"]) as wheel:
        assert [name for name in wheel.namelist() if ".so" in name] == ["pkg/libkernel.so"]
        assert b"torch" not in wheel.read("pkg-0.0.0+cu130.sm80.dist-info/METADATA")


def test_git_the_parent_folder_and_an_unchanged_cell(cli, habit, tmp_path):
    root, notice = habit("uses_git"), tmp_path / "notice.txt"
    notice.write_text("first")
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Start"], ["tag", "0.1.1"]):
        git(root, *command)

    def build(*options, **variables):
        return cli("build", root, *ONE_CELL, *options, **variables).stdout

    build()
    (entry,) = wheels(root)
    assert "pkg-0.1.1+cu130.torch2.11.sm80.gabc-" in entry["path"]
    assert git(root, "status", "--porcelain") == ""
    assert "unchanged" in build()

    notice.write_text("other")
    again = build()
    assert "unchanged" not in again
    assert "Reused kernel.cu (" in again
    with zipfile.ZipFile(root / "dist" / wheels(root)[0]["path"]) as wheel:
        assert b"other" in wheel.read("pkg/version.py")


def test_twin_libraries_without_pyinit_and_a_forgotten_device_link(cli, habit):
    root = habit("twins")
    assert "a device link was added" in cli("build", root, *ONE_CELL).stdout
    with zipfile.ZipFile(root / "dist" / wheels(root)[0]["path"]) as wheel:
        assert {"pkg/_cpu.so", "pkg/_cuda.so"} <= set(wheel.namelist())


def test_a_shell_in_a_cell(cli, habit):
    script = 'nvcc -V; echo "$TORCH_CUDA_ARCH_LIST/$CUDAARCHS/$TVM_FFI_CUDA_ARCH_LIST"; touch new'
    root = habit("calls_make")
    done = cli("shell", root, "--archs", "8.0 9.0a+PTX", "-c", script)
    assert "release 13.0" in done.stdout
    assert "8.0;9.0a+PTX/80-real;90a-real;90a-virtual/8.0 9.0a" in done.stdout
    assert not (root / "new").exists()


def test_classic_is_trimmed(cli, project):
    root = project("classic")
    done = cli("build", root, "--archs", "9.0")
    (log,) = root.glob("dist/logs/*.log")
    for source in ("bind.cpp", "norm.cu", "scan.cu"):
        assert f"Compiled csrc/{source} (" in done.stdout
        assert f"csrc/{source}: trimmed (" in log.read_text()
    assert "(3 of 3)" in done.stdout
    assert "trimmed (" not in done.stdout
    assert wheels(root)[0]["archs"] == "9.0"


@pytest.mark.slow
@pytest.mark.parametrize("target", [("12.8", "2.10.0"), ("13.0", "2.11.0"), ("13.2", "2.16.0")])
def test_classic_equals_the_plain_compile(cli, project, target):
    root = project("classic")
    cell = ("--cuda", target[0], "--torch", target[1], "--python", "3.12", "--archs", "9.0")
    done = cli("build", root, *cell, "--self-check")
    assert done.stdout.count("equal the plain ones") == 3
    assert wheels(root)[0]["path"].endswith("manylinux_2_28_x86_64.whl")
