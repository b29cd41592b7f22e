"""Running uv with the user's index and network settings, and none of their other ones."""

from __future__ import annotations

import configparser
import importlib.metadata
import os
import platform
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kernelwright import process
from kernelwright.config import read_toml
from kernelwright.data import table
from kernelwright.environment import Environment
from kernelwright.errors import ProvisionError
from kernelwright.files import write_atomically
from kernelwright.provision import pins
from kernelwright.provision.conda.interpreter import provision_interpreter
from kernelwright.provision.home.in_use import using_downloads
from kernelwright.provision.home.room import uv_variables
from kernelwright.provision.pins import LOCK_NAME, RELOCK, UNLOCKED, PythonPackage
from kernelwright.versions import FreeThreaded, Release, running_python

# Before Python 3.12, a thread can see this table half filled while another makes first use of it.
# Cells provision in threads, and `find_uv_bin` and `packaging` read it, so it is filled on import.
sysconfig.get_config_vars()

# Each of these would change what is installed, or where.
_AMBIENT_PREFIXES = (
    *("PYTHON", "VIRTUAL_ENV", "CONDA_PREFIX", "UV_PYTHON", "UV_SYSTEM_PYTHON", "UV_PROJECT"),
    *("UV_MANAGED_PYTHON", "UV_NO_MANAGED_PYTHON", "UV_VENV_", "UV_WORKING_DIR", "UV_CONSTRAINT"),
    *("UV_OVERRIDE", "UV_TORCH_BACKEND", "UV_COMPILE_BYTECODE", "UV_REQUIRE_HASHES"),
    "UV_NO_VERIFY_HASHES",
)
_PATH_VARIABLES = ("UV_CACHE_DIR", "UV_CONFIG_FILE", "SSL_CERT_FILE")
_ADVICE = (
    "Check the names and versions, the network and the free disk space. "
    "To use a mirror, set UV_DEFAULT_INDEX or PIP_INDEX_URL."
)


class NoSuchWheelError(ProvisionError):
    """The index answered, and has no packages that fit."""


def create_venv(
    prefix: Path,
    interpreter: Path,
    requirements: Sequence[str],
    pinned: Sequence[PythonPackage] | None,
    env: Environment,
    *options: str,
    excluded: Sequence[str] = (),
) -> tuple[str, ...]:
    """Make a venv that meets `requirements`, and return name==version of all that it holds.

    Unless `pinned` is None, it may hold only those packages. `options` go to `uv pip install`.
    """
    run(["venv", "--no-project", "--python", interpreter, prefix], f"create {prefix}", env)
    write_atomically(prefix / "excluded.txt", "\n".join(excluded))
    command = ["pip", "install", f"--python={prefix / 'bin/python'}", *options]
    command.append(f"--excludes={prefix / 'excluded.txt'}")
    goal, advice = f"install {', '.join(requirements)}", _ADVICE
    if pinned is not None:
        pins.require_pinned_files(requirements, pinned)
        write_atomically(prefix / "locked.txt", "\n".join(map(pins.constraint, pinned)))
        command += [f"--constraints={prefix / 'locked.txt'}", "--verify-hashes"]
        goal, advice = f"{goal} as {LOCK_NAME} has them", RELOCK
    run([*command, "--", *requirements], goal, env, advice)
    packages = installed_packages([site_dir(prefix)])
    if pinned is not None:
        pins.require_only(pinned, packages)
    return packages


def resolve(
    requirements: Sequence[str],
    python: Release,
    env: Environment,
    *options: str,
    excluded: Sequence[str] = (),
) -> list[dict[str, Any]]:
    """Return what an install would take, as entries of a pylock.toml. No wheel is fetched.

    Each entry gains the `url` of its wheel and sdist. `options` go to `uv pip compile`.
    """
    with tempfile.TemporaryDirectory(prefix="kernelwright-") as name:
        wanted, unwanted, result = (Path(name, each) for each in ("in", "not", "pylock.toml"))
        write_atomically(unwanted, "\n".join(excluded))
        write_atomically(wanted, "\n".join(requirements))
        command = ["pip", "compile", str(wanted), f"--output-file={result}", "--generate-hashes"]
        command += [f"--excludes={unwanted}", *target_options(python, env), *options]
        run(command, f"find {', '.join(requirements)}", env)
        entries: list[dict[str, Any]] = (read_toml(result) or {}).get("packages", [])
        for entry in entries:
            file = next(iter(entry.get("wheels", ())), None) or entry.get("archive", {})
            entry["url"] = file.get("url") or Path(name, file.get("path", "")).resolve().as_uri()
            if "path" in entry.get("sdist", ()):
                entry["sdist"]["url"] = Path(name, entry["sdist"]["path"]).resolve().as_uri()
        return entries


