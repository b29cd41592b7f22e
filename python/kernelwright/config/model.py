"""The typed model of the settings. Each field is one key, with the reader of its value."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from kernelwright.arch_list import PtxChoice
from kernelwright.cell import Backend, TorchAbi
from kernelwright.config import values
from kernelwright.errors import ConfigError
from kernelwright.versions import Release

T = TypeVar("T")

#: The name under which a plain `archs = "..."` is kept.
UNNAMED = ""

_SET_NAME = re.compile(r"[a-z][a-z0-9]*(?:[-_][a-z0-9]+)*", re.ASCII)
_SET_BY_THE_CELL = {"TORCH_CUDA_ARCH_LIST": "archs", "CUDA_HOME": "targets"}

_texts = values.list_of(values.text)


def read_fields(model: type[T], value: Any, origin: str, separator: str = ".") -> T:
    fields: dict[str, Any] = {
        each.name.replace("_", "-"): each
        for each in dataclasses.fields(model)  # type: ignore[arg-type]
        if "read" in each.metadata
    }
    given = values.table(value, origin, fields)
    return model(
        **{
            fields[key].name: fields[key].metadata["read"](item, f"{origin}{separator}{key}")
            for key, item in given.items()
        }
    )


def _key(read: values.Reader[Any], default: Any = None) -> Any:
    return field(default_factory=lambda: default, metadata={"read": read})


@dataclass(frozen=True)
class Target:
    """A toolkit with its torch. Whichever is left out follows from the other."""

    cuda: Release | None = _key(values.cuda)
    torch: str | None = _key(values.torch_version)
    torch_index: str | None = _key(values.text)
    torch_wheel: str | None = _key(values.text)


@dataclass(frozen=True)
class Selector(Target):
    """Picks cells for `exclude`, or describes more for `include`."""

    python: Release | None = _key(values.python)
    archs: str | None = _key(values.arch_text)


def _entries(model: type[Target], *, may_be_empty: bool = True) -> values.Reader[Any]:
    def read(value: Any, origin: str) -> Target:
        entry = read_fields(model, value, origin)
        if entry == model():
            raise ConfigError(f"{origin} is empty.", 'Write it like { cuda = "13.0" }.')
        if entry.torch_index and entry.torch_wheel:
            raise ConfigError(f"{origin} has both torch-index and torch-wheel.", "Keep one.")
        return entry

    return values.list_of(read, may_be_empty=may_be_empty)


def _arch_sets(value: Any, origin: str) -> dict[str, str]:
    if not isinstance(value, dict):
        return {UNNAMED: values.arch_text(value, origin)}
    if not value:
        raise ConfigError(f"{origin} is empty.", 'Name a set, such as default = "8.0 9.0".')
    for name in value:
        if not _SET_NAME.fullmatch(name):
            raise ConfigError(
                f"{origin}: {name!r} can't name an arch set, as it becomes part of a version.",
                "Start with a letter, and use lower-case letters, digits and hyphens. "
                "Other keys must stand above this table's heading.",
            )
    return {name: values.arch_text(item, f"{origin}.{name}") for name, item in value.items()}


def _variables(value: Any, origin: str) -> dict[str, str]:
    found = {}
    for name, item in values.table(value, origin).items():
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise ConfigError(f"{origin}: {name!r} is not the name of a variable.")
        if name in _SET_BY_THE_CELL:
            key = _SET_BY_THE_CELL[name]
            raise ConfigError(f"{origin}: each cell sets {name} itself.", f"Use the {key} key.")
        found[name] = str(item) if type(item) is int else values.text(item, f"{origin}.{name}")
    return found


def _strings(value: Any, origin: str) -> dict[str, str]:
    items = values.table(value, origin).items()
    return {name: values.text(item, f"{origin}.{name}") for name, item in items}


@dataclass(frozen=True)
class Config:
    python: tuple[Release, ...] = _key(values.list_of(values.python, may_be_empty=False), ())
    targets: tuple[Target, ...] = _key(_entries(Target, may_be_empty=False), ())
    archs: Mapping[str, str] = _key(_arch_sets, {})
    ptx: PtxChoice = _key(values.one_of("as-listed", "highest", "lowest", "none"), "as-listed")
    include: tuple[Selector, ...] = _key(_entries(Selector), ())
    exclude: tuple[Selector, ...] = _key(_entries(Selector), ())
    system: bool = _key(values.switch, False)
    torch_abi: TorchAbi | None = _key(values.one_of("tied", "stable", "none"))
    python_abi: Literal["tied", "abi3"] | None = _key(values.one_of("tied", "abi3"))

    backends: tuple[Backend, ...] = _key(
        values.list_of(values.matrix_backend, may_be_empty=False), ("cuda",)
    )
    #: False for a project that only calls CUDA's libraries, so that it has no archs.
    device_code: bool = _key(values.switch, True)

    native: Literal["always", "opt-in", "opt-out"] = _key(
        values.one_of("always", "opt-in", "opt-out"), "always"
    )
    #: Starts the names of the project's variables and macros.
    env_prefix: str = _key(values.prefix, "KERNELWRIGHT")
    arch_flags: Literal["respect", "override"] = _key(
        values.one_of("respect", "override"), "respect"
    )
    cxx_std: int | None = _key(values.cxx_standard)
    env: Mapping[str, str] = _key(_variables, {})
    build_requires: tuple[str, ...] = _key(_texts, ())
    config_settings: Mapping[str, str] = _key(_strings, {})
    copy: tuple[str, ...] = _key(_texts, ())
    fast: bool = _key(values.switch, True)

    #: Folders of further projects, such as a kernel-cache wheel, that each cell also builds.
    companions: tuple[str, ...] = _key(_texts, ())

    #: Packages that get the load-time guard.
    guard: tuple[str, ...] = _key(_texts, ())
    max_wheel_size: int | None = _key(values.size)
    strip: bool = _key(values.switch, True)
    prebuilt: tuple[str, ...] = _key(_texts, ())
    external_libraries: tuple[str, ...] = _key(_texts, ())

    test_args: tuple[str, ...] = _key(_texts, ())
    test_requires: tuple[str, ...] = _key(_texts, ())

    #: Goes before a key's name in messages.
    origin: str = ""
