"""The typed model of the settings. Each field made with `_key` is one key.

To add a key, add a field with a `#:` comment, and run scripts/generate_settings.py. That comment is
the key's description in docs/reference/settings.md and in the JSON schema, so it is Markdown.
A last sentence "Default: ..." replaces the default that is shown there, and a `# Section:` comment
says which list of that page the fields below it are in.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from kernelwright.arch.lists import PtxChoice
from kernelwright.arch.request import ArchRequest, FindDevices
from kernelwright.cell import Backend, TorchAbi
from kernelwright.config import values
from kernelwright.errors import ConfigError
from kernelwright.platforms import Platform
from kernelwright.versions import Release

T = TypeVar("T")

#: The name under which a plain `archs = "..."` is kept.
UNNAMED = ""

_SET_NAME = re.compile(r"[a-z][a-z0-9]*(?:[-_][a-z0-9]+)*", re.ASCII)
_SET_BY_THE_CELL = {"TORCH_CUDA_ARCH_LIST": "archs", "CUDA_HOME": "targets"}

_texts = values.list_of(values.text)


def read_fields(model: type[T], value: Any, origin: str, separator: str = ".") -> T:
    """Make an instance of the dataclass `model` from a TOML table, refusing unknown keys."""
    fields = keys_of(model)
    arguments = {}
    for key, item in values.table(value, origin, fields).items():
        arguments[fields[key].name] = fields[key].metadata["read"](item, origin + separator + key)
    return model(**arguments)


def keys_of(model: Any) -> dict[str, dataclasses.Field[Any]]:
    """Return the fields of `model` that users can set, by the key that they write."""
    keys = (each for each in dataclasses.fields(model) if "read" in each.metadata)
    return {each.name.replace("_", "-"): each for each in keys}


def _key(read: values.Reader[Any], default: Any = None) -> Any:
    return field(default_factory=lambda: default, metadata={"read": read})


@dataclass(frozen=True)
class Target:
    """A toolkit with its torch. Whichever is left out follows from the other."""

    #: The CUDA toolkit, such as `"13.0"`.
    cuda: Release | None = _key(values.cuda)
    #: The torch release, such as `"2.11.0"`, or a range of them.
    torch: str | None = _key(values.torch_choice)
    #: The URL of a package index that has this torch, if the usual one doesn't.
    torch_index: str | None = _key(values.text)
    #: A wheel file of this torch, to use instead of an index.
    torch_wheel: str | None = _key(values.text)


@dataclass(frozen=True)
class Selector(Target):
    """An entry of `exclude`, which picks cells, or of `include`, which describes further ones."""

    #: The Python, such as `"3.12"`.
    python: Release | None = _key(values.python)
    #: An arch list, or the name of one.
    archs: str | None = _key(values.arch_text)
    #: `x86_64` or `aarch64`.
    platform: Platform | None = _key(values.platform)


def _entries(model: type[Target], *, may_be_empty: bool = True) -> values.Reader[Any]:
    """Return a reader for a list of tables, each with some of the keys of `model`."""

    # The generator of the schema expands `model` into that dataclass's keys.
    @values.accepts(model=model, minProperties=1)
    def read(value: Any, origin: str) -> Target:
        entry = read_fields(model, value, origin)
        if entry == model():
            raise ConfigError(
                f"{origin} is empty.", 'Write it like { cuda = "13.0" }.', code="empty-setting"
            )
        if entry.torch_index and entry.torch_wheel:
            raise ConfigError(
                f"{origin} has both torch-index and torch-wheel.",
                "Keep one.",
                code="conflicting-settings",
            )
        has_place = entry.torch_index or entry.torch_wheel
        if has_place and entry.torch and not values.is_one_torch(entry.torch):
            raise ConfigError(
                f"{origin} says where its torch is, so it must name one version.",
                code="conflicting-settings",
            )
        return entry

    return values.list_of(read, may_be_empty=may_be_empty)


_NAMED_ARCHS = {"type": "object", "minProperties": 1, "additionalProperties": values.arch_text}


@values.accepts(anyOf=[values.arch_text, _NAMED_ARCHS])
def _arch_sets(value: Any, origin: str) -> dict[str, str]:
    if not isinstance(value, dict):
        return {UNNAMED: values.arch_text(value, origin)}
    if not value:
        raise ConfigError(
            f"{origin} is empty.", 'Name a set, such as default = "8.0 9.0".', code="empty-setting"
        )
    for name in value:
        if name in keys_of(Config):
            raise ConfigError(
                f"{origin}: {name!r} is a setting, and can't name an arch set.",
                "It must stand above this table's heading.",
                code="misplaced-setting",
            )
        if not _SET_NAME.fullmatch(name):
            raise ConfigError(
                f"{origin}: {name!r} can't name an arch set, as it becomes part of a version.",
                "Start with a letter, and use lower-case letters, digits and hyphens.",
                code="bad-set-name",
            )
    return {name: values.arch_text(item, f"{origin}.{name}") for name, item in value.items()}


@values.accepts(type="object", additionalProperties={"type": ["string", "integer"]})
def _variables(value: Any, origin: str) -> dict[str, str]:
    found = {}
    for name, item in values.table(value, origin).items():
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise ConfigError(f"{origin}: {name!r} is not the name of a variable.")
        if name in _SET_BY_THE_CELL:
            key = _SET_BY_THE_CELL[name]
            raise ConfigError(
                f"{origin}: each cell sets {name} itself.",
                f"Use the {key} key.",
                code="reserved-variable",
            )
        found[name] = str(item) if type(item) is int else values.text(item, f"{origin}.{name}")
    return found


@values.accepts(**_texts.schema)
def _text_or_texts(value: Any, origin: str) -> str | list[str]:
    """Read a backend's setting. As with pip, only one that is given as a list arrives as one."""
    return list(_texts(value, origin)) if isinstance(value, list) else values.text(value, origin)


