"""What the wheel, the sdist and the metadata hook all say about the distribution."""

from __future__ import annotations

import io
import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import setuptools
from packaging.tags import cpython_tags
from packaging.utils import canonicalize_name
from packaging.version import Version

import kernelwright
from kernelwright.builder.library import OLDEST_PYTHON
from kernelwright.companion.version import runtime_version, version_of
from kernelwright.compat import torches_that_load
from kernelwright.config import read_toml
from kernelwright.environment import Environment
from kernelwright.errors import ConfigError
from kernelwright.jit.spec import Spec
from kernelwright.project.companion_settings import Companion, binding_of
from kernelwright.toolchain.torch import installed_torch, required_torch


class Described(NamedTuple):
    """The name, version and metadata of a kernel-cache distribution."""

    name: str
    version: Version
    runtime_version: Version
    #: The core metadata.
    text: str
    tag: str
    licenses: list[Path]

    @property
    def stem(self) -> str:
        return f"{canonicalize_name(self.name).replace('-', '_')}-{self.version}"

    def dist_info(self) -> dict[str, bytes]:
        wheel = (
            f"Wheel-Version: 1.0\nGenerator: kernelwright {kernelwright.__version__}\n"
            f"Root-Is-Purelib: false\nTag: {self.tag}\n"
        )
        files = {"METADATA": self.text.encode(), "WHEEL": wheel.encode()}
        files |= {f"licenses/{each}": each.read_bytes() for each in self.licenses}
        return {f"{self.stem}.dist-info/{name}": content for name, content in files.items()}


def describe(companion: Companion, env: Environment, *, for_wheel: bool) -> Described:
    """Return the metadata of the project, which must be in the working folder, as in PEP 517."""
    project = (read_toml(companion.root / "pyproject.toml") or {}).get("project", {})
    if "name" not in project or "version" not in project.get("dynamic", ()):
        raise ConfigError(
            "pyproject.toml: a kernel-cache project has a name, and its runtime's version.",
            'Under [project], write name = "mypkg-kernel-cache" and dynamic = ["version"].',
        )
    runtime = runtime_version(companion.runtime, env)
    version = version_of(companion, runtime, env)
    distribution = setuptools.Distribution({"version": str(version), "packages": []})
    try:
        distribution.parse_config_files()
    except ValueError as error:
        raise ConfigError(f"pyproject.toml: {error}") from None
    distribution.metadata.write_pkg_file(written := io.StringIO())
    head, _, body = written.getvalue().partition("\n\n")
    needs = _torch_requirement(companion.specs) if for_wheel else []
    fields = [head.rstrip("\n"), *(f"Requires-Dist: {each}" for each in needs)]
    text = "\n".join([*fields, "Dynamic: requires-dist", "", body])
    licenses = [Path(each) for each in getattr(distribution.metadata, "license_files", None) or ()]
    return Described(project["name"], version, runtime, text, _tag(companion.specs), licenses)


def _torch_requirement(specs: Sequence[Spec]) -> list[str]:
    binding = binding_of(specs)
    if binding.torch_abi == "none":
        return []
    floor = binding.stable_abi if binding.torch_abi == "stable" else None
    # For the stable ABI, the requirement can be stated before any torch is installed.
    torch = installed_torch() if floor else required_torch()
    return [f"torch{torches_that_load(torch.version if torch else str(floor), floor)}"]


def _tag(specs: Sequence[Spec]) -> str:
    platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
    if any(spec.needs_one_python for spec in specs):
        return str(next(iter(cpython_tags(sys.version_info[:2], platforms=[platform]))))
    if any(spec.uses_torch for spec in specs):
        return "cp{}{}-abi3-{}".format(*OLDEST_PYTHON, platform)
    return f"py3-none-{platform}"
