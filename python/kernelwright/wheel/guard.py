"""Make a wheel refuse a torch that it was not built for, by putting `guard_module` into it.

Every wheel that uses torch gets the check, which refuses only when a binary is loaded. A .pth file
starts it, so that it also covers binaries outside any package. A package that holds one starts its
own copy too, as Python reads no .pth file in a folder on PYTHONPATH. A package that the `guard`
setting names gets the same module under its documented name, and refuses to be imported at all.
"""

import ast
import posixpath
import pprint
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from packaging.utils import canonicalize_name

from kernelwright.errors import ConfigError, did_you_mean
from kernelwright.wheel.archive import Member, installed_name

GUARD, CHECK = "_kernelwright_guard", "_kernelwright_torch_check"

_CALLS = {GUARD: "check", CHECK: "check_on_load"}
_WATCH = "_kernelwright_torch_watch"
_EMPTY = "BUILD: dict[str, Any] = {}"


class Build(NamedTuple):
    """What the guard knows of one wheel."""

    version: str
    #: Such as ==2.11.* or >=2.10. Empty for a wheel that does without torch.
    torch: str
    #: What that torch must be built for: "CUDA 13", "CUDA", or nothing.
    needs: str
    cuda: str
    archs: str
    #: That torch's whole version, and for tied binaries its C++ string ABI if that is known.
    built_with: str = ""
    cxx11_abi: bool | None = None
    #: The address of the index that serves it, if the project names one.
    channel_url: str = ""


def guard_members(
    members: Mapping[str, Member],
    name: str,
    this: Build,
    binaries: Mapping[str, Build],
    packages: Sequence[str] = (),
    others: Sequence[Build] = (),
) -> dict[str, Member]:
    """Return the members to add or replace.

    `binaries` has what each binary that uses torch needs, by its path in site-packages. `packages`
    is the `guard` setting, and `others` are the builds that an error may recommend.
    """
    facts = {
        "name": name,
        "this": this._asdict(),
        "others": [each._asdict() for each in others],
        "binaries": {path: build._asdict() for path, build in binaries.items()},
    }
    inits = {
        installed.removesuffix("/__init__.py").replace("/", "."): member
        for member in members
        if (installed := installed_name(member)) and installed.endswith("/__init__.py")
    }
    changed = {}

    def add_to(package: str, module: str) -> bool:
        """Put a module into a package. Return whether the package now calls it."""
        folder = inits[package].removesuffix("__init__.py")
        site = posixpath.relpath(".", package.replace(".", "/"))
        changed[f"{folder}{module}.py"] = guard_file({**facts, "site": site})
        own = [each for each in members if each.startswith(folder) and each.endswith(".py")]
        # A package that names the guard makes the calls itself. A check may be there already.
        callers = own if module == GUARD else [inits[package]]
        if any(module.encode() in members[each].read() for each in callers):
            return True
        if edited := with_call(members[inits[package]], module):
            changed[inits[package]] = edited
        return edited is not None

    for package in packages:
        if package not in inits:
            raise ConfigError(
                f"guard: the wheel has no package {package!r} with an __init__.py.",
                did_you_mean(package, inits) if inits else "Add one, or leave out `guard`.",
                code="unguardable-package",
            )
        if not add_to(package, GUARD):
            raise ConfigError(
                f"guard: {inits[package]} can't be parsed.",
                f"Call {GUARD}.check() in it yourself, and it is left as it is.",
                code="unguardable-package",
            )
    if not binaries:
        return changed
    extensions = sorted({_module_name(path) for path in binaries})
    holders = {_outermost(each, inits) for each in extensions}
    if None in holders:
        # Any of the wheel's packages may be the one that loads a binary from outside.
        holders = {_outermost(f"{each}.", inits) for each in inits}
    for package in filter(None, holders - set(packages)):
        add_to(package, CHECK)

    project = canonicalize_name(name).replace("-", "_")
    check, watch = f"{CHECK}_{project}", f"{_WATCH}_{project}"
    # A .pth file is read in the locale's encoding.
    start = f"import {watch}; {watch}.watch({check!a}, {extensions!a})\n"
    changed[f"{check}.py"] = guard_file({**facts, "site": "."})
    changed[f"{watch}.py"] = Member.of(Path(__file__).with_name("guard_watch.py").read_bytes())
    changed[f"{watch}.pth"] = Member.of(start.encode())
    return changed


def guard_file(facts: Mapping[str, object]) -> Member:
    """Return the guard module, with `facts` as its BUILD."""
    template = Path(__file__).with_name("guard_module.py").read_text(encoding="utf-8")
    filled = _EMPTY.removesuffix("{}") + pprint.pformat(facts)
    return Member.of(template.replace(_EMPTY, filled).encode())


def is_of_the_guard(member: str) -> bool:
    """Whether `guard_members` adds a member of this name."""
    return posixpath.basename(member).startswith((GUARD, CHECK, _WATCH))


def facts_in(member: Member) -> dict[str, Any] | None:
    """Return what `guard_file` was given, or None for another of the guard's members."""
    for statement in ast.parse(member.read()).body:
        match statement:
            case ast.AnnAssign(target=ast.Name(id="BUILD"), value=ast.Dict() as facts):
                return dict(ast.literal_eval(facts))
    return None


def _outermost(module: str, packages: Iterable[str]) -> str | None:
    return min((each for each in packages if module.startswith(f"{each}.")), key=len, default=None)


def _module_name(path: str) -> str:
    *packages, file = path.split("/")
    return ".".join([*packages, file.partition(".")[0]])


def with_call(init: Member, module: str) -> Member | None:
    """Make an __init__.py call GUARD or CHECK. Return None if this Python can't parse it."""
    try:
        edited = _inserted(init.read(), f"from . import {module}; {module}.{_CALLS[module]}()")
        ast.parse(edited)
    except (SyntaxError, ValueError):
        return None
    return Member.of(edited)


def _inserted(source: bytes, call: str) -> bytes:
    """Insert `call` after a module's docstring and __future__ imports.

    It joins the last line of those, so that line numbers in tracebacks stay true.
    """
    module = ast.parse(source)
    first = module.body[:1] if ast.get_docstring(module) is not None else []
    first += [
        each
        for each in module.body
        if isinstance(each, ast.ImportFrom) and each.module == "__future__"
    ]
    mark = b"\xef\xbb\xbf" if source.startswith(b"\xef\xbb\xbf") else b""
    lines = source.removeprefix(mark).splitlines(keepends=True)
    if first:
        row, column = (first[-1].end_lineno or 1) - 1, first[-1].end_col_offset
        lines[row] = lines[row][:column] + f"; {call}".encode() + lines[row][column:]
    else:
        # Comments stay on top, since one may name the file's encoding.
        code = (n for n, line in enumerate(lines) if line.strip()[:1] not in (b"", b"#"))
        row = next(code, len(lines))
        unended = row and not lines[row - 1].endswith((b"\n", b"\r"))
        lines.insert(row, (b"\n" if unended else b"") + f"{call}\n".encode())
    return mark + b"".join(lines)
