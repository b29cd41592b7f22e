"""The few changes that the launcher makes to a command. It reports each that a build could feel."""

import contextlib
import os
import re
from collections.abc import Callable
from pathlib import Path

from kernelwright import files
from kernelwright.arch.sets import Arch, ArchSet
from kernelwright.launcher.command_line import Argument, CommandLine, read_nvcc
from kernelwright.launcher.events import KeptArchFlags, SpecificArchs
from kernelwright.launcher.journal import Journal
from kernelwright.launcher.settings import Settings
from kernelwright.launcher.steps import StepFailed

ARCH_OPTIONS = ("-gencode", "-arch", "-code")
#: The standards that a torch may refuse, by the end of their names.
_CXX_YEARS = {"11": 11, "0x": 11, "14": 14, "1y": 14, "17": 17, "1z": 17, "20": 20, "2a": 20}
_CMAKE_PROBE = "CMakeCUDACompilerABI.cu"
_PRETENDED_GPUS = """\
#include <cuda_runtime.h>
static const int cell_gpus[][2] = {%s};
static cudaError_t cell_gpu_count(int* count) {
  *count = sizeof(cell_gpus) / sizeof(cell_gpus[0]);
  return cudaSuccess;
}
static cudaError_t cell_gpu_properties(cudaDeviceProp* properties, int index) {
  properties->major = cell_gpus[index][0];
  properties->minor = cell_gpus[index][1];
  return cudaSuccess;
}
#undef cudaGetDeviceProperties
#define cudaGetDeviceProperties cell_gpu_properties
#define cudaGetDeviceCount cell_gpu_count
"""

Note = Callable[[str], None]


def take_nvcc_flags(env: dict[str, str]) -> list[CommandLine]:
    """Take out of `env` the flags that go before and after nvcc's own, so that we see them too.

    A value with quotes stays where it is, for nvcc to split.
    """
    flags = []
    for name in ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"):
        is_simple = not re.search(r"""["'\\]""", env.get(name, ""))
        flags.append(read_nvcc(env.pop(name, "").split() if is_simple else []))
    return flags


def without_dropped_flags(line: CommandLine, settings: Settings, note: Note) -> CommandLine:
    """Take out the flags that `drop-flags` lists, also from those that nvcc hands on."""
    if not settings.drop_flags:
        return line
    dropped = {_spelling(each) for flag in settings.drop_flags for each in read_nvcc([flag])}
    dropped.update(settings.drop_flags)

    def is_kept(*spellings: str) -> bool:
        if dropped.isdisjoint(spellings):
            return True
        note(f"drop-flags: {spellings[0]} was left out.")
        return False

    kept = []
    for argument in line:
        if not is_kept("=".join(argument.words), _spelling(argument), argument.name):
            continue
        if argument.name in ("-Xcompiler", "-Xptxas"):
            passed = [each for each in re.split(r"""[,\s"']+""", argument.value) if each]
            left = list(filter(is_kept, passed))
            if left != passed:
                kept += [Argument.of(argument.name, ",".join(left))] if left else []
                continue
        kept.append(argument)
    return CommandLine(kept)


def _spelling(argument: Argument) -> str:
    """An option as one word, the same for its long and its short form."""
    return f"{argument.name}={argument.value}" if argument.value else argument.name


def refuse_native_cpu(line: CommandLine) -> None:
    """Fail a command that builds for this machine's processor, as others may lack its features."""
    text = " ".join(line.words)
    for name in re.findall(r"(?:@|-optf[= ]|--options-file[= ])([^\s,]+)", text):
        with contextlib.suppress(OSError):
            text += " " + Path(name).read_text(errors="replace")
    if found := re.search(r"-m(?:arch|cpu)=native\b", text):
        raise StepFailed(
            f"error: {found[0]} builds for this machine's processor, so the wheel would stop "
            "with an illegal instruction on others.\n",
        )


def with_cxx_std(line: CommandLine, settings: Settings, note: Note) -> CommandLine:
    """The command with the C++ standard that `cxx-std` asks for. C is left alone."""
    pinned = line.last("-std")
    standard, least = settings.cxx_std, settings.least_cxx_std
    if not standard and least and pinned and _CXX_YEARS.get(pinned[-2:], least) < least:
        standard = least
    if standard is None or (pinned and "++" not in pinned):
        return line
    if not pinned and all(source.endswith(".c") for source in line.sources):
        return line
    wanted = f"{'gnu' if pinned and pinned.startswith('gnu') else 'c'}++{standard}"
    if pinned != wanted:
        note(f"cxx-std: -std={wanted} " + (f"replaced -std={pinned}." if pinned else "was added."))
    return line.without(["-std"]).plus([Argument("-std", wanted, (f"-std={wanted}",))])


