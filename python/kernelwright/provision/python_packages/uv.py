"""Running uv, through which every package index is reached, and choosing what it installs."""

import importlib.metadata
import json
import os
import re
import sys
import sysconfig
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from kernelwright import process
from kernelwright.compat import applies
from kernelwright.config import read_toml
from kernelwright.data import table
from kernelwright.environment import Environment
from kernelwright.errors import InputError, ProvisionError
from kernelwright.files import read_json, write_atomically
from kernelwright.platforms import Platform
from kernelwright.provision import pins
from kernelwright.provision.conda.interpreter import provision_interpreter
from kernelwright.provision.home import using_downloads, uv_variables
from kernelwright.provision.pins import LOCK_NAME, RELOCK, UNLOCKED, PythonPackage
from kernelwright.provision.python_packages.index_settings import (
    Access,
    other_certificates,
    user_access,
)
from kernelwright.reporting import say
from kernelwright.toolchain.torch import TorchInstall
from kernelwright.versions import FreeThreaded, Release, running_python

# Before Python 3.12, a thread can see this table half filled while another makes first use of it.
# Cells provision in threads, and `find_uv_bin` and `packaging` read it, so it is filled on import.
sysconfig.get_config_vars()

_QUERY = "kernelwright-query"
#: uv also finds "no solution" when it was turned away, and then says one of these.
_TURNED_AWAY = re.compile(r"could not be queried|returned a 403|network was disabled")
_NETWORK_ADVICE = (
    "Check the network, your login and the free disk space. "
    "To use a mirror, set UV_DEFAULT_INDEX or PIP_INDEX_URL."
)


class NoSuchWheelError(ProvisionError):
    """The index answered, and has no packages that fit."""

    code = "no-fitting-package"


def create_venv(
    prefix: Path,
    interpreter: Path,
    requirements: Sequence[str],
    pinned: Sequence[PythonPackage] | None,
    env: Environment,
    *options: str,
    excluded: Sequence[str] = (),
    access: Access | None = None,
) -> tuple[str, ...]:
    """Make a venv that meets `requirements`, and return name==version of all that it holds.

    Unless `pinned` is None, it may hold only those packages. `options` go to `uv pip install`.
    """
    run(["venv", "--no-project", "--python", interpreter, prefix], f"create {prefix}", env)
    return install(prefix, requirements, pinned, env, *options, excluded=excluded, access=access)


def install(
    prefix: Path,
    requirements: Sequence[str],
    pinned: Sequence[PythonPackage] | None,
    env: Environment,
    *options: str,
    excluded: Sequence[str] = (),
    access: Access | None = None,
) -> tuple[str, ...]:
    """Install into a venv that exists. All else is as for `create_venv`."""
    command = ["pip", "install", f"--python={prefix / 'bin/python'}", *options]
    goal, advice = f"install {', '.join(requirements)}", ""
    lists = {"excludes": excluded}
    if pinned is not None:
        pins.require_pinned_files(requirements, pinned)
        lists["constraints"] = [
            " --hash=sha256:".join([f"{pin.name}=={pin.version}", *pin.sha256]) for pin in pinned
        ]
        goal, advice = f"{goal} as {LOCK_NAME} has them", RELOCK
    _run_preferring(command, requirements, goal, env, advice=advice, lists=lists, access=access)
    forget_credentials(site_dir(prefix))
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
    access: Access | None = None,
    platform: Platform | None = None,
) -> list[dict[str, Any]]:
    """Return what an install would take, as entries of a pylock.toml.

    A file is fetched only if its index lists no hash. `options` go to `uv pip compile`.
    """
    with tempfile.TemporaryDirectory(prefix="kernelwright-") as folder:
        result = Path(folder, "pylock.toml")
        command = ["pip", "compile", f"--output-file={result}", "--generate-hashes"]
        command += [*target_options(python, platform or Platform.here(), env), *options]
        goal, lists = f"find {', '.join(requirements)}", {"excludes": excluded}
        _run_preferring(command, requirements, goal, env, lists=lists, access=access)
        entries: list[dict[str, Any]] = (read_toml(result) or {}).get("packages", [])
        return entries


