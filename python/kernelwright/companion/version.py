"""A kernel-cache wheel's version: its runtime's, with the CUDA label first in the local part."""

from __future__ import annotations

import sys
import tempfile
from email.parser import BytesHeaderParser
from pathlib import Path

from packaging.version import InvalidVersion, Version

from kernelwright import process
from kernelwright.compat import cuda_in_label, cuda_label, labelled
from kernelwright.config import read_toml
from kernelwright.environment import Environment
from kernelwright.errors import ConfigError, ToolchainError
from kernelwright.launcher.settings import CELL_VARIABLE, Settings
from kernelwright.project.checkout.snapshot import take_snapshot
from kernelwright.project.companion_settings import FROZEN_RUNTIME, Companion
from kernelwright.toolchain.cuda import choose_toolkit, find_toolkits
from kernelwright.toolchain.torch import import_path, installed_torch
from kernelwright.versions import Release

#: With these, the runtime's backend would describe its compiled variant.
_NOT_PASSED = (CELL_VARIABLE, "KERNELWRIGHT_BUILD_NATIVE")
_ASK_THE_BACKEND = """
import functools, importlib, os, sys
out, name, *folders = sys.argv[1:]
sys.path[:1] = map(os.path.abspath, folders)
module, _, inner = name.partition(":")
backend = functools.reduce(getattr, filter(None, inner.split(".")), importlib.import_module(module))
backend.prepare_metadata_for_build_wheel(out)
"""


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
    system = document.get("build-system", {})
    backend = system.get("build-backend", "setuptools.build_meta:__legacy__")
    with tempfile.TemporaryDirectory(prefix="kernelwright-") as folder:
        # In a copy, as a backend may write into the tree that it is asked about.
        out = Path(folder, "metadata")
        out.mkdir()
        _, copy = take_snapshot(runtime, (), out, env).copy_into(Path(folder, "source"), env)
        command = [sys.executable, "-B", "-c", _ASK_THE_BACKEND, str(out), backend]
        variables = {name: text for name, text in env.variables.items() if name not in _NOT_PASSED}
        folders = system.get("backend-path", ())
        done = process.capture([*command, *folders], env=variables, cwd=copy, check=False)
        if done.status:
            raise ConfigError(
                f"The version of {runtime} is dynamic, and {backend} could not tell it:\n"
                + "\n".join(done.output.splitlines()[-10:]),
                "List that project's build requirements among this one's.",
            )
        return _stated_in(next(out.glob("*.dist-info/METADATA")))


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
