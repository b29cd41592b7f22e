"""Reads the wheels that are to be added to an index, from the output of a build or a release."""

from __future__ import annotations

import hashlib
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from kernelwright.combine.layout import layout_of
from kernelwright.combine.serving import served_text
from kernelwright.compat import torches_required
from kernelwright.errors import InputError, WrongWheelError
from kernelwright.files import read_json, sha256_of
from kernelwright.pipeline.dist import MANIFEST_NAME, Dist
from kernelwright.release.assemble import RELEASE_FORMAT, RELEASE_NAME
from kernelwright.release.index.catalogue import ListedWheel
from kernelwright.reporting import to_stderr
from kernelwright.wheel.description import describe_wheel


class NewWheel(NamedTuple):
    wheel: Path
    entry: ListedWheel
    metadata: bytes


def incoming(dist: Path, base_url: str | None) -> list[NewWheel]:
    """Returns the wheels in `dist`. Raises if one has changed since it was verified."""
    digests = _release_digests(dist) or _build_digests(Dist(dist))
    if not digests:
        raise InputError(
            f"{dist} has no {RELEASE_NAME} or {MANIFEST_NAME} that lists a wheel.",
            "Name the folder that `kernelwright release` or `kernelwright build` wrote.",
        )
    for name, digest in digests.items():
        if not (dist / name).is_file() or sha256_of(dist / name) != digest:
            raise WrongWheelError(
                f"{dist / name} is gone, or has changed since it was verified.",
                "The index was not touched. Build or copy it again.",
            )
    return [_read(dist / name, digest, base_url) for name, digest in digests.items()]


def _build_digests(dist: Dist) -> dict[str, str]:
    """Returns the SHA-256 of each wheel of a build, by path.

    A wheel that was built from earlier sources is left out, with a notice.
    """
    digests = {entry.path: entry.sha256 for entry in dist.wheels() if not entry.outdated}
    outdated = sorted(dist.outdated())
    if outdated and not digests:
        raise WrongWheelError(
            f"Every wheel in {dist.folder} was built from earlier sources.", "Build them again."
        )
    for path in outdated:
        to_stderr(f"Left out {path}, which was built from earlier sources.")
    return digests


def _release_digests(dist: Path) -> dict[str, str]:
    """Returns the SHA-256 of each wheel in release.json, or nothing if there is no such file."""
    path = dist / RELEASE_NAME
    if not path.exists():
        return {}
    try:
        stored = read_json(path)
        if stored["format"] > RELEASE_FORMAT:
            raise InputError(f"{path} is from a newer kernelwright.", "Upgrade this one.")
        return {str(each["file"]): each["sha256"] for each in stored["wheels"]}
    except (KeyError, TypeError):
        raise InputError(f"{path} is damaged.", "Assemble the release again.") from None


def _read(wheel: Path, digest: str, base_url: str | None) -> NewWheel:
    described = describe_wheel(wheel)
    record, metadata = described.record, described.metadata
    if record is None:
        raise InputError(f"{wheel} can't be listed: it has no build record.")
    unconditional = [each for each in described.requirements if not each.marker]
    layout = layout_of(wheel)
    try:
        entry = ListedWheel(
            channel=layout.channel if layout else record.label,
            file=wheel.name,
            sha256=digest,
            size=wheel.stat().st_size,
            metadata_sha256=hashlib.sha256(metadata).hexdigest(),
            requires_python=described.fields.get("Requires-Python", "").strip(),
            url=f"{base_url}/{quote(wheel.name)}" if base_url else None,
            cuda=record.cuda,
            archs=record.archs,
            torch=record.torch,
            requires_torch=str(torches_required(unconditional)),
            serves=served_text(layout.records) if layout else "",
        )
    except ValueError as error:
        raise InputError(f"{wheel} can't be listed: {error}.") from None
    return NewWheel(wheel, entry, metadata)
