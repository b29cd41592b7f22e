"""What an install is asked for: sources, files of requirements, and places to look in."""

from __future__ import annotations

import argparse
import json
import os
import re
import shlex
import string
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal, NoReturn
from urllib.parse import parse_qs, quote, unquote_to_bytes, urlsplit

from packaging.markers import InvalidMarker, Marker
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from kernelwright.compat import applies
from kernelwright.environment import Environment
from kernelwright.errors import InputError
from kernelwright.versions import Release

ARCHIVE = re.compile(r"\.(?:tar(?:\.(?:gz|bz2|xz))?|tgz|zip)$")
URL = re.compile(r"[a-z][a-z0-9+]*://")
KINDS = "Name a folder, an sdist, git+URL[@ref], or a requirement such as name==1.2."
EVERY_PACKAGE = ":all:"

#: Whether a package was named on the command line, listed in a file, or required by another.
Role = Literal["named", "listed", "required"]


@dataclass(frozen=True)
class Wanted:
    """One package that is asked for."""

    #: Normalised. It may be empty if there is a location.
    name: str = ""
    specifier: SpecifierSet = field(default_factory=SpecifierSet)
    #: The URL of its folder, repository, sdist or wheel. Empty if it comes from an index.
    location: str = ""
    extras: frozenset[str] = frozenset()
    role: Role = "named"
    #: Unless this is empty, its file must have one of them. Each is like "sha256:12ab".
    hashes: tuple[str, ...] = ()
    is_editable: bool = False

    @classmethod
    def of(cls, needed: Requirement, role: Role) -> Wanted:
        name, extras = canonicalize_name(needed.name), frozenset(needed.extras)
        return cls(name, needed.specifier, needed.url or "", extras, role)

    @classmethod
    def read(cls, text: str, role: Role = "named") -> Wanted:
        """Read a path, a URL or a requirement. A marker is not looked at."""
        with_extras = re.fullmatch(r"(.+)\[([\w ,.-]*)\]", text)
        place, listed = with_extras.groups() if with_extras else (text, "")
        if os.path.exists(text):
            place, listed = text, ""
        extras = frozenset(listed.replace(",", " ").split())
        if URL.match(text):
            egg = parse_qs(place.partition("#")[2]).get("egg", [""])[0]
            return cls(canonicalize_name(egg), location=place, extras=extras, role=role)
        is_like_a_file = bool(ARCHIVE.search(place)) or place.endswith(".whl")
        # A bare name means a folder only on the command line, and only if there is one.
        may_be_path = role == "named" or is_like_a_file or "/" in place or place.startswith(".")
        if may_be_path and os.path.exists(place):
            return cls(location=Path(place).absolute().as_uri(), extras=extras, role=role)
        try:
            needed = Requirement(text)
        except InvalidRequirement:
            needed = None
        if needed is None or (is_like_a_file and not needed.url):
            raise InputError(f"{text} is not a folder or a file.", KINDS, code="no-such-source")
        return cls.of(needed, role)

    @property
    def line(self) -> str:
        """The same, as a line of a requirements file."""
        extras = f"[{','.join(sorted(self.extras))}]" if self.extras else ""
        address = quote(self.location, safe=string.punctuation)
        if self.is_editable:
            return f"-e {address}{extras}"
        text = f"{self.name}{extras}{self.specifier}"
        if address:
            text = f"{self.name}{extras} @ {address}" if self.name else address + extras
        return " --hash=".join([text, *self.hashes])


