"""A project's files, and the private copy of them in which a cell builds.

The copy has all that pip would find in the folder, whether git tracks it or not. The exceptions are
what tools left there, and untracked data in bulk, which is only copied once a build has opened it.
"""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from kernelwright.builder.own_files import HEADER_SUFFIXES
from kernelwright.environment import Environment
from kernelwright.errors import CommandError, ConfigError
from kernelwright.files import digest, is_plain, sha256_of
from kernelwright.launcher.command_line import SOURCE_SUFFIXES
from kernelwright.ownership import CELL_FOLDER, MARKER_NAME
from kernelwright.project.checkout.git import (
    clone,
    git,
    git_state,
    is_repository,
    top_of_repository,
)
from kernelwright.stamps import stamp_of

#: Untracked data is copied within these limits, the smallest files first. The rest is bulk.
LARGE_FILE_BYTES = 32 << 20
DATA_BYTES = 128 << 20
DATA_FILES = 5_000
#: So many folders above the project are mirrored, for a build that reaches out with "../..".
LEVELS_ABOVE = 6

_CODE_SUFFIXES = (*SOURCE_SUFFIXES, *HEADER_SUFFIXES, ".S", ".py", ".pyx")
_BINARY = re.compile(r"\.(o|a|so(\.\d+)*|cubin|fatbin|ptx)$")
_TOOLS_FOLDER = re.compile(r"__pycache__|\.(git|nox|tox|eggs|\w+_cache)|CMakeFiles")
_SETUPTOOLS_OUTPUT = re.compile(r"dist|build/(lib|(lib|temp|bdist|scripts)[.-][^/]*)")
#: A folder that holds one of these is an environment, a cache, or a release or index of ours.
_SIGNS_OF_OUTPUT = {
    "pyvenv.cfg",
    "conda-meta",
    "CACHEDIR.TAG",
    "kernelwright-index.json",
    MARKER_NAME,
}
_SIGNS_OF_BUILD_TREE = {"CMakeCache.txt", "build.ninja"}
#: This is older than any source, and still a date that a zip file can hold.
_LONG_AGO = 316_000_000


@dataclass(frozen=True)
class Snapshot:
    """The list of a project's files at one moment, with a fingerprint of their content."""

    #: The repository that holds the project, or else the project's own folder.
    top: Path
    project: Path
    #: What git tracks or would track, and what `copy` names. All paths are relative to `top`.
    files: tuple[str, ...]
    #: "." and the submodules.
    repositories: tuple[str, ...]
    #: Covers what git says, `files`, and the code and package data among `ignored`.
    fingerprint: str
    #: The other files, which git ignores.
    ignored: tuple[str, ...] = ()
    #: Every folder, as a build may count on an empty one.
    folders: tuple[str, ...] = field(default=(), compare=False)
    #: The untracked files that a copy leaves out.
    bulk: frozenset[str] = frozenset()
    #: Untracked binaries. Their copies are backdated, so that a build makes its own anew.
    binaries: frozenset[str] = frozenset()
    #: Where files are taken from, if not from `top`.
    frozen: Mapping[str, Path] = field(default_factory=dict, compare=False)

    def without_ignored(self) -> Snapshot:
        return replace(self, ignored=(), folders=(), bulk=frozenset())

    def with_bulk(self, names: Iterable[str], levels: int) -> Snapshot:
        """Return the snapshot with these files copied, and all within `levels` folders of them."""
        starts = {"/".join([*name.split("/")[: -levels or None], ""]) for name in names}
        wanted = tuple(starts)
        return replace(self, bulk=frozenset(n for n in self.bulk if not f"{n}/".startswith(wanted)))

    @contextlib.contextmanager
    def frozen_in(self, work: Path) -> Iterator[Snapshot]:
        """Copy the files once, so that all cells of a run build the same, whatever is edited."""
        folder = work.resolve() / f"sources-{os.urandom(5).hex()}"
        CELL_FOLDER.renew(folder)
        try:
            copied = self._copy_files(folder / "source")
            yield replace(self, frozen=dict.fromkeys(copied, folder / "source"))
        finally:
            CELL_FOLDER.remove(folder)

    def copy_into(self, base: Path, env: Environment) -> tuple[Path, Path]:
        """Copy the files, link what lies around `top`, and return the new top and project."""
        top = base
        for original in reversed([self.top, *self.top.parents][:LEVELS_ABOVE]):
            name = original.name if is_plain(original.name) and original.name else "project"
            top.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(OSError):
                for other in set(os.listdir(original.parent)) - {name, ".git"}:
                    (top / other).symlink_to(
                        name if other == original.name else original.parent / other
                    )
            top /= name
        for repository in self.repositories:
            clone(self.top / repository, top / repository, env)
        self._copy_files(top)
        return top, top / self.project.relative_to(self.top)

    def plant_stand_ins(self, top: Path) -> None:
        """Give a copy a hollow file for each one in `bulk`, with the same size, mode and date."""
        for name in self.bulk:
            with contextlib.suppress(FileNotFoundError):
                status = os.stat(self.top / name)
                with open(top / name, "xb") as stand_in:
                    stand_in.truncate(status.st_size)
                os.chmod(top / name, status.st_mode | 0o600)
                os.utime(top / name, ns=(status.st_atime_ns, status.st_mtime_ns))

    def _copy_files(self, top: Path) -> list[str]:
        """Copy all but the bulk, and return the names. A file that has since gone is left out."""
        names = [name for name in (*self.files, *self.ignored) if name not in self.bulk]
        for folder in {"", *self.folders, *map(os.path.dirname, names)}:
            (top / folder).mkdir(parents=True, exist_ok=True)
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                _copy(self.frozen.get(name, self.top), name, top)
                if name in self.binaries:
                    os.utime(top / name, (_LONG_AGO, _LONG_AGO), follow_symlinks=False)
        return names


