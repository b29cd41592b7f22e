"""Put the device code into an object that was compiled without it.

So the host compile neither waits for ptxas, nor parses megabytes of numbers, and its result
outlasts an edit to a kernel's body.
"""

import io
import struct

from kernelwright.binary.tables import ELF64_LITTLE_ENDIAN, Section, read_sections
from kernelwright.launcher.compiler_identity import CannotSplit

FATBIN_SECTIONS = (".nv_fatbin", "__nv_relfatbin")
_EMPTY_FATBIN = struct.pack("<IHHQ", 0xBA55ED50, 1, 16, 0)
_DEBUG_SECTIONS = (".debug_", ".nv_debug_", ".nv.merc.debug_", ".nv.merc.nv_debug_")


def with_fatbin(host_object: bytes, fatbin: bytes) -> bytes:
    """Append the fatbin to the file, and point the section that holds the empty one at it."""
    places = [each for each in _sections(host_object) if each.name in FATBIN_SECTIONS]
    if [_content(host_object, each) for each in places] != [_EMPTY_FATBIN]:
        raise CannotSplit("its object has no single, empty section for the device code")
    joined, content, at = _padded(host_object), _padded(fatbin), places[0].header_at
    header = places[0]._replace(offset=len(joined), size=len(content)).packed()
    return b"".join([joined[:at], header, joined[at + len(header) :], content])


def fatbin_in(compiled: bytes) -> bytes:
    """Return the device code of an object, which is empty for one that has none."""
    sections = [each for each in _sections(compiled) if each.name in FATBIN_SECTIONS]
    return b"".join(_content(compiled, each) for each in sections)


def line_info_bytes(cubin: bytes) -> int:
    """Return how much of a cubin only serves debuggers and profilers."""
    return sum(each.size for each in _sections(cubin) if each.name.startswith(_DEBUG_SECTIONS))


def _sections(elf: bytes) -> list[Section]:
    return read_sections(io.BytesIO(elf)) if elf.startswith(ELF64_LITTLE_ENDIAN) else []


def _content(elf: bytes, section: Section) -> bytes:
    return elf[section.offset : section.offset + section.size]


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 8)
