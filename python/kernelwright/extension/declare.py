"""Describe an extension. That needs no torch, toolkit or device."""

import copy
import inspect
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import setuptools

from kernelwright.builder.context import Kind, Library
from kernelwright.builder.make import MakeJob
from kernelwright.builder.own_files import headers_near
from kernelwright.cell import Backend
from kernelwright.config import values
from kernelwright.errors import InputError, did_you_mean, reported
from kernelwright.extension.conditions import BACKENDS, Where, Words, words_of
from kernelwright.extension.dependencies import Dependency
from kernelwright.extension.source_groups import Group, Parts, read_dependencies, read_parts
from kernelwright.process import StrPath
from kernelwright.versions import FIRST_STABLE_ABI, Release

_FLAG_KINDS = ("cxx", "nvcc", "hipcc", "nvcc_dlink", *(f"cxx:{each}" for each in BACKENDS))
#: CUDA's libraries, with ROCm's for each. Its runtime, which is always linked, is its driver too.
_ROCM_LIBRARIES = {
    **dict.fromkeys(("cuda", "cudart", "cudadevrt")),
    "cublas": "hipblas",
    "cublasLt": "hipblaslt",
    "cusparse": "hipsparse",
    "cufft": "hipfft",
    "cusolver": "hipsolver",
    "curand": "hiprand",
    "nvrtc": "hiprtc",
}


class Declared(setuptools.Extension):
    """The base class of all our extensions."""

    kind: ClassVar[Kind] = "torch"
    where: Where
    #: Whether even its host sources get the toolkit's headers and runtime.
    uses_cuda = False

    def own_files(self) -> list[str]:
        """Return the project's files that an sdist must hold to build this extension."""
        here = Path.cwd()
        inside = (each for each in self._inputs() if each.is_relative_to(here))
        return sorted({str(each.relative_to(here)) for each in inside})

    def _inputs(self) -> list[Path]:
        raise NotImplementedError


class Compiled(Declared):
    """An extension that is built from a list of sources, and not by a Makefile."""

    def __init__(
        self,
        name: str,
        sources: Parts,
        *args: Any,
        stable_abi: str | None = None,
        py_limited_api: bool | None = None,
        backends: Words = (),
        platforms: Words = (),
        dependencies: Sequence[Dependency] = (),
        cuda: bool = False,
        cxx_std: int | None = None,
        rdc: bool = False,
        abi_version: int | None = None,
        dlink: bool = False,
        dlink_libraries: Sequence[str] = (),
        **kwargs: Any,
    ) -> None:
        with reported():
            _check_name(name)
            _check_keywords(name, kwargs)
            self.stable_abi = self._stable_release(name, stable_abi)
            self.where = Where.read(backends, platforms, name)
            self.dependencies = read_dependencies(dependencies, name)
            self.cxx_std = cxx_std and values.cxx_standard(cxx_std, f"{name}: cxx_std")
            if abi_version is not None and type(abi_version) is not int:
                raise values.wrong(abi_version, f"{name}: abi_version", "a whole number")
            self._group = read_parts(sources, name, Path.cwd())
            if not self._group.all_files:
                raise InputError(f"{name} has no sources.", code="no-sources")
        limited = self.stable_abi is not None if py_limited_api is None else py_limited_api
        files = [os.path.relpath(each) for each in self._group.all_files]
        super().__init__(name, files, *args, py_limited_api=limited, **kwargs)
        # The launcher sees for itself when a device link is due, so `dlink` has nothing to switch.
        self.libraries = [*self.libraries, *dlink_libraries]
        self.uses_cuda = self.uses_cuda or cuda or bool(_ROCM_LIBRARIES.keys() & self.libraries)
        self.rdc, self.abi_version = rdc, abi_version

    def group(self) -> Group:
        """Return the sources as they are now, since a setup.py may have changed them."""
        nested = {file for group in self._group.groups for file in group.all_files}
        nested -= set(self._group.files)
        files = tuple(file for file in _absolute(self.sources) if file not in nested)
        return Group(files, self._group.groups, self.where, dependencies=self.dependencies)

    def library(self, backend: Backend, prefix: str) -> Library:
        """Return the extension as a Library with no sources yet. A Selector adds those."""
        flags: Any = self.extra_compile_args
        flags = flags if isinstance(flags, Mapping) else dict.fromkeys(("cxx", "nvcc"), flags)
        macros = [
            (name, None if value is None else str(value)) for name, value in self.define_macros
        ]
        if self.abi_version is not None:
            macros.append((f"{prefix}_ABI_VERSION", str(self.abi_version)))
        run_paths = [f"-Wl,-rpath,{folder}" for folder in self.runtime_library_dirs]
        return Library(
            name=self.name,
            sources=(),
            kind=self.kind,
            cuda=self.uses_cuda,
            include_dirs=_absolute(self.include_dirs),
            macros=macros,
            undefined_macros=self.undef_macros,
            cxx_flags=[*flags.get("cxx", ()), *flags.get(f"cxx:{backend}", ())],
            nvcc_flags=list(flags.get("nvcc", ())),
            hipcc_flags=flags.get("hipcc"),
            device_link_flags=list(flags.get("nvcc_dlink", ())),
            library_dirs=_absolute(self.library_dirs),
            libraries=_libraries_for(backend, self.libraries),
            link_flags=[*self.extra_link_args, *run_paths],
            extra_objects=_absolute(self.extra_objects),
            stable_abi=self.stable_abi,
            limited_api=self.py_limited_api and self.kind != "plain",
            cxx_std=self.cxx_std,
            rdc=self.rdc,
        )

    def _inputs(self) -> list[Path]:
        here, sources = Path.cwd(), _absolute(self.sources)
        folders = [each for each in _absolute(self.include_dirs) if each.is_relative_to(here)]
        dependencies = [each for group in self.group().walk() for each in group.dependencies]
        vendored = [file for each in dependencies for file in each.vendored_files(here)]
        return [
            *sources,
            *_absolute(self.depends),
            *headers_near(sources, folders, here),
            *vendored,
        ]

    def _stable_release(self, name: str, version: object) -> Release | None:
        if version is None:
            return None
        if self.kind != "torch":
            raise InputError(
                f"{name} does without torch, so it has no stable_abi.",
                "Remove it.",
                code="bad-extension",
            )
        if not isinstance(version, str) or Release.of(version) < FIRST_STABLE_ABI:
            raise InputError(
                f"{name}: stable_abi={version!r} is not a torch release with a usable stable ABI.",
                f'Write it as a string, "{FIRST_STABLE_ABI}" or later.',
                code="bad-extension",
            )
        return Release.of(version)


