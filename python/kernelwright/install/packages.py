"""Install a built wheel with its other requirements, and leave the environment's torch alone."""

from __future__ import annotations

import importlib.metadata
import tempfile
from collections.abc import Sequence
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from kernelwright.environment import Environment
from kernelwright.files import write_atomically
from kernelwright.install.target import TargetEnvironment
from kernelwright.provision.python_packages import uv
from kernelwright.provision.python_packages.requirements import parse_requirements
from kernelwright.reporting import say

#: torch reaches these through extras of a metapackage, and loads exactly the versions it names.
_METAPACKAGE = "cuda-toolkit"


def install_wheel(
    wheel: Path, target: TargetEnvironment, env: Environment, extras: Sequence[str] = ()
) -> None:
    """Install the wheel and what it requires, and say which other packages that changed."""
    name = parse_wheel_filename(wheel.name)[0]
    wanted = Requirement(f"{name}[{','.join(extras)}] @ {wheel.as_uri()}")
    before = uv.installed_packages(target.import_dirs)
    pinned = _pinned_by("torch", target)
    # uv sees only the folder that it installs into, and would add a torch that lies elsewhere.
    visible = uv.installed_packages([target.site_dir])
    own_torch = [each for each in visible if each.startswith("torch==")]
    if not own_torch:
        _install(wanted, target, env, excluded=["torch", *pinned], constraints=[])
    else:
        try:
            # The constraint picks the release of a package such as torchvision that fits.
            _install(wanted, target, env, excluded=pinned, constraints=own_torch)
        except uv.NoSuchWheelError:
            _install(wanted, target, env, excluded=["torch", *pinned], constraints=[])
            say(f"Warning: a requirement of {name} asks for another torch. Yours was kept.")
    added = set(uv.installed_packages([target.site_dir])).difference(before)
    if others := [each for each in added if canonicalize_name(each.partition("==")[0]) != name]:
        say(f"Also installed: {', '.join(sorted(others))}")


def _install(
    wanted: Requirement,
    target: TargetEnvironment,
    env: Environment,
    *,
    excluded: list[str],
    constraints: list[str],
) -> None:
    name = wanted.name
    with tempfile.TemporaryDirectory(prefix="kernelwright-") as folder:
        command = ["pip", "install", f"--python={target.python}", f"--reinstall-package={name}"]
        for option, lines in (("excludes", excluded), ("constraints", constraints)):
            write_atomically(Path(folder, option), "\n".join(lines))
            command.append(f"--{option}={Path(folder, option)}")
        advice = f"The wheel was built. To install it alone: pip install --no-deps {wanted.url}"
        uv.run([*command, "--", str(wanted)], f"install {name}", env, advice)


def _pinned_by(package: str, target: TargetEnvironment) -> list[str]:
    """Return the installed packages of which `package` needs one version, such as its cuBLAS."""
    path = [str(each) for each in target.import_dirs]
    found = next(iter(importlib.metadata.distributions(name=package, path=path)), None)
    texts = (found.requires if found else None) or []
    if package == _METAPACKAGE:
        texts = [text.partition(";")[0] for text in texts]
    pinned = []
    for needed in parse_requirements(texts, target.release):
        is_pin = any(clause.operator == "==" for clause in needed.specifier)
        if is_pin and any(importlib.metadata.distributions(name=needed.name, path=path)):
            pinned.append(needed.name)
    if _METAPACKAGE in pinned and package != _METAPACKAGE:
        pinned += _pinned_by(_METAPACKAGE, target)
    return pinned
