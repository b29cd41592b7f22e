"""A C or C++ compile, as two steps: preprocess, then compile that text."""

from __future__ import annotations

import re
from typing import NamedTuple, Protocol

from kernelwright.compile.command_line import (
    DEPFILE_OPTIONS,
    FOLDER_OPTIONS,
    MACRO_OPTIONS,
    CommandLine,
)
from kernelwright.compile.identity import CannotSplit, Gcc, inspect_gcc
from kernelwright.compile.names import Names
from kernelwright.compile.preprocess import Preprocessor, Trim
from kernelwright.compile.steps import MESSAGES, Runner, Step

#: These read or write files that we don't see, or need the text from before preprocessing.
_NEEDS_WHOLE_COMMAND = re.compile(
    r"@|-$|-[ESPCHv]$|-CC$|-M[MG]?$|-Wp,(?!-D)|-Wa,-[aI]|-X(?!linker)|-###|--?save-temps|--?specs"
    r"|--coverage|-g(?:gdb)?3|-gsplit-dwarf|-d[A-Z]|-dump|-aux-info|-i(?:with)?prefix|-B|-flto"
    r"|-f(?:profile|auto-profile|branch-prob|test-coverage|module|plugin|dump|opt-info|stack-usage"
    r"|callgraph|record-gcc|directives-only|preprocessed|syntax-only|pch|input-charset"
    r"|keep-inline|keep-static|diagnostics-format|save-optimization)"
)


class Made(NamedTuple):
    object_code: bytes
    messages: str


class Recipe(Protocol):
    """A way to make one object in steps that can be cached."""

    gcc: Gcc
    #: All that decides the object, apart from the files that are read.
    description: dict[str, list[str]]
    #: The compilers' own files.
    programs: list[str]
    preprocessor: Preprocessor
    trims: tuple[Trim, ...]

    def make(self, trim: Trim) -> Made: ...


class HostRecipe:
    def __init__(self, program: list[str], line: CommandLine, runner: Runner, names: Names) -> None:
        self._program, self._runner = program, runner
        self._line = line.without(["-c", "-o", *DEPFILE_OPTIONS])
        refuse_odd_flags(self._line)
        is_c = line.inputs[0].endswith(".c") and program != runner.settings.cxx
        self._language = line.last("-x") or ("c" if is_c else "c++")
        if self._language not in ("c", "c++"):
            raise CannotSplit(f"its language is {self._language}")
        flags = self._line.without([""])
        self.gcc = inspect_gcc(program, flags, self._language, runner.store, runner.env)
        self.programs = self.gcc.programs
        self.description = {
            "compiler": [self.gcc.build],
            "flags": [self._language, *names.fixed_words(self._line)],
        }
        self.preprocessor = Preprocessor(runner, names, self.gcc.own_folders)
        # What fails when trimmed is left to the command itself, whose errors show their lines.
        self.trims: tuple[Trim, ...] = (
            (Trim.TIGHT, Trim.LOOSE) if self._language == "c++" else (Trim.NONE,)
        )

    def make(self, trim: Trim) -> Made:
        env = self._runner.env
        source = self.preprocessor.run(self._program, self._line, env, trim)
        step = compile_step(self._program, self._line, self.gcc, self._language, source.text)
        made = self._runner.cached(step, env)
        return Made(made["object.o"], source.messages + made[MESSAGES].decode(errors="replace"))


def compile_step(
    program: list[str], line: CommandLine, gcc: Gcc, language: str, text: bytes
) -> Step:
    flags = line.without(["", "-x", *FOLDER_OPTIONS, *MACRO_OPTIONS])
    kept = [
        word for word in flags.words if not word.startswith(("-ffile-prefix", "-fmacro-prefix"))
    ]
    name = "text.ii" if language == "c++" else "text.i"
    arguments = [*kept, "-c", name, "-o", "object.o"]
    return Step("compile", "", program, gcc.identity, arguments, {name: text}, ["object.o"])


def refuse_odd_flags(line: CommandLine) -> None:
    for argument in line:
        if _NEEDS_WHOLE_COMMAND.match(argument.name):
            raise CannotSplit(f"it has {argument.name}")