_backend_settings = values.table_of(_text_or_texts)


@dataclass(frozen=True)
class Override(Selector):
    """An entry of `overrides`: keys that pick cells, and settings for those cells alone."""

    #: `cuda` or `cpu`.
    backend: Backend | None = _key(values.matrix_backend)
    #: Added to `env`.
    env: Mapping[str, str] = _key(_variables, {})
    #: Added to `config-settings`.
    config_settings: Mapping[str, str | list[str]] = _key(_backend_settings, {})
    #: Added to `build-requires`.
    build_requires: tuple[str, ...] = _key(_texts, ())
    #: Added to `drop-flags`.
    drop_flags: tuple[str, ...] = _key(values.list_of(values.flag), ())
    #: Replaces `cxx-std`.
    cxx_std: int | None = _key(values.cxx_standard)

    def applied_to(self, config: Config) -> Config:
        return dataclasses.replace(
            config,
            env={**config.env, **self.env},
            config_settings={**config.config_settings, **self.config_settings},
            build_requires=(*config.build_requires, *self.build_requires),
            drop_flags=(*config.drop_flags, *self.drop_flags),
            cxx_std=self.cxx_std or config.cxx_std,
        )


@dataclass(frozen=True)
class KernelCache:
    """The `kernel-cache` table, which makes a project a wheel of another's prebuilt kernels."""

    #: The folder of the project that declares the kernels.
    runtime: str = _key(values.text, "..")
    #: The kernels or families to build; takes wildcards. Default: all.
    specs: tuple[str, ...] = _key(values.list_of(values.text, may_be_empty=False), ())
    #: An arch list.
    archs: str | None = _key(values.arch_text)
    #: Replaces the CUDA label, such as `cu130`, in the version.
    label: str | None = _key(values.text)
    #: Where objects go. Default: in the cache.
    build_dir: str | None = _key(values.text)
    #: Whether to print the compilers' commands.
    verbose: bool = _key(values.switch, False)
    #: `false` starts from an empty build folder.
    incremental: bool = _key(values.switch, True)


@values.accepts(model=KernelCache)
def _kernel_cache(value: Any, origin: str) -> KernelCache:
    return read_fields(KernelCache, value, origin)


_file_choices = values.table_of(values.one_of("newest", "oldest", "omit"))


class OutsideSettings(NamedTuple):
    """Settings for one project that are not in its files, such as those of --set."""

    #: The project's folder, without links.
    folder: str
    table: dict[str, Any]

    @classmethod
    def of(cls, folder: Path, table: Mapping[str, Any]) -> OutsideSettings | None:
        return cls(str(folder.resolve()), dict(table)) if table else None


