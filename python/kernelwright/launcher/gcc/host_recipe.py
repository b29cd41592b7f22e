"""A C or C++ compile: from trimmed text where that gains something, else from its own file."""

import os
import re
import time
from typing import NamedTuple, Protocol

from kernelwright import process
from kernelwright.files import digest, sha256_of
from kernelwright.launcher.cache.compile_inputs import were_untouched
from kernelwright.launcher.command_line import (
    DEPFILE_OPTIONS,
    FOLDER_OPTIONS,
    MACRO_OPTIONS,
    CommandLine,
    read_gcc,
)
from kernelwright.launcher.compiler_identity import CannotSplit, Gcc, inspect_gcc
from kernelwright.launcher.dependency_files import prerequisites_in
from kernelwright.launcher.gcc import host_warnings
from kernelwright.launcher.gcc.preprocess import GccCall, NotTrimmed, Preprocessor, Trim
from kernelwright.launcher.prefix_map import UNLINKING_FLAG, PrefixMap, absolute
from kernelwright.launcher.steps import ASSEMBLER_INPUTS, MESSAGES, Runner, Step

#: These read or write files that we don't see, or need the text from before preprocessing.
_NEEDS_WHOLE_COMMAND = re.compile(
    r"@|-$|-[ESPCHv]$|-CC$|-M[MG]?$|-Wp,(?!-D)|-Wa,(?:-[aI]|--MD|.*@)|-X(?!linker)|-###"
    r"|--?save-temps|--?specs"
    r"|--coverage|-g(?:gdb)?3|-gsplit-dwarf|-d[A-Z]|-dump|-aux-info|-i(?:with)?prefix|-B|-flto"
    r"|-f(?:profile|auto-profile|branch-prob|test-coverage|module|plugin|dump|opt-info|stack-usage"
    r"|callgraph|record-gcc|directives-only|preprocessed|syntax-only|pch|input-charset"
    r"|keep-inline|keep-static|diagnostics-format|save-optimization)"
)


class Made(NamedTuple):
    object_code: bytes
    messages: str
    #: Whether the compiler read the source itself, so that there is nothing to check.
    is_plain: bool = False


class Recipe(Protocol):
    """A way to make one object so that it can be cached."""

    gcc: Gcc
    #: All that decides the object, apart from the files that are read.
    description: dict[str, list[str]]
    #: The compilers' own files.
    programs: list[str]
    preprocessor: Preprocessor
    #: The levels to try, in order. The last one's errors are those of the plain compile.
    trims: tuple[Trim, ...]
    #: Whether its last level is the command itself, which any source can take.
    reads_own_file: bool
    #: Files that the assembler embedded, and the places where it may have looked for them.
    embedded: set[str]

    def make(self, trim: Trim) -> Made: ...


