"""Lend the toolkit, the compiler and the cache to a program that compiles at run time."""

import os
import sys
from pathlib import Path

from kernelwright.builder.context import BuildContext, Compilers, Duties
from kernelwright.builder.launcher_setup import launcher_settings
from kernelwright.config import Config
from kernelwright.environment import Environment
from kernelwright.install.target.description import TargetEnvironment, cell_for
from kernelwright.launcher.shims import write_shims
from kernelwright.matrix.expansion import Binding
from kernelwright.pipeline.tools import tools_for_target
from kernelwright.pipeline.workspace import for_condas_torch, naming_compilers, spelling_for_torch
from kernelwright.project.planning import Project
from kernelwright.provision.install_dir import InstallDir
from kernelwright.toolchain.python import describe
from kernelwright.toolchain.view import add_nvcc, toolkit_view
from kernelwright.versions import cxx_std_of


def lent_variables(
    target: TargetEnvironment, archs: str | None, env: Environment, *, system: bool
) -> dict[str, str]:
    """Return the variables under which the target's programs find our compilers.

    The paths are the same in every run, as torch compiles again when one changes.
    """
    config = Config()
    cell = cell_for(target, Project(target.site_dir, config, Binding()), archs, env, system=system)
    tools = tools_for_target(target, cell, [], env)
    toolkit, host, _ = tools.toolchain
    site_dirs = tools.python.site_dirs
    recipe = [sys.executable, str(toolkit.root), *host.cxx, str(cell.archs), *map(str, site_dirs)]
    directory = InstallDir.named(env.home / "envs/lent", recipe, "the compilers to lend", "cuda")
    folder = directory.folder
    directory.ensure(lambda: toolkit_view(toolkit, site_dirs, folder / "cuda").version, env)
    view = toolkit_view(toolkit, site_dirs, folder / "cuda")

    compilers = Compilers(host, toolkit, view, target.torch, target.include_dir)
    duties = Duties(one_host_compiler=True)
    context = BuildContext(compilers, cell.archs, folder / "launcher", target.prefix, duties=duties)
    settings = launcher_settings(context, config, env)._replace(
        least_cxx_std=cxx_std_of(target.torch.release),
        stand_in_archs=str(spelling_for_torch(cell.archs, target.torch)),
    )
    add_nvcc(view, write_shims(settings) / "nvcc")

    # The tools come last, so that only ninja is taken from there.
    path = [
        target.python.parent,
        host.bin_dir,
        env.get("PATH") or os.defpath,
        tools.python.python.parent,
    ]
    variables = {**env.variables, **naming_compilers(settings, [Path(it) for it in path if it])}
    whole_headers = describe(tools.python.python, env, isolated=True).include_dir
    if whole_headers != target.include_dir:
        variables["CPATH"] = os.pathsep.join(filter(None, [env.get("CPATH"), str(whole_headers)]))
    return variables | for_condas_torch(target.torch, view, variables)
