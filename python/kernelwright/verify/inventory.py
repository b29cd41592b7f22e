"""List which kernel has code for which target. Each image is unpacked once, and not kept."""

import hashlib
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from kernelwright.arch.sets import Arch, ArchSet, Capability
from kernelwright.binary.elf import Elf, mangled_among
from kernelwright.binary.fatbin import read_bundles, read_fatbins
from kernelwright.binary.fatbin_layout import DEFERRED
from kernelwright.binary.tables import DamagedBinaryError
from kernelwright.verify.gpus import cuda_of_ptx, gfx_runs_on
from kernelwright.verify.report import Sizes
from kernelwright.versions import Release
from kernelwright.wheel.libraries import matches

MAX_IMAGES = 200_000
#: Beyond its first GiB, device code may unpack to this many times the binaries' size.
MAX_DEVICE_RATIO = 100

_RATIO_FREE_BYTES = 1 << 30
_KERNELS_LISTED = 20
_PREFERENCE = {"": 0, "f": 1, "a": 2}
# Dynamic parallelism links in libcudadevrt, whose own kernels come for NVIDIA's choice of archs.
_DEVICE_RUNTIME_KERNELS = ("*memcpy_3d_device*", "*memset_3d_device*")


class Target(NamedTuple):
    #: "sass", "ptx" or "lto" with an Arch, or "gfx" with AMD's name.
    kind: str
    arch: Arch | str

    def __str__(self) -> str:
        suffix = {"ptx": " PTX", "lto": " LTO"}.get(self.kind, "")
        return f"{self.arch}{suffix}"

    def runs_on(self, device: Capability | str) -> bool:
        kind, arch = self
        if isinstance(arch, str) or isinstance(device, str):
            return isinstance(arch, str) and isinstance(device, str) and gfx_runs_on(arch, device)
        if kind == "ptx":
            return arch.ptx_runs_on(device)
        return kind == "sass" and arch.sass_runs_on(device)

    def rank(self) -> tuple[bool, Capability, int]:
        """Order targets as the driver prefers them: machine code, and then the nearest arch."""
        if isinstance(self.arch, str):
            return "generic" not in self.arch, (0, 0), self.arch.count(":")
        return self.kind == "sass", self.arch.capability, _PREFERENCE[self.arch.suffix]


Targets = frozenset[Target]


class Image(NamedTuple):
    """The code of one object for one target."""

    target: Target
    kernels: frozenset[str]
    stored_bytes: int
    #: The CUDA release that compiled it, where it says so.
    toolkit: Release | None = None
    compression: str = "none"


class DeviceObject(NamedTuple):
    """The images of one source or one device link. The driver loads just one of them."""

    member: str
    parts: tuple[Image, ...]
    kernels: frozenset[str]
    #: Compiled with -rdc=true: the input of a device link.
    relocatable: bool = False

    def image_for(self, device: Capability | str) -> Image | None:
        """Return the image that the driver loads on a GPU."""
        fitting = [part for part in self.parts if part.target.runs_on(device)]
        return max(fitting, key=lambda part: part.target.rank(), default=None)

    def kernels_by_targets(self) -> dict[Targets, set[str]]:
        """Group the object's kernels by the targets that they have code for."""
        images = []
        for part in self.parts:
            # The device link turns LTO code into machine code, and its output is judged too.
            becomes_sass = self.relocatable and part.target.kind == "lto"
            target = Target("sass", part.target.arch) if becomes_sass else part.target
            images.append((target, part.kernels))
        if all(kernels >= self.kernels for _, kernels in images):
            return {frozenset(target for target, _ in images): set(self.kernels)}
        groups: dict[Targets, set[str]] = {}
        for kernel in self.kernels:
            held = frozenset(target for target, kernels in images if kernel in kernels)
            groups.setdefault(held, set()).add(kernel)
        return groups


