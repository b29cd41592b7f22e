"""Bring the tables in python/kernelwright/data up to date. Review the diff, and run the tests.

Packages are found as in a build, so mirrors work. A CUDA release that is new to the table is
installed, since only its nvcc and headers know its archs and its newest GCC.
"""

import argparse
import json
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.version import Version

from kernelwright import data, process
from kernelwright.environment import Environment
from kernelwright.errors import ProvisionError, reported
from kernelwright.files import write_if_changed
from kernelwright.provision.conda import channel
from kernelwright.provision.conda.toolchain import provision_toolchain
from kernelwright.provision.python_packages import uv
from kernelwright.versions import Release

Table = dict[str, Any]

_OLDEST_PYTHON = Release(3, 10)


def refreshed_pins(pins: Table, env: Environment) -> Table:
    """setuptools stays: projects and torch cap it, so a person chooses it."""

    def newest(text: str) -> str:
        pin = Requirement(text)
        if pin.name == "setuptools":
            return text
        version = _versions([pin.name], _OLDEST_PYTHON, env)[pin.name]
        return text.replace(str(pin.specifier), f"=={version}")

    return pins | {key: [*map(newest, pins[key])] for key in ("build_tools", "wheel_tools")}


def refreshed_torch(known: Table, env: Environment) -> Table:
    latest = known[max(known, key=Release.of)]
    python = Release.of(latest["newest_python"])
    found = {}
    for release in _newer(known, lambda cap: _versions([f"torch{cap}"], python, env)["torch"]):
        minors = range(Release.of(latest["oldest_python"]).minor, python.minor + 2)
        pythons = [Release(3, each) for each in minors if _has_torch(release, each, env)]
        needs = _versions([f"torch=={release}.*"], python, env)
        runtime = next(needs[name] for name in needs if name.startswith("nvidia-cuda-runtime"))
        found[str(release)] = {
            "cuda": str(Release.of(runtime)),
            "oldest_python": str(pythons[0]),
            "newest_python": str(pythons[-1]),
            "cxx_std": latest["cxx_std"],
            "newest_patch": Version(needs["torch"]).micro,
            "oldest_free_threaded": latest["oldest_free_threaded"],
            "cudas": str(Release.of(runtime)),
        }
        print(f"torch {release}: check that its headers still take C++{latest['cxx_std']}.")
        print(f"torch {release}: add the other CUDA versions that PyTorch's RELEASE.md lists.")
    return known | dict(reversed(found.items()))


def refreshed_cuda(known: Table, env: Environment) -> Table:
    def newest_nvcc(cap: str) -> str:
        packages = channel.install([f"cuda-nvcc-impl{cap}"], None, env)
        return next(each.version for each in packages if each.name == "cuda-nvcc-impl")

    releases = sorted(_newer(known, newest_nvcc))
    return known | {str(release): cuda_facts(release, env) for release in releases}


def cuda_facts(release: Release, env: Environment) -> Table:
    toolkit = provision_toolchain(release, env).toolkit
    header = next(toolkit.root.glob("targets/*/include/crt/host_config.h")).read_text("utf-8")
    usage = process.capture([toolkit.nvcc, "--help"], env=env.variables)
    names = set(re.findall(r"'sm_(\d+)(\d)([af]?)'", usage.stdout))
    archs = sorted(names, key=lambda name: (int(name[0]), *name[1:]))
    return {
        "newest_gcc": int(re.findall(r"#if __GNUC__ > (\d+)\s+#error", header)[0]),
        "archs": " ".join("{}.{}{}".format(*name) for name in archs),
    }


def _newer(known: Table, newest_under: Callable[[str], str]) -> Iterator[Release]:
    """Newest first, until one that the table has."""
    release = Release.of(newest_under(""))
    while release > max(map(Release.of, known)):
        yield release
        release = Release.of(newest_under(f"<{release}"))


def _has_torch(release: Release, python_minor: int, env: Environment) -> bool:
    try:
        return bool(_versions([f"torch=={release}.*"], Release(3, python_minor), env))
    except ProvisionError as error:
        if isinstance(error, uv.NoSuchWheelError):
            return False
        raise


def _versions(requirements: list[str], python: Release, env: Environment) -> dict[str, str]:
    return {each["name"]: each["version"] for each in uv.resolve(requirements, python, env)}


def _one_row_a_line(rows: Table) -> str:
    lines = (f"  {json.dumps(key)}: {json.dumps(row)}" for key, row in rows.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing; fail if one is stale")
    parser.add_argument("--data", type=Path, default=Path(data.__file__).parent, metavar="DIR")
    options, env, stale = parser.parse_args(), Environment.current(), False
    for name, refresh in (
        ("pins", refreshed_pins),
        ("torch", refreshed_torch),
        ("cuda", refreshed_cuda),
    ):
        path = options.data / f"{name}.json"
        old = json.loads(path.read_bytes())
        new = refresh(old, env)
        changed = [key for key in new if new[key] != old.get(key)]
        print(f"{path.name}: {', '.join(changed) or 'up to date'}")
        stale = stale or bool(changed)
        if changed and not options.check:
            text = json.dumps(new, indent=2) + "\n" if name == "pins" else _one_row_a_line(new)
            write_if_changed(path, text)
    return int(stale and options.check)


if __name__ == "__main__":
    with reported():
        sys.exit(main())
