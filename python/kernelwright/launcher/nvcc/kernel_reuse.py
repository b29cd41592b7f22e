"""Compile a source's kernels once, however the host code and the headers around them change.

The compiler itself says whether the kernels are the same. With -lto, cicc stops before its costly
passes and writes the device code as IR. That IR is the key under which the PTX is kept.

Getting the key costs a run of cicc's front end, which a source's first compile never pays. It notes
under its "family" whether it was cheap or costly, and a costly one leaves its text and its result.
The next version of that source then finds both keys. PTX is always made from the real text, so the
choice never shows in the result.
"""

from __future__ import annotations

import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from kernelwright.files import digest
from kernelwright.launcher.cache.store import Entry
from kernelwright.launcher.events import Unshared
from kernelwright.launcher.gcc.preprocess import Preprocessor, multiline_raw_strings
from kernelwright.launcher.nvcc import key_text
from kernelwright.launcher.nvcc.nvcc_tools import IR, MODULE_ID, PTX, STUB, TEXT
from kernelwright.launcher.shares.modules import tidied
from kernelwright.launcher.shares.race import as_whole, compile_kernels
from kernelwright.launcher.steps import MESSAGES, Runner, Step, StepFailed

#: These options only steer the front end, so whatever they change shows in the IR.
_FRONT_END_OPTION = re.compile(r"--c\+\+\d+$|--diag_|--no_warnings")
#: With these, source positions are part of the device code.
_RECORDS_POSITIONS = ("-generate-line-info", "-g", "--debug_mode")

_KEY_STEP = "kernel key"

_NAMED_FILE = re.compile(r'(?<![\w.])/[^\s():",]+')
#: What two reports of one warning have in common, wherever the code stood.
_WARNING_TEXT = re.compile(r"(?:warning|remark)(?: #[\w-]+)?: .*", re.IGNORECASE)


class Kernels(NamedTuple):
    ptx: bytes
    stub: bytes
    messages: str
    #: Stores the PTX for later compiles. It may run beside the steps that follow.
    remember: Callable[[], None] = lambda: None


