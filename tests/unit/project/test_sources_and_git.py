"""A checkout gives the same sources whoever owns it, and no failure of git goes unseen."""

import os
import re
import shutil
import subprocess

import pytest

from kernelwright.environment import Environment
from kernelwright.errors import CommandError
from kernelwright.files import write_atomically
from kernelwright.project.checkout.snapshot import take_snapshot

needs_root = pytest.mark.skipif(os.getuid() != 0, reason="only root can give files away")


def git(folder, *arguments):
    command = ["git", "-c", "user.name=a", "-c", "user.email=a@example.org", *arguments]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout


def commit(folder, *names):
    for name in names:
        write_atomically(folder / name, name)
    git(folder, "init", "-q")
    git(folder, "add", ".")
    git(folder, "commit", "-qm", "Start")


def give_away(folder):
    for path in (folder, *folder.rglob("*")):
        os.lchown(path, 4321, 4321)


@pytest.fixture
def env(tmp_path):
    home = tmp_path / 'my "home\\'
    write_atomically(home / ".gitconfig", "[core]\nexcludesFile = ~/ignore\n")
    write_atomically(home / "ignore", "*.swp\n")
    return Environment({"PATH": os.environ["PATH"], "HOME": str(home), "GIT_CONFIG_NOSYSTEM": "1"})


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "p"
    write_atomically(root / ".gitignore", "secret*\n")
    commit(root / "vendor", "v.h")
    commit(root, "setup.py", "secret.txt", "sub/setup.py")
    write_atomically(root / "k.swp", "")
    git(root, "tag", "v1.0")
    return root


def read(project, env, *also):
    return take_snapshot(project, also, project / "dist", env)


@pytest.mark.parametrize("inner", [".", "sub"])
@pytest.mark.parametrize("how", [pytest.param("chown", marks=needs_root), "pretend"])
def test_another_owner_changes_nothing(root, env, tmp_path, how, inner):
    own = read(root / inner, env)
    assert own.files == (".gitignore", "setup.py", "sub/setup.py", "vendor/v.h")
    if how == "chown":
        give_away(root)
    else:
        env = Environment({**env.variables, "GIT_TEST_ASSUME_DIFFERENT_OWNER": "1"})
    assert read(root / inner, env) == own
    top, _ = own.copy_into(tmp_path / "private", env)
    assert git(top, "describe", "--tags", "--dirty") == "v1.0\n"
    assert git(top / "vendor", "ls-files") == "v.h\n"


@needs_root
def test_a_strangers_repository_above_the_project_is_not_trusted(root, env, refused):
    give_away(root / ".git")
    with refused(CommandError, "git-failed", "safe.directory"):
        read(root / "sub", env)


@pytest.mark.parametrize("damaged", [".git/index", ".git/HEAD", ".git/config", "vendor/.git/index"])
def test_a_damaged_checkout_is_an_error(root, env, damaged, refused):
    (root / damaged).write_text("[damaged")
    with refused(CommandError, "git-failed", "fatal"):
        read(root, env)


def test_a_worktree_without_its_repository_is_an_error(root, env, refused):
    shutil.rmtree(root / ".git")
    (root / ".git").write_text("gitdir: /not/mounted\n")
    with refused(CommandError, "git-failed", "/not/mounted"):
        read(root, env)


def test_git_is_needed_for_a_checkout_only(root, env, refused):
    bare = Environment({**env.variables, "PATH": "/nonexistent"})
    with refused(CommandError, "cannot-start", re.compile(r"\bgit\b"), ".git"):
        read(root, bare)
    shutil.rmtree(root / ".git")
    assert "setup.py" in read(root, bare).files


@pytest.mark.parametrize("option", ["--depth=1", "--filter=blob:none", None])
def test_shallow_partial_and_unborn_checkouts_are_copied(root, env, tmp_path, option):
    other = tmp_path / "other"
    if option:
        git(root, "config", "uploadpack.allowFilter", "true")
        git(root, "rm", "-q", "--cached", "sub/setup.py", "vendor")
        git(root, "commit", "-qm", "Remove a file")
        git(tmp_path, "clone", option, root.as_uri(), other)
    else:
        write_atomically(other / "setup.py", "")
        git(other, "init", "-q")
    top, _ = read(other, env).copy_into(tmp_path / "private", env)
    assert git(top, "status", "--porcelain") == git(other, "status", "--porcelain")


def test_of_ignored_files_code_and_package_data_tell_the_sources_apart(root, env):
    write_atomically(root / "pkg/__init__.py", "")
    before = read(root, env).fingerprint
    for name in ("secret.log", "secret-env/pyvenv.cfg", "secret-env/a.c", "pkg/secret.so"):
        write_atomically(root / name, "")
    assert read(root, env).ignored == ("k.swp", "pkg/secret.so", "secret.log", "secret.txt")
    assert read(root, env).fingerprint == before
    for name in ("secret.h", "pkg/secret.json"):
        write_atomically(root / name, "")
        assert read(root, env).fingerprint != before
        before = read(root, env).fingerprint
