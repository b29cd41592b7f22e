"""The index's landing page, on which visitors find the wheel for their torch and GPU.

Which wheel fits what is decided here. The page's script only looks the answer up.
"""

import json
import re
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.utils import parse_wheel_filename
from packaging.version import Version

from kernelwright.arch.sets import ArchSet
from kernelwright.data import table
from kernelwright.release.index.catalogue import ListedWheel
from kernelwright.versions import Release, known_cudas, known_torches


def landing_page(entries: Sequence[ListedWheel]) -> str:
    of_one_cell = [each for each in entries if not each.serves]
    slots = {
        "title": escape(", ".join(sorted({each.project for each in entries}))),
        "combined": _combined_section(entries),
        "channels": _channel_rows(entries),
        # Without a "<", nothing in it can end the script element.
        "data": json.dumps(choices(of_one_cell), separators=(",", ":")).replace("<", "\\u003c"),
    }
    template = Path(__file__).with_name("landing.html").read_text("utf-8")
    return re.sub(r"@(\w+)@", lambda found: slots[found[1]], template)


def choices(entries: Sequence[ListedWheel]) -> dict[str, Any]:
    """Return the page's data: what a visitor can choose, and which choices each wheel fits.

    The wheels are listed newest first.
    """
    torches = {Release.of(each.torch) for each in entries} | set(known_torches())
    cudas = {Release.of(each.cuda) for each in entries} | set(known_cudas())
    gpus = _gpus(entries)
    variants = {(each.version, each.project): each for each in entries}
    return {
        "torch": [str(each) for each in sorted(torches, reverse=True)],
        "cuda": [str(each) for each in sorted(cudas, reverse=True)],
        "usualCuda": {str(torch): str(facts.cuda) for torch, facts in known_torches().items()},
        "gpu": [[str(gpu), f"{gpu} ({names})" if names else str(gpu)] for gpu, names in gpus],
        "wheels": [
            {
                "project": each.project,
                "version": str(each.version),
                "release": each.version.public,
                "early": each.version.is_prerelease,
                "channel": each.channel,
                "cuda": None if _is_cpu(each) else each.cuda,
                "builtWith": str(Release.of(each.torch)),
                "needsTorch": bool(each.requires_torch),
                "size": each.size,
                "torch": [str(torch) for torch in sorted(torches) if _accepts(each, torch)],
                "gpu": {str(gpu): fit for gpu, _ in gpus if (fit := _fit(each, gpu))},
                "python": _pythons(entries, each),
            }
            for each in (variants[key] for key in sorted(variants, reverse=True))
        ],
    }


def _gpus(entries: Sequence[ListedWheel]) -> list[tuple[Release, str]]:
    """Return each known or built-for compute capability, with the names of some of its cards."""
    named = {Release.of(gpu): _examples(names) for gpu, names in table("gpus")["nvidia"].items()}
    built = (arch for each in entries for arch in ArchSet.from_canonical(each.archs).archs)
    return sorted(({Release(*arch.capability): "" for arch in built} | named).items())


def _examples(names: str) -> str:
    """Shorten a list of cards to at most two data centre cards and one desktop series."""
    cards = names.split(", ")
    series = re.search(r"RTX \d\d", names)
    examples = [card for card in cards[:2] if "RTX" not in card]
    if series:
        examples.append(f"{series[0]}xx")
    return ", ".join(examples)


def _accepts(entry: ListedWheel, torch: Release) -> bool:
    """Whether the wheel runs under some patch version of this torch release."""
    if Release.of(entry.torch) == torch:
        return True
    wanted = SpecifierSet(entry.requires_torch)
    return any(Version(f"{torch}.{patch}") in wanted for patch in (0, 1))


def _fit(entry: ListedWheel, gpu: Release) -> str | None:
    """Return how the wheel runs on a GPU: "native", "ptx" or "cpu", or None if it doesn't."""
    archs = ArchSet.from_canonical(entry.archs)
    if _is_cpu(entry):
        return "cpu"
    if not archs or archs.runs_natively_on(gpu):
        return "native"
    return "ptx" if archs.runs_through_ptx_on(gpu) else None


def _is_cpu(entry: ListedWheel) -> bool:
    return entry.channel.partition(".")[0] == "cpu"


def _pythons(entries: Sequence[ListedWheel], variant: ListedWheel) -> list[str]:
    """Return the Pythons that have a wheel of this project and version, in words."""
    tags = {
        tag
        for each in entries
        if (each.project, each.version) == (variant.project, variant.version)
        for tag in parse_wheel_filename(each.file)[3]
    }
    return sorted(
        {
            f"3.{tag.interpreter[3:] or 'x'}" + (" or newer" if tag.abi == "abi3" else "")
            for tag in tags
        }
    )


def _combined_section(entries: Sequence[ListedWheel]) -> str:
    """Return the top of the page: each project's newest release that needs no choice."""
    at_the_root = [each for each in entries if each.is_at_the_root]
    at_the_root.sort(key=lambda each: (not each.version.is_prerelease, each.version))
    parts = []
    for project, each in sorted({each.project: each for each in at_the_root}.items()):
        archs = f", with code for {each.archs.replace(';', ' ')}" if each.archs else ""
        pythons = ", ".join(_pythons(at_the_root, each))
        command = escape(f"pip install '{project}=={each.version}' --extra-index-url ")
        parts += [
            f'<p class="first"><code>{command}<span class="root">THIS_PAGE</span></code></p>',
            f'<p>This one wheel of <a href="{project}/">{project}</a> serves '
            f"{escape(each.serves + archs)}, on Python {escape(pythons)}. "
            "If your torch is one of these, it stays as it is.</p>",
        ]
    return "\n".join([*parts, "<h2>Smaller wheels, for one torch</h2>"]) if parts else ""


def _channel_rows(entries: Sequence[ListedWheel]) -> str:
    """Return an HTML table row for each channel, which describes its newest wheel."""
    newest = {each.channel: each for each in sorted(entries, key=lambda each: each.version)}
    rows = []
    for channel, each in sorted(newest.items()):
        facts = (each.version.public, each.requires_torch or "any", each.archs.replace(";", " "))
        cells = "".join(f"<td>{escape(fact)}</td>" for fact in facts)
        rows.append(f'<tr><td><a href="{channel}/">{channel}</a></td>{cells}</tr>')
    return "\n".join(rows)
