"""nvcc's own calls, as `nvcc --dryrun` lists them, and as steps with fixed names for their files.

Any line of the listing that is not recognised refuses all of it.
"""

import copy
import itertools
import os
import re
import shlex
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from kernelwright import process
from kernelwright.files import digest
from kernelwright.launcher.cache.store import Entry, Store
from kernelwright.launcher.command_line import CommandLine, read_gcc
from kernelwright.launcher.compiler_identity import (
    CannotSplit,
    files_of_wrappers,
    find_program,
    program_digest,
)
from kernelwright.launcher.gcc.preprocess import GccCall
from kernelwright.launcher.prefix_map import PrefixMap, absolute
from kernelwright.launcher.ptxas_threads import ONE_THREAD
from kernelwright.launcher.steps import Step

#: The folder in which nvcc is told to keep its intermediate files. It is never made.
KEEP = "kernelwright.keep"

_ASSIGNMENT = re.compile(r"(\w+)=(.*)")
#: nvcc follows our links to write this value, which we replace anyway.
_REAL_PATH = re.compile(r'(?<= --orig_src_path_name )".*?"(?= --\w)')
_OPTION_FILE = ("-optf", "--options-file")
_TOOLS = ("cudafe++", "cicc", "ptxas", "fatbinary")

#: The files that the steps hand to each other.
HOST_CODE, STUB, PTX, IR, CUBIN = "host.cpp", "stub.c", "code.ptx", "code.ltoir", "code.cubin"
FATBIN, FATBIN_SOURCE = "fatbin", "fatbin.c"
TEXT = "text.cpp1.ii"  # sccache knows cicc's input by this ending.
MODULE_ID = "module_id"
#: No step reads this. It is the one file that cicc finishes when its front end does.
FRONT_END_NOTES = "device.c"

#: Below this much PTX, ptxas ends before more threads would help.
_THREADED_PTX_BYTES = 1 << 20

#: torch's builder and setuptools pass these, and differently from one release to the next.
_BUILDERS_MACRO = re.compile(r"TORCH_|PYBIND11_|Py_|_GLIBCXX_|__CUDA_NO_|NDEBUG|_FORTIFY_")
_PROJECT = "/build/project"


class Listing(NamedTuple):
    """The steps that nvcc would run for one source. Each tool's call is a list of its words."""

    variables: dict[str, str]
    #: By the file that each writes.
    preprocess: dict[str, GccCall]
    front_end: list[str]
    cicc: list[list[str]]
    ptxas: list[list[str]]
    fatbinary: list[str]
    host_compile: GccCall


def read_listing(text: str) -> Listing:
    variables: dict[str, str] = {}
    preprocess: dict[str, GccCall] = {}
    tools: dict[str, list[list[str]]] = {name: [] for name in _TOOLS}
    compiles: list[GccCall] = []
    for line in (each[3:] for each in text.splitlines() if each.startswith("#$ ")):
        if assigned := _ASSIGNMENT.fullmatch(line):
            variables[assigned[1]] = assigned[2]
            continue
        program, *arguments = words = _split(line, variables)
        if (name := os.path.basename(program)) in tools:
            tools[name].append(words)
            continue
        host = read_gcc(arguments)
        call = GccCall([program], host.without(["-E", "-c", "-o"]))
        if not host.has("-E", "-c") or len(host.inputs) != 1 or not host.output.startswith(KEEP):
            raise CannotSplit(f"nvcc has a step that is not recognised: {name}")
        if host.has("-E"):
            preprocess[host.output] = call
        else:
            compiles.append(call)
    front_ends, cicc, ptxas, fatbinaries = tools.values()
    if not len(front_ends) == len(fatbinaries) == len(compiles) == 1 or not cicc:
        raise CannotSplit("nvcc's steps are not the usual ones")
    return Listing(variables, preprocess, front_ends[0], cicc, ptxas, fatbinaries[0], compiles[0])


def _read_option_files(tools: list[list[str]], ptxas: list[list[str]]) -> dict[str, bytes]:
    """The content of each option file that ptxas is given, by its path as it was written.

    If a tool is told of any other file, we can't know what it does with it, and so refuse.
    """
    files: dict[str, bytes] = {}
    for words in tools:
        for before, word in itertools.pairwise(words):
            option, _, joined = word.partition("=")
            if words in ptxas and (before in _OPTION_FILE or (joined and option in _OPTION_FILE)):
                path = word if before in _OPTION_FILE else joined
                files[path] = _read_options(path)
            elif not before.startswith("--orig_src") and option not in ("--cmdline", "--ident"):
                _refuse_files([word], words[0])
    return files


