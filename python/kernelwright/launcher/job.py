"""One call of a shim: adjust the command, choose the way to run it, and put it on the record."""

import os
import re
import sys
import time
from pathlib import Path

from kernelwright import process
from kernelwright.files import digest, is_plain, private_temp_folder, sha256_of, write_atomically
from kernelwright.launcher import adjust, linking
from kernelwright.launcher.cache.compile_inputs import Inputs
from kernelwright.launcher.command_line import DEPFILE_OPTIONS, Argument, CommandLine
from kernelwright.launcher.compiler_identity import (
    CannotSplit,
    files_of_wrappers,
    find_program,
    named_folders,
)
from kernelwright.launcher.dependency_files import prerequisites_in, write_depfile
from kernelwright.launcher.events import Compile, Invocation, Started
from kernelwright.launcher.gcc.host_recipe import HostRecipe, Recipe
from kernelwright.launcher.gcc.preprocess import Trim
from kernelwright.launcher.nvcc.cuda_recipe import CudaRecipe
from kernelwright.launcher.nvcc.fatbin_section import fatbin_in
from kernelwright.launcher.object_cache import CachedCompile
from kernelwright.launcher.prefix_map import PrefixMap, absolute
from kernelwright.launcher.settings import COMPILER_VARIABLES, INSIDE_NVCC, Settings
from kernelwright.launcher.steps import Runner, StepFailed
from kernelwright.stamps import is_settled, stamp_of

_DEBUG_INFO = re.compile(
    r"-g(?!0|encode)|-G$|--debug|--device-debug|-lineinfo|--generate-line-info"
)
_LINKS_NOTHING = re.compile(r"--?(?:dlink|ptx|cubin|fatbin|cuda|optix-ir|lib|E|M|MM|dryrun|ltoir)$")
#: With these, a command has options or include folders that we don't see.
_HIDES_INCLUDES = re.compile(
    r"(?:^|[ ,=])(?:@|-optf|--options-file|-Wp,(?!-D))|-Xcompiler[ =]\S*-[Ii]"
)
_KEPT_OUTPUT = 200_000