#: Headers of ours for `include-first`. This one lets AT_DISPATCH take `tensor.type()` again.
_OWN_HEADERS = {
    "kernelwright/tensor_type.h": """namespace detail {
template <class Type>
auto scalar_type(const Type& type) -> decltype(type.scalarType()) { return type.scalarType(); }
}"""
}


def with_first_headers(line: CommandLine, settings: Settings, note: Note) -> CommandLine:
    """The command with the headers of `include-first`. Thrust's go to CUDA sources only."""
    if not settings.include_first:
        return line
    text = ""
    for name in settings.include_first:
        condition = "__CUDACC__" if name.startswith(("thrust/", "cub/")) else "__cplusplus"
        content = _OWN_HEADERS.get(name, f"#include <{name}>")
        text += f"#ifdef {condition}\n{content}\n#endif\n"
    header = Path(settings.folder, "first/include_first.h")
    files.write_if_changed(header, text)
    note(f"include-first: each source began with {', '.join(settings.include_first)}.")
    return line.plus([Argument.of("-include", str(header))])


def with_line_info(line: CommandLine, is_nvcc: bool) -> CommandLine:
    """The command with line information for host and device code, and with nothing stripped."""
    flags = ["-g", "-lineinfo"] if is_nvcc and not line.has("-G") else ["-g"]
    kept = line.without(["-s", "-Wl,-s", "-Wl,-S", "-Wl,--strip-all", "-Wl,--strip-debug", *flags])
    return kept.plus(map(Argument.flag, flags))


def with_archs(line: CommandLine, settings: Settings, note: Note) -> CommandLine:
    """The nvcc command with the build's archs, unless its own are to be respected."""
    if settings.arch_flags == "exact" or not settings.archs:
        return line
    wanted, own = ArchSet.from_canonical(settings.archs), archs_in(line)
    spelled = " ".join(CommandLine(each for each in line if each.name in ARCH_OPTIONS).words)
    if not spelled:
        note(f"nvcc was called with no arch flags, so those for {wanted} were added.")
    elif own == wanted:
        pass  # their order still changes the fatbin, and torch's order varies
    elif own == ArchSet.from_canonical(settings.stand_in_archs) and own:
        note(f"This torch can't be asked for {wanted}, so its flags for {own} were replaced.")
    elif line.last("-arch") == "native":
        note(f"{spelled} was replaced by the flags for {wanted}.")
    elif settings.arch_flags == "override":
        wanted = _keeping_specific(wanted, own, settings)
        note(f"arch-flags: {spelled} was replaced by the flags for {wanted}.")
    else:
        text = f"The project's own arch flags were kept: {spelled}."
        Journal(settings.folder).add(KeptArchFlags(text))
        return line
    return _with_arch_flags(line, wanted)


def _keeping_specific(wanted: ArchSet, own: ArchSet, settings: Settings) -> ArchSet:
    """Return `wanted` with the project's a and f targets, whose instructions plain ones lack."""
    kept = {}
    for arch in wanted.archs:
        of_family = [each for each in own.archs if each.major == arch.major]
        if arch.suffix:
            continue
        if arch._replace(suffix="a") in of_family:
            kept[arch] = arch._replace(suffix="a")
        elif any(each.suffix == "f" and each.minor <= arch.minor for each in of_family):
            kept[arch] = arch._replace(suffix="f")
    # Plain PTX serves later GPUs, so it stays wherever the project shows that it compiles.
    has_plain = any(not each.suffix for each in own.archs)
    specific = ArchSet(
        frozenset(kept.get(arch, arch) for arch in wanted.sass),
        frozenset(arch if has_plain else kept.get(arch, arch) for arch in wanted.ptx),
    )
    if stand_ins := specific.minus(wanted):
        Journal(settings.folder).add(SpecificArchs(str(stand_ins)))
    return specific


def _with_arch_flags(line: CommandLine, archs: ArchSet) -> CommandLine:
    """Return the nvcc command with the flags for `archs`, and for link-time code if it had that."""
    flags = archs.nvcc_flags()
    own_codes = " ".join(line.values(*ARCH_OPTIONS))
    if line.sources and (line.has("-dlto") or "lto_" in own_codes):
        # In a compile, nvcc refuses -dlto beside -gencode, and wants it spelled as a code.
        flags += [each.replace("code=sm_", "code=lto_") for each in flags if "code=sm_" in each]
        if not line.has("-dc") and line.last("-rdc") != "true":
            flags.append("-rdc=true")
        line = line.without(["-dlto"])
    return line.without(ARCH_OPTIONS).plus(read_nvcc(flags))