class KernelReuse:
    """Serves one cicc step, and runs it only if its kernels were never compiled."""

    def __init__(
        self,
        step: Step,
        host_has_debug_info: bool,
        preprocessor: Preprocessor,
        runner: Runner,
        on_early_stub: Callable[[bytes], None] = lambda stub: None,
    ) -> None:
        """`on_early_stub` is given the likely stubs, if those are known before the PTX is."""
        self._on_early_stub = on_early_stub
        self._step, self._preprocessor, self._runner = step, preprocessor, runner
        self._host_has_debug_info = host_has_debug_info
        self._has_line_info = any(word in _RECORDS_POSITIONS for word in step.arguments)
        self._keeps_positions = (
            self._has_line_info
            or host_has_debug_info
            or any(multiline_raw_strings(step.inputs[TEXT]))
        )
        self._dialect = key_text.Dialect(b"" if self._keeps_positions else step.inputs[TEXT])
        options = [word for word in step.arguments if not _FRONT_END_OPTION.match(word)]
        #: Equal for all versions of this source on this toolkit and arch.
        self._family = digest("kernels", step.identity, *options)

    @contextlib.contextmanager
    def kernels(self) -> Iterator[Kernels]:
        """Yield the PTX and the stubs. Meanwhile, other cells that need them wait."""
        runner = self._runner
        if runner.store.has(self._step.key):
            yield self._as_kernels(runner.cached(self._step))
            return
        with runner.store.making(digest(self._family, self._step.inputs[MODULE_ID])):
            history = runner.recall(self._family)
            if history is None:
                yield self._compile(None)
                return
        key = self._key_and_warnings(history) if "costly" in history else None
        if key is None:
            yield self._compile(None)
            return
        with runner.store.making(key.name):
            kernels = self._reuse(key)
            if kernels is None:
                self._explain_miss(history)
                yield self._compile(key)
                return
        yield kernels

    def _compile(self, key: _Key | None) -> Kernels:
        def on_early_stub(stub: bytes) -> None:
            self._on_early_stub(self._stub_of({STUB: stub}))

        made = compile_kernels(self._step, self._runner, on_early_stub)
        return self._as_kernels(made)._replace(remember=lambda: self._remember(made, key))

    def _remember(self, made: Entry, key: _Key | None) -> None:
        runner, step = self._runner, self._step
        if len(made[PTX]) < len(step.inputs[TEXT]) * runner.settings.front_end_share:
            runner.store.put(self._family, {"cheap": b""})
            return
        history = {"costly": self._own_code.encode()}
        if made[MESSAGES] and not self._keeps_positions:
            history["warns"] = b""
        if key:
            self._keep(made, key)
        else:
            how = json.dumps([step.arguments, self._host_has_debug_info, self._own_code])
            history["unkeyed"] = digest("unkeyed", step.key).encode()
            runner.keep(history["unkeyed"].decode(), {**made, **step.inputs, "how": how.encode()})
        runner.keep(self._family, history)

    def _keep(self, made: Entry, key: _Key) -> None:
        if self._stands_for(key, made):
            name = key.own_name if self._dialect.shows_in(made[PTX]) else key.name
            self._runner.keep(name, {PTX: made[PTX], MESSAGES: made[MESSAGES]})
            self._keep_messages(key, made[MESSAGES])

    def _key_earlier_result(self, history: Entry) -> None:
        """Find the key of the compile that did without one, and keep its PTX under that."""
        runner, name = self._runner, history["unkeyed"].decode()
        with runner.store.making(name):
            if runner.store.has(digest("keyed", name)) or not (made := runner.recall(name)):
                return
            arguments, host_has_debug_info, own_code = json.loads(made["how"])
            inputs = {each: made[each] for each in self._step.inputs}
            step = self._step._replace(arguments=arguments, inputs=inputs)
            earlier = KernelReuse(step, host_has_debug_info, self._preprocessor, runner)
            earlier._own_code = own_code
            if key := earlier._key():
                earlier._keep(made, key)
            runner.store.put(digest("keyed", name), {"done": b""})

    def _stands_for(self, key: _Key, made: Entry) -> bool:
        """Whether nothing that the key's text leaves out shows in the real text's result."""
        if not self._keeps_positions and key_text.has_numbered_names(made[PTX]):
            return False
        return key_text.neutral_stub(key.made[STUB]) == key_text.neutral_stub(made[STUB])

    def _key_and_warnings(self, history: Entry) -> _Key | None:
        """The key. After an edit the warnings have new lines, which an idle core can find too."""
        is_edited = history["costly"].decode() != self._own_code
        idle = self._runner.idle_cores(_KEY_STEP, self._step.input_bytes)
        with ThreadPoolExecutor(3) as pool:
            key = pool.submit(self._key)
            earlier = "unkeyed" in history and pool.submit(self._key_earlier_result, history)
            if "warns" in history and is_edited and idle > 1 + bool(earlier):
                pool.submit(self._ir_of, self._step.inputs[TEXT])  # The cache keeps the result.
            if earlier:
                earlier.result()
            return key.result()

    def _reuse(self, key: _Key) -> Kernels | None:
        """The stored PTX for this key, with the stubs and warnings of the present text."""
        known = self._runner.recall(key.name) or self._runner.recall(key.own_name)
        if known is None:
            return None
        messages = self._front_end_messages(key)
        if messages is None or not _warnings(known[MESSAGES]) <= _warnings(messages):
            return None  # A later pass has something to say, and only a full run shows where.
        self._runner.record_reuse(self._step)
        return self._as_kernels({PTX: known[PTX], STUB: key.made[STUB], MESSAGES: messages})

    def _as_kernels(self, made: Entry) -> Kernels:
        ptx = tidied(made[PTX])  # So it is the same whether or not it was joined.
        return Kernels(ptx, self._stub_of(made), made[MESSAGES].decode(errors="replace"))

    def _stub_of(self, made: Entry) -> bytes:
        """The stubs, which must be the same from the real text, a share's and the key's."""
        if self._keeps_positions:
            return key_text.with_fixed_handle(made[STUB])
        return key_text.neutral_stub(made[STUB])

    def _key(self) -> _Key | None:
        """Ask cicc for the key. If that fails, the real compile will say what is wrong."""
        text = self._step.inputs[TEXT]
        if not self._keeps_positions:
            text = self._dialect.hidden_in(text)
            text = key_text.without_positions(text, self._preprocessor.is_system)
        made = self._ir_of(text)
        if made is None:
            return None
        name = digest("ptx", self._family, made[IR])
        restored = {part: self._dialect.restored_in(made[part]) for part in (STUB, MESSAGES)}
        return _Key(name, digest(name, self._dialect.name), restored)

    def _ir_of(self, text: bytes) -> Entry | None:
        arguments = [IR if word == PTX else word for word in self._step.arguments]
        whole = as_whole(self._step._replace(inputs={**self._step.inputs, TEXT: text}))
        step = whole._replace(name=_KEY_STEP, arguments=[*arguments, "-lto"], outputs=[IR, STUB])
        try:
            return self._runner.cached(step)
        except StepFailed:
            return None

    def _front_end_messages(self, key: _Key) -> bytes | None:
        """The warnings about the real text. Those about the key's text have other lines."""
        if self._keeps_positions or not key.made[MESSAGES]:
            return key.made[MESSAGES]
        if known := self._runner.store.get(self._messages_key(key)):
            return known[MESSAGES]
        made = self._ir_of(self._step.inputs[TEXT])
        if made is None:
            return None
        self._keep_messages(key, made[MESSAGES])
        return made[MESSAGES]

    def _keep_messages(self, key: _Key, messages: bytes) -> None:
        """Store warnings for use under other headers, if they only name the user's files."""
        if not messages or _warnings(messages) != _warnings(key.made[MESSAGES]):
            return
        named = _NAMED_FILE.findall(messages.decode(errors="replace"))
        if not any(map(self._preprocessor.is_foreign, named)):
            self._runner.store.put(self._messages_key(key), {MESSAGES: messages})

    def _messages_key(self, key: _Key) -> str:
        return digest("warnings", key.made[MESSAGES], self._own_code)

    @functools.cached_property
    def _own_code(self) -> str:
        """A digest of the user's files that this compile read."""
        return self._preprocessor.own_files_digest(self._step.inputs[TEXT])

    def _explain_miss(self, history: Entry) -> None:
        """Note a miss for which only the headers' line numbers can be to blame."""
        if self._has_line_info and history["costly"].decode() == self._own_code:
            self._runner.journal.add(Unshared(self._runner.source))


class _Key(NamedTuple):
    #: Where the PTX is kept.
    name: str
    #: Where it is kept instead if it serves this C++ standard alone.
    own_name: str
    #: The stub and the messages.
    made: Entry


def _warnings(messages: bytes) -> set[str]:
    found = _WARNING_TEXT.findall(messages.decode(errors="replace"))
    return {re.sub(r" ?\(?(?:declared )?at line \d+[^)]*\)?", "", each) for each in found}
