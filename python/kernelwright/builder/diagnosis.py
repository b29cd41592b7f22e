"""Find the first real error in a failed build's output, and the cure if it is a common one."""

import glob
import itertools
import os
import re
from collections.abc import Sequence

from kernelwright.data import table
from kernelwright.errors import BuildError
from kernelwright.files import read_json
from kernelwright.launcher.events import Compile
from kernelwright.launcher.journal import Journal
from kernelwright.launcher.shims import SETTINGS_NAME

_ERROR = re.compile(
    r"\b(?:fatal error|error(?: #\S+)?|catastrophic error|(?:nvcc|ptxas|nvlink) fatal) *:"
    r"|undefined reference|cannot find -l|multiple definition|ran out of memory"
    r"|: Error: |; fatal +:|relocation truncated to fit|PC-relative offset overflow"
)
_ONLY_PASSES_ON = re.compile(r"^(?:collect2|lto-wrapper): |linker command failed")
_IN_FUNCTION = re.compile(r": in function .*:$", re.IGNORECASE)
_OBJECT = re.compile(r"[^\s:;`']+\.o\b")
#: The linker's own path, and a place in one of the temporary files that nvcc's steps compile.
_LINKER_NOISE = re.compile(
    r"^\S*\bld(?:\.\w+)?: |(?<![^\s:])(?:host\.cpp|tmpxft_[^\s:]+):(?:\(\.[^\s)]*\):)?",
    re.MULTILINE,
)
#: CMake indents the body of a message.
_CMAKE_ERROR = re.compile(r"^CMake Error\b.*\n(?:(?: .*)?\n)*", re.MULTILINE)
_MESON_ERROR = re.compile(r"^\S*meson\S*:\d+:\d+: ERROR: .*\n(?:.+\n)*", re.MULTILINE)
_COLOUR = re.compile(r"\x1b\[[\d;]*[mK]")
_PYTHON_ERROR = re.compile(r"^(?:[\w.]*(?:Error|Exception)\b.*|error: .*)", re.MULTILINE)
_MISSING_HEADER = re.compile(
    r"fatal error: (?!Python\.h|THC?/|nvToolsExt)(\S+): No such file"
    r'|cannot open source file "(\S+)"'
)
_MISSING_MODULE = r"No module named '(\w+)"
#: As nvcc and then GCC say it. GCC's quotes depend on the locale.
_UNKNOWN_NAME = re.compile(
    r'error: (?:identifier "(?P<plain>\w+)" is undefined'
    r'|namespace "(?P<space>\w+)(?:::THRUST_\w+)?" has no member (?:class )?"(?P<member>\w+)"'
    r"|\W(?P<of_gcc>\w+)\W (?:was not declared|has not been declared|does not name a type"
    r"|(?:is not a member of|in namespace) \W(?P<in_space>\w+)))"
)
#: As ninja, make, GCC, CMake and our own builder say it.
_MISSING_SOURCE = re.compile(
    r"ninja: error: '([^']+)', needed by .*missing|No rule to make target '([^']+)', needed by"
    r"|^(?:cc1\w*|\S*g(?:cc|\+\+)): (?:fatal )?error: (.+): No such file"
    r"|Cannot find source file:\s+(\S+)",
    re.MULTILINE,
)
_SYSTEM_INCLUDES = ("/usr/include", "/usr/local/include", "/usr/local/cuda/include")
_CONTEXT_LINES = 6
_BUILD_SYSTEM_LINES = 12
_LONGEST_LINE = 400
_FOREIGN_PROGRAM = r"Exec format error|cannot execute binary file"
_CURES = (
    (
        r"(-m\w+=native) builds for",
        'Set drop-flags = ["{0}"], or name the oldest processor to serve, such as '
        "-march=x86-64-v3 or -march=armv8.2-a.",
    ),
    (
        _FOREIGN_PROGRAM,
        "The build ran a program that is for another processor than this machine's. In a cell for "
        "another platform, put $KERNELWRIGHT_EMULATOR before that command.",
    ),
    (
        r"Unsupported gpu architecture",
        'The project names an arch that this toolkit lacks. Set arch-flags = "override".',
    ),
    (
        r"C\+\+(\d\d) or later compatible compiler|need C\+\+(\d\d)",
        "The project pins an older C++ standard than this torch accepts. Set cxx-std = {0}.",
    ),
    (
        r"requires \.target (sm_\w+)|not supported on \.target '(sm_\w+)",
        "The source uses an instruction that one of the archs lacks ({0} is named). "
        "Guard it with __CUDA_ARCH__, or leave that arch out.",
    ),
    (
        r"Python\.h: No such file",
        "Python's headers are missing. Install python3-dev, or build without system mode.",
    ),
    (
        r"no (?:operator|suitable con(?:version|structor))[\s\S]{0,300}__(?:half|nv_bfloat16)",
        "torch's flags turn off the operators of half types. Convert explicitly, or pass "
        "-U__CUDA_NO_HALF_OPERATORS__ and -U__CUDA_NO_HALF_CONVERSIONS__ to nvcc.",
    ),
    (
        r"unsupported GNU version",
        "The host compiler is too new for this nvcc. Set CXX to an older one.",
    ),
    (
        r"cannot find -l(\S+?):?\s",
        "lib{0} was not found. Add its folder to the extension's library_dirs.",
    ),
    (
        r"symbol .fatbinData. is already defined",
        'The host code of CUDA sources can\'t be linked with -flto. Set drop-flags = ["-flto"], '
        "spelled as the project does, or pass -Xcompiler=-fno-lto to nvcc.",
    ),
    (
        r"relocation truncated to fit|PC-relative offset overflow|relocation \S+ out of range",
        "The library would be over 2 GiB, which usually means too much device code. Split the "
        "archs among several wheels, or the sources among several libraries. Or shrink the code: "
        'set drop-flags = ["-lineinfo"], or pass -Xfatbin=-compress-all to nvcc.',
    ),
    (
        r"undefined reference to .void [^\n]*<[\s\S]*hidden symbol",
        "If that is a __global__ template which another file instantiates: since CUDA 13 that "
        "needs -static-global-template-stub=false among nvcc's flags. Or define the template in "
        "a header that both files include.",
    ),
    (
        r"recompile with -fPIC",
        "That code was not compiled for a shared library. Pass -fPIC, or -Xcompiler=-fPIC to nvcc; "
        "in CMake, turn on POSITION_INDEPENDENT_CODE.",
    ),
    (
        r"multiple definition of",
        "If a header defines it, make it inline. Otherwise see whether a source is listed twice.",
    ),
    (
        r'package configuration file provided by "([^"]+)"|Could NOT find (\S+)'
        r"|ERROR: (?:Dependency|Program) [\"']([^\"']+)[\"'] not found",
        "{0} was not found. If a Python package provides it, list that under `build-requires`. "
        "Otherwise install it, and name its folder under `env`, as in CMAKE_PREFIX_PATH.",
    ),
    (
        r"ran out of memory",
        "Split the source into smaller ones, or give the build more memory.",
    ),
    (
        _MISSING_MODULE,
        "setup.py imports {0}. List the package that provides it under `build-requires`.",
    ),
)