def archs_in(line: CommandLine) -> ArchSet:
    """The archs that a command's flags build, as far as they name any."""
    codes = [value.partition("code=")[2] for value in line.values("-gencode")]
    codes += line.values("-code")
    if (arch := line.last("-arch")) and not line.has("-code"):
        codes += [arch, arch.replace("sm_", "compute_").rstrip("af")]
    names = re.findall(r"\w+", " ".join(codes))

    def of_kind(*kinds: str) -> frozenset[Arch]:
        return frozenset(filter(None, (Arch.from_nvcc(n) for n in names if n.startswith(kinds))))

    return ArchSet(of_kind("sm_", "lto_"), of_kind("compute_"))


def with_cell_gpus(line: CommandLine, settings: Settings) -> CommandLine:
    """Return the nvcc command, with the pretended GPUs if it compiles CMake's probe.

    CMake runs that to find what `CUDA_ARCHITECTURES native` means, and stops if it sees no GPU.
    """
    is_probe = [os.path.basename(source) for source in line.sources] == [_CMAKE_PROBE]
    if not (is_probe and settings.archs):
        return line
    capabilities = {arch.capability for arch in ArchSet.from_canonical(settings.archs).archs}
    header = Path(settings.folder, "cell_gpus.h")
    rows = ", ".join(f"{{{major}, {minor}}}" for major, minor in sorted(capabilities))
    files.write_if_changed(header, _PRETENDED_GPUS % rows)
    return line.plus([Argument.of("-include", str(header))])


def with_host_compiler(
    line: CommandLine, ccbin: str, settings: Settings, note: Note
) -> CommandLine:
    """The nvcc command with our host compiler, so that one serves C++, nvcc and the link."""
    own = line.last("-ccbin")
    if own and not own.startswith(settings.folder) and own != settings.ccbin:
        if not settings.one_host_compiler:
            return line
        note(f"-ccbin {os.path.basename(own)} was replaced by the cell's compiler.")
    return line.without(["-ccbin"]).plus([Argument.of("-ccbin", ccbin)])


def with_cuda_home(line: CommandLine, settings: Settings) -> CommandLine:
    """The nvcc command with the headers and libraries that its own toolkit lacks."""
    if not settings.cuda_home:
        return line
    include = Argument.of("-I", f"{settings.cuda_home}/include")
    found = [] if include.value in line.values("-I", "-isystem") else [include]
    if not line.compiles:
        found += [Argument.of("-L", f"{settings.cuda_home}/{n}") for n in ("lib64", "lib64/stubs")]
    return line.plus(found)


def with_plain_paths(line: CommandLine) -> CommandLine:
    """The nvcc command with links in place of awkward paths.

    nvcc hands paths to a shell, and splits them at commas.
    """
    return CommandLine(each for argument in line for each in _plain(argument))


def with_hidden_sources(line: CommandLine) -> CommandLine:
    """The nvcc command with each awkwardly named source behind a file that includes it.

    nvcc follows a link to a source and hands the real path to a shell, but not that of a header.
    """
    return CommandLine(_included(each) if each.value in line.sources else each for each in line)


def _included(source: Argument) -> Argument:
    path = Path(source.value).absolute()
    if not re.search(r'[$`"\\]', os.path.realpath(path)):
        return source
    stand_in = files.private_temp_folder() / "sources" / files.digest(str(path))[:16] / path.name
    files.write_if_changed(stand_in, f'#include "{path}"\n')
    return Argument.of("", str(stand_in))


def _plain(argument: Argument) -> list[Argument]:
    name, path = argument.name, Path(argument.value)
    if name in ("-I", "-isystem", "-L") and not files.is_plain(path) and path.is_dir():
        return [Argument.of(name, str(files.plain_alias(path)))]
    if name not in ("", "-include", "-o", "-MF") or files.is_plain(path.absolute()):
        return [argument]
    folder = files.plain_alias(path.parent)
    if files.is_plain(path.name) or name in ("-o", "-MF"):
        return [Argument.of(name, str(folder / path.name))]
    stem = files.digest(str(path.absolute()))[:16]
    alias = files.private_temp_folder() / "links" / f"{stem}{path.suffix}"
    files.link(alias, path.absolute())
    return [Argument.of(name, str(alias)), Argument.of("-Xcompiler", f"-iquote{folder}")]
