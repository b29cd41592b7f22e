"""The one host compiler that serves C++, nvcc and the link."""

import contextlib
import importlib.metadata
import os
import re
import shlex
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from kernelwright import process
from kernelwright.environment import Environment
from kernelwright.errors import CommandError, InputError, ToolchainError
from kernelwright.files import digest, is_plain, private_temp_folder, write_atomically
from kernelwright.toolchain.toolkit import Toolkit
from kernelwright.versions import Release, newest_gcc

_WRAPPERS = frozenset({"ccache", "sccache", "distcc", "icecc", "buildcache", "env"})
_CXX_OF = {"gcc": "g++", "clang": "clang++", "cc": "c++"}
_CC_OF = {cxx: cc for cc, cxx in _CXX_OF.items()}
_PROVISION = "`kernelwright build` installs a matching compiler by itself."
#: The packages of NVIDIA's that must be of the same release as nvcc.
_PIP_PARTS = ("nvidia-nvvm", "nvidia-cuda-crt")

_PROBE_FORMAT = "1"
_PROBE_SOURCE = "#include <cmath>\n__global__ void probe(float* x) { *x = sqrtf(*x); }\n"


@dataclass(frozen=True)
class HostCompiler:
    """The commands that compile C and C++. Each may begin with a wrapper such as ccache."""

    cc: tuple[str, ...]
    cxx: tuple[str, ...]
    #: The bare C++ compiler, for nvcc's -ccbin.
    ccbin: Path
    version: str
    #: These flags go at the end of every link.
    link_flags: tuple[str, ...] = ()
    #: Holds gcc, ar, strip and the like under their plain names, for a provisioned compiler.
    bin_dir: Path | None = None


def find_host_compiler(env: Environment) -> HostCompiler:
    """Return the compiler that CXX and CC name, or else the first on PATH.

    If only one of the two is set, the other is the matching program in the same folder.
    """
    cc, cxx = _named_by("CC", env), _named_by("CXX", env)
    cxx = cxx or _sibling(cc, _CXX_OF) or _first_on_path(("c++", "g++", "clang++"), env)
    if not cxx:
        raise ToolchainError(
            "No C++ compiler was found: CXX is unset, and PATH has no c++, g++ or clang++.",
            "Install g++, or set CXX.",
            provisioning=_PROVISION,
            code="no-compiler",
        )
    cc = cc or _sibling(cxx, _CC_OF) or _first_on_path(("cc", "gcc", "clang"), env) or cxx
    ccbin = Path(cxx[_compiler_index(cxx)])
    return HostCompiler(cc, cxx, ccbin, _version_of(ccbin, env))


def probe_compile(toolkit: Toolkit, host: HostCompiler, env: Environment) -> None:
    """Compile a tiny kernel, to find out early whether nvcc works with this host compiler.

    A failure raises ToolchainError with advice. A success is remembered in the cache.
    """
    passed = env.cache_dir / "probes" / _probe_key(toolkit, host, env)
    if passed.exists():
        return
    parent = None if is_plain(tempfile.gettempdir()) else private_temp_folder()
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        Path(folder, "probe.cu").write_text(_PROBE_SOURCE)
        done = process.capture(
            [toolkit.nvcc, "-ccbin", host.ccbin, "-c", "probe.cu"],
            env={**env.variables, "TMPDIR": folder, "LC_ALL": "C"},
            cwd=folder,
            check=False,
        )
    if done.status:
        lines = done.output.strip().splitlines()
        errors = [line for line in lines if re.search("error|fatal", line)] or lines
        raise ToolchainError(
            f"{toolkit} can't compile a trivial kernel with {host.version} at {host.ccbin}:\n"
            + "\n".join(f"  {line.strip()}" for line in errors[:5]),
            _advice_for(done.output, toolkit),
            provisioning=_PROVISION,
            code="toolchain-broken",
        )
    with contextlib.suppress(OSError):  # a read-only cache only costs time
        write_atomically(passed, "")


