"""The places that offer packages, and the files that each has of one name."""

import contextlib
import functools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from packaging import tags
from packaging.utils import parse_wheel_filename
from packaging.version import Version

from kernelwright.environment import Environment
from kernelwright.install.sources.order import Order, Wanted, local_path
from kernelwright.install.target.description import TargetEnvironment
from kernelwright.pipeline.dist import MANIFEST_NAME, Dist
from kernelwright.provision.python_packages import uv
from kernelwright.provision.python_packages.index_settings import Access, user_access
from kernelwright.release.index.catalogue import CATALOGUE_NAME
from kernelwright.versions import Release, abi_tag

_PLACE_KEYS = ("index", "index-url", "extra-index-url", "find-links", "no-index")
_PLACE_VARIABLE = re.compile(r"UV_((DEFAULT_|EXTRA_)?INDEX(_URL)?|FIND_LINKS)")
_TIMEOUT_SECONDS = 30


class File(NamedTuple):
    url: str
    #: Like "sha256:12ab". Empty if its place gives none.
    hashes: tuple[str, ...]
    access: Access

    @property
    def name(self) -> str:
        return unquote(urlsplit(self.url).path).rpartition("/")[2]


class Offer(NamedTuple):
    """The files of one version in one place. The wheels are those for the target's Python."""

    version: Version
    wheels: list[File]
    sdist: File | None


def own_index(order: Order, env: Environment) -> Access:
    """Return the way to the user's own indexes, or to those that a requirements file puts there."""
    settings, variables = user_access(env)
    return Access(settings | order.uv_settings, variables | order.uv_variables)


def everywhere(order: Order, env: Environment) -> Access:
    """Return the way to the places that the order names, and then to the user's own."""
    settings, variables = own_index(order, env)
    settings["index"] = [*(_entry_for(url, settings) for url in order.indexes), *settings["index"]]
    settings["find-links"] = [*order.links, *settings.get("find-links", ())]
    return Access(settings, variables)


def named_places(order: Order, name: str, env: Environment) -> list[Access]:
    """Return a way to each place that the order names, and to each channel of ours within it."""
    own, variables = own_index(order, env)
    settings = {key: value for key, value in own.items() if key not in _PLACE_KEYS}
    variables = {key: text for key, text in variables.items() if not _PLACE_VARIABLE.fullmatch(key)}
    indexes, links = list(order.indexes), list(order.links)
    for url in order.indexes:
        indexes += _channels_with(name, url)
    for folder in filter(None, map(local_path, order.links)):
        indexes += _channels_with(name, folder.as_uri())
        if (folder / MANIFEST_NAME).is_file():
            wheels = [folder / each.path for each in Dist(folder).wheels() if not each.outdated]
            links += dict.fromkeys(each.parent.as_uri() for each in wheels if each.is_file())
    places: list[dict[str, Any]] = [{"no-index": True, "find-links": [url]} for url in links]
    places += [{"index": [_entry_for(url, own) | {"default": True}]} for url in indexes]
    return [Access(settings | place, variables) for place in places]


def _entry_for(url: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Return an index as uv.toml has it. The user's own entry may have a name, and so a login."""
    own = [each for each in settings["index"] if each["url"].rstrip("/") == url.rstrip("/")]
    kept = {key: own[0][key] for key in ("name", "authenticate") if own and key in own[0]}
    # A bucket answers 403 for a page that it lacks.
    return {**kept, "url": url, "ignore-error-codes": [403]}


def _channels_with(name: str, index: str) -> list[str]:
    """Return the channels that have this package, if `kernelwright index` wrote the index."""
    root = index.rstrip("/")
    return sorted({f"{root}/{channel}/" for own, channel in _catalogue_of(root) if own == name})


@functools.cache
def _catalogue_of(root: str) -> list[tuple[str, str]]:
    """Return the name and the channel of each wheel. Another's index has no catalogue."""
    import requests

    with contextlib.suppress(OSError, KeyError, TypeError, ValueError):
        if folder := local_path(root):
            catalogue = json.loads((folder / CATALOGUE_NAME).read_bytes())
        else:
            catalogue = requests.get(f"{root}/{CATALOGUE_NAME}", timeout=_TIMEOUT_SECONDS).json()
        return [(parse_wheel_filename(it["file"])[0], it["channel"]) for it in catalogue["wheels"]]
    return []


def offers(
    wanted: Wanted, access: Access, target: TargetEnvironment, env: Environment
) -> Iterator[Offer]:
    """Yield what a place has of the versions that are wanted, the newest first. None is fetched."""
    specifier, goal = wanted.specifier, f"look for {wanted.name}"
    python, flags = f"=={Release(*target.release)}.*", [f"--python={target.python}"]
    # With this, uv needs no metadata, and so builds nothing.
    known = {"dependency-metadata": [{"name": wanted.name}]}
    unquestioning = Access(access.settings | known, access.variables)
    while True:
        project = {"requires-python": python, "dependencies": [f"{wanted.name}{specifier}"]}
        try:
            packages = uv.lock(project, {}, flags, goal, env, unquestioning)
        except uv.NoSuchWheelError:
            return
        package = max(packages, key=lambda each: Version(each["version"]))
        wheels = [_file_of(each, access) for each in package.get("wheels", ())]
        sdist = _file_of(package["sdist"], access) if "sdist" in package else None
        loadable = [each for each in wheels if is_for_python(each.name, target.release)]
        yield Offer(Version(package["version"]), loadable, sdist)
        specifier &= f"!={package['version']}"


def _file_of(entry: dict[str, Any], access: Access) -> File:
    return File(entry["url"], (entry["hash"],) if "hash" in entry else (), access)


def is_for_python(wheel_name: str, python: Release) -> bool:
    """Whether that Python would install a wheel of this name on this machine."""
    return not _tags_of(Release(*python), abi_tag(python)).isdisjoint(
        parse_wheel_filename(wheel_name)[3]
    )


@functools.cache
def _tags_of(python: Release, abi: str) -> frozenset[tags.Tag]:
    interpreter = abi.removesuffix("t")
    return frozenset(
        [*tags.cpython_tags(python, [abi]), *tags.compatible_tags(python, interpreter)]
    )