def lock(
    project: Mapping[str, object],
    settings: Mapping[str, object],
    options: Sequence[str],
    goal: str,
    env: Environment,
    access: Access,
) -> list[dict[str, Any]]:
    """Return the packages of a made-up project's uv.lock, with a `url` for each of their files.

    Only `uv lock` tells the address of a file without fetching it for a hash.
    """
    import tomli_w

    document = {
        "project": {"name": _QUERY, "version": "0", **project},
        "tool": {"uv": {**settings, "workspace": {}}},
    }
    with tempfile.TemporaryDirectory(prefix="kernelwright-") as folder:
        write_atomically(Path(folder, "pyproject.toml"), tomli_w.dumps(document))
        run(["lock", f"--project={folder}", *options], goal, env, access=access)
        packages = (read_toml(Path(folder, "uv.lock")) or {})["package"]
    for package in packages:
        place = Path(folder, package["source"].get("registry") or package["source"].get("path", ""))
        for file in [*package.get("wheels", ()), package.get("sdist", {})]:
            file.setdefault("url", Path(os.path.normpath(place / file.get("path", ""))).as_uri())
    return [each for each in packages if each["name"] != _QUERY]


def _run_preferring(
    command: list[str], requirements: Sequence[str], goal: str, env: Environment, **options: Any
) -> None:
    """Run uv on `requirements`. If they conflict, try again without the versions that we prefer."""
    relaxed = [each.name if isinstance(each, Preferred) else each for each in requirements]
    try:
        run(command, goal, env, requirements=requirements, **options)
    except NoSuchWheelError:
        if relaxed == list(requirements):
            raise
        goal = goal.replace(", ".join(requirements), ", ".join(relaxed))
        run(command, goal, env, requirements=relaxed, **options)


def target_options(python: Release, platform: Platform, env: Environment) -> list[str]:
    """Return the options that choose packages for this Python on any such manylinux machine."""
    version = f"--python-version={Release(*python)}"
    interpreter = Path(sys.executable)
    if isinstance(python, FreeThreaded) != isinstance(running_python(), FreeThreaded):
        # uv has no option for the GIL, and asks the interpreter.
        interpreter = provision_interpreter(python, Platform.here(), env, UNLOCKED)
    return [f"--python={interpreter}", version, platform_option(platform)]


def platform_option(platform: Platform) -> str:
    return f"--python-platform={platform}-{platform.manylinux}"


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


def forget_credentials(site: Path) -> None:
    """Take the query out of each address that uv noted. It drops a login itself, but no token."""
    for file in site.glob("*.dist-info/direct_url.json"):
        origin, record = read_json(file), file.with_name("RECORD")
        if "?" in origin["url"]:
            write_atomically(file, json.dumps({**origin, "url": origin["url"].partition("?")[0]}))
            write_atomically(
                record, re.sub(rb"(direct_url\.json),.*", rb"\1,,", record.read_bytes())
            )


def run(
    arguments: process.Command,
    goal: str,
    env: Environment,
    advice: str = "",
    *,
    requirements: Sequence[str] = (),
    lists: Mapping[str, Sequence[str]] | None = None,
    access: Access | None = None,
) -> None:
    """Run uv. Should it fail, the error says that it could not `goal`.

    `lists` has the lines for options that take a file, such as "constraints".
    """
    import tomli_w
    from uv import find_uv_bin

    settings, variables = access or user_access(env)
    command = [find_uv_bin(), "--color=never", "--no-python-downloads", *arguments]
    with tempfile.TemporaryDirectory(prefix="kernelwright-") as name, using_downloads(env):
        files = {f"--{option}=": lines for option, lines in (lists or {}).items() if lines}
        if requirements:
            files["" if "compile" in arguments else "--requirements="] = requirements
        files["--config-file="] = [tomli_w.dumps(settings)]
        for number, (option, lines) in enumerate(files.items()):
            write_atomically(Path(name, str(number)), "\n".join(lines))
            command.append(f"{option}{name}/{number}")
        for trusted in ({}, *other_certificates(env)):
            own = variables | uv_variables(env) | trusted
            # From the root folder, uv finds no project whose [tool.uv] could apply.
            done = process.capture(command, env=own, cwd="/", check=False)
            if not done.status or "invalid peer certificate" not in done.stderr:
                break
    if done.status:
        tail = "\n".join(done.output.strip().splitlines()[-20:])
        message = f"uv could not {goal}:\n{tail}"
        if "No solution found" in done.stderr and not _TURNED_AWAY.search(done.stderr):
            raise NoSuchWheelError(message, advice or "Check those names and versions.")
        if "Hash mismatch" in done.stderr:
            raise ProvisionError(message, advice, code="wrong-hash")
        raise ProvisionError(message, advice or _NETWORK_ADVICE)


