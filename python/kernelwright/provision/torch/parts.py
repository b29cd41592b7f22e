"""Parts of a torch that serve in place of the whole: its exported symbols, and its headers.

Verifying needs only the exports. Compiling and linking need the headers and a stub of each library.
"""

import contextlib
import functools
import json
import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import InvalidVersion, Version

from kernelwright.binary.torch_exports import (
    LINKED_LIBRARY,
    TorchExports,
    linked_libraries,
)
from kernelwright.cell import TorchSource
from kernelwright.environment import Environment
from kernelwright.errors import InputError, ProvisionError
from kernelwright.files import digest, locked, read_json, write_atomically
from kernelwright.matrix.torch_builds import with_index
from kernelwright.ownership import scratch_folder
from kernelwright.platforms import Platform
from kernelwright.provision.home import hold, using_installs
from kernelwright.provision.install_dir import InstallDir
from kernelwright.provision.link_stubs import FUNCTION, Export, write_stub
from kernelwright.provision.pins import UNLOCKED
from kernelwright.provision.python_packages import uv
from kernelwright.provision.python_packages.wheel_parts import Located, fetch_files, locate
from kernelwright.provision.torch.full_install import (
    installed_torch,
    place_of,
    requirement_of,
    source_identity,
    torch_dir,
)
from kernelwright.reporting import reporting_here, say
from kernelwright.toolchain.host import HostCompiler
from kernelwright.toolchain.torch import TorchInstall, find_torch
from kernelwright.verify.report import TorchChoice
from kernelwright.versions import Release, parse_python

_SECONDS_TO_TRUST_AN_ANSWER = 24 * 3600


@dataclass(frozen=True)
class TorchFinder:
    """Finds the torches to check a wheel in: those given, or else its oldest and newest."""

    given: Sequence[TorchSource | TorchInstall]
    index: str | None
    env: Environment

    def __call__(
        self, specifier: SpecifierSet, python: Release | None, platform: Platform
    ) -> list[TorchChoice]:
        if self.given:
            return [self._given(each, platform) for each in self.given]
        oldest, newest = (
            self._admitted(specifier, end, python, platform) for end in ("oldest", "newest")
        )
        if oldest.exports and newest.exports and oldest.exports.version == newest.exports.version:
            return [oldest._replace(origin="the only one that it admits")]
        return [oldest, newest]

    def _given(self, torch: TorchSource | TorchInstall, platform: Platform) -> TorchChoice:
        name = f"torch {torch.version}"
        if isinstance(torch, TorchSource):
            try:
                source = replace(torch, platform=platform)
                return TorchChoice("as given", provision_exports(source, self.env))
            except ProvisionError as error:
                return TorchChoice(name, None, error.message)
        if not exports_of(torch).libraries:
            return TorchChoice(name, None, f"{torch.library_dir} holds none of its libraries.")
        return TorchChoice("as installed", exports_of(torch))

    def _admitted(
        self, specifier: SpecifierSet, end: str, python: Release | None, platform: Platform
    ) -> TorchChoice:
        try:
            version = _admitted_version(specifier, end, python, platform, self.index, self.env)
            source = TorchSource(_in_full(version), self.index, platform=platform)
            exports = provision_exports(source, self.env)
        except ProvisionError as error:
            return TorchChoice(
                f"the {end} torch that it admits", None, error.message, is_given=False
            )
        return TorchChoice(f"the {end} that it admits", exports, is_given=False)


def read_torch(text: str, index: str | None, origin: str) -> TorchSource | TorchInstall:
    """Read a --torch value: a version, a wheel of torch, or a folder that it is installed in."""
    path = Path(text)
    if path.is_dir():
        if torch := find_torch([path, path.absolute().parent, *path.glob("lib/*/site-packages")]):
            return torch
        raise InputError(f"{origin}: there is no torch in {path}.", code="no-torch")
    try:
        if path.is_file():
            return TorchSource(str(parse_wheel_filename(path.name)[1]), wheel=path)
        return TorchSource(_in_full(text), index)
    except (InvalidVersion, InvalidWheelFilename):
        raise InputError(
            f"{origin}: {text!r} is neither a version, a wheel nor a folder.",
            "Write it like 2.11.0.",
        ) from None


def _in_full(text: str) -> str:
    """Spell a version in full, so that 2.11 and 2.11.0 name one entry of the cache."""
    version = Version(text)
    zeros = ".0" * (3 - len(version.release))
    return str(version).replace(version.base_version, version.base_version + zeros, 1)


@functools.lru_cache(maxsize=4)
def exports_of(torch: TorchInstall) -> TorchExports:
    cuda = str(torch.cuda) if torch.cuda else None
    return TorchExports(torch.version, cuda, linked_libraries(torch.library_dir))


def provision_exports(source: TorchSource, env: Environment) -> TorchExports:
    """Return the symbols that this torch exports under every Python. No nvidia-* is fetched."""
    source = with_index(source, env)
    key = digest(*source_identity(source))[:10]
    file = env.home / "torch-exports" / f"{source.release}-{key}.json.gz"
    with locked(file.with_suffix(".lock")):
        if known := TorchExports.load(file):
            return known
        found = _of_installed(source, env) or _download(source, env)
        with contextlib.suppress(OSError):
            found.save(file)
        return found


