"""Which torches an index has. It costs one request, starts no process and writes nothing."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import html.parser
import platform
import re
import urllib.error
import zipfile
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urldefrag, urljoin, urlsplit

from packaging.utils import parse_wheel_filename
from packaging.version import Version

from kernelwright.environment import Environment
from kernelwright.errors import ProvisionError
from kernelwright.provision.python_packages.http_reads import HttpReader
from kernelwright.provision.python_packages.index_settings import default_index, reader_for
from kernelwright.provision.python_packages.wheel_parts import READ_ERRORS, open_remote
from kernelwright.versions import Release, parse_python

_TIMEOUT_SECONDS = 5
_OFFLINE_SWITCHES = ("UV_OFFLINE", "UV_NO_INDEX", "PIP_NO_INDEX")
_CUDA_REQUIREMENT = re.compile(
    r"^Requires-Dist: (?:cuda-toolkit|nvidia-cuda-runtime)[^=;\n]*[=~>]= ?(\d+\.\d+)", re.MULTILINE
)


class ListedWheel(NamedTuple):
    """One wheel of torch for this kind of machine."""

    version: Version
    python: Release
    url: str


class UnreadIndexError(ProvisionError):
    """The index could not be asked."""


def listed_wheels(index: str | None, env: Environment) -> list[ListedWheel]:
    """Return the wheels of torch on `index`, or else on the user's own. Yanked ones are left out.

    A process asks each index once, so that all its plans agree.
    """
    for switch in _OFFLINE_SWITCHES:
        if env.switch(switch):
            raise UnreadIndexError(f"No index is asked, as {switch} is set.")
    found = _read_page(index or default_index(env), _impatient_reader(index, env))
    if isinstance(found, UnreadIndexError):
        raise found
    return found


def cuda_of_wheel(wheel: ListedWheel, env: Environment) -> Release | None:
    """Return the CUDA release that a wheel on the user's index requires, if it requires one."""
    try:
        required = _CUDA_REQUIREMENT.search(_metadata(wheel.url, _impatient_reader(None, env)))
    except READ_ERRORS as error:
        raise UnreadIndexError(f"torch {wheel.version} could not be read: {error}.") from None
    return Release.of(required[1]) if required else None


def wheels_in_page(page: str, url: str) -> list[ListedWheel]:
    """Return the wheels for this kind of machine that the PEP 503 page at `url` links."""
    links = _Links()
    # The parser asserts on some malformed declarations.
    with contextlib.suppress(AssertionError):
        links.feed(page)
    wheels = []
    for link in links.found:
        with contextlib.suppress(ValueError):
            address = urldefrag(urljoin(url, link)).url
            file_name = unquote(urlsplit(address).path.rpartition("/")[2])
            name, version, _, tags = parse_wheel_filename(file_name)
            for tag in tags:
                fits = "linux" in tag.platform and tag.platform.endswith(platform.machine())
                if name == "torch" and fits and re.fullmatch(r"cp3\d\dt?", tag.abi, re.ASCII):
                    wheels.append(ListedWheel(version, parse_python(tag.abi, file_name), address))
    return wheels


class _Links(html.parser.HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        attributes = dict(attrs)
        if tag == "a" and "data-yanked" not in attributes:
            self.found.append(attributes.get("href") or "")


def _impatient_reader(index: str | None, env: Environment) -> HttpReader:
    return dataclasses.replace(reader_for(index, env), timeout=_TIMEOUT_SECONDS, retries=1)


@functools.cache
def _read_page(index: str, reader: HttpReader) -> list[ListedWheel] | UnreadIndexError:
    """Return the wheels on an index, or the failure, which is remembered too."""
    url = f"{index.rstrip('/')}/torch/"
    if "://" not in url:
        url = Path(url).absolute().as_uri() + "/"
    try:
        answer = reader.get(f"{url}index.html" if url.startswith("file:") else url)
    except (OSError, ValueError) as error:
        if isinstance(error, urllib.error.HTTPError) and error.code == 404:
            return []
        return UnreadIndexError(f"{url} could not be read: {error}.")
    return wheels_in_page(answer.content.decode(errors="replace"), answer.url)


@functools.cache
def _metadata(url: str, reader: HttpReader) -> str:
    """Return a wheel's metadata: the file beside it (PEP 658), or else the one inside."""
    with contextlib.suppress(OSError):
        return reader.get(f"{url}.metadata").content.decode()
    with open_remote(url, reader) as file, zipfile.ZipFile(file) as archive:
        names = [name for name in archive.namelist() if name.endswith(".dist-info/METADATA")]
        return archive.read(min(names, key=len)).decode()
