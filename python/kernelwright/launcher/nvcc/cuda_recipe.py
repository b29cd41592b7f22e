"""A CUDA compile, as nvcc's own steps: each on trimmed text, cached, and side by side.

- For the host: preprocess, cudafe++, and GCC, which also takes the launch stubs from cicc.
- For each arch: preprocess, cicc, and ptxas.
- At the end: fatbinary packs the archs, and the result is put into the host's object.
"""

import contextlib
import functools
import os
import queue
import re
import threading
from collections.abc import Callable, Iterator, Sequence

from kernelwright import process
from kernelwright.files import digest
from kernelwright.launcher.cache.store import Entry
from kernelwright.launcher.command_line import DEPFILE_OPTIONS, Argument, CommandLine, read_gcc
from kernelwright.launcher.compiler_identity import CannotSplit, inspect_gcc
from kernelwright.launcher.events import Cubins
from kernelwright.launcher.gcc.host_recipe import Made, compile_step, refuse_odd_flags
from kernelwright.launcher.gcc.host_warnings import may_fail_in_unused_code
from kernelwright.launcher.gcc.preprocess import GccCall, Overlay, Preprocessor, Trim
from kernelwright.launcher.lazy import deferring
from kernelwright.launcher.lazy.job import Job
from kernelwright.launcher.nvcc import nvcc_tools
from kernelwright.launcher.nvcc.fatbin_section import line_info_bytes, with_fatbin
from kernelwright.launcher.nvcc.kernel_reuse import KernelReuse, Kernels
from kernelwright.launcher.nvcc.nvcc_tools import KEEP, NvccTools, arch_of, kept_input, value_of
from kernelwright.launcher.prefix_map import PrefixMap, absolute
from kernelwright.launcher.steps import MESSAGES, Runner, Step, StepFailed

_NEEDS_NVCC = re.compile(
    r"--?(?:keep|save-temps|time|dryrun|clean|optf|odir|src-in-ptx|source-in-ptx|fdevice-time)"
    r"|-v$|--verbose"
)
#: A toolkit may share a prefix with any other package, but not these include folders.
_TOOLKIT_ALONE = re.compile(r".*/(?:targets/[^/]+|nvidia/\w+)/include")


class CudaRecipe:
    """Makes the object of a CUDA source. Creating it only asks nvcc for its steps."""

    reads_own_file = False

    def __init__(self, nvcc: str, line: CommandLine, runner: Runner, names: PrefixMap) -> None:
        self._line, self.runner, self.names = line, runner, names
        listed, self._warnings = _dry_run(nvcc, line, runner.env)
        self.listing = listing = nvcc_tools.read_listing(listed)
        self.env = {**runner.env, **listing.variables}
        calls = [*listing.preprocess.values(), listing.host_compile]
        for call in calls:
            refuse_odd_flags(call.line)
        host = self.preprocess_call(listing.front_end)
        self.gcc = inspect_gcc(host.program, host.line, "c++", runner.store, self.env)
        refuse_odd_flags(read_gcc(self.gcc.added or []))

        source = names.fixed(absolute(line.inputs[0]))
        self.tools = tools = NvccTools(listing, source, runner.store, names, self.env)
        self.programs = [nvcc, *self.gcc.programs, *tools.programs]
        self.description = {
            "compiler": [self.gcc.build, *tools.identities],
            "flags": [word for call in calls for word in names.fixed_words(call.line)]
            + tools.flags,
            "option files": [digest(content) for content in tools.option_files.values()],
        }
        if runner.settings.lazy_command:
            self.description["way to compile later"] = list(runner.settings.lazy_command)
        toolkit = _toolkit_folders(listing.variables, runner.settings.cuda_home)
        self.preprocessor = Preprocessor(runner, names, self.gcc, self.env, toolkit)
        self.preprocessor.files_read.update(map(absolute, tools.option_files))
        self.embedded: set[str] = set()
        words = [*listing.front_end, *listing.host_compile.line.words, *(self.gcc.added or ())]
        self.trims = (Trim.NONE,) if may_fail_in_unused_code(words) else tuple(Trim)

    def make(self, trim: Trim) -> Made:
        settings = self.runner.settings
        try:
            made = _Attempt(
                self, trim, bool(settings.lazy_command) and not settings.self_check
            ).run()
        except deferring.MustCompileNow as reason:
            made = _Attempt(self, trim, defers=False).run()
            if str(reason):
                name = os.path.basename(self.runner.source)
                self.runner.journal.note(f"{name} was compiled at once, as {reason}.")
        return made._replace(messages=self._warnings + made.messages)

    @functools.cached_property
    def variant(self) -> list[str]:
        """Goes into the module id. It is first asked for once the host pass has been read."""
        return nvcc_tools.variant_of(self._line, self.preprocessor.files_read, self.names)

    def preprocess_call(self, reader: list[str]) -> GccCall:
        """The call that writes the text which cudafe++ or one cicc reads."""
        call = self.listing.preprocess.get(kept_input(reader, ".ii"))
        if call is None:
            raise CannotSplit("nvcc's preprocessing is not recognised")
        return call


