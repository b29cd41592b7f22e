"""A project that was last built with 0.1.0 is built with today's code, on top of its old files."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

RELEASED = Path(__file__).parents[1] / "data/0.1.0"


def key_paths(value, prefix=""):
    """Yields every key of a JSON value, such as `.cells.id`, but for those that are data."""
    if isinstance(value, list):
        for each in value:
            yield from key_paths(each, prefix)
    elif isinstance(value, dict) and not prefix.endswith((".per_arch", ".per_kernel")):
        for key, each in value.items():
            yield f"{prefix}.{key}"
            yield from key_paths(each, f"{prefix}.{key}")


def lost_keys(old_name, new_text):
    old = json.loads((RELEASED / old_name).read_text())
    return set(key_paths(old)) - set(key_paths(json.loads(new_text)))


@pytest.fixture(scope="module")
def upgraded(cli, tmp_path_factory):
    """The project at its next version, built into a dist/ that has the old manifest."""
    root = shutil.copytree(RELEASED / "project", tmp_path_factory.mktemp("upgraded") / "tiny")
    setup = root / "setup.py"
    setup.write_text(setup.read_text().replace('version="1.0"', 'version="1.1"'))
    (root / "dist").mkdir()
    shutil.copy(RELEASED / "manifest.json", root / "dist")
    cli("build", root)
    return root


def test_the_manifest_is_brought_up_to_date(upgraded):
    text = (upgraded / "dist/manifest.json").read_text()
    (entry,) = json.loads(text)["wheels"]
    assert entry["path"].startswith("cu130/tiny_ops-1.1+cu130-")
    assert lost_keys("manifest.json", text) == set()


@pytest.mark.parametrize("command", ["plan", "verify", "doctor", "cache"])
def test_json_output_keeps_its_keys(upgraded, cli, toolchain, command):
    (wheel,) = upgraded.glob("dist/*/*.whl")
    arguments = [wheel, "--offline", "--gpu", "H100"] if command == "verify" else []
    tools = {"CUDA_HOME": toolchain.toolkit.root, "CXX": toolchain.host.cxx[0]}
    done = cli(command, *arguments, "--json", cwd=upgraded, **tools)
    assert lost_keys(f"output/{command}.json", done.stdout) == set()


def test_the_index_keeps_its_wheel_when_one_is_added(upgraded, cli, tmp_path):
    site = shutil.copytree(RELEASED / "index", tmp_path / "site")
    cli("index", upgraded / "dist", "--out", site)
    for name, key in (
        ("kernelwright-index.json", "wheels"),
        ("cu130/tiny-ops/index.json", "files"),
    ):
        (old,) = json.loads((RELEASED / "index" / name).read_text())[key]
        kept, _added = json.loads((site / name).read_text())[key]
        assert old.items() <= kept.items()
    page = "cu130/tiny-ops/index.html"
    (link,) = re.findall(r'href="[^"]+"', (RELEASED / "index" / page).read_text())
    assert link in (site / page).read_text()


def test_an_old_release_is_read_for_an_index(cli, tmp_path):
    done = cli("index", RELEASED / "release", "--out", tmp_path, status=1, code="changed-wheel")
    assert "tiny_ops-1.0+cu130-py3-none-manylinux_2_28_x86_64.whl" in done.stderr


def test_the_sessions_keep_their_names_and_tags(tmp_path, environment):
    root = shutil.copytree(RELEASED / "project", tmp_path / "tiny")
    (root / "noxfile.py").write_text("import kernelwright.sessions as s\ns.register()\n")

    def nox(*arguments):
        command = [sys.executable, "-m", "nox", "--list", *arguments]
        return subprocess.check_output(command, cwd=root, env=environment.variables, text=True)

    names = re.findall(r"^[*-] (\S+)", nox(), re.MULTILINE)
    assert {"build(cu130-default)", "test-gpu", "release"} <= set(names)
    (build,) = json.loads(nox("--json"))
    assert {"cu13", "cu130", "default"} <= set(build["tags"])


@pytest.mark.slow
def test_the_lock_file_still_builds(cli, tmp_path):
    root = shutil.copytree(RELEASED / "project", tmp_path / "tiny")
    shutil.copy(RELEASED / "kernelwright.lock", root)
    cli("build", root, KERNELWRIGHT_LOCKED=1)
    (entry,) = json.loads((root / "dist/manifest.json").read_text())["wheels"]
    old = json.loads((RELEASED / "build-record.json").read_text())
    for tool in ("nvcc", "host_compiler", "torch"):
        assert entry["record"][tool] == old[tool]
