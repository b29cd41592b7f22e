"""What the binaries of an editable install were made from, and what has changed since."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kernelwright import __version__, process
from kernelwright.develop.commands import Command
from kernelwright.develop.import_hook import STAMP_NAME
from kernelwright.develop.sightings import Comparison, Sightings
from kernelwright.files import digest, read_json, sha256_of, write_atomically
from kernelwright.stamps import settled_stamp, stamp_of

_FILE_NAME = "last-build.json"
_FORMAT = 2
#: The parts of a repository that change with a commit, a checkout or a tag.
_GIT_PARTS = ("HEAD", "logs/HEAD", "packed-refs", "refs/heads", "refs/tags", "reftable")


class Change(NamedTuple):
    """The reason for a rebuild."""

    path: str
    #: Whether the project's own build has to run, as the recorded commands may no longer be right.
    needs_script: bool


class LastBuild(NamedTuple):
    """The record of a build. After a failure it has only the products."""

    #: The SHA-256 of each file outside our folder that is provably ours to delete.
    products: Mapping[str, str] = {}
    succeeded: bool = False
    commands: Sequence[Command] = ()
    #: What decided which commands ran.
    script_inputs: Sightings = {}  # noqa: RUF012  (a NamedTuple has no factories)
    #: The files in the checkout that hold the code of one of the build's links.
    binaries: Sightings = {}  # noqa: RUF012
    #: The command's output of which each binary is a copy. It is empty if the build did more than
    #: compile, link and copy, so that its commands can't stand in for it.
    origins: Mapping[str, str] = {}
    #: The folders of torch, Python and the compilers, which a process looks at only once.
    installed: Sequence[str] = ()
    #: See `Survey.restless`.
    restless: Sequence[str] = ()
    #: If the script asked git, as for a version: `git_state` then, and the files that it rests on.
    git_state: str = ""
    git_files: Sequence[str] = ()
    #: How many commands may run at once.
    jobs: int = 1

    @classmethod
    def read(cls, folder: Path) -> LastBuild:
        """Return the record. That of another version counts as a failure, so the script runs."""
        fields = read_json(folder / _FILE_NAME)
        if not isinstance(fields, dict):
            return cls()
        written_by = fields.pop("format", None), fields.pop("version", None)
        if written_by == (1, None):
            return cls(_products_of_first_format(fields))
        if written_by != (_FORMAT, __version__):
            return cls(fields.get("products", {}))
        return cls(**{**fields, "commands": [Command(*each) for each in fields["commands"]]})

    def write(self, folder: Path) -> None:
        write_atomically(folder / STAMP_NAME, "")  # No import passes until it is written anew.
        fields = {"format": _FORMAT, "version": __version__, **self._asdict()}
        write_atomically(folder / _FILE_NAME, json.dumps(fields))

    def comparison(self) -> Comparison:
        return Comparison([*self.products, *self.binaries], self.installed)

    def change(self, project: str) -> Change | None:
        """Return the first reason to build again, if there is one."""
        if not self.succeeded:
            return Change("", needs_script=True)
        comparison = self.comparison()
        if path := comparison.first_difference(self.script_inputs):
            return Change(path, needs_script=True)
        if self.git_state and self.git_state != git_state(project):
            return Change(".git", needs_script=True)
        for files in (*(command.files for command in self.commands), self.binaries):
            if path := comparison.first_difference(files):
                can_run = all(os.path.isdir(command.folder) for command in self.commands)
                return Change(path, needs_script=not (self.origins and can_run))
        return None

    def stamp_if_unchanged(self, folder: Path, project: str) -> Change | None:
        """Return `change()`. If there is none, first write the stamps that imports compare with.

        They are taken before the comparison, so an edit in between is seen by the next import.
        """
        present = {path for path, sighting in self.script_inputs.items() if sighting is True}
        paths = {*(self.script_inputs.keys() - present), *self.binaries, *self.git_files}
        paths.update(*(command.files for command in self.commands))
        edited: dict[str, object] = dict.fromkeys(present, True)
        installed: dict[str, object] = {}
        prefixes = tuple(self.installed)
        for path in paths:
            group = installed if path.startswith(prefixes) else edited
            group[path] = settled_stamp(path)
        change = self.change(project)
        if change is None:
            write_atomically(folder / STAMP_NAME, f"{json.dumps(edited)}\n{json.dumps(installed)}")
        return change


def git_state(project: str) -> str:
    """Return a digest of what a version is made from: the commit, branch, tag and dirtiness."""
    is_dirty = bool(_git(project, "status", "--porcelain", "--untracked-files=no"))
    place = _git(project, "rev-parse", "HEAD", "--abbrev-ref", "HEAD")
    return digest(place, _git(project, "describe", "--always", "--tags"), str(is_dirty))


def git_files(project: str) -> list[str]:
    """Return the paths of which one changes whenever `git_state` does."""
    options = [word for part in _GIT_PARTS for word in ("--git-path", part)]
    names = _git(project, "rev-parse", *options).splitlines() or [".git"]
    names += filter(None, _git(project, "ls-files", "-z", ":/").split("\0"))
    return [os.path.join(project, name) for name in names]


def _git(project: str, *words: str) -> str:
    """Return git's answer, which is empty if there is no git or no repository."""
    variables = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ}
    if not (shutil.which("git") and os.path.isdir(project)):
        return ""
    command = ["git", "--no-optional-locks", *words]
    return process.capture(command, env=variables, cwd=project, check=False).stdout


def _products_of_first_format(fields: dict[str, Any]) -> dict[str, str]:
    """Return the outputs in a record of 0.1.0. Its `binaries` may be the user's, so they stay."""
    products = {}
    for _, words, _, _, output, files, _ in fields["commands"]:
        was_named = not {"-c", "-o"}.isdisjoint(words)
        if was_named and os.path.isfile(output) and stamp_of(output) == files[output]:
            products[output] = sha256_of(output)
    return products
