"""The four ways to a loaded kernel, in order, and why each was passed over."""

from __future__ import annotations

import os
import sys

from kernelwright.errors import ToolchainError
from kernelwright.jit import library_cache, source_fingerprint
from kernelwright.jit.kernel import Kernel, MissingSourceError
from kernelwright.jit.machine import Machine, package_folder
from kernelwright.jit.stamp import Stamp, covers, device_misfit, misfit, read_stamp

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    from kernelwright.arch.request import ArchRequest

EXTENSION, CACHE_WHEEL, CACHE, COMPILE = "extension", "kernel-cache wheel", "cache", "compile"


class Found:
    """`route` serves the kernel from `path`. `passed_over` has each earlier route's reason."""

    def __init__(
        self, name: str, route: str, path: str | None, passed_over: dict[str, str]
    ) -> None:
        self.name, self.route, self.path, self.passed_over = name, route, path, dict(passed_over)

    def __str__(self) -> str:
        head = f"{self.name}: {self.route}" + (f" ({self.path})" if self.path else "")
        return "".join(
            [head, *(f"\n  no {route}: {why}" for route, why in self.passed_over.items())]
        )

    __repr__ = __str__


def companion_package(package: str) -> str:
    """Return the name of the package that a kernel-cache wheel installs for `package`."""
    return f"{package.replace('.', '_')}_kernel_cache"


