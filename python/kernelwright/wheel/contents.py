"""A wheel's binaries and how they reach each other, read once for all who ask about them."""

import contextlib
import functools
import posixpath
import re
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from kernelwright.binary.elf import Elf, read_elf
from kernelwright.binary.tables import DamagedBinaryError
from kernelwright.binary.torch_exports import cudart_major
from kernelwright.cell import TorchAbi
from kernelwright.compat import applies, is_torch, torches_required
from kernelwright.platforms import Platform
from kernelwright.record import BuildRecord, RequiredLibrary
from kernelwright.versions import Release
from kernelwright.wheel.archive import Archive, installed_name, open_wheel
from kernelwright.wheel.description import Description
from kernelwright.wheel.libraries import installed_folders, provider_of

_NAMESPACE = r"N[rVKRO]*(?:2at|3c10|4c10d|5torch|6caffe2)"
# A name in one of torch's namespaces, or libtorch_python's THP* and casters.
_TORCH_CXX = re.compile(
    rf"_Z[A-Z]*{_NAMESPACE}|(?:_Z\d+)?THC?P[A-Z]|_ZNK?8pybind11.*{_NAMESPACE}\d"
)
_MENTIONS_TORCH = re.compile(rf"_Z.*{_NAMESPACE}\d")
_TORCH_SHIM = re.compile(r"aoti_(?:torch|record)_|torch_")
_TORCH_CUDA = ("libc10_cuda.so", "libtorch_cuda.so")
# Bounds the work on a wheel whose libraries all need each other.
_MOST_CANDIDATES = 16
_FIRST_ABI3, _LAST_ABI3 = Release(3, 2), Release(3, 99)
_EXTRA = re.compile(r"\bextra\b")
_ORIGIN = re.compile(r"\$(?:ORIGIN|\{ORIGIN\})(?=/|$)")


