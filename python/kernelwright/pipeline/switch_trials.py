"""Find a setup.py's switches by running it, and seeing which of them make extensions appear."""

import re
import shlex
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kernelwright import process
from kernelwright.files import read_json, write_json
from kernelwright.pipeline.workspace import Workspace
from kernelwright.project.needed_settings import Setting
from kernelwright.project.setup_script import SetupScript, read_setup_script
from kernelwright.reporting import say
from kernelwright.text import some_of

_START = "from kernelwright.pipeline.hook.script_trials import main; main()"
_OPTION = re.compile(r"--[A-Za-z][\w-]*")
_HOLDS_A_VALUE = re.compile(r"(?:^|_)(?:HOME|PATH|DIR|ROOT|PREFIX|LIST|VERSION|FLAGS|ENV|JOBS)$")
_TURNS_OFF = re.compile(r"(?:^|_)(?:NO|SKIP|DISABLE|WITHOUT|CPU_ONLY|ONLY_CPU)(?:_|$)")
_ON_WORDS = ("true", "on", "yes", "y", "cuda", "gpu")
_OFF_WORDS = ("false", "off", "no")
_MOST_TRIALS = 300
_MOST_SHOWN = 12


class Switch(NamedTuple):
    """A variable with its value, or an option of setup.py, and what it adds to the build."""

    name: str
    #: None for an option.
    value: str | None
    extensions: frozenset[str] = frozenset()
    cuda_sources: frozenset[str] = frozenset()

    def __str__(self) -> str:
        return self.name if self.value is None else f"{self.name}={self.value}"

    @property
    def summary(self) -> str:
        count = len(self.cuda_sources)
        sources = f" ({count} CUDA source{'s' * (count > 1)})" if count else ""
        return some_of(self.extensions) + sources

    @property
    def option(self) -> str:
        """The switch as it is given to kernelwright."""
        key = "config-settings.--build-option=" if self.value is None else "env."
        return f"--set {shlex.quote(f'{key}{self}')}"

    def setting(self, reason: str) -> Setting:
        if self.value is None:
            return Setting("config-settings", {"--build-option": self.name}, reason)
        return Setting("env", {self.name: self.value}, reason)


def try_switches(unset: Sequence[str], space: Workspace) -> list[Switch]:
    """Return the switches that add to the build, those with the most kernels first.

    `unset` are the variables that the script looked for in vain. Nothing is compiled.
    """
    script = read_setup_script(space.project / "setup.py")
    candidates = list(_candidates(unset, script))[:_MOST_TRIALS] if script.nodes else []
    if not candidates:
        return []
    say(f"No kernels were built, so setup.py is tried with {len(candidates)} possible switches")
    folder = space.folder / "trials"
    write_json(folder / "plan.json", [["", None], *(each[:2] for each in candidates)])
    command = [str(space.python), "-c", _START, str(folder), str(space.settings.cores)]
    process.capture(command, env=space.variables, cwd=space.project, check=False)

    plain = read_json(folder / "0.json") or {}
    found: dict[str, Switch] = {}
    for number, candidate in enumerate(candidates, 1):
        declared = read_json(folder / f"{number}.json") or {}
        added = {name: set(declared[name]) - set(plain.get(name, ())) for name in declared}
        extensions = frozenset(name for name in added if added[name] or name not in plain)
        sources = {each for name in extensions for each in added[name] if each.endswith(".cu")}
        if extensions:
            switch = candidate._replace(extensions=extensions, cuda_sources=frozenset(sources))
            found.setdefault(candidate.name, switch)
    return sorted(found.values(), key=lambda it: (-len(it.cuda_sources), -len(it.extensions)))


def _candidates(unset: Sequence[str], script: SetupScript) -> Iterator[Switch]:
    texts = list(dict.fromkeys(script.texts))
    for name in unset:
        if not _HOLDS_A_VALUE.search(name):
            digit, words = ("0", _OFF_WORDS) if _TURNS_OFF.search(name) else ("1", _ON_WORDS)
            values = [digit, *(text for text in texts if text.lower() in words)]
            yield from (Switch(name, value) for value in values)
    yield from (Switch(text, None) for text in texts if _OPTION.fullmatch(text))


def gate_among(switches: Sequence[Switch]) -> Switch | None:
    """Return the switch that brings every kernel, if exactly one does."""
    kernels = frozenset().union(*(each.cuda_sources for each in switches))
    gates = [each for each in switches if each.cuda_sources == kernels]
    # An extension that CMake builds lists no sources, so a lone switch is taken on trust.
    return gates[0] if len(gates) == 1 else None


def ranking(switches: Sequence[Switch]) -> str:
    """Return a line for each switch. Those that add the same share one."""
    alike: dict[object, list[Switch]] = {}
    for each in switches:
        alike.setdefault((each.extensions, each.cuda_sources), []).append(each)
    lines = []
    for first, *others in list(alike.values())[:_MOST_SHOWN]:
        also = f", as does {', '.join(map(str, others))}" if others else ""
        lines.append(f"  {first.option}    adds {first.summary}{also}")
    if rest := list(alike.values())[_MOST_SHOWN:]:
        lines.append(f"  Each of these adds no more: {', '.join(str(each[0]) for each in rest)}")
    return "\n".join(lines)
