"""Read a project's settings, and those that --config and --set give from outside it."""

import codecs
import dataclasses
import functools
import json
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from packaging.utils import canonicalize_name

from kernelwright import data
from kernelwright.config import values
from kernelwright.config.model import Config, OutsideSettings, read_fields
from kernelwright.errors import ConfigError, InputError
from kernelwright.reporting import hide_secrets_in

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

CONFIG_NAME = "kernelwright.toml"
#: Carries the settings from outside a project into its cell, as an `OutsideSettings` in JSON.
OUTSIDE_VARIABLE = "KERNELWRIGHT_OUTSIDE_SETTINGS"

#: A table of settings, where it stands, and what goes between that and a key's name in messages.
FoundTable = tuple[dict[str, Any], str, str]

#: Entries from outside are added to these tables. Any other value is replaced whole.
_OPEN_TABLES = ("env", "config-settings", "kernel-cache")
#: Other spellings of our name, and of the file's, which must not be passed over in silence.
_OUR_NAME = r"[._]?kernel[-_. ]?w?right"
_OUR_FILE = rf"{_OUR_NAME}\.to?ml(\.toml|\.txt)?"


def load_config(project: Path, outside: OutsideSettings | None = None) -> Config:
    """Read the settings of the project in this folder. With none, all have their defaults.

    Settings from `outside` win, if they are for this folder. In a cell, they come from a variable,
    since a project's setup.py or build backend can't be handed them.
    """
    if outside is None and (passed := os.environ.get(OUTSIDE_VARIABLE)):
        outside = OutsideSettings(*json.loads(passed))
    table, origin, separator = settings_table(project)
    config = read_fields(Config, table, origin, separator)
    if outside and outside.folder == os.path.realpath(project):
        origin, separator = "the setting", " "
        config = read_fields(Config, merged(table, outside.table), origin, separator)
    return dataclasses.replace(config, origin=origin + separator, outside=outside)


def settings_table(project: Path) -> FoundTable:
    """Return the settings that the project in this folder has written down, unchecked."""
    for file in project.glob("*"):
        if file.name != CONFIG_NAME and re.fullmatch(_OUR_FILE, file.name.strip().lower()):
            raise ConfigError(
                f"{file} is not read, as the settings file is called {CONFIG_NAME}.",
                "Rename it.",
                code="misnamed-settings",
            )
    own, shared = table_in(project / CONFIG_NAME), read_toml(project / "pyproject.toml")
    in_shared = _our_table(shared or {}, "pyproject.toml")
    if own is not None and in_shared is not None:
        raise ConfigError(
            f"{project} has both {CONFIG_NAME} and [tool.kernelwright] in pyproject.toml.",
            "Keep one of the two.",
            code="conflicting-settings",
        )
    return own or ({} if in_shared is None else in_shared, "pyproject.toml: tool.kernelwright", ".")


def table_in(file: Path) -> FoundTable | None:
    """Return the settings at the top of a file or in its [tool.kernelwright], if it exists."""
    document = read_toml(file)
    if document is None:
        return None
    may_be_nested = set(document) == {"tool"} or file.name == "pyproject.toml"
    if may_be_nested and (nested := _our_table(document, file.name)) is not None:
        return nested, f"{file.name}: tool.kernelwright", "."
    return document, file.name, ": "


def merged(lower: Mapping[str, Any], upper: Mapping[str, Any]) -> dict[str, Any]:
    """Return two valid tables of settings as one, in which `upper` wins."""
    table = {**lower, **upper}
    for key in lower.keys() & upper.keys() & set(_OPEN_TABLES):
        table[key] = {**lower[key], **upper[key]}
    return table


def json_schema(tool: str = "kernelwright") -> Any:
    """Return the schema of the settings. validate-pyproject calls this with the tool's name."""
    return data.table("settings.schema")


def has_settings(project: Path) -> bool:
    shared = read_toml(project / "pyproject.toml") or {}
    return (project / CONFIG_NAME).exists() or _our_table(shared, "pyproject.toml") is not None


