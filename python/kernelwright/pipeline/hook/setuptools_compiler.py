"""Make setuptools compile alike under every Python, one object per source, and side by side."""

import importlib
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any

from kernelwright.launcher.cache.source_order import expected_seconds
from kernelwright.launcher.events import Planned
from kernelwright.launcher.journal import Journal
from kernelwright.launcher.settings import Settings

#: An interpreter's own flags name its build machine's folders, and differ from one to the next.
_FLAGS = "-O3 -DNDEBUG -fwrapv -Wall -Wsign-compare"
_STATELESS_COMPILES = ("torch.utils.cpp_extension", "distutils.", "setuptools.")


def patch(settings: Settings, journal: Journal) -> None:
    variables = importlib.import_module("distutils.sysconfig").get_config_vars()
    shims = f"{settings.folder}/bin"
    flags = f"{_FLAGS} -g" if settings.debug_info else _FLAGS
    variables.update(CFLAGS=flags, OPT=flags, LDFLAGS="", Py_ENABLE_SHARED=0)
    variables.update(LDSHARED=f"{shims}/gcc -shared", LDCXXSHARED=f"{shims}/g++ -shared")
    compiler = importlib.import_module("distutils.ccompiler").CCompiler
    compiler.object_filenames = _keeping_apart(compiler.object_filenames)
    compiler.compile = _side_by_side(compiler.compile, settings.cores + 1, journal)
    command = importlib.import_module("distutils.command.build_ext").build_ext
    command.build_extensions = _announcing_sources(command.build_extensions, journal)


def patch_torch(torch_builder: Any, settings: Settings) -> None:
    _slowest_first(torch_builder, settings)
    original = getattr(torch_builder, "_get_cuda_arch_flags", None)

    def arch_flags(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)  # type: ignore[misc]
        except ValueError:  # The script has assigned a list with an arch that this torch refuses.
            os.environ["TORCH_CUDA_ARCH_LIST"] = settings.stand_in_archs
            return original(*args, **kwargs)  # type: ignore[misc]

    if original and settings.arch_flags == "override":
        torch_builder._get_cuda_arch_flags = arch_flags


def _slowest_first(torch_builder: Any, settings: Settings) -> None:
    """Reorder the compiles in torch's ninja file. The link takes the objects in their old order."""
    original = getattr(torch_builder, "_write_ninja_file_and_compile_objects", None)

    def compile_objects(*args: Any, **kwargs: Any) -> Any:
        # A device link would take the new order, and so its bytes would depend on the cache.
        if "sources" in kwargs and "objects" in kwargs and not kwargs.get("cuda_dlink_post_cflags"):
            pairs = list(zip(kwargs["sources"], kwargs["objects"], strict=True))
            pairs.sort(key=lambda pair: -expected_seconds(pair[0], settings))
            kwargs["sources"] = [source for source, _ in pairs]
            kwargs["objects"] = [output for _, output in pairs]
        return original(*args, **kwargs)  # type: ignore[misc]

    if original:
        torch_builder._write_ninja_file_and_compile_objects = compile_objects


def _announcing_sources(original: Callable[..., None], journal: Journal) -> Callable[..., None]:
    """Note all extensions' sources before they are built, so that progress has a total."""

    def build_extensions(self: Any) -> None:
        self.check_extensions_list(self.extensions)
        sources = [os.path.abspath(path) for each in self.extensions for path in each.sources]
        journal.add(Planned(sources))
        original(self)

    return build_extensions


def _keeping_apart(original: Callable[..., list[str]]) -> Callable[..., list[str]]:
    """k.cpp and k.cu would both become k.o."""

    def object_filenames(self: Any, sources: list[str], *args: Any, **kwargs: Any) -> list[str]:
        objects = original(self, sources, *args, **kwargs)
        suffixes = (os.path.splitext(source)[1] for source in sources)
        return [f"{name[:-2]}{suffix}.o" for name, suffix in zip(objects, suffixes, strict=True)]

    return object_filenames


def _side_by_side(
    original: Callable[..., list[str]], jobs: int, journal: Journal
) -> Callable[..., list[str]]:
    """A process for each source, since torch switches compilers on the shared object."""

    def compile_all(
        self: Any, sources: list[str], output_dir: Any = None, *args: Any, **kwargs: Any
    ) -> list[str]:
        if len(sources) < 2 or not self._compile.__module__.startswith(_STATELESS_COMPILES):
            return original(self, sources, output_dir, *args, **kwargs)
        journal.note("The sources of a build without ninja were compiled side by side.")
        running: list[int] = []
        worked = True
        for source in sources:
            if len(running) >= jobs:
                worked = _wait_for_one(running)
            if not worked:
                break
            running.append(_fork(original, self, [source], output_dir, *args, **kwargs))
        while running:
            worked &= _wait_for_one(running)
        if not worked:
            raise importlib.import_module("distutils.errors").CompileError(
                "a source did not compile"
            )
        objects: list[str] = self.object_filenames(sources, False, output_dir or self.output_dir)
        return objects

    return compile_all


def _fork(work: Callable[..., object], *args: Any, **kwargs: Any) -> int:
    sys.stdout.flush()
    sys.stderr.flush()
    if child := os.fork():
        return child
    try:
        work(*args, **kwargs)
        os._exit(0)
    except BaseException as error:
        sys.stderr.writelines(traceback.format_exception_only(error))
        os._exit(1)


def _wait_for_one(running: list[int]) -> bool:
    # Only looks, as the project may have children of its own.
    first = os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
    child = first.si_pid if first and first.si_pid in running else running[0]
    running.remove(child)
    return os.waitpid(child, 0)[1] == 0
