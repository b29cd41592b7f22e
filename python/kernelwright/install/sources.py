"""Turn what a user names as a source into a folder that holds the project."""

from __future__ import annotations

import contextlib
import re
import tarfile
import tempfile
import urllib.parse
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from kernelwright.environment import Environment
from kernelwright.errors import BuildError, CommandError, InputError, ProvisionError
from kernelwright.files import sha256_of, write_atomically
from kernelwright.project.checkout.git import git
from kernelwright.provision.python_packages import uv
from kernelwright.provision.python_packages.index_settings import reader_for
from kernelwright.reporting import say
from kernelwright.versions import Release, running_python
from kernelwright.wheel import source_archive

_ARCHIVE = re.compile(r"\.(?:tar(?:\.(?:gz|bz2|xz))?|tgz|zip)$")
_URL = re.compile(r"[a-z][a-z0-9+]*://")
_KINDS = "Name a folder, an sdist, git+URL[@ref], or a requirement such as name==1.2."


class Source(NamedTuple):
    """A project's files on this machine."""

    folder: Path
    #: A short name for messages and folders. It need not be the distribution's.
    name: str
    #: Whether `folder` is a temporary copy, and not the user's own.
    is_fetched: bool
    #: The extras that a requirement asked for.
    extras: tuple[str, ...] = ()


@contextlib.contextmanager
def opened(text: str, env: Environment, python: Release | None = None) -> Iterator[Source]:
    """Yield the source that `text` names. What is fetched for it lasts until the block ends.

    A requirement is resolved for `python`, by default the running one. No code of the project runs.
    """
    if _is_project_folder(text):
        yield Source(Path(text), _plain_name(Path(text).resolve().name), is_fetched=False)
        return
    with tempfile.TemporaryDirectory(prefix="kernelwright-source-") as scratch:
        yield _fetch(text, Path(scratch), python or running_python(), env)


def _is_project_folder(text: str) -> bool:
    """Whether `text` means a folder. A bare name does so only if a folder of that name exists."""
    return not _URL.search(text) and Path(text).is_dir()


def _fetch(text: str, scratch: Path, python: Release, env: Environment) -> Source:
    if _URL.match(text):
        return _from_url(text, scratch, env)
    if text.endswith(".whl"):
        raise InputError(f"{text} is a wheel, which is built already.", "Install it with pip.")
    if not _URL.search(text) and Path(text).is_file():
        return _unpacked(Path(text), scratch)
    try:
        requirement = Requirement(text)
    except InvalidRequirement:
        requirement = None
    if requirement is None or (_ARCHIVE.search(text) and not requirement.url):
        raise InputError(f"{text} is not a folder or a file.", _KINDS)
    url = requirement.url or _find_sdist(requirement, python, env)
    name, extras = canonicalize_name(requirement.name), tuple(sorted(requirement.extras))
    return _from_url(url, scratch, env)._replace(name=name, extras=extras)


def _find_sdist(requirement: Requirement, python: Release, env: Environment) -> str:
    """Return the URL, with its hash, of the sdist of the newest release that fits."""
    wanted = f"{requirement.name}{requirement.specifier}"
    try:
        # Without dependencies, uv needs no metadata, and so builds nothing.
        (release,) = uv.resolve([wanted], python, env, "--no-deps")
    except uv.NoSuchWheelError as error:
        raise InputError(
            f"{wanted} is not a folder, and is not on the package index. {error.message}", _KINDS
        ) from None
    if "sdist" not in release:
        raise InputError(
            f"{release['name']} {release['version']} is published only as wheels.",
            "Name its repository as git+URL, or a version that has an sdist.",
        )
    sdist = release["sdist"]
    url, sha256 = sdist["url"], sdist.get("hashes", {}).get("sha256")
    return f"{url}#sha256={sha256}" if sha256 else url