@dataclass(frozen=True)
class Config:
    """All of a project's settings."""

    # Section: matrix
    #: The Pythons to build for. Default: the running one.
    python: tuple[Release, ...] = _key(values.list_of(values.python, may_be_empty=False), ())
    #: The [torches](#torches) to build for: versions, ranges such as `">=2.10"`, `latest` or
    #: `nightly`.
    torch: tuple[str, ...] = _key(values.list_of(values.torch_choice, may_be_empty=False), ())
    #: The toolkits to build each of them with, where PyTorch publishes that pair.
    #: Default: that of each torch's usual build.
    cuda: tuple[Release, ...] = _key(values.list_of(values.cuda, may_be_empty=False), ())
    #: Exact pairs of `cuda` and `torch`, besides those; one that is left out follows from the
    #: other. `torch-index` (a URL) or `torch-wheel` (a file) says where that torch comes from.
    #: Default: CUDA 13.0, if neither `torch` nor `cuda` is set.
    targets: tuple[Target, ...] = _key(_entries(Target, may_be_empty=False), ())
    #: One arch list, or a table of named lists with a wheel for each. Default: `default`.
    archs: Mapping[str, str] = _key(_arch_sets, {})
    #: The processors to [build for](../how-to/machines.md#build-for-arm): `x86_64`, `aarch64` or
    #: both. Default: this machine's.
    platform: tuple[Platform, ...] = _key(values.list_of(values.platform, may_be_empty=False), ())
    #: Which arch of each list also ships as PTX: `as-listed`, `highest`, `lowest` or `none`.
    ptx: PtxChoice = _key(values.one_of("as-listed", "highest", "lowest", "none"), "as-listed")
    #: Further cells. An axis that an entry leaves out is the matrix's own.
    include: tuple[Selector, ...] = _key(_entries(Selector), ())
    #: Cells to leave out: those that match every key of an entry. A value that its axis doesn't
    #: have is refused.
    exclude: tuple[Selector, ...] = _key(_entries(Selector), ())
    #: Use the [installed](../how-to/machines.md#use-what-is-installed) toolkit, compiler and
    #: torch.
    system: bool = _key(values.switch, False)
    #: How the binaries depend on torch: `tied`, `stable` or `none`. Unless tied, one wheel serves
    #: every torch. Default: read from our API, else `tied`.
    torch_abi: TorchAbi | None = _key(values.one_of("tied", "stable", "none"))
    #: `tied` or `abi3`. With abi3, one wheel serves every Python.
    #: Default: read from our API, else `tied`.
    python_abi: Literal["tied", "abi3"] | None = _key(values.one_of("tied", "abi3"))

    #: `cuda`, `cpu` or both. `cpu` adds cells without device code, labelled `+cpu`.
    backends: tuple[Backend, ...] = _key(
        values.list_of(values.matrix_backend, may_be_empty=False), ("cuda",)
    )
    #: `false` for a project that only calls CUDA's libraries. Its wheel fits any GPU that its
    #: CUDA does, whatever `--archs` says.
    device_code: bool = _key(values.switch, True)

    # Section: build
    #: Whether an install compiles: `always`, `opt-in` (only with `<PREFIX>_BUILD_NATIVE=1`) or
    #: `opt-out` (unless that is 0).
    native: Literal["always", "opt-in", "opt-out"] = _key(
        values.one_of("always", "opt-in", "opt-out"), "always"
    )
    #: Starts the names of the project's own
    #: [variables and macros](variables.md#projects-on-the-setuppy-api).
    env_prefix: str = _key(values.prefix, "KERNELWRIGHT")
    #: `respect` keeps the project's own `-gencode` flags; `override` replaces them.
    arch_flags: Literal["respect", "override"] = _key(
        values.one_of("respect", "override"), "respect"
    )
    #: `respect` fails a cell whose torch the project's own requirement rules out; `override` drops
    #: that requirement from the wheel.
    torch_pin: Literal["respect", "override"] = _key(
        values.one_of("respect", "override"), "respect"
    )
    #: The C++ standard. In a cell it replaces any `-std` that the project sets.
    cxx_std: int | None = _key(values.cxx_standard)
    #: Compiler flags of the project's that the build leaves out, such as `["-lineinfo"]`. The log
    #: and the build record name each one that was met.
    drop_flags: tuple[str, ...] = _key(values.list_of(values.flag), ())
    #: Headers that every C++ and CUDA source includes before all else, such as `["cfloat"]`.
    include_first: tuple[str, ...] = _key(values.list_of(values.header), ())
    #: Patch files that are applied to a cell's copy of the project, in order. A relative path
    #: starts at the file that names it.
    patches: tuple[str, ...] = _key(_texts, ())
    #: Variables that a cell sets for the project's build, such as its `FORCE_CUDA` switch.
    env: Mapping[str, str] = _key(_variables, {})
    #: Packages that a cell installs besides `build-system.requires`.
    build_requires: tuple[str, ...] = _key(_texts, ())
    #: Passed to the project's build backend, like pip's `--config-settings`. A list stands for a
    #: key that is given several times.
    config_settings: Mapping[str, str | list[str]] = _key(_backend_settings, {})
    #: [Settings for some cells only](#settings-for-some-cells).
    overrides: tuple[Override, ...] = _key(_entries(Override), ())
    #: Globs for files that git ignores, and that a release or `shell` needs all the same.
    copy: tuple[str, ...] = _key(_texts, ())
    #: `false` turns off [trimming and the cache](../explanation/speed.md).
    fast: bool = _key(values.switch, True)

    #: The file that declares the project's [kernels that compile on first use](jit.md).
    kernels: str | None = _key(values.text)
    #: Whether an install that builds no extension compiles the kernels into the user's cache.
    warm_on_install: bool = _key(values.switch, False)
    #: Makes this project a [kernel-cache wheel](jit.md#kernel-cache-wheels).
    kernel_cache: KernelCache | None = _key(_kernel_cache)
    #: Folders of further projects, such as a kernel-cache wheel, that each cell also builds.
    companions: tuple[str, ...] = _key(_texts, ())

    # Section: wheel
    #: Packages that get the [load-time guard](wheels.md#the-guard).
    guard: tuple[str, ...] = _key(_texts, ())
    #: Where you serve the project's [index](../how-to/release.md#serve-an-index). The guard puts
    #: it into the command that it recommends.
    index_url: str | None = _key(values.public_folder)
    #: A larger wheel fails its cell. Bytes, or a size such as `"100M"`.
    max_wheel_size: int | None = _key(values.size)
    #: Whether to remove symbols and debug information from the binaries.
    strip: bool = _key(values.switch, True)
    #: Globs for binaries that ship as they are. Any other must come from this build.
    prebuilt: tuple[str, ...] = _key(_texts, ())
    #: Globs for shared libraries that users provide, so that they are not bundled.
    external_libraries: tuple[str, ...] = _key(_texts, ())

    #: Whether to join the cells of each Python into
    #: [one wheel for every torch](../how-to/one-wheel.md).
    combine: bool = _key(values.switch, False)
    #: For globs of [files that differ](../how-to/one-wheel.md#settle-files-that-differ) among
    #: those cells: `"newest"`, `"oldest"` or `"omit"`.
    combine_files: Mapping[str, str] = _key(_file_choices, {})
    #: A cell or channel whose wheels a release also gives
    #: [for PyPI](../how-to/release.md#publish-on-pypi).
    pypi_cell: str | None = _key(values.text)
    #: The size that no wheel for PyPI may pass. Default: `"100M"`.
    pypi_size_limit: int = _key(values.size, 100 << 20)

    #: What [`test-gpu` and `test-wheels`](../how-to/test.md) pass to pytest.
    test_args: tuple[str, ...] = _key(_texts, ())
    #: Packages that they install besides the wheel and pytest.
    test_requires: tuple[str, ...] = _key(_texts, ())

    #: Where the settings were read from. It goes before a key's name in messages.
    origin: str = ""
    #: Whether keys that the project leaves out were filled in from another project's settings.
    inherits: bool = False
    #: What was given from outside, for this project or for the one whose companion it is.
    outside: OutsideSettings | None = None

    def all_targets(self) -> list[Target]:
        """Return each `torch` with each `cuda`, and then the `targets`."""
        if not (self.torch or self.cuda):
            return list(self.targets)
        torches, cudas = self.torch or (None,), self.cuda or (None,)
        return [*(Target(cuda, torch) for cuda in cudas for torch in torches), *self.targets]

    def arch_request(self, text: str, origin: str, devices: FindDevices = tuple) -> ArchRequest:
        """Return a request for the archs in `text`, under this project's `archs` and `ptx`."""
        return ArchRequest(text, origin, devices, self.archs, self.ptx)
