"""What the launcher did during one build, for whoever started that build."""

import contextlib
import functools
import json
import os
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from kernelwright.files import process_name
from kernelwright.launcher.events import KeptArchFlags, Link, Note, Waiting
from kernelwright.ownership import BUILD_FOLDER
from kernelwright.reporting import reporting_here, say

Event = TypeVar("Event", bound=NamedTuple)

_LOOK_EVERY_SECONDS = 1.0


class Journal:
    """A file of `events`, one line each, to which all launchers of a build append."""

    def __init__(self, launcher_folder: str | Path) -> None:
        self.folder = Path(launcher_folder, "journal")

    def start(self) -> None:
        """Empty the journal for a build that this process runs."""
        BUILD_FOLDER.mark(self.folder.parent)
        BUILD_FOLDER.remove_inside(self.folder.parent, self.folder)
        self.folder.mkdir()
        (self.folder / "build").write_text(process_name(), "utf-8")

    @functools.cached_property
    def build(self) -> str:
        """The name of the process that runs the build, for others that have to wait for it."""
        try:
            return (self.folder / "build").read_text("utf-8")
        except OSError:
            return process_name()

    def note_wait(self, holder: str) -> None:
        if holder != self.build:
            self.add(Waiting(holder))

    @contextlib.contextmanager
    def telling_of_waits(self) -> Iterator[None]:
        """Say during the block whom the launchers wait for, as ninja holds their output back."""
        finished, named = threading.Event(), set[Waiting]()

        def watch() -> None:
            while not finished.wait(_LOOK_EVERY_SECONDS):
                for event in set(self.events(Waiting)) - named:
                    say(f"Waiting for {event.holder}, which holds cores or a cache entry.")
                    named.add(event)

        watcher = threading.Thread(target=reporting_here(watch), daemon=True)
        watcher.start()
        try:
            yield
        finally:
            finished.set()
            watcher.join()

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
