"""The description of one kernel: its sources, flags and binding. It can't load or compile."""

from __future__ import annotations

import _thread
import os

from kernelwright.errors import InputError, did_you_mean

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping, Sequence

    from kernelwright.process import StrPath

BINDINGS = ("torch", "pybind11", "c", "tvm-ffi")
SOURCE_SUFFIXES = (".cu", ".c", ".cc", ".cpp", ".cxx", ".c++")


class MissingSourceError(InputError):
    """A kernel names a file that isn't there."""

    code = "missing-source"


class DeclarationError(InputError):
    """The arguments that declare a kernel are wrong."""

    code = "bad-kernel"


class Kernel:
    """One shared library. Paths are relative to `root`, and docs/reference/jit.md has the rest."""

    def __init__(
        self,
        name: str,
        sources: StrPath | Iterable[StrPath] = (),
        *,
        root: str,
        package: str = "",
        texts: Mapping[str, str] | None = None,
        binding: str = "torch",
        torch: bool | None = None,
        cuda: bool | None = None,
        stable_abi: str | None = None,
        archs: str | None = None,
        source_archs: Mapping[str, str] | None = None,
        macros: Mapping[str, object] | None = None,
        include_dirs: Iterable[StrPath] = (),
        cxx_flags: Sequence[str] = (),
        nvcc_flags: Sequence[str] = (),
        link_flags: Sequence[str] = (),
        depends: Iterable[StrPath] = (),
        namespace: str | None = None,
        extension: str | None = None,
        **unknown: object,
    ) -> None:
        self.name, self.root, self.package = require_identifier(name, "A kernel"), root, package
        self.patterns, self.depends = path_list(sources), path_list(depends)
        #: Sources that are given as text, by file name.
        self.texts = dict(texts or {})
        self.binding, self.stable_abi, self.archs = binding, stable_abi, archs
        self.source_archs = dict(source_archs or {})
        self.uses_torch = binding in ("torch", "pybind11") if torch is None else torch
        self.macros = {key: macro_text(value) for key, value in (macros or {}).items()}
        self.include_dirs = path_list(include_dirs)
        self.cxx_flags = _flags(name, cxx_flags)
        self.nvcc_flags = _flags(name, nvcc_flags)
        self.link_flags = _flags(name, link_flags)
        self.namespace, self.extension = namespace or name, extension
        self.family: str | None = None
        self._cuda, self._lock = cuda, _thread.RLock()
        self._check(unknown)

    def __repr__(self) -> str:
        return f"<kernel {self.full_name}>"

    @property
    def full_name(self) -> str:
        return f"{self.package}.{self.name}".lstrip(".")

    @property
    def cuda(self) -> bool:
        """Whether it needs the CUDA toolkit: as declared, or else if a source ends in .cu."""
        if self._cuda is None:
            vague = [each for each in self.patterns if not each.endswith(SOURCE_SUFFIXES)]
            names = [*self.patterns, *self.texts, *self.expand(vague)]
            self._cuda = any(name.endswith(".cu") for name in names)
        return self._cuda

    @property
    def needs_one_python(self) -> bool:
        """Whether the built library loads only in the Python that it was built for."""
        return self.binding == "pybind11" or (self.uses_torch and not self.stable_abi)

    def expand(
        self, patterns: Iterable[str], kinds: tuple[str, ...] = SOURCE_SUFFIXES
    ) -> list[str]:
        """Return the files that the patterns name, which must end in one of `kinds`."""
        files: list[str] = []
        for pattern in patterns:
            path = os.path.join(self.root, pattern)
            found = [path] if os.path.isfile(path) else _matching(pattern, self.root, kinds)
            if not found:
                raise MissingSourceError(f"{self.name}: no source matches {path}.")
            if not found[0].endswith(kinds):
                advice = f"Sources end in {', '.join(kinds)}."
                raise DeclarationError(f"{self.name}: {path} is not a source.", advice)
            files += found
        return list(dict.fromkeys(files))

    def dependencies(self) -> list[str]:
        """Return the files that `depends` names."""
        return self.expand(self.depends, ("",))

    def settings_files(self) -> list[str]:
        """Return those of the project that holds the kernel. An installed package has none."""
        folder = os.path.abspath(self.root)
        if not self.root or not {"site-packages", "dist-packages"}.isdisjoint(folder.split("/")):
            return []
        while True:
            files = [os.path.join(folder, name) for name in ("pyproject.toml", "kernelwright.toml")]
            found = list(filter(os.path.isfile, files))
            if found or folder == os.path.dirname(folder):
                return found
            folder = os.path.dirname(folder)

    def _check(self, unknown: Mapping[str, object]) -> None:
        for keyword in unknown:
            known = [each.replace("_", "-") for each in Kernel.__init__.__kwdefaults__ or ()]
            advice = did_you_mean(keyword, known).replace("-", "_")
            raise DeclarationError(f"{self.name}: unknown argument {keyword!r}.", advice)
        if self.binding not in BINDINGS:
            advice = did_you_mean(str(self.binding), BINDINGS)
            raise DeclarationError(f"{self.name}: {self.binding!r} is not a binding.", advice)
        if not (self.patterns or self.texts):
            raise DeclarationError(f"{self.name} has no sources.")
        for file in self.texts:
            if "/" in file or file.startswith("."):
                raise DeclarationError(f"{self.name}: {file!r} in texts is not a plain file name.")
        for macro in self.macros:
            require_identifier(macro, f"{self.name}: a macro")
        if not self.uses_torch and (self.binding == "torch" or self.stable_abi):
            raise DeclarationError(f"{self.name}: torch ops and stable_abi need torch=True.")
        if self.stable_abi is not None and not _is_stable_release(self.stable_abi):
            raise DeclarationError(
                f"{self.name}: stable_abi={self.stable_abi!r} is not a torch release with a "
                "usable stable ABI.",
                'Write it as a string, "2.10" or later.',
            )


def require_identifier(name: object, what: str) -> str:
    if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
        raise DeclarationError(f"{what} can't be called {name!r}.", "Use letters, digits and _.")
    return name


def path_list(given: StrPath | Iterable[StrPath]) -> list[str]:
    listed = [given] if isinstance(given, str | os.PathLike) else given
    return [os.fspath(each) for each in listed]


def _flags(name: str, given: Sequence[str]) -> list[str]:
    if isinstance(given, str):
        raise DeclarationError(f"{name}: {given!r} must be in a list, with one flag to an item.")
    return [str(each) for each in given]


def macro_text(value: object) -> str | None:
    return None if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def _is_stable_release(version: object) -> bool:
    parts = version.split(".") if isinstance(version, str) else []
    is_release = len(parts) >= 2 and all(part.isdecimal() for part in parts)
    return is_release and (int(parts[0]), int(parts[1])) >= (2, 10)


def _matching(pattern: str, root: str, kinds: tuple[str, ...]) -> list[str]:
    """Return the files that a wildcard pattern names. The usual "folder/*.ext" needs no glob."""
    folder, name = os.path.split(pattern)
    if name.startswith("*") and not any(char in folder + name[1:] for char in "*?["):
        inside = os.path.join(root, folder)
        names = os.listdir(inside) if os.path.isdir(inside) else []
        found = [os.path.join(folder, n) for n in names if n.endswith(name[1:]) and n[0] != "."]
    else:
        import glob  # which imports re

        found = glob.glob(pattern, root_dir=root, recursive=True)
    paths = (os.path.join(root, each) for each in sorted(found))
    return [path for path in paths if path.endswith(kinds) and os.path.isfile(path)]