class Preferred(str):
    """One of our pins, as name==version. Its version gives way to all that the project requires."""

    @property
    def name(self) -> str:
        return self.partition("==")[0]


def parse_requirements(
    texts: Iterable[str], python: Release, platform: Platform | None = None
) -> list[Requirement]:
    """Parse requirements, and return those that apply to this Python, without their markers."""
    applying = []
    for text in texts:
        try:
            requirement = Requirement(text)
        except InvalidRequirement:
            raise InputError(
                f"{text!r} is not a requirement.",
                'Write it like "numpy>=2" or "name @ URL".',
                code="bad-requirement",
            ) from None
        if applies(requirement, python, platform=platform):
            requirement.marker = None
            requirement.name = canonicalize_name(requirement.name)
            applying.append(requirement)
    return applying


def with_build_tools(
    wanted: Sequence[Requirement], python: Release, torch: TorchInstall | None
) -> list[str]:
    """Add our pinned build tools to `wanted`. A pin gives way where the project rules it out."""
    floor = _oldest_setuptools(torch, python)
    kept = [each for each in wanted if _is_kept(each, floor, torch)]
    kept.append(Requirement(f"setuptools>={floor}"))
    pins = {pin.name: pin for pin in parse_requirements(table("pins")["build_tools"], python)}
    rest = [each for each in kept if each.name not in pins or not _admits(each, pins[each.name])]
    for requirement in rest:
        pins.pop(requirement.name, None)
    # Where the pins meet all that is wanted, they stand alone, so that projects share them.
    required = sorted(set(map(str, kept))) if rest else []
    return [*required, *map(Preferred, pins.values())]


def _is_kept(wanted: Requirement, floor: Version, torch: TorchInstall | None) -> bool:
    if wanted.name == "torch" and torch:
        if wanted.url or not wanted.specifier.contains(torch.version, prereleases=True):
            say(f"The project asks for {wanted}; using this cell's torch {torch.version} instead")
        return False
    if wanted.name == "setuptools" and not _reaches(wanted.specifier, floor):
        say(f"The project asks for {wanted}, but the build needs {floor} or newer; overriding it")
        return False
    return True


def _admits(requirement: Requirement, pin: Requirement) -> bool:
    (pinned,) = pin.specifier
    return not (requirement.url or requirement.extras) and pinned.version in requirement.specifier


def _reaches(specifiers: SpecifierSet, floor: Version) -> bool:
    """Whether no clause caps the version below `floor`."""
    return all(
        clause.operator in (">", ">=", "!=")
        or clause.contains(str(floor))
        or Version(clause.version.removesuffix(".*")) > floor
        for clause in specifiers
    )


def _oldest_setuptools(torch: TorchInstall | None, python: Release) -> Version:
    path = [str(torch.site_dir)] if torch else []
    floors = [
        Version(clause.version)
        for found in importlib.metadata.distributions(name="torch", path=path)
        for needed in parse_requirements(found.requires or (), python)
        for clause in needed.specifier
        if needed.name == "setuptools" and clause.operator == ">="
    ]
    return max([Version(table("pins")["oldest_setuptools"]), *floors])
