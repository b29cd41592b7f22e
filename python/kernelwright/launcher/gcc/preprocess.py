"""Preprocess a source with its real headers, then trim the text and give its files fixed names."""

from __future__ import annotations

import contextlib
import enum
import os
import re
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from kernelwright import process
from kernelwright.files import digest, sha256_of, write_atomically
from kernelwright.launcher.command_line import CommandLine, read_gcc
from kernelwright.launcher.compiler_identity import CannotSplit, Gcc
from kernelwright.launcher.gcc.host_warnings import OwnLines, own_lines
from kernelwright.launcher.prefix_map import PrefixMap, absolute, marker_path
from kernelwright.launcher.settings import Settings
from kernelwright.launcher.steps import Runner, StepFailed

if TYPE_CHECKING:
    from kernelwright.launcher.trim.trimmer import Trimmer

_ENTERED = re.compile(rb'\n# 1 "(.*)" 1')
_NAMED = re.compile(rb'\n# \d+ "(.*)"')
_READS_FILES = re.compile(rb'\.(?:incbin|include)(?:\s|\\t|"\s*")*\\"')
_RAW_STRING = re.compile(rb'R"([^\s()\\]{0,16})\(')
_MARKER_LINE = re.compile(rb'\n# \d+ "')
_UMBRELLA = re.compile(r"(.*)/(ATen/(?:(?:Native|NativeMeta)?Functions|(?:Method)?Operators)\.h)")
_OPERATOR_INCLUDE = re.compile(rb"^#include <(ATen/ops/\w+\.h)>$", re.MULTILINE)
_TOOLKIT_PARTS = ("include", "targets")


class Trim(enum.Enum):
    TIGHT = "trimmed"
    LOOSE = "loosely trimmed"
    NONE = "untrimmed"


class NotTrimmed(Exception):
    """Trimming would gain nothing, or could change the outcome. The text is the reason."""


class GccCall(NamedTuple):
    """A call of the host compiler, with its flags and its source but no -E, -c or -o."""

    program: list[str]
    line: CommandLine


class Preprocessed(NamedTuple):
    text: bytes
    messages: str
    #: The library files of which something is left. None if nothing was trimmed.
    live_files: set[str] | None


class Overlay(NamedTuple):
    """Copies of torch's umbrella headers that include fewer operators."""

    folder: Path
    #: The original of each copy.
    originals: dict[str, str]


