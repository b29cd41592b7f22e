import os
import subprocess

import pytest

from kernelwright.environment import Environment
from kernelwright.errors import ConfigError
from kernelwright.files import write_atomically
from kernelwright.project.checkout.snapshot import take_snapshot


@pytest.fixture
def root(tmp_path):
    for name in ("setup.py", "k.cu", "ignored/a.h", "build/k.o", "dist/a.whl", "p.egg-info/x"):
        (tmp_path / "p" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "p" / name).write_text(name)
    (tmp_path / "p/.gitignore").write_text("ignored/")
    return tmp_path / "p"


def read(root, *also):
    return take_snapshot(root, also, root / "dist", Environment.current())


def test_leftovers_of_builds_are_never_sources(root):
    assert read(root).files == (".gitignore", "ignored/a.h", "k.cu", "setup.py")


def test_what_git_ignores_is_listed_apart_unless_copy_names_it(root, refused):
    subprocess.run(["git", "init", "-q"], cwd=root, check=True)
    assert read(root).files == (".gitignore", "k.cu", "setup.py")
    assert read(root).ignored == ("build/k.o", "ignored/a.h")
    assert "ignored/a.h" in read(root, "ignored").files
    for pattern in ("../p", "absent"):
        with refused(ConfigError, "bad-copy-pattern", repr(pattern)):
            read(root, pattern)


def test_the_fingerprint_follows_content_and_not_time(root):
    before = read(root).fingerprint
    (root / "k.cu").write_text("k.cu")
    assert read(root).fingerprint == before
    (root / "k.cu").write_text("k.cv")
    assert read(root).fingerprint != before


def test_a_link_inside_the_project_never_leads_back_to_the_checkout(root, tmp_path):
    (root / "alias.cu").symlink_to(root / "k.cu")
    _, copy = read(root).copy_into(tmp_path / "private", Environment.current())
    (copy / "alias.cu").write_text("written by setup.py")
    assert (root / "k.cu").read_text() == "k.cu"


def test_a_copy_has_no_product_that_a_build_would_take_for_up_to_date(root, tmp_path):
    left = (
        "build/lib.linux/p/old.py",
        "build/cmake/CMakeCache.txt",
        "site/kernelwright-index.json",
    )
    for name in (*left, "dep/out/CMakeCache.txt", "dep/out/Makefile", "dep/out/config.h", "k.o"):
        write_atomically(root / name, "")
    (root / "empty").mkdir()
    _, copy = read(root).copy_into(tmp_path / "private", Environment.current())
    assert not any((copy / name).parent.exists() for name in left)
    assert os.listdir(copy / "dep/out") == ["config.h"] and (copy / "empty").is_dir()
    assert (copy / "k.o").stat().st_mtime < (copy / "k.cu").stat().st_mtime - 10**8


def test_what_lies_above_is_reached_and_the_way_back_ends_in_the_copy(root, tmp_path):
    project = root / "bindings/my py"
    write_atomically(project / "setup.py", "")
    _, copy = read(project).copy_into(tmp_path / "private", Environment.current())
    assert (copy / "../../ignored/a.h").is_file()
    assert (copy / "../../../p/bindings/my py").resolve() == copy
