"""AMD's GPU targets, read from what users type."""

from __future__ import annotations

import re

from kernelwright.arch.gpu_names import gpu_named, with_names_joined
from kernelwright.data import table
from kernelwright.errors import ArchError, did_you_mean

_SEPARATORS = re.compile(r"""[\s;,"'\[\]]+""")
_TARGET = re.compile(
    r"(gfx\d{1,2}(?:[0-9a-f]{2}|(?:-\d)?-generic))((?::(?:sramecc|xnack)[+-])*)", re.ASCII
)


def read_gfx(text: str, origin: str) -> tuple[str, ...]:
    """Read and sorts a list of AMD targets. A target may have features, as in gfx942:xnack-."""
    sets: dict[str, str] = table("archs")["gfx_sets"]
    tokens = with_names_joined(_SEPARATORS.split(text.lower()))
    if not tokens:
        raise ArchError(f"{origin} is empty.", 'List targets, such as "gfx90a gfx942".')
    words = []
    for token in tokens:
        gpu = gpu_named(token)
        words += [gpu[1]] if gpu and is_gfx(gpu[1]) else sets.get(token, token).split()
    for word in words:
        if not is_gfx(word):
            raise ArchError(
                f"{origin}: {word!r} is not an AMD target.",
                "Write targets like gfx90a or gfx942:sramecc+:xnack-, or name a set. "
                + did_you_mean(word, sets),
            )
    return tuple(sorted(set(map(_canonical, words))))


def is_gfx(word: str) -> bool:
    found = _TARGET.fullmatch(word)
    features = re.findall(r"\w+", found[2]) if found else []
    return bool(found) and len(features) == len(set(features))


def processor_of(target: str) -> str:
    return target.partition(":")[0]


def _canonical(target: str) -> str:
    processor, *features = target.split(":")
    return ":".join([processor, *sorted(features)])
