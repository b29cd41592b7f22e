"""What the wheel, the sdist and the metadata hook all say about the distribution.

Its version is its runtime's, with the CUDA label first in the local part.
"""

import io
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from email.parser import BytesHeaderParser
from pathlib import Path
from typing import NamedTuple

import setuptools
from packaging.tags import cpython_tags
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

import kernelwright
from kernelwright.builder.context import OLDEST_PYTHON
from kernelwright.compat import cuda_in_label, cuda_label, labelled, torches_that_load
from kernelwright.config import read_toml
from kernelwright.environment import Environment
from kernelwright.errors import ConfigError, ToolchainError
from kernelwright.jit.spec import Spec
from kernelwright.launcher.settings import CELL_VARIABLE, Settings
from kernelwright.project.checkout.snapshot import take_snapshot
from kernelwright.project.companion_settings import FROZEN_RUNTIME, Companion, binding_of
from kernelwright.toolchain.toolkit import choose_toolkit, find_toolkits
from kernelwright.toolchain.torch import import_path, installed_torch, required_torch
from kernelwright.versions import Release

#: With these, the runtime's backend would describe its compiled variant.
_NOT_PASSED = (CELL_VARIABLE, "KERNELWRIGHT_BUILD_NATIVE")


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


def version_of(companion: Companion, runtime: Version, env: Environment) -> Version:
    """Return the runtime's version with this build's label.

    A wheel that is built from an sdist keeps the sdist's version, as installers demand.
    """
    if label := companion.settings.label:
        return labelled(runtime, label)
    if cell := env.get(CELL_VARIABLE):
        return labelled(runtime, cuda_label(Release.of(Settings.read(cell).cuda_version)))
    if companion.runtime == companion.root / FROZEN_RUNTIME:
        return _stated_in(companion.root / "PKG-INFO")
    with_cuda = any(spec.cuda for spec in companion.specs)
    return labelled(runtime, cuda_label(_cuda_here(env) if with_cuda else None))


def require_true_label(version: Version, cuda: Release) -> None:
    """Refuse a version whose label names another CUDA major than the toolkit's."""
    promised = cuda_in_label(version.local or "")
    if promised and promised.major != cuda.major:
        raise ToolchainError(
            f"The version {version} promises CUDA {promised.major}, "
            f"but the toolkit is CUDA {cuda}.",
            f"Build with CUDA {promised.major}, "
            f"or pass the config setting label={cuda_label(cuda)}.",
            code="wrong-label",
        )


def runtime_version(runtime: Path, env: Environment) -> Version:
    """Return the runtime project's version. A dynamic one is asked of its own backend."""
    if (runtime / "PKG-INFO").is_file():
        return _stated_in(runtime / "PKG-INFO")
    document = read_toml(runtime / "pyproject.toml") or {}
    if stated := document.get("project", {}).get("version"):
        return _parsed(stated, runtime / "pyproject.toml")
    # An sdist states its version, and so builds without pyproject_hooks.
    from kernelwright.project.build_backend import call_hook

    variables = {name: text for name, text in env.variables.items() if name not in _NOT_PASSED}
    with tempfile.TemporaryDirectory(prefix="kernelwright-") as folder:
        # In a copy, as a backend may write into the tree that it is asked about.
        hook, out, lines = "prepare_metadata_for_build_wheel", Path(folder, "metadata"), list[str]()
        _, copy = take_snapshot(runtime, (), out, env).copy_into(Path(folder, "source"), env)
        if info := call_hook(hook, copy, out, {}, lines.append, Path(sys.executable), variables):
            return _stated_in(info / "METADATA")
    raise ConfigError(
        f"The version of {runtime} is dynamic, and its backend could not tell it:\n"
        + "\n".join(lines[-10:]),
        "List that project's build requirements among this one's.",
    )


def _cuda_here(env: Environment) -> Release:
    torch = installed_torch()
    toolkits = find_toolkits(env, import_path())
    if toolkits:
        return choose_toolkit(toolkits, torch).toolkit.release
    if torch and torch.cuda:
        return torch.cuda
    raise ToolchainError(
        "The version names a CUDA release, and there is neither a toolkit nor a torch to ask.",
        "Set CUDA_HOME, or pass a config setting such as label=cu130.",
    )


def _stated_in(file: Path) -> Version:
    return _parsed(BytesHeaderParser().parsebytes(file.read_bytes())["Version"], file)


def _parsed(text: object, file: Path) -> Version:
    try:
        return Version(str(text))
    except InvalidVersion:
        raise ConfigError(f"{file}: {text!r} is not a version.") from None
