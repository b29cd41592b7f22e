"""Write the JSON schema and the lists in docs/reference/settings.md from the settings model.

Run this after any change to python/kernelwright/config/model.py.
"""

import inspect
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from kernelwright.config.model import Config, keys_of
from kernelwright.config.values import Reader

ROOT = Path(__file__).resolve().parents[1]
SCHEMA = ROOT / "python/kernelwright/data/settings.schema.json"
PAGE = ROOT / "docs/reference/settings.md"

_LIST = re.compile(r"(<!-- settings: (\w+) -->\n).*?(<!-- end of generated list -->)", re.DOTALL)
_LINK = re.compile(r"\[([^\]]+)\]\([^)]+\)")


class Comment(NamedTuple):
    """What the model's source says about one field."""

    section: str
    meaning: str
    #: The default in words, where the field's own value would not explain it.
    default: str


def comments_of(model: type) -> dict[str, Comment]:
    """Return the comment above each field of `model` and of its bases, by the field's name."""
    comments = {}
    for dataclass in reversed(model.__mro__[:-1]):
        section, lines = "", []
        for line in map(str.strip, inspect.getsource(dataclass).splitlines()):
            if line.startswith("# Section: "):
                section = line.removeprefix("# Section: ")
            elif line.startswith("#: "):
                lines.append(line.removeprefix("#: "))
            elif lines:
                meaning, _, default = " ".join(lines).partition(" Default: ")
                comments[line.partition(":")[0]] = Comment(section, meaning, default.rstrip("."))
                lines = []
    return comments


def default_of(field: Any) -> Any:
    """Return the field's default, or None if that only stands for "not set"."""
    default = field.default_factory()
    return None if default in ((), {}) else default


def table_schema(model: type) -> dict[str, Any]:
    """Return the schema of a TOML table that is read into the dataclass `model`."""
    comments = comments_of(model)
    properties = {}
    for key, field in keys_of(model).items():
        description = _LINK.sub(r"\1", comments[field.name].meaning)
        properties[key] = {"description": description, **expanded(field.metadata["read"])}
        if default_of(field) is not None:
            properties[key]["default"] = default_of(field)
    return {"type": "object", "additionalProperties": False, "properties": properties}


def expanded(schema: Any) -> Any:
    """Return plain JSON for a schema, in which a reader or a `model` may stand for its own."""
    if isinstance(schema, Reader):
        return expanded(schema.schema)
    if isinstance(schema, list):
        return [expanded(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    plain = {}
    for keyword, value in schema.items():
        if keyword == "model":
            plain.update(table_schema(value))
        else:
            plain[keyword] = expanded(value)
    return plain


def schema_text() -> str:
    heading = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "$id": "urn:kernelwright:settings",
        "$comment": "Written by scripts/generate_settings.py.",
        "title": "kernelwright's settings",
    }
    return json.dumps(heading | table_schema(Config), indent=2) + "\n"


def markdown_list(section: str) -> str:
    comments = comments_of(Config)
    rows = []
    for key, field in keys_of(Config).items():
        comment = comments[field.name]
        if comment.section != section:
            continue
        default = comment.default
        if not default and default_of(field) is not None:
            default = f"`{json.dumps(default_of(field))}`"
        rows.append(f"- `{key}`: {comment.meaning}" + (f" Default: {default}." if default else ""))
    return "\n".join(rows) + "\n"


def page_text() -> str:
    """Return the reference page, with each of its marked lists written afresh."""
    page = PAGE.read_text("utf-8")
    return _LIST.sub(lambda marks: f"{marks[1]}\n{markdown_list(marks[2])}\n{marks[3]}", page)


if __name__ == "__main__":
    SCHEMA.write_text(schema_text(), "utf-8")
    PAGE.write_text(page_text(), "utf-8")
