"""Run a project's own build in its checkout, and record what the result depends on."""

from __future__ import annotations

import dataclasses
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from kernelwright.builder.own_files import files_under
from kernelwright.cell import Cell
from kernelwright.config import Config
from kernelwright.config.loading import CONFIG_NAME
from kernelwright.config.switches import Switches
from kernelwright.develop.commands import Command, commands_in
from kernelwright.develop.last_build import LastBuild
from kernelwright.develop.sightings import Sighting, is_by_product, look_at
from kernelwright.environment import Environment
from kernelwright.errors import BuildError, KernelwrightError
from kernelwright.files import digest, is_plain, private_temp_folder, sha256_of, write_atomically
from kernelwright.launcher.events import Invocation, ScriptReads, Untracked
from kernelwright.launcher.settings import CELL_VARIABLE
from kernelwright.launcher.shims import write_shims
from kernelwright.ownership import CELL_FOLDER, remove_recognised
from kernelwright.pipeline.compiling import require_success
from kernelwright.pipeline.tools import Tools
from kernelwright.pipeline.workspace import Workspace, prepare_workspace

_WATCH_SCRIPT = "\nfrom kernelwright.develop import script_watch\n\nscript_watch.install()\n"
_BUILD_FILES = ("setup.py", "setup.cfg", "pyproject.toml", CONFIG_NAME)
_SHARED_LIBRARY = re.compile(r".+\.so(\.\d+)*")


def in_place_workspace(
    folder: Path,
    project: Path,
    cell: Cell,
    config: Config,
    tools: Tools,
    env: Environment,
    *,
    debug: bool,
) -> Workspace:
    """Set up a cell that builds in the checkout itself. Its files stay after the build."""
    work = folder / "work"
    if not is_plain(work):
        work = private_temp_folder() / "editable" / digest(str(folder))[:16]
    CELL_FOLDER.renew(work)
    env = Switches(env, config.env_prefix).with_max_jobs()
    space = prepare_workspace(work, project, project, cell, config, tools, env)
    # No repair follows, so the binaries find their libraries where the link did.
    library_dirs = [tools.torch.library_dir, *space.view.library_dirs]
    run_paths = [word for each in library_dirs for word in ("-Xlinker", f"-rpath={each}")]
    settings = space.settings._replace(
        portable=False,
        real_paths=True,
        records_links=False,
        records_invocations=True,
        line_info=debug,
        debug_info=False,
        link_flags=[*space.settings.link_flags, *run_paths],
    )
    write_shims(settings)
    site_customize = Path(settings.folder, "python/sitecustomize.py")
    write_atomically(site_customize, site_customize.read_text() + _WATCH_SCRIPT)
    return dataclasses.replace(space, settings=settings)


def remove_products(last: LastBuild) -> None:
    """Delete what the last build made, so that the next one has to run every command.

    A command that make or ninja skipped would be missing from the record, and a binary that is no
    longer declared would go on being imported. The cache makes up for the work.
    """
    made = {command.output: command.files[command.output] for command in last.commands}
    for path, sighting in {**made, **last.binaries}.items():
        if look_at(path) == sighting:
            remove_recognised(Path(path), Path.is_file)


