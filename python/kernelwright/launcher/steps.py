"""Run the steps of one compile: within the budget, at most once, and on the record."""

import contextlib
import re
import signal
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from kernelwright import process
from kernelwright.files import digest, private_temp_folder
from kernelwright.launcher import events
from kernelwright.launcher.budget import Budget, Claim
from kernelwright.launcher.cache.store import Entry, Store
from kernelwright.launcher.compiler_identity import CannotSplit
from kernelwright.launcher.dependency_files import prerequisites_in
from kernelwright.launcher.journal import Journal
from kernelwright.launcher.prefix_map import LINKS, unlinked
from kernelwright.launcher.ptxas_threads import (
    BYTES_PER_THREAD,
    MOST_WITH_ONE_DIGIT,
    ONE_THREAD,
    as_from_one_thread,
    most_threads,
    with_threads,
)
from kernelwright.launcher.settings import Settings
from kernelwright.reporting import to_stderr

#: The name, in a step's entry, of what it printed.
MESSAGES = "messages"
#: The file in which the assembler lists what it read.
ASSEMBLER_INPUTS = "assembler.d"

_OUT_OF_MEMORY = re.compile(
    r"Killed signal terminated|died due to signal 9|^Killed$|out of memory|memory exhausted"
    r"|std::bad_alloc|Cannot allocate memory",
    re.MULTILINE,
)
# Guesses for a step that has never run: a base, and so much for each byte of its input.
_BASE_BYTES, _BYTES_PER_INPUT_BYTE = 250 << 20, 150
_WHOLE_COMPILE_BYTES = 2 << 30


class StepFailed(Exception):
    """A program failed. `output` is empty if it was ended, or never started, for another's sake."""

    def __init__(self, output: str) -> None:
        super().__init__(output)
        self.output = output


class Step(NamedTuple):
    """A program that reads `inputs` and writes `outputs`, all in an empty folder."""

    name: str
    arch: str
    program: list[str]
    #: Stands for the program in the key.
    identity: str
    arguments: list[str]
    env: process.Variables
    inputs: Mapping[str, bytes]
    outputs: Sequence[str]
    #: Folders to link into `LINKS`. They serve messages alone, and are no part of the key.
    links: Mapping[str, str] = {}

    @property
    def key(self) -> str:
        files = [part for name in sorted(self.inputs) for part in (name, self.inputs[name])]
        return digest("step", self.identity, *self.arguments, *files, *self.outputs)

    @property
    def variables(self) -> process.Variables:
        # GCC takes the folder that it names in debug information from PWD, if that leads here.
        return {**self.env, "PWD": "/proc/self/cwd", "TMPDIR": "."}

    @property
    def input_bytes(self) -> int:
        return max(map(len, self.inputs.values()), default=0)

    @property
    def takes_threads(self) -> bool:
        return self.name == "ptxas" and ONE_THREAD in self.arguments

    def lay_out(self, folder: Path) -> None:
        """Write the inputs into the folder in which the step will run."""
        for name, content in self.inputs.items():
            (folder / name).write_bytes(content)
        (folder / LINKS).mkdir()
        for name, target in self.links.items():
            (folder / LINKS / name).symlink_to(target)

    def collect(self, folder: Path, messages: str) -> Entry:
        """Read the outputs from that folder, as an entry for the cache."""
        try:
            entry = {name: (folder / name).read_bytes() for name in self.outputs}
        except FileNotFoundError as error:
            raise StepFailed(f"{self.name} did not write {error.filename}.\n") from None
        if self.takes_threads:
            entry = {name: as_from_one_thread(data) for name, data in entry.items()}
        return {**entry, MESSAGES: unlinked(messages).encode("utf-8", "surrogateescape")}


class Control:
    """Lets other threads follow one run of a step, and end it."""

    def __init__(self, stop: threading.Event | None = None) -> None:
        self.stop = stop or threading.Event()
        #: When its program started and ended, and when it last wrote to each file.
        self.started = self.ended = 0.0
        self.written: dict[str, float] = {}

    @property
    def seconds(self) -> float:
        return (self.ended or time.time()) - self.started if self.started else 0.0


