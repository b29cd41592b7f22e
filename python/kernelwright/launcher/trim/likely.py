"""Guess which of the kept declarations have code that the compiler will emit.

This is the only guess in trimming, and it never decides what a program does: the others stay
declared, and their bodies become traps that fail the compile if they are emitted (see `bodies`).

No rule here may turn false as more is kept, or the result would depend on the order of the search.
"""

import functools
import itertools
import re
from collections.abc import Container
from dataclasses import replace

from kernelwright.launcher.trim.declaration import Kind
from kernelwright.launcher.trim.lexing import words
from kernelwright.launcher.trim.lookup import Mentions
from kernelwright.launcher.trim.reach import Closure, RemnantOf
from kernelwright.launcher.trim.statements import Path
from kernelwright.launcher.trim.symbol_table import Declaration, SymbolTable

_AFTER_TYPE = re.compile(rb"[\s&*](?<=[\w>][\s&*])(?<!return )[\s&*]*(?=(\w+))")


def likely_used(
    table: SymbolTable, project: Mentions, system: Mentions, remnant_of: RemnantOf
) -> Container[Declaration]:
    # The standard library calls thousands of names, and expects a library to supply this one.
    system = replace(system, called=system.called & {b"swap"})
    return _LikelyUsed(table, project, system, remnant_of).kept


class _LikelyUsed(Closure):
    """A narrower closure: code mostly uses what stands before it, on types that it names."""

    def __init__(
        self, table: SymbolTable, project: Mentions, system: Mentions, remnant_of: RemnantOf
    ) -> None:
        self._project_words = project.words
        #: For a function that was looked up, the overloads in its file.
        self._neighbours: dict[Declaration, list[Declaration]] = {}
        self._types: dict[Declaration, list[list[Declaration]]] = {}
        super().__init__(table, project, system, remnant_of)

    def read(self, mentions: Mentions, reader: Declaration | None) -> None:
        """A library's variables and parameters often have the names of functions."""
        if reader:
            named = self.table.named
            uncalled = (mentions.bare - mentions.called) & named.keys()
            functions = {name for name in uncalled if named[name][0].shape.kind is Kind.FUNCTION}
            if functions:
                variables = functions & _declared_words(reader.text)
                mentions = replace(mentions, bare=mentions.bare - variables)
        super().read(mentions, reader)

    def look_up(
        self, name: bytes, within: Container[Path], reader: Declaration | None
    ) -> list[Declaration]:
        found = super().look_up(name, within, reader)
        if reader and any(each.shape.kind is Kind.USING for each in found):
            # The class may be defined between the using-declaration and the reader.
            found += filter(_defines_type, self.table.meanings((name,), reader))
        if reader and not self._is_alias_for_project(reader):
            found = _declared_before(reader, found)
        return [each for each in found if not self._waits_for_its_types(each)]

    def is_reachable(self, declaration: Declaration) -> bool:
        if any(map(self._has_its_types, self._neighbours.get(declaration, ()))):
            return True
        if not (super().is_reachable(declaration) and self._has_its_types(declaration)):
            return False
        if declaration.shape.kind is not Kind.FUNCTION:
            return True
        # Only an argument from its own namespace leads to it.
        types = itertools.chain.from_iterable(self._types[declaration])
        return any(each.namespace == declaration.namespace for each in types)

    def _is_alias_for_project(self, declaration: Declaration) -> bool:
        """Through an alias, the project can use a class that is defined after that alias."""
        is_alias = declaration.shape.kind in (Kind.ALIAS, Kind.USING)
        return is_alias and declaration.shape.names[0] in self._project_words

    def _waits_for_its_types(self, function: Declaration) -> bool:
        """Overloads that are spread over files, as `toString` is, each serve their file's type."""
        if function.shape.kind is not Kind.FUNCTION or function in self.kept:
            return False
        if function not in self._neighbours:
            namesakes = self.table.named[function.shape.names[0]]
            overloads = [each for each in namesakes if each.namespace == function.namespace]
            neighbours = [each for each in overloads if each.stretch.file == function.stretch.file]
            if len(neighbours) == len(overloads):
                return False
            self._neighbours[function] = neighbours
            self.waiting.append(function)
        return True

    def _has_its_types(self, declaration: Declaration) -> bool:
        if declaration not in self._types:
            names = _words_of_types(declaration) & self.table.named.keys()
            meanings = [self.table.meanings((name,), declaration) for name in names]
            definitions = [list(filter(_defines_type, each)) for each in meanings]
            self._types[declaration] = list(filter(None, definitions))
        return not any(map(self.kept.keys().isdisjoint, self._types[declaration]))


@functools.lru_cache(maxsize=256)
def _declared_words(text: bytes) -> set[bytes]:
    """The words that follow what may be a type."""
    return set(_AFTER_TYPE.findall(text))


def _declared_before(reader: Declaration, found: list[Declaration]) -> list[Declaration]:
    """A function that is declared early counts, though it is defined late."""
    namespaces = {each.namespace for each in found if each.position <= reader.position}
    return [
        each
        for each in found
        if each.position <= reader.position
        or (each.shape.kind is Kind.FUNCTION and each.namespace in namespaces)
    ]


def _words_of_types(declaration: Declaration) -> set[bytes]:
    """The words of what a member or a specialisation is about, or of required parameters."""
    if declaration.shape.about:
        return set().union(*declaration.shape.about)
    head = declaration.text.partition(b"{")[0]
    parameters = head.partition(b"(")[2].split(b",")
    return words(b" ".join(each for each in parameters if b"=" not in each and b"*" not in each))


def _defines_type(declaration: Declaration) -> bool:
    kind = declaration.shape.kind
    return kind is Kind.ALIAS or (kind is Kind.CLASS and b"{" in declaration.text)
