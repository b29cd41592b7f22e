"""Install a built wheel with what it requires, and keep all that the environment has if we can.

uv sees only the folder that it installs into. So the stage first gets the metadata of every
package that the environment imports, wherever it lies, and uv adds what is missing.
"""

import contextlib
import csv
import glob
import importlib.metadata
import os
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from kernelwright.cell import TorchSource
from kernelwright.compat import applies
from kernelwright.environment import Environment
from kernelwright.errors import ProvisionError
from kernelwright.files import write_atomically
from kernelwright.install.staging import stage_in, swap
from kernelwright.install.target import TargetEnvironment
from kernelwright.matrix.torch_builds import with_index
from kernelwright.ownership import files_in
from kernelwright.provision.python_packages import uv
from kernelwright.provision.python_packages.index_settings import torch_access, with_pip_of
from kernelwright.provision.python_packages.wheel_parts import locate
from kernelwright.reporting import say

#: torch reaches these through extras of a metapackage, and loads exactly the versions it names.
_METAPACKAGE = "cuda-toolkit"
#: These refuse a torch for another CUDA, though their metadata admits it.
_BUILT_WITH_TORCH = ("torchvision", "torchaudio")
#: Marks the metadata in the stage that only stands for an installed package.
_STAND_IN = "STAND-IN"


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
        texts = {"METADATA": "\n".join(lines), "WHEEL": "Wheel-Version: 1.0", _STAND_IN: ""}
        if self.info and (origin := self.info / "direct_url.json").is_file():
            texts[origin.name] = origin.read_text("utf-8")
        folder = f"{self.file_stem}.dist-info"
        files = {f"{folder}/{name}": text for name, text in texts.items()}
        record = f"{folder}/RECORD"
        return files | {record: "".join(f"{path},,\n" for path in [*files, record])}


def install_wheel(
    wheel: Path, target: TargetEnvironment, env: Environment, extras: Sequence[str] = ()
) -> None:
    """Install the wheel and what it requires, or else nothing, and say what else that changed."""
    with stage_in(target.site_dir) as stage:
        install = _Install(wheel, extras, target, stage / "new", with_pip_of(target.prefix, env))
        added = install.stage()
        replaced = [each for each in _packages_in(target.site_dir) if each.name in added]
        old = [path for each in replaced for path in _files_of(each, target)]
        swap(stage, old, install.files_by_place())
    _report(install.own.name, install.present, added, target)