def target_options(python: Release, env: Environment) -> list[str]:
    """Return the options that choose packages for this Python on any manylinux machine."""
    system = f"{platform.machine()}-manylinux_{table('pins')['glibc'].replace('.', '_')}"
    version = f"--python-version={Release(*python)}"
    interpreter = Path(sys.executable)
    if isinstance(python, FreeThreaded) != isinstance(running_python(), FreeThreaded):
        # uv has no option for the GIL, and asks the interpreter.
        interpreter = provision_interpreter(python, env, UNLOCKED)
    return [f"--python={interpreter}", version, f"--python-platform={system}"]


def index_options(index: str | None) -> list[str]:
    """Return the options that put `index`, if there is one, before the user's own."""
    return [f"--index={index}"] if index else []


def site_dir(prefix: Path) -> Path:
    return next(prefix.glob("lib/python*/site-packages"))


def installed_packages(site_dirs: Sequence[Path]) -> tuple[str, ...]:
    """Return name==version of each package that an import from these folders would find."""
    versions: dict[str, str] = {}
    for found in importlib.metadata.distributions(path=[str(folder) for folder in site_dirs]):
        metadata = found.metadata
        if "Name" in metadata:
            versions.setdefault(metadata["Name"].lower().replace("_", "-"), metadata["Version"])
    return tuple(f"{name}=={version}" for name, version in sorted(versions.items()))


def clean_variables(env: Environment) -> dict[str, str]:
    """Return the variables for uv: the user's index and network settings, also from pip's."""
    variables = {
        name: value
        for name, value in env.variables.items()
        if not name.startswith(_AMBIENT_PREFIXES) and name != "UV_EXCLUDE"
    }
    if not (env.get("UV_DEFAULT_INDEX") or env.get("UV_INDEX_URL")) and (url := _pip_index(env)):
        variables["UV_DEFAULT_INDEX"] = url
    if not env.get("SSL_CERT_FILE") and (certificates := env.get("PIP_CERT")):
        variables["SSL_CERT_FILE"] = certificates
    for name in _PATH_VARIABLES:
        if variables.get(name):
            variables[name] = os.path.abspath(variables[name])
    return variables


def _pip_index(env: Environment) -> str | None:
    if url := env.get("PIP_INDEX_URL"):
        return url
    home = Path(env.get("HOME") or os.path.expanduser("~"))
    config = Path(env.get("XDG_CONFIG_HOME") or home / ".config")
    uv_files = (f"{config}/uv/uv.toml", "/etc/uv/uv.toml", env.get("UV_CONFIG_FILE") or "")
    if any(map(os.path.exists, uv_files)):
        return None
    files = ("/etc/pip.conf", home / ".pip/pip.conf", config / "pip/pip.conf")
    parser = configparser.RawConfigParser()
    try:
        parser.read([*files, env.get("PIP_CONFIG_FILE") or ""])
    except (configparser.Error, UnicodeError):
        return None
    urls = (parser.get(section, "index-url", fallback="") for section in ("install", "global"))
    return next(filter(None, urls), None)


def run(arguments: process.Command, goal: str, env: Environment, advice: str = _ADVICE) -> None:
    """Run uv. Should it fail, the error says that it could not `goal`."""
    from uv import find_uv_bin

    command = [find_uv_bin(), "--color=never", "--no-python-downloads", *arguments]
    if arguments[0] == "pip" and (env.switch("UV_NO_INDEX") or env.switch("PIP_NO_INDEX")):
        command.insert(command.index("pip") + 2, "--no-index")  # uv itself reads neither.
    # From the root folder, uv finds no project whose [tool.uv] could apply.
    with using_downloads(env.home):
        variables = clean_variables(env) | uv_variables(env)
        done = process.capture(command, env=variables, cwd="/", check=False)
    if done.status:
        tail = "\n".join(done.output.strip().splitlines()[-20:])
        kind = NoSuchWheelError if "No solution found" in done.stderr else ProvisionError
        raise kind(f"uv could not {goal}:\n{tail}", advice)
