"""What the watcher in an editable's build script notes of the files and programs that it uses."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import kernelwright
from kernelwright.files import link, write_atomically, write_json
from kernelwright.launcher.events import ScriptReads, Untracked
from kernelwright.launcher.journal import Journal
from kernelwright.launcher.settings import CELL_VARIABLE, Settings


@pytest.fixture
def run_script(tmp_path):
    folder, project = tmp_path / "work/launcher", tmp_path / "project"
    project.mkdir()
    roots = {"project": str(project), "site-packages": sys.prefix}
    settings = Settings("", [], [], "", [], str(folder), "", 1, 1, roots, [])
    write_json(folder / "settings.json", settings._asdict())
    for program in ("work/launcher/bin/gcc", "tools/make", "tools/ninja", "tools/git"):
        write_atomically(tmp_path / program, "#!/bin/sh\n", executable=True)
    link(folder / "python/kernelwright", Path(kernelwright.__file__).parent)
    start = "from kernelwright.develop.script_watch import install; install()"
    write_atomically(folder / "python/sitecustomize.py", start)
    variables = {
        CELL_VARIABLE: str(folder / "settings.json"),
        "PYTHONPATH": str(folder / "python"),
        **dict.fromkeys(("TINY_MAX_TOKENS", "TINY_TILE", "GH_PAT"), "value"),
        "PATH": os.pathsep.join([f"{folder}/bin", f"{tmp_path}/tools", os.defpath]),
    }

    def run(script):
        (project / "setup.py").write_text(f"import os, sys; from subprocess import run\n{script}")
        subprocess.run([sys.executable, "setup.py"], env=variables, cwd=project, check=True)
        return Journal(folder)

    return run


@pytest.mark.parametrize(
    ("script", "program"),
    [
        ("run(['make', 'all'])", "make"),
        ("run('make all', shell=True)", "make"),
        ("run(['ninja'])", "ninja"),
        ("run(['git', 'clone', 'elsewhere'])", "git"),
        ("os.system('git describe; make')", "sh"),
        ("os.spawnlp(os.P_WAIT, 'make', 'make')", "make"),
        ("os.waitpid(os.posix_spawnp('make', [b'make'], os.environb), 0)", "make"),
        ("run([sys.executable, '-I', '-c', ''])", os.path.basename(sys.executable)),
        ("run([sys.executable, '-c', ''], env={})", os.path.basename(sys.executable)),
    ],
)
def test_a_program_with_unknown_inputs_is_noted(run_script, script, program):
    assert {event.program for event in run_script(script).events(Untracked)} == {program}


def test_programs_with_known_inputs_are_not(run_script):
    script = """
run(['gcc', '-c', 'a.c']); run(['make', '--version']); run([sys.executable, '-c', ''])
os.system('git describe --tags 2>/dev/null')
exec("run(['ninja', '-v'])", {'__name__': 'torch.utils.cpp_extension', 'run': run})
"""
    assert run_script(script).events(Untracked) == []


def test_a_file_is_noted_under_the_link_that_led_to_it(run_script, tmp_path):
    write_atomically(tmp_path / "v1/version.txt", "1")
    (tmp_path / "current").symlink_to("v1")
    spelled = f"{tmp_path}/current/version.txt"
    (reads,) = run_script(f"open({spelled!r}).close()").events(ScriptReads)
    assert spelled in reads.sightings


@pytest.mark.parametrize(
    "script",
    [
        "os.path.exists('../x')",
        "os.access('../x', os.R_OK)",
        "import glob; glob.glob('../x')",
        "import contextlib\nwith contextlib.suppress(OSError): os.path.getsize('../x')",
        "import pathlib; pathlib.Path('../x').is_file()",
    ],
)
def test_a_path_that_was_looked_for_in_vain_is_noted(run_script, tmp_path, script):
    (reads,) = run_script(script).events(ScriptReads)
    assert reads.sightings[f"{tmp_path}/project/../x"] is False


def test_a_module_that_was_imported_in_vain_is_noted(run_script, tmp_path):
    (reads,) = run_script("try: import local\nexcept ImportError: pass").events(ScriptReads)
    assert reads.sightings[f"{tmp_path}/project/local.py"] is None


@pytest.mark.parametrize(
    ("script", "asked"),
    [
        ("os.getenv('TINY_MAX' '_TOKENS')", {"TINY_MAX_TOKENS"}),
        ("'TINY_TILE' in os.environ", {"TINY_TILE"}),
        ("run(['make'], env={**os.environ}); os.environ.copy(); dict(os.environb)", set()),
        ("dict(os.environ).get('TINY_TILE')", {"TINY_TILE"}),
        ("[k for k in os.environ if k.startswith('TINY_')]", {"TINY_MAX_TOKENS", "TINY_TILE"}),
        ("os.system('echo $TINY_TILE')", {"TINY_TILE"}),
        (
            "from kernelwright.environment import Environment as E\n"
            "E.current().get('TINY' '_TILE')",
            {"TINY_TILE"},
        ),
    ],
)
def test_only_variables_that_are_asked_for_by_name_are_noted(run_script, script, asked):
    (reads,) = run_script(script).events(ScriptReads)
    assert {"TINY_MAX_TOKENS", "TINY_TILE", "GH_PAT"}.intersection(reads.variables) == asked


def test_what_a_makefile_names_is_noted(run_script, tmp_path):
    write_atomically(tmp_path / "project/src/Makefile", "include $(CURDIR)/../../common.mk")
    write_atomically(tmp_path / "common.mk", "FLAGS = -DTILE=$(TINY_TILE)")
    (reads,) = run_script("run(['make', '-C', 'src'])").events(ScriptReads)
    assert str(tmp_path / "common.mk") in reads.named_files
    assert "TINY_TILE" in reads.variables
    assert "GH_PAT" not in reads.variables


@pytest.mark.parametrize("command", ["['sh', 'gen']", "['git', 'apply', '.table']"])
def test_a_hidden_file_that_only_another_program_reads_is_noted(run_script, tmp_path, command):
    write_atomically(tmp_path / "project/gen", "cat .table")
    write_atomically(tmp_path / "project/.table", "1")
    (reads,) = run_script(f"run({command})").events(ScriptReads)
    assert str(tmp_path / "project/.table") in reads.named_files
