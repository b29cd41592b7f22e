"""An installed torch, read from its files: importing it takes seconds."""

import ast
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelwright.errors import ToolchainError
from kernelwright.versions import Release

_HEADER_FOLDERS = ("ATen", "c10", "caffe2", "pybind11", "torch")
_ABI_SETTING = re.compile(rb"_GLIBCXX_USE_CXX11_ABI=([01])")


@dataclass(frozen=True)
class TorchInstall:
    #: The package's folder.
    root: Path
    version: str
    cuda: Release | None
    hip: str | None
    cxx11_abi: bool

    @property
    def release(self) -> Release:
        return Release.of(self.version)

    @property
    def shared_include_dir(self) -> Path | None:
        """The environment's own include folder, if the headers lie there, as conda's do."""
        shared = Path(os.path.normpath(self.root / "../../../../include"))
        is_shared = not (self.root / "include/c10").exists() and (shared / "c10").is_dir()
        return shared if is_shared else None

    @property
    def include_dirs(self) -> tuple[Path, ...]:
        folder = self.shared_include_dir or self.root / "include"
        return folder, folder / "torch/csrc/api/include"

    @property
    def own_header_dirs(self) -> list[Path]:
        """The folders that hold torch's headers and no others."""
        shared = self.shared_include_dir
        return [shared / name for name in _HEADER_FOLDERS] if shared else [self.root / "include"]

    @property
    def library_dir(self) -> Path:
        return self.root / "lib"

    @property
    def site_dir(self) -> Path:
        return self.root.parent


def find_torch(search_path: Sequence[Path]) -> TorchInstall | None:
    """Return the torch that an import would find on `search_path`, or None."""
    for folder in search_path:
        if (folder / "torch/version.py").is_file():
            return _read_torch(folder.absolute() / "torch")
    return None


def import_path() -> list[Path]:
    return [Path(entry).absolute() for entry in sys.path]


def installed_torch() -> TorchInstall | None:
    """Return the torch of the running Python, or None."""
    return find_torch(import_path())


def required_torch() -> TorchInstall:
    torch = installed_torch()
    if torch is None:
        raise ToolchainError(
            f"Compiling needs torch, and there is none in {sys.prefix}.",
            "Install it, and build with `pip install --no-build-isolation .`, "
            "so that the extension fits the torch that will load it.",
            code="no-torch",
        )
    return torch


def _read_torch(root: Path) -> TorchInstall:
    facts = _string_constants(root / "version.py")
    version, cuda = facts.get("__version__", ""), facts.get("cuda")
    if not re.match(r"\d+\.\d+", version):
        raise ToolchainError(
            f"{root / 'version.py'} gives no version.", "Reinstall torch.", code="broken-torch"
        )
    return TorchInstall(
        root, version, Release.of(cuda) if cuda else None, facts.get("hip"), _cxx11_abi(root)
    )


def _string_constants(module: Path) -> dict[str, str]:
    """Return the strings that a module assigns at its top level, without running it."""
    try:
        statements = ast.parse(module.read_bytes()).body
    except (OSError, SyntaxError, ValueError) as error:
        raise ToolchainError(
            f"{module} can't be read: {error}.", "Reinstall torch.", code="broken-torch"
        ) from None
    constants = {}
    for statement in statements:
        match statement:
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=ast.Constant(value=str(text)))
                | ast.AnnAssign(target=ast.Name(id=name), value=ast.Constant(value=str(text)))
            ):
                constants[name] = text
    return constants


def _cxx11_abi(root: Path) -> bool:
    config = root / "share/cmake/Torch/TorchConfig.cmake"
    setting = _ABI_SETTING.search(config.read_bytes()) if config.is_file() else None
    # The setting left this file when torch dropped the old ABI.
    return setting is None or setting[1] == b"1"
