"""Find the library declarations to keep: the closure of the names in the text that is kept.

It starts from all text outside the libraries, and from whatever may run or be emitted unnamed.
A mention keeps every declaration of that name in every namespace where lookup may search for it.
Where the mention stands, and what arguments follow it, plays no part. So all overloads stay
together, and so do a class's declarations and its definition.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Container
from dataclasses import replace

from kernelwright.launcher.trim.declaration import Kind
from kernelwright.launcher.trim.lexing import code_only, undecorated
from kernelwright.launcher.trim.lookup import Mentions
from kernelwright.launcher.trim.remnant import Method, Remnant
from kernelwright.launcher.trim.statements import Path
from kernelwright.launcher.trim.symbol_table import Declaration, SymbolTable

#: The language calls these by itself: in range loops, structured bindings and coroutines.
_IMPLICIT_CALLS = (
    b"begin() end() get() await_ready() await_suspend() await_resume() await_transform()"
    b" get_return_object() get_return_object_on_allocation_failure() initial_suspend()"
    b" final_suspend() return_void() return_value() yield_value() unhandled_exception()"
)
_FOUND_BY_ARGUMENTS = (Kind.FUNCTION, Kind.USING)
_BARE_DECLARATION = re.compile(
    rb"\s*(?:template\s*<(?:\s*(?:class|typename)\b[\w\s.]*[,>])+)?\s*(?:class|struct)\s+\w+\s*;"
)

RemnantOf = Callable[[Declaration], Remnant]


class Closure:
    """Making one runs the search."""

    def __init__(
        self, table: SymbolTable, project: Mentions, system: Mentions, remnant_of: RemnantOf
    ) -> None:
        """`project` and `system` are what all text outside the libraries mentions."""
        self.table, self._scopes = table, table.scopes
        self._remnant_of = remnant_of
        self.kept: dict[Declaration, Remnant] = {}
        #: Kept as they are, and with no consequence: pragmas, redirections, and friends.
        self._inert: set[Declaration] = set()
        self._unread: list[tuple[Declaration, Method | None]] = []
        #: Every word of the kept text, and those among them that are called unqualified.
        self._words: set[bytes] = set()
        self._called: set[bytes] = set()
        #: The namespaces whose operators some kept text can see, and those that may have a type.
        self._seen: set[Path] = set()
        self._with_types: set[Path] = set()
        #: What no lookup by name finds first waits for its word, and then for `is_reachable`.
        self._unnamed: dict[bytes, list[Declaration]] = defaultdict(list)
        self._unnamed_methods: dict[bytes, list[tuple[Declaration, Method]]] = defaultdict(list)
        self.waiting: list[Declaration] = []
        self._subjects: dict[Declaration, list[list[Declaration]]] = {}
        for declaration in table.others:
            kind, names = declaration.shape[:2]
            if kind is Kind.ROOT:
                self._keep(declaration)
            elif kind in (Kind.REDIRECTION, Kind.PRAGMA):
                self._inert.add(declaration)
            else:
                (self._unnamed[names[0]] if names else self.waiting).append(declaration)
        for root in table.initialisers:
            self._keep(root)
        for mentions in (project, _without_unrelated(system, table), Mentions.of(_IMPLICIT_CALLS)):
            self._read_outside(mentions)
        self._complete()

    def texts(self) -> dict[Declaration, bytes]:
        """The text of each declaration that stays."""
        texts = {each: remnant.text_with_only(self._words) for each, remnant in self.kept.items()}
        return {each: each.text for each in self._inert} | texts

    def _read_outside(self, mentions: Mentions) -> None:
        """Such text is not cut, so any of it may stand in any namespace that it names."""
        self._with_types |= self._scopes.visible(mentions.namespaces)
        self.read(replace(mentions, namespaces=mentions.namespaces | mentions.qualifiers), None)

    def _keep(self, declaration: Declaration) -> None:
        if declaration in self.kept:
            return
        self.kept[declaration] = remnant = self._remnant_of(declaration)
        self._unread.append((declaration, None))
        for method in remnant.methods:
            if method.name in self._words:
                self._unread.append((declaration, method))
            else:
                self._unnamed_methods[method.name].append((declaration, method))
        if remnant.may_declare_type:
            self._with_types |= self._scopes.associated(declaration.namespace)

    def _complete(self) -> None:
        while True:
            while self._unread:
                declaration, method = self._unread.pop()
                remnant = self.kept[declaration]
                self.read(remnant.mentions_of(method) if method else remnant.mentions, declaration)
            self.waiting = list(set(self.waiting).difference(self.kept))
            for declaration in filter(self.is_reachable, self.waiting):
                self._keep(declaration)
            if not self._unread:
                return

    def read(self, mentions: Mentions, reader: Declaration | None) -> None:
        """Keep what the mentions may refer to. `reader` has them, unless they are from outside."""
        named, scopes = self.table.named.keys(), self._scopes
        place = mentions.namespaces.union(reader.namespace if reader else ())
        around, spelled = scopes.visible(place), scopes.visible(place | mentions.qualifiers)
        self._seen |= around
        for name in mentions.bare & named:
            for declaration in self.look_up(name, around, reader):
                self._keep(declaration)
        for name in mentions.accessed & named:
            for declaration in self.look_up(name, around, reader):
                if declaration.shape.kind is not Kind.FUNCTION:
                    self._keep(declaration)
        # A declaration's own aliases and using-directives may lead anywhere that it spells.
        has_redirections = reader is not None and b"namespace" in mentions.words
        for qualifier, name in mentions.qualified:
            if name in named or name == b"operator":
                within = spelled if has_redirections else spelled & scopes.behind(qualifier)
                if name == b"operator":
                    self._seen |= within
                for declaration in self.look_up(name, within, reader):
                    self._keep(declaration)
        for name in mentions.friends & named:
            self._declare_friend(self.look_up(name, spelled, reader))
        self._note_words(mentions)

    def look_up(
        self, name: bytes, within: Container[Path], reader: Declaration | None
    ) -> list[Declaration]:
        found = [each for each in self.table.named.get(name, ()) if each.namespace in within]
        if reader is None:
            return found
        # A library can't rely on another that is included after it. So the word PyObject in torch
        # keeps nothing of Python's, which would make every source's text differ between Pythons.
        return [
            each
            for each in found
            if each.library == reader.library or each.position < reader.position
        ]

    def _declare_friend(self, found: list[Declaration]) -> None:
        """Keep only the first declaration of a befriended class, if that says nothing more."""
        first_in_namespace = {each.namespace: each for each in reversed(found)}
        for first in first_in_namespace.values():
            if _BARE_DECLARATION.fullmatch(undecorated(code_only(first.text))):
                self._inert.add(first)
            else:
                for declaration in found:
                    self._keep(declaration)

    def _note_words(self, mentions: Mentions) -> None:
        for word in mentions.words - self._words:
            self._unread += self._unnamed_methods.pop(word, ())
            self.waiting += self._unnamed.pop(word, ())
        self._words |= mentions.words
        for word in mentions.called - self._called:
            found = self.table.named.get(word, ())
            self.waiting += [each for each in found if each.shape.kind in _FOUND_BY_ARGUMENTS]
        self._called |= mentions.called

    def is_reachable(self, declaration: Declaration) -> bool:
        kind = declaration.shape.kind
        if kind in _FOUND_BY_ARGUMENTS:
            return declaration.namespace in self._with_types
        if kind is Kind.OPERATOR:
            return declaration.namespace in self._seen or declaration.namespace in self._with_types
        if declaration not in self._subjects:
            self._subjects[declaration] = self.table.subjects_of(declaration)
        kept = self.kept.keys()
        return not any(map(kept.isdisjoint, self._subjects[declaration]))


def _without_unrelated(system: Mentions, table: SymbolTable) -> Mentions:
    """Leave out the mentions that could only be of a library's alias or variable.

    The compiler's and the toolkit's headers declare all that they use. A library can add overloads
    and specialisations to that, but a word such as `digit` there is never Python's typedef.
    """
    unrelated = {
        name
        for name in (system.bare | system.accessed) & table.named.keys()
        if all(each.shape.kind in (Kind.ALIAS, Kind.VARIABLE) for each in table.named[name])
    }
    return replace(system, bare=system.bare - unrelated, accessed=system.accessed - unrelated)