class Job:
    """One command, as it was given and as we run it."""

    def __init__(
        self,
        tool: str,
        program: list[str],
        given: CommandLine,
        settings: Settings,
        env: process.Variables,
    ) -> None:
        self._tool, self._started_ns = tool, time.time_ns()
        #: What the output is known to depend on, and whether that is all.
        self._inputs: list[str] = []
        self._knows_inputs = False
        self._is_nvcc, self._is_hipcc = tool == "nvcc", tool == "hipcc"
        self._program, self._given, self._settings = program, given, settings
        self._links = not (given.compiles or any(_LINKS_NOTHING.match(each.name) for each in given))
        subject = absolute(given.sources[0] if given.sources else given.output)
        self._variables, env = env, dict(env)
        self._nvcc_flags = adjust.take_nvcc_flags(env) if self._is_nvcc else []
        self._runner = Runner(settings, PrefixMap(settings.roots).fixed(subject), env)
        self._journal = self._runner.journal
        self._journal.folder.mkdir(parents=True, exist_ok=True)
        self._event = Compile([absolute(each) for each in given.sources], absolute(given.output))
        self._journal.add(Started(self._event.sources))
        self._line = self._adjusted(given)
        # Debuggers and profilers need the real paths, unless the binary leaves this machine.
        has_debug_info = any(_DEBUG_INFO.match(each.name) for each in self._line)
        keeps_paths = settings.real_paths or (has_debug_info and not settings.portable)
        self._names = PrefixMap({} if keeps_paths else settings.roots, _aliases_in(self._line))

    def run(self) -> int:
        """Make the output, print the compiler's messages with real paths, and note the outcome."""
        try:
            if self._settings.portable:
                adjust.refuse_native_cpu(self._line)
            status, messages = 0, self._fastest_way()
        except StepFailed as failure:
            status, messages = 1, failure.output
        messages = self._names.real(messages)
        sys.stderr.buffer.write(messages.encode("utf-8", "surrogateescape"))
        output = self._given.output
        kept = messages[:_KEPT_OUTPUT] if status else ""
        self._journal.add(self._event._replace(status=status, messages=kept))
        if self._settings.records_invocations:
            self._record_invocation(status)
        if self._links and self._settings.records_links and not status and os.path.isfile(output):
            self._journal.add_link(output, linking.library_folders(self._given))
        return status

    def _adjusted(self, line: CommandLine) -> CommandLine:
        """The command with the build's archs, host compiler and C++ standard."""
        settings, note = self._settings, self._journal.note
        line = adjust.without_dropped_flags(line, settings, note)
        if line.sources:
            line = adjust.with_cxx_std(line, settings, note)
            line = adjust.with_first_headers(line, settings, note)
        if settings.line_info:
            line = adjust.with_line_info(line, self._is_nvcc)
        if not self._is_nvcc:
            return line
        line = adjust.with_cell_gpus(line, settings)
        # By way of our shim, a link that nvcc starts gets the same runtime as any other.
        ccbin = f"{settings.folder}/bin/g++" if self._links else settings.ccbin
        before, after = self._nvcc_flags
        line = CommandLine((*before, *adjust.with_archs(line, settings, note), *after))
        line = adjust.with_host_compiler(line, ccbin, settings, note)
        return adjust.with_plain_paths(adjust.with_cuda_home(line, settings))

    def _fastest_way(self) -> str:
        """Make the output, and return the messages. The event learns how it was made, and why."""
        if self._links and not self._is_nvcc and not self._line.sources:
            self._event = self._event._replace(how="linked")
            messages, inputs = linking.link(self._program, self._line, self._runner)
            self._note_inputs(inputs or [], is_all=inputs is not None)
            return messages
        try:
            recipe = self._recipe(self._line)
            result = CachedCompile(recipe, self._line, self._runner, self._names).result()
        except CannotSplit as reason:
            self._event = self._event._replace(why=str(reason))
            return self._plainly()
        made = result.made
        self._event = self._event._replace(how=result.how, why=result.why, plain=made.is_plain)
        if self._settings.self_check and not made.is_plain:
            self._event = self._event._replace(checked=self._checked(made.object_code))
        write_atomically(Path(self._given.output), made.object_code)
        write_depfile(self._given, result.files_read)
        self._note_inputs([*result.watched, *recipe.programs])
        return made.messages

    def _recipe(self, line: CommandLine) -> Recipe:
        """The recipe for this command. Raises CannotSplit if it has none."""
        if self._is_hipcc:
            raise CannotSplit("it is for hipcc")
        if not self._settings.fast:
            raise CannotSplit("the fast path is switched off")
        if not line.compiles or len(line.inputs) != 1 or not line.sources:
            raise CannotSplit("it does more than compile one source")
        if os.path.exists(line.output) and not os.path.isfile(line.output):
            raise CannotSplit("its output is no file")
        if self._is_nvcc:
            return CudaRecipe(self._program[0], line, self._runner, self._names)
        return HostRecipe(self._program, line, self._runner, self._names)

    def _plainly(self) -> str:
        """Run the command as it is. Where all compiles run so, also ask which headers it read."""
        line, env = self._line, self._runner.env
        is_usual = self._is_hipcc or not self._settings.fast
        is_one_compile = line.compiles and len(line.inputs) == len(line.sources) == 1
        if not (is_usual and is_one_compile and self._settings.records_invocations):
            return self._run_whole(line)
        with self._runner.scratch() as folder:
            asking = [Argument.flag("-MD"), Argument.of("-MF", f"{folder}/headers.d")]
            messages = self._run_whole(line.without(DEPFILE_OPTIONS).plus(asking))
            files = list(map(absolute, prerequisites_in(folder / "headers.d")))
        write_depfile(self._given, files)
        folders, names = [*named_folders(line, env), "/usr/local/include"], PrefixMap({})
        inputs, _ = Inputs.of(files, folders, line, names, self._started_ns)
        programs = filter(None, (find_program(each, env) for each in self._program))
        is_all = not _HIDES_INCLUDES.search(" ".join(line.words))
        self._note_inputs([*inputs.paths(names), *programs], is_all)
        return messages

    def _checked(self, shipped: bytes) -> str:
        """Run the self-check, and return what it compared.

        nvcc itself is the reference until this very device code has passed once. After that it is
        nvcc's steps on the untrimmed text, which reuse the kernels if cicc finds them the same.
        """
        from kernelwright.launcher.self_check.comparison import check

        runner, passed = self._runner, digest("equals nvcc's own", fatbin_in(shipped))
        has_passed = self._is_nvcc and runner.recall(passed) is not None
        reference = self._untrimmed_object if has_passed else self._plain_object
        compared = check(shipped, self._line, self._is_nvcc, self._fast_object, reference, runner)
        if self._is_nvcc and not has_passed:
            runner.keep(passed, {"compared": compared.encode()})
        return compared

    def _untrimmed_object(self, line: CommandLine) -> bytes:
        """The object that nvcc's steps make of the whole text."""
        return self._recipe(line).make(Trim.NONE).object_code

    def _fast_object(self, line: CommandLine) -> bytes:
        """The object that the fast path makes of another command for this source."""
        made = CachedCompile(self._recipe(line), line, self._runner, self._names).result().made
        if made.is_plain:
            raise StepFailed("error: self-check: unoptimised, the source is not trimmed.\n")
        return made.object_code

    def _plain_object(self, line: CommandLine) -> bytes:
        """The object that the real compiler makes, with no help from us."""
        with self._runner.scratch() as folder:
            self._run_whole(line.without(["-o"]).plus([Argument.of("-o", f"{folder}/plain.o")]))
            return (folder / "plain.o").read_bytes()

    def _run_whole(self, line: CommandLine) -> str:
        """Run the real compiler within the budget, and return what it printed."""
        settings, env, cores = self._settings, self._runner.env, 1
        maps = self._names.prefix_flags() if line.sources else []
        if self._is_nvcc:
            if (threads := line.last("-t") or "").isdigit():
                archs = len(adjust.archs_in(line).archs) or 1
                cores = min(int(threads) or settings.cores, settings.cores, archs)
                line = line.without(["-t"]).plus([Argument.of("-t", str(cores))])
            safe = [f"-Xcompiler={flag}" for flag in maps if re.fullmatch(r"[\w./=+-]+", flag)]
            command = [*self._program, *adjust.with_hidden_sources(line).words, *safe]
            env = {**env, INSIDE_NVCC: "1"}
            if not (env.get("TMPDIR") and is_plain(env["TMPDIR"])):
                env["TMPDIR"] = str(private_temp_folder())
        elif self._links:
            command = [*linking.link_command(self._program, line, settings), *maps]
        else:
            command = [*self._program, *line.words, *maps]
        return self._runner.run("plain", "", command, env, cores=cores)

    def _record_invocation(self, status: int) -> None:
        """Record how to run this command again, and what would call for that."""
        output, env = absolute(self._given.output), self._variables
        is_written = os.path.isfile(output) and not is_settled(stamp_of(output), self._started_ns)
        invocation = Invocation(
            tool=self._tool,
            words=self._given.words,
            folder=os.getcwd(),
            variables={name: env[name] for name in env if re.fullmatch(COMPILER_VARIABLES, name)},
            output=output,
            status=status,
            started_ns=self._started_ns,
            inputs=[absolute(each) for each in (*self._given.inputs, *self._inputs)],
            knows_inputs=self._knows_inputs,
            sha256=sha256_of(output) if is_written and not status else "",
        )
        self._journal.add(invocation)

    def _note_inputs(self, paths: list[str], is_all: bool = True) -> None:
        """Note what the output depends on, and whether that is all."""
        if not self._settings.records_invocations:
            return
        programs = [*self._program, *([] if self._links else self._line.values("-ccbin"))]
        # hipcc may itself be a script.
        wrappers = [] if self._is_hipcc else files_of_wrappers(programs, self._runner.env)
        self._inputs, self._knows_inputs = [*paths, *wrappers], is_all and not wrappers


def _aliases_in(line: CommandLine) -> set[str]:
    """The links in a command that stand for folders with awkward names."""
    links = re.compile(re.escape(f"{private_temp_folder()}/links/") + r"[\w.]+")
    return {found for word in line.words for found in links.findall(word)}