def first_error(output: str) -> str:
    """Return the first error in a compiler's or linker's output, or else its last lines."""
    lines = _COLOUR.sub("", output).strip().splitlines()
    start = next((index for index, line in enumerate(lines) if _ERROR.search(line)), None)
    if start is None:
        shown = lines[-_CONTEXT_LINES:]
    elif _ONLY_PASSES_ON.search(lines[start]):
        # The linker has many messages without the word "error", and they come before this one.
        shown = lines[max(0, start - _CONTEXT_LINES) : start] or [lines[start]]
    else:
        following = lines[start + 1 : start + _CONTEXT_LINES]
        shown = [lines[start], *itertools.takewhile(lambda line: line.startswith(" "), following)]
        if start and _IN_FUNCTION.search(lines[start - 1]):
            shown.insert(0, lines[start - 1])
    return "\n".join(shown)


def was_printed(failure: Compile, output: Sequence[str]) -> bool:
    """Whether a build's output holds the error of this failed compile or link."""
    first_line = first_error(failure.messages).partition("\n")[0].strip()
    return bool(first_line) and any(first_line in _COLOUR.sub("", line) for line in output)


def forgotten_header(text: str) -> str | None:
    """Return the standard header that declares a name which the compiler did not know."""
    found = _UNKNOWN_NAME.search(text)
    if found is None:
        return None
    space = found["space"] or found["in_space"]
    name = next(filter(None, found.group("plain", "member", "of_gcc")))
    full_name = f"{space}::{name}" if space else name
    headers: dict[str, str] = table("drift")["headers"]
    return next((each for each, names in headers.items() if re.fullmatch(names, full_name)), None)


def missing_header(text: str) -> str | None:
    """Return the name of the header that a compiler did not find."""
    found = _MISSING_HEADER.search(text)
    return (found[1] or found[2]) if found else None


def missing_module(text: str) -> str | None:
    """Return the top-level module that Python did not find, by its message."""
    found = re.search(_MISSING_MODULE, text)
    return found[1] if found else None


def cure_for(text: str) -> str:
    """Return advice for a well-known error message, or an empty string."""
    for change in table("drift")["changes"]:
        if re.search(change["sign"], text):
            return (
                f"{change['change']} {change['last']} was the last to take this code. "
                f"{change['cure']} To change a project that is not yours, list a patch under "
                "`patches`."
            )
    if header := forgotten_header(text):
        return (
            f"The source uses <{header}> without including it, which older compilers forgave. "
            f'Set include-first = ["{header}"].'
        )
    for pattern, cure in _CURES:
        if found := re.search(pattern, text):
            return cure.format(*filter(None, found.groups()))
    return ""


