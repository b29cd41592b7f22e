"""Run cicc on the whole text, and finish in shares instead if idle cores would be sooner.

Nothing is spent on shares while all cores are busy. Once the whole compile has outlasted its front
end and a core is idle, that core compiles a sample of the kernels. The sample tells what every
share costs in any case, and what each kernel adds. It is also the first share.
"""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from kernelwright.files import digest
from kernelwright.launcher.cache.store import Entry
from kernelwright.launcher.events import Shares
from kernelwright.launcher.nvcc.nvcc_tools import FRONT_END_NOTES, TEXT
from kernelwright.launcher.shares import MustBeWhole, inlining
from kernelwright.launcher.shares.guards import GuardedText
from kernelwright.launcher.shares.joining import Share, join
from kernelwright.launcher.steps import Control, Runner, Step, StepFailed

_STEP_NAME = "cicc share"
_LINE_INFO = "-generate-line-info"
#: With these, PTX has debug information or waits for a device link, or the user wants remarks.
_NEEDS_WHOLE = {"-g", "--debug_mode", "--device-c", "-lto", "--c++03", "--c++11", "--c++14"}
_NEEDS_WHOLE |= {inlining.OPTION, "--keep-device-functions"}

#: About what cicc's front end needs for the headers.
_SECONDS_PER_TEXT_BYTE, _LEAST_SECONDS = 4e-7, 1.0
_POLL_SECONDS = 0.25
_SAMPLE_ONE_IN = 24
#: Shares must be expected to need at most this part of the whole compile's remaining time.
_WORTHWHILE = 0.75


class _Cost(NamedTuple):
    """In seconds: what every share takes, and what all kernels together add."""

    fixed: float
    kernels: float


class _WholeEndedError(Exception):
    """The whole compile has ended, so no share is needed."""


def compile_kernels(step: Step, runner: Runner, on_early_stub: Callable[[bytes], None]) -> Entry:
    """Return the outputs of a cicc step. `on_early_stub` may get the likely stubs first."""
    if not may_guard(step):
        return runner.cached(step)
    guarded = functools.cache(lambda: GuardedText(step.inputs[TEXT]))

    def compile_as(whole: Step) -> Entry:
        settings = runner.settings
        # sccache can store only what it has run itself.
        if settings.sccache or (settings.shares or settings.cores) < 2:
            return runner.cached(whole)
        return runner.cached(step, _Race(whole, guarded, runner, on_early_stub).run)

    whole = as_whole(step)
    try:
        return compile_as(whole)
    except StepFailed:
        if whole is step:
            raise
        return runner.cached(step)


def may_guard(step: Step) -> bool:
    return _NEEDS_WHOLE.isdisjoint(step.arguments)


def as_whole(step: Step) -> Step:
    """Return the step that compiles all kernels just as their shares would be compiled.

    A guard moves a little line information from a kernel's name and last statement to its braces.
    So where that is recorded, the whole text has guards too.
    """
    if _LINE_INFO in step.arguments and may_guard(step):
        guarded = GuardedText(step.inputs[TEXT])
        return _with_text(step, guarded.with_all()) if guarded.has_kernels else step
    return step


def _with_text(step: Step, text: bytes) -> Step:
    return step._replace(inputs={**step.inputs, TEXT: text})


