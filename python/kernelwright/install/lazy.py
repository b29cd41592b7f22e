"""What a lazy install needs later: a lasting copy of our code, and a toolkit that is not pruned."""

import os
import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

import kernelwright
from kernelwright.environment import Environment
from kernelwright.install.target.description import TargetEnvironment
from kernelwright.launcher.lazy.job import command_for
from kernelwright.pipeline.finishing import own_recipe
from kernelwright.provision.home import keep_while
from kernelwright.provision.install_dir import InstallDir

#: A file in the .dist-info of each package whose kernels wait for their first call.
LAZY_NAME = "kernelwright-lazy.json"
ADVICE = (
    "This will take long. With --lazy the package is ready much sooner, and compiles only the "
    "kernels that you call. What has been compiled so far is not lost."
)
_OLDEST_PYTHON = (3, 10)


def lazy_command(code: Path, target: TargetEnvironment, env: Environment) -> list[str]:
    """Return the command for deferred compiles, which runs `code` from `own_copy`."""
    python = target.python if tuple(target.release) >= _OLDEST_PYTHON else sys.executable
    return command_for(os.path.realpath(python), str(code), str(env.cache_dir))


def keep_tools_for(info: Path, folders: Iterable[Path], env: Environment) -> None:
    """Keep pruning from what a lazy package needs, for as long as `info` is that of one."""
    for folder in folders:
        if folder.is_relative_to(env.home):
            keep_while(folder, info / LAZY_NAME)


def own_copy(env: Environment) -> Path:
    """Return a folder with our package, which outlasts its upgrade or removal."""
    name = kernelwright.__name__
    stem, description = env.home / "envs/lazy", "what compiles kernels at their first call"
    directory = InstallDir.named(stem, [own_recipe(env)], description, name)

    def copy() -> None:
        bytecode = shutil.ignore_patterns("__pycache__")
        shutil.copytree(kernelwright.__path__[0], directory.folder / name, ignore=bytecode)

    directory.ensure(copy, env)
    return directory.folder
