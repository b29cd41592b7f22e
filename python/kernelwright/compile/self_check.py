"""Compile a source the plain way as well, and compare the code of the two objects.

Host code is compared without optimisation. That shows what the compiler made of the source: every
overload, conversion and initialiser. What GCC inlines also depends on the size of the whole unit.
"""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Callable, Iterator

from kernelwright import process
from kernelwright.compile.command_line import DEPFILE_OPTIONS, Argument, CommandLine
from kernelwright.compile.identity import find_program
from kernelwright.compile.listings import Functions, functions_in, kernels_in, linked_names_in
from kernelwright.compile.steps import Runner, StepFailed

Compile = Callable[[CommandLine], bytes]

_UNOPTIMISED = ("-O0", "-w", "-ffunction-sections", "-fdata-sections", "-ftoplevel-reorder")
_SHOWN_LINES, _SHOWN_FUNCTIONS = 12, 20


def check(
    shipped: bytes, line: CommandLine, is_nvcc: bool, fast: Compile, plain: Compile, runner: Runner
) -> str:
    """Returns what was compared. A difference fails the compile."""
    line = line.without(DEPFILE_OPTIONS)
    bare = _unoptimised(line, is_nvcc)
    reference = plain(bare)
    kernels = _kernels(shipped, runner)
    if kernels != _kernels(reference, runner):  # a source may test __OPTIMIZE__
        _compare(_kernels(plain(line), runner), kernels, "kernel")
    trimmed = fast(bare)
    functions = _functions(trimmed, runner)
    # GCC also emits the headers' unused static functions, and the inline ones that those call.
    matters = {*functions, *_linked_names(reference, runner), *_linked_names(trimmed, runner)}
    used = {name: body for name, body in _functions(reference, runner).items() if name in matters}
    _compare(used, functions, "function")
    return f"{len(kernels)} kernels and {len(functions)} host functions equal the plain compile's"


def _unoptimised(line: CommandLine, is_nvcc: bool) -> CommandLine:
    kept = CommandLine(each for each in line if not re.match(r"-O\w*$", each.name))
    if is_nvcc:
        return kept.plus([Argument.of("-Xcompiler", ",".join(_UNOPTIMISED))])
    return kept.plus(map(Argument.flag, _UNOPTIMISED))


def _kernels(code: bytes, runner: Runner) -> Functions:
    if b"nv_fatbin" not in code and b"nv_relfatbin" not in code:
        return {}
    return kernels_in(_dump("cuobjdump", ["-sass"], code, runner))


def _functions(code: bytes, runner: Runner) -> Functions:
    listing = _dump("objdump", ["-dr", "--no-show-raw-insn"], code, runner)
    has_constants = b".rodata\0" in code
    constants = _dump("objdump", ["-s", "-j", ".rodata"], code, runner) if has_constants else ""
    return functions_in(listing, constants)


def _linked_names(code: bytes, runner: Runner) -> set[str]:
    return linked_names_in(_dump("objdump", ["-t"], code, runner))


def _dump(tool: str, options: list[str], code: bytes, runner: Runner) -> str:
    beside = [os.path.dirname(each) for each in (runner.settings.nvcc, runner.settings.ccbin)]
    path = os.pathsep.join(filter(None, [*beside, runner.env.get("PATH")]))
    env = {**runner.env, "PATH": path, "LC_ALL": "C"}
    program = find_program(tool, env)
    if program is None:
        raise StepFailed(1, f"error: the self-check needs {tool}, which was not found.\n")
    with runner.scratch() as folder:
        (folder / "object.o").write_bytes(code)
        return process.capture([program, *options, "object.o"], env=env, cwd=folder).stdout


def _compare(plain: Functions, fast: Functions, kind: str) -> None:
    if differences := list(_differences(plain, fast, kind)):
        raise StepFailed(
            1,
            f"error: self-check: {len(differences)} of {len(plain)} {kind}s differ.\n"
            + "".join(differences[:_SHOWN_FUNCTIONS]),
        )


def _differences(plain: Functions, fast: Functions, kind: str) -> Iterator[str]:
    for name in sorted(plain.keys() ^ fast.keys()):
        yield f"  only the {'plain' if name in plain else 'fast'} compile has the {kind} {name}\n"
    for name in sorted(plain.keys() & fast.keys()):
        if plain[name] != fast[name]:
            lines = list(difflib.unified_diff(plain[name], fast[name], n=0, lineterm=""))[2:]
            yield f"  {name}:\n" + "".join(f"    {line}\n" for line in lines[:_SHOWN_LINES])
