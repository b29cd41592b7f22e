"""Describe an extension. That needs no torch, toolkit or device."""

from __future__ import annotations

import glob
import inspect
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import setuptools

from kernelwright.compile.command_line import SOURCE_SUFFIXES
from kernelwright.compile.plan import Library
from kernelwright.errors import InputError, did_you_mean, reported
from kernelwright.process import StrPath
from kernelwright.versions import FIRST_STABLE_ABI, Release

_HEADER_SUFFIXES = (".h", ".hh", ".hpp", ".hxx", ".cuh", ".inl", ".inc", ".ipp", ".tpp")
_FLAG_KINDS = ("cxx", "nvcc", "nvcc_dlink")
_OWN_KEYWORDS = ("stable_abi", "py_limited_api", "dlink", "dlink_libraries")


class CppExtension(setuptools.Extension):
    """A torch extension in C++. Takes the arguments of torch's own, globs, and `stable_abi`."""

    uses_cuda = False

    def __init__(
        self,
        name: str,
        sources: StrPath | Iterable[StrPath],
        *args: Any,
        stable_abi: str | None = None,
        py_limited_api: bool | None = None,
        dlink: bool = False,
        dlink_libraries: Sequence[str] = (),
        **kwargs: Any,
    ) -> None:
        with reported():
            _check_arguments(name, kwargs)
            self.stable_abi = None if stable_abi is None else _stable_release(name, stable_abi)
            files = _expanded(name, sources)
        limited = self.stable_abi is not None if py_limited_api is None else py_limited_api
        super().__init__(name, files, *args, py_limited_api=limited, **kwargs)
        # The launcher sees for itself when a device link is due, so `dlink` has nothing to switch.
        self.libraries = [*self.libraries, *dlink_libraries]

    def library(self) -> Library:
        """Read when the build starts, as a setup.py may change an extension after making it."""
        flags: Any = self.extra_compile_args
        flags = flags if isinstance(flags, Mapping) else dict.fromkeys(("cxx", "nvcc"), flags)
        sources = _absolute(self.sources)
        for source in sources:
            if not source.is_file():
                raise InputError(f"{self.name}: the source {source} does not exist.")
        run_paths = [f"-Wl,-rpath,{folder}" for folder in self.runtime_library_dirs]
        return Library(
            name=self.name,
            sources=sources,
            cuda=self.uses_cuda or any(source.suffix == ".cu" for source in sources),
            include_dirs=_absolute(self.include_dirs),
            macros=[
                (name, None if value is None else str(value)) for name, value in self.define_macros
            ],
            undefined_macros=self.undef_macros,
            cxx_flags=list(flags.get("cxx", ())),
            nvcc_flags=list(flags.get("nvcc", ())),
            library_dirs=_absolute(self.library_dirs),
            libraries=self.libraries,
            link_flags=[*self.extra_link_args, *run_paths],
            extra_objects=_absolute(self.extra_objects),
            depends=_absolute(self.depends),
            stable_abi=self.stable_abi,
            limited_api=self.py_limited_api,
        )

    def own_files(self) -> list[str]:
        """The sources, and the project's headers beside them and in the include folders."""
        here = Path.cwd()
        folders = {source.parent for source in _absolute(self.sources)}
        headers = [
            path
            for folder in folders.union(_absolute(self.include_dirs))
            if folder.is_relative_to(here)
            for path in _headers_under(folder)
        ]
        files = [*_absolute([*self.sources, *self.depends]), *headers]
        return sorted({str(each.relative_to(here)) for each in files if each.is_relative_to(here)})


class CUDAExtension(CppExtension):
    """A torch extension that also gets CUDA's headers and runtime, and torch's CUDA libraries."""

    uses_cuda = True


def _check_arguments(name: str, keywords: Mapping[str, Any]) -> None:
    if not isinstance(name, str) or not all(part.isidentifier() for part in name.split(".")):
        raise InputError(f"{name!r} is not the name of a module.", 'Write it like "mypkg._C".')
    base = setuptools.Extension.__mro__[1]
    known = {*inspect.signature(base).parameters, *_OWN_KEYWORDS} - {"kw"}
    for keyword in keywords.keys() - known:
        close = did_you_mean(keyword, [each.replace("_", "-") for each in known])
        raise InputError(f"{name}: unknown argument {keyword!r}.", close.replace("-", "_"))
    flags = keywords.get("extra_compile_args") or []
    for kind, group in flags.items() if isinstance(flags, Mapping) else [("cxx", flags)]:
        if kind not in _FLAG_KINDS:
            message = f"{name}: extra_compile_args has the unknown key {kind!r}."
            raise InputError(message, did_you_mean(kind, _FLAG_KINDS))
        if isinstance(group, str):
            raise InputError(f"{name}: {group!r} must be in a list, with one flag to an item.")


def _stable_release(name: str, version: object) -> Release:
    if not isinstance(version, str) or Release.of(version) < FIRST_STABLE_ABI:
        raise InputError(
            f"{name}: stable_abi={version!r} is not a torch release with a usable stable ABI.",
            f'Write it as a string, "{FIRST_STABLE_ABI}" or later.',
        )
    return Release.of(version)


def _expanded(name: str, sources: StrPath | Iterable[StrPath]) -> list[str]:
    patterns = [sources] if isinstance(sources, str | os.PathLike) else sources
    files: list[str] = []
    for pattern in map(str, patterns):
        is_glob = glob.has_magic(pattern) and not os.path.exists(pattern)
        found = sorted(glob.glob(pattern, recursive=True)) if is_glob else [pattern]
        found = [each for each in found if not is_glob or each.endswith(SOURCE_SUFFIXES)]
        if not found:
            raise InputError(f"{name}: no source matches {pattern!r} in {Path.cwd()}.")
        if not found[0].endswith(SOURCE_SUFFIXES):
            kinds = ", ".join(SOURCE_SUFFIXES)
            raise InputError(f"{name}: {pattern} is not a source.", f"Sources end in {kinds}.")
        files += found
    if not files:
        raise InputError(f"{name} has no sources.")
    return list(dict.fromkeys(files))


def _absolute(paths: Iterable[StrPath]) -> list[Path]:
    return [Path(os.path.abspath(path)) for path in paths]


def _headers_under(folder: Path) -> Iterable[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [
            each
            for each in folders
            if not each.startswith(".")
            and each not in ("build", "dist")
            and not os.path.exists(os.path.join(parent, each, "pyvenv.cfg"))
        ]
        yield from (Path(parent, name) for name in names if name.endswith(_HEADER_SUFFIXES))
