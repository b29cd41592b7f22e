"""The library declarations of one translation unit, indexed by name."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from kernelwright.launcher.trim import statements
from kernelwright.launcher.trim.declaration import Kind, Shape
from kernelwright.launcher.trim.lexing import code_only, words
from kernelwright.launcher.trim.lookup import Scopes
from kernelwright.launcher.trim.splitting import Piece, Stretch
from kernelwright.launcher.trim.statements import NotUnderstood, Path

#: Name lookup finds these kinds. The others belong to something else, or have no name.
NAMED_KINDS = (Kind.FUNCTION, Kind.CLASS, Kind.ALIAS, Kind.ENUM, Kind.VARIABLE, Kind.USING)


@dataclass(eq=False, slots=True)
class Declaration:
    """A piece at its place in the translation unit."""

    stretch: Stretch
    start: int
    end: int
    shape: Shape
    namespace: Path
    #: How the paths of its library start.
    library: bytes
    #: How many stretches stand before its own.
    position: int

    @property
    def text(self) -> bytes:
        return self.stretch.text[self.start : self.end]


class SymbolTable:
    def __init__(self) -> None:
        self.scopes = Scopes()
        #: The stretches in order. Those that are not trimmed have None for their declarations.
        self.contents: list[tuple[Stretch, list[Declaration] | None]] = []
        #: What lookup may find under each name.
        self.named: dict[bytes, list[Declaration]] = defaultdict(list)
        #: All other declarations.
        self.others: list[Declaration] = []
        #: Those that read as `T x(y);`, or are templates that may add an initialiser.
        self.suspects: list[Declaration] = []
        #: Those that may add an initialiser after all. They are kept whole.
        self.initialisers: set[Declaration] = set()
        #: The namespace within each block that is open, with the global one first.
        self._open: list[Path] = [()]

    @property
    def namespace(self) -> Path:
        """The namespace that is open after the stretches so far."""
        return self._open[-1]

    def add_whole(self, stretch: Stretch, code: bytes) -> None:
        self.scopes.learn_from(code, None)
        self.contents.append((stretch, None))

    def add_pieces(self, stretch: Stretch, pieces: Sequence[Piece], library: bytes) -> None:
        declarations, position = [], len(self.contents)
        for start, end, shape in pieces:
            declaration = Declaration(stretch, start, end, shape, self._open[-1], library, position)
            declarations.append(declaration)
            if shape.kind in NAMED_KINDS:
                for name in shape.names:
                    self.named[name].append(declaration)
            elif shape.kind is Kind.OPEN:
                self._enter(declaration)
            elif shape.kind is Kind.CLOSE:
                self._leave()
            else:
                self.others.append(declaration)
            if shape.kind is Kind.REDIRECTION:
                self.scopes.learn_from(code_only(declaration.text), self.namespace)
            if shape.registers or shape.deciding_types is not None:
                self.suspects.append(declaration)
        self.contents.append((stretch, declarations))

    def finish(self) -> None:
        """Call this after the last stretch."""
        if len(self._open) > 1:
            raise NotUnderstood("a namespace is never closed")
        self.initialisers = _may_initialise(self)

    def is_type(self, path: Path, user: Declaration) -> bool:
        """Whether a name in the head of `user` is a library's, and nothing but a type."""
        meanings = self.meanings(path, user)
        return bool(meanings) and all(_is_type(each, path[-1]) for each in meanings)

    def subjects_of(self, declaration: Declaration) -> list[list[Declaration]]:
        """What a member, a specialisation or an assertion is about. Without one, it is of no use.

        Each subject is given as all the declarations that its name may mean.
        """
        kind, _, about = declaration.shape[:3]
        if kind is Kind.ASSERTION:
            mentioned = words(code_only(declaration.text)) & self.named.keys()
            return [self.named[name] for name in mentioned]
        if kind is Kind.MEMBER:
            # Of `ns::Outer::Inner`, only `ns::Outer` is in the table.
            namespaces = list(itertools.takewhile(self.scopes.names.__contains__, about[0]))
            about = (about[0][: len(namespaces) + 1],) if len(namespaces) < len(about[0]) else ()
        subjects = []
        for number, path in enumerate(about):
            meanings = self.meanings(path, declaration)
            is_template = kind is Kind.SPECIALISATION and number == 0
            # An alias is no subject: the type behind it can be used without that name.
            is_class = all(each.shape.kind is Kind.CLASS for each in meanings)
            if meanings and (is_template or is_class):
                subjects.append(meanings)
        return subjects

    def meanings(self, path: Path, user: Declaration) -> list[Declaration]:
        """The declarations that a name in the head of `user` may mean, if those are all here."""
        *qualifiers, name = path
        if name not in self.named or not self.scopes.names.issuperset(qualifiers):
            return []
        within = self.scopes.visible([*user.namespace, *words(user.text.partition(b"{")[0])])
        if qualifiers:
            within &= self.scopes.behind(qualifiers[-1])
        found = [each for each in self.named[name] if each.namespace in within]
        own = [each for each in found if each.namespace == user.namespace]
        if own and not qualifiers and user.shape.kind is Kind.MEMBER:
            found = own  # the class of a member is found before its head opens any other scope
        imports = [each for each in found if each.shape.kind is Kind.USING]
        if not imports:
            return found
        # A using-declaration stands for its namesakes in the namespace that it names.
        sources = {statements.path_of(code_only(each.text))[-2] for each in imports}
        if b"std" in sources or not self.scopes.names.issuperset(sources):
            return []
        return [each for each in self.named[name] if each.shape.kind is not Kind.USING]

    def _enter(self, opening: Declaration) -> None:
        self._open.append(self.namespace + opening.shape.names)
        self.scopes.declare(self.namespace)
        if b"inline" in opening.text:
            self.scopes.learn_from(code_only(opening.text), ())

    def _leave(self) -> None:
        if len(self._open) == 1:
            raise NotUnderstood("a brace closes what another file opened")
        self._open.pop()