class Inventory:
    """The device code that has been read so far, within limits that grow with `file_bytes`."""

    def __init__(self, file_bytes: int) -> None:
        self.objects: list[DeviceObject] = []
        #: Why the device code of a member could not be read.
        self.damaged: dict[str, str] = {}
        #: By member, the kinds of device code whose kernels we can't see.
        self.unread: dict[str, set[str]] = {}
        #: The members whose kernels `install --lazy` left for later.
        self.deferred: set[str] = set()
        # As stored in the binaries. A kernel gets its share of each image that it is in.
        self._bytes_per_target: Counter[str] = Counter()
        self._bytes_per_kernel: Counter[str] = Counter()
        self._images = 0
        self._limit = self._left = _RATIO_FREE_BYTES + MAX_DEVICE_RATIO * file_bytes
        self._sets: dict[frozenset[str], frozenset[str]] = {}

    def sizes(self, file: Path) -> Sizes:
        per_arch = dict(self._bytes_per_target.most_common())
        per_kernel = dict(self._bytes_per_kernel.most_common(_KERNELS_LISTED))
        return Sizes(file.stat().st_size, per_arch, per_kernel)

    def read(self, member: str, path: Path) -> Iterator[DeviceObject]:
        """Yield a binary's device objects, except the empty ones of sources without kernels."""
        for parts, relocatable in self._parts(member, path):
            self._spend(0)
            kernels = self._shared(name for part in parts for name in part.kernels)
            if not all(matches(name, _DEVICE_RUNTIME_KERNELS) for name in kernels):
                # LTO code doesn't show its kernels.
                whole = (
                    p._replace(kernels=kernels) if p.target.kind == "lto" else p for p in parts
                )
                yield DeviceObject(member, tuple(whole), kernels, relocatable)

    def _parts(self, member: str, path: Path) -> Iterator[tuple[list[Image], bool]]:
        for fatbin in read_fatbins(path):
            if DEFERRED in fatbin.unknown_kinds:
                self.deferred.add(member)
                continue
            unread = {f"the unknown kind {kind:#x}" for kind in fatbin.unknown_kinds}
            if {image.kind for image in fatbin.images} == {"lto"} and not fatbin.relocatable:
                unread.add("the kind LTO alone")
            if unread:
                self.unread.setdefault(member, set()).update(unread)
            parts = []
            for image in fatbin.images:
                self._spend(image.unpacked_bytes)
                kernels, toolkit = image.code()
                toolkit = cuda_of_ptx(image.version) if image.kind == "ptx" else toolkit
                part = self._part(Target(image.kind, image.arch), kernels, image.stored_bytes)
                parts.append(part._replace(toolkit=toolkit, compression=image.compression))
            yield parts, fatbin.relocatable
        for bundle in read_bundles(path, self._spend):
            yield [self._part(Target("gfx", a), code, size) for a, size, code in bundle], False

    def _part(self, target: Target, kernels: dict[str, int], stored_bytes: int) -> Image:
        self._bytes_per_target[str(target)] += stored_bytes
        total = sum(kernels.values()) or 1
        for name, size in kernels.items():
            self._bytes_per_kernel[sys.intern(name)] += stored_bytes * size // total
        return Image(target, self._shared(kernels), stored_bytes)

    def _shared(self, names: Iterable[str]) -> frozenset[str]:
        """Return one shared copy of a set of names, which are long and repeat for each arch."""
        unique = frozenset(map(sys.intern, names))
        return self._sets.setdefault(unique, unique)

    def _spend(self, unpacked_bytes: int) -> None:
        self._images += 1
        self._left -= unpacked_bytes
        if self._images > MAX_IMAGES:
            raise DamagedBinaryError(f"there are over {MAX_IMAGES} images")
        if self._left < 0:
            raise DamagedBinaryError(f"it unpacks to over {self._limit} bytes")


def take_inventory(binaries: Mapping[str, Elf]) -> Inventory:
    inventory = Inventory(sum(elf.path.stat().st_size for elf in binaries.values()))
    for member, elf in binaries.items():
        try:
            objects = list(inventory.read(member, elf.path)) if elf.sections else []
            inventory.objects += _with_ptx_of_inputs(_launchable(objects, elf))
        except DamagedBinaryError as error:
            inventory.damaged[member] = error.message
    return inventory


def has_kernels(binary: Path) -> bool:
    """Whether a file may have a kernel. It is read only as far as the first."""
    inventory = Inventory(binary.stat().st_size)
    return any(inventory.read("", binary)) or bool(inventory.unread)


def kernel_digests(compiled: Path) -> str:
    """Return the digests by which a build record names the kernels of one object file."""
    objects = Inventory(compiled.stat().st_size).read("", compiled)
    return " ".join(sorted({digest_of(name) for each in objects for name in each.kernels}))


def digest_of(kernel: str) -> str:
    return hashlib.sha256(kernel.encode()).hexdigest()[:10]


def targets_in(archs: ArchSet | None, gfx: Iterable[str] = ()) -> Targets:
    kinds: dict[str, Iterable[Arch | str]] = {"gfx": gfx, **(archs or ArchSet())._asdict()}
    return frozenset(Target(kind, arch) for kind, members in kinds.items() for arch in members)


def archs_in(targets: Iterable[Target]) -> ArchSet:
    pairs = [(kind, arch) for kind, arch in targets if isinstance(arch, Arch)]
    return ArchSet(*(frozenset(a for k, a in pairs if k == kind) for kind in ("sass", "ptx")))


def gfx_in(targets: Iterable[Target]) -> tuple[str, ...]:
    return tuple(sorted({arch for _, arch in targets if isinstance(arch, str)}))


def canonical(targets: Iterable[Target]) -> str:
    every = list(targets)
    return ";".join(filter(None, [str(archs_in(every)), *gfx_in(every)]))


def _launchable(objects: list[DeviceObject], elf: Elf) -> list[DeviceObject]:
    """Drop kernels that only some arch's pass instantiated, as the host can't launch those."""
    uneven = {
        name for each in objects for part in each.parts for name in each.kernels - part.kernels
    }
    uneven = {name for name in uneven if name.startswith("_Z")}
    unknown = uneven - mangled_among(elf, uneven) if uneven else set()
    if not unknown:
        return objects
    kept = (each._replace(kernels=each.kernels - unknown) for each in objects)
    return [each for each in kept if each.kernels]


def _with_ptx_of_inputs(objects: list[DeviceObject]) -> list[DeviceObject]:
    """Credit each device link with the PTX of its inputs.

    A device link writes no PTX itself. On a newer GPU, the driver links that of the inputs.
    """
    ptx_of: dict[str, dict[Target, Image]] = {}
    for source in (each for each in objects if each.relocatable):
        ptx = {part.target: part for part in source.parts if part.target.kind == "ptx"}
        ptx_of |= dict.fromkeys(source.kernels, ptx)

    def completed(linked: DeviceObject) -> DeviceObject:
        ptx = [ptx_of[kernel] for kernel in linked.kernels if kernel in ptx_of]
        common = [p for t, p in ptx[0].items() if all(t in each for each in ptx)] if ptx else []
        lent = (part._replace(kernels=linked.kernels, stored_bytes=0) for part in common)
        return linked._replace(parts=(*linked.parts, *lent))

    return [each if each.relocatable else completed(each) for each in objects]
