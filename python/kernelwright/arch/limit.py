"""The archs that one source can be built for, such as "9.0a" or ">=8.0 <10.0"."""

from __future__ import annotations

import operator
import re
from collections.abc import Sequence
from typing import NamedTuple

from kernelwright.arch.gpus import gpu_named, is_gfx, processor_of
from kernelwright.arch.lists import builtin_sets, split_tokens
from kernelwright.arch.request import ArchRequest
from kernelwright.arch.sets import Arch, ArchSet, Capability
from kernelwright.errors import ArchError

_BOUND = re.compile(r"(>=|<=|>|<|)(.*)")
_COMPARE = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}


class ArchLimit(NamedTuple):
    text: str
    #: An arch must fit one of `listed`, if there are any, and all of `bounds`.
    listed: frozenset[Arch]
    bounds: tuple[tuple[str, Capability], ...]
    gfx: frozenset[str]

    @classmethod
    def read(cls, text: str, origin: str) -> ArchLimit:
        tokens = split_tokens(re.sub(r"([<>]=?)\s*", r" \1", text.lower()))
        if not tokens:
            raise ArchError(f"{origin} is empty.", 'Write it like "9.0a" or ">=8.0".')
        gfx = frozenset(processor_of(token) for token in tokens if is_gfx(token))
        listed, bounds = set(), []
        for token in (token for token in tokens if not is_gfx(token)):
            sign, name = _BOUND.findall(token)[0]
            arch = one_arch(name, origin)
            if sign and arch.suffix:
                raise ArchError(f"{origin}: {token!r} can't be a bound.", "Drop its last letter.")
            if sign:
                bounds.append((sign, arch.capability))
            else:
                listed.add(arch)
        return cls(text, frozenset(listed), tuple(bounds), gfx)

    def of(self, request: ArchSet) -> ArchSet:
        return request.only(filter(self._admits, request.archs))

    def of_gfx(self, request: Sequence[str]) -> tuple[str, ...]:
        return tuple(target for target in request if processor_of(target) in self.gfx)

    def _admits(self, arch: Arch) -> bool:
        if not all(_COMPARE[sign](arch.capability, bound) for sign, bound in self.bounds):
            return False
        if not self.listed:
            return bool(self.bounds)
        return any(_has_features_of(arch, needed) for needed in self.listed)


def one_arch(text: str, origin: str) -> Arch:
    is_gpu = gpu_named(text) and text.lower() not in builtin_sets()
    if not (is_gpu or re.fullmatch(r"(?:sm_?)?[\d.]+[af]?", text.lower(), re.ASCII)):
        raise ArchError(f"{origin}: {text!r} is not an arch.", 'Write it like "9.0a" or ">=8.0".')
    return ArchRequest(text, origin).resolve().archs[0]


def _has_features_of(arch: Arch, needed: Arch) -> bool:
    if needed.suffix == "f":
        return bool(arch.suffix) and needed.sass_runs_on(arch.capability)
    return arch.capability == needed.capability and needed.suffix in ("", arch.suffix)
