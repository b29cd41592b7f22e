"""Sizes, lists, tables and settings, as text that reads the same in a terminal and in a log."""

import re
import shlex
from collections.abc import Iterable, Sequence

#: Advice names a setting in one of these two ways.
_ASSIGNED = re.compile(r"""\b([Ss])et ([a-z][a-z-]*) = (?:"([^"]*)"|(\[[^\]]*\]|\w+))""")
_NAMED = re.compile(r"under `([a-z-]+)`")


def size_text(size: int) -> str:
    """Return a number of bytes as people read it, such as "1.5 MiB"."""
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >= 1 << shift:
            return f"{size / (1 << shift):.1f} {unit}"
    return f"{size} B"


def table_text(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Return the rows as a table with aligned columns.

    No cell is wrapped or cut, so that ids and arch lists can be copied from it.
    """
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
    lines = [headings, ["-" * width for width in widths], *rows]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def some_of(names: Iterable[str], most: int = 3) -> str:
    """Return the first few names, and the number of the others."""
    listed = sorted(set(names))
    others = len(listed) - most
    return ", ".join(listed[:most]) + (f" and {others} more" if others > 0 else "")


def with_set_options(advice: str) -> str:
    """Return advice for someone who builds another's project, and so can't edit its settings."""

    def assigned(found: re.Match[str]) -> str:
        verb = "Pass" if found[1] == "S" else "pass"
        return f"{verb} --set {shlex.quote(f'{found[2]}={found[3] or found[4]}')}"

    def named(found: re.Match[str]) -> str:
        forms = {"env": "env.NAME=VALUE", "patches": "patches=FILE"}
        return "with --set " + forms.get(found[1], f"{found[1]}=NAME")

    return _NAMED.sub(named, _ASSIGNED.sub(assigned, advice))
