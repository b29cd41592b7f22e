"""The stamp, which says what a library was built from and for.

It is an ELF section of the library, so that neither can be copied without the other. It has a
reader of its own, as a load can't wait for `binary.tables` to import.
"""

from __future__ import annotations

import struct

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import IO

STAMP_FORMAT = "1"

_SECTION = ".kernelwright"
_ELF_64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
_FILE_HEADER = struct.Struct("<40xQ12xHH")
_SECTION_HEADER = struct.Struct("<I20xQQ24x")
_MOST_BYTES = 1 << 24

#: sources (fingerprints), cuda, archs, sass and ptx (ranges of capabilities, such as 80-89),
#: torch, stable_abi, python and tvm_ffi. What doesn't apply is empty.
Stamp = dict[str, str]


def stamp_source(facts: Mapping[str, str]) -> str:
    """Return C++ that puts the stamp into a library. It is exported to survive --gc-sections."""
    lines = [f"{key}={value}\n" for key, value in {"format": STAMP_FORMAT, **facts}.items()]
    data = ",".join(map(str, "".join(lines).encode("ascii", "replace")))
    return (
        f'extern "C" {{\n__attribute__((used, section("{_SECTION}"), visibility("default")))\n'
        f"extern const char kernelwright_stamp[] = {{{data}}};\n}}\n"
    )


def read_stamp(path: str) -> Stamp | None:
    """Read a library's stamp. Returns None if it has none in our format, or is cut short."""
    try:
        with open(path, "rb") as file:
            text = _section(file).decode("ascii")
    except (OSError, ValueError, OverflowError, IndexError, struct.error):
        return None
    stamp = {key: value for key, _, value in (line.partition("=") for line in text.splitlines())}
    return stamp if stamp.get("format") == STAMP_FORMAT else None


def _section(file: IO[bytes]) -> bytes:
    def read(offset: int, size: int) -> bytes:
        file.seek(offset)
        if size > _MOST_BYTES or len(data := file.read(size)) != size:
            raise ValueError("cut short")
        return data

    header = read(0, _FILE_HEADER.size)
    if not header.startswith(_ELF_64_LITTLE_ENDIAN):
        return b""
    start, count, names_index = _FILE_HEADER.unpack(header)
    sections = list(_SECTION_HEADER.iter_unpack(read(start, count * _SECTION_HEADER.size)))
    names = read(*sections[names_index][1:])
    for name, offset, size in sections:
        if names.startswith(f"{_SECTION}\0".encode(), name):
            return read(offset, size)
    return b""
