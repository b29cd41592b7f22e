"""Name lookup, erring toward finding too much: what a text mentions, and which namespaces it sees.

A text sees `a::b` if it has both words, in any order: from the namespace that it stands in, or from
a using-directive or namespace alias that it sees.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields

from kernelwright.launcher.trim.lexing import words
from kernelwright.launcher.trim.statements import Path, path_of

_NOT_IN_TOKEN = bytes(byte if re.match(rb"[\w.@]", bytes([byte])) else 32 for byte in range(256))
_AFTER_SCOPE = re.compile(rb"::\s*template\b\s*|::\s+")
#: A pattern that starts with fixed text is found many times faster, so these two read backwards.
_CALLED = re.compile(rb"[(<]\s*(\w+)\b(?!::|\.(?!\.)|>-(?!-))")
_SPACED_QUALIFIER = re.compile(rb"::\s+(\w+)")
_AFTER_NAMESPACE = re.compile(rb"namespace\b([^;{]*)")
_FRIEND_CLASS = re.compile(rb"friend\s+(?:class|struct)\s([\w\s:]+);")


@dataclass
class Mentions:
    #: Every word. Any of them may name a method.
    words: set[bytes] = field(default_factory=set)
    #: `name`, which is looked up in the namespaces around the text.
    bare: set[bytes] = field(default_factory=set)
    #: Those of them before a `(` or `<`. They are also looked up beside their arguments' types.
    called: set[bytes] = field(default_factory=set)
    #: `.name` and `->name`. It is no free function, but it may be a base class or a return type.
    accessed: set[bytes] = field(default_factory=set)
    #: `qualifier::name`. The qualifier is empty unless it is a word that touches the colons.
    qualified: set[tuple[bytes, bytes]] = field(default_factory=set)
    #: The words before a `::`, which may be namespaces.
    qualifiers: set[bytes] = field(default_factory=set)
    #: The words after `namespace`: those that the text opens, uses or gives another name.
    namespaces: set[bytes] = field(default_factory=set)
    #: The last word of each `friend class ns::Name;`. Friendship needs only a declaration.
    friends: set[bytes] = field(default_factory=set)

    @classmethod
    def of(cls, code: bytes) -> Mentions:
        found = cls(words(code))
        if b"friend" in found.words:
            code = _FRIEND_CLASS.sub(found._note_friend, code)
        if b"namespace" in found.words:
            found.namespaces = words(b" ".join(_AFTER_NAMESPACE.findall(code)))
        backwards = code[::-1]
        found.qualifiers = {word[::-1] for word in _SPACED_QUALIFIER.findall(backwards)}
        found.called = {word[::-1] for word in set(_CALLED.findall(backwards))}
        for token in _tokens(code):
            if b"@" not in token and b"." not in token:
                found.bare.add(token)
            else:
                found._add_chain(token)
        return found

    @classmethod
    def of_all(cls, parts: Sequence[Mentions]) -> Mentions:
        """What several texts mention together."""
        columns = [[getattr(part, each.name) for part in parts] for each in fields(cls)]
        return cls(*(set().union(*column) for column in columns))

    def _note_friend(self, friend: re.Match[bytes]) -> bytes:
        self.friends.update(friend[1].replace(b":", b" ").split()[-1:])
        qualifier, colons, _ = friend[1].rpartition(b"::")
        return qualifier + colons + b";"

    def _add_chain(self, token: bytes) -> None:
        first, *rest = parts = token.lstrip(b".").split(b"@")
        if first:
            (self.accessed if token.startswith(b".") else self.bare).add(first)
        self.qualified.update(zip(parts, rest, strict=False))
        self.qualifiers.update(parts[:-1])


def _tokens(code: bytes) -> set[bytes]:
    """Split into words and chains of words. `@` stands for `::`, and a dot also for `->`."""
    code = _AFTER_SCOPE.sub(b"::", code).replace(b"::", b"@")
    code = code.replace(b"...", b" ").replace(b"--", b" ").replace(b"->", b".").replace(b".", b" .")
    return set(code.translate(_NOT_IN_TOKEN).split())


_INLINE = re.compile(rb"inline\s+namespace\b([^{]*)")
_NESTED_INLINE = re.compile(rb"::\s*inline\s+(\w+)")
_REDIRECTION = re.compile(rb"namespace\b\s*(?:(\w+)\s*=)?([\w\s:]+);")


class Scopes:
    """It must learn of all namespaces and redirections before it is asked."""

    def __init__(self) -> None:
        self._namespaces: set[Path] = {()}
        #: Every word that names a namespace of the libraries, also as an alias.
        self.names: set[bytes] = set()
        #: The members of an inline namespace are also its parent's.
        self._inline = {b"inline"}
        #: The namespace that has a using-directive, or the alias, and then where that leads.
        #: None stands for any namespace.
        self._redirections: set[tuple[Path | None, Path]] = set()
        self._visible: dict[frozenset[bytes], frozenset[Path]] = {}
        self._behind: dict[bytes, frozenset[Path]] = {}
        self._associated: dict[Path, set[Path]] = {}

    def declare(self, namespace: Path) -> None:
        self._namespaces.add(namespace)
        self.names.update(namespace)

    def has(self, namespace: Path) -> bool:
        return namespace in self._namespaces

    def learn_from(self, code: bytes, namespace: Path | None) -> None:
        """Note the inline namespaces, using-directives and aliases of code in `namespace`."""
        if b"namespace" not in code:
            return
        self._inline |= words(b" ".join(_INLINE.findall(code) + _NESTED_INLINE.findall(code)))
        for alias, target in _REDIRECTION.findall(code):
            source = (*(namespace or ()), alias) if alias else namespace
            self._redirections.add((source, path_of(target)))
            self.names.update(source or ())

    def visible(self, given: Iterable[bytes]) -> frozenset[Path]:
        """The namespaces that a text sees if it has these words."""
        key = frozenset(self.names.intersection(given))
        if key not in self._visible:
            known, count = self._inline | key, 0
            while count != len(known):
                count = len(known)
                for source, target in self._redirections:
                    if known.issuperset(source or ()):
                        known.update(target)
            self._visible[key] = frozenset(filter(known.issuperset, self._namespaces))
        return self._visible[key]

    def behind(self, qualifier: bytes) -> frozenset[Path]:
        """The namespaces in which `qualifier::name` may find the name."""
        if not qualifier or qualifier in self._inline:
            return frozenset(self._namespaces)
        key = qualifier if qualifier in self.names else b""
        if key not in self._behind:
            ends, count = {qualifier}, 0
            while count != len(ends):
                count = len(ends)
                for source, target in self._redirections:
                    if source is None or self._ends_in(source, ends):
                        ends.update(target[-1:])
            self._behind[key] = frozenset(n for n in self._namespaces if self._ends_in(n, ends))
        return self._behind[key]

    def associated(self, namespace: Path) -> set[Path]:
        """The namespaces that argument-dependent lookup searches for a type of `namespace`."""
        if namespace not in self._associated:
            own = set(namespace) - self._inline
            same = {each for each in self._namespaces if set(each) - self._inline == own}
            self._associated[namespace] = same
        return self._associated[namespace]

    def _ends_in(self, namespace: Path, ends: set[bytes]) -> bool:
        for word in reversed(namespace):
            if word in ends:
                return True
            if word not in self._inline:
                break
        return False
