"""The Python that runs the tests: this one, or one that is provisioned for a wheel."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kernelwright import process
from kernelwright.cell import TorchSource
from kernelwright.compat import cuda_in_label, is_torch
from kernelwright.environment import Environment
from kernelwright.errors import ToolchainError
from kernelwright.versions import Release, parse_python
from kernelwright.wheel.description import Description

_DESCRIBE = """
import importlib.util, json, sys
sys.path[:] = filter(None, sys.path)
found = {"pytest": bool(importlib.util.find_spec("pytest")), "torch": None, "path": sys.path}
if importlib.util.find_spec("torch"):
    import torch
    found["torch"] = [torch.__version__, torch.version.cuda, torch.cuda.is_available()]
print("\\n" + json.dumps(found))
"""


class Torch(NamedTuple):
    version: str
    #: None for a CPU build.
    cuda: str | None
    sees_gpu: bool


class Interpreter(NamedTuple):
    python: Path
    env: Environment
    torch: Torch | None
    import_path: Sequence[str] = ()


def describe(python: Path, env: Environment) -> Interpreter:
    done = process.capture([python, "-c", _DESCRIBE], env=env.variables, check=False)
    if done.status:
        cause = "\n".join(done.stderr.splitlines()[-3:])
        raise ToolchainError(f"{python} can't import its torch:\n{cause}")
    found = json.loads(done.stdout.splitlines()[-1])
    if not found["pytest"]:
        raise ToolchainError(f"{python} has no pytest.", "Install it there, or leave out --system.")
    torch = Torch(*found["torch"]) if found["torch"] else None
    return Interpreter(python, env, torch, found["path"])


def provision_for(
    wheel: Description,
    torch: TorchSource | None,
    test_requires: Sequence[str],
    env: Environment,
) -> Interpreter:
    """Provisions an environment with the torch and Python that built `wheel`, but not the wheel."""
    # --system must work without its tools
    from kernelwright.provision.python_env import provision_python_env

    record = wheel.record
    assert record is not None
    needs = [str(each) for each in wheel.requirements if not is_torch(each)]
    built_with = record.torch if cuda_in_label(record.torch) else record.torch.partition("+")[0]
    provisioned = provision_python_env(
        parse_python(record.python, wheel.path.name),
        torch or TorchSource(built_with),
        Release.of(record.torch_cuda or record.cuda),
        ["pytest", *needs, *test_requires],
        env,
    )
    foreign = ("PYTHONPATH", "PYTHONHOME")
    variables = {name: value for name, value in env.variables.items() if name not in foreign}
    return describe(provisioned.python, Environment(variables))
