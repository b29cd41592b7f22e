"""auditwheel and patchelf, pinned, in an environment of their own."""

from __future__ import annotations

import sys
from pathlib import Path

from kernelwright.data import table
from kernelwright.environment import Environment
from kernelwright.provision.conda import channel
from kernelwright.provision.install_dir import InstallDir
from kernelwright.provision.pins import UNLOCKED, Pins
from kernelwright.provision.python_packages import uv


def provision_wheel_tools(env: Environment, pins: Pins = UNLOCKED) -> Path:
    """Install both programs if need be, and return their folder. auditwheel needs it on PATH."""
    directory, tools = wheel_tools_dir(env, pins), table("pins")["wheel_tools"]

    def install() -> tuple[str, ...]:
        return uv.create_venv(
            directory.folder,
            Path(sys.executable),
            tools,
            pins.wheel_tools,
            env,
            "--compile-bytecode",
        )

    directory.ensure(install, env)
    return directory.folder / "bin"


def wheel_tools_dir(env: Environment, pins: Pins) -> InstallDir:
    tools = table("pins")["wheel_tools"]
    recipe = [channel.subdir(), *tools, *map(repr, pins.wheel_tools or ())]
    return InstallDir.named(
        env.home / "envs/wheel-tools", recipe, " and ".join(tools), "bin/python"
    )
