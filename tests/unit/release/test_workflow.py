import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from kernelwright.adopt.init import WORKFLOW_FOLDER, workflow_text
from kernelwright.cli import main
from kernelwright.versions import Release

WORKFLOW_PATH = f"{WORKFLOW_FOLDER}/release.yml"
OURS = Path(__file__).parents[3] / WORKFLOW_PATH


def init(repository, name):
    (repository / ".git").mkdir(exist_ok=True)
    (repository / name).mkdir(exist_ok=True)
    (repository / name / "setup.py").touch()
    return main(["init", "--workflow", str(repository / name)])


def test_this_repository_uses_the_workflow_that_init_writes():
    assert OURS.read_text() == workflow_text("release", ".", ".", Release(3, 11))


@pytest.mark.parametrize("linter", [["actionlint"], ["zizmor", "--offline"]], ids=lambda c: c[0])
def test_our_workflows_and_those_that_init_writes_pass(linter, tmp_path):
    program = shutil.which(linter[0]) or shutil.which(linter[0], path=Path(sys.executable).parent)
    if not program and not os.environ.get("CI"):
        pytest.skip(f"needs {linter[0]}, which `nox -s test` installs")
    assert program, f"{linter[0]} is not installed"
    assert init(tmp_path, "ops") == 0
    workflows = [*OURS.parent.glob("*.yml"), *(tmp_path / WORKFLOW_FOLDER).iterdir()]
    done = subprocess.run([program, *linter[1:], *workflows], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_publishing_waits_for_every_other_job():
    jobs = yaml.safe_load(OURS.read_text())["jobs"]

    def before(name):
        needs = jobs[name].get("needs", [])
        needs = [needs] if isinstance(needs, str) else needs
        return set(needs).union(*map(before, needs))

    assert before("publish") == jobs.keys() - {"publish", "index"}


def test_the_caps_leave_room_for_wheels_on_a_hosted_runner():
    variables = yaml.safe_load(OURS.read_text())["env"]
    caps = [variables[f"KERNELWRIGHT_{name}_SIZE"] for name in ("HOME", "CACHE")]
    assert sum(int(cap.removesuffix("G")) << 30 for cap in caps) < 13 * 10**9


@pytest.mark.parametrize(
    ("sets", "ref_type", "status"), [(332, "tag", 0), (333, "tag", 2), (333, "", 0)]
)
def test_more_files_than_github_takes_are_refused_while_planning(
    tmp_path, monkeypatch, capsys, sets, ref_type, status
):
    (tmp_path / "setup.py").touch()
    archs = "".join(f'set{number} = "9.0"\n' for number in range(sets))
    (tmp_path / "kernelwright.toml").write_text(f"[archs]\n{archs}")
    monkeypatch.setenv("GITHUB_REF_TYPE", ref_type)
    assert main(["release", str(tmp_path), "--list-groups"]) == status
    assert ("Error code: upload-limit" in capsys.readouterr().err) == bool(status)


def test_the_folder_of_a_project_stays_text(tmp_path):
    name = '-a "b": #@upload@ $(c) é'
    assert init(tmp_path, name) == 0
    assert yaml.safe_load((tmp_path / WORKFLOW_PATH).read_text())["env"]["PROJECT"] == f"./{name}"


def test_a_folder_that_github_would_evaluate_is_refused(tmp_path):
    assert init(tmp_path, "${{ github.ref }}") == 2
    assert not (tmp_path / WORKFLOW_PATH).exists()


def test_the_projects_own_workflows_are_kept_and_ours_get_other_names(tmp_path):
    folder, own = (
        tmp_path / WORKFLOW_FOLDER,
        {"release", "pull-request", "kernelwright-pull-request"},
    )
    folder.mkdir(parents=True)
    for name in own:
        (folder / f"{name}.yml").write_text("mine")
    assert init(tmp_path, "ops") == 0
    with (folder / "kernelwright-release.yml").open("a") as file:
        file.write("# edited")
    assert init(tmp_path, "ops") == 0

    texts = {path.stem: path.read_text() for path in folder.iterdir()}
    assert {texts.pop(name) for name in own} == {"mine"}
    assert texts.keys() == {"kernelwright-release", "kernelwright-pull-request-2"}
    assert texts["kernelwright-release"].endswith("# edited")
