"""Build a checkout in place for an environment, and install it there with the import hook."""

import dataclasses
import re
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kernelwright import stamps
from kernelwright.builder.compile_commands import write_compile_commands
from kernelwright.cell import Cell
from kernelwright.config import Config
from kernelwright.config.switches import Switches
from kernelwright.develop import import_hook
from kernelwright.develop.editor_commands import compile_commands
from kernelwright.develop.last_build import LastBuild
from kernelwright.develop.request import EDITABLE_FOLDER, REQUEST_NAME, Request, folder_for, lock_of
from kernelwright.develop.script_build import remove_products, run_backend
from kernelwright.develop.sightings import Sightings
from kernelwright.environment import Environment
from kernelwright.errors import InputError, KernelwrightError
from kernelwright.files import (
    digest,
    is_plain,
    locked,
    private_temp_folder,
    read_json,
    sha256_of,
    write_atomically,
    write_json,
)
from kernelwright.install.building import Options
from kernelwright.install.installer import install_editable_wheel
from kernelwright.install.remedies import with_needed_settings
from kernelwright.install.sources.order import Order
from kernelwright.install.target.description import TargetEnvironment, cell_for, find_target
from kernelwright.launcher.cache.maintenance import prune_if_due
from kernelwright.launcher.events import ScriptReads
from kernelwright.launcher.journal import Journal
from kernelwright.launcher.shims import write_shims
from kernelwright.ownership import CELL_FOLDER
from kernelwright.pipeline.tools import Tools, tools_for_target
from kernelwright.pipeline.workspace import Workspace, prepare_workspace
from kernelwright.project.declared import build_requirements
from kernelwright.provision.python_packages.index_settings import with_pip_of
from kernelwright.reporting import reporting_to, say, to_nowhere
from kernelwright.wheel.archive import Member, installed_name, open_wheel, pack

#: Holds the hash of the wheel that was last installed.
_INSTALLED_NAME = "installed.json"
_START_WATCH = "from kernelwright.develop import script_watch\n\nscript_watch.install()\n"
_START_REBUILD = (
    "import sys; sys.path[0] = sys.argv[1]; "
    "from kernelwright.develop.rebuild import main; sys.exit(main(*sys.argv[2:]))"
)


def install_editable(
    source: Path,
    target: TargetEnvironment,
    archs: str | None,
    settings: Mapping[str, Any],
    env: Environment,
    order: Order,
    *,
    system: bool,
    debug: bool,
) -> None:
    """Install the checkout in `source`, so that an import after an edit rebuilds it.

    `order` says how its requirements come.
    """
    if not source.is_dir():
        advice = "Only a checkout can be installed with -e."
        raise InputError(f"{source} is not a folder.", advice, code="not-a-checkout")
    project = with_needed_settings(source.resolve(), settings, target.torch.release, env)
    if project.config.patches:
        message = "An editable builds in the checkout itself, which `patches` must not change."
        raise InputError(message, "Apply them with `git apply`.", code="bad-patch")
    cell = cell_for(target, project, archs, env, system=system)
    python = str(target.python)
    request = Request(str(project.root), python, str(cell.archs), system, debug, dict(settings))
    request = request._replace(no_deps=order.no_deps)
    folder = folder_for(project.root, target.prefix, env)
    with locked(lock_of(folder)):
        EDITABLE_FOLDER.claim(folder)
        folder.chmod(0o700)
        # An earlier install keeps its request until this one works.
        if not (folder / REQUEST_NAME).exists():
            request.write(folder)
        write_json(folder / _INSTALLED_NAME, None)
        say(f"Building in {project.root}" + (f" for {cell.archs}" if cell.archs else ""))
        variables = {**env.variables, import_hook.REBUILDING: "1"}
        build_with_script(request, folder, Environment(variables), order)


def build_with_script(
    request: Request, folder: Path, env: Environment, order: Order | None = None
) -> None:
    """Run the project's own build, install its wheel if that differs, and store the record."""
    root = Path(request.project)
    target = _without_checkout(find_target(Path(request.python), env), root)
    with reporting_to(to_nowhere):  # These choices were shown when the project was installed.
        project = with_needed_settings(root, request.settings, target.torch.release, env)
        cell = cell_for(target, project, request.archs, env, system=request.system)
    config = project.config
    tools = tools_for_target(target, cell, build_requirements(root, config), env)

    work = folder / "work"
    if not is_plain(work):
        work = private_temp_folder() / "editable" / digest(str(folder))[:16]
    last = LastBuild.read(folder)
    LastBuild(last.products).write(folder)
    remove_products(last, Journal(work / "launcher"))
    space = _in_place_workspace(work, request, cell, config, tools, env)
    torches = [each / "torch/version.py" for each in (*target.import_dirs, target.torch.site_dir)]
    log_file, started_ns = folder / "build.log", time.time_ns()
    try:
        built, record = run_backend(space, config, torches, last, log_file, env)
    except KernelwrightError as error:
        advice = f"{error.advice}\nFull log: {log_file}".strip()
        raise type(error)(error.message, advice, code=error.code) from None
    asked = {name for each in space.journal.events(ScriptReads) for name in each.variables}
    request = request.keeping(asked, env)

    text = compile_commands(record.commands, space.settings, space.variables)
    if not write_compile_commands(root, text):
        write_atomically(folder / "compile_commands.json", text)
        say(f"For ours, start clangd with --compile-commands-dir={folder}")
    names = _top_level_names(built)
    wheel, private_name = _with_import_hook(built, root, names, record.binaries, folder, env)
    write_atomically(folder / import_hook.PACKAGES_NAME, " ".join([str(started_ns), *names]))
    if read_json(folder / _INSTALLED_NAME) != sha256_of(wheel):
        order = order or Order(no_deps=request.no_deps)
        options = Options(request.archs or None, request.system)
        install_editable_wheel(wheel, root, order, target, options, with_pip_of(target.prefix, env))
    request._replace(private_file=str(target.site_dir / private_name)).write(folder)
    write_json(folder / _INSTALLED_NAME, sha256_of(wheel))
    is_tied = cell.torch_abi == "tied" and _links_torch(record)
    write_atomically(folder / import_hook.TORCH_NAME, target.torch.version if is_tied else "")
    record.write(folder)
    space.journal.start()  # It holds a copy of each binary.
    record.stamp_if_unchanged(folder, request.project)
    prune_if_due(env)


