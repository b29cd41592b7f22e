"""The deferred compile of one source. It reads its job, and writes the fatbin or else an error."""

import os
import pickle
import sys
import tempfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from kernelwright.errors import KernelwrightError
from kernelwright.files import digest, private_temp_folder
from kernelwright.launcher.cache.store import Entry, Store
from kernelwright.launcher.compiler_identity import CannotSplit
from kernelwright.launcher.nvcc.nvcc_tools import CUBIN, FATBIN, PTX, NvccTools, value_of
from kernelwright.launcher.settings import Settings
from kernelwright.launcher.shares.modules import tidied
from kernelwright.launcher.shares.race import compile_kernels
from kernelwright.launcher.steps import Runner, Step, StepFailed
from kernelwright.reporting import notify

_START = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from kernelwright.launcher.lazy.job import main; main(sys.argv[2])"
)


class Job(NamedTuple):
    """All that a source's kernels are made from. Only the code that packed it ever unpacks it."""

    #: The source's fixed name.
    source: str
    settings: Settings
    tools: NvccTools
    #: For each arch, the call of cicc as nvcc lists it, and its step.
    passes: list[tuple[list[str], Step]]

    @property
    def name(self) -> str:
        return os.path.basename(self.source)

    def packed(self) -> bytes:
        """The key of the result, and then the job itself, which a hit never has to unpack."""
        key = digest("deferred", *self.tools.identities, *self.tools.flags)
        key = digest(key, *self.tools.option_files.values(), *(it.key for _, it in self.passes))
        return key.encode() + b"\n" + zlib.compress(pickle.dumps(self), 4)

    def fatbin(self, runner: Runner) -> bytes:
        self.tools.require_unchanged(runner.store)
        with ThreadPoolExecutor(len(self.passes)) as pool:
            by_arch = list(pool.map(lambda each: self._images(runner, *each), self.passes))
        images = {name: image for each in by_arch for name, image in each.items()}
        return runner.cached(self.tools.fatbinary(images))[FATBIN]

    def _images(self, runner: Runner, cicc: list[str], step: Step) -> Entry:
        ptx = tidied(compile_kernels(step, runner, lambda stub: None)[PTX])
        images = {value_of(cicc, "-o"): ptx}
        for ptxas in self.tools.assemblers_after(cicc):
            if cubin := runner.cached(self.tools.ptxas(ptxas, ptx)).get(CUBIN):
                images[value_of(ptxas, "-o")] = cubin
        return images


def command_for(python: str, package_parent: str, cache_dir: str) -> list[str]:
    """Return the command that does a job, with the copy of kernelwright in `package_parent`."""
    return [python, "-I", "-S", "-X", "utf8", "-c", _START, package_parent, cache_dir]


def main(cache_dir: str) -> None:
    try:
        answer = _answer(sys.stdin.buffer.read(), Store(cache_dir))
    except (StepFailed, CannotSplit, KernelwrightError, OSError) as error:
        answer = str(error).encode(errors="replace")
    except KeyboardInterrupt:
        answer = b"The compile was interrupted."
    sys.stdout.buffer.write(answer)
    sys.stdout.buffer.flush()
    os._exit(0)  # After a failure, other threads may still be waiting.


def _answer(packed: bytes, store: Store) -> bytes:
    name, _, compressed = packed.partition(b"\n")
    key = name.decode()
    if known := store.get(key):
        return known[FATBIN]
    with store.making(key):  # Of many processes that start at once, one compiles.
        if known := store.get(key):
            return known[FATBIN]
        job: Job = pickle.loads(zlib.decompressobj().decompress(compressed))
        notify(f"Compiling the kernels of {job.name}, as this is their first call.")
        with tempfile.TemporaryDirectory(dir=private_temp_folder()) as folder:
            cores = min(job.settings.cores, len(os.sched_getaffinity(0)))
            runner = Runner(job.settings._replace(folder=folder, cores=cores), job.source, {})
            runner.journal.folder.mkdir()
            fatbin = job.fatbin(runner)
        store.put(key, {FATBIN: fatbin})
        return fatbin
