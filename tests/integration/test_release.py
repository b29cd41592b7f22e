"""`nox -s release` on a tiny project, and what a release refuses."""

import json
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest

from kernelwright.files import sha256_of

TINY = Path(__file__).parents[1] / "projects/tiny"
SETTINGS = 'targets = [{ cuda = "13.0" }]\npypi-cell = "cu130"\n[archs]\ndefault = "9.0"\n'
WHEEL = "tiny_ops-1.0+cu130-py3-none-manylinux_2_28_x86_64.whl"
PART = "build/release/wheels/cu130-default"
#: Each of TORCH_CHECK, -lineinfo and a device link puts paths into a plain build.
WITH_TORCH = {
    "tiny_ops/__init__.py": "",
    "csrc/check.cpp": """
        #include <c10/util/Exception.h>
        void check(int x) { TORCH_CHECK(x); }
        """,
    "setup.py": """
        from setuptools import setup
        from torch.utils.cpp_extension import BuildExtension, CUDAExtension

        sources = ["csrc/kernel.cu", "csrc/check.cpp"]
        flags = {"cxx": ["-g"], "nvcc": ["-lineinfo", "-rdc=true"]}
        setup(
            name="tiny-ops",
            packages=["tiny_ops"],
            ext_modules=[CUDAExtension("tiny_ops._C", sources, extra_compile_args=flags)],
            cmdclass={"build_ext": BuildExtension},
        )
        """,
}


def git(root, *commands):
    for command in commands:
        words = ["git", "-c", "user.name=t", "-c", "user.email=t@t", *command.split()]
        subprocess.run(words, cwd=root, check=True, capture_output=True)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def released_once(cli, environment, tmp_path_factory):
    root = shutil.copytree(TINY, tmp_path_factory.mktemp("released") / "tiny")
    (root / "kernelwright.toml").write_text(SETTINGS)
    cli("init", root)
    git(root, "init", "add .", "commit -m Start", "tag v1.0")
    command = [sys.executable, "-B", "-m", "nox", "--script-mode=none", "-s", "release"]
    subprocess.run(
        command, cwd=root, env={**environment.variables, "CUDA_VISIBLE_DEVICES": ""}, check=True
    )
    return root


@pytest.fixture
def root(released_once, tmp_path):
    return shutil.copytree(released_once, tmp_path / "tiny", symlinks=True)


def test_the_release_has_all_its_files(released_once, cli, tmp_path):
    out = released_once / "release"
    subprocess.run(["sha256sum", "--check", "--quiet", "SHA256SUMS"], cwd=out, check=True)
    manifest = json.loads((out / "release.json").read_text())
    assert (manifest["tag"], manifest["self_check"]["archs"]) == ("v1.0", "9.0")
    assert [(each["file"], each["gpu_tests"]) for each in manifest["wheels"]] == [(WHEEL, [])]
    with tarfile.open(out / manifest["sdist"]["file"]) as sdist:
        assert {"tiny_ops-1.0/csrc/step.h", "tiny_ops-1.0/kernelwright.toml"} < {*sdist.getnames()}

    sbom = json.loads((out / f"{WHEEL}.cdx.json").read_text())
    assert sbom["metadata"]["component"]["hashes"][0]["content"] == sha256_of(out / WHEEL)
    assert "tiny_ops/libtiny.so" in [each["name"] for each in sbom["components"]]
    assert "cuda-nvcc-impl" in [each["name"] for each in sbom["formulation"][0]["components"]]

    plain = WHEEL.replace("+cu130", "")
    assert {each.name for each in (out / "pypi").iterdir()} == {plain, "tiny_ops-1.0.tar.gz"}
    cli("verify", out / "pypi" / plain, "--archs", "9.0")
    cli("index", out, "--out", tmp_path)
    assert sha256_of(tmp_path / "cu130/tiny-ops" / WHEEL) == sha256_of(out / WHEEL)


def test_the_self_check_compared_the_kernels(released_once):
    log = released_once / "build/release/work/self-check/dist/logs/cu130-default.log"
    assert "2 kernels and" in log.read_text()
    assert "Checked csrc/kernel.cu" in log.read_text()


def test_a_cold_build_in_another_folder_gives_the_same_bytes(released_once, cli, tmp_path):
    git(tmp_path, f"clone {released_once} elsewhere")
    steps = ("--step", "sdist", "--step", "build")
    done = cli("release", tmp_path / "elsewhere", *steps, KERNELWRIGHT_CACHE_DIR=tmp_path / "cold")
    assert "Compiled csrc/kernel.cu" in done.stdout
    for name in (f"{PART}/{WHEEL}", "build/release/source/tiny_ops-1.0.tar.gz"):
        assert sha256_of(tmp_path / "elsewhere" / name) == sha256_of(released_once / name)


