"""The settings that someone else's project needs: some show in its files, and some in a failure."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kernelwright.builder.diagnosis import forgotten_header, missing_header, missing_module
from kernelwright.config import Config
from kernelwright.config.loading import merged, settings_table
from kernelwright.config.model import OutsideSettings
from kernelwright.data import table
from kernelwright.environment import Environment
from kernelwright.errors import KernelwrightError, ProvisionError
from kernelwright.pipeline.absent_kernels import NoKernelsError
from kernelwright.platforms import Platform
from kernelwright.project.needed_settings import Setting, needed_settings, package_with
from kernelwright.project.planning import Project
from kernelwright.provision.conda.channel import CondaInstall
from kernelwright.provision.pins import UNLOCKED
from kernelwright.reporting import say
from kernelwright.versions import Release

_LACKS_CMAKE = re.compile(
    r"cmake.{0,40}(?:not found|no such file|must be|is required|not installed|not available)"
    r"|(?:no such file|find|install|needs?|requires?).{0,40}cmake|CMake [\d.]+ or higher",
    re.IGNORECASE,
)
_MISSING_CMAKE_PACKAGE = re.compile(r'provided\s+by\s+"([^"]+)"|Could NOT find (\w+)')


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


def with_remedy(project: Project, error: KernelwrightError, env: Environment) -> Project | None:
    """Return the project with a setting that should mend a failed build, unless it has had that."""
    setting = _remedy(error, project.config, env)
    if setting is None:
        return None
    given = project.config.outside.table if project.config.outside else {}
    outside = OutsideSettings.of(project.root, merged(given, {setting.key: setting.value}))
    present = merged(settings_table(project.root)[0], given)
    is_decided = setting.key in present and not isinstance(setting.value, list | dict)
    if is_decided or outside == project.config.outside:
        return None
    say(f"{setting.reason} Building again with: {setting.as_toml()}")
    return Project.at(project.root, outside)


def _remedy(error: KernelwrightError, config: Config, env: Environment) -> Setting | None:
    if isinstance(error, NoKernelsError):
        return error.cure
    text = error.message
    if header := forgotten_header(text):
        return _including(header, config, f"A source uses <{header}> without including it.")
    for change in table("drift")["changes"]:
        if "header" in change and re.search(change["sign"], text):
            return _including(change["header"], config, change["change"])
    needs_cmake = error.code in ("script-failed", "configure-failed") and _LACKS_CMAKE.search(text)
    library = _header_library(text, config, env)
    package = package_with(missing_module(text) or ("cmake" if needs_cmake else ""))
    if package and not library:
        packages = list(dict.fromkeys([*config.build_requires, package]))
        return Setting("build-requires", packages, f"The build needs {package}.")
    return library


def _including(header: str, config: Config, reason: str) -> Setting:
    return Setting("include-first", list(dict.fromkeys([*config.include_first, header])), reason)


def _header_library(text: str, config: Config, env: Environment) -> Setting | None:
    """Install the well-known library that a compiler or CMake missed, and lead the build to it."""
    header = missing_header(text) or ""
    for_cmake = {name for found in _MISSING_CMAKE_PACKAGE.findall(text) for name in found}
    for name, known in table("packages")["header_libraries"].items():
        if re.match(known["sign"], header) or known["cmake"] in for_cmake:
            try:
                prefix = _provision(name, known["spec"], env)
            except ProvisionError as error:
                say(f"The build needs {name}, which could not be fetched. {error.message}")
                return None
            places = {"CPATH": known["folders"], "CMAKE_PREFIX_PATH": [""]}
            variables = {}
            for variable, folders in places.items():
                earlier = (config.env.get(variable) or env.get(variable) or "").split(os.pathsep)
                paths = [*filter(None, earlier), *(str(prefix / each) for each in folders)]
                variables[variable] = os.pathsep.join(dict.fromkeys(paths))
            return Setting("env", variables, f"The build needs {name}.")
    return None


def _provision(name: str, spec: str, env: Environment) -> Path:
    install = CondaInstall(
        Path("toolchains", f"headers-{name}"),
        [Platform.here().conda_subdir, spec],
        f"{name} from conda-forge",
        "include",
        lambda fetch: {"": fetch([spec], "")},
    )
    return install.ensure(env, UNLOCKED)[0]
