import threading

import pytest

from kernelwright.errors import ProvisionError
from kernelwright.files import write_atomically
from kernelwright.provision.home import INSTALL
from kernelwright.provision.install_dir import InstallDir


@pytest.fixture
def slot(tmp_path):
    return InstallDir.named(tmp_path / "thing", ["recipe"], "the thing", "program")


def fill(slot, contents):
    write_atomically(slot.folder / "program", "")
    return contents


def test_an_install_is_reused_until_its_program_is_gone(slot):
    assert slot.ensure(lambda: fill(slot, [1])) == [1]
    assert slot.ensure(lambda: fill(slot, [2])) == [1]
    (slot.folder / "program").unlink()
    assert slot.ensure(lambda: fill(slot, [3])) == [3]


def test_what_a_killed_install_left_is_cleared(slot):
    INSTALL.claim(slot.folder)
    fill(slot, None)
    (slot.folder / "half").touch()
    assert slot.ensure(lambda: fill(slot, ["whole"])) == ["whole"]
    assert not (slot.folder / "half").exists()


def test_a_failed_install_leaves_nothing(slot, refused):
    def install():
        fill(slot, None)
        raise OSError(28, "No space left on device")

    with refused(ProvisionError, "disk-full", "No space left", "KERNELWRIGHT_HOME"):
        slot.ensure(install)
    assert not slot.folder.exists()


def test_a_second_caller_waits_and_does_not_install(slot, monkeypatch):
    waiting, results = threading.Event(), []
    second = threading.Thread(target=lambda: results.append(slot.ensure(lambda: ["second"])))

    monkeypatch.setattr("kernelwright.files.PATIENCE_SECONDS", 0.05)
    monkeypatch.setattr("kernelwright.files.notify", lambda text: waiting.set())

    def install():
        second.start()
        assert waiting.wait(60)
        return fill(slot, ["first"])

    slot.ensure(install)
    second.join()
    assert results == [["first"]]