def _read_options(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            content = file.read()
    except OSError:
        raise CannotSplit(f"the option file {path} can't be read") from None
    _refuse_files(os.fsdecode(content).split(), "ptxas")
    return content


def _refuse_files(words: list[str], program: str) -> None:
    for word in words:
        for part in re.split(r"""[=,@"']""", word):
            if part in _OPTION_FILE or os.path.isfile(part):
                raise CannotSplit(f"{os.path.basename(program)} is given a file, by {word}")


def value_of(words: list[str], option: str) -> str:
    """The value that a tool's call gives to an option."""
    for index, word in enumerate(words):
        if word == option and index + 1 < len(words):
            return words[index + 1]
        if word.startswith(option + "="):
            return word.removeprefix(option + "=")
    raise CannotSplit(f"{os.path.basename(words[0])} is called without {option}")


def _rewritten(words: list[str], values: dict[str, str], files: dict[str, str]) -> list[str]:
    """The arguments, with new values for some options and new names for the kept files."""
    arguments = []
    for before, word in itertools.pairwise(words):
        head, keep, tail = word.partition(KEEP)
        if before in values:
            arguments.append(values[before])
        elif keep and keep + tail not in files:
            raise CannotSplit(f"{os.path.basename(words[0])} has a file that is not recognised")
        else:
            arguments.append(head + files[keep + tail] if keep else word)
    return arguments


def kept_input(words: list[str], suffix: str) -> str:
    """The one intermediate file with this suffix that a tool's call names."""
    found = [word for word in words if word.startswith(KEEP) and word.endswith(suffix)]
    if len(found) != 1:
        raise CannotSplit(f"{os.path.basename(words[0])} has no single {suffix} input")
    return found[0]


def _split(line: str, variables: dict[str, str]) -> list[str]:
    """The words of a line, as nvcc's shell would split it."""
    line = _REAL_PATH.sub("source", line)
    bare = line.removeprefix('"$CICC_PATH/cicc"')
    if re.search(r"[$`]", bare):
        raise CannotSplit("a flag has characters that nvcc's shell would expand")
    try:
        words = shlex.split(bare)
    except ValueError:
        raise CannotSplit("a flag has unbalanced quotes") from None
    return words if bare == line else [f"{variables.get('CICC_PATH')}/cicc", *words]


class NvccTools:
    """Turns the calls in nvcc's listing into steps."""

    def __init__(
        self, listing: Listing, source: str, store: Store, names: PrefixMap, env: process.Variables
    ) -> None:
        self._listing, self._source, self._names, self._env = listing, source, names, env
        calls = [listing.front_end, *listing.cicc, *listing.ptxas, listing.fatbinary]
        self.option_files = _read_option_files(calls, listing.ptxas)
        self._files = {words[0]: _program_files(words[0], env) for words in calls}
        self._identities = self._identify(store)
        self.programs = list(itertools.chain(*self._files.values()))
        self.identities = list(self._identities.values())
        self.flags = [names.fixed(word) for words in calls for word in words[1:]]

    def for_later(self) -> "NvccTools":
        """A copy that needs nothing of this build's folders, and holds none of its secrets."""
        later = copy.copy(self)
        later._files = {name: list(map(os.path.realpath, its)) for name, its in self._files.items()}
        later._env = {
            name: os.path.realpath(value) if os.path.isabs(value) and ":" not in value else value
            for name, value in self._listing.variables.items()
        }
        later._listing = self._listing._replace(preprocess={})
        return later

    def require_unchanged(self, store: Store) -> None:
        """Raise unless the programs are still the ones that were first found."""
        for file in itertools.chain(*self._files.values()):
            if not os.path.isfile(file):
                raise CannotSplit(f"{file} is gone.")
        if self._identify(store) != self._identities:
            raise CannotSplit("The CUDA toolkit has been replaced by another.")

    def assemblers_after(self, cicc: list[str]) -> list[list[str]]:
        """The calls of ptxas that read what this call of cicc writes."""
        ptx = value_of(cicc, "-o")
        return [each for each in self._listing.ptxas if kept_input(each, ".ptx") == ptx]

    def cudafe(self, text: bytes, variant: list[str]) -> Step:
        """The step that splits the host code off, with a call to a stub for each launch."""
        values = {"--gen_c_file_name": HOST_CODE, "--stub_file_name": STUB}
        return self._front_end(self._listing.front_end, "", values, text, variant, [HOST_CODE])

    def cicc(self, words: list[str], text: bytes, variant: list[str]) -> Step:
        """The step that compiles the device code to PTX, and writes the stubs."""
        values = {
            "--include_file_name": FATBIN_SOURCE,
            "--stub_file_name": STUB,
            "--gen_c_file_name": FRONT_END_NOTES,
            "--gen_device_file_name": "device.gpu",
            "-o": PTX,
        }
        return self._front_end(words, arch_of(words), values, text, variant, [PTX, STUB])

    def ptxas(self, words: list[str], ptx: bytes) -> Step:
        """The step that turns PTX into machine code."""
        arch = value_of(words, "-arch").partition("_")[2]
        arguments = _rewritten(words, {"-o": CUBIN}, {kept_input(words, ".ptx"): PTX})
        inputs = {PTX: ptx}
        for number, (path, content) in enumerate(self.option_files.items()):
            arguments = [word.replace(path, f"options-{number}") for word in arguments]
            inputs[f"options-{number}"] = content
        has_own_threads = any("split-compile" in word for word in words) or self.option_files
        has_much_work = len(ptx) > _THREADED_PTX_BYTES and ptx.count(b".entry ") > 1
        if has_much_work and not has_own_threads and self._ptxas_has_threads(words[0]):
            arguments.append(ONE_THREAD)
        outputs = [CUBIN] if "-o" in words else []  # PTX that ships alone is only checked.
        return self._step(words[0], arch, arguments, inputs, outputs)

    def fatbinary(self, images: Entry) -> Step:
        """The step that packs cubins and PTX, which are given under nvcc's names for them."""
        short_names = {name: os.path.basename(name) for name in images}
        options = _rewritten(["fatbinary", *self._packing_options()], {}, short_names)
        inputs = {short_names[name]: content for name, content in images.items()}
        arguments = [*options, f"--create={FATBIN}"]
        return self._step(self._listing.fatbinary[0], "", arguments, inputs, [FATBIN])

    def empty_fatbinary(self) -> Step:
        """The step that writes the source which embeds a fatbin, for one without images."""
        options = [word for word in self._packing_options() if not word.startswith("--image")]
        arguments = [*options, f"--embedded-fatbin={FATBIN_SOURCE}"]
        return self._step(self._listing.fatbinary[0], "", arguments, {}, [FATBIN_SOURCE])

    def _identify(self, store: Store) -> dict[str, str]:
        return {
            program: digest(*(program_digest(file, store) for file in files))
            for program, files in self._files.items()
        }

    def _packing_options(self) -> list[str]:
        outputs = ("--create=", "--embedded-fatbin=")
        options = self._listing.fatbinary[1:]
        return [self._names.fixed(word) for word in options if not word.startswith(outputs)]

    def _ptxas_has_threads(self, program: str) -> bool:
        return b"split-compile\0" in Path(self._files[program][0]).read_bytes()

    def _front_end(
        self,
        words: list[str],
        arch: str,
        values: dict[str, str],
        text: bytes,
        variant: list[str],
        outputs: list[str],
    ) -> Step:
        """A step of cudafe++ or cicc, which share a front end and its options."""
        values = values | {
            "--module_id_file_name": MODULE_ID,
            "--orig_src_file_name": self._source,
            "--orig_src_path_name": self._source,
        }
        arguments = _rewritten(words, values, {kept_input(words, ".ii"): TEXT})
        arguments = [word for word in arguments if word != "--gen_module_id_file"]
        inputs = {TEXT: text, MODULE_ID: _module_id(self._source, variant)}
        return self._step(words[0], arch, arguments, inputs, outputs)

    def _step(
        self, program: str, arch: str, arguments: list[str], inputs: Entry, outputs: list[str]
    ) -> Step:
        name, identity = os.path.basename(program), self._identities[program]
        command = self._files[program][:1]
        return Step(name, arch, command, identity, arguments, self._env, inputs, outputs)


def arch_of(cicc: list[str]) -> str:
    return value_of(cicc, "-arch").removeprefix("compute_")


def _program_files(program: str, env: process.Variables) -> list[str]:
    """The program, and for cicc the math library that it links into every kernel."""
    path = find_program(program, env)
    if path is None:
        raise CannotSplit(f"{program} was not found")
    if files_of_wrappers([path], env):
        raise CannotSplit(f"{program} is a script, which may read any file")
    libdevice = Path(path).parent.glob("../libdevice/*.bc") if path.endswith("/cicc") else ()
    return [path, *map(str, sorted(libdevice))]


def _module_id(source: str, variant: list[str]) -> bytes:
    """The name that sets one source's private device symbols apart, in the form of nvcc's own.

    nvcc's choice depends on the folder, the host code and at times the clock. It is part of the
    device code, so ours must be the same under every torch and after any edit.
    """
    name = re.sub(r"\W", "_", os.path.basename(source), flags=re.ASCII)
    unique = digest(source, *variant)
    return f"_{unique[:8]}_{len(name)}_{name}_{unique[8:16]}".encode()


def variant_of(line: CommandLine, files_read: Collection[str], names: PrefixMap) -> list[str]:
    """What tells apart the objects of a source that is compiled several times into one library.

    That is the project's own macros, and those of its include folders that supplied a header.
    """
    variant = [each for each in line.values("-D", "-U") if not _BUILDERS_MACRO.match(each)]
    for folder in map(absolute, line.values("-I", "-isystem")):
        name = names.fixed(folder)
        if name.startswith(_PROJECT) and any(file.startswith(folder) for file in files_read):
            variant.append(name)
    return [*variant, *map(names.fixed, line.values("-include"))]
