"""Will the loader find every symbol and library, and to which Python and torch is it tied?"""

import bisect
import ctypes
import functools
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from packaging.utils import canonicalize_name

from kernelwright.binary.demangle import demangle
from kernelwright.binary.elf import texts_among
from kernelwright.binary.torch_exports import TorchExports, cudart_major
from kernelwright.verify.report import (
    Finding,
    SavingNote,
    Status,
    TorchChoice,
    or_passed,
    shortened,
    some_symbols,
)
from kernelwright.versions import Release
from kernelwright.wheel.contents import Binaries, Contents, is_portable, is_torchs, reaches
from kernelwright.wheel.libraries import matches, nvidia_package, provider_of, stem_of

SYMBOLS, STRING_ABI, RUNTIME, OTHERS = "torch-symbols", "string-abi", "cuda-runtime", "own-symbols"
ABI3, PYTHON_AXIS, TORCH_AXIS = "abi3", "python-axis", "torch-axis"
PRIVATE_RUNTIME = "private-libstdc++"
RUN_PATHS, NEEDED, BUNDLED = "run-paths", "needed-libraries", "bundled-libraries"

PYTHON_SYMBOL = re.compile(r"_?Py[A-Z_]")
_STRING_METHOD = re.compile(r"_ZNK?(?:Ss|St7__cxx1112basic_string)")
_OLD_STRING = re.compile(r"^_ZNK?Ss|(?:RK|[EIOR_])Ss")
# What the C++ runtime, Python or a library that torch loads globally may supply.
_FROM_ELSEWHERE = re.compile(
    r"_Z[A-Z]*(?:N[rVK]*)?(?:S[tabsiod]|9__gnu_cxx|10__cxxabiv1)|_Z(?:n[wa]|d[la]|TI[A-Z]*[a-z]$)"
    r"|_|Py|cu|nv|nccl|hip|roc|G?OMP_|omp_|mkl_"
)
_WHOLLY_VERSIONED = ("libc", "libm", "libdl", "librt", "libpthread", "libstdc++", "libgcc_s")
_OWN_PYTHON = re.compile(r"\.cpython-[^/]*\.so$")
# The type names of classes that only libstdc++ itself defines. Stripping leaves them.
_TYPE_NAMES = {"NSt6locale5facetE\0": "locales", "St8ios_base\0": "streams"}
_SHARED_STATE = ("_ZNSt6locale", "_ZNSt8ios_base", "_ZSt4cout", "_ZSt4cerr", "_ZNSo", "_ZNSt5ctype")
_Fault = tuple[Status, str, str]
_HARM_OF_A_COPY = {
    "torch": "A second copy of torch in one process crashes or loses operators.",
    "openmp": "A second OpenMP runtime beside torch's ignores its thread settings.",
    "driver": "The driver's libraries must be those of the user's kernel module.",
}


def check_symbols(contents: Binaries, torches: list[TorchChoice]) -> list[Finding]:
    findings: list[Finding] = []
    for torch in torches:
        if torch.exports is None:
            message = f"The exports of {torch.origin} are not at hand. {torch.problem}"
            findings.append(Finding(SYMBOLS, "not-checked", message))
            continue
        name = f"torch {torch.exports.version} ({torch.origin})"
        users = [member for member in contents.binaries if contents.torch_symbols(member)]
        faults = (found for each in users for found in _unresolved(contents, each, torch.exports))
        count = len({symbol for member in users for symbol in contents.torch_symbols(member)})
        findings += or_passed(faults, SYMBOLS, f"All {count} resolve in {name}.")
        findings += _string_abi(contents, torch.exports)
        findings += _runtime(contents, torch.exports, torch.is_given)
    if contents.torch_use != "none" and not torches:
        message = "No torch was given to resolve them in."
        findings.append(Finding(SYMBOLS, "not-checked", message))
    exports = [torch.exports for torch in torches if torch.exports]
    if exports or contents.torch_use == "none":
        findings += _without_provider(contents, exports)
    return findings


