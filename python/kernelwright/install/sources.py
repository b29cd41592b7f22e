"""Turn what a user names as a source into a project's folder, and the settings that it needs."""

import contextlib
import re
import string
import sys
import tarfile
import tempfile
import urllib.parse
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from kernelwright.config.loading import merged, settings_table
from kernelwright.config.model import OutsideSettings
from kernelwright.environment import Environment
from kernelwright.errors import BuildError, CommandError, InputError, ProvisionError
from kernelwright.files import sha256_of, write_atomically
from kernelwright.project.checkout.git import git
from kernelwright.project.needed_settings import needed_settings
from kernelwright.project.planning import Project
from kernelwright.provision.python_packages import uv
from kernelwright.provision.python_packages.index_settings import user_access
from kernelwright.reporting import say
from kernelwright.versions import Release, running_python
from kernelwright.wheel import source_archive

_ARCHIVE = re.compile(r"\.(?:tar(?:\.(?:gz|bz2|xz))?|tgz|zip)$")
_URL = re.compile(r"[a-z][a-z0-9+]*://")
_KINDS = "Name a folder, an sdist, git+URL[@ref], or a requirement such as name==1.2."
#: What uv is told that an archive holds. It then doesn't hold it to its file's name.
_ANY_NAME = "kernelwright-source"
#: uv has no command that only fetches an sdist. It unpacks one for a Python to build, and this
#: line of a .pth file ends that Python before any code of the project runs, taking the files.
_HAND_OVER = (
    "import os, shutil; os.getcwd() == '/' or "
    "[shutil.move(os.path.realpath({top!a}), {folder!a}), os._exit(1)]"
)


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
    # A bare name means a folder only if one of that name exists.
    if not _URL.search(text) and Path(text).is_dir():
        yield Source(Path(text), _plain_name(Path(text).resolve().name), is_fetched=False)
        return
    with tempfile.TemporaryDirectory(prefix="kernelwright-source-") as scratch:
        yield _fetch(text, Path(scratch), python or running_python(), env)


def _fetch(text: str, scratch: Path, python: Release, env: Environment) -> Source:
    if _URL.match(text):
        return _from_url(text, scratch, python, env)
    if text.endswith(".whl"):
        message = f"{text} is a wheel, which is built already."
        raise InputError(message, "Install it with pip.", code="no-sdist")
    if not _URL.search(text) and Path(text).is_file():
        return _unpacked(Path(text), scratch)
    try:
        requirement = Requirement(text)
    except InvalidRequirement:
        requirement = None
    if requirement is None or (_ARCHIVE.search(text) and not requirement.url):
        raise InputError(f"{text} is not a folder or a file.", _KINDS, code="no-such-source")
    name, extras = canonicalize_name(requirement.name), tuple(sorted(requirement.extras))
    if requirement.url:
        return _from_url(requirement.url, scratch, python, env)._replace(name=name, extras=extras)
    sdist = _find_sdist(requirement, python, env)
    return _through_uv(sdist, name, scratch, python, env)._replace(extras=extras)


def _find_sdist(requirement: Requirement, python: Release, env: Environment) -> str:
    """Return a line of a requirements file for the sdist of the newest release that fits."""
    wanted = f"{requirement.name}{requirement.specifier}"
    try:
        # Without dependencies, uv needs no metadata, and so builds nothing.
        (release,) = uv.resolve([wanted], python, env, "--no-deps")
    except uv.NoSuchWheelError as error:
        message = f"{wanted} is not a folder, and is not on the package index. {error.message}"
        raise InputError(message, _KINDS, code="no-such-source") from None
    if "sdist" not in release:
        raise InputError(
            f"{release['name']} {release['version']} is published only as wheels.",
            "Name its repository as git+URL, or a version that has an sdist.",
            code="no-sdist",
        )
    line = f"{release['name']}=={release['version']}"
    sha256 = release["sdist"].get("hashes", {}).get("sha256")
    return f"{line} --hash=sha256:{sha256}" if sha256 else line