def _copy(source: Path, name: str, top: Path) -> None:
    """Copy a file or link. No link leads back into `source`, where a build could write."""
    original, copy = source / name, top / name
    if not original.is_symlink():
        shutil.copy2(original, copy)
        copy.chmod(copy.stat().st_mode | 0o200)
        return
    target = Path(os.path.realpath(original))
    is_inside = target.is_relative_to(source)
    copy.symlink_to(os.path.relpath(target, original.parent) if is_inside else target)


def take_snapshot(project: Path, also: Sequence[str], out: Path, env: Environment) -> Snapshot:
    """List the files of a project or its repository, and those that the `also` globs match.

    What lies in `out` is never listed.
    """
    top = top_of_repository(project, env) or project
    repositories, tracked, untracked = _ask_git(top, env)
    if not (tracked | untracked) & {project / "setup.py", project / "pyproject.toml"}:
        top, repositories, tracked = project, [], set()
    ours = [each.resolve() for each in (out, env.cache_dir, env.home)]
    outputs = [each for each in ours if not project.is_relative_to(each)]
    folders, found = _walk(top, project, outputs)

    wanted = _outside(outputs, tracked)
    for pattern in also:
        wanted.update(_matching(project, pattern, outputs))
    would_track = found & untracked if repositories else found
    files = wanted | _outside([project / "build"], would_track)
    bulk = _bulk_among(found - wanted)

    def names(paths: Iterable[Path]) -> tuple[str, ...]:
        return tuple(sorted("/".join(path.parts[len(top.parts) :]) or "." for path in paths))

    # An ignored log that grows must not make the wheels of earlier cells outdated.
    packages = tuple(f"{path.parent}/" for path in files | found if path.name == "__init__.py")
    telling = {path for path in found if _is_code(path) or str(path).startswith(packages)}
    facts = [git_state(each, env) for each in repositories]
    for name in names(files | {path for path in telling if not _BINARY.search(path.name)}):
        try:
            facts += [name, _content(top / name, is_bulk=top / name in bulk)]
        except FileNotFoundError:  # A running job may rename its checkpoints.
            files.discard(top / name)
    return Snapshot(
        top,
        project,
        names(files),
        names(repositories),
        digest(*facts),
        ignored=names(found - files),
        folders=names(folders),
        bulk=frozenset(names(bulk)),
        binaries=frozenset(names(path for path in found - wanted if _BINARY.search(path.name))),
    )


def files_of_checkout(project: Path, env: Environment) -> set[str]:
    """Return a project's files but for what tools left, and all that its repository tracks."""
    files = _walk(project, project, [env.cache_dir.resolve(), env.home.resolve()])[1]
    with contextlib.suppress(CommandError):  # A build in place needs no git.
        files |= _ask_git(top_of_repository(project, env) or project, env)[1]
    return set(map(str, files))


