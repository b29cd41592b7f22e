"""The build_ext command: all of our extensions in one ninja graph."""

from __future__ import annotations

import shutil
from pathlib import Path
from typing import Any

from setuptools.command.build_ext import build_ext

from kernelwright.compile.local import LocalBuild
from kernelwright.compile.plan import Plan
from kernelwright.config import load_config
from kernelwright.environment import Environment
from kernelwright.errors import InputError, did_you_mean, reported
from kernelwright.extension.declare import CppExtension
from kernelwright.files import replacing, write_if_changed

_OPTIONS = ("use_ninja", "no_python_abi_suffix")


class BuildExtension(build_ext):
    #: False means one job at a time.
    use_ninja = True
    no_python_abi_suffix = False

    @classmethod
    def with_options(cls, **options: Any) -> type[BuildExtension]:
        with reported():
            for name in options.keys() - set(_OPTIONS):
                raise InputError(f"Unknown option {name!r}.", did_you_mean(name, _OPTIONS))
        return type(cls.__name__, (cls,), options)

    def build_extensions(self) -> None:
        ours = [each for each in self.extensions if isinstance(each, CppExtension)]
        with reported():
            self._refuse_torchs_extensions()
            if ours:
                self._build_ours(ours)
        for extension in self.extensions:
            if extension not in ours:
                self.build_extension(extension)

    def get_ext_filename(self, fullname: str) -> str:
        if self.no_python_abi_suffix:
            return fullname.replace(".", "/") + ".so"
        return str(super().get_ext_filename(fullname))  # type: ignore[no-untyped-call]

    def get_source_files(self) -> list[str]:
        """What an sdist must hold."""
        ours = [each for each in self.extensions if isinstance(each, CppExtension)]
        return [*super().get_source_files(), *(file for each in ours for file in each.own_files())]

    def _build_ours(self, extensions: list[CppExtension]) -> None:
        project, libraries = Path.cwd(), [each.library() for each in extensions]
        with_cuda = any(library.cuda for library in libraries)
        fast = load_config(project).fast
        from kernelwright.compile import installed as i
        from kernelwright.compile.settings import CELL_VARIABLE, Settings

        env = Environment.current()
        cell = Settings.read(f) if (f := env.get(CELL_VARIABLE)) else None
        c = (
            i.cell_compilers(cell)
            if cell
            else i.installed_compilers("cuda" if with_cuda else "cpu", env, _say)
        )
        archs = i.requested_archs(c.toolkit, env, _say) if c.toolkit and not cell else None
        build = LocalBuild(project, c, env, _say, archs=archs, fast=fast, cell=cell)
        write_if_changed(project / "build/compile_commands.json", build.compile_commands(libraries))
        build.build(libraries, self._collect, serial=not self.use_ninja)

    def _collect(self, plan: Plan) -> None:
        for name, linked in plan.outputs.items():
            # A new file, as a running process may have the old one mapped.
            with replacing(Path(self.get_ext_fullpath(name))) as scratch:
                shutil.copy(linked, scratch)

    def _refuse_torchs_extensions(self) -> None:
        for extension in self.extensions:
            if not isinstance(extension, CppExtension) and "c10" in extension.libraries:
                raise InputError(
                    f"{extension.name} was made by torch.utils.cpp_extension.",
                    "Import CUDAExtension and CppExtension from kernelwright as well.",
                )


def _say(line: str) -> None:
    print(line, flush=True)
