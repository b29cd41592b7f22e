"""A release checks every source, also those that only some archs or arch sets compile."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from kernelwright.cli import main
from kernelwright.files import sha256_of
from kernelwright.pipeline.run import Run

TINY = Path(__file__).parents[1] / "projects/tiny"
FILES = {
    "kernelwright.toml": (
        'targets = [{ cuda = "13.0" }]\n[archs]\ndefault = "8.0;9.0"\nhopper = "9.0"\n'
    ),
    "old/ampere.cu": "__global__ void ampere(float* x) { *x = 1; }\n",
    "setup.py": """
from kernelwright import SharedLibrary, Sources, setup

sources = ["csrc/*.cu", "csrc/*.cpp", Sources("old/ampere.cu", archs="<9.0")]
setup(
    name="tiny-ops",
    version="1.0",
    python_requires=">=3.10",
    packages=["tiny_ops"],
    ext_modules=[SharedLibrary("tiny_ops.libtiny", sources)],
)
""",
}
WHEELS = "build/release/wheels"


@pytest.fixture(scope="module")
def released_once(cli, tmp_path_factory):
    root = shutil.copytree(TINY, tmp_path_factory.mktemp("covered") / "tiny")
    for name, text in FILES.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text)
    cli("init", root)
    for command in ("init", "add .", "commit -m Start", "tag v1.0"):
        words = ["git", "-c", "user.name=t", "-c", "user.email=t@t", *command.split()]
        subprocess.run(words, cwd=root, check=True, capture_output=True)
    cli("release", root, CUDA_VISIBLE_DEVICES="")
    return root


@pytest.fixture
def root(released_once, tmp_path):
    return shutil.copytree(released_once, tmp_path / "tiny", symlinks=True)


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def test_the_record_says_where_each_source_was_checked(released_once):
    manifest = json.loads((released_once / "release/release.json").read_text())
    ran = [(each["cell"], each["archs"]) for each in manifest["self_check"]["cells"]]
    assert ran == [("cu130-default", "9.0"), ("cu130-default", "8.0")]
    default, hopper = ({s["file"]: s for s in each["sources"]} for each in manifest["wheels"])
    assert default.keys() - hopper.keys() == {"old/ampere.cu"}
    assert default["old/ampere.cu"]["checked_in"]["archs"] == "8.0"
    assert hopper["csrc/kernel.cu"]["checked_in"] == {"cell": "cu130-default", "archs": "9.0"}
    assert {each["how"] for each in default.values()} <= {"plain", "checked"}
    assert all(each["torch"].startswith("2.") for each in default.values())


@pytest.mark.parametrize(
    ("file", "change", "code", "fact"),
    [
        (
            "self-check.json",
            lambda check: check["cells"].pop(),
            "unchecked-sources",
            ": old/ampere.cu\n",
        ),
        (
            "self-check.json",
            lambda check: check.pop("cells"),
            "unchecked-sources",
            "--step self-check",
        ),
        (
            "self-check.json",
            lambda check: check["cells"].append({}),
            "incomplete-release",
            "self-check",
        ),
        (
            "cu130-hopper/built.json",
            lambda built: built.pop("sources"),
            "incomplete-release",
            "older kernelwright",
        ),
    ],
    ids=["unchecked-source", "older-check", "damaged-check", "older-wheel"],
)
def test_nothing_is_assembled_without_the_proof(root, cli, file, change, code, fact):
    edit_json(root / WHEELS / file, change)
    assert fact in cli("release", root, "--step", "assemble", status=1, code=code).stderr


@pytest.mark.parametrize("step", ["build", "self-check"])
def test_an_interrupt_leaves_the_parts_as_they_were(root, monkeypatch, step):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    def digests():
        return {path: sha256_of(path) for path in (root / WHEELS).rglob("*") if path.is_file()}

    before = digests()
    monkeypatch.setattr(Run, "build", interrupt)
    assert main(["release", str(root), "--step", step]) == 130
    assert digests() == before
