"""A few files out of a large wheel on a package index. uv finds it, so mirrors work."""

from __future__ import annotations

import io
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import IO, NamedTuple
from urllib.parse import unquote, urlsplit

from kernelwright.environment import Environment
from kernelwright.provision.python_packages import uv
from kernelwright.provision.python_packages.http_reads import HttpReader
from kernelwright.provision.python_packages.index_settings import reader_for
from kernelwright.provision.python_packages.remote_zip import RemoteFile
from kernelwright.reporting import say
from kernelwright.versions import Release

_ONLY_WHEELS = "--only-binary=:all:"
READ_ERRORS = (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error)


class Located(NamedTuple):
    """A wheel on an index, with what is needed to ask uv for it again."""

    name: str
    version: str
    url: str
    python: Release
    index_url: str | None


def locate(
    requirement: str, python: Release, index: str | None, env: Environment, *options: str
) -> list[Located]:
    """Return the wheels that installing `requirement` would take."""
    python = Release(*python)  # What is read from these wheels doesn't depend on the GIL.
    options = (_ONLY_WHEELS, *uv.index_options(index), *options)
    return [
        Located(each["name"], each.get("version", ""), each["url"], python, index)
        for each in uv.resolve([requirement], python, env, *options)
    ]


def fetch_files(
    wheel: Located, is_wanted: Callable[[str], object], folder: Path, env: Environment
) -> None:
    """Extract the wanted files into `folder`, by range requests or else from the whole wheel."""
    reader = reader_for(wheel.index_url, env)
    try:
        if env.switch("UV_OFFLINE") and not wheel.url.startswith("file:"):
            raise OSError("only what uv has in its cache may be used")
        with open_remote(wheel.url, reader) as file, zipfile.ZipFile(file) as archive:
            for entry in sorted(archive.infolist(), key=lambda each: each.header_offset):
                if is_wanted(entry.filename):
                    archive.extract(entry, folder)
    except READ_ERRORS as error:
        say(f"Fetching all of {wheel.name} {wheel.version}, as it can't be read in parts: {error}")
        _fetch_whole(wheel, is_wanted, folder, env)


def _fetch_whole(
    wheel: Located, is_wanted: Callable[[str], object], folder: Path, env: Environment
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as name:
        requirement = f"{wheel.name}=={wheel.version}"
        if wheel.url.startswith("file:"):
            requirement = f"{wheel.name} @ {wheel.url}"
        command = ["pip", "install", "--no-deps", _ONLY_WHEELS, f"--target={name}", requirement]
        command += [*uv.target_options(wheel.python, env), *uv.index_options(wheel.index_url)]
        uv.run(command, f"download {requirement}", env)
        for path in Path(name).rglob("*"):
            member = path.relative_to(name)
            if path.is_file() and is_wanted(member.as_posix()):
                (folder / member).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, folder / member)


def open_remote(url: str, reader: HttpReader) -> IO[bytes]:
    """Open the file at this address, of which only the parts that are read will be fetched."""
    if url.startswith("file:"):
        return open(unquote(urlsplit(url).path), "rb")
    return io.BufferedReader(RemoteFile(url, reader))
