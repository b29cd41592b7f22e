"""Write one wheel from the verified wheels of several cells."""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from kernelwright.combine.cell_wheel import CellWheel
from kernelwright.combine.differences import Settled, settle
from kernelwright.combine.layout import LAYOUT_NAME, Build, Layout
from kernelwright.combine.libraries import forwarded_symbols, needing_loaders, store_libraries
from kernelwright.combine.loader import LoaderCompiler
from kernelwright.combine.metadata import make_alike
from kernelwright.combine.serving import in_order, unbound_to_torch
from kernelwright.environment import Environment
from kernelwright.errors import ConfigError, WrongWheelError
from kernelwright.record import RECORD_NAME
from kernelwright.toolchain.host import HostCompiler
from kernelwright.wheel.archive import Member, file_member, pack
from kernelwright.wheel.contents import read_contents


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
        layout, libraries = _libraries(cells, settled, channel, compiler, folder)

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
            raise ConfigError(f"{other} and {record.cell} serve the same torch.", "Exclude one.")


def _libraries(
    cells: Sequence[CellWheel],
    settled: Settled,
    channel: str,
    compiler: LoaderCompiler,
    folder: Path,
) -> tuple[Layout, dict[str, Member]]:
    """Returns the layout, and every library of the combined wheel."""
    chosen = needing_loaders(cells, settled.partial) & settled.libraries
    plain = settled.libraries - chosen
    members = {name: cell.members[name] for cell in cells for name in plain & cell.members.keys()}
    _require_no_linking_programs(cells, settled, chosen)

    stored = store_libraries(cells, chosen, folder)
    files, kernels = dict(stored.files), None
    if stored.kernels:
        kernels = f"{cells[0].stem.partition('-')[0]}.libs/kernels.build"
        files[kernels] = compiler.kernels(stored.kernels, stored.kernels_symbol)
    builds = [
        Build(cell.record, libraries, sorted(plain - cell.members.keys()))
        for cell, libraries in zip(cells, stored.by_cell, strict=True)
    ]
    layout, archive = Layout(channel, builds, kernels), cells[0].contents.archive
    for name in sorted(chosen):
        exports = forwarded_symbols(cells, name)
        files[name] = compiler.loader(name, exports, layout, archive.name, archive.version.public)
    for name, path in files.items():
        members[name] = file_member(path)._replace(executable=True)
    return layout, members


def _require_no_linking_programs(
    cells: Sequence[CellWheel], settled: Settled, loaders: set[str]
) -> None:
    for cell in cells:
        for name in sorted(cell.dependencies.keys() & settled.files.keys()):
            if linked := sorted(loaders.intersection(cell.dependencies[name])):
                raise ConfigError(
                    f"{name} links {linked[0]}, which a combined wheel can load only into Python.",
                    "Leave that program out of the wheel, or leave out `combine`.",
                )
