"""Half-deleted installs are made again, whole ones are kept, and a user's folder is left alone."""

import json
import shutil
import subprocess
import sys

import pytest

from kernelwright.errors import InputError
from kernelwright.files import write_atomically, write_json
from kernelwright.provision.install_dir import InstallDir

SITE = "lib/python3.11/site-packages"
CONDA = {
    "bin/program": "",
    "include/a.h": "",
    "conda-meta/a-1-0.json": json.dumps({"files": ["bin/program", "include/a.h"]}),
    "old-runtime/lib/b.so": "",
    "old-runtime/conda-meta/b-2-0.json": json.dumps({"files": ["lib/b.so"]}),
}
VENV = {
    "bin/program": "",
    "bin/tool": "",
    "pyvenv.cfg": "",
    f"{SITE}/a_b/x,y.h": "",
    f"{SITE}/a_b-1.dist-info/RECORD": '"a_b/x,y.h",,\n../../../bin/tool,,\na_b/__pycache__/x.pyc,,',
}
KINDS = {
    "conda": (CONDA, [["a", "1", "0", ""], ["b", "2", "0", ""]]),
    "venv": (VENV, ["a-b==1"]),
}


@pytest.fixture
def slot(tmp_path):
    return InstallDir.named(tmp_path / "thing", ["recipe"], "the thing", "bin/program")


def fill(slot, kind):
    files, packages = KINDS[kind]
    for name, text in files.items():
        write_atomically(slot.folder / name, text)
    return packages


@pytest.mark.parametrize("has_inventory", [True, False])
@pytest.mark.parametrize(
    ("kind", "lost"), [(kind, name) for kind in KINDS for name in KINDS[kind][0]]
)
def test_any_lost_file_causes_a_new_install(slot, kind, lost, has_inventory):
    if has_inventory:
        slot.ensure(lambda: fill(slot, kind))
    else:
        marker = {"format": 1, "contents": fill(slot, kind)}
        write_json(slot.folder / "kernelwright-install.json", marker)
    assert slot.ensure(pytest.fail, pytest.fail) == KINDS[kind][1]
    (slot.folder / lost).unlink()
    slot.ensure(lambda: fill(slot, kind))
    assert (slot.folder / lost).exists()


def test_a_lost_folder_is_named_but_byte_code_may_go(slot):
    def install():
        write_atomically(slot.folder / "lib/__pycache__/a.pyc", "")
        return fill(slot, "conda")

    slot.ensure(install)
    shutil.rmtree(slot.folder / "lib/__pycache__")
    slot.ensure(pytest.fail, pytest.fail)
    shutil.rmtree(slot.folder / "include")
    said = []
    slot.ensure(install, said.append)
    assert "again, as include/a.h has gone" in said[0]


def test_a_users_folder_is_refused_every_time(slot):
    write_atomically(slot.folder / "thesis.tex", "mine")
    for _ in range(2):
        with pytest.raises(InputError, match=r"thesis\.tex"):
            slot.ensure(pytest.fail)
    assert (slot.folder / "thesis.tex").read_text() == "mine"


@pytest.mark.parametrize("module", ["kernelwright.pipeline.run", "kernelwright.jit.build.warming"])
def test_sysconfig_is_filled_before_any_thread_starts(module):
    script = f"import sysconfig; sysconfig._CONFIG_VARS = None; import {module}\n"
    script += "assert 'EXE' in sysconfig._CONFIG_VARS"
    if sys.version_info >= (3, 12):
        pytest.skip("sysconfig has its own lock")
    subprocess.run([sys.executable, "-c", script], check=True)
