"""What a companion takes from its parent project, and the settings of a kernel-cache one."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kernelwright.config import Config, load_config, values
from kernelwright.config.model import KernelCache, Target, keys_of
from kernelwright.environment import Environment
from kernelwright.errors import ConfigError
from kernelwright.jit.declarations import kernels_of, select
from kernelwright.jit.spec import Kernels, Spec
from kernelwright.matrix.expansion import Binding
from kernelwright.versions import Release

#: Where an sdist keeps what it needs of the runtime project.
FROZEN_RUNTIME = "_runtime"

_VARIABLE_PREFIX = "KERNELWRIGHT_KERNEL_CACHE_"
#: These together choose the pairs of toolkit and torch, so a companion takes all of them or none.
_TARGET_FIELDS = ("torch", "cuda", "targets")
_AXIS_FIELDS = ("python", *_TARGET_FIELDS, "archs", "platform")
#: The fields of Config that every companion takes from its parent, unless it sets them itself.
_MATRIX_FIELDS = (*_AXIS_FIELDS, "ptx", "include", "exclude", "system")
#: A kernel-cache project compiles its runtime's sources, so it also takes how they are compiled.
_COMPILE_FIELDS = ("fast", "arch_flags", "cxx_std", "drop_flags")


@dataclass(frozen=True)
class Companion:
    """A kernel-cache project, with the runtime project whose kernels it prebuilds."""

    root: Path
    #: The project's own settings, with those that it takes from its runtime project.
    config: Config
    runtime: Path
    kernels: Kernels
    #: The `kernel-cache` table, after variables and config settings have replaced its keys.
    settings: KernelCache
    #: Where each key of that table came from, for messages.
    origins: Mapping[str, str]

    @classmethod
    def at(
        cls, root: Path, config: Config, env: Environment, config_settings: Mapping[str, Any]
    ) -> Companion:
        """Read the project in `root`. Config settings beat variables, which beat its file."""
        settings, keys = config.kernel_cache or KernelCache(), keys_of(KernelCache)
        origins = {key: f"{config.origin}kernel-cache.{key}" for key in keys}
        for key, (text, origin) in _overrides(env, config_settings).items():
            value = keys[key].metadata["read"](_as_toml(key, text, origin), origin)
            settings, origins[key] = replace(settings, **{keys[key].name: value}), origin
        is_sdist = (root / "PKG-INFO").is_file() and (root / FROZEN_RUNTIME).is_dir()
        runtime = (root / (FROZEN_RUNTIME if is_sdist else settings.runtime)).resolve()
        if not runtime.is_dir():
            raise ConfigError(f"{origins['runtime']}: {runtime} is not a folder.")
        theirs = load_config(runtime, config.outside)
        config = inherit(config, theirs, runtime, _MATRIX_FIELDS + _COMPILE_FIELDS)
        return cls(root, config, runtime, kernels_of(runtime, theirs), settings, origins)

    @property
    def specs(self) -> list[Spec]:
        specs = select(list(self.kernels), self.settings.specs, self.origins["specs"])
        if not specs:
            raise ConfigError(f"{self.kernels.package} declares no kernel to prebuild.")
        return specs

    @property
    def build_requires(self) -> list[str]:
        """The packages that building the kernels needs, apart from torch and ninja."""
        bindings = {spec.binding for spec in self.specs if not spec.uses_torch}
        ffi = any(spec.binding == "tvm-ffi" for spec in self.specs)
        return [*["apache-tvm-ffi"] * ffi, *["pybind11"] * ("pybind11" in bindings)]


def inherit(
    own: Config, parent: Config, parent_root: Path, fields: Sequence[str] = _MATRIX_FIELDS
) -> Config:
    """Return `own`, with the parent's value for each of `fields` that it leaves at its default."""
    unset = [name for name in fields if getattr(own, name) == getattr(Config(), name)]
    if own.all_targets():
        unset = [name for name in unset if name not in _TARGET_FIELDS]
    taken = {name: getattr(parent, name) for name in unset}
    for name in taken.keys() & {"targets", "include", "exclude"}:
        taken[name] = tuple(_anchored(entry, parent_root) for entry in taken[name])
    return replace(own, **taken, inherits=True)


def _anchored(entry: Target, root: Path) -> Target:
    """Return the entry with an absolute `torch-wheel`, which means the same in any project."""
    wheel = entry.torch_wheel and str(root / os.path.expanduser(entry.torch_wheel))
    return replace(entry, torch_wheel=wheel)


def settings_for_cells(root: Path, config: Config) -> tuple[Config, Binding]:
    """Return the settings with which a kernel-cache project's cells are planned and built."""
    companion = Companion.at(root, config, Environment({}), config.config_settings)
    own_archs = {"default": companion.settings.archs} if companion.settings.archs else {}
    merged = replace(
        companion.config,
        archs=config.archs or own_archs or companion.config.archs,
        device_code=any(spec.cuda for spec in companion.specs),
        build_requires=(*config.build_requires, *companion.build_requires),
        external_libraries=(*config.external_libraries, "libtvm_ffi.so"),
    )
    return merged, binding_of(companion.specs)


def binding_of(specs: Sequence[Spec]) -> Binding:
    """Return how a wheel with these kernels depends on torch and Python."""
    floors = [spec.stable_abi for spec in specs if spec.uses_torch]
    return Binding(
        "none" if not floors else "stable" if all(floors) else "tied",
        not any(spec.needs_one_python for spec in specs),
        max((Release.of(each) for each in floors if each), default=None),
    )


def _overrides(env: Environment, config_settings: Mapping[str, Any]) -> dict[str, tuple[str, str]]:
    """Return the text and the origin of each key that a variable or a config setting gives."""
    keys, found = keys_of(KernelCache), {}
    # Of two entries for one key, the later one wins.
    variables = [("archs", "TVM_FFI_CUDA_ARCH_LIST")]
    variables += [(key, _VARIABLE_PREFIX + field.name.upper()) for key, field in keys.items()]
    for key, variable in variables:
        if text := env.get(variable):
            found[key] = (text, variable)
    for key, value in values.table(dict(config_settings), "The config settings", keys).items():
        text = " ".join(value) if isinstance(value, list) else str(value)
        found[key] = (text, f"the config setting {key}")
    return found


def _as_toml(key: str, text: str, origin: str) -> object:
    """Return the value that would stand for `text` in the settings file."""
    if key in ("verbose", "incremental"):
        return Environment({origin: text or "1"}).switch(origin)
    return text.replace(",", " ").split() if key == "specs" else text
