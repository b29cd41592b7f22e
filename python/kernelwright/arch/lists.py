"""The words of an arch list, and which archs each CUDA toolkit can build."""

import re
import unicodedata
from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple

from kernelwright.arch.sets import Arch, ArchSet, Capability
from kernelwright.data import table
from kernelwright.errors import ArchError
from kernelwright.reporting import Reporter
from kernelwright.versions import Release, known_cudas

PtxChoice = Literal["as-listed", "highest", "lowest", "none"]

_SEPARATORS = re.compile(r"""[\s;,、"'“”‘’\[\]\ufeff\u200b]+""")
_TOKEN = re.compile(
    r"(?P<prefix>sm|compute)?[-_]?(?P<number>[1-9]\d?\.\d|[1-9]\d{0,2})(?P<suffix>[af]?)"
    r"(?P<tail>\+ptx|-real|-virtual)?",
    re.ASCII,
)
_LOWEST_TWO_DIGIT_ARCH = 20  # below it, "12" is a major; from it, "75" is 7.5


class ArchSupport(NamedTuple):
    """Tell which archs one toolkit can build. With no `cuda`, it stands for any toolkit."""

    cuda: Release | None = None
    #: The archs that the installed nvcc lists. They overrule our tables.
    nvcc_archs: Collection[Arch] | None = None

    def narrow(self, name: str, origin: str, note: Reporter) -> ArchSet:
        """Return the part of a built-in set that the toolkit builds, and say what it lacks."""
        whole = ArchSet.from_canonical(builtin_sets()[name])
        lacking = [arch for arch in whole.archs if not self.builds(arch)]
        kept = whole.only(set(whole.archs) - set(lacking))
        if not kept:
            raise self._refusal(lacking[0], f"{origin} ({name})")
        if lacking:
            kept = kept.with_highest_ptx() if whole.ptx else kept
            left_out = ", ".join(map(str, lacking))
            note(f"'{name}' is {kept} on CUDA {self.cuda}, which can't build {left_out}.")
        return kept

    def require(self, archs: ArchSet, origin: str) -> ArchSet:
        """Return `archs`, or raise for the first that the toolkit can't build."""
        for arch in archs.archs:
            if not self.builds(arch):
                raise self._refusal(arch, origin)
        return archs

    def builds(self, arch: Arch) -> bool:
        tabled = archs_of(self.cuda) if self.cuda else None
        if self.nvcc_archs is not None:
            plain = Arch(*arch.capability)
            if plain not in self.nvcc_archs:
                return False
            # nvcc's list omits the a and f targets.
            if not arch.suffix or tabled is None or plain not in tabled:
                return _suffix_exists(arch)
        if tabled is not None:
            return arch in tabled
        newest = known_cudas()[-1]
        builders = toolkits_for(arch)
        if self.cuda and self.cuda > newest:
            return newest in builders or (not builders and _is_beyond_tables(arch))
        return bool(builders) or _is_beyond_tables(arch)

    def _refusal(self, arch: Arch, origin: str) -> ArchError:
        builders = toolkits_for(arch)
        if not builders:
            toolkit = f"CUDA {self.cuda}" if self.cuda else "any CUDA toolkit that we know"
            hint = "'a' targets start at 9.0a, and 'f' targets at 10.0f. " if arch.suffix else ""
            return ArchError(
                f"{origin}: {arch} is not an arch of {toolkit}.", f"{hint}Correct or remove it."
            )
        first, last = builders[0], builders[-1]
        span = f"{first} or newer" if last == known_cudas()[-1] else f"{first} to {last}"
        advice = f"Use CUDA {span}, or remove {arch}."
        renamed = table("archs")["renamed"].get(str(Arch(*arch.capability)))
        if renamed and self.builds(Arch(*_capability(renamed), arch.suffix)):
            advice += f" CUDA {self.cuda} calls that chip {renamed}{arch.suffix}."
        return ArchError(
            f"{origin}: CUDA {self.cuda} can't build {arch}.", advice, code="arch-unsupported"
        )


def read_arch(token: str) -> ArchSet | None:
    """Read one arch, such as 9.0a, sm_90 or 8.0+PTX. Returns None for any other word."""
    found = _TOKEN.fullmatch(token.lower())
    if not found or (found["prefix"] == "compute" and found["tail"] == "-real"):
        return None
    one = frozenset({Arch(*_capability(found["number"]), found["suffix"])})
    if found["prefix"] == "compute" or found["tail"] == "-virtual":
        return ArchSet(ptx=one)
    return ArchSet(one, one if found["tail"] == "+ptx" else frozenset())


def split_tokens(text: str) -> list[str]:
    # NFKC turns full-width digits and punctuation into ASCII.
    joined = re.sub(r"\s*\+\s*", "+", unicodedata.normalize("NFKC", text))
    return [token for token in _SEPARATORS.split(joined) if token]


def builtin_sets() -> Mapping[str, str]:
    sets: dict[str, str] = table("archs")["sets"]
    return sets


def archs_of(cuda: Release) -> frozenset[Arch] | None:
    """Return the archs that a CUDA release builds, or None if our tables lack it."""
    facts = table("cuda").get(str(cuda))
    return ArchSet.from_canonical(facts["archs"]).sass if facts else None


def toolkits_for(arch: Arch) -> list[Release]:
    return [cuda for cuda in known_cudas() if arch in (archs_of(cuda) or ())]


def _capability(number: str) -> Capability:
    if "." in number:
        major, minor = number.split(".")
        return int(major), int(minor)
    value = int(number)
    return (value, 0) if value < _LOWEST_TWO_DIGIT_ARCH else divmod(value, 10)


def _suffix_exists(arch: Arch) -> bool:
    return arch.major >= {"": 0, "a": 9, "f": 10}[arch.suffix]


def _is_beyond_tables(arch: Arch) -> bool:
    return arch.capability > max(archs_of(known_cudas()[-1]) or ()).capability
