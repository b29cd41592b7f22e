"""The names under which GPUs are sold, such as H100, and AMD's targets, such as gfx942."""

import functools
import re
from collections.abc import Collection, Sequence

from kernelwright.data import table
from kernelwright.errors import ArchError, did_you_mean

#: An RTX 3060Ti or 4090D has the capability of the card with that number.
EDITION = re.compile(r"(?<=\d{4})(?:ti|super|d)\b")
_MOST_WORDS = 4
#: What nvidia-smi prints around a name.
_TRIMMINGS = re.compile(
    r"(?:^|-)(?:nvidia|geforce|tesla|sxm\d?|pcie|nvl|hbm\de?|\d+gb|ti|super|generation)\b",
    re.IGNORECASE,
)
_SEPARATORS = re.compile(r"""[\s;,"'\[\]]+""")
_TARGET = re.compile(
    r"(gfx\d{1,2}(?:[0-9a-f]{2}|(?:-\d)?-generic))((?::(?:sramecc|xnack)[+-])*)", re.ASCII
)


@functools.cache
def known_gpus() -> dict[str, tuple[str, str]]:
    """Return each GPU's name and target, by its name in lower case and without spaces."""
    gpus = {}
    for maker in ("nvidia", "amd"):
        for target, names in table("gpus")[maker].items():
            for name in names.split(", "):
                gpus[name.lower().replace(" ", "")] = name, target
    return gpus


def gpu_named(word: str) -> tuple[str, str] | None:
    """Return the name and the target, such as 9.0 or gfx942, of a GPU that is given as one word."""
    key = EDITION.sub("", word.lower())
    return known_gpus().get(key) or known_gpus().get(f"rtx{key}")


def with_names_joined(tokens: Sequence[str], sets: Collection[str] = ()) -> list[str]:
    """Return the words of a list with each GPU's name as one: RTX4090 for GeForce RTX 4090.

    The names of `sets` stay as they are, even if they look like a100-80gb.
    """
    words, joined = [], []
    for token in tokens:
        is_set = token.lower().removesuffix("+ptx") in sets
        words += [token] if is_set else _TRIMMINGS.sub("", token).split()
    while words:
        length = 1
        for count in range(2, _MOST_WORDS + 1):
            if gpu_named("".join(words[:count]).lower().removesuffix("+ptx")):
                length = count
        joined.append("".join(words[:length]))
        del words[:length]
    return joined


def read_gfx(text: str, origin: str) -> tuple[str, ...]:
    """Read and sort a list of AMD targets. A target may have features, as in gfx942:xnack-."""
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
