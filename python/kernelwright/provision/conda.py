"""Installing conda-forge packages through py-rattler, with no conda on the machine."""

from __future__ import annotations

import json
import platform
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kernelwright import process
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
    channel = env.get(_CHANNEL_VARIABLE) or "conda-forge"
    cache = env.home / "downloads"
    answer = _ask_worker(env, specs=specs, prefix=str(prefix), channel=channel, cache=str(cache))
    if "packages" in answer:
        return sorted(CondaPackage(*row) for row in answer["packages"])
    wanted = ", ".join(specs)
    if answer["error"] == "SolverError":
        cause = answer["message"].partition("\n")[0]  # the rest lists every other version
        raise UnavailableError(
            without_passwords(f"{channel} can't supply {wanted}.\n{cause}"),
            "Choose a version that it has, or build with an installed one in system mode.",
        )
    raise ProvisionError(
        without_passwords(f"Could not install {wanted} from {channel}: {answer['message']}"),
        f"Check the network and the free space in {env.home}. "
        f"To use a mirror of conda-forge, set {_CHANNEL_VARIABLE} to its URL or folder.",
    )


def without_passwords(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]+@|(?<=/t/)[^/\s]+", "***", text)


def _ask_worker(env: Environment, **request: object) -> Any:
    worker = Path(__file__).with_name("rattler_worker.py")
    argument = json.dumps({**request, "import_path": list(map(str, sys.path))})
    done = process.capture([sys.executable, "-I", worker, argument], env=env.variables, check=False)
    try:
        return json.loads(done.stdout)
    except ValueError:
        return {"error": "crash", "message": f"exit status {done.status}. {done.stderr[-500:]}"}
