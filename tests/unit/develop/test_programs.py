"""What the watcher in an editable's build script notes of the files and programs that it uses."""

import os
import subprocess
import sys

import pytest

from kernelwright.files import write_atomically, write_json
from kernelwright.launcher.events import ScriptReads, Untracked
from kernelwright.launcher.journal import Journal
from kernelwright.launcher.settings import CELL_VARIABLE, Settings


@pytest.fixture
def run_script(tmp_path):
    folder, project = tmp_path / "launcher", tmp_path / "project"
    project.mkdir()
    roots = {"project": str(project), "site-packages": sys.prefix}
    settings = Settings("", [], [], "", [], str(folder), "", 1, 1, roots, [])
    write_json(folder / "settings.json", settings._asdict())
    for program in ("launcher/bin/gcc", "tools/make", "tools/ninja", "tools/git"):
        write_atomically(tmp_path / program, "#!/bin/sh\n", executable=True)
    variables = {
        CELL_VARIABLE: str(folder / "settings.json"),
        "PATH": os.pathsep.join([f"{folder}/bin", f"{tmp_path}/tools", os.defpath]),
    }

    def run(script):
        start = "from kernelwright.develop.script_watch import install; install()\n"
        start += "import os, sys; from subprocess import run\n"
        command = [sys.executable, "-c", start + script]
        subprocess.run(command, env=variables, cwd=project, check=True)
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
