"""A kernel as the planner's `Library`, with the stamp that says what it was built from."""

import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path

from kernelwright.arch.limit import ArchLimit
from kernelwright.arch.sets import ArchSet
from kernelwright.builder.context import BuildContext, Kind, Library, SourceOptions
from kernelwright.errors import ToolchainError
from kernelwright.files import digest, write_if_changed
from kernelwright.jit.arch_choice import admitted, stamp_facts
from kernelwright.jit.kernel import SOURCE_SUFFIXES, DeclarationError, Kernel
from kernelwright.jit.machine import PYTHON, package_folder, tvm_ffi_version
from kernelwright.jit.stamp import stamp_source
from kernelwright.launcher.adjust import ARCH_OPTIONS
from kernelwright.launcher.command_line import read_nvcc
from kernelwright.versions import Release


def library_of(spec: Kernel, fingerprint: str, context: BuildContext) -> Library:
    """Return the kernel as a Library. Its inline sources and its stamp are written on the way."""
    texts, archs = context.folder / spec.name / "texts", admitted(spec, context.archs)
    for name, text in spec.texts.items():
        write_if_changed(texts / name, text)
    files = source_files(spec.patterns, spec)
    files += [texts / name for name in spec.texts if name.endswith(SOURCE_SUFFIXES)]
    limited = _limited(spec, files, archs, texts)
    include_dirs, library_dirs = _tvm_ffi_folders(spec)
    library = Library(
        name=spec.name,
        sources=[each for each in files if limited.get(each, True)],
        cuda=spec.cuda,
        include_dirs=[
            *([texts] if spec.texts else ()),
            *(Path(os.path.realpath(Path(spec.root, each))) for each in spec.include_dirs),
            *include_dirs,
        ],
        macros=list(spec.macros.items()),
        cxx_flags=spec.cxx_flags,
        nvcc_flags=read_nvcc(spec.nvcc_flags).without(ARCH_OPTIONS).words,
        library_dirs=library_dirs,
        libraries=["tvm_ffi"] if library_dirs else [],
        link_flags=spec.link_flags,
        stable_abi=Release.of(spec.stable_abi) if spec.stable_abi else None,
        limited_api=spec.uses_torch and not spec.needs_one_python,
        kind=_kind(spec),
        options={
            source: SourceOptions(archs=own)
            for source, own in limited.items()
            if own and own != context.archs
        },
    )
    return stamped(library, [fingerprint], archs, context)


def stamped(
    library: Library, fingerprints: list[str], archs: ArchSet, context: BuildContext
) -> Library:
    """Return the library with one more source, which records what it is built from and for."""
    torch, toolkit = context.compilers.torch, context.compilers.toolkit
    knows_python = library.kind != "plain" and not library.limited_api
    text = stamp_source(
        {
            "sources": " ".join(fingerprints),
            "cuda": str(toolkit.release) if toolkit and library.cuda else "",
            **stamp_facts(archs if library.cuda else ArchSet()),
            "torch": torch.version if torch and library.kind == "torch" else "",
            "stable_abi": str(library.stable_abi or ""),
            "python": PYTHON if knows_python else "",
            "tvm_ffi": tvm_ffi_version() if "tvm_ffi" in library.libraries else "",
        }
    )
    source = context.generated(library.name, f"stamp-{digest(text)[:12]}.cpp")
    write_if_changed(source, text)
    return dataclasses.replace(library, sources=[*library.sources, source])


def source_files(patterns: Iterable[str], spec: Kernel) -> list[Path]:
    """Return the files that the patterns name, in their folders' real places.

    A package that links to its sources then shares the cache with the checkout.
    """
    parts = map(os.path.split, spec.expand(patterns))
    return [Path(os.path.realpath(folder), name) for folder, name in parts]


def _limited(spec: Kernel, files: list[Path], archs: ArchSet, texts: Path) -> dict[Path, ArchSet]:
    """Return the archs of each device source. A source that is left with none is not compiled."""
    found = {each: archs for each in files if each.suffix == ".cu" and spec.cuda}
    for pattern, text in spec.source_archs.items():
        limit = ArchLimit.read(text, f"{spec.name}: source_archs[{pattern!r}]")
        for source in [texts / pattern] if pattern in spec.texts else source_files([pattern], spec):
            if source not in files:
                raise DeclarationError(
                    f"{spec.name}: {source} is in source_archs, but not a source."
                )
            found[source] = limit.of(found.get(source, archs))
    return found


def _kind(spec: Kernel) -> Kind:
    return "torch" if spec.uses_torch else "pybind11" if spec.binding == "pybind11" else "plain"


def _tvm_ffi_folders(spec: Kernel) -> tuple[list[Path], list[Path]]:
    if spec.binding != "tvm-ffi":
        return [], []
    package = package_folder("tvm_ffi")
    if package is None:
        raise ToolchainError(
            f"{spec.full_name} is bound with tvm-ffi, which is not installed.",
            "Install apache-tvm-ffi, or kernelwright's extra `tvm-ffi`.",
        )
    return [Path(package, "include")], [Path(package, "lib")]
