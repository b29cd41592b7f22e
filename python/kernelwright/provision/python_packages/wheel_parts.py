"""Finding large wheels on an index, and taking a few files out of one, without fetching it."""

import functools
import io
import os
import re
import shutil
import sys
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple
from urllib.parse import unquote, urlsplit

from packaging.requirements import Requirement
from packaging.version import Version

from kernelwright.environment import Environment
from kernelwright.ownership import files_in, scratch_folder
from kernelwright.platforms import Platform, platform_in
from kernelwright.provision.python_packages import uv
from kernelwright.provision.python_packages.index_settings import Access, torch_access
from kernelwright.reporting import say
from kernelwright.versions import Release, known_torches, parse_python

_FIRST_WINDOW, _LARGEST_WINDOW = 1 << 18, 1 << 25
_TIMEOUT_SECONDS = 180
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)


class Located(NamedTuple):
    """One release of a package, with what is needed to ask uv for it again."""

    name: str
    version: str
    #: The address of each of its wheels for the platform that was asked for.
    urls: list[str]
    index_url: str | None = None
    hashes: frozenset[str] = frozenset()

    @property
    def pythons(self) -> frozenset[Release]:
        """The Pythons that it has a wheel of its own for."""
        tags = re.findall(r"-(cp3\d\dt?)-[^-/]+\.whl", " ".join(self.urls))
        return frozenset(parse_python(tag, self.name) for tag in tags)


def locate(
    requirements: Sequence[str],
    python: Release | None,
    index: str | None,
    env: Environment,
    *,
    platform: Platform | None = None,
    with_needs: bool = False,
    oldest: bool = False,
) -> list[Located]:
    """Return the release that meets the first requirement on `index`, and then all others.

    Without an index, the user's own is asked. Without a Python, any will do.
    """
    machine = platform or Platform.here()
    ask = functools.partial(_locate, requirements, index, machine, env, with_needs, oldest)
    if python:
        return ask(f"== '{Release(*python)}'")
    try:
        return ask(">= '3.10'")
    except uv.NoSuchWheelError as error:
        if "Python" not in error.message:
            raise
    # uv wants a solution for the first Python of a range, which a new release may have dropped.
    return ask(f">= '{max(each.newest_python for each in known_torches().values())}'")


def _locate(
    texts: Sequence[str],
    index: str | None,
    machine: Platform,
    env: Environment,
    with_needs: bool,
    oldest: bool,
    pythons: str,
) -> list[Located]:
    wanted, access = Requirement(texts[0]), torch_access(index, env)
    marker = f"sys_platform == 'linux' and platform_machine == '{machine}'"
    where = [f"{marker} and python_version {pythons}"]
    options: dict[str, Any] = {"environments": where, "required-environments": where}
    if index and not wanted.url:
        options["index"] = [{"name": "named", "url": access.settings["index"][0]["url"]}]
        options["sources"] = {wanted.name: {"index": "named"}}
    if not with_needs:
        access.settings["dependency-metadata"] = [{"name": wanted.name}]
    project = {"requires-python": ">=3.9", "dependencies": texts}
    resolution = "lowest-direct" if oldest else "highest"
    flags = [f"--python={sys.executable}", "--no-build", f"--resolution={resolution}"]
    goal = f"find {wanted}" + (f" on {index}" if index else "")
    found = []
    for package in uv.lock(project, options, flags, goal, env, access):
        wheels = package.get("wheels", ())
        urls = [it["url"] for it in wheels if re.search(rf"(linux.*{machine}|any)\.whl", it["url"])]
        hashes = frozenset(each.get("hash", "").removeprefix("sha256:") for each in wheels)
        found.append(Located(package["name"], package["version"], urls, index, hashes))
    # For a range of Pythons there may be several releases.
    releases = [each for each in found if each.name == wanted.name]
    chosen = (min if oldest else max)(releases, key=lambda each: Version(each.version))
    return [chosen, *(each for each in found if each.name != wanted.name)]


