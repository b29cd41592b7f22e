"""Installing conda-forge packages through py-rattler, with no conda on the machine."""

from __future__ import annotations

import platform
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kernelwright.environment import Environment
from kernelwright.errors import ProvisionError

_CHANNEL_VARIABLE = "KERNELWRIGHT_CONDA_CHANNEL"
_SUBDIRS = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}


class CondaPackage(NamedTuple):
    name: str
    version: str
    build: str
    sha256: str


class UnavailableError(ProvisionError):
    """The channel answered, but has no packages that fit."""


def subdir() -> str:
    """This machine, as conda names it."""
    if sys.platform != "linux" or platform.machine() not in _SUBDIRS:
        raise ProvisionError(
            f"There are no toolchains to install for {sys.platform} on {platform.machine()}.",
            "Build on Linux, on x86-64 or aarch64.",
        )
    return _SUBDIRS[platform.machine()]


def install(specs: Sequence[str], prefix: Path, env: Environment) -> list[CondaPackage]:
    import asyncio

    from rattler.exceptions import SolverError

    channel = env.get(_CHANNEL_VARIABLE) or "conda-forge"
    try:
        return asyncio.run(_solve_and_install(specs, prefix, channel, env.home / "downloads"))
    except SolverError as error:
        raise UnavailableError(
            without_passwords(f"{channel} has no {', '.join(specs)}:\n{str(error).strip()}"),
            "Choose a version that it has, or build with an installed one in system mode.",
        ) from None
    except Exception as error:  # rattler's errors have no common base
        raise ProvisionError(
            without_passwords(f"Could not install {', '.join(specs)} from {channel}: {error}"),
            f"Check the network and the free space in {env.home}. "
            f"To use a mirror of conda-forge, set {_CHANNEL_VARIABLE} to its URL or folder.",
        ) from None


def without_passwords(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]+@|(?<=/t/)[^/\s]+", "***", text)


async def _solve_and_install(
    specs: Sequence[str], prefix: Path, channel: str, cache: Path
) -> list[CondaPackage]:
    import rattler

    config = rattler.Config.load_from_default_locations("kernelwright")
    client = rattler.Client.from_config(config)
    records = await rattler.solve(
        [channel],
        specs,
        gateway=rattler.Gateway.from_config(config, cache_dir=cache / "repodata", client=client),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(
        records,
        prefix,
        cache_dir=cache / "packages",
        client=client,
        execute_link_scripts=False,
        show_progress=False,
    )
    return sorted(
        CondaPackage(
            each.name.normalized, str(each.version), str(each.build), (each.sha256 or b"").hex()
        )
        for each in records
    )
