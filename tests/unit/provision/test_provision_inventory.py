"""Half-deleted installs are made again, whole ones are kept, and a user's folder is left alone."""

import shutil
import subprocess
import sys

import pytest

from kernelwright.errors import InputError
from kernelwright.files import write_atomically
from kernelwright.provision.install_dir import InstallDir
from kernelwright.reporting import reporting_to

FILES = ("bin/program", "include/a.h", "lib/x,y.so")


@pytest.fixture
def slot(tmp_path):
    return InstallDir.named(tmp_path / "thing", ["recipe"], "the thing", "bin/program")


def fill(slot):
    for name in FILES:
        write_atomically(slot.folder / name, "")
    return ["a==1"]


@pytest.mark.parametrize("lost", [*FILES, "kernelwright-files.json"])
def test_any_lost_file_causes_a_new_install(slot, lost):
    slot.ensure(lambda: fill(slot))
    assert slot.ensure(pytest.fail) == ["a==1"]
    (slot.folder / lost).unlink()
    slot.ensure(lambda: fill(slot))
    assert (slot.folder / lost).exists()


def test_an_install_that_records_nothing_is_whole_too(slot):
    slot.ensure(lambda: fill(slot) and None)
    slot.ensure(pytest.fail)


def test_a_lost_folder_is_named_but_byte_code_may_go(slot):
    def install():
        write_atomically(slot.folder / "lib/__pycache__/a.pyc", "")
        return fill(slot)

    slot.ensure(install)
    shutil.rmtree(slot.folder / "lib/__pycache__")
    slot.ensure(pytest.fail)
    shutil.rmtree(slot.folder / "include")
    said = []
    with reporting_to(said.append):
        slot.ensure(install)
    assert "again, as include/a.h has gone" in said[0]


def test_a_users_folder_is_refused_every_time(slot, refused):
    write_atomically(slot.folder / "thesis.tex", "mine")
    for _ in range(2):
        with refused(InputError, "foreign-files", "thesis.tex"):
            slot.ensure(pytest.fail)
    assert (slot.folder / "thesis.tex").read_text() == "mine"


@pytest.mark.parametrize("module", ["kernelwright.pipeline.run", "kernelwright.jit.build.warming"])
def test_sysconfig_is_filled_before_any_thread_starts(module):
    script = f"import sysconfig; sysconfig._CONFIG_VARS = None; import {module}\n"
    script += "assert 'EXE' in sysconfig._CONFIG_VARS"
    if sys.version_info >= (3, 12):
        pytest.skip("sysconfig has its own lock")
    subprocess.run([sys.executable, "-c", script], check=True)
