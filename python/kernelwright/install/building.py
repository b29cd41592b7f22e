"""Build and verify one wheel for a user's own environment."""

from __future__ import annotations

from dataclasses import dataclass, field

from kernelwright.cell import Cell
from kernelwright.environment import Environment
from kernelwright.files import digest
from kernelwright.install.target import TargetEnvironment
from kernelwright.install.tools import tools_for_target
from kernelwright.pipeline.dist import Dist
from kernelwright.pipeline.run import Run
from kernelwright.pipeline.tools import Tools
from kernelwright.project.companions import project_of
from kernelwright.project.declared import build_requirements


@dataclass(frozen=True)
class TargetRun(Run):
    """A run whose cell is built against the torch of `target`."""

    target: TargetEnvironment = field(kw_only=True)

    def tools(self, cell: Cell, *, to_build: bool = False) -> Tools:
        project = project_of(cell, self.project)
        requirements = build_requirements(project.root, project.config)
        return tools_for_target(self.target, cell, requirements, self.env)


def dist_for(name: str, target: TargetEnvironment, env: Environment) -> Dist:
    """Return the folder that keeps the wheel and the log of one project for one environment."""
    return Dist(env.home / "installs" / f"{name}-{digest(str(target.prefix))[:10]}")