def run_backend(
    space: Workspace, tools: Tools, config: Config, on_line: Callable[[str], object]
) -> tuple[Path | KernelwrightError, LastBuild]:
    """Have the backend build an editable wheel. Returns that or the error, and the record."""
    journal, output = space.journal, []

    def keep_line(line: str) -> None:
        output.append(line)
        on_line(line)

    before = _libraries_in(space.project)
    build_files = [str(space.project / name) for name in _BUILD_FILES]
    script_inputs = {path: look_at(path) for path in (*build_files, *_tool_files(space, tools))}
    result: Path | KernelwrightError
    try:
        built = space.call_backend("editable", config.config_settings, keep_line)
        result = _require_compiled(built, output, space)
    except KernelwrightError as error:
        result = error
    is_followed = not journal.events(Untracked)
    for event in journal.events(ScriptReads):
        # An answer to "does it exist?" says less than any other sighting.
        for path, sighting in event.sightings.items():
            if isinstance(script_inputs.get(path, False), bool):
                script_inputs[path] = sighting
    commands = commands_in(journal, space.variables)
    if isinstance(result, KernelwrightError):
        return result, LastBuild(commands)

    after = _libraries_in(space.project)
    binaries = {path: now for path, now in after.items() if now != before.get(path)}
    if not (is_followed and all(command.knows_inputs for command in commands)):
        script_inputs = _other_files_of(space.project) | script_inputs
    record = LastBuild(
        commands,
        succeeded=True,
        script_inputs=_without_own_doing(script_inputs, commands, binaries),
        binaries=binaries,
        origins=_origins(binaries, commands) if is_followed else {},
        installed=[f"{each}/" for each in _installed_folders(space)],
    )
    return result, record


def _require_compiled(built: Path | None, output: list[str], space: Workspace) -> Path:
    """Return the wheel. Raise the cause if the build failed, or compiled nothing."""

    def is_own(source: str) -> bool:
        return source.startswith(f"{space.project}/") and os.path.exists(source)

    wheel = require_success(built, output, is_own, space)
    if not space.journal.events(Invocation):
        raise BuildError(
            "The project's build compiled nothing, so there is nothing to keep up to date.",
            "If it downloads a prebuilt wheel or skips its extensions, set its switch under `env`. "
            "If it reused the files of another build, remove its build folder.",
        )
    return wheel


def _tool_files(space: Workspace, tools: Tools) -> list[str]:
    """Return the files that change along with torch, the compilers or the shims."""
    programs = (space.settings.nvcc, space.settings.ccbin, tools.python.python)
    files = (tools.torch.root / "version.py", space.variables[CELL_VARIABLE], *programs)
    return [str(each) for each in files if each]


def _installed_folders(space: Workspace) -> list[str]:
    roots = space.settings.roots
    return [roots[name] for name in roots.keys() - {"project", "parent", "work"}]


def _libraries_in(project: Path) -> dict[str, Sighting]:
    libraries = (each for each in files_under(project) if _SHARED_LIBRARY.fullmatch(each.name))
    return {str(each): look_at(str(each)) for each in libraries if not each.is_symlink()}


def _other_files_of(project: Path) -> dict[str, Sighting]:
    """Return the project's files and folders but for Python modules.

    They stand in for the inputs of a program such as make or CMake, which are not known.
    """
    files = [each for each in files_under(project) if each.suffix != ".py"]
    files = [each for each in files if not any(map(is_by_product, each.relative_to(project).parts))]
    paths = {*files, *(file.parent for file in files)}
    return {str(path): look_at(str(path)) for path in paths}


def _without_own_doing(
    script_inputs: dict[str, Sighting], commands: list[Command], binaries: Iterable[str]
) -> dict[str, Sighting]:
    """Leave out what the build looked at and then made, which would never seem up to date."""
    products = {*binaries, *(command.output for command in commands)}
    return {
        path: sighting
        for path, sighting in script_inputs.items()
        if path not in products and not (sighting is False and os.path.exists(path))
    }


def _origins(binaries: Iterable[str], commands: list[Command]) -> dict[str, str]:
    """Return the link of which each binary is a copy, or nothing unless that is known for all."""
    if not all(os.path.isfile(command.output) for command in commands):
        return {}
    links = [command.output for command in commands if not command.line.compiles]
    origins = {}
    for binary in binaries:
        content = sha256_of(binary)
        equal = [binary] if binary in links else [it for it in links if sha256_of(it) == content]
        if len(equal) != 1:
            return {}
        origins[binary] = equal[0]
    # A link that led to no binary went into the wheel, or its result was used in some other way.
    shared = {link for link in links if _SHARED_LIBRARY.fullmatch(link)}
    return origins if shared <= set(origins.values()) else {}
