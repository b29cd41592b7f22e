"""`load` and `load_inline`, with the arguments of torch.utils.cpp_extension's."""

from __future__ import annotations

import os

from kernelwright.jit.kernel import DeclarationError
from kernelwright.jit.spec import Spec

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence
    from typing import Any

    from kernelwright.process import StrPath

    Words = Sequence[str] | None
    Texts = str | Sequence[str] | None

_CUDA_PREAMBLE = ["#include <torch/types.h>", "#include <cuda.h>", "#include <cuda_runtime.h>"]
# torch's JIT leaves assert() on, and host code unoptimised. The caller's flags come after these.
_TORCHS_HOST_FLAGS = ["-O0", "-UNDEBUG"]


def load(
    name: str | Spec,
    sources: StrPath | Sequence[StrPath] = (),
    extra_cflags: Words = None,
    extra_cuda_cflags: Words = None,
    extra_sycl_cflags: Words = None,
    extra_ldflags: Words = None,
    extra_include_paths: Sequence[StrPath] | None = None,
    build_directory: StrPath | None = None,
    verbose: bool = False,
    with_cuda: bool | None = None,
    with_sycl: bool | None = None,
    is_python_module: bool = True,
    is_standalone: bool = False,
    keep_intermediates: bool = True,
) -> Any:
    """Load a declared kernel, or sources as torch would: to a module, or else to its path."""
    if isinstance(name, Spec):
        return name.load(verbose=verbose or None)
    _refuse(name, with_sycl=with_sycl, is_standalone=is_standalone)
    listed = [sources] if isinstance(sources, str | os.PathLike) else sources
    paths = [os.path.abspath(each) for each in listed]
    root = os.path.dirname(paths[0]).rstrip("/") if paths else ""
    options = _options(extra_cflags, extra_cuda_cflags, extra_ldflags, extra_include_paths or ())
    binding = "pybind11" if is_python_module else "torch"
    spec = Spec(name, paths, root=root, **options, cuda=with_cuda or None, binding=binding)
    return _loaded(spec, build_directory, verbose)


def load_inline(
    name: str,
    cpp_sources: Texts,
    cuda_sources: Texts = None,
    sycl_sources: Texts = None,
    functions: str | Sequence[str] | Mapping[str, str] | None = None,
    extra_cflags: Words = None,
    extra_cuda_cflags: Words = None,
    extra_sycl_cflags: Words = None,
    extra_ldflags: Words = None,
    extra_include_paths: Sequence[StrPath] | None = None,
    build_directory: StrPath | None = None,
    verbose: bool = False,
    with_cuda: bool | None = None,
    with_sycl: bool | None = None,
    is_python_module: bool = True,
    with_pytorch_error_handling: bool = True,
    keep_intermediates: bool = True,
    use_pch: bool = False,
    no_implicit_headers: bool = False,
) -> Any:
    """Load source text. Each of `functions` gets a Python binding."""
    _refuse(name, with_sycl=with_sycl, sycl_sources=sycl_sources)
    host = [] if no_implicit_headers else ["#include <torch/extension.h>"]
    host += [*_listed(cpp_sources), *_bindings(functions, with_pytorch_error_handling)]
    texts = {"main.cpp": "\n".join(host) + "\n"}
    if cuda_sources:
        preamble = [] if no_implicit_headers else _CUDA_PREAMBLE
        texts["cuda.cu"] = "\n".join([*preamble, *_listed(cuda_sources)]) + "\n"
    folders = [*([build_directory] if build_directory else ()), *(extra_include_paths or ())]
    options = _options(extra_cflags, extra_cuda_cflags, extra_ldflags, folders)
    binding = "pybind11" if is_python_module else "torch"
    spec = Spec(name, root="", texts=texts, **options, cuda=with_cuda or None, binding=binding)
    return _loaded(spec, build_directory, verbose)


def _loaded(spec: Spec, build_directory: StrPath | None, verbose: bool) -> Any:
    loaded, path = spec.load(verbose=verbose or None), str(spec.find().path)
    if build_directory:
        import contextlib
        from pathlib import Path

        from kernelwright.files import write_if_changed

        with contextlib.suppress(OSError):  # a hit needs no write access
            write_if_changed(Path(build_directory, f"{spec.name}.so"), Path(path).read_bytes())
    return loaded if spec.binding == "pybind11" else path


def _options(cxx: Words, nvcc: Words, link: Words, folders: Sequence[StrPath]) -> dict[str, Any]:
    return {
        "cxx_flags": [*_TORCHS_HOST_FLAGS, *_words(cxx)],
        "nvcc_flags": ["-O0", *_words(nvcc)],  # nvcc's -O is for host code alone
        "link_flags": _words(link),
        "include_dirs": [os.path.abspath(each) for each in folders],
    }


def _words(flags: Words) -> list[str]:
    """Split flags as a shell would, since torch's callers put several in one item, and quote."""
    text = " ".join(_listed(flags))
    if not any(char in text for char in "'\"\\"):
        return text.split()
    import shlex

    try:
        return shlex.split(text)
    except ValueError as error:
        raise DeclarationError(f"The flags {text!r} can't be read: {error}.") from None


def _bindings(functions: str | Sequence[str] | Mapping[str, str] | None, wrap: bool) -> list[str]:
    if functions is None:
        return []
    docs = dict(functions.items()) if hasattr(functions, "items") else None
    lines = ["PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {"]
    for name in [functions] if isinstance(functions, str) else functions:
        if not isinstance(name, str) or not name.replace("::", "").isidentifier():
            raise DeclarationError(f"functions: {name!r} is not the name of a C++ function.")
        target = f"torch::wrap_pybind_function({name})" if wrap else name
        lines.append(f'm.def("{name}", {target}, {_literal(docs[name] if docs else name)});')
    return [*lines, "}"]


def _literal(text: str) -> str:
    plain = (chr(c) if 32 <= c < 127 and c not in b'"\\?' else f"\\{c:03o}" for c in text.encode())
    return f'"{"".join(plain)}"'


def _listed(texts: Texts) -> list[str]:
    return [texts] if isinstance(texts, str) else list(texts or ())


def _refuse(name: str, **arguments: object) -> None:
    for argument in filter(arguments.get, arguments):
        raise DeclarationError(
            f"{name}: {argument} is not supported.", "Use torch.utils.cpp_extension for this one."
        )
