"""Turn what a user names as a source into a project's folder. None of its code runs."""

import contextlib
import re
import sys
import tarfile
import tempfile
import urllib.parse
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from packaging.specifiers import SpecifierSet

from kernelwright.environment import Environment
from kernelwright.errors import BuildError, CommandError, InputError, ProvisionError
from kernelwright.files import sha256_of, write_atomically
from kernelwright.install.sources.known_names import where_it_lives
from kernelwright.install.sources.order import ARCHIVE, KINDS, Wanted, local_path
from kernelwright.project.checkout.git import git
from kernelwright.provision.python_packages import uv
from kernelwright.provision.python_packages.index_settings import Access, user_access
from kernelwright.reporting import say
from kernelwright.versions import Release, running_python
from kernelwright.wheel import source_archive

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
    #: All that was fetched, of which `folder` may be a part.
    top: Path
    #: Its direct_url.json, with no credentials. None if it comes from an index.
    origin: dict[str, Any] | None = None


@contextlib.contextmanager
def opened(text: str, env: Environment) -> Iterator[Source]:
    """Yield the source that `text` names. What is fetched for it lasts until the block ends."""
    wanted, python = Wanted.read(text), running_python()
    with tempfile.TemporaryDirectory(prefix="kernelwright-source-") as scratch:
        if wanted.location:
            yield fetch(wanted, Path(scratch), python, env)
        else:
            yield fetch_sdist(_newest_sdist(wanted, python, env), Path(scratch), python, env)


def _newest_sdist(wanted: Wanted, python: Release, env: Environment) -> Wanted:
    """Return the newest release that fits and has an sdist, with the hash that the index gives."""
    text = f"{wanted.name}{wanted.specifier}"
    try:
        # Without dependencies, uv needs no metadata, and so builds nothing.
        (release,) = uv.resolve([text], python, env, "--no-deps")
    except uv.NoSuchWheelError as error:
        message = f"{text} is not a folder, and is not on the package index. {error.message}"
        raise InputError(
            message, where_it_lives(wanted.name) or KINDS, code="no-such-source"
        ) from None
    if "sdist" not in release:
        raise InputError(
            f"{release['name']} {release['version']} is published only as wheels.",
            where_it_lives(wanted.name)
            or "Name its repository as git+URL, or a version that has an sdist.",
            code="no-sdist",
        )
    sha256 = release["sdist"].get("hashes", {}).get("sha256")
    hashes = (f"sha256:{sha256}",) if sha256 else ()
    return Wanted(wanted.name, SpecifierSet(f"=={release['version']}"), hashes=hashes)


def fetch_sdist(
    release: Wanted, scratch: Path, python: Release, env: Environment, access: Access | None = None
) -> Source:
    """Fetch the sdist of one release from an index."""
    return _through_uv(release.line, release.name, scratch, python, env, access)


