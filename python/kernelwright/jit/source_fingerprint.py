"""Which files a kernel is made from, and their fingerprint. No compiler is asked.

Every #include is followed, also in comments and branches not taken: looking for too much only
costs a rare miss. Headers of torch, the toolkit and the system are left to `library_cache`.
"""

from __future__ import annotations

import hashlib
import os
import time

from kernelwright.errors import InputError
from kernelwright.jit import machine
from kernelwright.jit.kernel import SOURCE_SUFFIXES, Kernel
from kernelwright.stamps import UNSETTLED, stamp_of, stamps_as_read

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Sequence

_HEADER_SUFFIXES = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inl", ".inc", ".ipp", ".tpp")
_FOLDER_FLAGS = ("-I", "-isystem", "-iquote", "-idirafter", "--include-path", "--system-include")
_FILE_FLAGS = ("-include", "-imacros", "--pre-include")
_FILES_WORTH_A_NOTE = 40


def digest_of(value: object) -> str:
    """Return a stable hash of a string, bytes, a number, None, or nested lists of them."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()


def fingerprint(spec: Kernel) -> str:
    """Return a hash of the declaration and its files' content, but not their place or age."""
    scan = Scan(spec)
    key = "sources-" + digest_of([scan.recipe, spec.root, scan.folders, scan.starts])
    known, *watched = (machine.recall(key) or "").split("\0")
    paths, stamps = watched[::2], watched[1::2]
    if known and [str(stamp_of(path)) for path in paths] == stamps:
        return known
    started_ns, found = time.time_ns(), scan.run()
    if len(scan.files) > _FILES_WORTH_A_NOTE:
        read = stamps_as_read([*scan.files, *scan.places], started_ns)
        if UNSETTLED not in read.values():
            machine.remember(key, "\0".join([found, *(f"{path}\0{read[path]}" for path in read)]))
    return found


class Scan:
    """Reads a kernel's sources, and every file of the project that they may include."""

    def __init__(self, spec: Kernel) -> None:
        self._spec = spec
        flags = [part for flag in (*spec.cxx_flags, *spec.nvcc_flags) for part in _parts(flag)]
        named = [*spec.include_dirs, *_values(flags, _FOLDER_FLAGS)]
        self.folders = list(dict.fromkeys(os.path.join(spec.root, each) for each in named))
        self.starts = [*spec.expand(spec.patterns), *spec.dependencies()]
        self._forced = _values(flags, _FILE_FLAGS)
        self._linked = _link_inputs(spec)
        self.starts += [path for path in self._linked if os.path.isfile(path)]
        self.recipe = [
            [spec.name, spec.binding, spec.uses_torch, spec.cuda, spec.stable_abi, spec.archs],
            [sorted(spec.macros.items()), spec.cxx_flags, spec.nvcc_flags, spec.link_flags],
            [sorted(spec.texts.items()), sorted(spec.source_archs.items())],
        ]
        #: The digest of each file that was read.
        self.files: dict[str, str] = {}
        #: Folders in which a new file could change the result.
        self.places: set[str] = set()
        self._unread: list[tuple[str, str, bytes]] = []
        self._edges: set[tuple[str, str, str]] = set()
        self._walked: set[str] = set()

    def run(self) -> str:
        """Read all the files, and return the fingerprint."""
        root = self._spec.root
        starts = [(os.path.basename(path), self._read(path)) for path in self.starts]
        for name, text in self._spec.texts.items():
            self._unread.append((name, "", text.encode("utf-8", "surrogateescape")))
        for spelling in self._forced:
            self._follow("", spelling, [root, *self.folders])
        while self._unread:
            asker, beside, content = self._unread.pop()
            for spelling, is_quoted in _includes(content):
                folders = [beside, *self.folders] if is_quoted and beside else self.folders
                if spelling:
                    self._follow(asker, spelling, folders)
                else:
                    self._take_all(asker, folders)
        return digest_of([self.recipe, starts, sorted(self._edges)])

    def _follow(self, asker: str, spelling: str, folders: Sequence[str]) -> None:
        """Read every file that an #include could mean, as flags can change which one wins."""
        paths = [os.path.join(folder, spelling) for folder in folders or [""]]
        paths = paths if folders or os.path.isabs(spelling) else []
        self.places.update(map(os.path.dirname, paths))
        found = dict.fromkeys(self._read(path) for path in paths if os.path.isfile(path))
        if found:
            self._edges.add((asker, spelling, " ".join(found)))

    def _take_all(self, asker: str, folders: Sequence[str]) -> None:
        """Read every header in the folders, for an #include whose name comes from a macro."""
        for folder in folders:
            if os.path.normpath(folder) in self._walked:
                continue
            self._walked.add(os.path.normpath(folder))
            for parent, inner, names in os.walk(folder):
                inner[:] = [each for each in inner if _may_hold_headers(parent, each)]
                self.places.add(parent)
                for path in (os.path.join(parent, each) for each in names):
                    if path.endswith(SOURCE_SUFFIXES + _HEADER_SUFFIXES) and os.path.isfile(path):
                        self._edges.add(("", os.path.relpath(path, folder), self._read(path)))

    def _read(self, path: str) -> str:
        name = os.path.normpath(path)
        if name not in self.files:
            try:
                with open(path, "rb", buffering=0) as file:
                    content = file.readall()
            except OSError as error:
                raise InputError(f"{path} can't be read: {error.strerror}.") from None
            self.files[name] = hashlib.sha256(content).hexdigest()
            if path not in self._linked:
                self._unread.append((self.files[name], os.path.dirname(path), content))
        return self.files[name]


