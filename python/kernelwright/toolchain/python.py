"""What a Python interpreter is, and which torch it would import."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from kernelwright import process
from kernelwright.environment import Environment
from kernelwright.errors import ToolchainError
from kernelwright.toolchain.torch import TorchInstall, find_torch
from kernelwright.versions import Release, parse_python

#: The working folder leaves the path first, as a file in it could stand in for any module.
_SCRIPT = """
import sys
del sys.path[:sys.path[0] == ""]
import importlib.util, json, os, sysconfig
paths, torch = sysconfig.get_paths(), importlib.util.find_spec("torch")
is_base = sys.prefix == sys.base_prefix
facts = {
    "implementation": sys.implementation.name,
    "version": "%d.%d%s" % (*sys.version_info[:2], "t" * ("t" in sys.abiflags)),
    "debug": "d" in sys.abiflags,
    "prefix": sys.prefix,
    "base": getattr(sys, "_base_executable", sys.executable),
    "include": paths["include"],
    "site": paths["platlib"],
    "stdlib": [paths["stdlib"], sysconfig.get_config_var("DESTSHARED")],
    "path": list(sys.path),
    "managed": is_base and os.path.exists(paths["stdlib"] + "/EXTERNALLY-MANAGED"),
    "pytest": bool(importlib.util.find_spec("pytest")),
    "torch": torch and torch.origin,
    "gpu": None,
}
if facts["torch"] and "--start-torch" in sys.argv:
    facts["gpu"] = importlib.import_module("torch").cuda.is_available()
print("\\n" + json.dumps(facts))
"""


@dataclass(frozen=True)
class Python:
    """One interpreter, with the environment that it runs in."""

    python: Path
    #: As in `sys.implementation.name`.
    implementation: str
    release: Release
    is_debug_build: bool
    prefix: Path
    #: The interpreter that the environment was made from.
    base_python: Path
    #: Where Python.h belongs. It need not be there.
    include_dir: Path
    #: Where packages are installed.
    site_dir: Path
    #: Every folder that it imports from, apart from the standard library, in import order.
    import_dirs: tuple[Path, ...]
    #: Whether the operating system manages its packages.
    is_managed: bool
    has_pytest: bool
    torch: TorchInstall | None
    #: None unless torch was started.
    torch_sees_gpu: bool | None


def describe(
    program: Path, env: Environment, *, isolated: bool = False, start_torch: bool = False
) -> Python:
    """Ask an interpreter what it is, without changing any of its files.

    If `isolated`, PYTHONPATH and the user's site folder don't count. torch is read from its files;
    `start_torch` also imports it, which takes seconds, to learn whether it can use a GPU.
    """
    command = [str(program), "-IB" if isolated else "-B", "-c", _SCRIPT]
    if start_torch:
        command.append("--start-torch")
    done = process.capture(command, env=env.variables, check=False, timeout=600)
    try:
        facts = json.loads(done.stdout.splitlines()[-1])
        prefix = Path(facts["prefix"])
    except (IndexError, KeyError, TypeError, ValueError):
        fault = "can't import its torch" if start_torch else "is not a working Python 3"
        last_lines = "\n".join(done.output.strip().splitlines()[-3:])
        raise ToolchainError(f"{program} {fault}:\n{last_lines}", code="broken-python") from None

    import_dirs = []
    for folder in facts["path"]:
        if os.path.isdir(folder) and folder not in facts["stdlib"]:
            import_dirs.append(Path(folder).absolute())
    torch = find_torch([Path(facts["torch"]).parents[1]]) if facts["torch"] else None
    if torch:
        import_dirs.append(torch.site_dir)  # An editable torch is found through a hook.
    return Python(
        python=program,
        implementation=facts["implementation"],
        release=parse_python(facts["version"], str(program)),
        is_debug_build=facts["debug"],
        prefix=prefix,
        base_python=Path(facts["base"]).resolve(),
        include_dir=Path(facts["include"]),
        site_dir=Path(facts["site"]),
        import_dirs=tuple(dict.fromkeys(import_dirs)),
        is_managed=facts["managed"],
        has_pytest=facts["pytest"],
        torch=torch,
        torch_sees_gpu=facts["gpu"],
    )