def _unresolved(contents: Binaries, member: str, torch: TorchExports) -> Iterator[Finding]:
    needed = contents.needed_with(member)
    exports = (torch.libraries[name].exported for name in torch.loaded_with(needed))
    by_holder = defaultdict(list)
    for symbol in contents.torch_symbols(member).difference(*exports):
        by_holder[torch.holder_of(symbol)].append(symbol)
    for holder, symbols in by_holder.items():
        if holder:
            message = f"It calls {some_symbols(symbols)}, but doesn't link {holder}."
            yield Finding(SYMBOLS, "failed", message, f"Link {holder}.", member)
        else:
            message = f"torch {torch.version} lacks {some_symbols(symbols)}."
            advice = _cause(symbols, needed, torch)
            yield Finding(SYMBOLS, "failed", message, advice, member)


def _cause(symbols: list[str], needed: list[str], torch: TorchExports) -> str:
    gpu_libraries = {name for name in needed if re.match(r"lib(c10|torch)_(cuda|hip)\.so", name)}
    if absent := sorted(gpu_libraries - torch.libraries.keys()):
        return f"That build of torch has no {absent[0]}."
    if not any(symbol.startswith("_Z") for symbol in symbols):
        return "The stable ABI gained that later. Raise the floor, or set TORCH_TARGET_VERSION."
    advice = "It was built for another torch. Build it for this one, or correct its requirement."
    exported = sorted(name for each in torch.libraries.values() for name in each.exported)
    for symbol in sorted(symbols)[:3]:
        index, function = bisect.bisect(exported, symbol), demangle(symbol).partition("(")[0]
        for neighbour in map(demangle, exported[max(index - 1, 0) : index + 1]):
            if neighbour.partition("(")[0] == function:
                return f"It has {shortened(neighbour)} instead. {advice}"
    return advice


def _string_abi(contents: Binaries, torch: TorchExports) -> list[Finding]:
    findings = []
    for member in contents.tying_symbols:
        every = contents.binaries[member].undefined
        undefined = [name for name in every if is_torchs(name) or _STRING_METHOD.match(name)]
        new = any("cxx11" in name for name in undefined)
        old = not new and any(map(_OLD_STRING.search, undefined))
        if old if torch.cxx11_abi else new:
            message = (
                f"It was compiled with _GLIBCXX_USE_CXX11_ABI={new:d}, "
                f"and torch {torch.version} with {torch.cxx11_abi:d}."
            )
            advice = "Their std::string differs. Compile with torch's setting."
            findings.append(Finding(STRING_ABI, "failed", message, advice, member))
    said = f"It has the std::string of torch {torch.version}."
    return or_passed(findings, STRING_ABI, said) if contents.tying_symbols else []


def _runtime(contents: Binaries, torch: TorchExports, is_given: bool) -> list[Finding]:
    theirs = Release.of(torch.cuda).major if torch.cuda else None
    built = f"CUDA {torch.cuda}" if torch.cuda else "no CUDA"
    findings, has_runtime = [], False
    for member, elf in contents.binaries.items():
        for library in elf.needed:
            major = cudart_major(library)
            has_runtime |= major is not None
            if major in (None, theirs):
                continue
            # A +cu128 wheel is meant for a torch from another index than the default one.
            is_labelled = f"cu{major}" in contents.label and not is_given
            loads = is_labelled or contents.members_named(library) or contents.requires_cudart
            status: Status = "warning" if loads else "failed"
            message = f"It needs {library}, but torch {torch.version} comes with {built}."
            advice = f"Use a torch for CUDA {major}, or link the runtime statically."
            findings.append(Finding(RUNTIME, status, message, advice, member))
    said = f"Its libcudart is of the same major as that of torch {torch.version}."
    return or_passed(findings, RUNTIME, said) if has_runtime else []


def _without_provider(contents: Binaries, torches: list[TorchExports]) -> list[Finding]:
    """Find symbols that nothing defines, as when a source was left out of the link.

    What the system supplies carries a symbol version, and so is passed over.
    """
    findings, exports = [], [elf.exported for elf in contents.binaries.values()]
    exports += [each.exported for torch in torches for each in torch.libraries.values()]
    for member, elf in contents.binaries.items():
        names = (name for name in elf.undefined - elf.versioned if not is_torchs(name))
        unknown = {name for name in names if _is_the_projects(name)}
        unknown = {name for name in unknown if not any(name in each for each in exports)}
        # Every Python process, as judged by this one, has some C functions, such as dlopen.
        unknown = {
            name for name in unknown if name[:2] == "_Z" or not hasattr(ctypes.pythonapi, name)
        }
        if unknown and not any(_may_supply(contents, n) for n in contents.needed_with(member)):
            # A C function may be one that the interpreter or an earlier import has loaded.
            is_certain = any(name.startswith("_Z") for name in unknown)
            message = f"Nothing that it links defines {some_symbols(unknown)}."
            advice = "A source or library is missing from the link."
            status: Status = "failed" if is_certain else "warning"
            findings.append(Finding(OTHERS, status, message, advice, member))
    return findings


