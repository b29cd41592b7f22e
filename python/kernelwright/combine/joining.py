"""Write one wheel from the verified wheels of several cells, and take one of them out again."""

import contextlib
import dataclasses
import hashlib
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from kernelwright.binary.fatbin import FATBINS
from kernelwright.binary.tables import DamagedBinaryError, read_at, read_sections, section_named
from kernelwright.combine.cell_wheels import CellWheel, make_alike, settle, with_torches
from kernelwright.combine.layout import (
    LAYOUT_NAME,
    Build,
    Layout,
    Stored,
    in_order,
    torches_served,
    unbound_to_torch,
)
from kernelwright.combine.libraries import store_libraries
from kernelwright.combine.loader import LoaderCompiler
from kernelwright.environment import Environment
from kernelwright.errors import ConfigError, WrongWheelError
from kernelwright.record import RECORD_NAME
from kernelwright.toolchain.host import HostCompiler
from kernelwright.wheel.archive import Member, file_member, pack
from kernelwright.wheel.contents import Contents, read_contents


def join(
    wheels: Sequence[Path],
    out_dir: Path,
    *,
    name: str,
    channel: str,
    choices: Mapping[str, str],
    host: HostCompiler,
    env: Environment,
) -> Path:
    """`name` stands where a build record has its cell. `choices` is the `combine-files` setting."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kernelwright-")))
        cells = [CellWheel(stack.enter_context(read_contents(wheel))) for wheel in wheels]
        cells.sort(key=lambda cell: in_order(cell.record))
        file_name = _common_file_name(cells)
        _require_choosable(cells)
        make_alike(cells)
        settled = settle(cells, choices)
        compiler = LoaderCompiler(host, folder, env)
        layout, libraries = store_libraries(cells, settled, channel, compiler, folder)

        # Whoever knows only of one record reads that of the newest build for a GPU.
        newest = max(reversed(layout.records), key=lambda record: record.backend == "cuda")
        record = dataclasses.replace(newest, cell=name, label="")
        dist_info = f"{cells[0].stem}.dist-info"
        records = {
            f"{dist_info}/{RECORD_NAME}": Member.of(record.to_json().encode()),
            f"{dist_info}/{LAYOUT_NAME}": Member.of(layout.to_json().encode()),
        }
        return pack(out_dir / file_name, settled.files | libraries | records, env)


def _common_file_name(cells: Sequence[CellWheel]) -> str:
    names = {f"{cell.stem}-{cell.contents.archive.path.name.split('-', 2)[2]}" for cell in cells}
    if len(names) > 1:
        listed = [f"  {cell.contents.archive.path.name}" for cell in cells]
        raise WrongWheelError(
            "\n".join(["These wheels differ in their name, version or tags:", *listed]),
            "To be combined, they may differ only in the version's part after the +.",
            code="cells-differ",
        )
    return names.pop()


def _require_choosable(cells: Sequence[CellWheel]) -> None:
    """A loader chooses by torch, so each build must be for a torch of its own."""
    seen: dict[object, str] = {}
    for record in (cell.record for cell in cells):
        if record.torch_abi == "none":
            raise unbound_to_torch(record.cell)
        other = seen.setdefault(in_order(record), record.cell)
        if other != record.cell:
            raise ConfigError(
                f"{other} and {record.cell} serve the same torch.",
                "Exclude one.",
                code="not-combinable",
            )


def restore(contents: Contents, layout: Layout, build: Build, folder: Path) -> Path:
    """Write one build as an ordinary wheel. Raise unless its libraries are those once verified."""
    archive = contents.archive
    foreign = {*layout.loaders, *layout.stored_as, *build.lacks, layout.kernels}
    foreign.add(f"{archive.dist_info}/{LAYOUT_NAME}")
    members = {name: member for name, member in archive.members.items() if name not in foreign}
    for index, (name, stored) in enumerate(build.libraries.items()):
        content = _as_in_the_cell(contents, layout, stored)
        if hashlib.sha256(content).hexdigest() != stored.sha256:
            raise DamagedBinaryError(f"{stored.file} does not give the {name} that was verified")
        (folder / f"library-{index}").write_bytes(content)
        members[name] = file_member(folder / f"library-{index}")
    torches = torches_served([build.record])
    metadata = with_torches(archive.read_metadata("METADATA") or b"", torches)
    record = dataclasses.replace(build.record, label="")
    members[f"{archive.dist_info}/METADATA"] = Member.of(metadata)
    members[f"{archive.dist_info}/{RECORD_NAME}"] = Member.of(record.to_json().encode())
    return pack(folder / archive.path.name, members, Environment({}), compress=False)


def _as_in_the_cell(contents: Contents, layout: Layout, stored: Stored) -> bytearray:
    edits = stored.edits
    data = bytearray(_file_of(contents, stored.file).read_bytes())
    if edits.fatbins:
        kernels = _file_of(contents, layout.kernels or "")
        (start, size), (_, cut_size) = edits.section, edits.cut
        # Padding aside, a section holds nothing but what the shared kernels hold.
        if not cut_size <= size <= len(data) + 2 * kernels.stat().st_size:
            raise DamagedBinaryError(f"the listed section of {stored.file} is too large")
        data[start : start + size - cut_size] = bytes(size)
        with kernels.open("rb") as file:
            shared = section_named(read_sections(file), FATBINS)
            if shared is None or sum(length for *_, length in edits.fatbins) > size:
                raise DamagedBinaryError(f"the fatbins of {stored.file} are not as listed")
            for offset, place, length in edits.fatbins:
                data[offset : offset + length] = read_at(file, shared.offset + place, length)
    for offset, old in reversed(edits.patches):
        data[offset : offset + len(old) // 2] = bytes.fromhex(old)
    return data


def _file_of(contents: Contents, member: str) -> Path:
    if member not in contents.binaries:
        raise DamagedBinaryError(f"{member} is not a readable library")
    return contents.binaries[member].path
