"""The stamp, which says what a library was built from and for, and why that can't serve here.

It is an ELF section of the library, so that neither can be copied without the other. Its reader and
its rules copy those of `binary.tables` and `compat`, as a load can't wait for those to import.
"""

from __future__ import annotations

import struct

from kernelwright.jit.machine import PYTHON, Machine, release_of, tvm_ffi_version

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import IO

    from kernelwright.arch.sets import Capability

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


def misfit(stamp: Stamp, sources: str | None, machine: Machine, *, any_major: bool) -> str | None:
    """Return why a library's sources, Python, torch or CUDA don't fit, or None if they do.

    With `any_major`, a stable-ABI library may be from another CUDA major than torch's.
    """
    if sources and sources not in stamp["sources"].split():
        return "it was built from other sources or flags"
    if stamp["python"] not in ("", PYTHON):
        return f"it is for {stamp['python']}, and this is {PYTHON}"
    if reason := _torch_misfit(stamp, machine) or _tvm_ffi_misfit(stamp["tvm_ffi"]):
        return reason
    if stamp["cuda"] and not _has_torchs_major(stamp, machine):
        if stamp["torch"] and not machine.torch_cuda:
            return f"it needs a CUDA build of torch, which {machine.torch} is not"
        if machine.torch_cuda and not (any_major and (stamp["stable_abi"] or not stamp["torch"])):
            return f"it was built with CUDA {stamp['cuda']}, and torch with {machine.torch_cuda}"
    return None


def device_misfit(stamp: Stamp, machine: Machine) -> str | None:
    """Return why the GPU in use can't run a library, or None if it can."""
    device = machine.device
    if device is None:
        return None
    is_native = covers(stamp["sass"], device)
    if not (is_native or covers(stamp["ptx"], device)):
        held = stamp["archs"] or "no GPU"
        return "it has code for {}, and the GPU in use is {}.{}".format(held, *device)
    if is_native and _has_torchs_major(stamp, machine):
        return None
    driver, cuda = machine.driver, release_of(stamp["cuda"])
    if driver and (driver[0] < cuda[0] if is_native else driver < cuda):
        what = "it" if is_native else "its PTX"
        return "{} needs a driver for CUDA {}.{}, and this one stops at {}.{}".format(
            what, *cuda, *driver
        )
    return None


def covers(ranges: str, device: Capability) -> bool:
    bounds = (each.split("-") for each in ranges.split())
    return any(int(low) <= 10 * device[0] + device[1] <= int(high) for low, high in bounds)


def _has_torchs_major(stamp: Stamp, machine: Machine) -> bool:
    return stamp["cuda"].partition(".")[0] == machine.torch_cuda.partition(".")[0]


def _torch_misfit(stamp: Stamp, machine: Machine) -> str | None:
    built, running, floor = stamp["torch"], machine.torch, stamp["stable_abi"]
    if not built:
        return None
    if not running:
        return "it needs torch, and there is none"
    if floor:
        fits = release_of(running) >= release_of(floor)
        return None if fits else f"it needs torch {floor} or newer, and this is {running}"
    # Nightlies and vendors' snapshots of one release differ in their C++ symbols.
    are_final = all(each.partition("+")[0].replace(".", "").isdigit() for each in (built, running))
    if are_final:
        fits = release_of(built) == release_of(running)
    else:
        fits = built.partition("+cu")[0] == running.partition("+cu")[0]
    return None if fits else f"it was built for torch {built}, and this is {running}"


def _tvm_ffi_misfit(built: str) -> str | None:
    def numbers(version: str) -> list[int]:
        return [int(part) for part in version.split(".")[:3] if part.isdigit()]

    if not built:
        return None
    ours, theirs = numbers(built), numbers(running := tvm_ffi_version())
    fits = ours[:2] == theirs[:2] and ours <= theirs
    return None if fits else f"it needs tvm-ffi {built}, and this is {running or 'not installed'}"