def _is_the_projects(name: str) -> bool:
    found = _FROM_ELSEWHERE.match(name)
    return not found or (found[0] == "_" and name.startswith("_Z"))


def _may_supply(contents: Binaries, library: str) -> bool:
    """Whether a library's exports are unknown, so that it could define any symbol."""
    provider = provider_of(library)
    if provider == "system":
        return stem_of(library) not in _WHOLLY_VERSIONED and not library.startswith("ld")
    is_unread = provider in (None, "cuda", "rocm") and cudart_major(library) is None
    return is_unread and not contents.members_named(library)


def check_python(contents: Binaries) -> list[Finding]:
    used = {
        member: symbols
        for member, elf in contents.binaries.items()
        if not elf.is_program
        and (symbols := set(filter(PYTHON_SYMBOL.match, contents.foreign_symbols(member))))
    }
    claim = contents.abi3_claim
    if claim:
        # A module that is named for one Python is not loaded by the others.
        faults = (
            found
            for member, symbols in used.items()
            if not _OWN_PYTHON.search(member)
            for found in _against_abi3(member, symbols, claim)
        )
        return or_passed(faults, ABI3, "Every Python symbol is in the stable ABI that it claims.")
    return [_python_axis(used)] if contents.is_for_one_python else []


def check_torch(contents: Binaries) -> list[Finding]:
    if contents.is_torch_itself:
        return []
    tying = {name for symbols in contents.tying_symbols.values() for name in symbols}
    if tying:
        # Operators are the part that a port has to think about; the rest comes with the headers.
        named = {name for name in tying if name.startswith("_ZN2at4_ops")} or tying
        message = (
            f"{len(tying)} C++ symbols tie it to one torch release, such as {some_symbols(named)}."
        )
        advice = "With torch's stable ABI, one wheel would serve every release."
        return [Finding(TORCH_AXIS, "note", message, advice)]
    record = contents.record
    if contents.binaries and (contents.pins_torch or (record and ".torch" in record.label)):
        use = "only torch's stable ABI" if contents.torch_use == "stable" else "nothing of torch"
        advice = f'It could drop the torch axis: set torch-abi = "{contents.torch_use}".'
        return [SavingNote(TORCH_AXIS, "note", f"Its binaries use {use}.", advice)]
    return []


def _against_abi3(member: str, symbols: set[str], claim: Release) -> Iterator[Finding]:
    added = _stable_abi()
    if outside := symbols - added.keys():
        message = f"It claims abi3, but calls {some_symbols(outside)}."
        advice = "Compile with Py_LIMITED_API and without pybind11, or build for each Python."
        yield Finding(ABI3, "failed", message, advice, member)
    if later := {name for name in symbols if added.get(name, claim) > claim}:
        needed = max(added[name] for name in later)
        message = f"It claims the abi3 of Python {claim}, but {some_symbols(later)} came later."
        yield Finding(ABI3, "failed", message, f"Tag it for Python {needed}.", member)


def _python_axis(used: dict[str, set[str]]) -> Finding:
    added, symbols = _stable_abi(), set().union(*used.values())
    if outside := symbols - added.keys():
        message = f"{len(outside)} symbols tie it to one Python: {some_symbols(outside)}."
        return Finding(PYTHON_AXIS, "note", message)
    advice = (
        'It could drop the Python axis: build with py_limited_api, and set python-abi = "abi3".'
    )
    if not symbols:
        return SavingNote(PYTHON_AXIS, "note", "Its binaries call nothing of Python.", advice)
    floor = max(added[name] for name in symbols)
    message = f"Its Python symbols are all in the stable ABI of {floor}."
    return SavingNote(PYTHON_AXIS, "note", message, advice)


@functools.cache
def _stable_abi() -> dict[str, Release]:
    """Map each symbol of Python's stable ABI to the release that added it."""
    import abi3info  # type: ignore[import-untyped]

    entries = (*abi3info.FUNCTIONS.items(), *abi3info.DATAS.items())
    return {symbol.name: Release(each.added.major, each.added.minor) for symbol, each in entries}