class CppExtension(Compiled):
    """A torch extension in C++. Takes the arguments of torch's own, globs, and ours."""


class CUDAExtension(CppExtension):
    """A torch extension that also gets CUDA's headers and runtime, and torch's CUDA libraries."""

    uses_cuda = True


class Pybind11Extension(Compiled):
    """A Python module that does without torch."""

    kind = "pybind11"


class SharedLibrary(Compiled):
    """A library for ctypes: "mypkg.libfoo" becomes mypkg/libfoo.so, for every Python."""

    kind = "plain"


class MakeLibrary(Declared):
    """A SharedLibrary that the Makefile in `folder` builds, or several from one run of it."""

    kind = "plain"

    def __init__(
        self,
        name: str | Sequence[str],
        folder: StrPath,
        *,
        output: str | None = None,
        targets: Words = (),
        variables: Mapping[str, object] | None = None,
        inputs: Iterable[StrPath] = (),
        cuda: bool | None = None,
        backends: Words = (),
        platforms: Words = (),
    ) -> None:
        with reported():
            outputs = _make_outputs(name, output)
            name = next(iter(outputs))
            self.where = Where.read(backends, platforms, name)
            self.job = MakeJob(
                Path(os.path.abspath(folder)),
                outputs,
                words_of(targets, f"{name}: targets"),
                {key: str(value) for key, value in (variables or {}).items()},
                _absolute([inputs] if isinstance(inputs, str | os.PathLike) else inputs),
            )
            found = any(file.suffix in (".cu", ".hip") for file in self.job.files())
        super().__init__(name, [])
        self.uses_cuda = found if cuda is None else cuda

    def _inputs(self) -> list[Path]:
        return self.job.files()


def one_for_each_binary(extensions: Iterable[Any]) -> list[Any]:
    """Return the extensions with each MakeLibrary split up, as setuptools gives each one file."""
    result = []
    for extension in extensions:
        if not isinstance(extension, MakeLibrary) or len(extension.job.outputs) == 1:
            result.append(extension)
            continue
        for name, output in extension.job.outputs.items():
            part = copy.copy(extension)
            part.name, part.job = name, extension.job._replace(outputs={name: output})
            result.append(part)
    return result


def _make_outputs(names: str | Sequence[str], output: str | None) -> dict[str, str]:
    """Return the file that make writes for each library, by the library's name."""
    listed: list[Any] = list(names) if isinstance(names, list | tuple) and names else [names]
    outputs = {}
    for name in listed:
        _check_name(name)
        outputs[name] = (output or "{}.so").replace("{}", name.rpartition(".")[2])
    if len(set(outputs.values())) < len(listed):
        raise InputError(
            f"{', '.join(listed)} would not each get a file of their own from make.",
            'In `output`, {} stands for the last part of each name, as in "lib/{}.so".',
            code="shared-make-output",
        )
    return outputs


def _check_name(name: str) -> None:
    if not isinstance(name, str) or not all(part.isidentifier() for part in name.split(".")):
        raise InputError(
            f"{name!r} is not the name of a module.",
            'Write it like "mypkg._C".',
            code="bad-extension",
        )


def _check_keywords(name: str, keywords: Mapping[str, Any]) -> None:
    classes = (Compiled, setuptools.Extension.__mro__[1])
    known = {word for each in classes for word in inspect.signature(each).parameters}
    known -= {"kw", "args", "kwargs"}
    for keyword in keywords.keys() - known:
        close = did_you_mean(keyword, [each.replace("_", "-") for each in known])
        raise InputError(
            f"{name}: unknown argument {keyword!r}.", close.replace("-", "_"), code="bad-extension"
        )
    flags = keywords.get("extra_compile_args") or []
    for kind, group in flags.items() if isinstance(flags, Mapping) else [("cxx", flags)]:
        if kind not in _FLAG_KINDS:
            message = f"{name}: extra_compile_args has the unknown key {kind!r}."
            raise InputError(message, did_you_mean(kind, _FLAG_KINDS), code="bad-extension")
        if isinstance(group, str):
            raise InputError(
                f"{name}: {group!r} must be in a list, with one flag to an item.",
                code="bad-extension",
            )


def _libraries_for(backend: Backend, names: Sequence[str]) -> list[str]:
    """Return the libraries to link, with CUDA's replaced for ROCm and left out for the CPU."""
    if backend == "cpu":
        return [name for name in names if name not in _ROCM_LIBRARIES]
    own = [_ROCM_LIBRARIES.get(name, name) if backend == "rocm" else name for name in names]
    return list(filter(None, own))


def _absolute(paths: Iterable[StrPath]) -> list[Path]:
    return [Path(os.path.abspath(path)) for path in paths]