class Runner:
    """Runs the programs of one compile. Its threads may call it at the same time."""

    def __init__(self, settings: Settings, source: str, env: process.Variables) -> None:
        self.settings = settings
        self.source = source
        self.env = env
        self.journal = Journal(settings.folder)
        self.store = Store(settings.cache_dir, self.journal)
        #: Set when a step has failed, so that those still waiting don't start.
        self.abandoned = threading.Event()
        #: How long this compile's programs have run, all added up.
        self.seconds_of_work = 0.0
        total = Claim(settings.cores, settings.memory_bytes)
        self._budget = Budget(private_temp_folder() / "budget-2", total, self.journal)
        self._sccache = None
        if settings.sccache:
            from kernelwright.launcher.cache.sccache import Sccache

            self._sccache = Sccache(settings, self.journal, env)

    def cached(self, step: Step, make: Callable[[], Entry] | None = None) -> Entry:
        """The step's outputs: from the cache, else from `make` or sccache, else by running it."""
        key = step.key
        with self.store.making(key):
            if entry := self.store.get(key):
                self.record_reuse(step)
                return entry
            entry = make() if make else self._through_sccache(step) or self.here(step)
            self.store.put(key, entry)
            return entry

    def here(self, step: Step, control: Control | None = None) -> Entry:
        """Run a step on this machine, without the cache."""
        with self.scratch() as folder:
            step.lay_out(folder)
            command = [*step.program, *step.arguments]
            assembles = step.name == "compile"
            if assembles:
                command.append(f"-Wa,--MD,{ASSEMBLER_INPUTS}")
            try:
                messages = self.run(
                    step.name,
                    step.arch,
                    command,
                    step.variables,
                    cwd=folder,
                    input_bytes=step.input_bytes,
                    threads=self._most_threads(step) if step.takes_threads else 1,
                    control=control,
                )
            except StepFailed as failure:
                raise StepFailed(unlinked(failure.output)) from None
            if assembles:
                _refuse_embedded_files(folder)
            entry = step.collect(folder, messages)
            if control:
                control.written = {each.name: each.stat().st_mtime for each in folder.iterdir()}
            return entry

    def recall(self, key: str) -> Entry | None:
        """An entry that `keep` stored, on this machine or on one that shares sccache's storage."""
        entry = self.store.get(key)
        if entry is None and (entry := self._exchange(key, None)):
            self.store.put(key, entry)
        return entry

    def keep(self, key: str, entry: Entry) -> None:
        """Store an entry here, and in sccache's storage if that is in use."""
        self.store.put(key, entry)
        self._exchange(key, entry)

    def idle_cores(self, name: str, input_bytes: int) -> int:
        """How many steps of this kind could start at once now."""
        return self._budget.room_for(self._expected_peak(name, input_bytes))

    def record_reuse(self, step: Step) -> None:
        """Note in the journal that a step did not have to run."""
        self.journal.add(events.Step(self.source, step.name, step.arch, True, time.time(), 0, 0))

    def run(
        self,
        name: str,
        arch: str,
        command: Sequence[str],
        env: process.Variables,
        *,
        cwd: Path | None = None,
        input_bytes: int | None = None,
        cores: int = 1,
        threads: int = 1,
        control: Control | None = None,
    ) -> str:
        """Run a command within the budget, and return what it printed.

        If it is killed for memory, it runs once more, alone. `input_bytes` helps to guess its
        memory the first time, and None stands for a whole compile. ptxas gets up to `threads`.
        """
        if self.settings.verbose:
            to_stderr(process.show(command))
        claim = Claim(cores, cores * self._expected_peak(name, input_bytes))
        done = self._measured(
            name, arch, command, env, cwd, claim, control=control, threads=threads
        )
        if _ran_out_of_memory(done):
            self.journal.add(events.Retry(self.source, name, arch))
            self._remember_peak(name, 2 * max(done.peak_bytes, claim.memory_bytes))
            done = self._measured(
                name, arch, command, env, cwd, self._budget.total, control=control, threads=threads
            )
        if done.status:
            alone = f"{name} ran out of memory, even alone.\n" if _ran_out_of_memory(done) else ""
            raise StepFailed(done.output + alone)
        self._remember_peak(name, done.peak_bytes)
        return done.output

    @contextlib.contextmanager
    def working(self, name: str, arch: str) -> Iterator[None]:
        """Hold a core for work that the launcher does itself, and record that as a step."""
        with self._budget.holding(Claim(1, _BASE_BYTES)):
            started = time.time()
            yield
            self._record(name, arch, started, 0)

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """An empty folder that lasts as long as the block."""
        with tempfile.TemporaryDirectory(dir=self.journal.folder) as folder:
            yield Path(folder)

    def _most_threads(self, step: Step) -> int:
        name, ptx = max(step.inputs.items(), key=lambda each: len(each[1]))

        def assemble(text: bytes, count: int) -> list[bytes]:
            arguments = with_threads(step.arguments, count)
            inputs = {**step.inputs, name: text}
            # Under the step's own name, its small peak would become the step's claim of memory.
            made = self.here(step._replace(name="ptxas trial", arguments=arguments, inputs=inputs))
            return [made[output] for output in step.outputs]

        try:
            return most_threads(self.settings.cores, ptx, assemble)
        except StepFailed:  # An option such as --entry may need the real kernels.
            return MOST_WITH_ONE_DIGIT

    def _through_sccache(self, step: Step) -> Entry | None:
        """The step's outputs from sccache, or None if it has to run here.

        Whatever goes wrong out there only costs time.
        """
        sccache = self._sccache
        if not (sccache and step.outputs and sccache.takes(step.name)):
            return None
        command = [self.settings.sccache, *step.program[-1:], *step.arguments]
        # Its own key leaves out parts of the toolchain, which ours covers.
        variables = {**step.variables, "SCCACHE_C_CUSTOM_CACHE_BUSTER": step.key}
        variables["TMPDIR"] = str(private_temp_folder())
        claim = Claim(1, self._expected_peak(step.name, step.input_bytes))
        claim = Claim(0, 0) if self.settings.farm_cores else claim
        with self.scratch() as folder:
            step.lay_out(folder)
            name = f"{step.name} (sccache)"
            done = self._measured(
                name, step.arch, command, variables, folder, claim, sccache.is_down
            )
            messages = sccache.review(done)
            with contextlib.suppress(StepFailed):
                return None if done.status else step.collect(folder, messages)
        return None

    def _exchange(self, key: str, entry: Entry | None) -> Entry | None:
        """Store an entry in sccache's storage, or without one, fetch it from there."""
        if not (self._sccache and self._sccache.takes("compile")):
            return None
        with self.scratch() as folder:
            return self._sccache.exchange(folder, key, entry)

    def _measured(
        self,
        name: str,
        arch: str,
        command: Sequence[str],
        env: process.Variables,
        cwd: Path | None,
        claim: Claim,
        is_hopeless: Callable[[], bool] | None = None,
        control: Control | None = None,
        threads: int = 1,
    ) -> process.Measured:
        """Wait until the claim fits the budget, run the command, and record its cost."""
        budget, stop = self._budget, control.stop if control else None
        with budget.holding(claim), budget.holding_threads(threads - 1, BYTES_PER_THREAD) as more:
            if self.abandoned.is_set() or (stop and stop.is_set()):
                raise StepFailed("")
            command = with_threads(command, 1 + more)
            started = time.time()
            if control:
                control.started, control.ended = started, 0.0
            done = process.measure(command, env=env, cwd=cwd, is_hopeless=is_hopeless, stop=stop)
            self._record(name, arch, started, done.peak_bytes)
        if control:
            control.ended = time.time()
        if stop and stop.is_set() and done.status:
            raise StepFailed("")
        return done

    def _record(self, name: str, arch: str, started: float, peak: int) -> None:
        seconds = time.time() - started
        self.seconds_of_work += seconds
        self.journal.add(events.Step(self.source, name, arch, False, started, seconds, peak))

    def _expected_peak(self, name: str, input_bytes: int | None) -> int:
        """The memory to claim for a step: what it needed last time, or else a guess."""
        if known := self.store.get(digest("peak", self.source, name)):
            return int(known["bytes"])
        if input_bytes is None:
            return _WHOLE_COMPILE_BYTES
        return _BASE_BYTES + _BYTES_PER_INPUT_BYTE * input_bytes

    def _remember_peak(self, name: str, peak_bytes: int) -> None:
        self.store.put(digest("peak", self.source, name), {"bytes": b"%d" % (peak_bytes * 1.1)})


def _refuse_embedded_files(folder: Path) -> None:
    """A step's key covers its folder, and files of ours that are named after their content."""
    covered = (folder.resolve(), private_temp_folder().resolve())
    for name in prerequisites_in(folder / ASSEMBLER_INPUTS):
        file = (folder / name).resolve()
        if file.is_file() and file.parent not in covered:
            raise CannotSplit(f"its assembly code reads {name}")


def _ran_out_of_memory(done: process.Measured) -> bool:
    killed = done.status in (-signal.SIGKILL, 128 + signal.SIGKILL)
    return killed or bool(done.status and _OUT_OF_MEMORY.search(done.output))
