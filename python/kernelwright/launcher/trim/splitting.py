"""Cut preprocessed text where the file changes, and a library's stretches into pieces."""

import hashlib
import itertools
import marshal
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kernelwright.files import digest
from kernelwright.launcher.cache.store import Store
from kernelwright.launcher.compiler_identity import own_digest
from kernelwright.launcher.trim.declaration import ROOT, Kind, Shape, shape_of
from kernelwright.launcher.trim.lexing import PRAGMA, code_only, undecorated
from kernelwright.launcher.trim.statements import end_of_declaration, head_at, path_of

_FILE_CHANGE = re.compile(rb'\n# (\d+) "(.*)" [12]((?: \d)*)(?=\n)')
#: All of torch has about 6,000. Other macros give other text, and so more of them.
_MOST_STRETCHES = 30_000
_KINDS = {kind.value: kind for kind in Kind}


class Stretch(NamedTuple):
    """The text between two changes of file. The text before the first has no `file`."""

    line: int
    file: bytes
    #: The marker's flags that call the file a system header.
    flags: bytes
    text: bytes


def stretches_of(text: bytes) -> Iterator[Stretch]:
    opening, *rest = _FILE_CHANGE.split(text)
    yield Stretch(0, b"", b"", opening)
    fields = iter(rest)
    for line, file, flags, content in zip(fields, fields, fields, fields, strict=True):
        if content and not content.isspace():
            yield Stretch(int(line), file, flags, content)


BLOCK = re.compile(rb'(?:inline\s+)?namespace\b([^=]*)|extern\s*"\s*')
_PRAGMA_FOR_NEXT = re.compile(rb"#pragma\s+(?:nv_exec_check_disable|hd_warning_disable|omp)\b")
_PRAGMA_WITH_NAMES = re.compile(rb"#pragma\s+(?:weak|redefine_extname)\b")
#: These concern only the statement that follows, or only warnings.
_LOCAL_PRAGMA = re.compile(
    rb"#pragma\s+(?:unroll|nounroll|omp\s+(?!declare|threadprivate)\w+|nv_exec_check_disable|hd_warning_disable|(?:nv_)?diag\w*"
    rb"|(?:GCC|clang)\s+(?:diagnostic|unroll|ivdep|loop))\b"
)


class Piece(NamedTuple):
    """A part of a stretch, by its offsets. The names of an OPEN are the namespaces it enters."""

    start: int
    end: int
    shape: Shape


def split(text: bytes) -> list[Piece]:
    code = code_only(text)
    has_pragmas = b"#pragma" in text
    pieces: list[Piece] = []
    done = 0
    while True:
        found = head_at(code, done)
        start = found.start(1)
        for pragma in PRAGMA.finditer(text, done, start) if has_pragmas else ():
            if _PRAGMA_FOR_NEXT.match(pragma[0]):
                start = pragma.start()
                break
            shape = ROOT if _PRAGMA_WITH_NAMES.match(pragma[0]) else Shape(Kind.PRAGMA)
            pieces.append(Piece(*pragma.span(), shape))
        if found.start(1) == len(code):
            return pieces
        done, shape = _next_piece(code, found)
        if has_pragmas and _has_lasting_pragma(text[start:done]):
            shape = ROOT if shape.kind not in (Kind.OPEN, Kind.CLOSE) else shape
        if shape.kind is not Kind.ROOT or found[1]:
            pieces.append(Piece(start, done, shape))


def _next_piece(code: bytes, found: re.Match[bytes]) -> tuple[int, Shape]:
    """The end and the shape of the piece whose head was found."""
    head, head_end = found[1], found.end()
    stop = code[head_end : head_end + 1]
    if stop == b"}" and not head:
        return head_end + 1, Shape(Kind.CLOSE)
    if stop == b"{" and (block := BLOCK.fullmatch(head)):
        return head_end + 1, Shape(Kind.OPEN, path_of(undecorated(block[1] or b"")))
    end = end_of_declaration(code, head, head_end)
    return end, shape_of(code[found.start(1) : end], head)


def _has_lasting_pragma(text: bytes) -> bool:
    """Whether a pragma within a declaration may also affect those after it."""
    pragmas = PRAGMA.findall(text)
    joined = b" ".join(pragmas)
    is_balanced = joined.count(b"push") == joined.count(b"pop")
    return not is_balanced or not all(map(_LOCAL_PRAGMA.match, pragmas))


class SplitMemory:
    """Remembers how stretches were split, for later passes and, with a store, later processes.

    It finds pieces by the hash of their text, so it can never serve those of another text.
    """

    def __init__(self, store: Store | None, libraries: Sequence[str]) -> None:
        self._store = store
        self._pieces: dict[bytes, list[Piece]] = {}
        self._stored: dict[bytes, bytes] = {}
        if store is not None:
            self._key = digest("split stretches", str(marshal.version), own_digest(), *libraries)
            if entry := store.get(self._key):
                self._stored = marshal.loads(entry["stretches"])

    def split(self, text: bytes) -> list[Piece]:
        key = hashlib.sha256(text).digest()
        if key not in self._pieces:
            self._pieces[key] = _unpack(self._stored[key]) if key in self._stored else split(text)
        return self._pieces[key]

    def save(self) -> None:
        """Add what is new to the store. Of two processes that do so at once, the last one wins."""
        if self._store is None or self._pieces.keys() <= self._stored.keys():
            return
        used = {key: self._stored.get(key) or _pack(each) for key, each in self._pieces.items()}
        self._stored = dict(itertools.islice((used | self._stored).items(), _MOST_STRETCHES))
        self._store.put(self._key, {"stretches": marshal.dumps(self._stored)})


def _pack(pieces: list[Piece]) -> bytes:
    rows = [(start, end, shape.kind.value, *shape[1:]) for start, end, shape in pieces]
    return marshal.dumps(rows)


def _unpack(packed: bytes) -> list[Piece]:
    rows = marshal.loads(packed)
    return [Piece(start, end, Shape(_KINDS[kind], *rest)) for start, end, kind, *rest in rows]
