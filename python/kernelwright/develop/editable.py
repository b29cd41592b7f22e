"""Build a checkout in place for an environment, and install it there with the import hook."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kernelwright.builder.compile_commands import write_compile_commands
from kernelwright.develop.editor_commands import compile_commands
from kernelwright.develop.hooked_wheel import with_import_hook
from kernelwright.develop.last_build import LastBuild
from kernelwright.develop.request import (
    EDITABLE_FOLDER,
    Request,
    folder_for,
    lock_of,
    variables_to_keep,
    without_secrets,
)
from kernelwright.develop.script_build import in_place_workspace, remove_products, run_backend
from kernelwright.environment import Environment
from kernelwright.errors import InputError, KernelwrightError
from kernelwright.files import locked, read_json, sha256_of, write_atomically, write_json
from kernelwright.install.packages import install_wheel
from kernelwright.install.settings import with_needed_settings
from kernelwright.install.target import TargetEnvironment, cell_for, find_target
from kernelwright.launcher.cache.maintenance import prune_if_due
from kernelwright.pipeline.tools import tools_for_target
from kernelwright.pipeline.workspace import Workspace
from kernelwright.project.declared import build_requirements
from kernelwright.reporting import reporting_to, say, to_nowhere, write_line

#: Holds the hash of the wheel that was last installed.
_INSTALLED_NAME = "installed.json"


def install_editable(
    source: Path,
    target: TargetEnvironment,
    archs: str | None,
    settings: Mapping[str, Any],
    env: Environment,
    *,
    system: bool,
    debug: bool,
) -> None:
    """Install the checkout in `source`, so that an import after an edit rebuilds it."""
    if not source.is_dir():
        raise InputError(f"{source} is not a folder.", "Only a checkout can be installed with -e.")
    project = with_needed_settings(source.resolve(), settings, target.torch.release, env)
    cell = cell_for(target, project, archs, env, system=system)
    request = Request(
        project=str(project.root),
        python=str(target.python),
        archs=str(cell.archs),
        system=system,
        debug=debug,
        settings=dict(settings),
        variables=variables_to_keep(env),
    )
    folder = folder_for(project.root, target.prefix, env)
    with locked(lock_of(folder)):
        EDITABLE_FOLDER.claim(folder)
        folder.chmod(0o700)
        request.write(folder)
        write_json(folder / _INSTALLED_NAME, None)
        say(f"Building in {project.root}" + (f" for {cell.archs}" if cell.archs else ""))
        build_with_script(request, folder, request.environment(env)).stamp_if_unchanged(folder)


def build_with_script(request: Request, folder: Path, env: Environment) -> LastBuild:
    """Run the project's own build, install its wheel if that differs, and return the record."""
    root = Path(request.project)
    target = _without_checkout(find_target(Path(request.python), env), root)
    with reporting_to(to_nowhere):  # These choices were shown when the project was installed.
        project = with_needed_settings(root, request.settings, target.torch.release, env)
        cell = cell_for(target, project, request.archs, env, system=request.system)
    config = project.config
    tools = tools_for_target(target, cell, build_requirements(root, config), env)

    last = LastBuild.read(folder)
    LastBuild([]).write(folder)
    remove_products(last)
    space = in_place_workspace(folder, root, cell, config, tools, env, debug=request.debug)
    log_file = folder / "build.log"
    try:
        with log_file.open("w", buffering=1, encoding="utf-8", errors="replace") as log:
            result, record = run_backend(space, tools, config, lambda line: write_line(line, log))
    finally:
        space.journal.start()  # It holds the variables, and those may hold passwords.
    if isinstance(result, KernelwrightError):
        record.write(folder)
        raise type(result)(
            result.message, f"{result.advice}\nFull log: {log_file}".strip(), code=result.code
        )

    _write_for_editors(record, space, folder)
    wheel = with_import_hook(result, record.binaries, folder, env)
    if read_json(folder / _INSTALLED_NAME) != sha256_of(wheel):
        install_wheel(wheel, target, env)
        write_json(folder / _INSTALLED_NAME, sha256_of(wheel))
    record = record._replace(variables=without_secrets(space.variables))
    record.write(folder)
    prune_if_due(env)
    return record


def _write_for_editors(record: LastBuild, space: Workspace, folder: Path) -> None:
    text = compile_commands(record.commands, space.settings, space.variables)
    if not write_compile_commands(space.project, text):
        write_atomically(folder / "compile_commands.json", text)
        say(f"For ours, start clangd with --compile-commands-dir={folder}")


def _without_checkout(target: TargetEnvironment, project: Path) -> TargetEnvironment:
    """Return the target as it was before this install put the checkout on its import path."""
    import_dirs = [
        each
        for each in target.import_dirs
        if not each.is_relative_to(project) or each.name == "site-packages"
    ]
    return dataclasses.replace(target, import_dirs=tuple(import_dirs))
