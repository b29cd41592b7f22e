"""Readers for the values of settings, each with the JSON schema of what it accepts.

A reader takes a TOML value and its `origin`: the words that tell the user where that value stood.
It returns the value in the form that the program uses, or raises an InputError.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Generic, TypeVar
from urllib.parse import urlsplit

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import InvalidVersion, Version

from kernelwright.environment import parse_size
from kernelwright.errors import ConfigError, did_you_mean
from kernelwright.platforms import OTHER_SPELLINGS, PLATFORMS, Platform
from kernelwright.versions import FreeThreaded, Release, parse_cuda, parse_python

T = TypeVar("T")

#: The words that stand for a torch.
LATEST, NIGHTLY = "latest", "nightly"

_HEADER = "[A-Za-z0-9_./+-]+"
_ARCH_SCHEMA = {"type": ["string", "number"]}


@dataclass(frozen=True)
class Reader(Generic[T]):
    """A function that checks and converts one kind of value, with the schema of that kind."""

    read: Callable[[Any, str], T]
    schema: dict[str, Any]

    def __call__(self, value: Any, origin: str) -> T:
        return self.read(value, origin)


def accepts(**schema: Any) -> Callable[[Callable[[Any, str], T]], Reader[T]]:
    """Turn a function into a Reader. The keywords are those of JSON Schema."""
    return lambda read: Reader(read, schema)


def wrong(value: object, origin: str, needed: str, advice: str = "") -> ConfigError:
    """Return the error for a value that is not of the `needed` kind."""
    kinds: dict[type, str] = {dict: "a table", list: "a list"}
    found = kinds.get(type(value), repr(value))
    return ConfigError(f"{origin} is {found}, but must be {needed}.", advice)


@accepts(type="string")
def text(value: Any, origin: str) -> str:
    if not isinstance(value, str) or "\0" in value:
        raise wrong(value, origin, "a string")
    return value


@accepts(type="string", pattern=f"^{_HEADER}$")
def header(value: Any, origin: str) -> str:
    if not re.fullmatch(_HEADER, text(value, origin)):
        raise wrong(value, origin, "the name of a header", 'Write it like "cstdint".')
    return str(value)


@accepts(type="string", pattern="^https?://")
def public_folder(value: Any, origin: str) -> str:
    """Read the address of a folder that is fit to be published, and drop its final slash."""
    address = text(value, origin)
    try:
        parts = urlsplit(address)
    except ValueError as error:
        raise ConfigError(f"{origin} is not an address: {error}.") from None
    if parts.username or parts.password:
        raise ConfigError(f"{origin} holds a login, which would be published.", "Remove it.")
    if parts.scheme not in ("http", "https") or not parts.netloc or set("?# \n") & set(address):
        raise ConfigError(
            f"{origin}: {address!r} is not the address of a folder.",
            "Write it like https://example.org/downloads.",
        )
    return address.rstrip("/")


@accepts(type="boolean")
def switch(value: Any, origin: str) -> bool:
    if not isinstance(value, bool):
        raise wrong(value, origin, "true or false, without quotes")
    return value


@accepts(type=["integer", "string"], minimum=0)
def size(value: Any, origin: str) -> int:
    return parse_size(str(value) if type(value) is int else text(value, origin), origin)


def one_of(*choices: str) -> Reader[Any]:
    """Return a reader for one of these words, in any case."""

    @accepts(enum=list(choices))
    def read(value: Any, origin: str) -> str:
        word = text(value, origin).strip().lower()
        if word not in choices:
            raise ConfigError(f"{origin} can't be {value!r}.", did_you_mean(word, choices))
        return word

    return read


def list_of(reader: Reader[T], *, may_be_empty: bool = True) -> Reader[tuple[T, ...]]:
    """Return a reader for a list of such items. A single item needs no brackets."""
    array = {"type": "array", "items": reader, "minItems": 0 if may_be_empty else 1}

    @accepts(anyOf=[array, reader])
    def read(value: Any, origin: str) -> tuple[T, ...]:
        if not isinstance(value, list):
            return (reader(value, origin),)
        if not value and not may_be_empty:
            raise ConfigError(
                f"{origin} is empty.", "List at least one, or remove the key.", code="empty-setting"
            )
        return tuple(reader(item, f"{origin}[{index}]") for index, item in enumerate(value))

    return read


def table_of(reader: Reader[T]) -> Reader[dict[str, T]]:
    """Return a reader for a table with any keys, and such values."""

    @accepts(type="object", additionalProperties=reader)
    def read(value: Any, origin: str) -> dict[str, T]:
        return {key: reader(item, f"{origin}.{key}") for key, item in table(value, origin).items()}

    return read


def table(value: Any, origin: str, keys: Collection[str] | None = None) -> dict[str, Any]:
    """Check that `value` is a table and, if `keys` are given, that it has no others."""
    if not isinstance(value, dict):
        raise wrong(value, origin, "a table")
    for key in value:
        if keys is not None and key not in keys:
            advice = did_you_mean(key, keys)
            raise ConfigError(f"{origin}: unknown key {key!r}.", advice, code="unknown-setting")
    return value


def version_text(value: Any, origin: str) -> str:
    """Read a version that must be in quotes, as its trailing zero would be lost in a number."""
    if isinstance(value, float):
        raise wrong(value, origin, "a string", "Put it in quotes: TOML reads 3.10 as 3.1.")
    return text(value, origin)


@accepts(type="string")
def python(value: Any, origin: str) -> Release:
    release = parse_python(version_text(value, origin), origin)
    if release < (3, 10):
        raise ConfigError(
            f"{origin}: Python {release} is too old.",
            "Use 3.10 or newer.",
            code="unsupported-python",
        )
    if isinstance(release, FreeThreaded) and release < (3, 13):
        raise ConfigError(
            f"{origin}: free-threaded versions of Python start at 3.13t.", code="unsupported-python"
        )
    return release


@accepts(type=["string", "number"])
def cuda(value: Any, origin: str) -> Release:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return parse_cuda(str(value) if is_number else text(value, origin), origin)


def _torch_version(value: Any, origin: str) -> str:
    try:
        version = Version(version_text(value, origin).strip().removeprefix("=="))
    except InvalidVersion:
        version = None
    if version is None or len(version.release) < 2:
        raise ConfigError(
            f"{origin}: {value!r} is not a torch version.",
            'Write it like "2.11.0", ">=2.10" or "latest".',
            code="bad-torch-version",
        )
    return str(version)


@accepts(type="string")
def torch_choice(value: Any, origin: str) -> str:
    """Read a version of torch, a range of them, `latest` or `nightly`."""
    wanted = version_text(value, origin).strip().lower()
    if wanted in (LATEST, NIGHTLY):
        return wanted
    if is_one_torch(wanted):
        return _torch_version(value, origin)
    try:
        clauses = SpecifierSet(f"=={wanted}" if wanted[0].isdigit() else wanted)
    except InvalidSpecifier:
        clauses = SpecifierSet()
    if not clauses or any(clause.operator == "===" for clause in clauses):
        raise ConfigError(
            f"{origin}: {value!r} is not a range of torch versions.",
            'Write it like ">=2.10" or ">=2.10,<2.13".',
            code="bad-torch-range",
        )
    return str(clauses)


def is_one_torch(choice: str) -> bool:
    """Whether a choice of torch names one version, and so is no range, `latest` or `nightly`."""
    return choice not in (LATEST, NIGHTLY) and not re.search(r"[<>*]|[~!]=", choice)


@accepts(anyOf=[_ARCH_SCHEMA, {"type": "array", "items": _ARCH_SCHEMA}])
def arch_text(value: Any, origin: str) -> str:
    """Read a string of archs or a TOML list of them, and return one string. `arch` parses it."""
    items = value if isinstance(value, list) else [value]
    for item in items:
        if isinstance(item, bool) or not isinstance(item, str | int | float):
            raise wrong(item, origin, 'a list of archs, such as "8.0 9.0+PTX"')
    return " ".join(map(str, items))


@accepts(enum=["cuda", "cpu"])
def matrix_backend(value: Any, origin: str) -> Any:
    if text(value, origin).strip().lower() == "rocm":
        raise ConfigError(
            f"{origin}: the matrix has no ROCm cells.",
            "Beside a ROCm torch, run `pip wheel --no-build-isolation .`.",
            code="no-rocm-cells",
        )
    return one_of("cuda", "cpu")(value, origin)


@accepts(enum=[*map(str, PLATFORMS), *OTHER_SPELLINGS])
def platform(value: Any, origin: str) -> Platform:
    word = text(value, origin).strip().lower()
    return Platform(one_of(*map(str, PLATFORMS))(OTHER_SPELLINGS.get(word, word), origin))


@accepts(type="string", pattern="^[A-Za-z][A-Za-z0-9_]*$")
def prefix(value: Any, origin: str) -> str:
    if not re.fullmatch(r"[A-Za-z]\w*", text(value, origin), re.ASCII):
        raise wrong(value, origin, "the start of a variable's name", 'Write it like "MYPKG".')
    return str(value).upper().rstrip("_")


@accepts(type="string", pattern=r"^-\S+$")
def flag(value: Any, origin: str) -> str:
    if not re.fullmatch(r"-\S+", text(value, origin)):
        raise wrong(value, origin, "one flag", 'Write it like ["-lineinfo", "-G"].')
    return str(value)


@accepts(anyOf=[{"enum": [14, 17, 20, 23]}, {"type": "string", "pattern": "(14|17|20|23)$"}])
def cxx_standard(value: Any, origin: str) -> int:
    found = re.fullmatch(r"(?:c\+\+)?(14|17|20|23)", str(value).strip().lower())
    if not found:
        raise wrong(value, origin, "14, 17, 20 or 23")
    return int(found[1])
