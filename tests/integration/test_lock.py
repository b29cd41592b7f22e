"""The lock file, resolved against the real indexes, and what a locked build refuses."""

import re
import shutil
from pathlib import Path

import pytest

from kernelwright.errors import ProvisionError
from kernelwright.project.planning import MatrixOverrides, Project, plan_matrix
from kernelwright.provision.pins import LOCK_NAME, pins_for, read_lock
from kernelwright.provision.python_env import provision_wheel_tools


@pytest.fixture(scope="module")
def locked_once(cli, tmp_path_factory):
    root = tmp_path_factory.mktemp("locked") / "tiny"
    shutil.copytree(Path(__file__).parents[1] / "projects/tiny", root)
    (root / "kernelwright.toml").write_text('targets = [{ cuda = "13.0" }]\narchs = "9.0"\n')
    cli("lock", root)
    return root


@pytest.fixture
def locked(locked_once, tmp_path):
    """A copy of that project, in whose lock file one package's line is rewritten."""

    def copy(package=None, rewrite=None):
        root = shutil.copytree(locked_once, tmp_path / "tiny")
        if package:
            line = re.compile(rf'^  {{ name = "{package}".*\n', re.MULTILINE)
            text, count = line.subn(lambda m: rewrite(m[0]), (root / LOCK_NAME).read_text())
            assert count
            (root / LOCK_NAME).write_text(text)
        return root

    return copy


def other_hash(line):
    return re.sub("[0-9a-f]{64}", "0" * 64, line)


def test_it_has_every_package_and_no_address(locked_once):
    lock, text = read_lock(locked_once), (locked_once / LOCK_NAME).read_text()
    packages = [each for rows in (*lock.conda.values(), *lock.python.values()) for each in rows]
    wanted = {"cuda-nvcc-impl", "sysroot_linux-64", "python", "torch", "ninja", "auditwheel"}
    assert wanted <= {each.name for each in packages}
    assert all(each.sha256 for each in packages)
    assert not re.search(r"://|\.(org|com)\b", text)
    assert lock.text() == text


def test_a_cell_that_it_lacks_is_refused(locked, cli):
    cli("build", locked(), "--cuda", "12.8", status=2, code="not-in-lock")


def test_a_toolchain_package_with_another_hash_is_refused(locked, cli):
    cli("build", locked("gcc_impl_linux-64", other_hash), status=1, code="not-in-lock")


@pytest.mark.parametrize(
    ("rewrite", "code"),
    [(other_hash, "wrong-hash"), (lambda line: "", "not-in-lock")],
    ids=["another-hash", "not-listed"],
)
def test_a_python_package_is_refused(locked, environment, rewrite, code, refused):
    root = locked("pyelftools", rewrite)
    (cell,) = plan_matrix(Project.at(root), MatrixOverrides(), environment).cells
    with refused(ProvisionError, code, "pyelftools"):
        provision_wheel_tools(environment, pins_for(cell, read_lock(root)))


@pytest.mark.slow
def test_a_locked_build_gives_a_verified_wheel(locked, cli):
    root = locked()
    cli("build", root, KERNELWRIGHT_LOCKED=1)
    assert len(list(root.glob("dist/*/*.whl"))) == 1
