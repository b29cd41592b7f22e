"""A link: its C++ runtime, the device link of relocatable code, and the files that it read."""

import os
import re
from pathlib import Path

from kernelwright import process
from kernelwright.arch.sets import ArchSet
from kernelwright.launcher.adjust import with_plain_paths
from kernelwright.launcher.command_line import Argument, CommandLine, read_nvcc
from kernelwright.launcher.dependency_files import linker_inputs_in
from kernelwright.launcher.prefix_map import absolute
from kernelwright.launcher.settings import Settings
from kernelwright.launcher.steps import Runner, StepFailed

_RELOCATABLE = b"__nv_relfatbin"
#: Only the object of a device link has this symbol.
_DEVICE_LINKED = b"__cudaPrelinkedFatbins"
#: In C++ symbols, an unnamed namespace has the name _GLOBAL__N_ and the module id.
_IN_SYMBOL = re.compile(rb"_GLOBAL__N_(_[0-9a-f]{8}_\d+_)")
#: With these the driver or the linker reads options, and then files, that it doesn't list.
_HIDES_INPUTS = re.compile(r"(?:^|,)(?:@|--?specs|-B$|-B[./]|--?plugin|--?dependency-file)")
#: Such an archive only names its members, and the linker doesn't list those.
_THIN_ARCHIVE = b"!<thin>\n"


def link(program: list[str], line: CommandLine, runner: Runner) -> tuple[str, list[str] | None]:
    """Link, with a device link first where one is needed.

    Return the messages, and what the linker read, or None if it could not say.
    """
    objects = [each for each in line.inputs if each.endswith(".o") and os.path.isfile(each)]
    _require_unique_ids(objects)
    with runner.scratch() as folder:
        device_link = _device_link(line, objects, folder / "device_link.o", runner)
        command = [*link_command(program, line, runner.settings), *device_link]
        listing = folder / "inputs.d"
        if can_be_listed(line):
            try:
                asking = [*command, "-Xlinker", f"--dependency-file={listing}"]
                messages = runner.run("link", "", asking, runner.env, input_bytes=0)
                listed = [each for each in linker_inputs_in(listing) if os.path.exists(each)]
                lasting = [each for each in listed if not each.startswith(f"{folder}/")]
                return messages, link_inputs(line, lasting, runner.env)
            except StepFailed as failure:
                # Before binutils 2.35, the linker lacks this option.
                if "--dependency-file" not in failure.output:
                    raise
        return runner.run("link", "", command, runner.env, input_bytes=0), None


def link_command(program: list[str], line: CommandLine, settings: Settings) -> list[str]:
    """Return the command with CUDA's stubs, and the C++ runtime that its manylinux tag allows."""
    command, link_flags = [*program, *line.words], settings.link_flags
    if settings.lazy_command and not line.has("-r"):
        from kernelwright.launcher.lazy.deferring import link_words

        files = [Path(each) for each in line.inputs if each.endswith((".o", ".a"))]
        command[len(program) : len(program)] = link_words([*files, *_archives(line)])
    if settings.cuda_home:
        # Given straight to the linker, the folder is searched after all of the compiler's.
        command += ["-Xlinker", f"-L{settings.cuda_home}/lib64/stubs"]
    if not link_flags or line.has("-r", "-static", "-nostdlib", "-nodefaultlibs"):
        return command
    reset = ["-x", "none"] if line.has("-x") else []
    # If only torch's libraries refer to libstdc++, the linker drops the shared one as not needed,
    # and then serves those references with most of the archive.
    links_torch = any(name.startswith(("torch", "c10")) for name in line.values("-l"))
    state = "-Wl,--push-state," + ("--no-as-needed" if links_torch else "--as-needed")
    return [*command, *reset, state, *link_flags, "-Wl,--pop-state"]