class _Attempt:
    """One run through all steps, at one level of trimming.

    Each arch goes from text to PTX to cubins. The host side needs only the stubs of one arch, and
    the device code is put into its object at the end.
    """

    def __init__(self, recipe: CudaRecipe, trim: Trim, defers: bool) -> None:
        """With `defers`, the kernels are left to their first call."""
        self._recipe, self._trim, self._defers = recipe, trim, defers
        self._device_texts: dict[str, bytes] = {}
        self._runner, self._listing, self._tools = recipe.runner, recipe.listing, recipe.tools
        #: What each step printed, under keys that sort into nvcc's own order.
        self._messages: dict[tuple[bool, str, str], str] = {}
        self._images: Entry = {}
        self._host_object = b""
        self._variant: list[str] = []
        self._stub_name = f"{KEEP}/{value_of(self._listing.front_end, '--stub_file_name')}"
        #: The stubs, and whether they are the final ones. None tells of a failure.
        self._stubs: queue.SimpleQueue[tuple[bytes, bool] | None] = queue.SimpleQueue()

    def run(self) -> Made:
        recipe, runner, listing = self._recipe, self._runner, self._listing
        # The arch that writes the stubs goes first, as the host compile waits for it.
        passes = sorted(listing.cicc, key=lambda cicc: not self._writes_stub(cicc))
        host_input = value_of(listing.front_end, "--gen_c_file_name")
        if not self._writes_stub(passes[0]) or listing.host_compile.line.inputs != [host_input]:
            raise CannotSplit("nvcc's host compile has inputs that are not recognised")

        recipe.preprocessor.expect_passes(1 + len(passes))
        host = recipe.preprocess_call(listing.front_end)
        source = recipe.preprocessor.run(host, self._trim)
        self._variant = recipe.variant
        with runner.scratch() as folder:
            live = source.live_files
            overlay = recipe.preprocessor.overlay_for(live, folder) if live is not None else None
            jobs = [functools.partial(self._host_side, source.text)]
            jobs += [functools.partial(self._device_side, cicc, overlay) for cicc in passes]
            at_once = 1 + runner.settings.cores + (runner.settings.farm_cores or 0)
            try:
                self._side_by_side(jobs, at_once)
            finally:
                runner.abandoned.clear()
        fatbin = self._run(self._tools.fatbinary(self._images))[nvcc_tools.FATBIN]
        if self._defers:
            fatbin = deferring.with_job(fatbin, self._job())
        cubins = [image for name, image in self._images.items() if name.endswith(".cubin")]
        sizes = sum(map(len, cubins)), sum(map(line_info_bytes, cubins))
        runner.journal.add(Cubins(runner.source, *sizes))
        # Each pass repeats the warnings of the others.
        messages = dict.fromkeys(self._messages[each] for each in sorted(self._messages))
        return Made(with_fatbin(self._host_object, fatbin), "".join([source.messages, *messages]))

    def _device_side(self, cicc: list[str], overlay: Overlay | None) -> None:
        recipe, arch = self._recipe, arch_of(cicc)
        text = recipe.preprocessor.run(recipe.preprocess_call(cicc), self._trim, arch, overlay).text
        with self._kernels(cicc, text) as kernels:
            self._messages[False, arch, "cicc"] = kernels.messages
            self._images[value_of(cicc, "-o")] = kernels.ptx
            self._offer_stub(cicc, kernels.stub, is_final=True)
            jobs: list[Callable[[], None]] = [
                functools.partial(self._assemble, ptxas, kernels.ptx)
                for ptxas in self._tools.assemblers_after(cicc)
            ]
            self._side_by_side([*jobs, kernels.remember], len(jobs) + 1)

    @contextlib.contextmanager
    def _kernels(self, cicc: list[str], text: bytes) -> Iterator[Kernels]:
        step, preprocessor = self._tools.cicc(cicc, text, self._variant), self._recipe.preprocessor
        if self._defers:
            self._device_texts[arch_of(cicc)] = text
            made = deferring.without_kernels(step, self._runner)
            yield Kernels(made[nvcc_tools.PTX], made[nvcc_tools.STUB], "")
            return
        has_debug_info = self._listing.host_compile.line.has_debug_info
        offer_early = functools.partial(self._offer_stub, cicc, is_final=False)
        reuse = KernelReuse(step, has_debug_info, preprocessor, self._runner, offer_early)
        with reuse.kernels() as kernels:
            yield kernels

    def _job(self) -> Job:
        tools = self._tools.for_later()
        passes = [
            (cicc, tools.cicc(cicc, self._device_texts[arch_of(cicc)], self._variant))
            for cicc in self._listing.cicc
        ]
        settings = self._runner.settings._replace(sccache="", farm_cores=None, verbose=False)
        return Job(self._runner.source, settings, tools, passes)

    def _assemble(self, ptxas: list[str], ptx: bytes) -> None:
        made = self._run(self._tools.ptxas(ptxas, ptx))
        if nvcc_tools.CUBIN in made:
            self._images[value_of(ptxas, "-o")] = made[nvcc_tools.CUBIN]

    def _host_side(self, text: bytes) -> None:
        files = self._run(self._tools.cudafe(text, self._variant))
        files |= self._run(self._tools.empty_fatbinary())
        while offer := self._stubs.get():
            stub, is_final = offer
            if files.get(nvcc_tools.STUB) != stub:
                files[nvcc_tools.STUB] = stub
                self._compile_host(files)
            if is_final:
                return

    def _offer_stub(self, cicc: list[str], stub: bytes, is_final: bool) -> None:
        if self._writes_stub(cicc):
            self._stubs.put((stub, is_final))

    def _compile_host(self, files: Entry) -> None:
        recipe, call = self._recipe, self._listing.host_compile
        with self._runner.scratch() as folder:
            for name, content in files.items():
                (folder / name).write_bytes(content)
            source = Argument.of("", str(folder / nvcc_tools.HOST_CODE))
            line = call.line.without([""]).plus([source])
            text = recipe.preprocessor.run_generated(call._replace(line=line), folder)
        step = compile_step(call, recipe.gcc, text, recipe.names, recipe.env)
        self._host_object = self._run(step)["object.o"]

    def _writes_stub(self, cicc: list[str]) -> bool:
        return value_of(cicc, "--stub_file_name") == self._stub_name

    def _run(self, step: Step) -> Entry:
        """Return a step's outputs, and keep what it printed."""
        made = self._runner.cached(step)
        place = (step.name == "compile", step.arch, step.name)
        self._messages[place] = made.pop(MESSAGES).decode(errors="replace")
        return made

    def _side_by_side(self, jobs: Sequence[Callable[[], None]], at_once: int) -> None:
        """Start the jobs in order. After a failure, no further step starts."""
        errors: list[BaseException] = []
        waiting = iter(jobs)

        def work() -> None:
            try:
                for job in waiting:
                    job()
            except BaseException as error:
                errors.append(error)
                self._runner.abandoned.set()
                self._stubs.put(None)

        threads = [threading.Thread(target=work, daemon=True) for _ in jobs[:at_once]]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        # A step that never started fails with nothing to say.
        causes = [each for each in errors if not isinstance(each, StepFailed) or each.output]
        if errors:
            raise (causes or errors)[0]


def _dry_run(nvcc: str, line: CommandLine, env: process.Variables) -> tuple[str, str]:
    """Ask nvcc for its steps. Returns the listing, and nvcc's own warnings."""
    for argument in line:
        if _NEEDS_NVCC.match(argument.name):
            raise CannotSplit(f"it has {argument.name}")
    flags = line.without(["-o", "-t", *DEPFILE_OPTIONS]).words
    command = [nvcc, *flags, "--dryrun", "--keep", "--keep-dir", KEEP, "-o", f"{KEEP}/object.o"]
    done = process.capture(command, env=env, check=False)
    if done.status:
        raise CannotSplit("nvcc refuses it")
    lines = done.stderr.splitlines(keepends=True)
    return done.stderr, "".join(each for each in lines if not each.startswith("#$ "))


def _toolkit_folders(variables: dict[str, str], cuda_home: str) -> list[str]:
    """The folders that hold the toolkit's headers and nothing else. `cuda_home` links to them."""
    named = re.findall(r'"-I([^"]+)"', variables.get("INCLUDES", ""))
    if not named or not all(_TOOLKIT_ALONE.fullmatch(os.path.realpath(each)) for each in named):
        return []
    return [*named, f"{cuda_home}/include"] if cuda_home else named
