import json
import os
import runpy
import subprocess
import time
from pathlib import Path

import pytest

from kernelwright.develop import import_hook
from kernelwright.develop.commands import Command
from kernelwright.develop.last_build import Change, LastBuild, git_files, git_state
from kernelwright.develop.request import Request
from kernelwright.develop.sightings import Comparison, Survey, look_at
from kernelwright.environment import Environment
from kernelwright.errors import InputError
from kernelwright.stamps import first_changed, settled_stamp

RELEASED = Path(__file__).parents[2] / "data/0.1.0/editable"


def first_difference(sightings, **options):
    return Comparison(**options).first_difference(sightings)


def moment_after(*paths):
    for path in paths:
        settled_stamp(str(path))
    return time.time_ns()


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        *[(name, True) for name in ("new.cu", "sub", "vendored.o")],
        *[(name, False) for name in (".a.cu.swp", "a.cu~", "_C.so")],
    ],
)
def test_a_folder_changes_but_not_with_an_editors_files_or_the_builds(tmp_path, name, counts):
    before = {str(tmp_path): look_at(str(tmp_path))}
    (tmp_path / name).touch()
    assert bool(first_difference(before, products=[str(tmp_path / "_C.so")])) == counts


@pytest.mark.parametrize(
    "change", ["echo two >v1/a.h", "touch v1/b.h", "rm v1/a.h", "ln -sfn v2 now"]
)
def test_what_changed_during_its_compile_never_counts_as_unchanged(tmp_path, change):
    start = "mkdir v1 v2; touch v1/a.h v2/a.h; ln -s v1 now; touch last"
    subprocess.run(start, shell=True, cwd=tmp_path, check=True)
    inputs, started = [f"{tmp_path}/now", f"{tmp_path}/now/a.h"], moment_after(tmp_path / "last")
    assert first_difference(Survey([]).as_used_since(inputs, started)) is None
    subprocess.run(change, shell=True, cwd=tmp_path, check=True)
    assert first_difference(Survey([]).as_used_since(inputs, started)) in inputs


def test_a_file_that_every_build_rewrites_does_not_call_for_builds_without_end(tmp_path):
    notes, restless, differences = tmp_path / "a.d", (), []
    for _ in range(3):
        started = time.time_ns()
        notes.write_text("written by make")
        survey = Survey([], restless)
        sightings = survey.as_used_since([str(notes)], started, are_read=False)
        differences.append(first_difference(sightings))
        restless = survey.restless
    assert differences == [str(notes), None, None]


def test_another_environments_link_to_an_installed_header_is_no_change(tmp_path):
    header, installed = tmp_path / "a.h", [f"{tmp_path}/"]
    header.write_text("one")
    before = {str(header): settled_stamp(str(header))}
    os.link(header, tmp_path / "elsewhere")
    assert first_difference(before, installed=installed) is None
    header.write_text("longer")
    assert first_difference(before, installed=installed) == str(header)


