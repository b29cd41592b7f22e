"""Install wheels with what they require, and keep all that the environment has if we can.

uv sees only the folder that it installs into. So the stage first gets the metadata of every
package that the environment imports, wherever it lies, and uv adds what is missing.
"""

import contextlib
import copy
import csv
import glob
import os
import tempfile
import zipfile
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from packaging.requirements import Requirement
from packaging.version import Version

from kernelwright.cell import TorchSource
from kernelwright.compat import applies
from kernelwright.environment import Environment
from kernelwright.errors import ProvisionError
from kernelwright.files import write_atomically, write_json
from kernelwright.install.target.description import TargetEnvironment
from kernelwright.install.target.packages import (
    STAND_IN,
    UNKNOWN_VERSION,
    Package,
    is_from,
    packages_in,
    visible_packages,
)
from kernelwright.install.target.staging import stage_in, swap
from kernelwright.matrix.torch_builds import with_index
from kernelwright.ownership import files_in, remove_recognised
from kernelwright.provision.python_packages import uv
from kernelwright.provision.python_packages.index_settings import Access, torch_access
from kernelwright.provision.python_packages.wheel_parts import locate
from kernelwright.reporting import say

#: torch reaches these through extras of a metapackage, and loads exactly the versions it names.
_METAPACKAGE = "cuda-toolkit"
#: These refuse a torch for another CUDA, though their metadata admits it.
BUILT_WITH_TORCH = ("torchvision", "torchaudio")


class Delivery(NamedTuple):
    """A wheel that was built or judged, and so takes the place of any other of its name."""

    package: Package
    #: Its line of a requirements file. Empty in a dry run, where it is yet to be built.
    line: str
    #: Files to write into its .dist-info, by name. None removes one.
    notes: Mapping[str, object] = {}


class Shipment(NamedTuple):
    """All that goes into the environment at once."""

    #: The lines of a requirements file.
    wanted: Sequence[str]
    #: Each is installed only if something asks for its name.
    deliveries: Sequence[Delivery]
    access: Access
    constraints: Sequence[str] = ()
    no_deps: bool = False


def install_all(
    shipment: Shipment,
    target: TargetEnvironment,
    env: Environment,
    check: Callable[[Collection[str]], object] = len,
    *,
    dry_run: bool = False,
) -> None:
    """Install the whole shipment or else nothing, and list what changed.

    `check` gets the names of the new packages once they are in place. If it raises, they go again.
    """
    with contextlib.ExitStack() as stack:
        if dry_run:
            stage = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kernelwright-")))
        else:
            stage = stack.enter_context(stage_in(target.site_dir))
        install = _Install(shipment, target, stage / "new", env)
        added = install.stage()
        if not dry_run:
            replaced = [each for each in packages_in(target.site_dir) if each.name in added]
            old = [path for each in replaced for path in _files_of(each, target)]
            swap(stage, old, install.files_by_place(), lambda: check(added))
    _list_changes(install.present, added, dry_run)
    if not dry_run:
        _warn_of_conflicts(added, target)


