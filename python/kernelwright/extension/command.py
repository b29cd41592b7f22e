"""The build_ext command: all of our extensions in one ninja graph."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from setuptools.command.build_ext import build_ext

from kernelwright.builder.context import Library
from kernelwright.compat import torches_that_load
from kernelwright.environment import Environment
from kernelwright.errors import InputError, did_you_mean, reported
from kernelwright.extension.building import build_all
from kernelwright.extension.declare import Declared, one_for_each_binary
from kernelwright.files import write_atomically
from kernelwright.launcher.settings import CELL_VARIABLE
from kernelwright.ownership import is_inside, remove_recognised
from kernelwright.toolchain.torch import installed_torch
from kernelwright.wheel.archive import file_member
from kernelwright.wheel.guard import CHECK, Build, guard_members

_OPTIONS = ("use_ninja", "no_python_abi_suffix")


class BuildExtension(build_ext):
    """setuptools' build_ext, which builds our extensions itself and others the usual way."""

    #: False means one job at a time.
    use_ninja = True
    no_python_abi_suffix = False

    @classmethod
    def with_options(cls, **options: Any) -> type[BuildExtension]:
        """Return a subclass with these options set, as torch's method of this name does."""
        with reported():
            for name in options.keys() - set(_OPTIONS):
                raise InputError(f"Unknown option {name!r}.", did_you_mean(name, _OPTIONS))
        return type(cls.__name__, (cls,), options)

    def finalize_options(self) -> None:
        if self.distribution.ext_modules:
            self.distribution.ext_modules = one_for_each_binary(self.distribution.ext_modules)
        super().finalize_options()

    def build_extensions(self) -> None:
        ours = [each for each in self.extensions if isinstance(each, Declared)]
        with reported():
            self._refuse_torchs_extensions()
            env, serial = Environment.current(), not self.use_ninja
            built = {}
            if ours:
                built = build_all(ours, self.get_ext_fullpath, self._member, env, serial=serial)
            self._add_torch_checks([it for it in built.values() if it and it.kind == "torch"], env)
        for extension in list(self.extensions):
            if extension not in ours:
                self.build_extension(extension)
            elif extension.name not in built:
                # A build for another backend may have left one behind.
                remove_recognised(Path(self.get_ext_fullpath(extension.name)), self._is_left_over)
                self.extensions = [each for each in self.extensions if each is not extension]

    def get_ext_filename(self, fullname: str) -> str:
        plain = [each.name for each in self.extensions if getattr(each, "kind", None) == "plain"]
        if self.no_python_abi_suffix or fullname in map(self.get_ext_fullname, plain):
            return fullname.replace(".", "/") + ".so"
        return str(super().get_ext_filename(fullname))  # type: ignore[no-untyped-call]

    def get_ext_fullpath(self, ext_name: str) -> str:
        """Return an extension's file, by its full name.

        setuptools goes by the last part of the name, which two extensions may share.
        """
        name = Path(self._member(ext_name)).name
        return str(Path(super().get_ext_fullpath(ext_name)).with_name(name))

    def get_source_files(self) -> list[str]:
        """Return the files that an sdist must hold."""
        ours = [each for each in self.extensions if isinstance(each, Declared)]
        return [*super().get_source_files(), *(file for each in ours for file in each.own_files())]

    def _add_torch_checks(self, libraries: list[Library], env: Environment) -> None:
        """Make a wheel that is built outside a cell check its torch when it is imported.

        Its name and metadata don't tell its torch, so pip's cache serves it to any environment. A
        cell adds that check itself, when it stamps the wheel.
        """
        makes_wheel = "bdist_wheel" in getattr(self.distribution, "commands", ())
        top, torch = Path(self.build_lib), installed_torch()
        if self.inplace or not makes_wheel or torch is None or not libraries:
            return
        # Checks that an earlier build left in this folder must not outlive its binaries.
        if env.get(CELL_VARIABLE) and not any(top.rglob(f"{CHECK}*.py")):
            return
        name, version = self.distribution.get_name(), self.distribution.get_version()
        binaries = {}
        for library in libraries:
            torches = torches_that_load(torch.version, library.stable_abi)
            build = Build(version, str(torches), "", "", "", torch.version)
            if not library.stable_abi:
                needs = f"CUDA {torch.cuda.major}" if library.cuda and torch.cuda else ""
                build = build._replace(needs=needs, cxx11_abi=torch.cxx11_abi)
            binaries[os.path.relpath(self.get_ext_fullpath(library.name), top)] = build
        for init in top.rglob("__init__.py"):
            # A build folder of version 0.1 may hold a package that would hide the extension.
            remove_recognised(init, lambda file: f"{CHECK}.load_ext".encode() in file.read_bytes())
        inits = {str(file.relative_to(top)): file_member(file) for file in top.rglob("__init__.py")}
        for member, content in guard_members(inits, name, build, binaries).items():
            before = (top / member).stat() if member in inits else None
            write_atomically(top / member, content.read())
            if before:
                # setuptools copies the project's file again only if that is newer than this one.
                os.utime(top / member, ns=(before.st_atime_ns, before.st_mtime_ns))

    def _is_left_over(self, file: Path) -> bool:
        """Whether this is a binary in setuptools' own build folder, and not in the sources."""
        top = Path(self.build_lib).resolve()
        if not is_inside(top, file) or Path.cwd().is_relative_to(top):
            return False
        with file.open("rb") as stream:
            return stream.read(4) == b"\x7fELF"

    def _member(self, name: str) -> str:
        """Return an extension's path in the wheel."""
        return self.get_ext_filename(self.get_ext_fullname(name))

    def _refuse_torchs_extensions(self) -> None:
        for extension in self.extensions:
            if not isinstance(extension, Declared) and "c10" in extension.libraries:
                raise InputError(
                    f"{extension.name} was made by torch.utils.cpp_extension.",
                    "Import CUDAExtension and CppExtension from kernelwright as well.",
                )
