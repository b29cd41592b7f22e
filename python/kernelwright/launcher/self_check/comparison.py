"""Compile a source the plain way as well, and compare the code and the data of the two objects.

Device code is compared as it ships. The host side is compared without optimisation. That shows
what the compiler made of the source: every overload, conversion and initialiser. What GCC inlines
also depends on the size of the whole unit.
"""

import collections
import difflib
import itertools
import os
import re
from collections.abc import Callable, Iterator

from kernelwright import process
from kernelwright.files import digest, private_temp_folder, write_if_changed
from kernelwright.launcher.command_line import DEPFILE_OPTIONS, Argument, CommandLine
from kernelwright.launcher.compiler_identity import CannotSplit, find_program
from kernelwright.launcher.nvcc.fatbin_section import fatbin_in
from kernelwright.launcher.self_check import object_listing
from kernelwright.launcher.self_check.object_file import ObjectFile, UnreadableObject
from kernelwright.launcher.self_check.object_listing import Contents, Listing
from kernelwright.launcher.steps import Runner, StepFailed

Compile = Callable[[CommandLine], bytes]

#: With these, each function, variable and constant can be told from its neighbours.
_COMPARABLE = (
    *("-w", "-ftoplevel-reorder", "-ffunction-sections", "-fdata-sections"),
    *("-fmerge-constants", "-fno-jump-tables", "-Wa,-L"),
)
#: Without optimisation GCC marks source positions with no-ops, and preprocessed text has other
#: positions. The assembler reads this first, and so leaves them out.
_WITHOUT_NO_OPS = ".macro nop operands:vararg\n.endm\n"
_HOST_OPTIMISATION = re.compile(r"-O(?:\d*|[gsz]|fast)")
#: GCC emits these with each placement new, though nothing calls them.
_PLACEMENT_DELETES = {".text._ZdlPvS_", ".text._ZdaPvS_"}
_IMAGE_NAME = re.compile(r"(sm_\w+)\.(cubin|ptx)$")
_SHOWN_LINES, _SHOWN_ENTRIES = 12, 20


def check(
    shipped: bytes, line: CommandLine, is_nvcc: bool, fast: Compile, plain: Compile, runner: Runner
) -> str:
    """Returns what was compared. A difference fails the compile."""
    line = line.without(DEPFILE_OPTIONS)
    comparable = _comparable(line, is_nvcc, "-O0")
    try:
        reference = plain(comparable)
        try:
            kernels = compare_device(reference, shipped, runner)
        except StepFailed:  # A source may test __OPTIMIZE__.
            kernels = compare_device(plain(line), shipped, runner)
        functions = compare_host(
            reference, fast(comparable), lambda: plain(_comparable(line, is_nvcc, "-O1"))
        )
    except (CannotSplit, UnreadableObject) as reason:
        raise StepFailed(f"error: self-check: nothing was compared, as {reason}.\n") from None
    return f"{kernels} kernels and {functions} host functions, with all data, equal the plain ones"


def compare_host(plain: bytes, fast: bytes, optimised_plain: Callable[[], bytes]) -> int:
    """Compares all but the fatbins of two objects, and returns the number of functions.

    Both must have been compiled with the flags that make them comparable. The plain one may have
    further functions that nothing uses. In doubt, `optimised_plain` tells which those are.
    """
    plain_contents, fast_contents = Contents(ObjectFile(plain)), Contents(ObjectFile(fast))
    expected, found = plain_contents.listing(), fast_contents.listing()
    absent = expected.keys() - found.keys()
    spare = plain_contents.spare_aliases(absent)
    spare |= plain_contents.needed_only_by_unused_functions(absent, _PLACEMENT_DELETES)
    if doubtful := (absent - spare) & plain_contents.functions():
        # An explicit instantiation outlasts optimisation. A function that lost its caller doesn't.
        unused = doubtful - Contents(ObjectFile(optimised_plain())).functions()
        spare |= plain_contents.needed_only_by_unused_functions(absent, unused)
    # If anything else refers to one of these, that will show as a difference of its own.
    for name in absent & spare:
        del expected[name]
    for name in fast_contents.spare_aliases(found.keys() - expected.keys()):
        del found[name]
    _require_equal(expected, found, "host")
    return len(fast_contents.functions())