def _admitted_version(
    specifier: SpecifierSet,
    end: str,
    python: Release | None,
    platform: Platform,
    index: str | None,
    env: Environment,
) -> str:
    """Return the oldest or the newest torch on the index that `specifier` admits.

    The index is asked once a day, and its last answer serves while it can't be reached.
    """
    for clause in specifier:
        with contextlib.suppress(InvalidVersion):
            if clause.operator == "==" and Version(clause.version) in specifier:
                return clause.version
    key = digest(str(specifier), end, str(python), index or "", *platform.tags)[:16]
    file = env.home / "torch-exports" / f"admitted-{key}.json"
    earlier: str = (read_json(file) or {}).get("version", "")
    if earlier and 0 <= time.time() - file.stat().st_mtime < _SECONDS_TO_TRUST_AN_ANSWER:
        return earlier
    try:
        (found,) = locate(
            [f"torch{specifier}"], python, index, env, platform=platform, oldest=end == "oldest"
        )
    except ProvisionError:
        if earlier:
            return earlier
        raise
    with contextlib.suppress(OSError):
        write_atomically(file, json.dumps({"version": found.version}))
    return found.version


@using_installs()
def _of_installed(source: TorchSource, env: Environment) -> TorchExports | None:
    for folder in env.home.glob(f"envs/torch-{source.release}-py*/"):
        python = parse_python(folder.name.split("-")[2].removeprefix("py"), str(folder))
        if folder == torch_dir(python, source, env, UNLOCKED).folder:
            hold(folder)
            if torch := installed_torch(python, source, env):
                return exports_of(torch)
    return None


def _download(source: TorchSource, env: Environment) -> TorchExports:
    if source.wheel:
        wheel = Located("torch", source.version, [source.wheel.absolute().as_uri()])
    else:
        (wheel,) = locate(
            [requirement_of(source)], None, source.index, env, platform=source.platform
        )
    say(f"Reading the exports of torch {wheel.version}, once")
    # A gigabyte, for which a temporary folder in memory may have no room.
    with scratch_folder(env.home, ".torch-") as folder:
        fetch_files(wheel, _tells_of_exports, folder, env)
        torch = find_torch([folder])
        found = exports_of(torch) if torch else None
    if not found or not found.libraries:
        raise ProvisionError(f"The wheel of torch {wheel.version} has no libraries in torch/lib.")
    return found


def _tells_of_exports(member: str) -> bool:
    folder, _, name = member.rpartition("/")
    is_library = folder == "torch/lib" and bool(LINKED_LIBRARY.fullmatch(name))
    return is_library or member == "torch/version.py"


FULL_TORCH = "KERNELWRIGHT_FULL_TORCH"

_WANTED = re.compile(
    r"(torch|nvidia/\w+)/include/.*[^/]|torch/(version|utils/cpp_extension)\.py"
    r"|torch/share/cmake/Torch/TorchConfig\.cmake|torch-[^/]+\.dist-info/METADATA"
)
_NO_IMPORT = f'raise ImportError("This build has only torch\'s headers. Set {FULL_TORCH}=1.")\n'
_DOWNLOADS_AT_ONCE = 4


def headers_dir(source: TorchSource, env: Environment) -> InstallDir:
    return InstallDir.named(
        env.home / "envs" / f"headers-torch-{source.release}",
        source_identity(source),
        f"the headers and link stubs of torch {source.version} from {place_of(source)}",
        "torch/lib/libtorch_cpu.so",
    )


def provision_headers(
    python: Release, source: TorchSource, host: HostCompiler, env: Environment
) -> tuple[TorchInstall, list[str]]:
    """Install torch's headers and link stubs, laid out as in site-packages, for every Python."""
    directory = headers_dir(source, env)

    def install() -> tuple[str, ...]:
        found = locate([requirement_of(source)], python, source.index, env, with_needs=True)
        wheels = [each for each in found if each.name == "torch" or each.name.startswith("nvidia-")]
        fetch = functools.partial(
            fetch_files, is_wanted=_WANTED.fullmatch, folder=directory.folder, env=env
        )
        with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
            list(pool.map(reporting_here(fetch), wheels))
        write_atomically(directory.folder / "torch/__init__.py", _NO_IMPORT)
        exports = provision_exports(source, env)
        write_stubs(exports, directory.folder / "torch/lib", host, env)
        return uv.installed_packages([directory.folder])

    packages = directory.ensure(install, env)
    torch = find_torch([directory.folder])
    assert torch, "Its exports were read from the same wheel."
    return torch, packages


def write_stubs(exports: TorchExports, folder: Path, host: HostCompiler, env: Environment) -> None:
    """Write a stub of each library, with the real one's name, symbols and torch dependencies."""
    for name in sorted(exports.libraries, key=lambda each: len(exports.loaded_with([each]))):
        library = exports.libraries[name]
        needed = [folder / each for each in library.needed if (folder / each).exists()]
        symbols = [Export(each, library.types.get(each, FUNCTION)) for each in library.exported]
        write_stub(folder / name, name, symbols, host.cc, env, needed)
