"""Make the object of a source whose kernels wait, and link a library that has such objects."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from kernelwright.binary.fatbin_layout import deferred_fatbin
from kernelwright.launcher.cache.store import Entry
from kernelwright.launcher.lazy.job import Job
from kernelwright.launcher.nvcc.nvcc_tools import STUB, TEXT
from kernelwright.launcher.shares.guards import GuardedText
from kernelwright.launcher.shares.race import may_guard
from kernelwright.launcher.steps import Runner, Step, StepFailed

_RUNTIME = Path(__file__).with_name("runtime.cpp")
_PREFIX = b"kernelwright_lazy"
_REDIRECTED = (
    *(b"__cudaRegisterFatBinary", b"__cudaRegisterFatBinaryEnd", b"__cudaUnregisterFatBinary"),
    *(b"__cudaRegisterFunction", b"__cudaRegisterVar"),
)
#: The stubs may register anything but kernels and plain variables, such as managed ones.
_OTHER_REGISTRATION = re.compile(rb"__cudaRegister(?!(?:Entry|Variable|Binary|All)\b)")
_CURE = (
    "The kernels of {source} were left by `kernelwright install --lazy`, and could not be compiled "
    "now. Run that command again without --lazy."
)


class MustCompileNow(Exception):
    """A source's kernels can't be deferred safely. The text is the reason."""


def without_kernels(step: Step, runner: Runner) -> Entry:
    """Return cicc's outputs for kernels that only trap, with stubs that hide them from CUDA."""
    if not may_guard(step):
        raise MustCompileNow("it is compiled for a device link, for debugging or as old C++")
    guarded = GuardedText(step.inputs[TEXT])
    try:
        made = runner.cached(step._replace(inputs={**step.inputs, TEXT: guarded.with_only([])}))
    except StepFailed:
        raise MustCompileNow("it does not compile without its kernels' bodies") from None
    if b"__cudaRegisterEntry(" not in made[STUB]:
        raise MustCompileNow("")
    if _OTHER_REGISTRATION.search(made[STUB]):
        raise MustCompileNow("it has managed variables, which the host reads without a call")
    macros = b"".join(b"#define %s %s%s\n" % (name, _PREFIX, name) for name in _REDIRECTED)
    return {**made, STUB: macros + made[STUB]}


def with_job(fatbin: bytes, job: Job) -> bytes:
    """Return the withheld fatbin, and after it the job, as runtime.cpp reads it."""
    words = [*job.settings.lazy_command, "", _CURE.format(source=job.name)]
    return fatbin + deferred_fatbin(b"\0".join([*map(os.fsencode, words), job.packed()]))


def link_words(inputs: Iterable[Path]) -> list[str]:
    """Return what a link needs if any of these objects or archives has deferred kernels."""
    if not any(_PREFIX in each.read_bytes() for each in inputs):
        return []
    wrapped = re.findall(r"^WRAP\((\w+),", _RUNTIME.read_text("utf-8"), re.MULTILINE)
    # What was registered can't be taken back, so the library must never be unloaded.
    options = ["-z", "nodelete", *(f"--wrap={name}" for name in wrapped)]
    return ["-fPIC", "-pthread", str(_RUNTIME), ",".join(["-Wl", *options])]
