"""Write the noxfile and the settings that a project needs. No existing file is touched."""

from __future__ import annotations

import json
from pathlib import Path

from kernelwright.adopt.origin import own_requirement
from kernelwright.arch.lists import builtin_sets
from kernelwright.config.loading import CONFIG_NAME, has_settings
from kernelwright.environment import Environment
from kernelwright.matrix.torch_builds import recent_torches
from kernelwright.project.checkout.submodules import submodule_notes
from kernelwright.project.needed_settings import needed_settings
from kernelwright.project.own_torch import own_torch_range
from kernelwright.project.planning import Project, outside_own_range
from kernelwright.reporting import say
from kernelwright.versions import running_python

_REGISTER = "import kernelwright.sessions\n\nkernelwright.sessions.register()\n"


def adopt(folder: Path) -> None:
    """Write the settings and the noxfile, each unless the project has one."""
    project = Project.at(folder)
    noxfile = project.root / "noxfile.py"
    script = (
        f'# /// script\n# dependencies = ["nox", {_quoted(own_requirement())}]\n# ///\n{_REGISTER}'
    )
    if has_settings(project.root):
        say("Kept the project's settings.")
    else:
        create(project.root / CONFIG_NAME, _settings(project))
    if not create(noxfile, script) and b"kernelwright" not in noxfile.read_bytes():
        say(f"Add this to it:\n\n{script}")
    for note in outside_own_range(Project.at(folder), Environment.current()):
        say(note)
    for note in submodule_notes(project.root):
        say(note)
    say("Next: `kernelwright plan` lists the cells, and `nox -s build` builds them.")


def create(path: Path, text: str) -> bool:
    """Write a file unless it exists, and return whether it was written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        say(f"Kept {path}.")
        return False
    say(f"Wrote {path}.")
    return True


def _settings(project: Project) -> str:
    lines = [
        f'python = ["{running_python()}"]',
        f'torch = "{recent_torches(own_torch_range(project.root))}"',
        *_for_habits(project),
        "",
        "[archs]",
        f'default = "{builtin_sets()["default"]}"',
    ]
    return "\n".join(lines) + "\n"


def _for_habits(project: Project) -> list[str]:
    """Return the lines of settings that this project calls for, with their comments."""
    lines = []
    for setting in needed_settings(project.root, project.config):
        lines += ["", f"# {setting.reason}", setting.as_toml()]
    return lines


def _quoted(text: str) -> str:
    """Quote `text` for TOML, whose strings include JSON's."""
    return json.dumps(text, ensure_ascii=False)
