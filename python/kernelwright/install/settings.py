"""The settings with which someone else's project is built, where it has none that say otherwise."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kernelwright.config.loading import merged, settings_table
from kernelwright.config.model import OutsideSettings
from kernelwright.environment import Environment
from kernelwright.project.needed_settings import needed_settings
from kernelwright.project.planning import Project
from kernelwright.reporting import say
from kernelwright.versions import Release


def with_needed_settings(
    folder: Path, given: Mapping[str, Any], torch: Release | None, env: Environment
) -> Project:
    """Read a project with the `given` settings, and with those that `init` would write for it.

    What the project, the user's settings or the user's variables say already is left as it is.
    """
    project = Project.at(folder, OutsideSettings.of(folder, given))
    present = merged(settings_table(project.root)[0], given)
    added: dict[str, Any] = {}
    for setting in needed_settings(project.root, project.config, torch):
        if setting.key == "env":
            taken = {*project.config.env, *env.variables}
            unset = {name: value for name, value in setting.value.items() if name not in taken}
            setting = setting._replace(value=unset)
        elif setting.key in present:
            continue
        if setting.value:
            added[setting.key] = setting.value
            say(f"{setting.reason} Using: {setting.as_toml()}")
    return Project.at(folder, OutsideSettings.of(folder, merged(added, given)))
