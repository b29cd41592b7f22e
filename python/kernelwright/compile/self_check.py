"""Compile a source the plain way as well, and compare the two objects' code."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from kernelwright import process
from kernelwright.compile.identity import find_program
from kernelwright.compile.steps import Runner, StepFailed

#: nvcc's module id, which stands in the names of private symbols, with the length before them.
_MODULE_ID = re.compile(
    r"(?:\d*_GLOBAL__N_|\d*_INTERNAL|(?<=\d_))_[0-9a-f]{8}_\d+_\w+?_cu_[0-9a-f]{8}(?:_\d+(?=[\d_]))?"
)
_ARCH = re.compile(r"^\s*code for (sm_\w+)")
_KERNEL = re.compile(r"^\s*Function : (\S+)")
_FUNCTION = re.compile(r"^[0-9a-f]* ?<(.+)>:$")
_INSTRUCTION = re.compile(r"^\s+(?:[0-9a-f]+:)?\s*(.*)")
#: What depends on where things lie in the object, and not on what the code does.
_LAYOUT = re.compile(
    r"\s*#.*|(?<=\.LC)\d+|(?<=\.)\d+\b|(?<=\.(?:bss))[+-]0x\w+|(?:(?<=\.text)|(?<=\.data)|(?<=\.rodata)|(?<=\.local)|(?<=\.ro)|(?<=\.unlikely))[+-]0x\w+"
)
_SHOWN_LINES = 12

Functions = dict[str, list[str]]


def check(fast_object: bytes, compile_plainly: Callable[[Path], None], runner: Runner) -> str:
    """Returns what was compared. A difference fails the compile."""
    with runner.scratch() as folder:
        fast, plain = folder / "fast.o", folder / "plain.o"
        fast.write_bytes(fast_object)
        compile_plainly(plain)
        kernels = _compare(_kernels(plain, runner), _kernels(fast, runner), "kernel")
        functions = _compare(_functions(plain, runner), _functions(fast, runner), "function")
    return f"{kernels} kernels and {functions} host functions equal the plain compile's"


def kernels_in(listing: str) -> Functions:
    """From `cuobjdump -sass`, by arch and name."""
    kernels: Functions = {}
    arch = ""
    body: list[str] = []
    for line in _MODULE_ID.sub("_PRIVATE", listing).splitlines():
        if found := _ARCH.match(line):
            arch, body = found[1], []
        elif found := _KERNEL.match(line):
            body = kernels.setdefault(f"{found[1]} for {arch}", [])
        elif line.lstrip().startswith("/*"):
            body.append(" ".join(line.split()))
    return kernels


def _kernels(path: Path, runner: Runner) -> Functions:
    if b"nv_fatbin" not in (content := path.read_bytes()) and b"nv_relfatbin" not in content:
        return {}
    return kernels_in(_dump("cuobjdump", ["-sass", str(path)], runner))


def _functions(path: Path, runner: Runner) -> Functions:
    options = ["-dr", "--no-show-raw-insn", "--no-addresses", str(path)]
    functions: Functions = {}
    body: list[str] = []
    for line in _MODULE_ID.sub("_PRIVATE", _dump("objdump", options, runner)).splitlines():
        line = _LAYOUT.sub("", line)
        if found := _FUNCTION.match(line):
            body = functions.setdefault(found[1], [])
        elif (found := _INSTRUCTION.match(line)) and not re.search(r"\bnop|xchg +%ax,%ax", line):
            body.append(found[1])
    return functions


def _dump(tool: str, arguments: list[str], runner: Runner) -> str:
    settings = runner.settings
    folders = [
        os.path.dirname(settings.nvcc),
        os.path.dirname(settings.ccbin),
        runner.env.get("PATH", ""),
    ]
    env = {**runner.env, "PATH": os.pathsep.join(folders), "LC_ALL": "C"}
    program = find_program(tool, env)
    if program is None:
        raise StepFailed(1, f"error: the self-check needs {tool}, which was not found.\n")
    return process.capture([program, *arguments], env=env).stdout


def _compare(plain: Functions, fast: Functions, kind: str) -> int:
    differences = list(_differences(plain, fast, kind))
    if differences:
        raise StepFailed(
            1,
            f"error: self-check: {len(differences)} of {len(plain)} {kind}s differ. "
            f"Set fast = false, and please report this.\n" + "".join(differences[:20]),
        )
    return len(plain)


def _differences(plain: Functions, fast: Functions, kind: str) -> Iterator[str]:
    for name in sorted(plain.keys() ^ fast.keys()):
        yield f"  only the {'plain' if name in plain else 'fast'} compile has the {kind} {name}\n"
    for name in sorted(plain.keys() & fast.keys()):
        if plain[name] != fast[name]:
            lines = list(difflib.unified_diff(plain[name], fast[name], n=0, lineterm=""))[2:]
            yield f"  {name}:\n" + "".join(f"    {line}\n" for line in lines[:_SHOWN_LINES])