@dataclass
class Order:
    """All that one install is asked for."""

    wanted: list[Wanted] = field(default_factory=list)
    constraints: list[Wanted] = field(default_factory=list)
    #: More places to look in, each as a URL.
    indexes: list[str] = field(default_factory=list)
    links: list[str] = field(default_factory=list)
    #: The names whose prebuilt wheels are not taken, or EVERY_PACKAGE.
    no_binary: set[str] = field(default_factory=set)
    no_deps: bool = False
    #: Whether what is compiled leaves its kernels to their first call.
    lazy: bool = False
    #: The settings and the variables of uv that stand for a file's other options.
    uv_settings: dict[str, object] = field(default_factory=dict)
    uv_variables: dict[str, str] = field(default_factory=dict)

    def add_places(self, indexes: list[str], links: list[str], folder: Path = Path()) -> None:
        """Add places that are given as URLs, or as paths from `folder` or the working folder."""
        for known, texts in ((self.indexes, indexes), (self.links, links)):
            urls = [_place_as_url(text, folder) for text in texts]
            known += [url for url in dict.fromkeys(urls) if url not in known]

    def add_file(
        self,
        file: Path,
        python: Release,
        env: Environment,
        *,
        as_constraints: bool = False,
        inside: tuple[Path, ...] = (),
    ) -> None:
        """Add what a requirements file says, as pip reads it. `inside` are those that name it."""
        if file.resolve() in inside:
            raise InputError(f"{file} includes itself.", code="bad-requirement")
        inside = (*inside, file.resolve())
        for number, line in _lines_of(file, env):
            try:
                text, options = _split(line)
                self._take_options(options, file.parent)
                wanted = _wanted_by(text, options, python)
            except InputError as error:
                message = f"{file}, line {number}: {error.message}"
                raise InputError(message, error.advice, code=error.code) from None
            if wanted:
                (self.constraints if as_constraints else self.wanted).append(wanted)
            for names, only_limits in ((options.requirement, False), (options.constraint, True)):
                for name in names:
                    limits = as_constraints or only_limits
                    other = file.parent / name
                    self.add_file(other, python, env, as_constraints=limits, inside=inside)

    def _take_options(self, options: argparse.Namespace, folder: Path) -> None:
        self.add_places(options.extra_index_url, options.find_links, folder)
        for names in options.no_binary:
            self.no_binary.update(map(canonicalize_name, names.split(",")))
        if options.extra_index_url:
            self.uv_variables["UV_INDEX_STRATEGY"] = "unsafe-best-match"  # That is pip's way.
        if options.index_url:
            self.uv_variables["UV_DEFAULT_INDEX"] = _place_as_url(options.index_url, folder)
        if options.trusted_host:
            earlier = self.uv_variables.get("UV_INSECURE_HOST", "")
            self.uv_variables["UV_INSECURE_HOST"] = f"{earlier} {options.trusted_host}".strip()
        if options.no_index:
            self.uv_settings["no-index"] = True
        if options.pre:
            self.uv_settings["prerelease"] = "allow"

    def narrowed(self, wanted: Wanted) -> Wanted:
        """Return `wanted` under all else that this order says of that name."""
        for other in (*self.wanted, *self.constraints):
            if wanted.name and other.name == wanted.name:
                wanted = replace(
                    wanted,
                    specifier=wanted.specifier & other.specifier,
                    location=wanted.location or other.location,
                    extras=wanted.extras | other.extras,
                    hashes=wanted.hashes or other.hashes,
                )
        return wanted


def local_path(url: str) -> Path | None:
    """Return the path that a file: URL names, whatever the locale."""
    parts = urlsplit(url)
    return Path(os.fsdecode(unquote_to_bytes(parts.path))) if parts.scheme == "file" else None


def _place_as_url(text: str, folder: Path) -> str:
    if URL.match(text):
        return text
    for path in (folder / os.path.expanduser(text), Path(text)):
        if path.exists():
            return path.resolve().as_uri()
    raise InputError(f"{text} is neither a URL nor a folder.", code="no-such-source")


def _lines_of(file: Path, env: Environment) -> Iterator[tuple[int, str]]:
    """Yield each whole line with its number, without comments and with ${NAME} filled in."""
    try:
        content = file.read_bytes()
        text = content.decode(json.detect_encoding(content), "replace")
    except OSError as error:
        raise InputError(f"{file} can't be read: {error.strerror}.") from None
    whole = ""
    for number, line in enumerate([*text.splitlines(), ""], 1):
        whole += re.sub(r"(^|\s)#.*", "", line).rstrip()
        if whole.endswith("\\"):
            whole = whole[:-1]
        elif whole:
            yield number, re.sub(r"\$\{(\w+)\}", lambda it: env.get(it[1]) or it[0], whole).strip()
            whole = ""


class _LineParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}.", code="bad-requirement")


def _split(line: str) -> tuple[str, argparse.Namespace]:
    """Return the requirement of a line, which may be empty, and the options that follow it."""
    parser = _LineParser(add_help=False)
    repeatable = "-r --requirement, -c --constraint, -f --find-links, --extra-index-url, --hash"
    for names in (*repeatable.split(","), "--no-binary"):
        parser.add_argument(*names.split(), action="append", default=[])
    for names in ("-e --editable", "-i --index-url", "--trusted-host"):
        parser.add_argument(*names.split())
    for name in ("--no-index", "--pre", "--prefer-binary"):
        parser.add_argument(name, action="store_true")
    text, *rest = re.split(r"(?:^|\s)(?=--?[a-zA-Z])", line, maxsplit=1)
    try:
        return text.strip(), parser.parse_args(shlex.split("".join(rest)))
    except ValueError as error:
        parser.error(str(error))


def _wanted_by(text: str, options: argparse.Namespace, python: Release) -> Wanted | None:
    """Return what a line asks for under this Python, if anything."""
    text = text or options.editable or ""
    # A URL may hold a semicolon itself.
    source, *marker = re.split(r"\s;|;\s" if "://" in text else ";", text, maxsplit=1)
    condition = Requirement("any")
    try:
        condition.marker = Marker(marker[0]) if marker else None
    except InvalidMarker:
        raise InputError(f"{marker[0].strip()!r} is no marker.", code="bad-requirement") from None
    if not text or not applies(condition, python):
        return None
    if not all(re.fullmatch(r"\w+:[0-9a-fA-F]+", each) for each in options.hash):
        raise InputError("--hash takes a value like sha256:12ab.", code="bad-requirement")
    wanted = Wanted.read(source.strip(), "listed")
    # uv has no editable of a repository, so that is installed as any other.
    is_editable = bool(options.editable) and wanted.location.startswith("file:")
    return replace(wanted, hashes=tuple(options.hash), is_editable=is_editable)