def read_toml(path: Path) -> dict[str, Any] | None:
    """Parse a TOML file, or return None if there is no such file."""
    try:
        content = path.read_bytes()
        # Windows editors and PowerShell write byte order marks, and UTF-16.
        is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = content.decode("utf-16" if is_wide else "utf-8-sig")
        return tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except FileNotFoundError:
        return None
    except OSError as error:
        raise ConfigError(f"{path} can't be read: {error.strerror}.") from None
    except UnicodeError as error:
        raise ConfigError(
            f"{path} is not UTF-8 text: {error}.", "Save it as UTF-8.", code="bad-toml"
        ) from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid TOML: {error}.", code="bad-toml") from None


def _our_table(document: dict[str, Any], origin: str) -> Any:
    """Return the document's [tool.kernelwright] table, or None. A misspelt name is refused."""
    tools = values.table(document.get("tool", {}), f"{origin}: tool")
    headings = list(document)
    for outer, inner in document.items():
        headings += [f"{outer}.{name}" for name in inner] if isinstance(inner, dict) else []
    for heading in set(headings) - {"tool.kernelwright"}:
        if re.fullmatch(rf"(tools?\.)?{_OUR_NAME}", heading.lower()):
            raise ConfigError(
                f"{origin}: [{heading}] is misspelt.",
                "Write [tool.kernelwright].",
                code="misnamed-settings",
            )
    return tools.get("kernelwright")


class GivenSettings(NamedTuple):
    """The tables of settings that --config and --set give."""

    common: dict[str, Any]
    #: The tables `[package.NAME]`, by the normalised name.
    by_package: dict[str, dict[str, Any]]
    #: The part of `common` that --set gave, which wins over a package's own table too.
    assigned: dict[str, Any]

    def of(self, *names: str, with_common: bool = True) -> dict[str, Any]:
        """Return the settings for the package that has one of these names."""
        tables = [self.by_package.get(canonicalize_name(name), {}) for name in names]
        if with_common:
            tables = [self.common, *tables, self.assigned]
        return functools.reduce(merged, tables, {})


def read_outside(file: Path | None, assignments: Sequence[str]) -> GivenSettings:
    """Return the settings that these options give. The assignments beat the file.

    A key that is assigned again gets both values if it takes a list, and else the later one.
    """
    from_file: dict[str, Any] = {}
    by_package: dict[str, dict[str, Any]] = {}
    if file:
        found = table_in(file)
        if found is None:
            raise ConfigError(f"--config: there is no file {file}.")
        table, origin, separator = found
        table, heading = dict(values.table(table, origin)), f"{origin}{separator}package"
        for name, own in values.table(table.pop("package", {}), heading).items():
            checked = _checked(own, f"{heading}.{name}", ".", file.parent)
            key = canonicalize_name(name)
            by_package[key] = merged(by_package.get(key, {}), checked)
        from_file = _checked(table, origin, separator, file.parent)
    assigned: dict[str, Any] = {}
    for assignment in assignments:
        _assign(assigned, assignment)
    assigned = _checked(assigned, "--set", " ", Path())
    return GivenSettings(merged(from_file, assigned), by_package, assigned)


def _checked(table: Any, origin: str, separator: str, folder: Path) -> dict[str, Any]:
    """Return a valid table from outside, with its patches' paths made absolute from `folder`."""
    config = read_fields(Config, table, origin, separator)
    hide_secrets_in(config.env)
    patches = [os.path.abspath(folder / os.path.expanduser(each)) for each in config.patches]
    for patch in patches:
        if not os.path.isfile(patch):
            raise ConfigError(f"{origin}{separator}patches: there is no {patch}.", code="bad-patch")
    return {**table, "patches": patches} if patches else dict(table)


def _assign(table: dict[str, Any], assignment: str) -> None:
    """Add KEY=VALUE or TABLE.NAME=VALUE. VALUE is TOML if the key accepts that, and else text."""
    key, equals, text = assignment.partition("=")
    if not equals or not key.strip():
        raise ConfigError(
            f"--set: {assignment!r} is not KEY=VALUE.",
            "Write it like cxx-std=20.",
            code="bad-assignment",
        )
    outer, _, inner = key.strip().partition(".")
    value: Any = _as_toml(text)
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
        raise ConfigError(
            f"--set {outer} is given with and without a name.",
            "Name each value.",
            code="conflicting-settings",
        )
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
