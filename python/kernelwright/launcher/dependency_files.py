"""Read the lists of inputs that the compiler, assembler and linker write, and write our own."""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from kernelwright.launcher.command_line import CommandLine

#: One file name in a make rule. A backslash protects the space or hash that follows it.
_MAKE_WORD = re.compile(r"(?:\\[ \t#]|\\(?!\n)|[^\s\\])+")


def content_of(path: str) -> bytes:
    """The content of an input, or nothing if it is no readable file. A #line may name any path."""
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            return Path(path).read_bytes()
    return b""


def prerequisites_in(rule_file: Path) -> list[str]:
    """The files that a make rule from `gcc -MD` or `as --MD` depends on."""
    rule = os.fsdecode(rule_file.read_bytes())
    _, _, needed = rule.partition(": ")
    words = _MAKE_WORD.findall(needed)
    return [re.sub(r"\\([ \t#])", r"\1", word).replace("$$", "$") for word in words]


def linker_inputs_in(rule_file: Path) -> list[str]:
    """The files in the output of `ld --dependency-file`, which has one on each line.

    GNU ld writes names as they are, and lld escapes them as make does.
    """
    first_rule = os.fsdecode(rule_file.read_bytes()).partition("\n\n")[0]
    names = [line.removesuffix(" \\").strip() for line in first_rule.splitlines()[1:]]
    return [name if os.path.exists(name) else re.sub(r"\\([ #])", r"\1", name) for name in names]


def write_depfile(line: CommandLine, files: Iterable[str]) -> None:
    """Write the dependency file that the command asks for, if it asks for one."""
    if not line.has("-MD", "-MMD"):
        return
    targets = line.values("-MT") + [_for_make(each) for each in line.values("-MQ")]
    needed = [_for_make(file) for file in files]
    rules = [" \\\n ".join([f"{' '.join(targets) or _for_make(line.output)}:", *needed])]
    if line.has("-MP"):
        rules += [f"{file}:" for file in needed]
    place = line.last("-MF") or os.path.splitext(line.output)[0] + ".d"
    Path(place).write_bytes(os.fsencode("\n".join(rules) + "\n"))


def _for_make(path: str) -> str:
    return re.sub(r"([ #])", r"\\\1", path).replace("$", "$$")
