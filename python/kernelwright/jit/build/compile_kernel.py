"""Compile one kernel into the user's cache.

Each build has a folder of its own, and its result appears in one step. So the lock only saves
work: where locks do nothing, or a build is killed, nothing goes wrong.
"""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from kernelwright.arch.request import ArchRequest
from kernelwright.arch.sets import ArchSet
from kernelwright.builder.compilers import kernel_compilers
from kernelwright.builder.context import BuildContext, Compilers, Duties, Library
from kernelwright.builder.local_build import Collect, LocalBuild
from kernelwright.environment import Environment
from kernelwright.errors import ArchError, BuildError, InputError, ToolchainError
from kernelwright.files import replacing
from kernelwright.jit import library_cache, source_fingerprint
from kernelwright.jit.arch_choice import archs_for, settings_for, usual_request
from kernelwright.jit.build.kernel_library import library_of
from kernelwright.jit.kernel import Kernel
from kernelwright.jit.routes import COMPILE, Found, Search
from kernelwright.jit.stamp import device_misfit, read_stamp
from kernelwright.launcher.cache.store import Store
from kernelwright.launcher.events import Compile, Invocation
from kernelwright.launcher.journal import Journal
from kernelwright.ownership import BUILD_FOLDER, scratch_folder
from kernelwright.reporting import notify, reporting_to, to_nowhere
from kernelwright.toolchain.toolkit import arch_support

FORBID_VARIABLE = "KERNELWRIGHT_NO_COMPILE"

_OUTPUT_LINES = 200
_GCCS_OWN = re.compile(r"/include/([^/]+/)?c\+\+/|/lib/gcc/")
#: A new file in these folders shadows nothing, and every new package of the system puts some there.
_SEARCHED_LAST = ("/usr/include/", "/usr/lib/")


class CompileError(BuildError, RuntimeError):
    """A RuntimeError as well, which is what callers of torch's `load` catch."""


class NotForTheseGpusError(ArchError):
    """A kernel's own limit leaves none of the requested archs."""

    code = "kernel-not-for-gpu"


def compile_and_open(search: Search, verbose: bool) -> tuple[Any, Found]:
    """Compile the kernel and load it. Returns what was loaded, and where it came from."""
    spec, machine, env = search.spec, search.machine, Environment(dict(search.machine.variables))
    found = compile_unless_cached(search, usual_request(spec, machine), env, verbose)
    if found.route != COMPILE:
        return search.open_first() or compile_and_open(search, verbose)
    stamp = read_stamp(str(found.path))
    try:
        if stamp and spec.cuda and (reason := device_misfit(stamp, machine)):
            raise OSError(reason)
        return search.open(found), found
    except (OSError, ImportError) as error:
        message = f"{spec.full_name} was compiled, but can't be used: {error}"
        raise CompileError(message, code="kernel-does-not-load") from None


def compile_unless_cached(
    search: Search, request: ArchRequest, env: Environment, verbose: bool
) -> Found:
    """Compile the kernel into the cache, unless another process does so while this one waits."""
    if env.switch(FORBID_VARIABLE):
        raise CompileError(
            f"{search.spec.full_name} is not built, and {FORBID_VARIABLE} forbids compiling:\n"
            f"{search.reasons}",
            "Install a kernel-cache wheel that fits, or run `kernelwright warm` without it set.",
            code="compiling-forbidden",
        )
    key = library_cache.key_of(search.spec, search.sources, search.machine)
    with Store(env.cache_dir).making(key):
        if found := next(search.fitting(), None):
            return found
        try:
            path = _build_into_cache(search, request, env, verbose)
        except CompileError:
            if not request.should_run_on:
                raise
            # It may be only one of the other cards that the sources don't support.
            path = _build_into_cache(search, replace(request, should_run_on=()), env, verbose)
            notify(f"{search.spec.full_name} does not compile for this machine's other GPUs")
        return search.found(COMPILE, path)


