"""The METADATA and the guard of a combined wheel, made from those of its cells."""

from __future__ import annotations

import re
from collections.abc import Sequence

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from kernelwright.combine.cell_wheel import CellWheel
from kernelwright.combine.serving import advice, torches_served
from kernelwright.versions import Release
from kernelwright.wheel.archive import Member
from kernelwright.wheel.guard import CHECK, facts_in, guard_file, is_of_the_guard, with_call

# A cell's build writes this line, as the last of the fields.
_TORCH_LINE = re.compile(rb"^Requires-Dist: (torch(?:\[[^\]\n]*\])?[<>=!~][^;\n]*)$", re.MULTILINE)
_VERSION_LINE = re.compile(rb"^Version: .*$", re.MULTILINE)


def make_alike(cells: Sequence[CellWheel]) -> None:
    """Rewrites the members in which kernelwright itself made each cell's wheel differ."""
    served = torches_served([cell.record for cell in cells])
    texts = [cell.contents.archive.read_metadata("METADATA") or b"" for cell in cells]
    # A limit that every cell has is the project's own. One that pins each cell's torch is not.
    own_limits = set.intersection(*(set(_torch_requirement(text).specifier) for text in texts))
    served &= SpecifierSet(",".join(map(str, own_limits)))
    for cell, text in zip(cells, texts, strict=True):
        version = f"Version: {cell.contents.archive.version.public}".encode()
        text = with_torches(_VERSION_LINE.sub(version, text, count=1), served)
        cell.members[f"{cell.stem}.dist-info/METADATA"] = Member.of(text)
    for name in {name for cell in cells for name in cell.members if is_of_the_guard(name)}:
        guard = _guard_for_all([cell for cell in cells if name in cell.members], name)
        init = name.replace(f"/{CHECK}.py", "/__init__.py")
        for cell in cells:
            if name not in cell.members and init in cell.members:
                # In this cell, the package holds no binary that uses torch.
                cell.members[init] = with_call(cell.members[init], CHECK) or cell.members[init]
            cell.members[name] = guard


def with_torches(metadata: bytes, torches: SpecifierSet) -> bytes:
    """Returns the METADATA with another set of versions in its requirement on torch."""
    requirement = _torch_requirement(metadata)
    requirement.specifier = torches
    head, gap, body = metadata.partition(b"\n\n")
    return _TORCH_LINE.sub(f"Requires-Dist: {requirement}".encode(), head) + gap + body


def _torch_requirement(metadata: bytes) -> Requirement:
    found = _TORCH_LINE.search(metadata.partition(b"\n\n")[0])
    return Requirement(found[1].decode() if found else "torch")


def _guard_for_all(cells: Sequence[CellWheel], name: str) -> Member:
    archive = cells[0].contents.archive
    builds, binaries = [], {}
    for cell in cells:
        facts = facts_in(cell.members[name])
        if facts is None:
            return cells[-1].members[name]
        binaries.update(facts["binaries"])
        builds.append({**facts["this"], "version": archive.version.public})
        if cell.record.backend == "cuda":
            # A loader goes by the CUDA major even for a build that could do with any.
            builds[-1]["needs"] = f"CUDA {Release.of(cell.record.cuda).major}"
    served = advice(archive.name, [cell.record for cell in cells])
    of_all = {"this": builds[-1], "builds": builds, "binaries": binaries, "advice": served}
    return guard_file({**(facts or {}), **of_all, "others": []})
