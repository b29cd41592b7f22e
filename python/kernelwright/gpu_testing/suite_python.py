"""The Python that runs the tests: this one, or one that is provisioned for a wheel."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from kernelwright.cell import TorchSource
from kernelwright.compat import cuda_in_label, is_torch
from kernelwright.environment import Environment
from kernelwright.errors import ToolchainError
from kernelwright.toolchain.python import describe as describe_python
from kernelwright.versions import Release, parse_python
from kernelwright.wheel.description import Description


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
    found = describe_python(python, env, start_torch=True)
    if not found.has_pytest:
        raise ToolchainError(f"{python} has no pytest.", "Install it there, or leave out --system.")
    torch = None
    if found.torch:
        cuda = str(found.torch.cuda) if found.torch.cuda else None
        torch = Torch(found.torch.version, cuda, bool(found.torch_sees_gpu))
    return Interpreter(python, env, torch, [str(folder) for folder in found.import_dirs])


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
