"""The device code in a host binary, read one image at a time and without a toolkit.

Each CUDA source leaves one fatbin: a header, then an image per arch and kind. NVIDIA doesn't
document the layout, so the tests compare this reading with cuobjdump's. Each ROCm source leaves one
of clang's offload bundles.
"""

from __future__ import annotations

import functools
import io
import re
import struct
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal, NamedTuple

from kernelwright.arch.sets import Arch, ArchSet
from kernelwright.binary.fatbin_layout import FATBIN_HEADER, FATBIN_MAGIC, IMAGE_HEADER
from kernelwright.binary.tables import (
    ELF64_LITTLE_ENDIAN,
    MAX_BLOCK_BYTES,
    DamagedBinaryError,
    read_at,
    read_sections,
    read_symbols,
    section_named,
    skip_padding,
)
from kernelwright.versions import Release

Kind = Literal["sass", "ptx", "lto"]

FATBINS, _RELOCATABLE = ".nv_fatbin", "__nv_relfatbin"
_TWO_NUMBERS = struct.Struct("<II")
_MOST_IMAGES = 128  # in one fatbin
_KINDS: dict[int, Kind] = {1: "ptx", 2: "sass", 8: "lto"}
_INDEX, _CONCATENATED = 0x20, 0x100
_COMPRESSIONS: dict[int, Compression] = {0x2000: "lz4", 0x8000: "zstd"}
_SUFFIXES = {0x100000: "a", 0x200000: "f"}
_IS_KERNEL = 0x10  # in a cubin symbol's st_other
_TABLES_AND_NOTES = (2, 3, 7)  # section types
_PTX_KERNEL = re.compile(rb"\.entry\s+([\w$%]+)")
_TOOLKIT = re.compile(rb"compilation tools, release (\d+)\.(\d)")
_BUNDLES = ".hip_fatbin"
_PLAIN, _COMPRESSED = b"__CLANG_OFFLOAD_BUNDLE__", b"CCOB"
_BUNDLE_ENTRY = struct.Struct("<QQQ")
#: By format version: the method, the bundle's whole size and its size when unpacked.
_COMPRESSED_HEADERS = {2: struct.Struct("<6xHII8x"), 3: struct.Struct("<6xHQQ8x")}
_METHODS: dict[int, Compression] = {0: "zlib", 1: "zstd"}
_MOST_TARGETS, _LONGEST_ID = 256, 256
_DESCRIPTOR = ".kd"  # each kernel has a symbol with this ending beside its own
Compression = Literal["none", "lz4", "zstd", "zlib", "unknown"]


class Code(NamedTuple):
    """The kernels in one image, and the toolkit that compiled them."""

    #: The size of each kernel's code, by mangled name. LTO images don't show theirs.
    kernels: dict[str, int]
    #: The release that compiled a cubin, where it says so.
    toolkit: Release | None = None


@dataclass(frozen=True)
class Image:
    """One source's code for one arch."""

    kind: Kind
    arch: Arch
    #: For PTX, the version of the language, which decides the oldest driver that can compile it.
    version: tuple[int, int]
    compression: Compression
    stored_bytes: int
    unpacked_bytes: int
    #: The place of its stored bytes in the file.
    offset: int
    #: Returns the decompressed cubin, PTX or LTO code.
    read: Callable[[], bytes]

    def code(self) -> Code:
        """Return the image's kernels. Each call decompresses the image again, to save memory."""
        if self.kind == "lto":
            return Code({})
        return _ptx_code(self.read()) if self.kind == "ptx" else _cubin_code(self.read(), self.arch)

    def kernels(self) -> frozenset[str]:
        return frozenset(self.code().kernels)


@dataclass(frozen=True)
class Fatbin:
    """The images of one compiled source, or the output of one device link."""

    images: tuple[Image, ...]
    #: Compiled with -rdc=true: the input of a device link.
    relocatable: bool
    #: The kinds of its entries that we can't read, and that may hold kernels.
    unknown_kinds: frozenset[int]

    @property
    def archs(self) -> ArchSet:
        sass = frozenset(image.arch for image in self.images if image.kind == "sass")
        return ArchSet(sass, frozenset(image.arch for image in self.images if image.kind == "ptx"))