class Binaries:
    """A group of ELF files and how they depend on each other. `Contents` adds a wheel's claims."""

    # Without a wheel around them, these keep their defaults.
    is_torch_itself = False
    record: BuildRecord | None = None
    #: The requirements that hold without asking for an extra.
    requirements: Sequence[Requirement] = ()
    #: The local version.
    label = ""
    #: The wheel's Python, if it is for just one.
    python: Release | None = None

    def __init__(self, files: Mapping[str, Path]) -> None:
        #: The programs and shared libraries, by member name.
        self.binaries: dict[str, Elf] = {}
        #: Why each of the other ELF members could not be read.
        self.damaged: dict[str, str] = {}
        self._by_name: dict[str, list[str]] = defaultdict(list)
        self._dependencies: dict[str, list[str]] = {}
        for member, path in sorted(files.items()):
            try:
                elf = read_elf(path)
            except DamagedBinaryError as error:
                self.damaged[member] = error.message
            else:
                if elf.is_linked:
                    self.binaries[member] = elf
                    self._by_name[posixpath.basename(member)].append(member)

    @property
    def platform(self) -> Platform:
        """What its binaries are for. `verify` sees to it that they agree."""
        return next((Platform(each.machine) for each in self.binaries.values()), Platform.here())

    @property
    def abi3_claim(self) -> Release | None:
        """The oldest Python that it is said to serve, along with all later ones."""
        return _LAST_ABI3 if any(".abi3." in member for member in self.binaries) else None

    @property
    def is_for_one_python(self) -> bool:
        return any(".cpython-" in member for member in self.binaries)

    @property
    def requires_torch(self) -> bool:
        return any(map(is_torch, self.requirements))

    @property
    def needs_torch(self) -> bool:
        """Whether the binaries use torch, or the metadata requires it."""
        return self.torch_use != "none" or self.requires_torch

    @property
    def torch_specifier(self) -> SpecifierSet:
        """The torch versions that the metadata admits."""
        about_torch = filter(is_torch, self.requirements)
        python, platform = self.python, self.platform
        return torches_required(it for it in about_torch if applies(it, python, platform=platform))

    @property
    def pins_torch(self) -> bool:
        return any(each.operator in ("==", "~=", "===") for each in self.torch_specifier)

    @property
    def requires_cudart(self) -> bool:
        names = (canonicalize_name(each.name) for each in self.requirements)
        return any(name.startswith(("nvidia-cuda-runtime", "cuda-toolkit")) for name in names)

    @property
    def needed_libraries(self) -> set[str]:
        return {name for elf in self.binaries.values() for name in elf.needed}

    @property
    def shares_runtime(self) -> bool:
        """Whether the binaries need a libcudart that the wheel doesn't hold."""
        runtimes = filter(cudart_major, self.needed_libraries)
        return not all(map(self.members_named, runtimes))

    def uses_torch(self, member: str) -> bool:
        """Whether loading a member loads torch, or needs symbols of it."""
        loaded = [member, *self.dependencies(member)]
        needed = {name for each in loaded for name in self.binaries[each].needed}
        has_symbols = any(self.torch_symbols(each) or each in self.tying_symbols for each in loaded)
        return has_symbols or "torch" in map(provider_of, needed)

    def uses_torchs_cuda(self, member: str) -> bool:
        """Whether loading a member loads torch's CUDA libraries, or the runtime that it brings."""
        for each in (member, *self.dependencies(member)):
            for name in self.binaries[each].needed:
                is_runtime = cudart_major(name) and not self.members_named(name)
                if name in _TORCH_CUDA or (is_runtime and not self.requires_cudart):
                    return True
        return False

    def members_named(self, library: str) -> list[str]:
        return self._by_name.get(library, [])[:_MOST_CANDIDATES]

    def requirement_with(self, library: str) -> RequiredLibrary | None:
        """Return the record's entry for a library, if the wheel still requires its package."""
        required = {canonicalize_name(each.name) for each in self.requirements}
        for each in self.record.required_libraries if self.record else ():
            if each.name == library and each.requirement in required:
                return each
        return None

    def dependencies(self, member: str) -> list[str]:
        """Return the other members that are loaded along with this one."""
        if member not in self._dependencies:
            found, asked = [member], set()
            for current in found:
                for library in self.binaries[current].needed:
                    if library not in asked:
                        asked.add(library)
                        found += [each for each in self.members_named(library) if each != member]
            self._dependencies[member] = found[1:]
        return self._dependencies[member]

    def loaders(self, member: str) -> list[str]:
        """Return the members that load this one. Those with the most dependencies come first."""
        return self._loaders.get(member, [])[:_MOST_CANDIDATES]

    def needed_with(self, member: str) -> list[str]:
        """Return the libraries where a member's symbols are looked up, its loaders' included."""
        roots = (member, *self.loaders(member))
        loaded = dict.fromkeys(each for root in roots for each in (root, *self.dependencies(root)))
        return list(dict.fromkeys(name for each in loaded for name in self.binaries[each].needed))

    def foreign_symbols(self, member: str) -> frozenset[str]:
        """Return a member's undefined symbols that the wheel's own libraries don't supply."""
        own = self.dependencies(member)
        own = [name for name in own if self.is_torch_itself or not provider_of(Path(name).name)]
        missing = self.binaries[member].undefined
        for name in own:
            missing -= self.binaries[name].exported
        return missing

    def torch_symbols(self, member: str) -> frozenset[str]:
        """Return a member's undefined symbols that only torch can supply."""
        return frozenset(filter(is_torchs, self.foreign_symbols(member)))

    @functools.cached_property
    def tying_symbols(self) -> dict[str, list[str]]:
        """The symbols that bind each member to one torch release, by member."""
        found = defaultdict(list)
        for member in self.binaries:
            for name in sorted(self.foreign_symbols(member)):
                if _TORCH_CXX.match(name) or _MENTIONS_TORCH.match(name[:2000]):
                    found[member].append(name)
        return dict(found)

    @functools.cached_property
    def torch_use(self) -> TorchAbi:
        if self.is_torch_itself:
            return "none"
        if self.tying_symbols:
            return "tied"
        # A library that links torch and calls nothing still needs some torch to load.
        return "stable" if any(map(self.uses_torch, self.binaries)) else "none"

    @functools.cached_property
    def _loaders(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for loader in sorted(self.binaries, key=lambda each: -len(self.dependencies(each))):
            for member in self.dependencies(loader):
                found[member].append(loader)
        return found


class Contents(Binaries):
    """A wheel's binaries, together with what the wheel says about them."""

    def __init__(self, archive: Archive, files: Mapping[str, Path]) -> None:
        super().__init__(files)
        self.archive = archive
        self.is_torch_itself = archive.name == "torch"
        self.description = Description(archive)
        self.record = self.description.record
        self.label = archive.version.local or ""
        listed = self.description.requirements
        self.requirements = [each for each in listed if not _EXTRA.search(str(each.marker))]
        if self.is_for_one_python:
            self.python = min(self.description.pythons, default=None)

    @property
    def abi3_claim(self) -> Release | None:
        if any(tag.abi == "abi3" for tag in self.archive.tags):
            return min(self.description.pythons, default=_FIRST_ABI3)
        return None

    @property
    def is_for_one_python(self) -> bool:
        return bool(self.binaries) and all(tag.abi.startswith("cp") for tag in self.archive.tags)


@contextlib.contextmanager
def read_contents(wheel: Path) -> Iterator[Contents]:
    """Open a wheel, and unpack its binaries into a folder that lasts while it is open."""
    with (
        open_wheel(wheel) as archive,
        tempfile.TemporaryDirectory(prefix="kernelwright-") as folder,
    ):
        yield Contents(archive, archive.extract_binaries(Path(folder)))


def is_torchs(symbol: str) -> bool:
    return bool(_TORCH_CXX.match(symbol) or _TORCH_SHIM.match(symbol))


def is_portable(entry: str) -> bool:
    return _ORIGIN.match(entry) is not None


def reaches(contents: Contents, member: str, other: str) -> bool:
    """Whether the run paths of `member` lead to `other`, once both are installed."""
    entries = filter(is_portable, contents.binaries[member].run_paths)
    folders = {posixpath.normpath(_ORIGIN.sub(".", entry, 1)) for entry in entries}
    return posixpath.relpath(_folder(other), _folder(member)) in folders


def wanted_run_paths(
    contents: Contents, member: str, required: Mapping[str, RequiredLibrary]
) -> list[str]:
    elf = contents.binaries[member]
    folders = []
    for library in elf.needed:
        holders = contents.members_named(library)
        if library in required:
            folders.append(posixpath.dirname(required[library].path) or ".")
        elif not holders:
            folders += installed_folders(library)
        elif not any(reaches(contents, member, holder) for holder in holders):
            nearest = max(holders, key=lambda each: len(posixpath.commonpath([member, each])))
            folders.append(_folder(nearest))
    entries = list(filter(is_portable, elf.run_paths))
    if installed_name(member):
        site = "/prefix/lib/python/site-packages"  # A folder may lie above site-packages.
        steps = (posixpath.relpath(f"{site}/{to}", f"{site}/{_folder(member)}") for to in folders)
        entries += ["$ORIGIN" if step == "." else f"$ORIGIN/{step}" for step in steps]
    return list(dict.fromkeys(entries))


def _folder(member: str) -> str:
    return posixpath.dirname(installed_name(member) or member) or "."
