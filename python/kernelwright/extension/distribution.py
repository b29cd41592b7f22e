"""setuptools' `setup`, with what a list of extensions implies."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import setuptools
from packaging.version import Version
from setuptools.command.egg_info import egg_info

from kernelwright.compile.installed import installed_compilers
from kernelwright.compile.library import OLDEST_PYTHON
from kernelwright.compile.settings import CELL_VARIABLE
from kernelwright.config import Config, load_config
from kernelwright.environment import Environment
from kernelwright.errors import reported
from kernelwright.extension.command import BuildExtension
from kernelwright.extension.declare import CppExtension

NATIVE_VARIABLE = "KERNELWRIGHT_BUILD_NATIVE"


def setup(**attributes: Any) -> Any:
    """Takes all that `setuptools.setup` does."""
    env = Environment.current()
    with reported():
        config = load_config(Path.cwd())
        native = builds_native(config, env)
    extensions = list(attributes.pop("ext_modules", None) or ())
    ours = [each for each in extensions if isinstance(each, CppExtension)]
    commands = {"build_ext": BuildExtension, **attributes.pop("cmdclass", {})}
    options = dict(attributes.pop("options", {}))
    if not native:
        extensions = [each for each in extensions if each not in ours]
        commands["egg_info"] = _listing_sources(commands.get("egg_info", egg_info), ours)
    elif config.native == "opt-in" and not env.get(CELL_VARIABLE) and "sdist" not in sys.argv:
        commands["egg_info"] = _labelling(commands.get("egg_info", egg_info), ours, env)
    if extensions and all(each.py_limited_api for each in extensions):
        tag = "cp{}{}".format(*OLDEST_PYTHON)
        options["bdist_wheel"] = {"py_limited_api": tag, **options.get("bdist_wheel", {})}
    return setuptools.setup(
        ext_modules=extensions, cmdclass=commands, options=options, **attributes
    )


def builds_native(config: Config, env: Environment) -> bool:
    if config.native == "always" or env.get(CELL_VARIABLE):
        return True
    return bool(env.switch(NATIVE_VARIABLE))


def _listing_sources(base: Any, extensions: list[CppExtension]) -> Any:
    """An sdist holds the sources of extensions that this build leaves out."""

    def find_sources(self: Any) -> None:
        base.find_sources(self)
        self.filelist.extend([file for each in extensions for file in each.own_files()])

    return type("egg_info", (base,), {"find_sources": find_sources})


def _labelling(base: Any, extensions: list[CppExtension], env: Environment) -> Any:
    """The compiled distribution gets a local version, which tells it from the plain one."""

    def tagged_version(self: Any) -> str:
        from kernelwright.wheel.stamp import labelled

        with reported():
            with_cuda = any(each.library().cuda for each in extensions)
            toolkit = installed_compilers(with_cuda, env, lambda line: None).toolkit
        label = "cu{}{}".format(*toolkit.release) if toolkit else "cpu"
        return str(labelled(Version(base.tagged_version(self)), label))

    return type("egg_info", (base,), {"tagged_version": tagged_version})
