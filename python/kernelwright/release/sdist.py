"""The sdist of a clean commit, from which all of a release's wheels are built."""

import email
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from kernelwright.builder.own_files import HEADER_SUFFIXES
from kernelwright.cell import Cell
from kernelwright.config.loading import CONFIG_NAME
from kernelwright.environment import Environment
from kernelwright.errors import BuildError, CommandError, InputError
from kernelwright.files import sha256_of, write_atomically
from kernelwright.pipeline.run import Run
from kernelwright.project.checkout.git import git as run_git
from kernelwright.project.checkout.snapshot import Snapshot
from kernelwright.project.planning import Project, project_of
from kernelwright.provision.pins import LOCK_NAME
from kernelwright.release.parts import IGNORE_ALL, SOURCE_FOLDER, Source, save
from kernelwright.reporting import say
from kernelwright.text import some_of
from kernelwright.wheel import source_archive
from kernelwright.wheel.source_archive import Files

_TAIL_LINES = 25


class Commit(NamedTuple):
    sha: str
    #: When it was committed, in seconds since 1970.
    moment: int
    tags: Sequence[str]
    #: The tags on this commit or on any before it.
    earlier_tags: Sequence[str]

    def tag_for(self, version: Version) -> str:
        """Return this commit's tag for `version`, or raise InputError if it has none."""
        if found := [tag for tag in self.tags if _is_tag_of(tag, version)]:
            return found[0]
        has = f"is tagged {', '.join(self.tags)}" if self.tags else "has no tag"
        raise InputError(
            f"The project's version is {version.public}, but commit {self.sha[:12]} {has}.",
            f"Tag it v{version.public}, correct the version, or pass --nightly.",
            code="wrong-tag",
        )

    def nightly(self, version: Version) -> Version:
        """Return a version that names this commit, and sorts between the releases around it."""
        if version.is_devrelease and self.sha[:7] in (version.local or ""):
            return version  # the project's own scheme did that
        stem = re.sub(r"\.dev\d+$", "", version.public)
        if any(_is_tag_of(tag, Version(stem)) for tag in self.earlier_tags):
            stem = re.sub(r"\.post\d+$", "", stem) + f".post{(version.post or 0) + 1}"
        stamp = time.strftime("%Y%m%d%H%M%S", time.gmtime(self.moment))
        return Version(f"{stem}.dev{stamp}+g{self.sha[:9]}")


def clean_commit(sources: Snapshot, env: Environment) -> Commit:
    """Return the commit that is checked out. Raise if a build would see uncommitted changes."""

    def git(*arguments: str) -> str:
        return run_git(sources.top, env, *arguments)

    cause = None if sources.repositories else "git ignores it"
    try:
        sha, moment = git("log", "-1", "--no-show-signature", "--format=%H %ct").split()
    except CommandError as error:
        cause = error.output or error.message
    if cause:
        raise InputError(
            f"A release is made from a git commit, and {sources.project} has none ({cause}).",
            "Commit the project and tag it.",
            code="no-commit",
        )
    options = ("--porcelain", "-z", "--no-renames", "-uall", "--ignore-submodules=none")
    changed = [
        line[3:]
        for line in git("status", *options).split("\0")
        if line and (not line.startswith("??") or line[3:] in sources.files)
    ]
    if changed:
        raise InputError(
            f"A release needs a clean tree. Not committed: {some_of(changed, 10)}.",
            "Commit these, remove them, or have git ignore them.",
            code="uncommitted-files",
        )
    tags = (git("tag", "--no-column", how, "HEAD").split() for how in ("--points-at", "--merged"))
    return Commit(sha, int(moment), *tags)


def make_sdist(
    run: Run, cells: Sequence[Cell], sources: Snapshot, commit: Commit, out: Path, *, nightly: bool
) -> None:
    """Build the sdist in a cell, as a setup.py may need torch, and put it into the folder `out`."""
    if not (nightly or commit.tags):  # This shows before anything is downloaded.
        raise InputError(
            f"Commit {commit.sha[:12]} has no tag.",
            "Tag it with the project's version, such as v1.2.0 for 1.2.0, or pass --nightly.",
            code="wrong-tag",
        )
    # Companions, backends and arch sets may each have sources of their own.
    kinds = {(project_of(cell, run.project).root, cell.archs): cell for cell in reversed(cells)}
    for cell in kinds.values():
        run.require_committed(cell)
    output: list[str] = []
    with run.entering(cells[0], with_ignored=False) as space:
        built = space.call_backend("sdist", run.project.config.config_settings, output.append)
        if built is None:
            tail = "\n".join(output[-_TAIL_LINES:])
            raise BuildError(f"The project's backend built no sdist:\n{tail}")
        files = source_archive.read(built)
    metadata = email.message_from_bytes(files.get("PKG-INFO", (b"",))[0])
    try:
        version = Version(metadata["Version"] or "")
    except InvalidVersion:
        raise BuildError("The sdist's PKG-INFO names no valid version.") from None
    name = canonicalize_name(metadata["Name"] or "")
    tag = None if nightly else commit.tag_for(version)
    if added := _left_out(files, run.project, sources):
        say(f"Added to the sdist: {some_of(added, 5)}")
    released = str(commit.nightly(version) if nightly else version)
    with SOURCE_FOLDER.replacing(out) as folder:
        write_atomically(folder / ".gitignore", IGNORE_ALL)
        source_archive.write(folder / built.name, files | added, commit.moment)
        sha256 = sha256_of(folder / built.name)
        source = Source(name, released, commit.sha, commit.moment, tag, built.name, sha256)
        save(folder / "source.json", source)
    say(f"Built {out / built.name}, for {name} {released}")


def _left_out(files: Files, project: Project, sources: Snapshot) -> Files:
    """Return the files that cells need and the sdist lacks: headers, settings and companions."""
    companions = [Path(each) for each in project.config.companions]
    found = {}
    for path in (sources.top / name for name in sources.files):
        if path.is_relative_to(project.root) and path.is_file():
            name = path.relative_to(project.root)
            if str(name) not in files and (
                name.suffix in HEADER_SUFFIXES
                or str(name) in (CONFIG_NAME, LOCK_NAME)
                or any(map(name.is_relative_to, companions))
            ):
                found[str(name)] = (path.read_bytes(), bool(path.stat().st_mode & 0o100))
    return found


def _is_tag_of(tag: str, version: Version) -> bool:
    """Whether a tag names this version.

    It may read v1.2.0 or 1.2.0, or in a repository of several projects name-v1.2.0 or name/1.2.0.
    """
    for start in (0, *(found.end() for found in re.finditer("[-/@]", tag))):
        try:
            return Version(tag[start:]) == Version(version.public)
        except InvalidVersion:
            continue
    return False