def _build_into_cache(search: Search, request: ArchRequest, env: Environment, verbose: bool) -> str:
    """Compile the kernel in a private folder, and return the library's path in the cache."""
    spec = search.spec
    with reporting_to(notify if verbose else to_nowhere), contextlib.ExitStack() as stack:
        with _writable(env):
            folder = stack.enter_context(scratch_folder(env.cache_dir / "builds", "jit-"))
            BUILD_FOLDER.claim(folder)
        compilers = _compilers(search, env, probe=False)
        archs = _archs(search, request, compilers, env)
        notify(
            f"compiling {spec.full_name}" + (f" for {archs} ({request.origin})" if archs else "")
        )
        project, duties = Path(spec.root or folder), Duties(records_invocations=True)
        context = BuildContext(compilers, archs, folder, project, duties=duties)
        build = LocalBuild.on_machine(context, settings_for(spec), env)
        fingerprint, outputs = search.sources, dict[str, Path]()
        while True:
            started_ns, library = time.time_ns(), library_of(spec, fingerprint, build.context)
            try:
                link_all(build, [library], outputs.update)
            except CompileError:
                # The probe takes seconds, so it runs only to tell if the compilers are at fault.
                _compilers(search, env, probe=True)
                raise
            # A source that was edited meanwhile must not be kept under its old name.
            if fingerprint == (fingerprint := source_fingerprint.fingerprint(spec)):
                break
            BUILD_FOLDER.remove_inside(folder, folder / spec.name)
        built, inputs = outputs[spec.name], _inputs_besides_sources(spec, build)
        cards = search.machine.devices if archs and request.source == "gpus" else []
        with built.open("ab") as file:
            file.write(library_cache.listing(spec, search.machine, inputs, started_ns, cards))
        place = library_cache.place_of(str(built), spec, fingerprint, search.machine)
        with _writable(env), replacing(Path(place)) as scratch:
            shutil.copy(built, scratch)
        return place


def _inputs_besides_sources(spec: Kernel, build: LocalBuild) -> Iterator[str]:
    """Yield what the compilers read that neither the fingerprint nor the cache's key covers.

    A load has to look at each, so the programs of a toolchain stand for all its headers.
    """
    scan = source_fingerprint.Scan(spec)
    scan.run()
    scanned = [*scan.files, *map(os.path.dirname, scan.files), *scan.folders, *scan.places]
    covered = set(map(os.path.realpath, scanned))
    roots = build.settings.roots
    project = os.path.join(os.path.realpath(roots["project"]), "")
    tools = [path for name, path in roots.items() if name not in ("project", "site-packages")]
    if torch := build.context.compilers.torch:
        tools += [str(torch.root), str(torch.site_dir / "nvidia")]
    tool_folders = tuple(os.path.join(os.path.realpath(each), "") for each in tools)
    for call in Journal(build.settings.folder).events(Invocation):
        is_link = not call.output.endswith(".o")
        for path in call.inputs:
            real, is_file = os.path.realpath(path), os.path.isfile(path)
            if real in covered or f"{path}/".startswith(f"{roots['work']}/"):
                continue
            if is_link and (not is_file or ".so" in os.path.basename(path)):
                continue  # A shared library is chosen again at each load.
            if f"{real}/".startswith(tool_folders) or _GCCS_OWN.search(f"{real}/"):
                if is_file and not os.path.splitext(real)[1] and os.access(real, os.X_OK):
                    yield path
            elif is_file or not f"{real}/".startswith((project, *_SEARCHED_LAST)):
                yield path


def link_all(build: LocalBuild, libraries: Sequence[Library], collect: Collect) -> None:
    """Build the libraries. A failure raises CompileError, with all of the compiler's output."""
    try:
        build.build(libraries, collect)
    except BuildError as error:
        events = Journal(build.settings.folder).events(Compile)
        lines = next((each.messages for each in events if each.status), "").splitlines()
        output = ["The compiler's output:", *lines[:_OUTPUT_LINES]] if len(lines) > 1 else []
        raise CompileError(
            "\n".join([error.message, *output]), error.advice, code=error.code
        ) from None


def _compilers(search: Search, env: Environment, *, probe: bool) -> Compilers:
    try:
        spec = search.spec
        return kernel_compilers(env, with_cuda=spec.cuda, needs_torch=spec.uses_torch, probe=probe)
    except ToolchainError as error:
        why = f"{search.spec.full_name} has to be compiled:\n{search.reasons}"
        raise ToolchainError(f"{why}\n{error.message}", error.advice, code=error.code) from None


def _archs(search: Search, request: ArchRequest, compilers: Compilers, env: Environment) -> ArchSet:
    spec, toolkit = search.spec, compilers.toolkit
    if toolkit is None:
        return ArchSet()
    archs = request.resolve(arch_support(toolkit, env))
    return require_archs(spec, archs_for(spec, archs), request)


def require_archs(spec: Kernel, archs: ArchSet, request: ArchRequest) -> ArchSet:
    """Return `archs`, or raise if the kernel's own limit has left none."""
    if not archs:
        raise NotForTheseGpusError(
            f"{spec.full_name} is only for {spec.archs}, "
            f"and not for {request.text} ({request.origin})."
        )
    return archs


@contextlib.contextmanager
def _writable(env: Environment) -> Iterator[None]:
    """Turn a failure to write into an error that names the cache's folder."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"A kernel has to be compiled, but {env.cache_dir} can't be written: {error.strerror}.",
            "Set KERNELWRIGHT_CACHE_DIR to a folder that can.",
        ) from None