class _Install:
    """Fills a prefix with a wheel, and with the packages that the target needs besides."""

    def __init__(
        self,
        wheel: Path,
        extras: Sequence[str],
        target: TargetEnvironment,
        prefix: Path,
        env: Environment,
    ) -> None:
        self._wheel, self._target, self._prefix, self._env = wheel, target, prefix, env
        self._site = prefix / f"lib/python{target.release}/site-packages"
        self._advice = f"The wheel was built. To install it alone: pip install --no-deps {wheel}"
        self.own = _package_of(next(iter(importlib.metadata.distributions(path=[str(wheel)]))))
        self.present = _visible_packages(target)
        # The wheel was built for the torch that is there, whichever one the project asks for.
        needs = [each for each in self.own.requires if each.name != "torch"]
        stub = prefix.with_name(f"{self.own.file_stem}-py3-none-any.whl")
        with zipfile.ZipFile(stub, "w") as archive:
            for path, text in self.own._replace(requires=needs).metadata_files().items():
                archive.writestr(path, text)
        self._wanted = f"{self.own.name}[{','.join(extras)}] @ {stub.as_uri()}"

    def stage(self) -> dict[str, Package]:
        """Fill the prefix, and return the packages that it has beyond the stand-ins."""
        others = [each for each in self.present.values() if each.name != self.own.name]
        holding = []
        for package in others:
            # A requirement that is unmet already is no reason to change anything.
            needs = [each for each in package.requires if _holds(each, self.present)]
            stand_in = package._replace(requires=[] if package.name == "torch" else needs)
            for path, text in stand_in.metadata_files().items():
                write_atomically(self._site / path, text)
            for each in needs:
                if each.name != self.own.name and applies(each, self._target.release):
                    holding.append(f"{each.name}{each.specifier}")
        loaded = _pinned_by("torch", self.present)
        wishes = [*(self.present[name].pin for name in loaded), *holding]
        wishes = list(dict.fromkeys([*wishes, *(each.pin for each in others)]))
        try:
            self._resolve(wishes)
        except uv.NoSuchWheelError:
            self._require_a_solution()
            kept = _most_that_fit([], wishes, self._can_have)
            self._resolve(kept, [name for name in loaded if self.present[name].pin not in kept])
        self._uv(["--no-deps", "--reinstall", self._wheel])
        for package in self._staged().values():
            if package.name in _BUILT_WITH_TORCH and package.name != self.own.name:
                self._take_build_for_torch(package)
        uv.forget_credentials(self._site)
        return self._staged()

    def files_by_place(self) -> dict[Path, Path]:
        """Return the staged files by their place in the target, as their RECORDs expect it."""
        places = {}
        for name in files_in(self._prefix):
            file, parts = self._prefix / name, name.split("/")
            if name != ".lock" and not file.with_name(_STAND_IN).exists():
                is_in_site = len(parts) > 3 and parts[2] == self._site.name
                root = self._target.site_dir if is_in_site else self._target.site_dir.parents[2]
                places[root.joinpath(*parts[3 if is_in_site else 0 :])] = file
        return places

    def _staged(self) -> dict[str, Package]:
        found = [each for site in self._prefix.glob("lib*/*/*/") for each in _packages_in(site)]
        return {
            each.name: each for each in found if each.info and not (each.info / _STAND_IN).exists()
        }

    def _require_a_solution(self) -> None:
        """Raise an error that names the cause, unless replacing other packages than torch helps."""
        try:
            self._resolve([], dry=True)
        except uv.NoSuchWheelError as error:
            self._resolve([], ["torch"], dry=True)
            raise ProvisionError(
                f"A requirement of {self.own.name} can't do with your torch "
                f"{self._target.torch.version}, so nothing was installed. {error.message}",
                f"Install a build of that package for your torch first. {self._advice}",
                code="needs-another-torch",
            ) from None

    def _can_have(self, constraints: list[str]) -> bool:
        with contextlib.suppress(uv.NoSuchWheelError):
            self._resolve(constraints, dry=True)
            return True
        return False

    def _resolve(
        self, constraints: list[str], excluded: Sequence[str] = (), *, dry: bool = False
    ) -> None:
        lists = {"constraints": [self.present["torch"].pin, *constraints], "excludes": excluded}
        self._uv(["--dry-run", self._wanted] if dry else [self._wanted], lists=lists)

    def _take_build_for_torch(self, package: Package) -> None:
        """Replace a staged package by the build of that release from where such a torch comes."""
        torch = with_index(TorchSource(self._target.torch.version), self._env)
        if package.version.local != (Version(torch.version).local if torch.index else None):
            wanted = f"{package.name}=={package.version.public}"
            (found,) = locate([wanted], self._target.release, torch.index, self._env)
            access = torch_access(torch.index, self._env)
            self._uv(["--no-deps", f"{package.name}==={found.version}"], access=access)

    def _uv(self, arguments: list[str | Path], **options: Any) -> None:
        command = ["pip", "install", f"--python={self._target.python}", f"--prefix={self._prefix}"]
        goal = f"install {self.own.name}"
        uv.run([*command, *arguments], goal, self._env, self._advice, **options)


def _most_that_fit(
    kept: list[str], wishes: list[str], fit: Callable[[list[str]], bool]
) -> list[str]:
    """Return `kept` with each of the wishes, in order, that fits with those before it."""
    if fit(kept + wishes):
        return kept + wishes
    if len(wishes) <= 1:
        return kept
    middle = len(wishes) // 2
    return _most_that_fit(_most_that_fit(kept, wishes[:middle], fit), wishes[middle:], fit)


