"""The exact packages that a locked build may install. They travel with its environment."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kernelwright.data import table
from kernelwright.environment import Environment
from kernelwright.errors import ConfigError

LOCK_NAME = "kernelwright.lock"
RELOCK = "Run `kernelwright lock` and commit the result, or set KERNELWRIGHT_LOCKED=0."


class CondaPackage(NamedTuple):
    name: str
    version: str
    build: str
    sha256: str


class PythonPackage(NamedTuple):
    name: str
    version: str
    #: Of each file that fits the Python and the platform.
    sha256: tuple[str, ...]


#: The packages of one install, by the folder in it that holds them. "" is its own.
Prefixes = dict[str, list[CondaPackage]]


@dataclass(frozen=True)
class PinnedEnvironment(Environment):
    #: By the install's name, such as cuda-13.0 or gcc-12/old-runtime.
    conda: Mapping[str, Sequence[CondaPackage]]
    #: What each of one cell's three Python environments may hold.
    torch: Sequence[PythonPackage]
    build_tools: Sequence[PythonPackage]
    wheel_tools: Sequence[PythonPackage]


def pinned_prefixes(name: str, env: Environment) -> Prefixes:
    """Empty if the build is not locked."""
    if not isinstance(env, PinnedEnvironment):
        return {}
    if name not in env.conda:
        raise ConfigError(f"{LOCK_NAME} has no entry for {name}.", RELOCK)
    parts = ((*key.partition("/")[::2], packages) for key, packages in env.conda.items())
    return {folder: list(packages) for install, folder, packages in parts if install == name}


def conda_recipe(name: str, env: Environment) -> list[str]:
    """What sets a locked install apart from every other."""
    return [repr(each) for each in pinned_prefixes(name, env).items()]


def wheel_recipe(env: Environment) -> list[str]:
    if not isinstance(env, PinnedEnvironment):
        return []
    return [repr(each) for each in (*env.torch, *env.build_tools)]


def pinned_wheels(requirements: Sequence[str], env: Environment) -> Sequence[PythonPackage] | None:
    """What the environment that is made from `requirements` may hold. None is anything."""
    if not isinstance(env, PinnedEnvironment):
        return None
    if list(requirements) == table("pins")["wheel_tools"]:
        return env.wheel_tools
    has_torch = any(re.match(r"torch(?![\w.-])", each) for each in requirements)
    return env.torch if has_torch else env.build_tools