def _without_checkout(target: TargetEnvironment, project: Path) -> TargetEnvironment:
    """Return the target as it was before this install put the checkout on its import path."""
    import_dirs = [
        each
        for each in target.import_dirs
        if not each.is_relative_to(project) or each.name == "site-packages"
    ]
    return dataclasses.replace(target, import_dirs=tuple(import_dirs))


def _in_place_workspace(
    work: Path, request: Request, cell: Cell, config: Config, tools: Tools, env: Environment
) -> Workspace:
    """Set up a cell that builds in the checkout itself. Its files stay after the build."""
    CELL_FOLDER.renew(work)
    duties = tools.duties._replace(records_invocations=True, real_paths=True)
    tools = tools._replace(duties=duties._replace(line_info=request.debug))
    project, env = Path(request.project), Switches(env, config.env_prefix).with_max_jobs()
    space = prepare_workspace(work, project, project, cell, config, tools, env)
    # No repair follows, so the binaries find their libraries where the link did.
    library_dirs = [tools.torch.library_dir, *space.view.library_dirs]
    run_paths = [word for each in library_dirs for word in ("-Xlinker", f"-rpath={each}")]
    link_flags = [*space.settings.link_flags, *run_paths]
    settings = space.settings._replace(debug_info=False, link_flags=link_flags)
    write_shims(settings)
    # The watcher comes first, as the cell's hook expects to be called by the script itself.
    site_customize = Path(settings.folder, "python/sitecustomize.py")
    write_atomically(site_customize, _START_WATCH + site_customize.read_text())
    return dataclasses.replace(space, settings=settings)


def _links_torch(record: LastBuild) -> bool:
    words = [word for command in record.commands for word in command.words]
    return any(Path(word).name.startswith(("-ltorch", "libtorch", "-lc10")) for word in words)


def _top_level_names(wheel: Path) -> set[str]:
    names = set()
    with open_wheel(wheel) as archive:
        for name, member in archive.members.items():
            if name.endswith(".dist-info/top_level.txt"):
                names.update(b"".join(member.chunks()).decode().split())
            elif name.endswith("_finder.py"):  # Only setuptools' finder knows of `ext_package`.
                text = b"".join(member.chunks()).decode()
                names.update(re.findall(r"'(\w+)[\w.]*': '/", text))
            elif name.endswith(".so") and (place := installed_name(name)):
                names.add(place.partition("/")[0].partition(".")[0])
    return names


def _with_import_hook(
    wheel: Path, project: Path, names: set[str], binaries: Sightings, folder: Path, env: Environment
) -> tuple[Path, str]:
    """Write a copy of the wheel into `folder` that rebuilds by the request there.

    Return it, and the name of an empty file in it that makes room for the request's private part.
    """
    package_parent = Path(stamps.__file__).parents[1]
    command = [sys.executable, "-E", "-c", _START_REBUILD, str(package_parent), str(folder)]
    packages = [each for path in binaries for each in Path(path).parents if each.name in names]
    parents = {str(each.parent) for each in packages if project in each.parent.parents}
    homes = [*sorted(parents), str(project)]
    with open_wheel(wheel) as archive:
        own_name = archive.name.replace("-", "_")
        top_names = sorted({*names, own_name, *map(_top_name, binaries)})
        # A .pth file is read in the locale's encoding.
        arguments = ascii((str(folder), command, top_names, sorted(binaries), homes))
        module = f"_kernelwright_editable_{own_name}"
        hook = Path(import_hook.__file__).read_text().replace(stamps.__name__, f"{module}_stamps")
        added = {
            f"{module}.pth": f"import {module}; {module}.install{arguments}\n",
            f"{module}.py": hook,
            f"{module}_stamps.py": Path(stamps.__file__).read_text(),
            f"{module}.json": "",
        }
        members = {name: Member.of(text.encode()) for name, text in added.items()}
        return pack(folder / wheel.name, {**archive.members, **members}, env), f"{module}.json"


def _top_name(binary: str) -> str:
    """Return the outermost package that holds a binary, or else its own name as a module."""
    top = Path(binary)
    while (top.parent / "__init__.py").is_file():
        top = top.parent
    return top.name.partition(".")[0]
