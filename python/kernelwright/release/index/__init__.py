"""A static package index with a channel for each variant, which grows with every release."""

from __future__ import annotations

import shutil
from pathlib import Path
from urllib.parse import urlsplit

from kernelwright.errors import InputError
from kernelwright.files import replacing, write_if_changed
from kernelwright.release.index.catalogue import Listed, read_catalogue, write_catalogue
from kernelwright.release.index.incoming import incoming
from kernelwright.release.index.landing import landing_page
from kernelwright.release.index.simple import simple_pages

__all__ = ["add_to_index"]


def add_to_index(dist: Path, out: Path, base_url: str | None, *, replace: bool) -> list[Listed]:
    """Returns all that the index lists. Nothing is written unless every wheel can be added."""
    new = incoming(dist, base_url and _checked(base_url))
    listed = {each.path: each for each in read_catalogue(out)}
    for _, entry, _ in new:
        earlier = listed.get(entry.path)
        if earlier and earlier.sha256 != entry.sha256 and not replace:
            raise InputError(
                f"{out} already lists another {entry.file}, and users may have pinned its hash.",
                "Release it under a new version, or pass --replace.",
            )
        listed[entry.path] = entry
    # Files come before the pages that link to them, as the folder may be served meanwhile.
    for wheel, entry, metadata in new:
        if entry.url is None:
            with replacing(out / entry.path) as scratch:
                shutil.copyfile(wheel, scratch)
            write_if_changed(out / f"{entry.path}.metadata", metadata)
    entries = [listed[path] for path in sorted(listed)]
    write_catalogue(out, entries)
    for path, text in simple_pages(entries):
        write_if_changed(out / path, text)
    write_if_changed(out / "index.html", landing_page(entries))
    write_if_changed(out / ".nojekyll", "")  # GitHub Pages then serves the files as they are
    return entries


def _checked(base_url: str) -> str:
    try:
        parts = urlsplit(base_url)
    except ValueError as error:
        raise InputError(f"--base-url is not an address: {error}.") from None
    if parts.username or parts.password:
        raise InputError("--base-url holds a login, which the index would publish.", "Remove it.")
    if parts.scheme not in ("http", "https") or not parts.netloc or set("?# \n") & set(base_url):
        raise InputError(
            f"--base-url: {base_url!r} is not the address of a folder.",
            "Write it like https://example.org/downloads/v1.2.0.",
        )
    return base_url.rstrip("/")