def _require_unique_ids(objects: list[str]) -> None:
    """Fail a link in which the linker could take one object's private functions for another's."""
    owners: dict[bytes, str] = {}
    for name in objects:
        content = Path(name).read_bytes()
        if _DEVICE_LINKED in content:
            continue  # It repeats the names of the objects that went into it.
        for found in set(_IN_SYMBOL.findall(content)):
            if owners.setdefault(found, name) != name:
                raise StepFailed(
                    f"error: {owners[found]} and {name} come from one source with the same "
                    "macros, so their private symbols have the same names. Define a macro of "
                    "your own for one of them.\n",
                )


def _archives(line: CommandLine) -> list[Path]:
    """The static libraries that a device link may need, apart from CUDA's own.

    They are given by path, as CUDA 13's nvlink writes each -L into the binary.
    """
    names = [each for each in line.values("-l") if not each.startswith(("cudart", "cudadevrt"))]
    choices = ([Path(folder, f"lib{name}.a") for folder in line.values("-L")] for name in names)
    return [found for paths in choices if (found := next(filter(Path.is_file, paths), None))]


def _device_link(line: CommandLine, objects: list[str], output: Path, runner: Runner) -> list[str]:
    """Device-link the relocatable objects, and return what the host link must add."""
    settings = runner.settings
    relocatable = []
    for each in objects if settings.nvcc and settings.archs and not line.has("-r") else ():
        content = Path(each).read_bytes()
        if _DEVICE_LINKED in content:
            return []
        if _RELOCATABLE in content:
            relocatable.append(each)
    if not relocatable:
        return []
    runner.journal.note("The objects are relocatable (-rdc=true), so a device link was added.")
    flags = ArchSet.from_canonical(settings.archs).nvcc_flags()
    nvcc = read_nvcc(["-dlink", "-ccbin", settings.ccbin, "-Xcompiler=-fPIC", *flags])
    libraries = [Argument.of("", str(each)) for each in _archives(line)]
    files = [Argument.of("", each) for each in relocatable]
    nvcc = with_plain_paths(nvcc.plus([*files, *libraries, Argument.of("-o", str(output))]))
    runner.run("device link", "", [settings.nvcc, *nvcc.words], runner.env, input_bytes=0)
    runtime = [f"-L{settings.cuda_home}/lib64"] if settings.cuda_home else []
    again = [f"-l{name}" for name in line.values("-l") if name.startswith("cudart")]
    return [str(output), *runtime, "-lcudadevrt", *again]


def can_be_listed(line: CommandLine) -> bool:
    return not any(map(_HIDES_INPUTS.search, line.words))


def link_inputs(line: CommandLine, listed: list[str], env: process.Variables) -> list[str] | None:
    """Return what the linker `listed`, and each place where a new library would be taken instead.

    Return None if that can't be known.
    """
    if any(map(_is_thin_archive, listed)):
        return None
    # Some options, such as --retain-symbols-file, name a file that the list leaves out.
    parts = (part for word in line.without(["-o"]).words for part in re.split("[,=]", word))
    named = list(filter(os.path.isfile, parts))
    libraries = {os.path.basename(each) for each in listed if not each.endswith(".o")}
    stems = {re.sub(r"\.(?:a|so)$", "", name) for name in libraries}
    names = libraries | {
        f"{stem}{suffix}" for stem in stems - libraries for suffix in (".so", ".a")
    }
    folders = {*library_folders(line), *map(os.path.dirname, listed)}
    folders.update(filter(None, env.get("LIBRARY_PATH", "").split(":")))
    rivals = [os.path.join(folder, name) for folder in folders for name in names]
    return [absolute(path) for path in (*listed, *named, *rivals)]


def library_folders(line: CommandLine) -> list[str]:
    """The folders that -L names, to the driver or through it to the linker."""
    passed = line.values("-Xlinker")
    passed += [each.name.removeprefix("-Wl,") for each in line if each.name.startswith("-Wl,")]
    hidden = re.findall(r"(?:^|,)(?:-L,?|--library-path[=,])([^,]+)", ",".join(passed))
    return [absolute(folder) for folder in (*line.values("-L"), *hidden)]


def _is_thin_archive(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            return file.read(len(_THIN_ARCHIVE)) == _THIN_ARCHIVE
    except OSError:
        return False