def compare_device(plain: bytes, fast: bytes, runner: Runner) -> int:
    """Compares the cubins and the PTX in two objects, and returns the number of kernels."""
    expected, _ = _device_listing(plain, runner)
    found, kernels = _device_listing(fast, runner)
    _require_equal(expected, found, "device")
    return kernels


def _comparable(line: CommandLine, is_nvcc: bool, level: str) -> CommandLine:
    prelude = private_temp_folder() / f"self-check-{digest(_WITHOUT_NO_OPS)[:16]}.s"
    write_if_changed(prelude, _WITHOUT_NO_OPS)
    flags = [level, *_COMPARABLE, f"-Wa,{prelude}"]
    kept = CommandLine(each for each in line if not _HOST_OPTIMISATION.fullmatch(each.name))
    if is_nvcc:
        escaped = (flag.replace(",", "\\,") for flag in flags)
        return kept.plus([Argument.of("-Xcompiler", ",".join(escaped))])
    return kept.plus(map(Argument.flag, flags))


def _device_listing(code: bytes, runner: Runner) -> tuple[Listing, int]:
    """Lists all images of an object. A kernel counts once for each arch."""
    listing: Listing = {}
    kernels: dict[str, set[str]] = collections.defaultdict(set)
    for arch, kind, image in _images(code, runner):
        if kind == "cubin":
            cubin = ObjectFile(image)
            entries = object_listing.cubin_listing(cubin)
            kernels[arch] |= object_listing.kernels_in_cubin(cubin)
        else:
            ptx = image.decode("latin-1")
            entries = object_listing.ptx_listing(ptx)
            kernels[arch] |= object_listing.kernels_in_ptx(ptx)
        for name, lines in entries.items():
            listing.setdefault(f"{name} in the {kind} for {arch}", []).extend(lines)
    return listing, sum(map(len, kernels.values()))


def _images(code: bytes, runner: Runner) -> Iterator[tuple[str, str, bytes]]:
    """Yields the arch, the kind and the unpacked content of each image in an object's fatbin."""
    if not fatbin_in(code):
        return
    path = [os.path.dirname(runner.settings.nvcc), runner.env.get("PATH")]
    env = {**runner.env, "PATH": os.pathsep.join(filter(None, path))}
    program = find_program("cuobjdump", env)
    if program is None:
        raise UnreadableObject("cuobjdump was not found")
    with runner.scratch() as folder:
        (folder / "object.o").write_bytes(code)
        for option in ("--extract-elf", "--extract-ptx"):
            process.capture([program, option, "all", "object.o"], env=env, cwd=folder)
        images = [_IMAGE_NAME.search(file.name) for file in sorted(folder.iterdir())]
        if not any(images):
            raise UnreadableObject("its fatbin holds neither machine code nor PTX")
        for found in filter(None, images):
            yield found[1], found[2], (folder / found.string).read_bytes()


def _require_equal(plain: Listing, fast: Listing, side: str) -> None:
    names = plain.keys() | fast.keys()
    differing = sorted(name for name in names if plain.get(name) != fast.get(name))
    if not differing:
        return
    lines = [f"error: self-check: {len(differing)} of {len(names)} {side} sections differ."]
    for name in differing[:_SHOWN_ENTRIES]:
        if name in plain and name in fast:
            changes = difflib.unified_diff(plain[name], fast[name], n=0, lineterm="")
            lines.append(f"  {name} (- plain, + fast):")
            lines += [f"    {each}" for each in itertools.islice(changes, 3, 3 + _SHOWN_LINES)]
        else:
            lines.append(f"  only the {'plain' if name in plain else 'fast'} compile has {name}")
    raise StepFailed("\n".join(lines) + "\n")