class Preprocessor:
    """Serves all passes over one source, and gathers the files that they read."""

    def __init__(
        self,
        runner: Runner,
        names: PrefixMap,
        gcc: Gcc,
        env: process.Variables,
        toolkit: Sequence[str] = (),
    ) -> None:
        """`toolkit` are the folders that hold nvcc's headers and nothing else."""
        self.files_read: set[str] = set()
        #: Whether any pass had library text, without which every level of trimming is the same.
        self.met_library = False
        self._runner, self._names, self._env = runner, names, env
        self._libraries = _all_spellings(runner.settings.libraries)
        self._system_folders = _all_spellings([f"{each}/" for each in (*gcc.own_folders, *toolkit)])
        self._wrapper_flags = read_gcc(gcc.added or [])
        self._fixed_system = (*map(names.fixed, self._system_folders), "/usr/include/")
        self._foreign = (*map(names.fixed, self._libraries), *self._fixed_system, "<")
        self._trimmer: Trimmer | None = None
        self._passes_left = 0
        self._host_pass: GccCall | None = None
        self._one_at_a_time = threading.Lock()

    def expect_passes(self, count: int) -> None:
        """Say how many passes will follow.

        They share the trimmer's work, which takes over 100 MB and is freed after the last.
        """
        self._passes_left = count

    def run(
        self, call: GccCall, trim: Trim, arch: str = "", overlay: Overlay | None = None
    ) -> Preprocessed:
        """Preprocess and trim the source, for the host or for one `arch`."""
        program, line = call
        if not arch:
            self._host_pass = call
        moved = overlay.originals if overlay else {}
        first = [f"-I{overlay.folder}"] if overlay else []
        text, messages, files = self._expand([*program, *first, *line.words], arch)
        files.update(line.inputs)
        self.files_read |= {absolute(moved.get(file, file)) for file in files}
        live_files = None
        if trim is not Trim.NONE and any(file.startswith(self._libraries) for file in files):
            self.met_library = True
            text, live_files = self._trimmed(text, line, trim, arch, moved)
            _return_free_memory()
        return Preprocessed(self._names.fixed_markers(text, moved), messages, live_files)

    def whole_text(self) -> bytes:
        """Run the host's pass again, and return its text untrimmed."""
        assert self._host_pass is not None
        return self.run(self._host_pass, Trim.NONE).text

    def run_generated(self, call: GccCall, folder: Path) -> bytes:
        """Preprocess the host code that nvcc's front end wrote into `folder`."""
        mapped = f"-fmacro-prefix-map={folder}/=/build/"
        text, _, files = self._expand([*call.program, *call.line.words, mapped], "")
        # nvcc's own line markers name them without a folder.
        own = {
            spelling: f"/build/{file.name}"
            for file in folder.iterdir()
            for spelling in (str(file), file.name)
        }
        self.files_read |= {absolute(file) for file in files if file not in own}
        return self._names.fixed_markers(text, own)

    def own_lines(self, text: bytes) -> OwnLines:
        """The lines of a pass's text that come from the user's files, by their real paths."""
        found = own_lines(text, self._foreign)
        return {self._names.real(path): lines for path, lines in found.items()}

    def own_files_digest(self, text: bytes) -> str:
        """Covers the names and the content of the user's files that a pass's text comes from."""
        named = sorted({marker_path(name) for name in set(_NAMED.findall(text))})
        own = [name for name in named if not self.is_foreign(name)]
        paths = filter(os.path.isfile, map(self._names.real, own))
        return digest(*own, *map(sha256_of, paths))

    def is_system(self, fixed_name: str) -> bool:
        """Whether a file is one of the compilers' or the C library's own headers."""
        return fixed_name.startswith(self._fixed_system)

    def is_foreign(self, fixed_name: str) -> bool:
        """Whether a file belongs to a library or to the system, and not to the user."""
        return fixed_name.startswith(self._foreign)

    def overlay_for(self, live_files: set[str], folder: Path) -> Overlay | None:
        """Write umbrella headers that include only the operators which the host pass used.

        Device passes read these instead. The operator headers only declare host functions, and
        reading them is most of the preprocessor's work.
        """
        originals = {}
        for found in filter(None, map(_UMBRELLA.fullmatch, sorted(self.files_read))):
            if found[0].startswith(self._libraries):
                content = _with_live_operators(Path(found[0]), found[1], live_files)
                write_atomically(folder / found[2], content)
                originals[str(folder / found[2])] = found[0]
        return Overlay(folder, originals) if originals else None

    def _expand(self, command: list[str], arch: str) -> tuple[bytes, str, set[str]]:
        """Run the preprocessor, and return its text, its messages and the headers it read."""
        with self._runner.scratch() as folder:
            options = ["-E", "-fno-working-directory", *self._names.prefix_flags()]
            command = [*command, *options, "-o", str(folder / "text")]
            messages = self._runner.run("preprocess", arch, command, self._env, input_bytes=0)
            text = (folder / "text").read_bytes()
        # The assembler is asked as well, but sccache would store its result before we could.
        if _READS_FILES.search(text):
            raise CannotSplit("its assembly code reads other files")
        if any(map(_MARKER_LINE.search, multiline_raw_strings(text))):
            raise CannotSplit("a raw string holds a line that looks like a line marker")
        return text, messages, {marker_path(name) for name in set(_ENTERED.findall(text))}

    def _trimmed(
        self, text: bytes, line: CommandLine, trim: Trim, arch: str, moved: dict[str, str]
    ) -> tuple[bytes, set[str]]:
        from kernelwright.launcher.trim.interference import Interference, refuse_intruding_macros
        from kernelwright.launcher.trim.statements import NotUnderstood
        from kernelwright.launcher.trim.trimmer import Trimmer

        for copy, original in moved.items():
            text = text.replace(b'"%s"' % os.fsencode(copy), b'"%s"' % os.fsencode(original))
        with self._one_at_a_time, self._runner.working("trim", arch):
            vendors = (*self._system_folders, *_vendor_folders(self._runner.settings))
            if self._trimmer is None:
                store = self._runner.store
                self._trimmer = Trimmer(self._libraries, self._system_folders, store, vendors)
            try:
                if not arch:
                    given = line.plus(self._wrapper_flags).values("-D")
                    refuse_intruding_macros(text, given, self._libraries, vendors)
                return self._trimmer.trim(text, loose=trim is Trim.LOOSE, for_device=bool(arch))
            except Interference as reason:
                raise NotTrimmed(self._names.fixed(str(reason))) from None
            except (NotUnderstood, RecursionError) as error:
                raise StepFailed(f"error: the headers were not understood: {error}") from None
            finally:
                self._passes_left -= 1
                if self._passes_left <= 0:
                    self._trimmer = None


def multiline_raw_strings(text: bytes) -> Iterator[bytes]:
    """The content of each raw string that spans lines.

    To be safe, whatever looks like the start of a raw string is taken for one.
    """
    for start in _RAW_STRING.finditer(text):
        end = text.find(b')%s"' % start[1], start.end())
        if end >= 0 and b"\n" in (content := text[start.end() : end]):
            yield content


def _vendor_folders(settings: Settings) -> tuple[str, ...]:
    """Return the folders of the system's and NVIDIA's headers, whose macros libraries expect."""
    folders = ["/usr/include/"]
    toolkits = [settings.cuda_home, os.path.dirname(os.path.dirname(settings.nvcc))]
    for root in filter(None, [*toolkits, settings.roots.get("cuda")]):
        # nvcc names its own headers by way of its bin folder.
        folders += [f"{root}/{way}{name}/" for way in ("", "bin/../") for name in _TOOLKIT_PARTS]
    if site := settings.roots.get("site-packages"):
        folders.append(f"{site}/nvidia/")
    return _all_spellings(folders)


def _return_free_memory() -> None:
    """Hand freed memory back, which glibc would keep while the launcher waits for compilers."""
    import ctypes

    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def _with_live_operators(umbrella: Path, include_dir: str, live_files: set[str]) -> bytes:
    def if_live(found: re.Match[bytes]) -> bytes:
        return found[0] if f"{include_dir}/{found[1].decode()}" in live_files else b""

    return _OPERATOR_INCLUDE.sub(if_live, umbrella.read_bytes())


def _all_spellings(starts: Sequence[str]) -> tuple[str, ...]:
    """These starts of paths, also with their links followed, as GCC names system headers so."""
    real = [os.path.join(os.path.realpath(os.path.dirname(s)), os.path.basename(s)) for s in starts]
    return tuple(dict.fromkeys([*starts, *real]))
