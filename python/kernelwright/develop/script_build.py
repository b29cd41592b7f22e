"""Run a project's own build in its checkout, and record what the result depends on."""

import contextlib
import os
import re
import time
from collections.abc import Collection, Iterable
from pathlib import Path

from kernelwright.binary.elf import code_fingerprint
from kernelwright.binary.tables import DamagedBinaryError
from kernelwright.builder.launcher_setup import jobs_at_once
from kernelwright.builder.own_files import files_under
from kernelwright.config import Config
from kernelwright.config.loading import CONFIG_NAME
from kernelwright.develop.commands import Command, commands_in
from kernelwright.develop.last_build import LastBuild, git_files, git_state
from kernelwright.develop.sightings import Sighting, Survey, is_by_product, look_at
from kernelwright.environment import Environment
from kernelwright.errors import BuildError
from kernelwright.files import sha256_of
from kernelwright.launcher.events import Invocation, Link, ScriptReads, Untracked
from kernelwright.launcher.journal import Journal
from kernelwright.launcher.settings import CELL_VARIABLE
from kernelwright.launcher.shims import write_shims
from kernelwright.ownership import remove_recognised
from kernelwright.pipeline.compiling import require_success
from kernelwright.pipeline.workspace import Workspace
from kernelwright.project.checkout.file_use import noting_use
from kernelwright.project.checkout.snapshot import files_of_checkout
from kernelwright.reporting import write_line
from kernelwright.stamps import is_settled, settled_stamp, stamp_of

_BUILD_FILES = ("setup.py", "setup.cfg", "pyproject.toml", CONFIG_NAME)
_RARELY_READ = re.compile(r"/\.|/(build|dist)/|\.(py|log)$")
_SHARED_LIBRARY = re.compile(r".+\.so(\.\d+)*")


def remove_products(last: LastBuild, journal: Journal) -> None:
    """Delete what earlier builds made, so that the next one has to run every command.

    A command that make or ninja skipped would be missing from the record, and a binary that is no
    longer declared would go on being imported. The cache makes up for the work. `journal` knows
    of a build that failed or was killed.
    """
    products = list(last.products.items())
    with contextlib.suppress(TypeError):  # Another version's events have other fields.
        products += _products_in(journal).items()
    for path, sha256 in products:
        if os.path.isfile(path) and sha256_of(path) == sha256:
            remove_recognised(Path(path), lambda file: not file.is_symlink())


def run_backend(
    space: Workspace,
    config: Config,
    tool_files: Iterable[Path],
    last: LastBuild,
    log_file: Path,
    env: Environment,
) -> tuple[Path, LastBuild]:
    """Have the backend build an editable wheel, and return that with the record of the build."""
    project, journal = str(space.project), space.journal
    programs = filter(None, (space.settings.nvcc, space.settings.ccbin, space.python))
    known = [*(space.project / name for name in _BUILD_FILES), *tool_files, *programs]
    script_inputs: dict[str, Sighting] = {str(each): settled_stamp(str(each)) for each in known}
    state, started_ns = git_state(project), time.time_ns()
    # These count only if they are opened, unlike `_other_files_of` the project.
    rarely_read = [
        path
        for path in files_of_checkout(space.project, env)
        if not path.startswith(f"{project}/") or _RARELY_READ.search(path, len(project))
    ]
    with noting_use(Path("/"), rarely_read) as use:
        wheel = _build(space, config, log_file)

    processes = journal.events(ScriptReads)
    generated = {path for each in processes for path in each.generated}
    written = {path for each in processes for path in each.written}
    written.update(event.output for event in journal.events(Invocation))
    is_followed = not journal.events(Untracked)
    products = _products_in(journal)
    # Another program may have copied a binary. That is then watched, but never deleted.
    files = written if is_followed else {*written, *map(str, files_under(space.project))}
    fresh = [path for path in files if not is_settled(stamp_of(path), started_ns)]
    binaries = _with_linked_code([each for each in fresh if not _is_ours(each, journal)], journal)
    binaries = [each for each in binaries if _SHARED_LIBRARY.fullmatch(each)]

    survey = Survey([*written, *generated, *binaries], last.restless)
    commands = commands_in(journal, space.variables, survey)
    made = {*products, *binaries, *(command.output for command in commands)}
    for each in processes:
        for path, sighting in each.sightings.items():
            # An answer to "does it exist?" says less than any other sighting.
            if isinstance(script_inputs.get(path, False), bool):
                script_inputs[path] = sighting
    inspects_products = any(isinstance(script_inputs.get(path), list) for path in made)
    suspects = {path for each in processes for path in each.named_files}
    if not (is_followed and all(command.knows_inputs for command in commands)):
        suspects |= {
            *_other_files_of(space.project),
            *use.opened,
            *map(os.path.dirname, use.opened),
        }
    unseen = [path for path in suspects if isinstance(script_inputs.get(path, False), bool)]
    script_inputs |= survey.as_used_since(unseen, started_ns, are_read=False)
    # What the script wrote has to stay as it left it.
    other_spellings = [each for each in script_inputs if os.path.normpath(each) in generated]
    for path in {*generated, *other_spellings}:
        has_content = isinstance(script_inputs.get(path), str) or os.path.isfile(path)
        script_inputs[path] = look_at(path) if has_content else os.path.exists(path)

    write_shims(space.settings._replace(records_links=False))  # A replay copies no links.
    settings_file = space.variables[CELL_VARIABLE]
    script_inputs[settings_file] = look_at(settings_file)
    asked_git = any(each.asked_git for each in processes)
    record = LastBuild(
        products,
        succeeded=True,
        commands=commands,
        script_inputs=_without_own_doing(script_inputs, made),
        binaries={path: look_at(path) for path in binaries},
        origins=_origins(binaries, commands) if is_followed and not inspects_products else {},
        installed=_installed_folders(space),
        restless=sorted(survey.restless),
        git_state=state if asked_git else "",
        git_files=git_files(project) if asked_git else [],
        jobs=jobs_at_once(space.settings),
    )
    return wheel, record


