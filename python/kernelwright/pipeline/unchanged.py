"""Remember what a cell's wheel was made from, so that an unchanged cell runs nothing."""

from __future__ import annotations

import functools
import json
import os
import re
from collections.abc import Iterable
from pathlib import Path

import kernelwright
from kernelwright.cell import Cell
from kernelwright.compile.store import Store
from kernelwright.config import Config
from kernelwright.environment import Environment
from kernelwright.files import digest
from kernelwright.pipeline.sources import Sources
from kernelwright.pipeline.tools import Tools
from kernelwright.pipeline.variables import inherited

#: These differ from one shell to the next, or steer only how fast and how loud a build is.
_IMMATERIAL = re.compile(
    r"_|(OLD)?PWD|SHLVL|TERM\w*|COLUMNS|LINES|\w*COLOR\w*|TMUX\w*|SSH_\w+|XDG_SESSION_\w+|WINDOWID"
    r"|NOX_\w+|PYTEST_CURRENT_TEST|MAX_JOBS|KERNELWRIGHT_(VERBOSE|MAX_MEMORY|CACHE_SIZE)"
)


class Memory:
    def __init__(
        self, cell: Cell, config: Config, sources: Sources, tools: Tools, env: Environment
    ) -> None:
        self._store = Store(env.cache_dir)
        self._key = digest("cell", str(sources.project), cell.id)
        passed = inherited(cell, env).items()
        self._aspects = {
            "the project's files or git state": sources.fingerprint,
            "the settings": digest(
                repr(config), str(cell.archs), repr(cell.torch), str(cell.python)
            ),
            "the toolchain or an installed package": digest(repr(tools)),
            "kernelwright": _own_digest(),
            **{
                f"${name}": digest(value)
                for name, value in passed
                if not _IMMATERIAL.fullmatch(name)
            },
        }

    def what_changed(self, wheel_sha256: str) -> str | None:
        known = self._store.get(self._key)
        if known is None or known["wheel"].decode() != wheel_sha256:
            return "what its wheel was made from is not known"
        before = json.loads(known["aspects"])
        for aspect in {**self._aspects, **before}:
            if before.get(aspect) != self._aspects.get(aspect):
                return f"{aspect} changed"
        for path, marks in json.loads(known["outside"]).items():
            if _marks(path) != marks:
                return f"{path} changed"
        return None

    def remember(self, wheel_sha256: str, outside: Iterable[str], since_ns: int) -> None:
        marks = {path: _marks(path) for path in outside}
        if any(each and each[1] >= since_ns for each in marks.values()):
            return  # it changed during the build
        parts = {
            "wheel": wheel_sha256,
            "aspects": json.dumps(self._aspects),
            "outside": json.dumps(marks),
        }
        self._store.put(self._key, {name: text.encode() for name, text in parts.items()})


def outside_of(folder: Path, reads: Iterable[str]) -> set[str]:
    """What was read beyond the cell's own folder, which is about to go, by its lasting name."""
    own = f"{folder}/"
    lasting = (os.path.realpath(path) if path.startswith(own) else path for path in reads)
    return {path for path in lasting if not f"{path}/".startswith(own)}


def _marks(path: str) -> list[int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]


@functools.cache
def _own_digest() -> str:
    package = Path(kernelwright.__file__).parent
    files = sorted(each for each in package.rglob("*") if each.suffix in (".py", ".json"))
    return digest(*(each.read_bytes() for each in files))