class HostRecipe:
    """Makes the object of a C or C++ source with GCC."""

    reads_own_file = True

    def __init__(
        self, program: list[str], line: CommandLine, runner: Runner, names: PrefixMap
    ) -> None:
        self._program, self._runner, self._names = program, runner, names
        self._line = line.without(["-c", "-o", *DEPFILE_OPTIONS])
        refuse_odd_flags(self._line)
        is_c = line.inputs[0].endswith(".c") and program != runner.settings.cxx
        language = line.last("-x") or ("c" if is_c else "c++")
        if language not in ("c", "c++"):
            raise CannotSplit(f"its language is {language}")
        self.gcc = inspect_gcc(program, self._line, language, runner.store, runner.env)
        refuse_odd_flags(read_gcc(self.gcc.added or []))
        self.programs = self.gcc.programs
        self.description = {
            "compiler": [self.gcc.build],
            "flags": [language, *names.fixed_words(self._line)],
        }
        self.preprocessor = Preprocessor(runner, names, self.gcc, runner.env)
        self.embedded: set[str] = set()
        self._untrimmed_text, self._started_ns = b"", time.time_ns()
        # In C, `#pragma GCC target` defines macros, which the preprocessor alone never learns.
        # A wrapper that changes the command may treat preprocessed text otherwise than the source.
        is_strict = host_warnings.may_fail_in_unused_code(self._line.words)
        may_trim = language == "c++" and self.gcc.added is None and not is_strict
        self.trims = tuple(Trim) if may_trim else (Trim.NONE,)

    def make(self, trim: Trim) -> Made:
        """Compile at this level of trimming. Raises NotTrimmed if the source itself is better."""
        if trim is Trim.NONE:
            return self._from_own_file()
        call, names = GccCall(self._program, self._line), self._names
        source = self.preprocessor.run(call, trim)
        if not self.preprocessor.met_library:
            self._untrimmed_text = source.text
            raise NotTrimmed("")
        lines = self.preprocessor.own_lines(source.text)
        if host_warnings.may_lose_layout_warning(lines, self._line.words):
            raise NotTrimmed("an `if` or a loop may draw a warning about its layout")
        step = compile_step(call, self.gcc, source.text, names, self._runner.env)
        made = self._runner.cached(step)
        messages = names.real(made[MESSAGES].decode(errors="replace"))
        if host_warnings.points_elsewhere(messages, lines):
            raise NotTrimmed("a warning is about a line that the preprocessor changed")
        return Made(made["object.o"], source.messages + messages)

    def _from_own_file(self) -> Made:
        """Compile the source itself, or take the object that its text and files gave before."""
        if not self._untrimmed_text or self._line.has_debug_info:
            return self._run_as_given()
        files = set(self.preprocessor.files_read)
        flags = self._line.without(["", *FOLDER_OPTIONS]).words
        contents = sorted(map(sha256_of, files))
        key = digest("own file", self.gcc.identity, self._untrimmed_text, *flags, *contents)
        if known := self._runner.recall(key):
            return Made(known["object"], known[MESSAGES].decode(), is_plain=True)
        made = self._run_as_given()
        real = {os.path.realpath(each) for each in files}
        read_more = not real.issuperset(map(os.path.realpath, self.preprocessor.files_read))
        if not (read_more or self.embedded) and were_untouched(files, self._started_ns):
            messages = self._names.fixed(made.messages).encode(errors="replace")
            self._runner.keep(key, {"object": made.object_code, MESSAGES: messages})
        return made

    def _run_as_given(self) -> Made:
        """Run the command as it was given, and ask the compiler and assembler what they read."""
        with self._runner.scratch() as folder:
            headers, embedded = folder / "headers.d", folder / ASSEMBLER_INPUTS
            maps = self._names.prefix_flags("-ffile-prefix-map")  # It covers debug information.
            command = [*self._program, *self._line.words, *maps]
            command += ["-MD", "-MF", str(headers), "-MT", "object", "-fpch-deps"]
            command += ["-Xassembler", f"--MD={embedded}", "-c", "-o", str(folder / "object.o")]
            messages = self._runner.run("compile", "", command, self._runner.env)
            self.preprocessor.files_read.update(map(absolute, prerequisites_in(headers)))
            # The assembler also lists its own input, which is gone, and the source's name.
            source_name = os.path.basename(self._line.inputs[0])
            for name in prerequisites_in(embedded):
                if name != source_name and os.path.isfile(name):
                    self.embedded |= self._places_of(name)
            return Made((folder / "object.o").read_bytes(), messages, is_plain=True)

    def _places_of(self, embedded: str) -> set[str]:
        """The file, and those that would be taken in its stead if they came to exist."""
        folders = [".", *self._line.values("-I")]
        spellings = {embedded.removeprefix(f"{folder}/") for folder in folders}
        return {absolute(os.path.join(folder, name)) for folder in folders for name in spellings}


def compile_step(
    call: GccCall, gcc: Gcc, text: bytes, names: PrefixMap, env: process.Variables
) -> Step:
    """The step that turns preprocessed C++ into an object."""
    flags = call.line.without(["", "-x", *FOLDER_OPTIONS, *MACRO_OPTIONS]).words
    kept = [word for word in flags if not word.startswith(("-ffile-prefix", "-fmacro-prefix"))]
    arguments = [*kept, UNLINKING_FLAG, "-c", "text.ii", "-o", "object.o"]
    inputs, outputs = {"text.ii": names.linked_markers(text)}, ["object.o"]
    return Step(
        "compile", "", call.program, gcc.identity, arguments, env, inputs, outputs, names.links
    )


def refuse_odd_flags(line: CommandLine) -> None:
    """Raise CannotSplit for a flag with which GCC has to see the whole command."""
    for argument in line:
        if _NEEDS_WHOLE_COMMAND.match(argument.name):
            raise CannotSplit(f"it has {argument.name}")
