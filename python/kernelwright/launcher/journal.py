"""What the launcher did during one build, for whoever started that build."""

from __future__ import annotations

import json
import os
import shutil
from pathlib import Path
from typing import NamedTuple, TypeVar

from kernelwright.launcher.events import KeptArchFlags, Link, Note
from kernelwright.launcher.work_folders import holds_launcher_settings
from kernelwright.ownership import FolderKind

Event = TypeVar("Event", bound=NamedTuple)


def _is_journal(folder: Path) -> bool:
    has_only_our_parts = set(os.listdir(folder)) <= {"events", "reads", "linked"}
    return has_only_our_parts or holds_launcher_settings(folder.parent)


_JOURNAL = FolderKind("journal", recognise=_is_journal)


class Journal:
    """A file of `events`, one line each, to which all launchers of a build append."""

    def __init__(self, launcher_folder: str | Path) -> None:
        self.folder = Path(launcher_folder, "journal")

    def start(self) -> None:
        _JOURNAL.renew(self.folder)

    def add(self, event: NamedTuple) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        with open(self.folder / "events", "ab", buffering=0) as file:
            file.write(f"{type(event).__name__} {json.dumps(event)}\n".encode())

    def note(self, text: str) -> None:
        self.add(Note(text))

    def add_link(self, output: str, library_folders: list[str]) -> None:
        copy = self.folder / "linked" / os.urandom(8).hex()
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(output, copy)
        self.add(Link(os.path.basename(output), str(copy), library_folders))

    def events(self, kind: type[Event]) -> list[Event]:
        """Return the events of one kind, oldest first. A line that is half written is left out."""
        try:
            lines = (self.folder / "events").read_text().split("\n")[:-1]
        except FileNotFoundError:
            return []
        start = f"{kind.__name__} "
        found = [line.removeprefix(start) for line in lines if line.startswith(start)]
        return [kind._make(json.loads(fields)) for fields in found]

    def notes(self) -> list[str]:
        texts = [each.text for each in self.events(Note)]
        texts += [each.text for each in self.events(KeptArchFlags)]
        return sorted(set(texts))
