"""The settings that a project's habits call for. `init` writes them, and `install` applies them."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kernelwright.config import Config
from kernelwright.data import table
from kernelwright.project.build_switches import switches_in
from kernelwright.project.declared import build_requirements
from kernelwright.project.setup_script import read_setup_script
from kernelwright.versions import Release, cxx_std_of, known_torches

_BARE_KEY = re.compile(r"[\w-]+", re.ASCII)
_BUILD_FILES = ("CMakeLists.txt", "Makefile", "meson.build")
_ARCHS_IN_BUILD_FILE = re.compile(rb'CUDA_ARCHITECTURES\s+"?\d|arch[= ](?:sm|compute)_')
_ARCH_FLAG = re.compile(r"^--?(?:gencode|generate-code|arch|gpu-architecture)\b|arch=compute_")
#: A build has these anyway: the first two as tools, and numpy from beside its torch.
_AT_HAND = {"packaging", "setuptools", "numpy"}


class Setting(NamedTuple):
    key: str
    value: Any
    #: A sentence that says why the project needs it.
    reason: str

    def as_toml(self) -> str:
        return f"{self.key} = {_toml(self.value)}"


def needed_settings(project: Path, config: Config, torch: Release | None = None) -> list[Setting]:
    """Return what the project needs to build against this torch, or else against any."""
    script = read_setup_script(project / "setup.py")
    settings = []
    if _has_arch_flags(script.texts, project):
        reason = "The project has arch flags of its own, which are replaced."
        settings.append(Setting("arch-flags", "override", reason))
    elif torch:  # An install is for these GPUs, however the script comes by its flags.
        settings.append(
            Setting("arch-flags", "override", "Your archs win over any of the project's.")
        )
    if standards := re.findall(r"-std=\w+\+\+(\d\d)", " ".join(script.texts)):
        torches = [torch] if torch else sorted(known_torches())
        settings += _newer_standards(min(map(int, standards)), torches)
    if switches := switches_in(script):
        reason = "These variables make setup.py compile its kernels."
        settings.append(Setting("env", switches, reason))
    imported = {module.partition(".")[0] for module in script.modules} - _AT_HAND
    packages = sorted(filter(None, map(package_with, imported)))
    declared = " ".join(build_requirements(project, config)).lower().replace("_", "-")
    if missing := [name for name in packages if name not in declared]:
        settings.append(Setting("build-requires", missing, "setup.py imports these."))
    return settings


def package_with(module: str) -> str | None:
    """Return the package of a well-known module. Any other name may be a stranger's on an index."""
    known: dict[str, str] = table("packages")["modules"]
    return known.get(module)


def _has_arch_flags(texts: Sequence[str], project: Path) -> bool:
    """Tell whether setup.py's texts, or a CMake, make or meson file beside it, name archs."""
    if any(map(_ARCH_FLAG.search, texts)):
        return True
    build_files = filter(Path.is_file, map(project.joinpath, _BUILD_FILES))
    return any(_ARCHS_IN_BUILD_FILE.search(each.read_bytes()) for each in build_files)


def _newer_standards(pinned: int, torches: Sequence[Release]) -> Iterator[Setting]:
    """Yield the settings that raise a pinned C++ standard to what each of these torches needs."""
    oldest, *later = torches
    standard = max(pinned, cxx_std_of(oldest))
    if standard > pinned:
        yield Setting("cxx-std", standard, f"setup.py pins C++{pinned}, which torch refuses.")
    overrides = []
    for torch in later:
        if cxx_std_of(torch) > standard:
            standard = cxx_std_of(torch)
            overrides.append({"torch": f">={torch}", "cxx-std": standard})
    if overrides:
        reason = f"setup.py pins C++{pinned}, which newer torches refuse."
        yield Setting("overrides", overrides, reason)


def _toml(value: object) -> str:
    """Spell a value in TOML, whose strings and numbers include JSON's."""
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    if isinstance(value, dict):
        pairs = [
            f"{name if _BARE_KEY.fullmatch(name) else _toml(name)} = {_toml(item)}"
            for name, item in value.items()
        ]
        return f"{{ {', '.join(pairs)} }}"
    return json.dumps(value, ensure_ascii=False)