class _Install:
    """Fills a prefix with a shipment, and with the packages that the target needs besides."""

    def __init__(
        self, shipment: Shipment, target: TargetEnvironment, prefix: Path, env: Environment
    ) -> None:
        self._shipment, self._target, self._prefix, self._env = shipment, target, prefix, env
        self._site = prefix / f"lib/python{target.release}/site-packages"
        self._advice = "Nothing was installed. What was compiled is kept for the next run."
        self._own = {each.package.name: each for each in shipment.deliveries}
        self.present = visible_packages(target)
        self._stubs = [self._stub_of(each.package) for each in shipment.deliveries]

    def _stub_of(self, package: Package) -> str:
        """Write a wheel with the requirements that uv is to meet, and return its constraint."""
        needs = []
        for each in package.requires:
            is_settled = each.name in self._own or is_from(self.present.get(each.name), each.url)
            if each.url and is_settled:
                each = copy.copy(each)
                each.url = None
            # It was built for the torch that is there, whichever one the project asks for.
            needs += [each] if each.name != "torch" else []
        stub = self._prefix.with_name(f"{package.file_stem}-py3-none-any.whl")
        with zipfile.ZipFile(stub, "w") as archive:
            for path, text in Package(*package[:2], needs).metadata_files().items():
                archive.writestr(path, text)
        return f"{package.name} @ {stub.as_uri()}"

    def stage(self) -> dict[str, Package]:
        """Fill the prefix, and return the packages that it has beyond the stand-ins."""
        others = [each for each in self.present.values() if each.name not in self._own]
        holding = []
        for package in others:
            # A requirement that is unmet already is no reason to change anything.
            needs = [each for each in package.requires if _holds(each, self.present)]
            stand_in = package._replace(requires=[] if package.name == "torch" else needs)
            for path, text in stand_in.metadata_files().items():
                write_atomically(self._site / path, text)
            for each in needs:
                if each.name not in self._own and applies(each, self._target.release):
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
        staged = self._staged(also=self._own)
        self._replace_stubs([self._own[name] for name in staged if name in self._own])
        for package in staged.values():
            if package.name in BUILT_WITH_TORCH and package.name not in self._own:
                self._take_build_for_torch(package)
        uv.forget_credentials(self._site)
        return self._staged(also=self._own)

    def _replace_stubs(self, deliveries: Sequence[Delivery]) -> None:
        real = {each.package.name: each for each in deliveries if each.line}
        if not real:
            return
        # A wheel that was built again has its old name, under which uv may know its old content.
        anew = [f"--reinstall-package={name}" for name in real if " @ file:" in real[name].line]
        self._uv(["--no-deps", *anew], requirements=[each.line for each in real.values()])
        for name, package in self._staged().items():
            if name in real and package.info:
                _write_notes(package.info, real[name].notes)

    def files_by_place(self) -> dict[Path, Path]:
        """Return the staged files by their place in the target, as their RECORDs expect it."""
        places = {}
        for name in files_in(self._prefix):
            file, parts = self._prefix / name, name.split("/")
            if name != ".lock" and not file.with_name(STAND_IN).exists():
                is_in_site = len(parts) > 3 and parts[2] == self._site.name
                root = self._target.site_dir if is_in_site else self._target.site_dir.parents[2]
                places[root.joinpath(*parts[3 if is_in_site else 0 :])] = file
        return places

    def _staged(self, also: Collection[str] = ()) -> dict[str, Package]:
        """Return the real packages in the prefix, and `also` the stubs of these names."""
        found = [each for site in self._prefix.glob("lib*/*/*/") for each in packages_in(site)]
        return {
            each.name: each
            for each in found
            if each.name in also or (each.info and not (each.info / STAND_IN).exists())
        }

    def _require_a_solution(self) -> None:
        """Raise an error that names the cause, unless replacing other packages than torch helps."""
        try:
            self._resolve([], dry=True)
        except uv.NoSuchWheelError as error:
            self._resolve([], ["torch"], dry=True)
            raise ProvisionError(
                f"A requirement can't do with your torch {self._target.torch.version}. "
                f"{error.message}",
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
        fixed = [self.present["torch"].pin, *self._stubs, *self._shipment.constraints]
        lists = {"constraints": [*fixed, *constraints], "excludes": excluded}
        flags = ["--dry-run"] * dry + ["--no-deps"] * self._shipment.no_deps
        self._uv(flags, requirements=self._shipment.wanted, lists=lists)

    def _take_build_for_torch(self, package: Package) -> None:
        """Replace a staged package by the build of that release from where such a torch comes."""
        torch = with_index(TorchSource(self._target.torch.version), self._env)
        if package.version.local != (Version(torch.version).local if torch.index else None):
            wanted = f"{package.name}=={package.version.public}"
            (found,) = locate([wanted], self._target.release, torch.index, self._env)
            access = torch_access(torch.index, self._env)
            self._uv(["--no-deps", f"{package.name}==={found.version}"], access=access)

    def _uv(self, arguments: Sequence[str], **options: Any) -> None:
        command = ["pip", "install", f"--python={self._target.python}", f"--prefix={self._prefix}"]
        options.setdefault("access", self._shipment.access)
        uv.run([*command, *arguments], "meet the requirements", self._env, self._advice, **options)


def _write_notes(info: Path, notes: Mapping[str, object]) -> None:
    """Write JSON files into a .dist-info folder, and keep its RECORD true."""
    paths = {f"{info.name}/{name}": value for name, value in notes.items()}
    lines = (info / "RECORD").read_text("utf-8").splitlines()
    lines = [line for line in lines if line.partition(",")[0] not in paths]
    for path, value in paths.items():
        if value is None:
            remove_recognised(info.parent / path, Path.is_file)
        else:
            write_json(info.parent / path, value)
            lines.append(f"{path},,")
    write_atomically(info / "RECORD", "\n".join(lines) + "\n")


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


def _list_changes(before: dict[str, Package], added: dict[str, Package], dry_run: bool) -> None:
    count = f"{len(added) or 'no'} package{'s' * (len(added) != 1)}"
    say(f"Would install {count}" if dry_run else f"Installed {count}")
    for name, package in sorted(added.items()):
        if name in before:
            say(f" - {before[name].pin}")
        say(f" + {name if package.version == UNKNOWN_VERSION else package.pin}")


def _warn_of_conflicts(added: dict[str, Package], target: TargetEnvironment) -> None:
    """Say what is amiss that no choice could avoid."""
    after = visible_packages(replace(target, import_dirs=(*target.import_dirs, target.site_dir)))
    for package in added.values():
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