def _from_url(url: str, scratch: Path, env: Environment) -> Source:
    address, _, fragment = url.partition("#")
    options = dict(urllib.parse.parse_qsl(fragment))
    try:
        parts = urllib.parse.urlsplit(address)
    except ValueError as error:
        raise InputError(f"{url} is not a URL: {error}.", _KINDS) from None
    path = Path(urllib.parse.unquote(parts.path))
    if parts.scheme.startswith("git+") or parts.scheme == "git":
        source = _cloned(parts, scratch, env)
    elif parts.scheme == "file" and path.is_dir():
        source = Source(path, _plain_name(path.name), is_fetched=False)
    elif parts.scheme in ("file", "http", "https") and _ARCHIVE.search(path.name):
        if parts.scheme != "file":
            say(f"Downloading {path.name}")
            path = scratch / "download" / path.name
            _download(address, path, env)
        if path.is_file() and options.get("sha256") not in (None, sha256_of(path)):
            raise ProvisionError(f"{path.name} does not have the SHA-256 that was named for it.")
        source = _unpacked(path, scratch)
    else:
        shown = address
        raise InputError(f"{shown} is not an sdist.", f"For a repository, write git+{shown}.")
    inner = source.folder / options.get("subdirectory", "")
    if not (inner.is_dir() and inner.resolve().is_relative_to(source.folder.resolve())):
        raise InputError(f"{source.name} has no subdirectory {options['subdirectory']!r}.")
    return source._replace(folder=inner, name=_plain_name(inner.resolve().name))


def _download(url: str, path: Path, env: Environment) -> None:
    try:
        content = reader_for(None, env).get(url).content
    except OSError as error:
        raise ProvisionError(f"{url} can't be downloaded: {error}.") from None
    write_atomically(path, content)


def _cloned(parts: urllib.parse.SplitResult, scratch: Path, env: Environment) -> Source:
    """Clone a repository with its submodules. Its history stays, as versions often come from it."""
    path, _, ref = parts.path.partition("@")
    url = f"{parts.scheme.removeprefix('git+')}://{parts.netloc}{path}"
    name = _plain_name(path.rstrip("/").rpartition("/")[2].removesuffix(".git"))
    folder, ref = scratch / name, urllib.parse.unquote(ref)
    if ref.startswith("-"):
        raise InputError(f"{ref!r} is not a branch, tag or commit.")
    say(f"Cloning {url}")
    # git lets a submodule come from this machine's files only on request.
    allowed = ("-c", "protocol.file.allow=always") if url.startswith("file:") else ()
    try:
        git(scratch, env, "clone", "--quiet", "--", url, name)
        if ref.startswith("refs/"):
            git(folder, env, "fetch", "--quiet", "origin", ref)
            ref = "FETCH_HEAD"
        if ref:
            git(folder, env, "checkout", "--quiet", ref, "--")
        git(folder, env, *allowed, "submodule", "update", "--quiet", "--init", "--recursive")
    except CommandError as error:
        cause = error.output or error.message
        raise InputError(
            f"git could not fetch {parts.geturl()}:\n{cause}",
            "Check the URL, the name after the @, and your access to the repository.",
        ) from None
    return Source(folder, name, is_fetched=True)


def _unpacked(archive: Path, scratch: Path) -> Source:
    name = _plain_name(_ARCHIVE.sub("", archive.name))
    folder = scratch / "unpacked" / name
    if not archive.is_file() or not (zipfile.is_zipfile(archive) or tarfile.is_tarfile(archive)):
        raise InputError(f"{archive} is not an sdist.", _KINDS)
    try:
        if tarfile.is_tarfile(archive):
            source_archive.unpack(archive, folder)
        else:
            _unzip(archive, folder)
    except (BuildError, zipfile.BadZipFile) as error:
        raise InputError(f"{archive.name} can't be unpacked: {error}") from None
    folder.mkdir(parents=True, exist_ok=True)
    return Source(folder, name, is_fetched=True)


def _unzip(archive: Path, folder: Path) -> None:
    """Unpack a zip file without its top folder."""
    with zipfile.ZipFile(archive) as zipped:
        for member in zipped.infolist():
            parts = member.filename.split("/")[1:]
            if ".." in parts:
                raise zipfile.BadZipFile(f"{member.filename} lies outside it.")
            if parts and not member.is_dir():
                is_executable = bool(member.external_attr >> 16 & 0o100)
                content = zipped.read(member)
                write_atomically(folder.joinpath(*parts), content, executable=is_executable)


def _plain_name(text: str) -> str:
    return re.sub(r"[^\w.-]+", "-", text, flags=re.ASCII).strip("-.")[:80] or "project"
