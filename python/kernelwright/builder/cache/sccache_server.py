"""Hand single steps to sccache, for a team's shared cache and for its compile farm.

sccache gets the same trimmed text, under the same fixed names, as the local compilers would.
"""

from __future__ import annotations

import json
import re
import shutil
import urllib.parse

from kernelwright import process
from kernelwright.environment import Environment
from kernelwright.errors import CommandError, InputError
from kernelwright.launcher.settings import Settings
from kernelwright.reporting import say
from kernelwright.versions import Release

VARIABLE = "KERNELWRIGHT_SCCACHE"

_OLDEST = Release(0, 10)
#: From this nvcc on, cicc takes a flag that only this sccache or a later one reads rightly.
_NEEDS_AT_LEAST = {Release(13, 3): Release(0, 18)}
_START_SECONDS = 30
_REDIS_PORT = 6379


def with_sccache(settings: Settings, env: Environment) -> Settings:
    """Return the settings with sccache switched on, if the user asked for it and it starts.

    The server is started here, as one that a step started would inherit that step's folders.
    """
    if not env.switch(VARIABLE) or not settings.fast:
        return settings
    program = shutil.which("sccache", path=env.get("PATH"))
    if program is None:
        raise InputError(f"{VARIABLE} is on, but sccache is not on PATH.", "Install it.")
    version = process.capture([program, "--version"], env=env.variables).stdout
    refuse_broken_pair(version, settings.cuda_version)
    try:
        status = process.capture(
            [program, "--dist-status"], env=env.variables, cwd="/", timeout=_START_SECONDS
        )
    except CommandError as error:
        cause = (error.output.strip().splitlines() or [error.message])[-1]
        say(f"sccache did not start, so all is compiled here: {cause}")
        return settings
    return settings._replace(
        sccache=program, farm_cores=_farm_cores(status.stdout), redis_address=_redis_address(env)
    )


def refuse_broken_pair(sccache_version: str, cuda_version: str) -> None:
    """Refuse an sccache that is too old for us, or for this nvcc."""
    found = re.search(r"\d+\.\d+", sccache_version)
    release = Release.of(found[0]) if found else Release(0, 0)
    cuda = Release.of(cuda_version) if cuda_version else None
    needed = max([_OLDEST, *(v for nvcc, v in _NEEDS_AT_LEAST.items() if cuda and cuda >= nvcc)])
    if release < needed:
        user = f"nvcc {cuda}" if cuda else "kernelwright"
        raise InputError(
            f"sccache {release} is known to be broken with {user}.",
            f"Install sccache {needed} or newer, or unset {VARIABLE}.",
        )


def _redis_address(env: Environment) -> tuple[str, int] | None:
    url = env.get("SCCACHE_REDIS_ENDPOINT") or env.get("SCCACHE_REDIS") or ""
    try:
        parts = urllib.parse.urlsplit(url if "://" in url else f"//{url}")
        return (parts.hostname, parts.port or _REDIS_PORT) if parts.hostname else None
    except ValueError:
        return None


def _farm_cores(status: str) -> int | None:
    """Return the compile farm's cores: None if there is no farm, 0 if it doesn't answer."""
    try:
        answer = json.loads(status)
    except ValueError:
        return 0
    match answer:
        case {"SchedulerStatus": [_, {"num_cpus": int(cores)}]}:
            return cores
    return None if "Disabled" in answer else 0