@pytest.mark.slow
@pytest.mark.parametrize("cuda", ["12.8", "13.0"])
def test_two_cold_builds_with_torchs_builder_are_equal(project, cli, tmp_path, cuda):
    digests = set()
    for folder in ("one", "deeper/an other"):
        root, cache = project("tiny", WITH_TORCH, folder=folder), tmp_path / f"cache-{len(folder)}"
        axes = ("--cuda", cuda, "--python", "3.12", "--archs", "9.0+PTX")
        cli("build", root, *axes, KERNELWRIGHT_CACHE_DIR=cache)
        (wheel,) = root.glob("dist/*/*.whl")
        digests.add(sha256_of(wheel))
    assert len(digests) == 1


@pytest.mark.slow
def test_a_nightly_needs_no_tag_and_names_its_commit(root, cli):
    git(root, "commit --allow-empty -m More")
    cli("release", root, "--nightly", CUDA_VISIBLE_DEVICES="")
    manifest = json.loads((root / "release/release.json").read_text())
    (wheel,) = (root / "release").glob("*.whl")
    version = wheel.name.split("-")[1]
    assert version.startswith("1.0.post1.dev")
    assert version.endswith(f"+cu130.g{manifest['commit'][:9]}")
    assert (manifest["tag"], manifest["sdist"], manifest["pypi"]) == (None, None, [])
    with zipfile.ZipFile(wheel) as archive:
        assert (
            f"Version: {version}\n"
            in archive.read(f"tiny_ops-{version}.dist-info/METADATA").decode()
        )


@pytest.mark.parametrize(
    ("change", "code", "facts"),
    [
        (lambda root: (root / "csrc/step.h").write_text(""), "uncommitted-files", ["csrc/step.h"]),
        (lambda root: (root / "csrc/new.cu").touch(), "uncommitted-files", ["csrc/new.cu"]),
        (lambda root: git(root, "tag -d v1.0"), "wrong-tag", ["--nightly"]),
        (lambda root: git(root, "tag -d v1.0", "tag v1.1"), "wrong-tag", [" 1.0", "v1.1"]),
        (lambda root: shutil.rmtree(root / ".git"), "no-commit", ["git"]),
        (lambda root: (root / "release/notes.txt").touch(), "foreign-files", ["notes.txt"]),
    ],
    ids=["changed", "untracked", "no-tag", "other-tag", "no-git", "foreign-file"],
)
def test_it_does_not_start(root, cli, change, code, facts):
    change(root)
    error = cli("release", root, status=2, code=code).stderr
    assert all(fact in error for fact in facts), error


def fail_on_a_gpu(root):
    result = {"sha256": sha256_of(root / PART / WHEEL), "gpu": "L4", "passed": False}
    (root / PART).with_name("gpu-tests.json").write_text(json.dumps({"results": [result]}))


@pytest.mark.parametrize(
    ("change", "code", "fact"),
    [
        (
            lambda root: shutil.rmtree(root / PART),
            "incomplete-release",
            "cu130-default: it was not built",
        ),
        (lambda root: (root / PART / WHEEL).write_text(""), "incomplete-release", WHEEL),
        (
            lambda root: edit_json(root / PART / "built.json", source="0"),
            "incomplete-release",
            "another sdist",
        ),
        (
            lambda root: (root / PART).with_name("self-check.json").unlink(),
            "unchecked-sources",
            "--step self-check",
        ),
        (fail_on_a_gpu, "tests-failed", " L4"),
        (lambda root: None, "no-gpu", "--require-gpu"),
    ],
    ids=["missing", "changed", "other-sdist", "no-self-check", "failed", "untested"],
)
def test_an_incomplete_set_leaves_the_last_release_alone(root, cli, change, code, fact):
    change(root)
    done = cli("release", root, "--step", "assemble", "--require-gpu", status=1, code=code)
    assert fact in done.stderr
    subprocess.run(["sha256sum", "--check", "SHA256SUMS"], cwd=root / "release", check=True)


def test_an_index_in_the_checkout_does_not_stop_the_next_release(root, cli):
    cli("index", "release", "--out", "site", cwd=root)
    cli("release", "--step", "sdist", "--step", "assemble", cwd=root)


def test_an_ignored_header_that_the_build_would_take_stops_it(root, cli):
    (root / ".git/info/exclude").write_text("tune.h\nnotes.txt\n")
    (root / "notes.txt").touch()
    (root / "csrc/origin.cpp").write_text(
        '#if __has_include("tune.h")\n#include "tune.h"\n#endif\n'
    )
    git(root, "commit -am Tune", "tag -f v1.0")
    (root / "csrc/tune.h").write_text("#define TILE 128\n")
    error = cli("release", root, "--step", "sdist", status=2, code="ignored-files").stderr
    assert "csrc/tune.h" in error and "notes.txt" not in error


def test_parts_of_another_commit_are_refused(root, cli):
    git(root, "commit --allow-empty -m More")
    cli("release", root, "--step", "build", status=2, code="other-commit")


def test_a_wheel_over_the_size_limit_is_named_with_its_archs(root, cli):
    git(root, "update-index --assume-unchanged kernelwright.toml")  # saves a second release
    (root / "kernelwright.toml").write_text(f'pypi-size-limit = "1K"\n{SETTINGS}')
    done = cli("release", root, "--step", "assemble", status=1, code="upload-limit")
    assert all(fact in done.stderr for fact in ("PyPI", " 1.0 KiB", "\n  9.0"))
