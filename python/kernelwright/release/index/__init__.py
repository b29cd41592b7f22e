"""A static package index with a channel for each variant, which grows with every release."""

import hashlib
import os
import shutil
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from kernelwright.combine.layout import layout_of, served_text
from kernelwright.compat import torches_required
from kernelwright.config.values import public_folder
from kernelwright.errors import InputError, WrongWheelError
from kernelwright.files import locked, read_json, replacing, sha256_of, write_if_changed
from kernelwright.ownership import ForeignFilesError
from kernelwright.pipeline.dist import MANIFEST_NAME, Dist
from kernelwright.release.index.catalogue import (
    ListedWheel,
    read_catalogue,
    simple_pages,
    write_catalogue,
)
from kernelwright.release.index.landing import landing_page
from kernelwright.release.parts import RELEASE_FORMAT, RELEASE_NAME
from kernelwright.reporting import to_stderr
from kernelwright.wheel.description import describe_wheel

_LOCK_NAME = ".kernelwright-index.lock"


class _NewWheel(NamedTuple):
    wheel: Path
    entry: ListedWheel
    metadata: bytes


def add_to_index(
    dist: Path, out: Path, base_url: str | None, *, replace: bool
) -> list[ListedWheel]:
    """Add the wheels in `dist` to the index in `out`, and return all that it then lists.

    Nothing is written unless every wheel can be added. Several runs at once take turns.
    """
    base_url = base_url and public_folder(base_url, "--base-url")
    new = [_read(dist / name, sha256, base_url) for name, sha256 in _verified(dist).items()]
    with locked(out / _LOCK_NAME, transient=True):
        known, written = read_catalogue(out)
        entries, pages = _listing_with(new, known, out, replace)
        # Files come before the pages that link to them, as the folder may be served meanwhile.
        for wheel, entry, metadata in new:
            if entry.url is None:
                with replacing(out / entry.path) as scratch:
                    shutil.copyfile(wheel, scratch)
                write_if_changed(out / f"{entry.path}.metadata", metadata)
        pages["index.html"] = landing_page(entries)
        for path in sorted(written.keys() & pages.keys()):
            page = out / path
            if page.is_file() and (found := sha256_of(page)) != written[path]:
                kept = shutil.copy(page, f"{page}.edited-{found[:8]}")
                to_stderr(f"{page} was edited, and is written afresh. Your text is now in {kept}.")
        write_catalogue(out, entries, {path: _sha256(text) for path, text in pages.items()})
        for path, text in pages.items():
            write_if_changed(out / path, text)
        if not os.path.lexists(out / ".nojekyll"):
            write_if_changed(out / ".nojekyll", "")  # GitHub Pages then serves files as they are.
    return entries


def _listing_with(
    new: list[_NewWheel], known: list[ListedWheel], out: Path, replace: bool
) -> tuple[list[ListedWheel], dict[str, str]]:
    """Return what the index would list, and its pages.

    Refuse to overwrite a file that the catalogue does not account for, unless it is equal.
    """
    listed = {each.path: each for each in known}
    ours = {*listed, *(f"{path}.metadata" for path in listed), *dict(simple_pages(known))}
    checksums: dict[str, str] = {}
    for _, entry, _ in new:
        if listed.get(entry.path, entry).sha256 != entry.sha256 and not replace:
            raise InputError(
                f"{out} already lists another {entry.file}, and users may have pinned its hash.",
                "Release it under a new version, or pass --replace.",
                code="already-published",
            )
        listed[entry.path] = entry
        if entry.url is None:
            checksums |= {entry.path: entry.sha256, f"{entry.path}.metadata": entry.metadata_sha256}
    entries = [listed[path] for path in sorted(listed)]
    pages = dict(simple_pages(entries))
    checksums |= {path: _sha256(text) for path, text in pages.items()}
    for path in sorted(checksums.keys() - ours):
        file = out / path
        if os.path.lexists(file) and not (file.is_file() and sha256_of(file) == checksums[path]):
            raise ForeignFilesError(
                f"{file} exists, and kernelwright did not write it. The index was not touched.",
                "Choose another --out, or move that file away.",
            )
    return entries, pages


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _verified(dist: Path) -> dict[str, str]:
    """Return the SHA-256 of each wheel in `dist`. Raise if one has changed since its check."""
    digests = _release_digests(dist) or _build_digests(Dist(dist))
    if not digests:
        raise InputError(
            f"{dist} has no {RELEASE_NAME} or {MANIFEST_NAME} that lists a wheel.",
            "Name the folder that `kernelwright release` or `kernelwright build` wrote.",
            code="no-wheels",
        )
    for name, digest in digests.items():
        if not (dist / name).is_file() or sha256_of(dist / name) != digest:
            raise WrongWheelError(
                f"{dist / name} is gone, or has changed since it was verified.",
                "The index was not touched. Build or copy it again.",
                code="changed-wheel",
            )
    return digests


def _build_digests(dist: Dist) -> dict[str, str]:
    """Return the SHA-256 of each wheel of a build, by path.

    A wheel of earlier sources, or whose cell has failed since, is left out with a notice.
    """
    digests = {entry.path: entry.sha256 for entry in dist.wheels() if not entry.outdated}
    outdated = sorted(dist.outdated())
    if outdated and not digests:
        raise WrongWheelError(
            f"Every wheel in {dist.folder} is of earlier sources, or its cell has failed since.",
            "Build them again.",
            code="outdated-wheels",
        )
    for path in outdated:
        to_stderr(f"Left out {path}: it is of earlier sources, or its cell has failed since.")
    return digests


def _release_digests(dist: Path) -> dict[str, str]:
    """Return the SHA-256 of each wheel in release.json, or nothing if there is no such file."""
    path = dist / RELEASE_NAME
    if not path.exists():
        return {}
    try:
        stored = read_json(path)
        if stored["format"] > RELEASE_FORMAT:
            raise InputError(
                f"{path} is from a newer kernelwright.", "Upgrade this one.", code="newer-format"
            )
        return {str(each["file"]): each["sha256"] for each in stored["wheels"]}
    except (KeyError, TypeError):
        raise InputError(f"{path} is damaged.", "Assemble the release again.") from None


def _read(wheel: Path, digest: str, base_url: str | None) -> _NewWheel:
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
    return _NewWheel(wheel, entry, metadata)
