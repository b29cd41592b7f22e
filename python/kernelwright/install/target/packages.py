"""The packages that an environment has, as their metadata describes them."""

import contextlib
import importlib.metadata
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple
from urllib.parse import parse_qs, urlsplit

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from kernelwright.compat import torches_required
from kernelwright.files import read_json
from kernelwright.install.sources.fetching import without_login
from kernelwright.install.target.description import TargetEnvironment
from kernelwright.record import RECORD_NAME

#: Says where a package came from, unless that was an index. `pip freeze` shows it.
ORIGIN_NAME = "direct_url.json"
#: The version of a source that tells its own only when it is built.
UNKNOWN_VERSION = Version("0+unknown")

#: Marks the metadata in the stage that only stands for an installed package.
STAND_IN = "STAND-IN"


class Package(NamedTuple):
    name: str
    version: Version
    requires: list[Requirement]
    #: Its .dist-info or .egg-info.
    info: Path | None = None

    @property
    def pin(self) -> str:
        return f"{self.name}=={self.version}"

    @property
    def file_stem(self) -> str:
        return f"{self.name.replace('-', '_')}-{self.version}"

    def metadata_files(self) -> dict[str, str]:
        """Return the files, by path, of a package that has these requirements and no content."""
        lines = ["Metadata-Version: 2.1", f"Name: {self.name}", f"Version: {self.version}"]
        lines += [f"Requires-Dist: {each}" for each in self.requires]
        texts = {"METADATA": "\n".join(lines), "WHEEL": "Wheel-Version: 1.0", STAND_IN: ""}
        if self.info and (origin := self.info / ORIGIN_NAME).is_file():
            texts[origin.name] = origin.read_text("utf-8")
        folder = f"{self.file_stem}.dist-info"
        files = {f"{folder}/{name}": text for name, text in texts.items()}
        record = f"{folder}/RECORD"
        return files | {record: "".join(f"{path},,\n" for path in [*files, record])}


def package_of(found: importlib.metadata.Distribution, info: Path | None = None) -> Package:
    requires = requirements_among(found.requires or ())
    return Package(canonicalize_name(found.name), Version(found.version), requires, info)


def requirements_among(texts: Iterable[str]) -> list[Requirement]:
    """Return the requirements that can be parsed, with their names normalised."""
    requirements = []
    for text in texts:
        with contextlib.suppress(InvalidRequirement):
            requirements.append(Requirement(text))
            requirements[-1].name = canonicalize_name(requirements[-1].name)
    return requirements


def packages_in(folder: Path) -> list[Package]:
    """Return the packages in a folder, but for those whose metadata can't be read."""
    packages = []
    # An interrupted pip leaves the metadata of a package that is gone, with a tilde in its name.
    for pattern in ("[!~]*.dist-info", "[!~]*.egg-info", "EGG-INFO"):
        for info in sorted(folder.glob(pattern)):
            with contextlib.suppress(AttributeError, KeyError, OSError, TypeError, ValueError):
                packages.append(package_of(importlib.metadata.PathDistribution(info), info))
    return packages


def visible_packages(target: TargetEnvironment) -> dict[str, Package]:
    """Return the package of each name that the target imports. A torch may have no metadata."""
    packages: dict[str, Package] = {}
    for folder in target.import_dirs:
        for package in packages_in(folder):
            packages.setdefault(package.name, package)
    packages.setdefault("torch", Package("torch", Version(target.torch.version), []))
    return packages


def is_from(package: Package | None, url: str | None) -> bool:
    """Whether an installed package came from this URL, and from the revision that it may name."""
    origin = read_json(package.info / ORIGIN_NAME) if package and package.info else None
    if not url or not isinstance(origin, dict):
        return False
    address, _, fragment = url.partition("#")
    address, control = without_login(address), origin.get("vcs_info", {})
    revision = urlsplit(address).path.partition("@")[2]
    if control:
        address = address.removeprefix("git+").removesuffix(f"@{revision}")
        is_commit = len(revision) >= 7 and control.get("commit_id", "").startswith(revision)
        if revision and not (is_commit or control.get("requested_revision") == revision):
            return False
    inner = parse_qs(fragment).get("subdirectory", [None])[0]
    places = {each.rstrip("/").removesuffix(".git") for each in (address, origin.get("url", ""))}
    return len(places) == 1 and origin.get("subdirectory") == inner


def is_for_another_torch(package: Package, torch: str) -> bool:
    """Whether kernelwright built an installed package, and for a torch other than this version."""
    has_record = package.info is not None and (package.info / RECORD_NAME).exists()
    own = torches_required(each for each in package.requires if not each.marker)
    return has_record and not own.contains(torch, prereleases=True)