def _is_type(declaration: Declaration, name: bytes) -> bool:
    kind, names = declaration.shape[:2]
    return kind in (Kind.CLASS, Kind.ALIAS) or (kind is Kind.ENUM and name == names[0])


def _may_initialise(table: SymbolTable) -> set[Declaration]:
    """Find the declarations that may add an initialiser, though none is written there.

    `T x(y);` may define an object. And a template's static member is initialised as soon as any
    code uses it, even code that never runs: a class can register itself by deriving from one.
    """
    objects: set[Declaration] = set()
    templates: set[Declaration] = set()
    for suspect in table.suspects:
        if any(table.is_type(path, suspect) for path in suspect.shape.deciding_types or ()):
            continue
        (templates if suspect.shape.registers else objects).add(suspect)
    return objects | _with_all_users(templates, table)


def _with_all_users(templates: set[Declaration], table: SymbolTable) -> set[Declaration]:
    """Add every declaration from which a chain of names leads to one of the templates."""
    found, latest = set(templates), templates
    searched: set[bytes] = set()
    while latest:
        names = set().union(*map(_names_that_lead_to, latest)) - searched
        searched |= names
        latest = _users_of(names, table) - found
        found |= latest
    return found


def _names_that_lead_to(declaration: Declaration) -> set[bytes]:
    shape = declaration.shape
    if shape.kind is Kind.MEMBER:
        return {shape.about[0][-1]}
    if not shape.names and b"template" in words(declaration.text):
        raise NotUnderstood("a template that has no name may add an initialiser")
    return set(shape.names)


def _users_of(names: set[bytes], table: SymbolTable) -> set[Declaration]:
    users = set()
    for stretch, declarations in table.contents:
        if declarations and any(name in stretch.text for name in names):
            users |= {each for each in declarations if names & words(code_only(each.text))}
    return users
