"""setuptools' `setup`, with what a list of extensions implies."""

import sys
from pathlib import Path
from typing import Any

import setuptools
from packaging.version import Version
from setuptools.command.egg_info import egg_info

from kernelwright.builder.context import OLDEST_PYTHON
from kernelwright.config import Config, load_config
from kernelwright.config.switches import OUR_PREFIX, Switches
from kernelwright.environment import Environment
from kernelwright.errors import InputError, reported
from kernelwright.extension.building import compilers_for
from kernelwright.extension.command import BuildExtension
from kernelwright.extension.declare import Declared
from kernelwright.launcher.settings import CELL_VARIABLE
from kernelwright.reporting import reporting_to, to_nowhere, to_stderr


def setup(**attributes: Any) -> Any:
    """Call `setuptools.setup` with our build command, and the wheel tags that fit."""
    env = Environment.current()
    with reported():
        config = load_config(Path.cwd())
        native = builds_native(config, env)
        if config.kernels:
            from kernelwright.extension.kernels import with_kernels

            attributes = with_kernels(attributes, config, env, native=native)
    extensions = list(attributes.pop("ext_modules", None) or ())
    commands = {"build_ext": BuildExtension, **attributes.pop("cmdclass", {})}
    options = dict(attributes.pop("options", {}))
    ours = [each for each in extensions if isinstance(each, Declared)]
    switches = Switches(env, config.env_prefix)
    if ours and not native:
        to_stderr(
            f"No native code is compiled. {switches.variable('BUILD_NATIVE')}=1 would do that."
        )
    left_out = [each for each in ours if not (native and _is_for_this_platform(each))]
    extensions = [each for each in extensions if each not in left_out]
    ours = [each for each in ours if each not in left_out]
    if left_out:
        commands["egg_info"] = _listing_sources(commands.get("egg_info", egg_info), left_out)
    if ours and config.native == "opt-in" and not (env.get(CELL_VARIABLE) or "sdist" in sys.argv):
        commands["egg_info"] = _labelling(
            commands.get("egg_info", egg_info), ours, config, switches
        )
    modules = [each for each in extensions if getattr(each, "kind", None) != "plain"]
    if extensions and not modules:
        commands["bdist_wheel"] = _for_every_python(commands.get("bdist_wheel"))
    elif modules and all(each.py_limited_api for each in modules):
        tag = "cp{}{}".format(*OLDEST_PYTHON)
        options["bdist_wheel"] = {"py_limited_api": tag, **options.get("bdist_wheel", {})}
    return setuptools.setup(
        ext_modules=extensions, cmdclass=commands, options=options, **attributes
    )


def builds_native(config: Config, env: Environment) -> bool:
    """Tell whether this install compiles, by the `native` setting and <PREFIX>_BUILD_NATIVE."""
    if env.get(CELL_VARIABLE):
        return True
    switches = Switches(env, config.env_prefix)
    asked, variable = switches.switch("BUILD_NATIVE"), switches.variable("BUILD_NATIVE")
    if config.native != "always":
        return config.native == "opt-out" if asked is None else asked
    # Our own variable may be meant for another project.
    if asked is False and not variable.startswith(f"{OUR_PREFIX}_"):
        raise InputError(
            f"{variable} is off, but this project can't do without its native code.",
            f'Unset it. A project that can sets {config.origin}native = "opt-out".',
        )
    return True


def _is_for_this_platform(extension: Declared) -> bool:
    if reason := extension.where.wrong_platform():
        # Standard output belongs to `setup.py --version` and its like.
        to_stderr(f"Left out {extension.name}: {reason}.")
    return not reason


def _for_every_python(base: Any) -> Any:
    """Return a bdist_wheel command that tags py3-none, as suits libraries for ctypes."""
    from setuptools.command.bdist_wheel import bdist_wheel

    base = base or bdist_wheel

    def get_tag(self: Any) -> tuple[str, str, str]:
        return "py3", "none", base.get_tag(self)[2]

    return type("bdist_wheel", (base,), {"get_tag": get_tag})


def _listing_sources(base: Any, extensions: list[Declared]) -> Any:
    """Return an egg_info command that also lists the sources of extensions that are left out."""

    def find_sources(self: Any) -> None:
        base.find_sources(self)
        self.filelist.extend([file for each in extensions for file in each.own_files()])

    return type("egg_info", (base,), {"find_sources": find_sources})


def _labelling(base: Any, extensions: list[Declared], config: Config, switches: Switches) -> Any:
    """Return an egg_info command that adds a local version, to tell compiled from plain wheels."""

    def tagged_version(self: Any) -> str:
        from kernelwright.compat import cuda_label, labelled

        with reported(), reporting_to(to_nowhere):
            compilers = compilers_for(extensions, config, switches)
        label = cuda_label(compilers.toolkit.release if compilers.toolkit else None)
        label = f"rocm{compilers.rocm.release}" if compilers.rocm else label
        return str(labelled(Version(base.tagged_version(self)), label))

    return type("egg_info", (base,), {"tagged_version": tagged_version})