def test_an_edit_that_keeps_the_size_and_the_date_is_seen(tmp_path):
    source = tmp_path / "a.cu"
    source.write_text("one")
    os.link(source, tmp_path / "second-name")
    before, status = {str(source): settled_stamp(str(source))}, source.stat()
    source.write_text("two")
    os.utime(source, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert first_difference(before) == str(source)


@pytest.mark.parametrize(
    ("edited", "origins", "needs_script"),
    [("a.cu", {"_C.so": "lib.so"}, False), ("a.cu", {}, True), ("setup.py", {"a": "b"}, True)],
)
def test_commands_are_replayed_only_if_they_can_stand_in_for_the_script(
    tmp_path, edited, origins, needs_script
):
    source, script = str(tmp_path / "a.cu"), str(tmp_path / "setup.py")
    command = Command("nvcc", [], str(tmp_path), {}, "a.o", {source: None}, True)
    LastBuild({}, True, [command], {script: None}, {}, origins).write(tmp_path)
    last = LastBuild.read(tmp_path)
    assert last.change(str(tmp_path)) is None
    (tmp_path / edited).touch()
    change = last.stamp_if_unchanged(tmp_path, str(tmp_path))
    assert change == Change(str(tmp_path / edited), needs_script)
    assert not import_hook.Rebuilder(str(tmp_path), [], [], [])._is_fresh()


@pytest.mark.parametrize(
    "change", ["git commit -q --allow-empty -m b", "git tag v2", "echo >>a.py"]
)
def test_a_version_from_git_is_followed(tmp_path, change):
    start = "git init -q; git config user.name a; git config user.email a@example.org; touch a.py"
    start += "; git add a.py; git commit -qm a"
    subprocess.run(start, shell=True, cwd=tmp_path, check=True)
    project = str(tmp_path)
    last = LastBuild(succeeded=True, git_state=git_state(project))
    stamps = {path: settled_stamp(path) for path in git_files(project)}
    assert last.change(project) is None
    subprocess.run(change, shell=True, cwd=tmp_path, check=True)
    assert first_changed(stamps)
    assert last.change(project).needs_script


@pytest.mark.parametrize(
    "text",
    [
        *("", "[]", '{"format": 99}', '{"format": 2, "version": "0.0", "succeeded": true}'),
        pytest.param((RELEASED / "last-build.json").read_text(), id="released"),
    ],
)
def test_a_record_that_is_damaged_or_of_another_version_leads_to_a_new_build(tmp_path, text):
    (tmp_path / "last-build.json").write_text(text)
    assert LastBuild.read(tmp_path).change(str(tmp_path)).needs_script


def test_the_released_hook_reads_todays_stamps(tmp_path):
    source = tmp_path / "a.cu"
    source.touch()
    last = LastBuild(succeeded=True, script_inputs={str(source): settled_stamp(str(source))})
    assert last.stamp_if_unchanged(tmp_path, str(tmp_path)) is None
    hook = runpy.run_path(str(RELEASED / "hook.py.txt"))["Rebuilder"](str(tmp_path), [], [], [])
    assert hook._is_fresh()
    source.write_text("edited")
    assert not hook._is_fresh()


def test_the_released_request_opens_whole():
    stored = json.loads((RELEASED / "request.json").read_text())
    request = Request.read(RELEASED)
    assert all(getattr(request, key) == stored[key] for key in stored.keys() - {"format"})
    later = request.environment(Environment({"TINY_LIMIT": "7", "HF_TOKEN": "new", "OTHER": "1"}))
    assert [later.get(name) for name in ("TINY_LIMIT", "HF_TOKEN", "OTHER")] == ["40", "new", None]


@pytest.fixture
def stored_request(tmp_path):
    at_install = {"TINY_MAX_TOKENS": "8192", "CPATH": "/headers", "GH_PAT": "hidden"}
    env = Environment({"KERNELWRIGHT_HOME": str(tmp_path), **at_install})
    request = Request("project", "python", "9.0", False, False, private_file=f"{tmp_path}/private")
    request.keeping(["TINY_MAX_TOKENS", "WITH_FP8"], env).write(tmp_path)
    return Request.read(tmp_path)


def test_only_what_was_asked_for_is_stored_and_in_a_private_file(stored_request, tmp_path):
    private, public = (tmp_path / "private").read_text(), (tmp_path / "request.json").read_text()
    assert "TINY_MAX_TOKENS" in private
    assert not any(word in private for word in ("GH_PAT", "hidden"))
    assert not any(word in public for word in ("GH_PAT", "TINY_MAX_TOKENS"))
    assert (tmp_path / "private").stat().st_mode & 0o077 == 0


def test_a_rebuild_has_the_installs_variables(stored_request):
    importer = {"TINY_MAX_TOKENS": "1", "CPATH": "/other", "WITH_FP8": "1", "GH_PAT": "new"}
    later = stored_request.environment(Environment(importer))
    assert [later.get(name) for name in importer] == ["8192", "/headers", None, "new"]


def test_a_variable_that_is_first_asked_for_later_is_never_taken_as_unset(stored_request):
    with pytest.raises(InputError) as raised:
        stored_request.keeping(["GH_PAT"], stored_request.environment(Environment({})))
    assert raised.value.code == "variable-not-stored"
