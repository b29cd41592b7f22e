"""Apply the user's patches to a private copy of a project."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from kernelwright import process
from kernelwright.environment import Environment
from kernelwright.errors import ConfigError
from kernelwright.files import write_atomically
from kernelwright.reporting import say


def apply_patches(
    patches: Sequence[Path], top: Path, project: Path, scratch: Path, env: Environment
) -> None:
    """Apply each patch, whose paths may start at the project or at the `top` of its repository."""
    # Inside a repository, git would pass over the paths that lie outside its working folder.
    variables = {**env.variables, "GIT_DIR": os.devnull, "LC_ALL": "C"}
    for patch in patches:
        if not patch.is_file():
            raise ConfigError(f"patches: there is no {patch}.", code="bad-patch")
        # A patch that was pasted into an editor often lacks its last newline, and git needs it.
        text, complaints = patch.read_bytes(), []
        write_atomically(copy := scratch / "patch", text if text.endswith(b"\n") else text + b"\n")
        # `git diff` puts a folder before each path, and `diff -u` doesn't.
        for strip, folder in itertools.product(("-p1", "-p0"), dict.fromkeys([project, top])):
            command = ["git", "apply", "--ignore-whitespace", "--recount", strip, str(copy)]
            done = process.capture(command, env=variables, cwd=folder, check=False)
            if not done.status:
                say(f"Applied {patch}")
                break
            complaints.append(done.stderr.strip())
        else:
            telling = [each for each in complaints if "does not apply" in each]
            raise ConfigError(
                f"{patch} does not apply to the project:\n{(telling or complaints)[0]}",
                "Make it with `git diff`, from the version that is being built.",
                code="bad-patch",
            )
