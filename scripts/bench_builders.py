"""Run one build with kernelwright or with a peer, and measure it.

The peers only call the project's build backend. Ours also repairs, verifies and loads each wheel.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from kernelwright import process
from kernelwright.cell import Cell
from kernelwright.environment import Environment
from kernelwright.files import write_atomically, write_json
from kernelwright.launcher.settings import Settings
from kernelwright.pipeline.dist import Dist
from kernelwright.pipeline.run import Run
from kernelwright.pipeline.tools import Tools
from kernelwright.project.declared import build_system
from kernelwright.project.planning import Project
from kernelwright.text import size_text
from kernelwright.toolchain.view import toolkit_view

SAMPLE_SECONDS = 0.25
CALL_BACKEND = """
import os, sys, pyproject_hooks
_, python, backend, *backend_path = sys.argv
os.makedirs("dist", exist_ok=True)
hooks = pyproject_hooks.BuildBackendHookCaller(".", backend, backend_path, None, python)
hooks.build_wheel("dist")
"""


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    #: Of all processes together.
    peak_bytes: int

    def __str__(self) -> str:
        return f"{self.seconds:.1f} s, {self.cpu_seconds:.0f} s CPU, {size_text(self.peak_bytes)}"

    @classmethod
    def total(cls, costs: Sequence[Cost]) -> Cost:
        seconds, cpu_seconds, peaks = zip(*costs, strict=True)
        return cls(sum(seconds), sum(cpu_seconds), max(peaks))


class Builder:
    """One copy of a project, which is built again and again with a cache that starts empty."""

    def __init__(self, project: Path, scratch: Path, env: Environment) -> None:
        self.folder, self.env = Path(tempfile.mkdtemp(dir=scratch)), env
        self.root = self.folder / project.name
        leftovers = shutil.ignore_patterns("build", "dist", ".nox", ".venv")
        shutil.copytree(project, self.root, symlinks=True, ignore=leftovers)

    def build(self, cells: Sequence[Cell]) -> Cost:
        raise NotImplementedError

    def tools(self, cell: Cell) -> Tools:
        """Installs them if need be, which is not timed."""
        return Run(Project.at(self.root), Dist(self.folder), self.env).tools(cell)


class Ours(Builder):
    def __init__(
        self, project: Path, scratch: Path, env: Environment, options: Sequence[str]
    ) -> None:
        super().__init__(project, scratch, env)
        self._options, self.cache = options, self.folder / "cache"

    def build(self, cells: Sequence[Cell]) -> Cost:
        for cell in cells:
            self.tools(cell)
        command = [sys.executable, "-m", "kernelwright", "build", "--report", *self._options]
        command += [f"--cell={cell.id}" for cell in cells]
        variables = {**self.env.variables, "KERNELWRIGHT_CACHE_DIR": str(self.cache)}
        return measure(command, self.root, variables)


class Stock(Builder):
    """torch's own builder. Every cell is built in the same folder, which suits sccache best."""

    _last_cell: Cell | None = None

    def build(self, cells: Sequence[Cell]) -> Cost:
        costs = []
        for cell in cells:
            if cell != self._last_cell:  # After an edit, ninja may keep its other objects.
                shutil.rmtree(self.root / "build", ignore_errors=True)
            self._last_cell, tools = cell, self.tools(cell)
            _, backend, backend_path = build_system(self.root)
            python = str(tools.python.python)
            command = [sys.executable, "-c", CALL_BACKEND, python, backend, *backend_path]
            with self.compilers(cell, tools, []) as variables:
                costs.append(measure(command, self.root, variables))
        return Cost.total(costs)

    @contextlib.contextmanager
    def compilers(self, cell: Cell, tools: Tools, wrapper: list[str]) -> Iterator[dict[str, str]]:
        (toolkit, host, _), config = tools.toolchain, Project.at(self.root).config
        view = toolkit_view(toolkit, tools.python.site_dirs, self.folder / f"cuda-{cell.cuda}")
        settings = Settings("", [], [], "", [], "", "", 1, 1, {}, [])._replace(
            archs=str(cell.archs),
            arch_flags=config.arch_flags,
            cxx_std=config.cxx_std,
            drop_flags=list(config.drop_flags),
        )
        write_json(self.folder / "settings.json", settings._asdict())
        shim = [sys.executable, str(Path(__file__).with_name("bench_nvcc.py"))]
        nvcc = [*shim, str(self.folder / "settings.json"), *wrapper, str(toolkit.nvcc), "--"]
        write_script(view.root / "bin/nvcc", nvcc)
        write_script(self.folder / "g++", [*wrapper, str(host.ccbin)])
        path = [tools.python.python.parent, host.bin_dir, self.env.get("PATH")]
        yield {
            **self.env.variables,
            **config.env,
            "CUDA_HOME": str(view.root),
            "CC": host.cc[0],
            "CXX": str(self.folder / "g++"),
            "PATH": os.pathsep.join(str(each) for each in path if each),
            "TORCH_CUDA_ARCH_LIST": str(cell.archs),
            "TORCH_NO_COMPILER_WRAPPER": "1",
        }


class Sccache(Stock):
    @contextlib.contextmanager
    def compilers(self, cell: Cell, tools: Tools, wrapper: list[str]) -> Iterator[dict[str, str]]:
        program = str(Path(sys.executable).with_name("sccache"))
        with super().compilers(cell, tools, [program]) as variables:
            variables["SCCACHE_DIR"] = str(self.folder / "sccache")
            variables["SCCACHE_SERVER_PORT"] = str(free_port())
            # As our child, so that its compilers' time and memory are counted.
            serving = {**variables, "SCCACHE_START_SERVER": "1", "SCCACHE_NO_DAEMON": "1"}
            with subprocess.Popen([program], env=serving | {"SCCACHE_IDLE_TIMEOUT": "0"}) as server:
                try:
                    yield variables
                finally:
                    server.terminate()


def write_script(path: Path, command: Sequence[str]) -> None:
    write_atomically(path, f'#!/bin/sh\nexec {process.show(command)} "$@"\n', executable=True)


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def measure(command: Sequence[str], root: Path, variables: Mapping[str, str]) -> Cost:
    log, peak = root.parent / "log", 0
    started, cpu_before = time.monotonic(), cpu_of_children()
    with (
        log.open("a") as file,
        subprocess.Popen(command, cwd=root, env=variables, stdout=file, stderr=file) as child,
    ):
        while child.poll() is None:
            peak = max(peak, memory_of_children())
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(SAMPLE_SECONDS)
    if child.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{log.read_text()[-5000:]}")
    return Cost(time.monotonic() - started, cpu_of_children() - cpu_before, peak)


def cpu_of_children() -> float:
    """Of those that have ended, and of a server that still runs."""
    this = psutil.Process()
    ended = this.cpu_times().children_user + this.cpu_times().children_system
    return ended + sum(sum(child.cpu_times()[:4]) for child in this.children())


def memory_of_children() -> int:
    total = 0
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            total += child.memory_info().rss
    return total
