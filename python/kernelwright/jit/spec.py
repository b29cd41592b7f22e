"""Declare kernels. That only describes: it reads no source and needs no torch, toolkit or GPU."""

from __future__ import annotations

import itertools
import os

from kernelwright.jit.kernel import (
    DeclarationError,
    Kernel,
    macro_text,
    path_list,
    require_identifier,
)
from kernelwright.jit.machine import Machine
from kernelwright.jit.routes import Found, Search
from kernelwright.jit.source_fingerprint import digest_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Iterator, Mapping
    from typing import Any

    from kernelwright.process import StrPath

#: Loaded ops, by fingerprint. Registering torch ops twice would abort the process.
_REGISTERED: dict[str, tuple[Any, Found]] = {}

_LONGEST_SUFFIX = 60


class Spec(Kernel):
    """A kernel that can load itself. docs/reference/jit.md explains each argument."""

    #: Once it is loaded: which route served, and why those before it didn't.
    served: Found | None = None
    _loaded: Any = None

    def load(self, *, verbose: bool | None = None) -> Any:
        """Return the ops' namespace, the module or the ctypes library, the same at every call."""
        if self.served is None:
            with self._lock:
                if self.served is None:
                    self._loaded, self.served = self._open_or_compile(verbose)
        return self._loaded

    def find(self) -> Found:
        """Return the route that served, or else the one that would. Print it to see why.

        Nothing is loaded or compiled.
        """
        return self.served or Search(self, Machine(os.environ)).first()

    def _open_or_compile(self, verbose: bool | None) -> tuple[Any, Found]:
        """Load the kernel by the first route that serves, and compile it if none does."""
        search = Search(self, Machine(os.environ))
        if verbose is None and search.machine.get("KERNELWRIGHT_VERBOSE"):
            from kernelwright.environment import Environment

            verbose = Environment.current().switch("KERNELWRIGHT_VERBOSE")
        result = _REGISTERED.get(search.sources) or search.open_first()
        if result is None:
            from kernelwright.jit.build.compile_kernel import compile_and_open

            result = compile_and_open(search, bool(verbose))
        if self.binding == "torch" and search.sources:
            _REGISTERED[search.sources] = result
        if verbose:
            from kernelwright.reporting import notify

            notify(str(result[1]))
        return result


class Family:
    """A library for each choice of template parameters, which the sources get as macros."""

    def __init__(
        self,
        name: str,
        parameters: Mapping[str, Iterable[object]],
        where: Callable[..., object] | None,
        options: dict[str, Any],
    ) -> None:
        self.name, self._where, self._options = require_identifier(name, "A family"), where, options
        for key, choices in parameters.items():
            if isinstance(choices, str) or not hasattr(choices, "__iter__"):
                raise DeclarationError(f"{name}: the values of {key} must be in a list.")
        if not parameters or "extension" in options:
            raise DeclarationError(
                f"{name}: a family needs parameters, and can't be one extension."
            )
        self.parameters = {key: list(choices) for key, choices in parameters.items()}
        self._members: dict[str, Spec] = {}
        Spec(name, **options)  # wrong options are refused where they were written

    def __call__(self, **values: object) -> Spec:
        """Return the member for these values. One that wasn't listed compiles on first use."""
        if values.keys() != self.parameters.keys():
            raise DeclarationError(
                f"{self.name} takes {', '.join(self.parameters)}, "
                f"but got {', '.join(values) or 'nothing'}."
            )
        name = f"{self.name}_{_suffix([macro_text(values[key]) for key in self.parameters])}"
        if name not in self._members:
            macros = {**(self._options.get("macros") or {}), **values}
            member = Spec(name, **{**self._options, "macros": macros})
            member.family = self.name
            self._members.setdefault(name, member)
        return self._members[name]

    def __iter__(self) -> Iterator[Spec]:
        for choice in itertools.product(*self.parameters.values()):
            values = dict(zip(self.parameters, choice, strict=True))
            if self._where is None or self._where(**values):
                yield self(**values)


class Kernels:
    """A package's kernels: `Kernels("mypkg", __file__)`. Paths are relative to that file."""

    def __init__(self, package: str, file: StrPath) -> None:
        if not all(part.isidentifier() for part in str(package).split(".")):
            raise DeclarationError(
                f"{package!r} is not the name of a package.", 'Write Kernels("mypkg", __file__).'
            )
        self.package, self.root = package, os.path.dirname(os.path.abspath(file))
        self._declared: dict[str, Spec | Family] = {}

    def add(self, name: str, sources: StrPath | Iterable[StrPath] = (), **options: Any) -> Spec:
        """Declare one kernel. The options are those of Spec."""
        spec = Spec(name, sources, root=self.root, package=self.package, **options)
        self._keep(spec)
        return spec

    def family(
        self,
        name: str,
        sources: StrPath | Iterable[StrPath] = (),
        *,
        parameters: Mapping[str, Iterable[object]],
        where: Callable[..., object] | None = None,
        **options: Any,
    ) -> Family:
        """Declare a kernel for each choice of `parameters`.

        `where` takes the parameters as keywords, and says whether to prebuild that member.
        """
        options.update(sources=path_list(sources), root=self.root, package=self.package)
        family = Family(name, parameters, where, options)
        self._keep(family)
        return family

    def __iter__(self) -> Iterator[Spec]:
        seen: dict[str, Spec] = {}
        for declared in self._declared.values():
            for spec in declared if isinstance(declared, Family) else [declared]:
                if seen.setdefault(spec.name, spec) is not spec:
                    raise DeclarationError(
                        f"Two kernels are called {spec.full_name}.", "Rename one."
                    )
        return iter(seen.values())

    def _keep(self, declared: Spec | Family) -> None:
        if self._declared.setdefault(declared.name, declared) is not declared:
            raise DeclarationError(f"Two kernels are called {declared.name}.", "Rename one.")


def _suffix(values: list[str | None]) -> str:
    """Return the end of a member's name: its values, with a hash if they alone are ambiguous."""
    plain = ["".join(c for c in value or "" if c.isascii() and c.isalnum()) for value in values]
    text = "_".join(plain)
    if plain == values and len(text) <= _LONGEST_SUFFIX:
        return text
    return f"{text[:_LONGEST_SUFFIX]}_{digest_of(values)[:8]}"