def _from_url(url: str, scratch: Path, python: Release, env: Environment) -> Source:
    address, _, fragment = url.partition("#")
    options = dict(urllib.parse.parse_qsl(fragment))
    inner = Path(options.get("subdirectory", ""))
    try:
        parts = urllib.parse.urlsplit(address)
    except ValueError as error:
        raise InputError(f"{url} is not a URL: {error}.", _KINDS, code="no-such-source") from None
    path = Path(urllib.parse.unquote(parts.path))
    if inner.is_absolute() or ".." in inner.parts:
        raise InputError(f"{inner} is no subdirectory of {address}.", code="no-such-source")
    if parts.scheme.startswith("git+") or parts.scheme == "git":
        source = _cloned(parts, scratch, env)
    elif parts.scheme == "file" and path.is_dir():
        source = Source(path, _plain_name(path.name), is_fetched=False)
    elif parts.scheme == "file":
        if path.is_file() and options.get("sha256") not in (None, sha256_of(path)):
            raise ProvisionError(f"{path} has another SHA-256 than was named.", code="wrong-hash")
        source = _unpacked(path, scratch)
    elif parts.scheme in ("http", "https") and _ARCHIVE.search(path.name):
        name = _plain_name(_ARCHIVE.sub("", path.name))
        line = urllib.parse.quote(f"{address}#{fragment}", safe=string.punctuation).rstrip("#")
        source = _through_uv(
            f"{_ANY_NAME} @ {line}", name, scratch, python, env, depth=len(inner.parts)
        )
    else:
        advice = f"For a repository, write git+{address}."
        raise InputError(f"{address} is not an sdist.", advice, code="no-sdist")
    folder = source.folder / inner
    if not (folder.is_dir() and folder.resolve().is_relative_to(source.folder.resolve())):
        raise InputError(f"{source.name} has no subdirectory {inner}.", code="no-such-source")
    return source._replace(folder=folder, name=_plain_name(folder.resolve().name))


def _through_uv(
    line: str, name: str, scratch: Path, python: Release, env: Environment, depth: int = 0
) -> Source:
    """Have uv fetch and unpack an sdist, whose project lies `depth` folders deep in it."""
    say(f"Fetching {name}")
    folder, venv = scratch / "unpacked" / name, scratch / "venv"
    folder.parent.mkdir()
    uv.run(["venv", "--no-project", "--python", sys.executable, venv], f"create {venv}", env)
    hand_over = _HAND_OVER.format(top="./" + "../" * depth, folder=str(folder))
    write_atomically(uv.site_dir(venv) / "hand-over.pth", hand_over)
    command = ["pip", "install", f"--python={venv}", f"--python-version={Release(*python)}"]
    command += ["--no-cache", "--no-deps", "--no-build-isolation", "--no-binary=:all:"]
    access = user_access(env)
    access.settings["dependency-metadata"] = [{"name": _ANY_NAME, "version": "0"}]
    try:
        uv.run(command, f"fetch {name}", env, requirements=[line], access=access)
    except ProvisionError:
        if folder.exists():
            return Source(folder, name, is_fetched=True)
        raise
    raise InputError(f"{name} has nothing to compile.", "Install it with pip.", code="no-sdist")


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
        # The build may copy or record this address.
        bare = f"{parts.scheme.removeprefix('git+')}://{parts.netloc.rpartition('@')[2]}{path}"
        git(folder, env, "remote", "set-url", "origin", bare if "http" in parts.scheme else url)
    except CommandError as error:
        cause = error.output or error.message
        raise InputError(
            f"git could not fetch {parts.geturl()}:\n{cause}",
            "Check the URL, the name after the @, and your access to the repository.",
            code="no-such-source",
        ) from None
    return Source(folder, name, is_fetched=True)


def _unpacked(archive: Path, scratch: Path) -> Source:
    name = _plain_name(_ARCHIVE.sub("", archive.name))
    folder = scratch / "unpacked" / name
    try:
        if tarfile.is_tarfile(archive):
            source_archive.unpack(archive, folder)
        else:
            _unzip(archive, folder)
    except (BuildError, FileNotFoundError, zipfile.BadZipFile) as error:
        raise InputError(f"{archive} is not an sdist: {error}", _KINDS, code="no-sdist") from None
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


def with_needed_settings(
    folder: Path, given: Mapping[str, Any], torch: Release | None, env: Environment
) -> Project:
    """Read a project with the `given` settings, and with those that `init` would write for it.

    What the project, the user's settings or the user's variables say already is left as it is.
    """
    project = Project.at(folder, OutsideSettings.of(folder, given))
    present = merged(settings_table(project.root)[0], given)
    added: dict[str, Any] = {}
    for setting in needed_settings(project.root, project.config, torch):
        if setting.key == "env":
            taken = {*project.config.env, *env.variables}
            unset = {name: value for name, value in setting.value.items() if name not in taken}
            setting = setting._replace(value=unset)
        elif setting.key in present:
            continue
        if setting.value:
            added[setting.key] = setting.value
            say(f"{setting.reason} Using: {setting.as_toml()}")
    return Project.at(folder, OutsideSettings.of(folder, merged(added, given)))
