"""What a source holds and declares, read without running it."""

import ast
import contextlib
import importlib.metadata
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import Version

from kernelwright.config import read_toml
from kernelwright.errors import InputError
from kernelwright.install.sources.fetching import Source
from kernelwright.install.sources.known_names import where_it_lives
from kernelwright.install.target.packages import (
    UNKNOWN_VERSION,
    Package,
    package_of,
    requirements_among,
)
from kernelwright.project.setup_script import read_setup_script

#: A template of a source counts too, as in kernel.cu.in.
_NATIVE = re.compile(r"\.(?:c|cc|cpp|cxx|h|hpp|cu|cuh|hip|pyx)(?:\.(?:in|j2|jinja2?|template))?$")
_CUDA = re.compile(r"\.cu(?:\.\w+)?$")
_COMPILES = re.compile(
    rb"ext_modules|cmdclass|cmake|meson|scikit.build|kernelwright", re.IGNORECASE
)
_BUILD_FILES = ("setup.py", "pyproject.toml")
_DEEPEST_PROJECT = 3


def require_native_sources(source: Source) -> None:
    """Refuse a download with nothing to compile. It may be a stranger's, under a famous name."""
    if source.is_fetched and not has_native_sources(source):
        raise InputError(
            f"{source.name} holds no C, C++ or CUDA source, so none of its code was run.",
            where_it_lives(source.name)
            or "If it is the package that you want, install it with pip.",
            code="no-sdist",
        )


def has_native_sources(source: Source) -> bool:
    return any(map(_NATIVE.search, _file_names(source.top)))


def builds_kernels(source: Source) -> bool:
    """Whether it has CUDA sources, and a build that compiles something."""
    compiles = _COMPILES.search(_build_text(source.folder))
    return bool(compiles) and any(map(_CUDA.search, _file_names(source.top)))


def is_extension(source: Source) -> bool:
    """Whether its build needs a toolkit or torch, which an ordinary installer would not bring."""
    uses_torch = b"cpp_extension" in _build_text(source.folder)
    return builds_kernels(source) or (uses_torch and has_native_sources(source))


def require_project(source: Source, location: str) -> None:
    """Refuse a folder that can't be built, and name the projects that lie further down in it."""
    if any((source.folder / name).is_file() for name in _BUILD_FILES):
        return
    patterns = [
        "*/" * depth + name for depth in range(1, _DEEPEST_PROJECT + 1) for name in _BUILD_FILES
    ]
    folders = dict.fromkeys(
        file.parent for each in patterns for file in sorted(source.folder.glob(each))
    )
    inner = [each for each in folders if is_extension(source._replace(folder=each))]
    commands = []
    for folder in inner or folders:
        place = os.path.relpath(folder)
        if source.is_fetched:
            place = f"{location.partition('#')[0]}#subdirectory={folder.relative_to(source.top)}"
        commands.append(f"\n  kernelwright install {shlex.quote(place)}")
    advice = "Name the folder that holds the project" + (":" if commands else ".")
    message = f"{source.name} has no setup.py or pyproject.toml."
    raise InputError(message, advice + "".join(commands[:8]), code="no-project")


def declared_package(source: Source) -> Package:
    """Return the name, version and requirements, as far as metadata or constants give them."""
    with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):
        if (source.folder / "PKG-INFO").is_file():
            return package_of(importlib.metadata.PathDistribution(source.folder))
    match read_toml(source.folder / "pyproject.toml"):
        case {"project": dict(declared)}:
            pass
        case _:
            declared = dict(_constants_of_setup(source.folder))
    version = UNKNOWN_VERSION
    with contextlib.suppress(ValueError):
        version = Version(str(declared.get("version")))
    requires = requirements_among(map(str, declared.get("dependencies", ())))
    name = re.sub(r"[^\w.-]+", "-", str(declared.get("name", source.name)), flags=re.ASCII)
    return Package(canonicalize_name(name), version, requires)


def _constants_of_setup(project: Path) -> Iterator[tuple[str, object]]:
    for node in read_setup_script(project / "setup.py").nodes:
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("setup"):
            for keyword in node.keywords:
                with contextlib.suppress(TypeError, ValueError):
                    key = "dependencies" if keyword.arg == "install_requires" else str(keyword.arg)
                    yield key, ast.literal_eval(keyword.value)


def _file_names(folder: Path) -> Iterator[str]:
    for _, subfolders, names in os.walk(folder):
        if "pyvenv.cfg" in names:
            subfolders.clear()
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        yield from names


def _build_text(project: Path) -> bytes:
    files = filter(Path.is_file, map(project.joinpath, _BUILD_FILES))
    return b"".join(file.read_bytes() for file in files)
