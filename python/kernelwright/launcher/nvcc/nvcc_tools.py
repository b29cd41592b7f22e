"""The programs behind nvcc, as steps that read and write fixed names in a folder of their own."""

from __future__ import annotations

import itertools
import os
from pathlib import Path

from kernelwright import process
from kernelwright.files import digest
from kernelwright.launcher.cache.store import Entry, Store
from kernelwright.launcher.compiler_identity import (
    CannotSplit,
    files_of_wrappers,
    find_program,
    program_digest,
)
from kernelwright.launcher.nvcc.module_id import module_id
from kernelwright.launcher.nvcc.nvcc_listing import (
    Listing,
    kept_input,
    read_option_files,
    rewritten,
    value_of,
)
from kernelwright.launcher.prefix_map import PrefixMap
from kernelwright.launcher.steps import THREADS_OPTION, Step

#: The files that the steps hand to each other.
HOST_CODE, STUB, PTX, IR, CUBIN = "host.cpp", "stub.c", "code.ptx", "code.ltoir", "code.cubin"
FATBIN, FATBIN_SOURCE = "fatbin", "fatbin.c"
TEXT = "text.cpp1.ii"  # sccache knows cicc's input by this ending.
_MODULE_ID = "module_id"

#: Below this much PTX, ptxas ends before more threads would help.
_THREADED_PTX_BYTES = 1 << 20


class NvccTools:
    """Turns the calls in nvcc's listing into steps."""

    def __init__(
        self,
        listing: Listing,
        source: str,
        store: Store,
        names: PrefixMap,
        env: process.Variables,
    ) -> None:
        self._listing, self._names = listing, names
        self._source = source
        calls = [listing.front_end, *listing.cicc, *listing.ptxas, listing.fatbinary]
        self.option_files = read_option_files(calls, listing.ptxas)
        self._files = {words[0]: _program_files(words[0], env) for words in calls}
        self._identities = {
            program: digest(*(program_digest(file, store) for file in files))
            for program, files in self._files.items()
        }
        self.programs = list(itertools.chain(*self._files.values()))
        self.identities = list(self._identities.values())
        self.flags = [names.fixed(word) for words in calls for word in words[1:]]

    def cudafe(self, text: bytes, variant: list[str]) -> Step:
        """The step that splits the host code off, with a call to a stub for each launch."""
        values = {"--gen_c_file_name": HOST_CODE, "--stub_file_name": STUB}
        return self._front_end(self._listing.front_end, "", values, text, variant, [HOST_CODE])

    def cicc(self, words: list[str], text: bytes, variant: list[str]) -> Step:
        """The step that compiles the device code to PTX, and writes the stubs."""
        values = {
            "--include_file_name": FATBIN_SOURCE,
            "--stub_file_name": STUB,
            "--gen_c_file_name": "device.c",
            "--gen_device_file_name": "device.gpu",
            "-o": PTX,
        }
        return self._front_end(words, arch_of(words), values, text, variant, [PTX, STUB])

    def ptxas(self, words: list[str], ptx: bytes) -> Step:
        """The step that turns PTX into machine code."""
        arch = value_of(words, "-arch").partition("_")[2]
        arguments = rewritten(words, {"-o": CUBIN}, {kept_input(words, ".ptx"): PTX})
        inputs = {PTX: ptx}
        for number, (path, content) in enumerate(self.option_files.items()):
            arguments = [word.replace(path, f"options-{number}") for word in arguments]
            inputs[f"options-{number}"] = content
        has_own_threads = any("split-compile" in word for word in words) or self.option_files
        has_much_work = len(ptx) > _THREADED_PTX_BYTES and ptx.count(b".entry ") > 1
        if has_much_work and not has_own_threads and self._ptxas_has_threads(words[0]):
            arguments.append(f"{THREADS_OPTION}=1")
        outputs = [CUBIN] if "-o" in words else []  # PTX that ships alone is only checked.
        return self._step(words[0], arch, arguments, inputs, outputs)

    def fatbinary(self, images: Entry) -> Step:
        """The step that packs cubins and PTX, which are given under nvcc's names for them."""
        short_names = {name: os.path.basename(name) for name in images}
        options = rewritten(["fatbinary", *self._packing_options()], {}, short_names)
        inputs = {short_names[name]: content for name, content in images.items()}
        arguments = [*options, f"--create={FATBIN}"]
        return self._step(self._listing.fatbinary[0], "", arguments, inputs, [FATBIN])

    def empty_fatbinary(self) -> Step:
        """The step that writes the source which embeds a fatbin, for one without images."""
        options = [word for word in self._packing_options() if not word.startswith("--image")]
        arguments = [*options, f"--embedded-fatbin={FATBIN_SOURCE}"]
        return self._step(self._listing.fatbinary[0], "", arguments, {}, [FATBIN_SOURCE])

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
            "--module_id_file_name": _MODULE_ID,
            "--orig_src_file_name": self._source,
            "--orig_src_path_name": self._source,
        }
        arguments = rewritten(words, values, {kept_input(words, ".ii"): TEXT})
        arguments = [word for word in arguments if word != "--gen_module_id_file"]
        inputs = {TEXT: text, _MODULE_ID: module_id(self._source, variant)}
        return self._step(words[0], arch, arguments, inputs, outputs)

    def _step(
        self, program: str, arch: str, arguments: list[str], inputs: Entry, outputs: list[str]
    ) -> Step:
        name, identity = os.path.basename(program), self._identities[program]
        return Step(name, arch, self._files[program][:1], identity, arguments, inputs, outputs)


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
