"""Find and read the file that declares a package's kernels. The package itself is not imported."""

import runpy
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from kernelwright.config import Config, load_config
from kernelwright.errors import ConfigError, InputError, KernelwrightError, did_you_mean
from kernelwright.jit.machine import package_folder
from kernelwright.jit.spec import Kernels, Spec

USUAL_NAME = "_kernels.py"


def find_kernels(target: str) -> Kernels:
    """Return the kernels of an installed package or module, a project's folder, or a file."""
    path = Path(target)
    if path.suffix == ".py" and path.is_file():
        return read_kernels(path)
    if all(part.isidentifier() for part in target.split(".")):
        top, *inner = target.split(".")
        base = Path(folder, *inner) if (folder := package_folder(top)) else None
        for file in (base / USUAL_NAME, base.with_suffix(".py")) if base else ():
            if file.is_file():
                return read_kernels(file)
    if path.is_dir():
        usual = path / USUAL_NAME
        return read_kernels(usual) if usual.is_file() else kernels_of(path, load_config(path))
    raise InputError(
        f"No kernels were found in {target!r}.",
        f"Name an installed package that has a {USUAL_NAME}, the module or file that declares "
        "them, or a project's folder.",
        code="no-kernels",
    )


def kernels_of(project: Path, config: Config) -> Kernels:
    return read_kernels(declaration_of(project, config))


def declaration_of(project: Path, config: Config) -> Path:
    """Return the file that the project's `kernels` setting names."""
    if not config.kernels:
        raise ConfigError(
            f"The project in {project} declares no kernels.",
            f'Set kernels = "mypkg/{USUAL_NAME}" under [tool.kernelwright].',
            code="no-kernels",
        )
    if not (project / config.kernels).is_file():
        raise ConfigError(f"{config.origin}kernels: there is no file {project / config.kernels}.")
    return project / config.kernels


def read_kernels(file: Path) -> Kernels:
    """Run a declaring file, and return the one Kernels object that it makes."""
    try:
        values = runpy.run_path(str(file.absolute())).values()
    except KernelwrightError:
        raise
    except Exception as error:
        raise InputError(
            f"{file} failed: {type(error).__name__}: {error}",
            "It is run by itself, where torch and its own package may be missing.",
        ) from None
    found = list(dict.fromkeys(each for each in values if isinstance(each, Kernels)))
    if len(found) != 1:
        raise InputError(
            f"{file} has {len(found)} Kernels objects, where one is due.",
            'Write kernels = Kernels("mypkg", __file__).',
        )
    return found[0]


def select(specs: Sequence[Spec], patterns: Sequence[str], origin: str) -> list[Spec]:
    """Return the kernels whose name or family matches a pattern. No pattern selects all."""

    def matches(spec: Spec, pattern: str) -> bool:
        return any(fnmatchcase(name, pattern) for name in (spec.name, spec.family or spec.name))

    for pattern in patterns:
        if not any(matches(spec, pattern) for spec in specs):
            names = {(spec.family or spec.name).replace("_", "-") for spec in specs}
            advice = did_you_mean(pattern, names).replace("-", "_")
            raise InputError(
                f"{origin}: there is no kernel {pattern!r}.", advice, code="no-kernels"
            )
    return [spec for spec in specs if not patterns or any(matches(spec, p) for p in patterns)]