def fetch(wanted: Wanted, scratch: Path, python: Release, env: Environment) -> Source:
    """Return the source at a location. A folder of this machine is used where it is."""
    url = wanted.location
    address, _, fragment = url.partition("#")
    options = dict(urllib.parse.parse_qsl(fragment))
    inner = Path(options.get("subdirectory", ""))
    try:
        parts = urllib.parse.urlsplit(address)
    except ValueError as error:
        raise InputError(f"{url} is not a URL: {error}.", KINDS, code="no-such-source") from None
    path = local_path(address) or Path(urllib.parse.unquote(parts.path))
    hashes = wanted.hashes or [f"sha256:{options[key]}" for key in options.keys() & {"sha256"}]
    origin: dict[str, Any] = {"url": without_login(address), "archive_info": {}}
    if inner.is_absolute() or ".." in inner.parts:
        raise InputError(f"{inner} is no subdirectory of {address}.", code="no-such-source")
    is_repository = parts.scheme.startswith("git+") or parts.scheme == "git"
    if hashes and (is_repository or (parts.scheme == "file" and path.is_dir())):
        message = f"{without_login(address)} is no file, so its hash can't be checked."
        raise InputError(message, "Name a commit instead, or an archive.", code="bad-requirement")
    if is_repository:
        source = _cloned(parts, scratch, env)
        origin = dict(source.origin or {})
    elif parts.scheme == "file" and path.is_dir():
        source = Source(path, _plain_name(path.resolve().name), False, path)
        origin = {"url": path.resolve().as_uri(), "dir_info": {}}
    elif path.suffix == ".whl":
        message = f"{path.name} is a wheel, which is built already."
        raise InputError(message, "`kernelwright install` takes it.", code="no-sdist")
    elif parts.scheme == "file":
        if not path.exists():
            raise InputError(f"{path} is not a folder or a file.", KINDS, code="no-such-source")
        if hashes and f"sha256:{sha256_of(path)}" not in hashes:
            raise ProvisionError(f"{path} has another SHA-256 than was named.", code="wrong-hash")
        source = _unpacked(path, scratch)
    elif parts.scheme in ("http", "https") and ARCHIVE.search(path.name):
        name = _plain_name(ARCHIVE.sub("", path.name))
        line = Wanted(_ANY_NAME, location=url.rstrip("#"), hashes=wanted.hashes).line
        source = _through_uv(line, name, scratch, python, env, depth=len(inner.parts))
    else:
        advice = f"For a repository, write git+{address}."
        raise InputError(f"{address} is not an sdist.", advice, code="no-sdist")
    folder = source.folder / inner
    if not (folder.is_dir() and folder.resolve().is_relative_to(source.folder.resolve())):
        raise InputError(f"{source.name} has no subdirectory {inner}.", code="no-such-source")
    origin |= {"subdirectory": str(inner)} if inner.parts else {}
    name = wanted.name or _plain_name(folder.resolve().name)
    return source._replace(folder=folder, name=name, origin=origin)


def without_login(url: str) -> str:
    """Return a URL that is fit to be stored. For ssh, the user's name is part of the address."""
    parts = urllib.parse.urlsplit(url)
    user, at, host = parts.netloc.rpartition("@")
    login = user.partition(":")[0] + at if "ssh" in parts.scheme else ""
    return f"{parts.scheme}://{login}{host}{parts.path}"


def _through_uv(
    line: str,
    name: str,
    scratch: Path,
    python: Release,
    env: Environment,
    access: Access | None = None,
    depth: int = 0,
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
    settings, variables = access or user_access(env)
    known = {"dependency-metadata": [{"name": _ANY_NAME, "version": "0"}]}
    access = Access(settings | known, variables)
    try:
        uv.run(command, f"fetch {name}", env, requirements=[line], access=access)
    except ProvisionError:
        if folder.exists():
            return Source(folder, name, True, folder)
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
    revision = {"requested_revision": ref} if ref else {}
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
        git(folder, env, "remote", "set-url", "origin", without_login(url))
        commit = git(folder, env, "rev-parse", "HEAD").strip()
    except CommandError as error:
        cause = error.output or error.message
        raise InputError(
            f"git could not fetch {parts.geturl()}:\n{cause}",
            "Check the URL, the name after the @, and your access to the repository.",
            code="no-such-source",
        ) from None
    origin = {"url": without_login(url), "vcs_info": {"vcs": "git", "commit_id": commit} | revision}
    return Source(folder, name, True, folder, origin)


def _unpacked(archive: Path, scratch: Path) -> Source:
    name = _plain_name(ARCHIVE.sub("", archive.name))
    folder = scratch / "unpacked" / name
    try:
        if tarfile.is_tarfile(archive):
            source_archive.unpack(archive, folder)
        else:
            _unzip(archive, folder)
    except (BuildError, FileNotFoundError, zipfile.BadZipFile) as error:
        raise InputError(f"{archive} is not an sdist: {error}", KINDS, code="no-sdist") from None
    folder.mkdir(parents=True, exist_ok=True)
    return Source(folder, name, True, folder)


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
