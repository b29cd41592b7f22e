"""Have a project's backend build its sdist, and find the files that it left out."""

from __future__ import annotations

from pathlib import Path

from kernelwright.builder.own_files import HEADER_SUFFIXES
from kernelwright.config.loading import CONFIG_NAME
from kernelwright.errors import BuildError
from kernelwright.pipeline.workspace import Workspace
from kernelwright.project.checkout.snapshot import Snapshot
from kernelwright.project.planning import Project
from kernelwright.provision.pins import LOCK_NAME
from kernelwright.wheel.source_archive import Files

_TAIL_LINES = 25


def run_backend(space: Workspace, project: Project) -> Path:
    """Build the sdist in a cell, as a setup.py may need torch, or CUDA to list its .cu files."""
    output: list[str] = []
    built = space.call_backend("sdist", project.config.config_settings, output.append)
    if built is None:
        raise BuildError(
            "\n".join(["The project's backend built no sdist:", *output[-_TAIL_LINES:]])
        )
    return built


def left_out(files: Files, project: Project, sources: Snapshot) -> Files:
    """Return the files that cells need and the sdist lacks: headers, settings and companions."""
    companions = [Path(each) for each in project.config.companions]
    found = {}
    for path in (sources.top / name for name in sources.files):
        if path.is_relative_to(project.root) and path.is_file():
            name = path.relative_to(project.root)
            if str(name) not in files and (
                name.suffix in HEADER_SUFFIXES
                or str(name) in (CONFIG_NAME, LOCK_NAME)
                or any(map(name.is_relative_to, companions))
            ):
                found[str(name)] = (path.read_bytes(), bool(path.stat().st_mode & 0o100))
    return found
