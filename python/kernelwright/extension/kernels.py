"""What a project's declared kernels add to its setup.py: extensions, their stamps, and warming."""

import sys
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from setuptools.command.build_py import build_py

from kernelwright.builder.context import BuildContext, Library
from kernelwright.config import Config
from kernelwright.environment import Environment
from kernelwright.errors import BuildError, InputError, reported
from kernelwright.extension.declare import CppExtension, CUDAExtension
from kernelwright.jit import source_fingerprint
from kernelwright.jit.build import warming
from kernelwright.jit.build.kernel_library import source_files, stamped
from kernelwright.jit.declarations import kernels_of
from kernelwright.jit.spec import Kernels, Spec
from kernelwright.reporting import notify, say
from kernelwright.toolchain.torch import installed_torch

WARM_VARIABLE = "KERNELWRIGHT_WARM"


def with_kernels(
    attributes: dict[str, Any], config: Config, env: Environment, *, native: bool
) -> dict[str, Any]:
    """Return setup()'s arguments, with an extension for each kernel that names an unlisted one."""
    kernels, listed = kernels_of(Path.cwd(), config), list(attributes.get("ext_modules") or ())
    for spec in kernels:
        if spec.extension and all(each.name != spec.extension for each in listed):
            listed.append(_extension(spec))
    commands = dict(attributes.get("cmdclass") or {})
    if not native:
        commands["build_py"] = _warming(commands.get("build_py", build_py), kernels, config, env)
    return {**attributes, "ext_modules": listed, "cmdclass": commands}


def with_stamps(
    libraries: Sequence[Library], config: Config, context: BuildContext
) -> list[Library]:
    """Add a stamp to each library that holds declared kernels.

    The stamp lets a load tell whether the extension fits, and whether its sources changed.
    """
    specs = [spec for spec in kernels_of(Path.cwd(), config) if spec.extension]

    def with_stamp(library: Library) -> Library:
        absent = {s: _absent_from(library, s) for s in specs if s.extension == library.name}
        held = [spec for spec in absent if not absent[spec]]
        if not absent:
            return library
        if not held:
            spec = next(iter(absent))
            raise InputError(
                f"{spec.full_name} is declared to be in {library.name}, "
                f"but that extension does not compile {absent[spec][0]}.",
                "Give both the same sources.",
            )
        fingerprints = [source_fingerprint.fingerprint(spec) for spec in held]
        return stamped(library, fingerprints, context.archs, context)

    return [with_stamp(library) for library in libraries]


def _extension(spec: Spec) -> CppExtension:
    if spec.texts or spec.archs or spec.source_archs or not spec.uses_torch:
        raise InputError(
            f"{spec.extension} can't be made from {spec.full_name} alone: it has texts or arch "
            "limits, or does without torch.",
            "List that extension in setup.py.",
        )
    here = Path.cwd().resolve()
    files = source_files(spec.patterns, spec)
    return (CUDAExtension if spec.cuda else CppExtension)(
        str(spec.extension),
        [each.relative_to(here) if each.is_relative_to(here) else each for each in files],
        include_dirs=[str(Path(spec.root, each)) for each in spec.include_dirs],
        define_macros=list(spec.macros.items()),
        extra_compile_args={"cxx": spec.cxx_flags, "nvcc": spec.nvcc_flags},
        extra_link_args=spec.link_flags,
        depends=spec.dependencies(),
        stable_abi=spec.stable_abi,
        py_limited_api=not spec.needs_one_python,
    )


def _absent_from(library: Library, spec: Spec) -> list[Path]:
    """Return the kernel's sources that the library lacks, except those with an arch limit."""
    optional = source_files([each for each in spec.source_archs if each not in spec.texts], spec)
    known = {each.resolve() for each in (*library.sources, *optional)}
    return [each for each in source_files(spec.patterns, spec) if each.resolve() not in known]


def _warming(base: Any, kernels: Kernels, config: Config, env: Environment) -> Any:
    """Return a build_py command that also compiles the kernels into the user's cache."""

    def run(self: Any) -> None:
        base.run(self)
        with reported():
            _warm_or_say_why_not(kernels, config, env)

    return type("build_py", (base,), {"run": run})


def _warm_or_say_why_not(kernels: Kernels, config: Config, env: Environment) -> None:
    specs, switch = list(kernels), env.switch(WARM_VARIABLE)
    if not (config.warm_on_install if switch is None else switch):
        return _notice(kernels, f"{WARM_VARIABLE}=1 was not set")
    # pip's build isolation hides the packages that the kernels will be loaded beside.
    sys.path.append(sysconfig.get_path("platlib"))
    if any(spec.uses_torch for spec in specs) and not installed_torch():
        return _notice(kernels, "this build can't see a torch")
    for each in warming.warm(specs, None, env):
        if isinstance(each.error, BuildError) or (each.error and switch):
            raise each.error
        if each.error:  # the project asked for it, and this user's machine can't
            return _notice(kernels, each.error.message.rstrip("."))
        say(f"kernelwright: {each.spec.full_name}: {each.result}")
    return None


def _notice(kernels: Kernels, why: str) -> None:
    notify(
        f"the kernels of {kernels.package} were not compiled, as {why}. "
        f"Their first call will compile them, unless you run `kernelwright warm {kernels.package}` "
        "or install a kernel-cache wheel."
    )