def fetch_files(
    wheel: Located, is_wanted: Callable[[str], object], folder: Path, env: Environment
) -> None:
    """Extract the wanted files into `folder`, by range requests or else from the whole wheel."""
    try:
        with _opened(wheel, env) as file, zipfile.ZipFile(file) as archive:
            for entry in sorted(archive.infolist(), key=lambda each: each.header_offset):
                if is_wanted(entry.filename):
                    archive.extract(entry, folder)
        return
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        say(f"Fetching all of {wheel.name} {wheel.version}, as it can't be read in parts: {error}")
    wanted = wheel.urls[0] if wheel.urls[0].startswith("file:") else "==".join(wheel[:2])
    python = Release(*max(wheel.pythons, default=sys.version_info[:2]))
    with scratch_folder(folder, "whole-") as whole:
        command = ["pip", "install", "--no-deps", "--only-binary=:all:", f"--target={whole}"]
        platform = platform_in(urlsplit(wheel.urls[0]).path) or Platform.here()
        command += [wanted, *uv.target_options(python, platform, env)]
        uv.run(command, f"download {wanted}", env, access=torch_access(wheel.index_url, env))
        for member in filter(is_wanted, files_in(whole)):
            (folder / member).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(whole / member, folder / member)


def _opened(wheel: Located, env: Environment) -> IO[bytes]:
    url = wheel.urls[0]
    if url.startswith("file:"):
        return open(unquote(urlsplit(url).path), "rb")
    if env.switch("UV_OFFLINE"):
        raise OSError("only what uv has in its cache may be used")
    return io.BufferedReader(_RemoteFile(url, torch_access(wheel.index_url, env)))


def _login_for(url: str, access: Access) -> tuple[str, str] | None:
    """Return the login of an index on the same server: in its address, or by its name."""
    named = [f"{each.get('name', '')}={each['url']}" for each in access.settings["index"]]
    texts = [*named, access.settings.get("index-url", "")]
    texts += [value for name, value in access.variables.items() if re.match("UV_.*INDEX", name)]
    for name, index in re.findall(r"(?:([\w.-]*)=)?(https?://\S+)", " ".join(texts)):
        address, wanted = urlsplit(index), urlsplit(url)
        stem = "UV_INDEX_" + re.sub(r"\W", "_", name.upper())
        user = unquote(address.username or "") or access.variables.get(f"{stem}_USERNAME", "")
        password = unquote(address.password or "") or access.variables.get(f"{stem}_PASSWORD", "")
        server = (address.scheme, address.netloc.rpartition("@")[2])
        if (user or password) and server == (wanted.scheme, wanted.netloc):
            return user, password
    return None


class _RemoteFile(io.RawIOBase):
    """A file that is read by HTTP ranges, which grow while it is read in order."""

    def __init__(self, url: str, access: Access) -> None:
        import requests
        from urllib3.util import Retry

        retry = Retry(3, status_forcelist=_PASSING_STATUSES, backoff_factor=0.25)
        self._url, self._session = url, requests.Session()
        for scheme in ("http://", "https://"):
            self._session.mount(scheme, requests.adapters.HTTPAdapter(max_retries=retry))
        self._session.auth = _login_for(url, access)
        self._certificates = access.variables.get("SSL_CERT_FILE") or True
        self._position, self._window = 0, _FIRST_WINDOW
        self._start, (self._held, self._size) = 0, self._get(0, 1)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("a position before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        end = self._start + len(self._held)
        if not self._start <= self._position < end:
            in_order = self._position == end
            self._window = min(2 * self._window, _LARGEST_WINDOW) if in_order else _FIRST_WINDOW
            length = min(self._window, self._size - self._position)
            self._start, self._held = self._position, self._get(self._position, length)[0]
        piece = memoryview(self._held)[self._position - self._start :][: len(buffer)]
        buffer[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)

    def _get(self, start: int, length: int) -> tuple[bytes, int]:
        """Fetch a range, and return its bytes with the size of the whole file."""
        wanted = f"{start}-{start + length - 1}"
        with self._session.get(
            self._url,
            headers={"Range": f"bytes={wanted}", "Accept-Encoding": "identity"},
            timeout=_TIMEOUT_SECONDS,
            verify=self._certificates,
            stream=True,
        ) as response:
            response.raise_for_status()
            given, _, size = response.headers.get("Content-Range", "").partition("/")
            if given != f"bytes {wanted}" or len(response.content) != length:
                raise OSError("the server doesn't serve ranges")
            return response.content, int(size)
