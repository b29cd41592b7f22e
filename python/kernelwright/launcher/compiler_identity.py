"""Tell compilers apart by their bytes, wherever they are installed."""

import functools
import os
import re
import shutil
from collections.abc import Iterable
from itertools import dropwhile
from pathlib import Path
from typing import NamedTuple

from kernelwright import process
from kernelwright.files import digest, sha256_of
from kernelwright.launcher.cache.store import Store
from kernelwright.launcher.command_line import FOLDER_OPTIONS, MACRO_OPTIONS, CommandLine
from kernelwright.stamps import stamp_of

_BACK_END = re.compile(r"^ (/.*/cc1(?:plus)?) (.*)", re.MULTILINE)
_DRIVER = re.compile(r"^COLLECT_GCC=(.*)", re.MULTILINE)
_VERSION = re.compile(r"^gcc version .*", re.MULTILINE)
_SEARCHED = re.compile(r"search starts here:\n(.*)End of search list", re.DOTALL)
_ABSENT = re.compile(r'^ignoring nonexistent directory "(.*)"$', re.MULTILINE)
#: Unlike these, /usr/include and /usr/local/include take the headers of any package.
_GCC_ALONE = re.compile(r"/c\+\+/|/lib/gcc/[^/]+/[^/]+/include(?:-fixed)?$|/sysroot/usr/include$")
_CODE_FLAG = re.compile(r"(?<!\S)(?:-[mf]\S+|--param \S+)")
#: A script that only starts another program, with nothing but fixed words.
_FORWARDS = re.compile(r'#!.*\n(?:(?:#.*)?\n)*exec (/[\w/.+-]+)(?: [\w/.+=,-]+)* "\$@"\s*')
_INCLUDE_VARIABLES = ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")


class CannotSplit(Exception):
    """This command has to run just as it was given."""


class Gcc(NamedTuple):
    """What GCC says of itself when it is given a command's flags."""

    #: Covers the driver, the back end and the assembler, and what a wrapper makes of the command.
    build: str
    #: As the back end gets them, so with what -march=native means here.
    code_flags: list[str]
    programs: list[str]
    #: Where it looks for headers, with those folders that don't exist yet at the end.
    search_path: list[str]
    #: The part of the search path that holds nothing but GCC's own headers, or its sysroot's.
    own_folders: list[str]
    #: The words that a wrapper around GCC brought in. None if it left the command as it was.
    added: list[str] | None

    @property
    def identity(self) -> str:
        return digest(self.build, *self.code_flags)


def inspect_gcc(
    program: list[str], line: CommandLine, language: str, store: Store, env: process.Variables
) -> Gcc:
    """Ask GCC for its programs, flags and search path. Any other compiler raises CannotSplit."""
    options = line.without(["", *MACRO_OPTIONS, "-x"]).words
    variables = {**env, "LC_ALL": "C"}
    query = [*program, *options, "-E", "-v", "-x", language, os.devnull]
    done = process.capture(query, env=variables, check=False)
    back_end, named_driver, version, searched = (
        pattern.search(done.stderr) for pattern in (_BACK_END, _DRIVER, _VERSION, _SEARCHED)
    )
    if done.status or not (back_end and named_driver and version and searched):
        raise CannotSplit("the host compiler is not GCC, or refuses these flags")
    driver = find_program(named_driver[1], env)
    if driver is None or _script_text(driver):
        raise CannotSplit("the host compiler is a script that hides which GCC it runs")
    assembler = process.capture([*program, *options, "-print-prog-name=as"], env=variables)
    programs = [find_program(each, env) for each in (*program, driver, assembler.stdout.strip())]
    found = list(dict.fromkeys([*filter(None, programs), back_end[1]]))
    own_flags = list(dropwhile(lambda word: not word.startswith("-"), program))
    build, added = [version[0], *own_flags, *(program_digest(each, store) for each in found)], None
    bare = [named_driver[1], *own_flags]
    if program != bare:
        wrapped, direct = (_planned_calls(each, line, variables) for each in (program, bare))
        if wrapped != direct:
            build += wrapped
            added = [word for word in wrapped if word not in direct]
    folders = [each[1:] for each in searched[1].splitlines() if each.startswith(" ")]
    named = named_folders(line, env)
    return Gcc(
        digest(*build),
        _CODE_FLAG.findall(back_end[2]),
        found,
        folders + _ABSENT.findall(done.stderr),
        [folder for folder in folders if folder not in named and _GCC_ALONE.search(folder)],
        added,
    )


def _planned_calls(program: list[str], line: CommandLine, env: process.Variables) -> list[str]:
    """Return the words of the calls with which GCC would preprocess, and compile, the source."""
    words = []
    for stage in ("-E", "-c"):
        query = [*program, *line.words, stage, "-pipe", "-###"]  # A pipe needs no random names.
        words += process.capture(query, env=env, check=False).stderr.split()
    return [word.strip("\"'") for word in words]


def named_folders(line: CommandLine, env: process.Variables) -> list[str]:
    """Return the include folders that the command and the variables name."""
    folders = line.values(*FOLDER_OPTIONS)
    for listed in filter(None, map(env.get, _INCLUDE_VARIABLES)):
        folders += [folder or "." for folder in listed.split(":")]
    return folders


def files_of_wrappers(programs: Iterable[str], env: process.Variables) -> list[str]:
    """Return those programs that are scripts and may read any file, with the files they name."""
    files = []
    for path in filter(None, (find_program(each, env) for each in programs)):
        script = _script_text(path)
        if forwards := _FORWARDS.fullmatch(script):
            files += files_of_wrappers([forwards[1]], env)
        elif script:
            words = re.findall(r"[\w/.+-]+", script)
            beside = [os.path.join(os.path.dirname(path), word.lstrip("/")) for word in words]
            files += [path, *filter(os.path.isfile, [*words, *beside])]
    return files


def _script_text(path: str) -> str:
    """Return the text of a script, and nothing for a compiled program."""
    with open(path, "rb") as file:
        return os.fsdecode(b"#!" + file.read()) if file.read(2) == b"#!" else ""


def find_program(name: str, env: process.Variables) -> str | None:
    return shutil.which(name, path=env.get("PATH", os.defpath))


def program_digest(path: str, store: Store) -> str:
    """A digest of a program. Compilers are large, so it is kept until the file is touched."""
    key = digest("program", os.path.realpath(path), repr(stamp_of(path)))
    if known := store.get(key):
        return known["sha256"].decode()
    with store.making(key):  # A build's first compiles all ask at once.
        known = store.get(key) or {"sha256": _content_digest(path).encode()}
        store.put(key, known)
    return known["sha256"].decode()


def _content_digest(path: str) -> str:
    """A digest of a program's bytes, less the place of the prefix that conda wrote into it."""
    real = Path(path).resolve()
    prefix = next((each for each in real.parents if (each / "conda-meta").is_dir()), None)
    if prefix is None:
        return sha256_of(real)
    content, place = real.read_bytes(), os.fsencode(prefix)
    padded = re.escape(place) + rb"([^\0]*)\0+"
    return digest(re.sub(padded, lambda found: found[1].replace(place, b""), content))


@functools.cache
def own_digest() -> str:
    """A digest of the launcher's code, as a changed launcher may make other objects."""
    return digest(*(each.read_bytes() for each in sorted(Path(__file__).parent.rglob("*.py"))))
