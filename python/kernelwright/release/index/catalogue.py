"""The catalogue, which lists an index's wheels, and the pages for installers that are made from it.

So the wheels of earlier releases needn't be at hand. Each page is there as index.html (PEP 503) and
as index.json (PEP 691).
"""

import dataclasses
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any
from urllib.parse import quote

from packaging.utils import parse_wheel_filename
from packaging.version import Version

from kernelwright.errors import InputError
from kernelwright.files import read_json, write_json
from kernelwright.ownership import ForeignFilesError
from kernelwright.project.combined_wheels import CHANNEL

CATALOGUE_NAME = "kernelwright-index.json"
CATALOGUE_FORMAT = 1
_API_VERSION = "1.1"

# These become paths, and parts of a command that visitors paste into a shell.
_CHANNEL = re.compile(r"[a-z0-9]+(\.[a-z0-9]+)*")
_FILE = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.+!-]*")


@dataclass(frozen=True)
class ListedWheel:
    """One wheel in the catalogue, with all that the pages say about it."""

    channel: str
    file: str
    sha256: str
    size: int
    metadata_sha256: str
    requires_python: str
    #: None if the file lies in the index itself.
    url: str | None
    cuda: str
    archs: str
    #: The torch that it was built with, and those that it accepts, as a specifier.
    torch: str
    requires_torch: str
    #: For a combined wheel, its torches in words.
    serves: str = ""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if ("None" if value is None else type(value).__name__) not in str(field.type):
                raise ValueError(f"{value!r} can't be its {field.name}")
        if not (_CHANNEL.fullmatch(self.channel) and _FILE.fullmatch(self.file)):
            raise ValueError(f"{self.channel}/{self.file} is not a plain channel and file name")
        parse_wheel_filename(self.file)

    @property
    def project(self) -> str:
        return parse_wheel_filename(self.file)[0]

    @property
    def version(self) -> Version:
        return parse_wheel_filename(self.file)[1]

    @property
    def is_at_the_root(self) -> bool:
        """Whether the index's own address serves it too, as it needs no choice of a channel."""
        return self.channel == CHANNEL

    @property
    def path(self) -> str:
        return f"{self.channel}/{self.project}/{self.file}"


def read_catalogue(index: Path) -> tuple[list[ListedWheel], dict[str, str]]:
    """Return the wheels that an index lists, and the checksums of its pages. A new one has none."""
    path = index / CATALOGUE_NAME
    if index.exists() and not index.is_dir():
        raise InputError(f"{index} is a file.", "Name a folder with --out.")
    if not path.exists():
        if page := _page_of_an_index(index):
            raise ForeignFilesError(
                f"{index} holds {page} but no {CATALOGUE_NAME}, so that page is not ours.",
                "Choose another --out, such as a folder inside that one.",
            )
        return [], {}
    try:
        stored = read_json(path)
        if stored["format"] > CATALOGUE_FORMAT:
            raise InputError(
                f"{path} is from a newer kernelwright.", "Upgrade this one.", code="newer-format"
            )
        return [ListedWheel(**each) for each in stored["wheels"]], dict(stored.get("pages", {}))
    except (KeyError, TypeError, ValueError):
        raise InputError(
            f"{path} is damaged, so the earlier releases would be lost.",
            "Restore it, or add every release to a new folder.",
        ) from None


def _page_of_an_index(folder: Path) -> Path | None:
    """Return the relative path of a top page or a channel's page, if the folder has one."""
    pages = [folder / "index.html"]
    for channel in ("cu[0-9]*", "rocm[0-9]*", "cpu", "cpu.*"):
        pages += sorted(folder.glob(f"{channel}/index.html"))
    return next((page.relative_to(folder) for page in pages if page.exists()), None)


def write_catalogue(index: Path, entries: Sequence[ListedWheel], pages: dict[str, str]) -> None:
    wheels = [dataclasses.asdict(each) for each in entries]
    stored = {"format": CATALOGUE_FORMAT, "wheels": wheels, "pages": pages}
    write_json(index / CATALOGUE_NAME, stored)


def simple_pages(entries: Sequence[ListedWheel]) -> Iterator[tuple[str, str]]:
    """Yield the path and the text of each page of every channel and project."""
    folders: dict[str, dict[str, list[ListedWheel]]] = {}
    for each in entries:
        folders.setdefault(f"{each.channel}/", {}).setdefault(each.project, []).append(each)
        if each.is_at_the_root:
            linked = dataclasses.replace(each, url=each.url or f"../{quote(each.path)}")
            folders.setdefault("", {}).setdefault(each.project, []).append(linked)
    for folder, projects in folders.items():
        for project, files in projects.items():
            if f"{folder}{project}/" in folders:
                raise InputError(
                    f"The index's root can't serve {project}: a channel has that name."
                )
            yield f"{folder}{project}/index.html", _html(project, map(_file_link, files))
            yield f"{folder}{project}/index.json", _project_json(project, files)
        yield f"{folder}index.json", _json(projects=[{"name": name} for name in projects])
        if folder:  # The root's index.html is the landing page, which links to its projects.
            links = (_link(project, {"href": f"{project}/"}) for project in projects)
            yield f"{folder}index.html", _html(folder.rstrip("/"), links)


def _html(title: str, links: Iterable[str]) -> str:
    head = f'<meta charset="utf-8"><meta name="pypi:repository-version" content="{_API_VERSION}">'
    top = f"<!DOCTYPE html>\n<html><head>{head}<title>{escape(title)}</title></head><body>"
    return "\n".join([top, *links, "</body></html>\n"])


def _file_link(entry: ListedWheel) -> str:
    metadata = f"sha256={entry.metadata_sha256}"
    attributes = {
        "href": f"{_url(entry)}#sha256={entry.sha256}",
        "data-requires-python": entry.requires_python,
        "data-core-metadata": metadata,
        "data-dist-info-metadata": metadata,  # its name before PEP 714
    }
    return _link(entry.file, attributes)


def _link(text: str, attributes: dict[str, str]) -> str:
    spelled = " ".join(f'{name}="{escape(value)}"' for name, value in attributes.items() if value)
    return f"<a {spelled}>{escape(text)}</a><br>"


def _project_json(project: str, entries: Sequence[ListedWheel]) -> str:
    files = [
        {
            "filename": each.file,
            "url": _url(each),
            "hashes": {"sha256": each.sha256},
            "size": each.size,
            "core-metadata": {"sha256": each.metadata_sha256},
            **({"requires-python": each.requires_python} if each.requires_python else {}),
        }
        for each in entries
    ]
    versions = [str(version) for version in sorted({each.version for each in entries})]
    return _json(name=project, versions=versions, files=files)


def _json(**fields: Any) -> str:
    return json.dumps({"meta": {"api-version": _API_VERSION}, **fields}, indent=2) + "\n"


def _url(entry: ListedWheel) -> str:
    return entry.url or quote(entry.file)