def _probe_key(toolkit: Toolkit, host: HostCompiler, env: Environment) -> str:
    flags = (env.get(name) or "" for name in ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"))
    libc = os.confstr("CS_GNU_LIBC_VERSION") or ""
    tools = (str(toolkit.nvcc), toolkit.version, str(host.ccbin), host.version)
    return digest(_PROBE_FORMAT, *tools, libc, *flags)


def _advice_for(output: str, toolkit: Toolkit) -> str:
    """Return advice for the failure that nvcc's `output` shows."""
    if re.search(r"unsupported (GNU|clang) version", output):
        stated = re.search(r"gcc versions later than (\d+)", output)
        newest = stated[1] if stated else newest_gcc(toolkit.release)
        older = f"GCC {newest} or older (CXX=g++-{newest})" if newest else "an older one"
        return f"The host compiler is too new for this nvcc. Use {older}, or a newer toolkit."
    if skew := _skew_advice(output, toolkit):
        return skew
    if re.search(r"exception specification is incompatible|_Float(32|64|128)", output):
        return "This system's glibc is newer than the toolkit's headers. Use a newer toolkit."
    if re.search(r"(cuda_runtime|crt/\w+)\.h: No such file|(cicc|ptxas): .*not found", output):
        return "The toolkit is incomplete. Install its runtime headers, crt and nvvm parts."
    return "Set CXX to a compiler that this nvcc supports, or CUDA_HOME to another toolkit."


def _skew_advice(output: str, toolkit: Toolkit) -> str:
    """Return advice if the toolkit's parts come from different releases, or else an empty text.

    pip causes that, as nvcc's package doesn't say which versions of the other parts it needs.
    """
    skewed = {}
    site_dir = toolkit.root.parent.parent
    for package in importlib.metadata.distributions(path=[str(site_dir)]):
        if package.name in _PIP_PARTS and Release.of(package.version) != toolkit.release:
            skewed[package.name] = package.version
    if skewed:
        found = " and ".join(f"{name} {skewed[name]}" for name in sorted(skewed))
        wanted = " ".join(f"'{name}=={toolkit.release}.*'" for name in sorted(skewed))
        return f"nvcc {toolkit.version} is installed beside {found}. Run `pip install {wanted}`."
    if versions := re.search(r"Unsupported \.version (\S+); current version is '(\S+)'", output):
        return (
            f"The toolkit's parts are of different releases: its nvvm writes PTX {versions[1]}, "
            f"and its ptxas reads {versions[2]}. Install the nvvm of CUDA {toolkit.release}."
        )
    return ""


def _named_by(variable: str, env: Environment) -> tuple[str, ...]:
    """Return the command in a variable such as CXX, with its programs as absolute paths."""
    value = env.get(variable)
    if value is None:
        return ()
    advice = f"Set {variable} to a compiler command, or unset it."
    try:
        words = [value] if os.path.isfile(value) else shlex.split(value)
    except ValueError as error:
        raise InputError(
            f"{variable}={value!r} is not a command: {error}.", advice, code="bad-variable"
        ) from None
    for index in sorted({0, _compiler_index(tuple(words))}):
        program = _which(words[index], env)
        if program is None:
            raise InputError(
                f"{variable}={value!r}: {words[index]!r} was not found.",
                advice,
                code="bad-variable",
            )
        words[index] = program
    return tuple(words)


def _compiler_index(command: tuple[str, ...]) -> int:
    """Return the position of the compiler itself in a command, after any wrappers."""
    for index, word in enumerate(command):
        if os.path.basename(word) not in _WRAPPERS and not re.match(r"-|\w+=", word):
            return index
    return 0


def _sibling(command: tuple[str, ...], names: dict[str, str]) -> tuple[str, ...]:
    """Return the same command for the other language: `ccache gcc-12` gives `ccache g++-12`."""
    if not command:
        return ()
    index = _compiler_index(command)
    program = Path(command[index])
    other = program.with_name("-".join(names.get(part, part) for part in program.name.split("-")))
    if other == program or not other.is_file():
        return ()
    return (*command[:index], str(other), *command[index + 1 :])


def _first_on_path(names: tuple[str, ...], env: Environment) -> tuple[str, ...]:
    return next(((program,) for name in names if (program := _which(name, env))), ())


def _which(name: str, env: Environment) -> str | None:
    program = shutil.which(name, path=env.get("PATH") or os.defpath)
    return os.path.abspath(program) if program else None


def _version_of(compiler: Path, env: Environment) -> str:
    advice = "Set CXX to a working GCC or Clang."
    try:
        listing = process.capture([compiler, "-dM", "-E", "-x", "c++", "-"], env=env.variables)
    except CommandError as error:
        raise ToolchainError(f"{compiler} can't compile C++. {error.message}", advice) from None
    macros = dict(re.findall(r"^#define (\w+) (\d+)$", listing.stdout, re.MULTILINE))
    for family, parts in (
        ("Clang", ("__clang_major__", "__clang_minor__", "__clang_patchlevel__")),
        ("GCC", ("__GNUC__", "__GNUC_MINOR__", "__GNUC_PATCHLEVEL__")),
    ):
        if all(part in macros for part in parts):
            return f"{family} {'.'.join(macros[part] for part in parts)}"
    raise ToolchainError(f"{compiler} is neither GCC nor Clang.", advice)
