"""Settings from outside a project: the file of --config, and each --set."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kernelwright.config.loading import merged, table_in
from kernelwright.config.model import Config, read_fields
from kernelwright.errors import ConfigError, InputError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


def read_outside(file: Path | None, assignments: Sequence[str]) -> dict[str, Any]:
    """Return the table of settings that these options give. The assignments beat the file.

    A key that is assigned again gets both values if it takes a list, and else the later one.
    """
    from_file: dict[str, Any] = {}
    if file:
        found = table_in(file)
        if found is None:
            raise ConfigError(f"--config: there is no file {file}.")
        from_file = found[0]
        read_fields(Config, *found)
    assigned: dict[str, Any] = {}
    for assignment in assignments:
        _assign(assigned, assignment)
    read_fields(Config, assigned, "--set", " ")
    return merged(from_file, assigned)


def _assign(table: dict[str, Any], assignment: str) -> None:
    """Add KEY=VALUE or TABLE.NAME=VALUE. VALUE is TOML if the key accepts that, and else text."""
    key, equals, text = assignment.partition("=")
    if not equals or not key.strip():
        raise ConfigError(f"--set: {assignment!r} is not KEY=VALUE.", "Write it like cxx-std=20.")
    outer, _, inner = key.strip().partition(".")
    value = _as_toml(text)
    if not isinstance(value, list | dict) and not _accepts(outer, inner, value):
        value = text
    if inner:
        value = {inner: value}
    read_fields(Config, {outer: value}, "--set", " ")
    if outer not in table:
        table[outer] = value
        return
    # `targets.cuda=13.0` and `targets.torch=2.11` describe one entry.
    last_entry = _as_list(table[outer])[-1] if table[outer] else None
    if inner and isinstance(last_entry, dict) and inner not in last_entry:
        last_entry.update(value)
    else:
        table[outer] = _joined(outer, "", table[outer], value)


def _joined(outer: str, inner: str, earlier: object, later: object) -> object:
    """Return the value of a key that was assigned twice."""
    both = [*_as_list(earlier), *_as_list(later)]
    if _accepts(outer, inner, both):
        return both
    if isinstance(earlier, dict) and isinstance(later, dict):
        table = earlier | later
        for name in earlier.keys() & later.keys():
            table[name] = _joined(outer, name, earlier[name], later[name])
        return table
    if isinstance(earlier, dict) or isinstance(later, dict):
        raise ConfigError(f"--set {outer} is given with and without a name.", "Name each value.")
    return later


def _accepts(outer: str, inner: str, value: object) -> bool:
    try:
        read_fields(Config, {outer: {inner: value} if inner else value}, "--set")
    except InputError:
        return False
    return True


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _as_toml(text: str) -> object:
    """Return the TOML value that `text` spells, or else the text."""
    try:
        document = tomllib.loads(f"value = {text}")
    except (tomllib.TOMLDecodeError, RecursionError):
        return text
    # As a number, Python 3.10 would be 3.1.
    return text if len(document) > 1 or isinstance(document["value"], float) else document["value"]
