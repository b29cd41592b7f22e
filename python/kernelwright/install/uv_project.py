"""Record extensions in a uv project, so that `uv sync` and `uv run` keep them."""

import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from kernelwright import process
from kernelwright.config import read_toml
from kernelwright.environment import Environment
from kernelwright.errors import InputError, ProvisionError
from kernelwright.files import replacing, sha256_of
from kernelwright.install.choices import Choice
from kernelwright.install.sources.order import local_path
from kernelwright.install.target.description import TargetEnvironment, find_target
from kernelwright.install.target.packages import visible_packages
from kernelwright.ownership import remove_if_empty, remove_listed
from kernelwright.reporting import say

#: The .gitignore that `uv init` writes would hide a folder that is called "wheels".
WHEELS_FOLDER = "kernelwright-wheels"
_ADD_TORCH = "Run `uv add torch` and `uv sync` there first."


def find_project(env: Environment) -> tuple[Path, TargetEnvironment]:
    """Return the folder of the uv project that we are in, and its environment."""
    folders = [Path.cwd(), *Path.cwd().parents]
    root = next((each for each in folders if (each / "pyproject.toml").is_file()), None)
    workspace = next((each for each in folders if (each / "uv.lock").is_file()), None)
    if root is None or workspace is None:
        message = f"{Path.cwd()} is not in a project that has a pyproject.toml and a uv.lock."
        raise InputError(message, f"{_ADD_TORCH} Or use `kernelwright install`.", code="no-project")
    target = find_target(workspace / (env.get("UV_PROJECT_ENVIRONMENT") or ".venv"), env)
    packages = (read_toml(workspace / "uv.lock") or {}).get("package", ())
    locked = {each.get("version") for each in packages if each["name"] == "torch"}
    if (torch := str(visible_packages(target)["torch"].version)) not in locked:
        message = f"{target.prefix} has torch {torch}, which `uv sync` would not keep."
        raise InputError(message, _ADD_TORCH, code="no-torch")
    return root, target


def record(choices: Sequence[Choice], root: Path, env: Environment) -> None:
    """Add the packages to the project's dependencies, or else leave it as it was."""
    from uv import find_uv_bin

    lines, copies = [], {}
    try:
        for choice in choices:
            wanted = choice.wanted
            if choice.wheel:
                location = choice.wheel.location
                if wheel := local_path(location):
                    # A wheel for another torch has the same name, and an old uv.lock may need it.
                    sha256 = sha256_of(wheel)
                    copy = root / WHEELS_FOLDER / sha256[:12] / wheel.name
                    if not copy.exists():
                        copies[copy] = sha256
                        with replacing(copy) as scratch:
                            shutil.copyfile(wheel, scratch)
                    location = str(copy.relative_to(root))
                wanted = replace(wanted, name=choice.name, location=location)
            lines.append(replace(wanted, hashes=()).line)
        # The user's own uv writes the lock file in the form that it reads.
        program = shutil.which("uv", path=env.get("PATH")) or find_uv_bin()
        command = [program, "add", "--no-sync", "--", *lines]
        done = process.capture(command, env=env.variables, cwd=root, check=False)
        if done.status:
            message = f"uv could not add it to {root / 'pyproject.toml'}:\n{done.output.strip()}"
            raise ProvisionError(message, "Nothing was installed.", code="no-fitting-package")
    except BaseException:
        for copy, sha256 in copies.items():
            remove_listed(copy.parent, copy.name, sha256)
            remove_if_empty(copy.parents[:2])
        raise
    for copy in copies:
        say(f"The project now needs {copy.relative_to(root)}. Commit it with uv.lock.")
