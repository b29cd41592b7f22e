"""What this machine has for building and running extensions, and what is in the way."""

import dataclasses
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from kernelwright.builder.launcher_setup import machine_limits
from kernelwright.config import Config
from kernelwright.config.archs import requested_archs
from kernelwright.devices import Gpus, device_finder, find_gpus
from kernelwright.environment import Environment
from kernelwright.errors import KernelwrightError
from kernelwright.text import size_text
from kernelwright.toolchain.host import find_host_compiler, probe_compile
from kernelwright.toolchain.toolkit import arch_support, choose_toolkit, find_toolkits
from kernelwright.toolchain.torch import TorchInstall, find_torch
from kernelwright.verify.gpus import driver_for
from kernelwright.versions import Release

T = TypeVar("T")

DOCTOR_FORMAT = 1


@dataclass
class Findings:
    """What `doctor` found.

    All but `home`, `cache` and `budget` matter only to system mode and plain pip installs.
    """

    python: str = ""
    torch: str | None = None
    toolkits: list[str] = field(default_factory=list)
    chosen_toolkit: str | None = None
    chosen_because: str | None = None
    compiler: str | None = None
    probe_compile: str = "not run"
    archs: str | None = None
    driver: str | None = None
    gpus: list[str] = field(default_factory=list)
    home: str | None = None
    cache: str | None = None
    budget: str | None = None
    notes: list[str] = field(default_factory=list)
    conflicts: list[dict[str, str]] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return {"format": DOCTOR_FORMAT, **dataclasses.asdict(self)}

    def __str__(self) -> str:
        facts = dataclasses.asdict(self)
        notes, conflicts = facts.pop("notes"), facts.pop("conflicts")
        lines = []
        for name, value in facts.items():
            text = f"\n{'':16}".join(value) if isinstance(value, list) else value
            lines.append(f"{name.replace('_', ' '):16}{text or 'none'}")
        lines += ["", *notes] if notes else []
        lines += [f"\nconflict: {each['problem']}\nfix: {each['fix']}" for each in conflicts]
        return "\n".join(lines)

    def attempt(self, step: Callable[[], T]) -> T | None:
        """Return the step's result. If it fails, note a conflict and return None."""
        try:
            return step()
        except KernelwrightError as error:
            self.conflicts.append({"problem": error.message, "fix": error.advice})
            return None


def examine(env: Environment) -> Findings:
    """Look at this machine's Python, torch, toolkits, compiler and GPUs."""
    found = Findings(python=f"{sys.version.split()[0]} at {sys.executable}")
    torch = found.attempt(lambda: find_torch([Path(entry) for entry in sys.path]))
    if torch:
        found.torch = f"{torch.version} for CUDA {torch.cuda or 'none'} at {torch.root}"
    _examine_toolchain(found, torch, env)
    _examine_gpus(found, torch, find_gpus(env))
    found.home = found.attempt(lambda: str(env.home))
    found.cache = found.attempt(lambda: str(env.cache_dir)) if found.home else None
    if limits := found.attempt(lambda: machine_limits(env)):
        found.budget = f"{limits.cores} cores, {size_text(limits.memory_bytes)}"
    if not (torch and torch.cuda and found.toolkits):
        found.notes.append(
            "System mode and `pip install --no-build-isolation` need a toolkit and a CUDA build of "
            "torch. `kernelwright build` needs neither: it installs its own."
        )
    return found


def _examine_toolchain(found: Findings, torch: TorchInstall | None, env: Environment) -> None:
    sites = [Path(entry) for entry in sys.path if entry.endswith("-packages")]
    toolkits = found.attempt(lambda: find_toolkits(env, sites)) or []
    found.toolkits = [str(each) for each in toolkits]
    # Having no compiler is no conflict where nothing would use one.
    conflicts_go_to = found if toolkits or env.get("CXX") else Findings()
    host = conflicts_go_to.attempt(lambda: find_host_compiler(env))
    found.compiler = f"{host.version} at {host.ccbin}" if host else None
    choice = found.attempt(lambda: choose_toolkit(toolkits, torch)) if toolkits else None
    if choice is None:
        return
    found.chosen_toolkit, found.chosen_because = str(choice.toolkit), choice.reason
    found.notes += choice.warnings
    devices = device_finder(env)
    request = requested_archs(Config(), devices, env=env, gpus=devices, for_later_gpus=True)
    archs = found.attempt(lambda: request.resolve(arch_support(choice.toolkit, env)))
    found.archs = str(archs) if archs else None
    if host:
        before = len(found.conflicts)
        found.attempt(lambda: probe_compile(choice.toolkit, host, env))
        found.probe_compile = "passed" if len(found.conflicts) == before else "failed"


def _examine_gpus(found: Findings, torch: TorchInstall | None, gpus: Gpus) -> None:
    found.driver = str(gpus.driver) if gpus.driver else None
    found.gpus = [str(device) for device in gpus.devices]
    if gpus.why_none:
        found.notes.append(f"No GPU: {gpus.why_none}. Building needs none.")
    if gpus.driver and torch and torch.cuda and gpus.driver.cuda.major < torch.cuda.major:
        needed = driver_for(Release(torch.cuda.major, 0))
        problem = f"torch is built for CUDA {torch.cuda}, but the driver is {gpus.driver}."
        older = f"a torch for CUDA {gpus.driver.cuda.major}"
        fix = f"Install driver {needed} or newer, or {older}."
        found.conflicts.append({"problem": problem, "fix": fix})