def _includes(content: bytes) -> Iterator[tuple[str, bool]]:
    """Yield each included name, and whether it is in quotes. A macro yields an empty name."""
    at = content.find(b"include")
    while at >= 0:
        before = content[content.rfind(b"\n", 0, at) + 1 : at].strip()
        rest = content[at + 7 : at + 1000].replace(b"\\\r\n", b"").replace(b"\\\n", b"")
        rest = rest.partition(b"\n")[0].removeprefix(b"_next")
        tight = rest.lstrip(b" \t(")
        if before.endswith((b"#", b"__has_")) and (end := {b'"': b'"', b"<": b">"}.get(tight[:1])):
            if name := tight[1:].partition(end)[0].replace(b"\0", b""):
                yield os.fsdecode(name), end == b'"'
        elif before == b"#" and rest[:1].isspace():
            yield "", True
        at = content.find(b"include", at + 7)


def _parts(flag: str) -> list[str]:
    """Split a flag into those that it stands for, as nvcc takes lists and passes flags on."""
    return flag.removeprefix("-Xcompiler=").removeprefix("--compiler-options=").split(",")


def _values(flags: list[str], options: tuple[str, ...]) -> list[str]:
    return [
        flag[len(option) :].removeprefix("=") or following
        for flag, following in zip(flags, [*flags[1:], ""], strict=False)
        for option in options
        if flag.startswith(option)
    ]


def _link_inputs(spec: Kernel) -> list[str]:
    """Return the objects and archives that the link flags may name."""
    flags = [part for flag in spec.link_flags for part in flag.removeprefix("-Wl,").split(",")]
    names = [flag for flag in flags if flag.endswith((".o", ".a")) and flag[0] != "-"]
    files = [n[1:] if n.startswith(":") else f"lib{n}.a" for n in _values(flags, ("-l",))]
    names += [os.path.join(folder, file) for folder in _values(flags, ("-L",)) for file in files]
    return [os.path.join(spec.root, name) for name in names]


def _may_hold_headers(parent: str, name: str) -> bool:
    is_venv = os.path.exists(os.path.join(parent, name, "pyvenv.cfg"))
    return not (name.startswith(".") or name in ("build", "dist", "__pycache__") or is_venv)
