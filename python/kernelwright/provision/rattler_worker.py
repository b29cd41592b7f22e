"""Solves and installs one conda prefix. A script, with JSON for its argument and its answer.

rattler's threads can crash an interpreter as it exits, so they get a process of their own.
"""

from __future__ import annotations

import asyncio
import json
import os
import sys
from pathlib import Path


async def _install(specs: list[str], prefix: str, channel: str, cache: str) -> list[list[str]]:
    import rattler

    config = rattler.Config.load_from_default_locations("kernelwright")
    client = rattler.Client.from_config(config)
    records = await rattler.solve(
        [channel],
        specs,
        gateway=rattler.Gateway.from_config(config, Path(cache, "repodata"), client),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    if prefix:
        await rattler.install(
            records,
            prefix,
            cache_dir=Path(cache, "packages"),
            client=client,
            execute_link_scripts=False,
            show_progress=False,
        )
    return [
        [each.name.normalized, str(each.version), str(each.build), (each.sha256 or b"").hex()]
        for each in records
    ]


def _main() -> None:
    request = json.loads(sys.argv[1])
    sys.path[:] = request.pop("import_path")
    try:
        answer: object = {"packages": asyncio.run(_install(**request))}
    except Exception as error:  # rattler's errors have no common base
        answer = {"error": type(error).__name__, "message": str(error).strip()}
    print(json.dumps(answer), flush=True)
    os._exit(0)


if __name__ == "__main__":
    _main()