def compile_error(failure: Compile, project: str, journal: Journal | None = None) -> BuildError:
    """Make an error from the journal's record of a failed compile or link.

    Paths are shown relative to `project`. With the `journal`, a link's objects are named by their
    sources.
    """
    messages = _COLOUR.sub("", failure.messages)
    shown = first_error(messages)
    if error := _missing_source(shown, project):
        return error
    code = "compile-failed" if failure.sources else "link-failed"
    if failure.sources:
        heading = f"{', '.join(map(os.path.normpath, failure.sources))} did not compile"
        cure = cure_for(messages[max(0, messages.find(shown[:80])) :][:3000])
        if name := missing_header(shown):
            place = _where_header_is(name, journal)
            code = "header-not-searched" if place else "missing-header"
            cure = place or (
                f"{name} was not found. If a Python package provides it, list that under "
                "`build-requires`. Otherwise install it, and add its folder to CPATH under `env`."
            )
    else:
        heading = f"{os.path.basename(failure.output)} did not link"
        cure = cure_for(messages)
        shown = _in_terms_of_sources(shown, journal.events(Compile) if journal else [])
    return BuildError(_shortened(f"{heading}:\n{shown}", project), cure, code=code)


def build_system_error(lines: Sequence[str], project: str) -> BuildError | None:
    """Return the first error that CMake or meson reported in a build's output, if either did."""
    output = _COLOUR.sub("", "\n".join(lines)) + "\n"
    if found := _CMAKE_ERROR.search(output):
        if error := _missing_source(found[0], project):
            return error
        tool = "CMake"
    elif found := _MESON_ERROR.search(output):
        tool = "meson"
    else:
        return None
    said = [line for line in found[0].removeprefix("../").splitlines() if line.strip()]
    shown = "\n".join(said[:_BUILD_SYSTEM_LINES])
    cure = cure_for(" ".join(found[0].split()))  # CMake wraps its messages.
    code = "missing-source" if "does not contain a CMakeLists" in found[0] else "configure-failed"
    return BuildError(_shortened(f"{tool} failed:\n{shown}", project), cure, code=code)


def script_error(lines: Sequence[str], project: str = "") -> BuildError:
    """Make an error from the output of a build that failed although no compiler did."""
    output = "\n".join(lines)
    if error := _missing_source(output, project):
        return error
    # Of a shim that itself fails, a build system says only that the compiler did.
    causes = re.findall(r"(?m)^kernelwright: error: (\[Errno .*)", output)[:1]
    causes = causes or re.findall(f"(?m)^.*(?:{_FOREIGN_PROGRAM}).*", output)[:1]
    causes = causes or _PYTHON_ERROR.findall(output)
    cause = causes[-1] if causes else first_error(output)
    message = f"The project's build failed:\n{_shortened(cause, project)}"
    return BuildError(message, cure_for(cause), code="script-failed")


def _missing_source(output: str, project: str) -> BuildError | None:
    found = _MISSING_SOURCE.search(output)
    if not found:
        return None
    name = _shortened(os.path.normpath(next(filter(None, found.groups()))), project)
    advice = ""
    if project and os.path.isfile(f"{project}/PKG-INFO"):
        advice = "The project's sdist is incomplete. Name its repository instead, as git+URL."
    return BuildError(f"The build needs {name}, which is not there.", advice, code="missing-source")


def _where_header_is(name: str, journal: Journal | None) -> str:
    """Return advice for a header that lies where the compiler did not look, or else nothing."""
    settings = read_json(journal.folder.with_name(SETTINGS_NAME)) if journal else None
    cuda_home = settings and settings["cuda_home"]
    for folder in ("include", "include/cccl") if cuda_home else ():
        if os.path.isfile(f"{cuda_home}/{folder}/{name}"):
            return (
                f"{name} is in the toolkit's $CUDA_HOME/{folder}, which this command doesn't "
                "search. Add that folder to the extension's include_dirs."
            )
    for folder in (*_SYSTEM_INCLUDES, *glob.glob("/usr/include/*/")):
        if os.path.isfile(os.path.join(folder, name)):
            cure = "Add that folder to the extension's include_dirs, or to CPATH under `env`."
            if folder in _SYSTEM_INCLUDES or "-linux-" in folder:
                cure = "Pass --system to build with this machine's compiler and headers."
            return f"{name} is in {folder.rstrip('/')}, which this build doesn't search. {cure}"
    return ""


def _in_terms_of_sources(shown: str, compiles: Sequence[Compile]) -> str:
    """Rewrite a linker's message with the project's sources in place of the files made of them."""
    compiled = [each for each in compiles if len(each.sources) == 1]

    def source_of(found: re.Match[str]) -> str:
        # The linker gives a path as it got it, which may be relative to any folder.
        ending = "/" + os.path.normpath(found[0]).lstrip("./")
        sources = {
            os.path.normpath(each.sources[0])
            for each in compiled
            if os.path.normpath(each.output).endswith(ending)
        }
        return sources.pop() if len(sources) == 1 else found[0]

    return _OBJECT.sub(source_of, _LINKER_NOISE.sub("", shown))


def _shortened(text: str, project: str = "") -> str:
    """Return the text with paths relative to `project`, and with very long lines cut."""
    relative = text.replace(f"{project}/", "") if project else text
    return "\n".join(line[:_LONGEST_LINE] for line in relative.splitlines())