def _package_of(found: importlib.metadata.Distribution, info: Path | None = None) -> Package:
    requires = []
    for text in found.requires or ():
        with contextlib.suppress(InvalidRequirement):
            requires.append(Requirement(text))
            requires[-1].name = canonicalize_name(requires[-1].name)
    return Package(canonicalize_name(found.name), Version(found.version), requires, info)


def _packages_in(folder: Path) -> list[Package]:
    """Return the packages in a folder, but for those whose metadata can't be read."""
    packages = []
    # An interrupted pip leaves the metadata of a package that is gone, with a tilde in its name.
    for pattern in ("[!~]*.dist-info", "[!~]*.egg-info", "EGG-INFO"):
        for info in sorted(folder.glob(pattern)):
            with contextlib.suppress(AttributeError, KeyError, OSError, TypeError, ValueError):
                packages.append(_package_of(importlib.metadata.PathDistribution(info), info))
    return packages


def _visible_packages(target: TargetEnvironment) -> dict[str, Package]:
    """Return the package of each name that the target imports. A torch may have no metadata."""
    packages: dict[str, Package] = {}
    for folder in target.import_dirs:
        for package in _packages_in(folder):
            packages.setdefault(package.name, package)
    packages.setdefault("torch", Package("torch", Version(target.torch.version), []))
    return packages


def _holds(needed: Requirement, packages: dict[str, Package]) -> bool:
    """Whether a requirement is met. One that only an extra brings may name an absent package."""
    if needed.url or needed.name not in packages:
        return not needed.url and "extra" in str(needed.marker)
    return needed.specifier.contains(packages[needed.name].version, prereleases=True)


def _pinned_by(name: str, packages: dict[str, Package]) -> list[str]:
    """Return the installed packages of which `name` needs one version, such as torch's cuBLAS."""
    pinned = []
    for needed in packages[name].requires:
        is_pin = any(clause.operator == "==" for clause in needed.specifier)
        is_optional = name != _METAPACKAGE and "extra" in str(needed.marker)
        if is_pin and needed.name in packages and not is_optional:
            pinned.append(needed.name)
    if _METAPACKAGE in pinned and name != _METAPACKAGE:
        pinned += _pinned_by(_METAPACKAGE, packages)
    return pinned


def _files_of(package: Package, target: TargetEnvironment) -> list[Path]:
    """Return the files in the target that a package's own list names, and their byte code."""
    assert package.info
    info = package.info
    paths = [info, *info.rglob("*")]
    for listing, base in ((info / "RECORD", info.parent), (info / "installed-files.txt", info)):
        lines = os.fsdecode(listing.read_bytes()).splitlines() if listing.is_file() else []
        paths += [Path(os.path.normpath(base / row[0])) for row in csv.reader(lines) if row]
    for source in [path for path in paths if path.suffix == ".py"]:
        paths += source.parent.glob(f"__pycache__/{glob.escape(source.stem)}.*.pyc")
    inside = [path for path in paths if path.is_relative_to(target.site_dir.parents[2])]
    return [path for path in inside if path.is_file() or path.is_symlink()]


def _report(
    name: str, before: dict[str, Package], added: dict[str, Package], target: TargetEnvironment
) -> None:
    """Say which other packages came or changed, and what is amiss that no choice could avoid."""
    if new := [each.pin for each in added.values() if each.name not in (*before, name)]:
        say(f"Also installed: {', '.join(new)}")
    after = _visible_packages(replace(target, import_dirs=(*target.import_dirs, target.site_dir)))
    for package in added.values():
        if package.name in before and package.name != name:
            say(f"{package.pin} replaces {before[package.name].version}, as {name} needs that.")
        info = after[package.name].info
        if info and info.parent.resolve() != target.site_dir.resolve():
            say(f"Warning: the {package.name} in {info.parent} is imported first. Uninstall it.")
    for package in after.values():
        for needed in package.requires:
            is_new = package.name in added or needed.name in added
            is_unmet = needed.name in after and not needed.url and not _holds(needed, after)
            if is_new and is_unmet and applies(needed, target.release):
                found = after[needed.name].version
                say(f"Warning: {package.pin} requires {needed}, but {found} is installed.")
