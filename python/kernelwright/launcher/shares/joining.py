"""Join the shares of one source, if they show what the whole compile would have written."""

import collections
import graphlib
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kernelwright.launcher.cache.store import Entry
from kernelwright.launcher.nvcc.key_text import with_fixed_handle
from kernelwright.launcher.nvcc.nvcc_tools import PTX, STUB
from kernelwright.launcher.shares import MustBeWhole
from kernelwright.launcher.shares.guards import LEFT_OUT
from kernelwright.launcher.shares.inlining import Inlining, doubtful_in, read_remarks
from kernelwright.launcher.shares.modules import (
    Function,
    Module,
    are_equal,
    read_module,
    write_module,
)
from kernelwright.launcher.steps import MESSAGES

_DECLARED_NAME = re.compile(rb"([\w$]+)\s*(?:\[\d*\])*\s*(?:=|;|\((?!\.param \.\w+ func_retval))")
#: String literals, and copies that the optimiser makes, are numbered through the whole source.
_NUMBERED_NAME = re.compile(rb"\$|^__unnamed_")
#: A `__shared__` variable that one function alone uses is declared in that function.
_DEMOTED = re.compile(rb"// demoted variable\n([^\n]*)")


class Share(NamedTuple):
    module: Module
    inlining: Inlining
    stub: bytes
    messages: bytes
    #: The ids of the kernels that it leaves to the others.
    left_out: set[int]

    @classmethod
    def of(cls, made: Entry) -> "Share":
        """Read what cicc wrote. Raises MustBeWhole if this share alone rules a join out."""
        module = read_module(made[PTX])
        if any(map(_NUMBERED_NAME.search, [*module.functions, *_names_in(module.declarations)])):
            raise MustBeWhole("its kernels hold strings, as those of assert and printf")
        if _has_outside_shared(module):
            raise MustBeWhole("its kernels use a __shared__ variable that is not their own")
        inlining, messages = read_remarks(made[MESSAGES])
        left_out = set(map(int, LEFT_OUT.findall(made[PTX])))
        return cls(module, inlining, with_fixed_handle(made[STUB]), messages, left_out)


def join(shares: Sequence[Share]) -> Entry:
    """Return cicc's outputs for the whole source, or raise MustBeWhole."""
    first = shares[0]
    if any(each.stub != first.stub for each in shares):
        raise MustBeWhole("its kernels bring device variables or other kernels into being")
    judged = collections.Counter(name for each in shares for name in each.inlining.judged)
    if any(judged[name] > 1 for name in doubtful_in([each.inlining for each in shares])):
        raise MustBeWhole("its kernels have a large or non-inlined function in common")

    modules = [each.module for each in shares]
    names = _merged(each.functions for each in modules)
    functions = {name: _compiled(name, modules) for name in names}
    _require_used_together([set(each.declarations) for each in modules])
    declarations = _merged(each.declarations for each in modules)
    demoted = [each for it in functions.values() for each in _DEMOTED.findall(it.text)]
    declared = _names_in([*declarations, *demoted])
    if len(set(declared)) < len(declared):
        raise MustBeWhole("its kernels have a variable in common that is laid out by its uses")
    ptx = write_module(Module(first.module.preamble, declarations, functions))
    return {PTX: ptx, STUB: first.stub, MESSAGES: _each_message_once(shares)}


def _has_outside_shared(module: Module) -> bool:
    """Another share may have dropped such a variable without a trace, as it only wrote to it."""
    if any(each.lstrip().startswith(b".shared") for each in module.declarations):
        return True
    return any(
        name.removeprefix(b"_Z") not in variable
        for name, function in module.functions.items()
        for variable in _DEMOTED.findall(function.text)
    )


def _names_in(declarations: Iterable[bytes]) -> list[bytes]:
    return [found[1] if (found := _DECLARED_NAME.search(each)) else each for each in declarations]


def _require_used_together(shares: Sequence[set[bytes]]) -> None:
    """What only some shares declare stands in the order of first use, which any of them may hold.

    So a share shows the order of two such declarations only if no other has just one of them.
    """
    common = set.intersection(*shares)
    for one, other in itertools.combinations([each - common for each in shares], 2):
        if one & other and one != other:
            raise MustBeWhole("no share shows the order of its variables")


def _merged(orders: Iterable[Iterable[bytes]]) -> list[bytes]:
    """Return the one order that agrees with all of these."""
    sorter: graphlib.TopologicalSorter[bytes] = graphlib.TopologicalSorter()
    neighbours: set[tuple[bytes, bytes]] = set()
    for order in map(list, orders):
        neighbours.update(itertools.pairwise(order))
        for index, each in enumerate(order):
            sorter.add(each, *order[max(index - 1, 0) : index])
    try:
        merged = list(sorter.static_order())
        if neighbours.issuperset(itertools.pairwise(merged)):
            return merged
    except graphlib.CycleError:
        pass
    raise MustBeWhole("no share shows the order of its variables and functions")


def _compiled(name: bytes, modules: Sequence[Module]) -> Function:
    present = [each.functions[name] for each in modules if name in each.functions]
    compiled = [each for each in present if not LEFT_OUT.search(each.text)]
    if not compiled or not all(are_equal(compiled[0], each) for each in compiled[1:]):
        raise MustBeWhole("its kernels have a function in common that is shaped by its callers")
    return compiled[0]


def _each_message_once(shares: Sequence[Share]) -> bytes:
    """Each share repeats a template's warnings, for an instantiation of its own."""
    by_first_line: dict[bytes, bytes] = {}
    for share in shares:
        for message in filter(bytes.strip, share.messages.split(b"\n\n")):
            by_first_line.setdefault(message.strip().partition(b"\n")[0], message + b"\n\n")
    return b"".join(by_first_line.values())
