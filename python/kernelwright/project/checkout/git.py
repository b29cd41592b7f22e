"""Run git in a project's checkout, whoever owns it, and find submodules that it lacks."""

import os
import re
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

from kernelwright import process
from kernelwright.environment import Environment
from kernelwright.errors import CommandError

#: These would point git at another repository than the one in its working folder.
_REDIRECTS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")
_ADVICE = (
    "Only git can tell which files belong to the project. Install git or mend the checkout, "
    "or build from a copy that has no .git."
)
_PATH = re.compile(r'^\s*path\s*=\s*"?(.+?)"?\s*$', re.MULTILINE)


def git(folder: Path, env: Environment, *arguments: str, statuses: Collection[int] = (0,)) -> str:
    """Run git in `folder` and return its output. An exit status outside `statuses` raises."""
    variables = {name: value for name, value in env.variables.items() if name not in _REDIRECTS}
    # Without the second, `git status` would replace the owner's index with a file of ours.
    variables |= {"LC_ALL": "C", "GIT_OPTIONAL_LOCKS": "0"}
    command = ["git", *arguments]
    try:
        done = process.capture(command, env=variables, cwd=folder, check=False)
    except CommandError as error:
        raise CommandError(error.message, _ADVICE, code="cannot-start") from None
    if done.status and "safe.directory" in done.stderr and _is_own_repository(folder):
        with tempfile.TemporaryDirectory(prefix="kernelwright-git-") as scratch:
            # Older gits, and the child that `git clone` starts, take this only from a file.
            settings = Path(scratch, "config")
            settings.write_text(_trusting_settings(env), "utf-8", "surrogateescape")
            variables["GIT_CONFIG_GLOBAL"] = str(settings)
            done = process.capture(command, env=variables, cwd=folder, check=False)
    if done.status not in statuses:
        cause = done.stderr.strip() or f"exit status {done.status}"
        raise CommandError(
            f"`{process.show(command)}` failed in {folder}:\n{cause}",
            _ADVICE,
            cause,
            code="git-failed",
        )
    return done.stdout


def top_of_repository(folder: Path, env: Environment) -> Path | None:
    """The top of the checkout that holds `folder`, or None if there is none."""
    nearest = _nearest_dot_git(folder)
    if nearest is None:
        return None
    try:
        return Path(git(folder, env, "rev-parse", "--show-toplevel").removesuffix("\n"))
    except CommandError as error:
        # git's search ends at a mount point or a ceiling, and so may not reach a .git above.
        if "not a git repository (or any" in error.output and nearest.parent != folder:
            return None
        raise


def git_state(repository: Path, env: Environment) -> str:
    """Return the commit, branch and tags, which a setup.py may put into a version."""
    tags = git(repository, env, "show-ref", "--tags", statuses=(0, 1))  # 1 means no tags
    if not _has_commit(repository, env):
        return tags
    return git(repository, env, "rev-parse", "HEAD", "--abbrev-ref", "HEAD") + tags


def clone(repository: Path, copy: Path, env: Environment) -> None:
    """Give the copy a .git that borrows the objects, so that setup.py can't touch the real one."""
    copy.parent.mkdir(parents=True, exist_ok=True)
    command = ("-c", "protocol.file.allow=always", "clone", "--shared", "--no-checkout")
    git(repository, env, *command, "--", str(repository), str(copy.absolute()))
    if _has_commit(copy, env):
        git(copy, env, "read-tree", "HEAD")


def _has_commit(repository: Path, env: Environment) -> bool:
    return bool(git(repository, env, "rev-parse", "--quiet", "--verify", "HEAD", statuses=(0, 1)))


def is_repository(folder: Path) -> bool:
    """Whether `folder` is the top of a checkout. An empty .git does not make it one."""
    dot_git = folder / ".git"
    return dot_git.is_file() or (dot_git.is_dir() and any(dot_git.iterdir()))


def _nearest_dot_git(folder: Path) -> Path | None:
    for candidate in (folder, *folder.parents):
        if is_repository(candidate):
            return candidate / ".git"
    return None


def _is_own_repository(folder: Path) -> bool:
    """Whether the repository comes from whoever wrote the project in `folder`.

    git distrusts other users' repositories, as their settings can run programs. Whoever builds
    a project runs its author's setup.py anyway. A stranger's .git further up gets no such trust.
    """
    dot_git = _nearest_dot_git(folder)
    if dot_git is None:
        return False
    return dot_git.parent == folder or dot_git.lstat().st_uid == folder.stat().st_uid


def _trusting_settings(env: Environment) -> str:
    """A git configuration that holds the user's own, and accepts any owner."""
    own_files = []
    if explicit := env.get("GIT_CONFIG_GLOBAL"):
        own_files.append(explicit)
    elif home := env.get("HOME"):
        config_home = env.get("XDG_CONFIG_HOME") or f"{home}/.config"
        own_files += [f"{config_home}/git/config", f"{home}/.gitconfig"]
    lines = ["[include]"]
    for path in own_files:
        escaped = path.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
        lines.append(f'path = "{escaped}"')
    return "\n".join([*lines, "[safe]", "directory = *", ""])


def submodule_notes(project: Path, named_in: str | None = None) -> list[str]:
    """Return a note on the empty submodules, or on those that a text names, if there are any."""
    top = next(filter(is_repository, (project, *project.parents)), project)
    empty = {*_empty_below(project), *_empty_below(top)}
    if is_repository(top):  # git makes a folder for each submodule that it still has.
        empty = set(filter(os.path.isdir, empty))
    if named_in is not None and "submodule" not in named_in:
        empty = {each for each in empty if re.search(rf"\b{re.escape(each.name)}\b", named_in)}
    if not empty:
        return []
    names = ", ".join(sorted(os.path.relpath(each, project) for each in empty))
    cure = "run `git submodule update --init --recursive`"
    if not is_repository(top):
        cure = "name the repository as git+URL, since its archives leave submodules out"
    return [f"These git submodules are empty: {names}. If the build needs them, {cure}."]


def _empty_below(folder: Path) -> Iterator[Path]:
    listing = folder / ".gitmodules"
    if not listing.is_file():
        return
    for name in _PATH.findall(os.fsdecode(listing.read_bytes())):
        submodule = folder / name
        if folder.resolve() not in Path(os.path.realpath(submodule)).parents:
            continue
        if not os.path.isdir(submodule) or set(os.listdir(submodule)) <= {".git"}:
            yield submodule
        else:
            yield from _empty_below(submodule)
