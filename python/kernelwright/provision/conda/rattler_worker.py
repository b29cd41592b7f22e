"""Solves and installs one conda prefix. A script, with JSON for its request and its answer.

rattler's threads can crash an interpreter as it exits, so they get a process of their own.
"""

import asyncio
import json
import os
import socket
import struct
import sys
import threading
import time
from pathlib import Path
from typing import NoReturn

#: Where Linux's `struct tcp_info` has the milliseconds since data last arrived.
_LAST_DATA_RECEIVED = struct.Struct("52xI")
#: Solving, unpacking and linking use more CPU time than this in a second. Waiting uses less.
_BUSY_SECONDS = 0.002


async def _install(
    specs: list[str],
    prefix: str,
    channel: str,
    cache: str,
    lists: str,
    subdir: str,
    machine: list[list[str]],
) -> list[list[str]]:
    import rattler
    from rattler.package_cache import PackageCache, ValidationMode

    virtual_packages = [
        rattler.GenericVirtualPackage(
            rattler.PackageName(name), rattler.Version(version), rattler.BuildString(build)
        )
        for name, version, build in machine
    ]
    config = rattler.Config.load_from_default_locations("kernelwright")
    client = rattler.Client.from_config(config)
    records = await rattler.solve(
        [channel],
        specs,
        platforms=[rattler.Platform(subdir), rattler.Platform("noarch")],
        gateway=rattler.Gateway.from_config(config, Path(lists), client),
        virtual_packages=virtual_packages,
    )
    if prefix:
        # This validation fetches a package again if files have gone from its download.
        downloads = PackageCache.new_layered([Path(cache)], validation_mode=ValidationMode.fast())
        await rattler.install(
            records,
            prefix,
            package_cache=downloads,
            client=client,
            platform=rattler.Platform(subdir),
            execute_link_scripts=False,
            show_progress=False,
        )
    return [
        [each.name.normalized, str(each.version), str(each.build), (each.sha256 or b"").hex()]
        for each in records
    ]


def _give_up_when_stalled(patience_seconds: int) -> NoReturn:
    """End the process once it has waited for a server that long, with no byte and no other work.

    rattler's own time-out limits a whole request, so it would cut off a slow download.
    """
    silent_seconds = 0
    while silent_seconds < patience_seconds:
        worked_before = time.process_time() - time.thread_time()
        time.sleep(1)
        worked = time.process_time() - time.thread_time() - worked_before
        is_waiting = worked < _BUSY_SECONDS and min(_silences(), default=0) >= 1
        silent_seconds = silent_seconds + 1 if is_waiting else 0
    _answer({"error": "stalled", "message": f"no data came for {patience_seconds} s"})


def _silences() -> list[float]:
    """The seconds since each of this process's TCP connections last received data."""
    silences = []
    for descriptor in os.listdir("/proc/self/fd"):
        try:
            if not os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                continue
            with socket.fromfd(int(descriptor), socket.AF_INET, socket.SOCK_STREAM) as connection:
                size = _LAST_DATA_RECEIVED.size
                facts = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, size)
        except OSError:
            continue  # It was closed meanwhile, or it is not TCP.
        silences.append(_LAST_DATA_RECEIVED.unpack(facts)[0] / 1000)
    return silences


def _answer(answer: object) -> NoReturn:
    print(json.dumps(answer), flush=True)
    os._exit(0)


def _main() -> None:
    request = json.loads(os.environ["_REQUEST"])
    sys.path[:] = request.pop("import_path")
    patience = request.pop("patience")
    threading.Thread(target=_give_up_when_stalled, args=[patience], daemon=True).start()
    try:
        answer: object = {"packages": asyncio.run(_install(**request))}
    except Exception as error:  # rattler's errors have no common base
        answer = {"error": type(error).__name__, "message": str(error).strip()}
    _answer(answer)


if __name__ == "__main__":
    _main()