def _build(space: Workspace, config: Config, log_file: Path) -> Path:
    """Return the editable wheel. Raise the cause if the build failed, or compiled nothing."""
    output = []

    def is_own(source: str) -> bool:
        return source.startswith(f"{space.project}/") and os.path.exists(source)

    with log_file.open("w", encoding="utf-8") as log:

        def keep_line(line: str) -> None:
            output.append(line)
            write_line(line, log)

        built = space.call_backend("editable", config.config_settings, keep_line)
    wheel = require_success(built, output, is_own, space)
    if not space.journal.events(Invocation):
        raise BuildError(
            "The project's build compiled nothing, so there is nothing to keep up to date.",
            "If it downloads a prebuilt wheel or skips its extensions, set its switch under `env`. "
            "If it reused the files of another build, remove its build folder.",
            code="nothing-compiled",
        )
    return wheel


def _products_in(journal: Journal) -> dict[str, str]:
    """Return the SHA-256 of each file that a build provably made, outside its own folder.

    Such a file is as a compiler wrote it. Or the linker or the script wrote it, and it still has
    the code of a link, though it may have been stripped. A file's name and dates prove nothing.
    """
    calls = [event for event in journal.events(Invocation) if event.sha256]
    products = {call.output: call.sha256 for call in calls if not _is_ours(call.output, journal)}
    written = {path for each in journal.events(ScriptReads) for path in each.written}
    candidates = [path for path in {*products, *written} if not _is_ours(path, journal)]
    for path in _with_linked_code(candidates, journal):
        products[path] = sha256_of(path)
    return products


def _is_ours(path: str, journal: Journal) -> bool:
    """Tell whether a path lies in the work folder, which each run of the script starts afresh."""
    return path.startswith(f"{journal.folder.parents[1]}/")


def _with_linked_code(paths: Iterable[str], journal: Journal) -> list[str]:
    """Return those of the files that have the code of one of the build's links."""
    links = {_code_of(event.copy) for event in journal.events(Link)} - {None}
    return sorted(path for path in paths if not os.path.islink(path) and _code_of(path) in links)


def _code_of(path: str) -> str | None:
    with contextlib.suppress(OSError, DamagedBinaryError):
        return code_fingerprint(Path(path)) if os.path.isfile(path) else None
    return None


def _installed_folders(space: Workspace) -> list[str]:
    roots = [path for name, path in space.settings.roots.items() if name != "work"]
    return [f"{root}/" for root in roots if not space.project.is_relative_to(root)]


def _other_files_of(project: Path) -> set[str]:
    """Return the project's files and folders but for Python modules.

    They stand in for the inputs of a program such as make or CMake, which are not known.
    """
    files = [each for each in files_under(project) if each.suffix != ".py"]
    files = [each for each in files if not any(map(is_by_product, each.relative_to(project).parts))]
    return {str(path) for file in files for path in (file, file.parent)}


def _without_own_doing(
    script_inputs: dict[str, Sighting], made: Collection[str]
) -> dict[str, Sighting]:
    """Leave out what the build looked for and then made, which would never seem up to date."""
    folders = {str(folder) for path in made for folder in Path(path).parents}
    kept = {}
    for path, sighting in script_inputs.items():
        plain = os.path.normpath(path)
        if plain not in made and not (plain in folders and sighting is False):
            kept[path] = sighting
    return kept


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
