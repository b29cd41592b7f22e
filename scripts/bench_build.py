"""Build times of any project, beside torch's own builder with and without sccache.

It builds a copy of the project: its first cell cold, again, and after an edit to host code, and
the whole matrix cold. The project's settings hold for the peers too, so all build the same code.
With no project, it measures tests/projects/classic and tests/projects/templated.
"""

import argparse
import contextlib
import os
import subprocess
import tempfile
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from bench_builders import Builder, Cost, Ours, Sccache, Stock

from kernelwright.cell import Cell
from kernelwright.cli.options import add_matrix, planned
from kernelwright.environment import Environment
from kernelwright.errors import reported
from kernelwright.launcher.self_check.object_file import ObjectFile
from kernelwright.launcher.self_check.object_listing import fixed_name
from kernelwright.text import table_text

PROJECTS = Path(__file__).resolve().parents[1] / "tests/projects"
USUAL = "--cuda=13.0 --torch=2.11.0 --python=3.12 --python=3.11"
OWN_PROJECTS = {
    "classic": [*USUAL.split(), "--archs=8.0 8.6 9.0 12.0", "--archs=9.0"],
    "templated": [*USUAL.split(), "--archs=8.0 9.0"],
}
OURS, PEERS = "kernelwright", {"stock": Stock, "sccache": Sccache}
PARTS = ("cell", "edit", "matrix")
#: Put at the top of a source, it moves every line below and adds to the object.
HOST_EDIT = 'extern "C" int added_by_the_benchmark() { return 1; }\n\n'

Row = tuple[str, dict[str, Cost]]


def rows_of(
    root: Path, matrix_options: list[str], options: argparse.Namespace, scratch: Path
) -> Iterator[Row]:
    env, parts = Environment.current(), options.only or PARTS
    parser = argparse.ArgumentParser()
    add_matrix(parser)
    cells = planned(parser.parse_args([str(root), *matrix_options]), env)[1].cells

    def new_builders() -> dict[str, Builder]:
        peers = {name: PEERS[name](root, scratch, env) for name in options.peers}
        return {OURS: Ours(root, scratch, env, matrix_options), **peers}

    def each_builds(builders: Mapping[str, Builder], cells: Sequence[Cell]) -> dict[str, Cost]:
        return {name: builder.build(cells) for name, builder in builders.items()}

    if "cell" in parts or "edit" in parts:
        builders = new_builders()
        yield f"cold cell, {cells[0].id}", each_builds(builders, cells[:1])
        yield "that cell, nothing changed", {OURS: builders[OURS].build(cells[:1])}
        if "stock" in builders:
            print(compare_machine_code(builders[OURS], builders["stock"], cells[0]), flush=True)
    if "edit" in parts:
        largest = max(root.rglob("*.cu"), key=lambda file: file.stat().st_size)
        edited = options.edit or largest.relative_to(root)
        for builder in builders.values():
            source = builder.root / edited
            source.write_bytes(HOST_EDIT.encode() + source.read_bytes())
        yield f"that cell, after a host edit in {edited}", each_builds(builders, cells[:1])
    if "matrix" in parts:
        builders = new_builders()
        yield f"cold matrix, {len(cells)} cells", each_builds(builders, cells)
        yield "that matrix, nothing changed", {OURS: builders[OURS].build(cells)}


def compare_machine_code(ours: Builder, stock: Builder, cell: Cell) -> str:
    cuobjdump = ours.tools(cell).toolchain.toolkit.nvcc.with_name("cuobjdump")
    found, expected = (machine_code(each, cuobjdump) for each in (ours, stock))
    differing = {name for name in {*found, *expected} if found.get(name) != expected.get(name)}
    if differing or not expected:
        return f"The SASS DIFFERS from stock's in {len(differing)} of {len(expected)} functions."
    return f"The SASS equals stock's in all {len(expected)} functions."


def machine_code(builder: Builder, cuobjdump: Path) -> dict[tuple[str, str], set[bytes]]:
    """The SASS of each function in the builder's wheel, by arch and name."""
    code: dict[tuple[str, str], set[bytes]] = {}
    with zipfile.ZipFile(next(builder.root.glob("dist/**/*.whl"))) as wheel:
        for member in (name for name in wheel.namelist() if name.endswith(".so")):
            folder = Path(tempfile.mkdtemp(dir=builder.folder))
            command = [str(cuobjdump), "--extract-elf", "all", wheel.extract(member, folder)]
            subprocess.run(command, cwd=folder, capture_output=True, check=False)
            for cubin in folder.glob("*.cubin"):
                for section in ObjectFile(cubin.read_bytes()).sections:
                    if section.name.startswith(".text."):
                        place = (cubin.suffixes[-2], fixed_name(section.name))
                        code.setdefault(place, set()).add(section.content)
    return code


def line_of(name: str, costs: Mapping[str, Cost], peers: Sequence[str]) -> list[str]:
    fastest = min((costs[peer] for peer in peers if peer in costs), default=None)
    ratios = ""
    if fastest:
        wall, cpu = (theirs / ours for theirs, ours in zip(fastest[:2], costs[OURS], strict=False))
        ratios = f"{wall:.2f}x, {cpu:.2f}x CPU"
    return [name, *(str(costs.get(each, "")) for each in (OURS, *peers)), ratios]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="Further options choose the matrix, as for `kernelwright build`. Write them with =.",
        allow_abbrev=False,
    )
    parser.add_argument("project", nargs="?", help="a folder, or classic or templated")
    parser.add_argument("--only", action="append", choices=PARTS)
    parser.add_argument("--peers", nargs="*", choices=list(PEERS), default=list(PEERS))
    parser.add_argument("--edit", metavar="FILE", help="the source to edit (the largest .cu)")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="build here, and keep it all")
    options, matrix_options = parser.parse_known_args()
    projects = {PROJECTS / name: usual for name, usual in OWN_PROJECTS.items()}
    if options.project in OWN_PROJECTS:
        projects = {PROJECTS / options.project: matrix_options or OWN_PROJECTS[options.project]}
    elif options.project:
        projects = {Path(options.project).resolve(): matrix_options}

    lines = []
    with reported(), contextlib.ExitStack() as stack:
        scratch = options.keep or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        scratch.mkdir(parents=True, exist_ok=True)
        for root, chosen in projects.items():
            for name, costs in rows_of(root, chosen, options, scratch.resolve()):
                lines.append(line_of(f"{root.name}: {name}", costs, options.peers))
                print(" | ".join(lines[-1]), flush=True)
    print(f"\nOn {len(os.sched_getaffinity(0))} cores:")
    print(table_text(["", OURS, *options.peers, "against the faster peer"], lines))


if __name__ == "__main__":
    main()