class Search:
    """Looks along the routes for a built library of one kernel, and keeps why each failed."""

    def __init__(self, spec: Kernel, machine: Machine, request: ArchRequest | None = None) -> None:
        """With a `request`, a library has to hold those archs, whatever GPU is here."""
        self.spec, self.machine, self._request = spec, machine, request
        self._refused: dict[str, str] = {}
        self.passed_over: dict[str, str] = {}
        self.missing: MissingSourceError | None = None
        self.sources = ""
        try:
            self.sources = source_fingerprint.fingerprint(spec)
        except MissingSourceError as error:
            self.missing = error  # a wheel that has the extension may leave its sources out

    def found(self, route: str, path: str | None) -> Found:
        earlier = {each: why for each, why in self.passed_over.items() if each != route}
        return Found(self.spec.full_name, route, path, earlier)

    @property
    def reasons(self) -> str:
        """Why none of the routes before a compile served."""
        return str(self.found(COMPILE, None)).partition("\n")[2]

    def first(self) -> Found:
        """Return the first route that fits, which is "compile" if no built library does."""
        return next(self.fitting(), None) or self.found(COMPILE, None)

    def open(self, found: Found) -> Any:
        """Load a library as its binding asks. Raises OSError or ImportError if it is refused."""
        spec, path = self.spec, str(found.path)
        torch = _needed("torch", spec) if spec.uses_torch else None  # It loads what we link to.
        if spec.binding == "pybind11" and found.route == EXTENSION:
            __import__(str(spec.extension))
            return sys.modules[str(spec.extension)]
        if spec.binding == "pybind11":
            return _module(spec.name, path)
        if spec.binding == "tvm-ffi":
            return _needed("tvm_ffi", spec).load_module(path)
        import ctypes

        library = ctypes.CDLL(path)
        if torch and spec.binding == "torch":
            torch.ops.loaded_libraries.add(path)
            return getattr(torch.ops, spec.namespace)
        return library

    def open_first(self) -> tuple[Any, Found] | None:
        """Load the first library that fits and that the loader accepts, if there is one."""
        for found in self.fitting():
            try:
                return self.open(found), found
            except (OSError, ImportError) as error:
                why = f"{found.path} does not load: {error}"
                self.passed_over[found.route] = self._refused[str(found.path)] = why
        return None

    def fitting(self) -> Iterator[Found]:
        """Yield each built library that fits, in the order of the routes."""
        if self.spec.package:
            yield from self._among(EXTENSION, *self._extension())
        if self.missing:
            why = self.passed_over.get(EXTENSION) if self.spec.extension else None
            raise type(self.missing)(self.missing.message, f"No extension: {why}." if why else "")
        if self.spec.package:
            yield from self._among(CACHE_WHEEL, *self._companion())
        paths = library_cache.entries(self.spec, self.sources, self.machine)
        yield from self._among(CACHE, paths, "it has nothing for these sources, torch and CUDA")

    def _misfit(self, route: str, stamp: Stamp | None) -> str | None:
        """Return why a library with this stamp can't serve, or None if it can."""
        if stamp is None:
            return "it is damaged, or has no stamp that says what it was built from"
        # A wheel promises each torch that its metadata admits, and the cache is keyed by major.
        reason = misfit(stamp, self.sources, self.machine, any_major=route != CACHE_WHEEL)
        if reason or not (self.spec.cuda and stamp["cuda"]):
            return reason
        if self._request is None:
            return device_misfit(stamp, self.machine)
        from kernelwright.jit.arch_choice import lacking

        absent = lacking(stamp, self.spec, self._request)
        return f"it lacks {absent}" if absent else None

    def _among(self, route: str, paths: list[str], why_none: str) -> Iterator[Found]:
        """Yield those of one route's libraries that fit, the best first."""
        self.passed_over[route] = why_none
        stamps = {path: read_stamp(path) for path in paths}
        device = self.machine.device if len(paths) > 1 and self.spec.cuda else None

        def rank(path: str) -> tuple[bool, int]:
            """Machine code for this GPU first, and then for the most others."""
            stamp = stamps[path]
            is_native = bool(stamp and device and covers(stamp["sass"], device))
            return not is_native, -len(stamp["sass"].split()) if stamp else 0

        for path in sorted(paths, key=rank):
            stamp, is_usual = stamps[path], self._request is None
            reason = self._refused.get(path) or self._misfit(route, stamp)
            if route == CACHE and stamp and not reason:
                reason = library_cache.unusable(
                    path, stamp, self.spec, self.machine, by_variable=is_usual
                )
            if reason:
                self.passed_over[route] = reason
            else:
                yield self.found(route, path)

    def _extension(self) -> tuple[list[str], str]:
        if not self.spec.extension:
            return [], "none is declared"
        from importlib.machinery import EXTENSION_SUFFIXES

        top, *inner = self.spec.extension.split(".")
        folders = [package_folder(top)] if inner else sys.path
        stems = [os.path.join(each, *(inner or [top])) for each in folders if each is not None]
        paths = [stem + suffix for stem in stems for suffix in EXTENSION_SUFFIXES]
        return list(filter(os.path.isfile, paths))[:1], f"{self.spec.extension} is not installed"

    def _companion(self) -> tuple[list[str], str]:
        name = companion_package(self.spec.package)
        folder = package_folder(name)
        if folder is None:
            return [], f"{name} is not installed"
        path = os.path.join(folder, f"{self.spec.name}.so")
        return [path] if os.path.isfile(path) else [], f"{name} does not hold {self.spec.name}"


def _module(name: str, path: str) -> Any:
    from importlib.machinery import ExtensionFileLoader, ModuleSpec

    # pybind11 remembers modules by name, and an edited source must give a new one.
    unique = f"kernelwright_jit_{source_fingerprint.digest_of(path)[:12]}.{name}"
    if unique not in sys.modules:
        loader = ExtensionFileLoader(unique, path)
        described = ModuleSpec(unique, loader, origin=path)
        module = loader.create_module(described)
        module.__file__, module.__spec__, module.__loader__ = path, described, loader
        loader.exec_module(module)
        sys.modules[unique] = module
    return sys.modules[unique]


def _needed(module: str, spec: Kernel) -> Any:
    try:
        return __import__(module)
    except ImportError as error:
        package = "apache-tvm-ffi" if module == "tvm_ffi" else module
        raise ToolchainError(
            f"{spec.full_name} needs {module}, which can't be imported: {error}.",
            f"Install {package}.",
        ) from None
