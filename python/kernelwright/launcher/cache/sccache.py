"""Hand single steps to sccache, for a team's shared cache and for its compile farm.

sccache gets the same trimmed text, under the same fixed names, as the local compilers would.
"""

import json
import re
import shutil
import socket
import urllib.parse
from pathlib import Path

from kernelwright import process
from kernelwright.environment import Environment
from kernelwright.errors import CommandError, InputError
from kernelwright.launcher.cache.store import Entry, pack, unpack
from kernelwright.launcher.journal import Journal
from kernelwright.launcher.settings import Settings
from kernelwright.reporting import say

VARIABLE = "KERNELWRIGHT_SCCACHE"

_FARM_STEPS = ("compile", "cicc", "ptxas")
_COMPLAINT = re.compile(r"^sccache: (?:error|warning|caused by).*\n?", re.MULTILINE)
_TIMED_OUT = re.compile(r'"cache_timeouts": ?[1-9]')
_STORAGE_TIMEOUT_SECONDS, _CONNECT_SECONDS, _START_SECONDS = 60, 3, 30
_REDIS_PORT = 6379
#: In an object, this is followed by the size of an entry, and then by the entry.
_ENTRY_START = b"kernelwright-shared-entry"


class Sccache:
    """A running server. Once it or its storage is down, it is left out for the rest of the build.

    sccache itself waits a minute for dead storage, and does so again for every step.
    """

    def __init__(self, settings: Settings, journal: Journal, env: process.Variables) -> None:
        self._settings, self._env = settings, env
        self._given_up = journal.folder / "sccache-is-down"

    def takes(self, step: str) -> bool:
        # sccache-dist would not send cudafe++ the module id that it is to read.
        fits = step in _FARM_STEPS or (step == "cudafe++" and self._settings.farm_cores is None)
        return fits and not self._given_up.exists() and not self.is_down()

    def is_down(self) -> bool:
        if address := self._settings.redis_address:
            try:
                socket.create_connection((address[0], address[1]), _CONNECT_SECONDS).close()
            except OSError:
                self._given_up.touch()
                return True
        return False

    def review(self, done: process.Measured) -> str:
        """Return the compiler's own messages."""
        is_slow = done.seconds >= _STORAGE_TIMEOUT_SECONDS
        if (done.status and _COMPLAINT.search(done.output)) or (is_slow and self._has_timed_out()):
            self._given_up.touch()
        return _COMPLAINT.sub("", done.output)

    def exchange(self, folder: Path, key: str, entry: Entry | None) -> Entry | None:
        """Store an entry under a key of our own, or without one, fetch it.

        sccache has no command for that. It is given a C file in `folder` that names the key and
        embeds a file, which it doesn't look at. In a lookup that is missing, so only a hit works.
        """
        source = f'__asm__(".data\\n.incbin \\"entry.data\\" /* {key} */");\n'
        (folder / "entry.c").write_text(source)
        if entry is not None:
            packed = pack(key, entry)
            size = len(packed).to_bytes(8, "little")
            (folder / "entry.data").write_bytes(_ENTRY_START + size + packed)
        command = [self._settings.sccache, self._settings.ccbin, "-c", "entry.c", "-o", "entry.o"]
        command.append("-v")  # With -v, sccache doesn't ask its farm.
        done = process.measure(command, env=self._env, cwd=folder, is_hopeless=self.is_down)
        self.review(done)
        if done.status:
            return None
        _, _, data = (folder / "entry.o").read_bytes().partition(_ENTRY_START)
        return unpack(key, data[8 : 8 + int.from_bytes(data[:8], "little")])

    def _has_timed_out(self) -> bool:
        command = [self._settings.sccache, "--show-stats", "--stats-format=json"]
        return bool(_TIMED_OUT.search(process.capture(command, env=self._env, check=False).stdout))


def with_sccache(settings: Settings, env: Environment) -> Settings:
    """Return the settings with sccache switched on, if the user asked for it and it starts.

    The server is started here, as one that a step started would inherit that step's folders.
    """
    if not env.switch(VARIABLE) or not settings.fast:
        return settings
    program = shutil.which("sccache", path=env.get("PATH"))
    if program is None:
        raise InputError(
            f"{VARIABLE} is on, but sccache is not on PATH.", "Install it.", code="no-sccache"
        )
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
    # From nvcc 13.3 on, cicc takes a flag that only later releases read rightly.
    needed = "0.18" if _release_in(cuda_version) >= (13, 3) else "0.10"
    if _release_in(sccache_version) < _release_in(needed):
        user = f"nvcc {cuda_version}" if cuda_version else "kernelwright"
        raise InputError(
            f"{sccache_version.strip()} is known to be broken with {user}.",
            f"Install sccache {needed} or newer, or unset {VARIABLE}.",
            code="old-sccache",
        )


def _release_in(text: str) -> tuple[int, int]:
    found = re.search(r"(\d+)\.(\d+)", text)
    return (int(found[1]), int(found[2])) if found else (0, 0)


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