class _Entry(NamedTuple):
    """The header of an image, or of several that are compressed as one."""

    kind: int
    #: Counted from this header. Within a concatenation, from the start of its unpacked bytes.
    content_at: int
    padded_bytes: int
    packed_bytes: int
    #: The place of two numbers: the place and the length of the compiler's options.
    options_at: int
    minor: int
    major: int
    arch: int
    name_at: int
    name_bytes: int
    flags: int
    unpacked_bytes: int

    @property
    def compression(self) -> Compression:
        known = (how for bit, how in _COMPRESSIONS.items() if self.flags & bit)
        return next(known, "unknown" if self.packed_bytes else "none")

    def image(
        self, stored: _Entry, stored_bytes: int, offset: int, read: Callable[[], bytes]
    ) -> Image | int:
        """Return the image, or else its unknown kind. `stored` says how it is compressed."""
        if self.kind not in _KINDS:
            return self.kind
        suffix = next((letter for bit, letter in _SUFFIXES.items() if self.flags & bit), "")
        arch, version = Arch(self.arch // 10, self.arch % 10, suffix), (self.major, self.minor)
        size = self.unpacked_bytes if self.packed_bytes else self.padded_bytes
        kind = _KINDS[self.kind]
        return Image(kind, arch, version, stored.compression, stored_bytes, size, offset, read)


def read_fatbins(path: Path) -> Iterator[Fatbin]:
    """Yield every fatbin in a library, program or object file. Only headers are read."""
    with path.open("rb") as file:
        sections = read_sections(file)
        for name in (FATBINS, _RELOCATABLE):
            section = section_named(sections, name)
            position, end = (section.offset, section.offset + section.size) if section else (0, 0)
            while (position := skip_padding(file, position, end)) + FATBIN_HEADER.size <= end:
                header = read_at(file, position, FATBIN_HEADER.size)
                magic, header_bytes, body_bytes = FATBIN_HEADER.unpack(header)
                start = position + header_bytes
                if magic != FATBIN_MAGIC or header_bytes < len(header) or start + body_bytes > end:
                    raise DamagedBinaryError(f"{name} has no valid fatbin at byte {position}")
                position = start + body_bytes
                found = list(_images(file, path, start, position))
                images = tuple(each for each in found if isinstance(each, Image))
                unknown = {each for each in found if isinstance(each, int) and each != _INDEX}
                yield Fatbin(images, name == _RELOCATABLE, frozenset(unknown))


def _images(file: IO[bytes], path: Path, position: int, end: int) -> Iterator[Image | int]:
    """Yield the images of the fatbin whose body lies between `position` and `end`.

    An entry that we can't read gives its kind instead.
    """
    for _ in range(_MOST_IMAGES):
        if position >= end:
            return
        entry = _Entry(*IMAGE_HEADER.unpack(read_at(file, position, IMAGE_HEADER.size)))
        start, padded = position + entry.content_at, entry.padded_bytes
        if (
            entry.content_at < IMAGE_HEADER.size
            or start + padded > end
            or entry.packed_bytes > padded
        ):
            raise DamagedBinaryError(f"a fatbin has no valid image at byte {position}")
        read = functools.partial(_content, path, start, entry)
        if entry.kind == _CONCATENATED:
            yield from _concatenated(file, position, entry, functools.cache(read))
        else:
            yield entry.image(entry, entry.packed_bytes or padded, start, read)
        position = start + padded
    raise DamagedBinaryError(f"a fatbin has {_MOST_IMAGES} images or more")


def _concatenated(
    file: IO[bytes], at: int, whole: _Entry, read_whole: Callable[[], bytes]
) -> Iterator[Image | int]:
    """Yield the images that `nvcc --concat` compressed as one. Their headers follow the whole's."""

    def read_part(part: _Entry) -> bytes:
        return read_whole()[part.content_at : part.content_at + part.padded_bytes]

    count, _ = _TWO_NUMBERS.unpack(read_at(file, at + IMAGE_HEADER.size, _TWO_NUMBERS.size))
    position, end = at + IMAGE_HEADER.size + _TWO_NUMBERS.size, at + whole.content_at
    covered = 0
    for _ in range(min(count, _MOST_IMAGES)):
        part = _Entry(*IMAGE_HEADER.unpack(read_at(file, position, IMAGE_HEADER.size)))
        covered += part.padded_bytes
        share = whole.packed_bytes * part.padded_bytes // (whole.unpacked_bytes or 1)
        yield part.image(whole, share, end, functools.partial(read_part, part))
        # No field gives a header's length. It ends with its last text, a zero byte and padding.
        length = max(IMAGE_HEADER.size - 1, part.name_at + part.name_bytes)
        if part.options_at:
            options = read_at(file, position + part.options_at, _TWO_NUMBERS.size)
            length = max(length, sum(_TWO_NUMBERS.unpack(options)))
        position += length // 8 * 8 + 8
    if position != end or covered != whole.unpacked_bytes:
        raise DamagedBinaryError(f"the concatenated images at byte {at} are not as listed")


def _content(path: Path, start: int, entry: _Entry) -> bytes:
    with path.open("rb") as file:
        stored = read_at(file, start, entry.packed_bytes or entry.padded_bytes)
    return _unpack(stored, entry.compression, entry.unpacked_bytes)


def _ptx_code(text: bytes) -> Code:
    starts = [(found[1].decode(), found.start()) for found in _PTX_KERNEL.finditer(text)]
    ends = [start for _, start in starts[1:]] + [len(text)]
    return Code({name: end - start for (name, start), end in zip(starts, ends, strict=False)})


def _cubin_code(content: bytes, arch: Arch) -> Code:
    if not content.startswith(ELF64_LITTLE_ENDIAN):
        raise DamagedBinaryError(f"its image for {arch} is not a cubin")
    cubin = io.BytesIO(content)
    sections = read_sections(cubin, _TABLES_AND_NOTES)
    symbols = read_symbols(cubin, sections, ".symtab", _IS_KERNEL)
    kernels = {each.name: each.size for each in symbols if each.defined}
    if note := section_named(sections, ".note.nv.tkinfo"):
        found = _TOOLKIT.search(read_at(cubin, note.offset, note.size))
        return Code(kernels, Release(int(found[1]), int(found[2])) if found else None)
    # Older cubins have the release in the place of the ELF version, as 128 for 12.8.
    (version,) = struct.unpack_from("<I", content, 20)
    return Code(kernels, Release(*divmod(version, 10)) if 80 <= version < 200 else None)


class CodeObject(NamedTuple):
    """One source's code for one target."""

    #: Such as gfx942:sramecc+:xnack-.
    target: str
    stored_bytes: int
    #: The size of each kernel's code, by mangled name.
    kernels: dict[str, int]


def read_bundles(
    path: Path, before_unpacking: Callable[[int], object]
) -> Iterator[list[CodeObject]]:
    """Yield the code objects of each compiled source in a binary.

    `before_unpacking` gets the unpacked size of each compressed bundle, and may raise to refuse it.
    """
    with path.open("rb") as file:
        section = section_named(read_sections(file), _BUNDLES)
        position, end = (section.offset, section.offset + section.size) if section else (0, 0)
        while (position := skip_padding(file, position, end)) < end:
            if read_at(file, position, len(_COMPRESSED)) == _COMPRESSED:
                bundle, size = _compressed_bundle(file, position, before_unpacking)
            else:
                bundle, size = _plain_bundle(file, position)
            position += size
            yield bundle


def _plain_bundle(file: IO[bytes], start: int) -> tuple[list[CodeObject], int]:
    """Return the code objects of the bundle at `start`, and the bundle's size in the file."""
    magic, count = struct.unpack("<24sQ", read_at(file, start, 32))
    if magic != _PLAIN or count > _MOST_TARGETS:
        raise DamagedBinaryError(f"{_BUNDLES} has no valid bundle at byte {start}")
    found, position, covered = [], 32, 0
    for _ in range(count):
        entry = read_at(file, start + position, _BUNDLE_ENTRY.size)
        offset, size, id_size = _BUNDLE_ENTRY.unpack(entry)
        if id_size > _LONGEST_ID or (size and offset < covered):
            raise DamagedBinaryError(f"the bundle at byte {start} has a malformed entry")
        entry_id = read_at(file, start + position + len(entry), id_size).decode(errors="replace")
        position += len(entry) + id_size
        covered = max(covered, offset + size)
        if size and "-gfx" in entry_id:  # as in hipv4-amdgcn-amd-amdhsa--gfx90a:xnack-
            code = io.BytesIO(read_at(file, start + offset, size))
            symbols = read_symbols(code, read_sections(code), ".dynsym")
            sizes = {symbol.name: symbol.size for symbol in symbols if symbol.defined}
            kernels = {name: sizes[name] for name in sizes if name + _DESCRIPTOR in sizes}
            found.append(CodeObject(entry_id[entry_id.index("-gfx") + 1 :], size, kernels))
    return found, max(position, covered)


def _compressed_bundle(
    file: IO[bytes], start: int, before_unpacking: Callable[[int], object]
) -> tuple[list[CodeObject], int]:
    """Do what `_plain_bundle` does, for a compressed bundle."""
    (version,) = struct.unpack("<4xH", read_at(file, start, 6))
    header = _COMPRESSED_HEADERS.get(version)
    if header is None:
        raise DamagedBinaryError(f"it has a compressed bundle of the unknown format {version}")
    method, size, unpacked = header.unpack(read_at(file, start, header.size))
    if size <= header.size:
        raise DamagedBinaryError(f"the bundle at byte {start} is empty")
    before_unpacking(unpacked)
    stored = read_at(file, start + header.size, size - header.size)
    plain = io.BytesIO(_unpack(stored, _METHODS.get(method, "unknown"), unpacked))
    # Its targets are compressed together, so each is given its share.
    shares = [
        each._replace(stored_bytes=each.stored_bytes * size // unpacked)
        for each in _plain_bundle(plain, 0)[0]
    ]
    return shares, size


def _unpack(stored: bytes, compression: Compression, size: int) -> bytes:
    """Return the decompressed bytes of an image whose header gives their number as `size`."""
    if compression == "none":
        return stored
    if compression == "unknown" or not 0 < size <= MAX_BLOCK_BYTES:
        raise DamagedBinaryError(f"it has an image of {size} bytes ({compression} compression)")
    import cramjam

    try:
        if compression == "zlib":
            return zlib.decompressobj().decompress(stored, size)
        # A buffer of the stated size bounds what a lying image can take.
        unpacked = bytearray(size)
        if compression == "zstd":
            length = cramjam.zstd.decompress_into(stored, unpacked)
        else:
            length = cramjam.lz4.decompress_block_into(stored, unpacked, output_len=size)
    except (cramjam.DecompressionError, zlib.error, OSError) as error:
        raise DamagedBinaryError(f"an image can't be decompressed ({error})") from None
    del unpacked[length:]
    return unpacked  # type: ignore[return-value]  # a copy would double the peak memory