def check_private_runtime(contents: Binaries) -> list[Finding]:
    findings = []
    for member, elf in contents.binaries.items():
        if elf.is_program or stem_of(elf.soname or "") == "libstdc++":
            continue
        parts = sorted(_TYPE_NAMES[name] for name in texts_among(elf, _TYPE_NAMES))
        if not parts:
            continue
        mixes = any(name.startswith(_SHARED_STATE) for name in elf.undefined | elf.exported)
        status: Status = "failed" if mixes else "warning"
        harm = (
            "It also shares some of that state with the process's copy, which is known to crash."
            if mixes
            else "That is safe only while no stream or locale crosses to another library."
        )
        message = f"It has a private copy of libstdc++'s {' and '.join(parts)}. {harm}"
        advice = "Link libstdc++ dynamically."
        findings.append(Finding(PRIVATE_RUNTIME, status, message, advice, member))
    return or_passed(findings, PRIVATE_RUNTIME, "No library has streams or locales of its own.")


def check_run_paths(contents: Binaries) -> list[Finding]:
    advice = "Only paths that start with $ORIGIN mean the same on another machine."
    findings = (
        Finding(RUN_PATHS, "failed", f"It looks for libraries in {entry!r}.", advice, member)
        for member, elf in contents.binaries.items()
        for entry in elf.run_paths
        if not is_portable(entry)
    )
    return or_passed(findings, RUN_PATHS, "Every run path starts with $ORIGIN.")


def check_needed(contents: Contents, external: Sequence[str]) -> list[Finding]:
    findings = []
    for member, elf in contents.binaries.items():
        for library in elf.needed:
            if not matches(library, external) and (
                fault := _needed_fault(contents, member, library)
            ):
                findings.append(Finding(NEEDED, *fault, member))
    return or_passed(findings, NEEDED, "Every needed library has a provider.")


def check_bundled(contents: Contents) -> list[Finding]:
    findings = []
    for member, elf in contents.binaries.items():
        name = posixpath.basename(member)
        provider = provider_of(name) or provider_of(elf.soname or name)
        if provider in _HARM_OF_A_COPY and not contents.is_torch_itself:
            message = f"It must not be bundled. {_HARM_OF_A_COPY[provider]}"
            findings.append(Finding(BUNDLED, "failed", message, "Leave it out.", member))
        elif provider == "cuda" and contents.torch_use != "none":
            message = "torch already installs this library."
            findings.append(Finding(BUNDLED, "warning", message, "Leave it out.", member))
    return or_passed(findings, BUNDLED, "No library of torch, OpenMP or the driver is bundled.")


def _needed_fault(contents: Contents, member: str, library: str) -> _Fault | None:
    if holders := contents.members_named(library):
        # A run path is inherited from whoever loaded the library.
        loaders = contents.loaders(member)
        if any(
            reaches(contents, each, holder) for each in (member, *loaders) for holder in holders
        ):
            return None
        message = f"No run path leads to {holders[0]}, so that has to be loaded first."
        return "warning", message, "Add a run path that starts with $ORIGIN."
    if contents.requirement_with(library):
        return None
    provider = provider_of(library)
    if provider is None or not library.startswith(f"{stem_of(library)}.so"):
        message = f"It needs {library}, which is neither in the wheel nor on every machine."
        return "failed", message, "Bundle it, or exclude it if another package provides it."
    if provider == "cuda":
        return _cuda_fault(contents, library)
    if provider in ("openmp", "rocm") and not (contents.needs_torch or contents.is_torch_itself):
        message = f"It needs {library}, which only torch or the system's packages provide."
        return "warning", message, "Require torch, or say so in the project's instructions."
    return None


def _cuda_fault(contents: Contents, library: str) -> _Fault | None:
    package = canonicalize_name(f"nvidia-{nvidia_package(library)}")
    required = [canonicalize_name(each.name) for each in contents.requirements]
    has_one_torch = contents.torch_use == "tied" or contents.pins_torch
    if has_one_torch or any(name.startswith((package, "cuda-toolkit")) for name in required):
        return None
    if contents.needs_torch or contents.is_torch_itself:
        message = f"It needs {library}, which a torch for another CUDA major doesn't install."
        return "warning", message, f"Link it statically, or require {package} for this CUDA."
    message = f"It needs {library}, and nothing that the wheel requires installs that."
    return "failed", message, f"Require torch, or {package} for this CUDA."
