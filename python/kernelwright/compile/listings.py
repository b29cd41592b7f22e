"""The code in a binary, function by function, without what depends on paths or layout."""

from __future__ import annotations

import bisect
import re

Functions = dict[str, list[str]]

#: nvcc's module id. It stands in the names of private symbols, after their length.
_MODULE_ID = re.compile(
    r"(?:\d*_GLOBAL__N_|\d*_INTERNAL|__nv_static_\d+_|(?<=_))"
    r"_[0-9a-f]{8}_\d+_\w+?_[0-9a-f]{8}(?:_\d+?(?=\d\d?[a-zA-Z_]))?"
)
#: It can also end in the name of one of the file's functions. Only the length tells where.
_SIZED_ID = re.compile(r"(\d+)((?:_GLOBAL__N_|_INTERNAL)_[0-9a-f]{8}_\w+)")
#: A launch stub's name holds its kernel's, and so its length depends on the id's.
_STUB_LENGTH = re.compile(r"\d+(?=__device_stub__)")
_ARCH = re.compile(r"\s*code for (sm_\w+)")
_KERNEL = re.compile(r"\s*Function : (\S+)")
_FUNCTION = re.compile(r"^[0-9a-f]+ <(.+)>:$", re.MULTILINE)
_LINE = re.compile(r"^\s+([0-9a-f]+):\s(.*)", re.MULTILINE)
_TARGET = re.compile(r"\b([0-9a-f]+) <.*>$")
#: A constructor or destructor has two names, and objdump shows either.
_ALIAS = re.compile(r"([CD]|CI)2(?=[EIB])")
_UNIT_NAME = re.compile(r"(?<=_GLOBAL__sub_I_)[\w.]+|[ \t]+# .*")
_CONSTANT = re.compile(r"\s\.rodata([+-]0x\w+)?$")
_LINKED = re.compile(r"^[0-9a-f]+ (?:g|.{7} \*UND\*).*\s(\S+)$", re.MULTILINE)
_DUMP_LINE = re.compile(r"^ [0-9a-f]+ ((?:[0-9a-f]{2,8} ){1,4})", re.MULTILINE)


def kernels_in(listing: str) -> Functions:
    """From `cuobjdump -sass`, by name and arch."""
    kernels: Functions = {}
    arch = ""
    body: list[str] = []
    for line in _without_module_id(listing).splitlines():
        if found := _ARCH.match(line):
            arch, body = found[1], []
        elif found := _KERNEL.match(line):
            body = kernels.setdefault(f"{found[1]} for {arch}", [])
        elif line.lstrip().startswith("/*"):
            body.append(" ".join(line.split()))
    return kernels


def functions_in(listing: str, constants_dump: str) -> Functions:
    """From `objdump -dr` and `objdump -s -j .rodata`."""
    constants = bytes.fromhex("".join(_DUMP_LINE.findall(constants_dump)))
    parts = _FUNCTION.split(_with_fixed_names(listing))[1:]
    bodies = zip(parts[::2], parts[1::2], strict=True)
    return {name: _instructions(body, constants) for name, body in bodies}


def linked_names_in(symbol_table: str) -> set[str]:
    """From `objdump -t`: what an object needs from others, and what it alone defines for them."""
    return set(_LINKED.findall(_with_fixed_names(symbol_table)))


def _without_module_id(text: str) -> str:
    while (shorter := _SIZED_ID.sub(lambda m: f"_PRIVATE{m[2][int(m[1]) :]}", text)) != text:
        text = shorter
    return _STUB_LENGTH.sub("", _MODULE_ID.sub("_PRIVATE", text))


def _with_fixed_names(listing: str) -> str:
    return _ALIAS.sub(r"\g<1>1", _UNIT_NAME.sub("", _without_module_id(listing)))


def _instructions(body: str, constants: bytes) -> list[str]:
    """Without the no-ops, which only mark source lines. So jumps count instructions, not bytes."""
    lines = [(int(at, 16), " ".join(text.split())) for at, text in _LINE.findall(body)]
    kept = [(at, text) for at, text in lines if text != "nop"]
    addresses = [at for at, _ in kept]
    instructions: list[str] = []
    for _, text in kept:
        if found := _CONSTANT.search(text):
            text = _constant_at(constants, int(found[1] or "0", 16), instructions[-1])
        elif found := _TARGET.search(text):
            text = f"{text[: found.start()]}@{bisect.bisect_left(addresses, int(found[1], 16))}"
        instructions.append(text)
    return instructions


def _constant_at(constants: bytes, addend: int, instruction: str) -> str:
    """What an instruction refers to, as that lies elsewhere in each object."""
    start = addend + 4 if "%rip" in instruction else addend
    is_string = instruction.startswith(("lea", "ad"))
    value = constants[start:].partition(b"\0")[0] if is_string else constants[start : start + 4]
    return _without_module_id(repr(value))