def _ask_git(top: Path, env: Environment) -> tuple[list[Path], set[Path], set[Path]]:
    """Return a checkout and those inside it, the files that they track, and those they would."""
    repositories = [top] if is_repository(top) else []
    tracked: set[Path] = set()
    untracked: set[Path] = set()
    for root in repositories:  # The list grows as submodules are found.
        for files, options in ((tracked, ()), (untracked, ("--others", "--exclude-standard"))):
            for name in set(git(root, env, "ls-files", "-z", *options).split("\0")) - {""}:
                path = root / name
                if path.is_symlink() or path.is_file():
                    files.add(path)
                elif is_repository(path):
                    repositories.append(path)
                elif path.is_dir():  # A submodule that was filled by hand.
                    untracked.update(_walk(path, path, [])[1])
    return sorted(repositories), tracked, untracked


def _walk(top: Path, project: Path, outputs: Collection[Path]) -> tuple[list[Path], set[Path]]:
    """Return the folders, and the files and links, below `top`, but for what tools left there."""
    folders: list[Path] = []
    files: set[Path] = set()
    build_trees: set[Path] = set()
    for parent, subfolders, names in os.walk(top):
        folder, entries = Path(parent), {*subfolders, *names}
        if not project.is_relative_to(folder):
            if entries & _SIGNS_OF_BUILD_TREE or folder.parent in build_trees:
                build_trees.add(folder)
            is_own_tree = folder in build_trees and folder.is_relative_to(project / "build")
            if entries & _SIGNS_OF_OUTPUT or is_own_tree:
                subfolders.clear()
                continue
        folders.append(folder)
        subfolders[:] = [n for n in subfolders if not _is_leftover(folder / n, project, outputs)]
        for path in (folder / name for name in (*subfolders, *names) if name != ".git"):
            # A dependency's build tree may be needed, but its rules write into the original.
            if folder in build_trees and not (_is_code(path) or _BINARY.search(path.name)):
                continue
            if path.is_symlink() or (path.is_file() and os.access(path, os.R_OK)):
                files.add(path)
    return folders, files


def _is_leftover(folder: Path, project: Path, outputs: Collection[Path]) -> bool:
    if project.is_relative_to(folder):
        return False
    if folder in outputs or _TOOLS_FOLDER.fullmatch(folder.name):
        return True
    if folder.name.endswith(".egg-info"):
        # In an sdist, its SOURCES.txt may be all that lists the package data.
        return not (project / "PKG-INFO").is_file()
    name = os.path.relpath(folder, project)
    return bool(_SETUPTOOLS_OUTPUT.fullmatch(name)) or (name == "build" and folder.is_symlink())


def _matching(project: Path, pattern: str, outputs: Collection[Path]) -> set[Path]:
    if not pattern or os.path.isabs(pattern) or ".." in Path(pattern).parts:
        raise ConfigError(
            f"copy: {pattern!r} does not lie inside the project.", code="bad-copy-pattern"
        )
    found = list(project.glob(pattern))
    if not found:
        raise ConfigError(
            f"copy: nothing in {project} matches {pattern!r}.", code="bad-copy-pattern"
        )
    files = set()
    for path in found:
        is_folder = path.is_dir() and not path.is_symlink()
        files |= _walk(path, project, outputs)[1] if is_folder else {path}
    return _outside(outputs, files)


def _outside(folders: Iterable[Path], paths: Iterable[Path]) -> set[Path]:
    starts = tuple(f"{folder}/" for folder in folders)
    return {path for path in paths if not str(path).startswith(starts)}


def _bulk_among(untracked: Iterable[Path]) -> set[Path]:
    """Return the data, such as checkpoints, that is too much to copy for every build."""
    sizes = {}
    for path in untracked:
        with contextlib.suppress(FileNotFoundError):
            if not (_is_code(path) or path.is_symlink()):
                sizes[path] = path.stat().st_size
    bulk, total = set(), 0
    for count, path in enumerate(sorted(sizes, key=lambda each: (sizes[each], str(each)))):
        total += sizes[path]
        if sizes[path] >= LARGE_FILE_BYTES or total > DATA_BYTES or count >= DATA_FILES:
            bulk.add(path)
    return bulk


def _is_code(path: Path) -> bool:
    return path.name.endswith(_CODE_SUFFIXES)


def _content(path: Path, *, is_bulk: bool) -> str:
    if path.is_symlink():
        is_small = path.is_file() and path.stat().st_size < LARGE_FILE_BYTES
        return f"link {os.readlink(path)} {sha256_of(path) if is_small else ''}"
    if is_bulk:
        return str(stamp_of(path))
    return f"{os.access(path, os.X_OK)} {sha256_of(path)}"