class _Race:
    def __init__(
        self,
        step: Step,
        guarded: Callable[[], GuardedText],
        runner: Runner,
        on_early_stub: Callable[[bytes], None],
    ) -> None:
        self._step, self._guarded = step, guarded
        self._runner, self._on_early_stub = runner, on_early_stub
        self._whole, self._shares = Control(), Control()

    def run(self) -> Entry:
        runner, step = self._runner, self._step
        with ThreadPoolExecutor(1) as pool:
            if runner.settings.shares:
                self._whole.stop.set()
            whole = pool.submit(self._compile_whole)
            try:
                made = self._compile_in_shares()
            except (MustBeWhole, StepFailed) as reason:
                # If the source itself is at fault, the whole compile says so in its own words.
                why = str(reason) if isinstance(reason, MustBeWhole) else "a share did not compile"
                if not self._shares.stop.is_set():
                    runner.journal.add(Shares(runner.source, step.arch, 1, why))
            except _WholeEndedError:
                pass
            else:
                self._whole.stop.set()
                return made
            return runner.here(step) if self._whole.stop.is_set() else whole.result()

    def _compile_whole(self) -> Entry:
        try:
            return self._runner.here(self._step, self._whole)
        finally:
            if not self._whole.stop.is_set():
                self._shares.stop.set()

    def _compile_in_shares(self) -> Entry:
        runner, text = self._runner, self._step.inputs[TEXT]
        if not runner.settings.shares:
            patience = _LEAST_SECONDS + _SECONDS_PER_TEXT_BYTE * len(text)
            self._wait_until(lambda: self._whole.seconds > patience and self._idle_cores() > 0)
        guarded = self._guarded()
        if not guarded.has_kernels:
            raise MustBeWhole("it has no kernels")
        samples, left, cost = self._sample(guarded)
        refusal = digest("whole", runner.source, self._step.arch, *samples[0].module.functions)
        if not runner.settings.shares and (known := runner.store.get(refusal)):
            raise MustBeWhole(known["why"].decode())
        # GCC can start on the stubs now, but must not take a core that a share is about to need.
        offer_stub = functools.cache(lambda: self._on_early_stub(samples[0].stub))
        # If the join may well be refused, the whole compile runs on beside the shares.
        is_promising = not inlining.doubtful_in([each.inlining for each in samples])
        wanted = runner.settings.shares or self._wait_for_cores(cost, is_promising, offer_stub)
        count = min(len(left), wanted)
        if is_promising:
            self._whole.stop.set()
        texts = [guarded.with_only(left[first::count]) for first in range(count)]
        try:
            with ThreadPoolExecutor(count) as pool:
                shares = pool.map(lambda it: self._share(it, Control(self._shares.stop)), texts)
                self._shares.stop.wait(_POLL_SECONDS)
                offer_stub()
                made = join([*samples, *shares])
        except MustBeWhole as reason:
            runner.store.put(refusal, {"why": str(reason).encode()})
            raise
        runner.journal.add(Shares(runner.source, self._step.arch, len(samples) + count))
        return made

    def _sample(self, guarded: GuardedText) -> tuple[list[Share], list[int], _Cost]:
        """Compile at least one kernel. Return the shares, the kernels that are left, and costs."""
        control = Control(self._shares.stop)
        samples = [self._share(guarded.with_one_in(_SAMPLE_ONE_IN), control)]
        left = sorted(samples[0].left_out)
        compiled = samples[0].stub.count(b"__cudaRegisterEntry(") - len(left)
        if len(left) < 2:
            raise MustBeWhole("it has too few kernels")
        if compiled < 1:
            samples.append(self._share(guarded.with_only([left.pop()]), control))
            compiled = 1
        # Most of the front end's work is the same for any kernel.
        fixed = max(control.written.get(FRONT_END_NOTES, control.ended) - control.started, 0.01)
        each = max(control.seconds - fixed, 0) / compiled
        return samples, left, _Cost(fixed, each * len(left))

    def _wait_for_cores(
        self, cost: _Cost, replaces_whole: bool, meanwhile: Callable[[], None]
    ) -> int:
        """Return the number of shares, as soon as they would beat the whole compile."""
        count = 0

        def is_worthwhile() -> bool:
            nonlocal count
            cores = self._idle_cores() + replaces_whole
            # A whole compile that outlasts the estimate has costlier kernels than the sample.
            elapsed = self._whole.seconds
            kernels = max(cost.kernels, 1.5 * elapsed - cost.fixed)
            # Together, the fixed costs stay below the kernels' own. Further shares, for cores that
            # may come free, must be cheaper still.
            most = int(kernels / cost.fixed)
            count = max(min(cores, most), min(self._runner.settings.cores, most // 3))
            if min(cores, count) < 2:
                return False
            seconds = (count * cost.fixed + kernels) / min(cores, count)
            return seconds < _WORTHWHILE * (cost.fixed + kernels - elapsed)

        if not is_worthwhile():
            meanwhile()
            self._wait_until(is_worthwhile)
        return count

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        """Wait until it holds twice in a row, as a core is often idle between two steps."""
        times = 0
        while times < 2:
            if self._shares.stop.wait(_POLL_SECONDS):
                raise _WholeEndedError
            times = times + 1 if condition() else 0

    def _idle_cores(self) -> int:
        return self._runner.idle_cores(_STEP_NAME, self._step.input_bytes)

    def _share(self, text: bytes, control: Control) -> Share:
        arguments = [*self._step.arguments, inlining.OPTION]
        step = _with_text(self._step, text)._replace(name=_STEP_NAME, arguments=arguments)
        return Share.of(self._runner.here(step, control))
