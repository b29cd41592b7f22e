"""Which files go to PyPI, and checks that find beforehand what GitHub or PyPI would refuse."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from packaging.utils import parse_wheel_filename
from packaging.version import Version

from kernelwright.cell import Cell
from kernelwright.compat import torches_required
from kernelwright.config import Config
from kernelwright.environment import Environment
from kernelwright.errors import ConfigError, WrongWheelError, did_you_mean
from kernelwright.reporting import to_stderr
from kernelwright.text import size_text
from kernelwright.verify.judge import verify
from kernelwright.wheel.description import describe_wheel
from kernelwright.wheel.stamping import relabel

#: Each file of a GitHub release must be under 2 GiB, and it has at most 1,000.
GITHUB_SIZE_LIMIT, _GITHUB_FILE_LIMIT = (2 << 30) - 1, 1000
_SIZE_ADVICE = "Build it for fewer archs, or split the archs into sets."


def check_file_count(wheels: int, env: Environment) -> None:
    """Refuse more wheels than a GitHub release holds if one is being made, and else say so."""
    # Each wheel has an SBOM and metadata. The sdist, release.json and SHA256SUMS come on top.
    files = 3 * wheels + 3
    if files <= _GITHUB_FILE_LIMIT:
        return
    problem = (
        f"{wheels} wheels make {files} files, and a GitHub release takes {_GITHUB_FILE_LIMIT}."
    )
    if env.get("GITHUB_REF_TYPE") == "tag":
        raise ConfigError(problem, "Leave cells out with `exclude`.", code="upload-limit")
    to_stderr(problem)


def pypi_cells(config: Config, cells: Sequence[Cell]) -> set[str]:
    """Return the ids of the cells that `pypi-cell` names: one cell, or all of one channel."""
    if config.pypi_cell is None:
        return set()
    chosen = {cell.id for cell in cells if config.pypi_cell in (cell.id, cell.label)}
    if not chosen:
        names = {name for cell in cells for name in (cell.id, cell.label)}
        raise ConfigError(
            f"{config.origin}pypi-cell: there is no cell or channel {config.pypi_cell!r}.",
            did_you_mean(config.pypi_cell, names),
        )
    return chosen


def choose_for_pypi(
    combined: Sequence[Path], of_one_cell: Sequence[Path], config: Config
) -> tuple[list[Path], list[str]]:
    """Return the wheels for PyPI, and what the maintainer should know about that choice.

    Those that `pypi-cell` names are taken only if there is no combined wheel within the limit.
    """
    limit = config.pypi_size_limit
    too_large = [wheel for wheel in combined if wheel.stat().st_size > limit]
    if combined and not (too_large and of_one_cell):
        return list(combined), []
    notes = [
        f"{wheel.name} is {size_text(wheel.stat().st_size)}, over the limit of {size_text(limit)} "
        "for PyPI, so the wheels of pypi-cell go there instead."
        for wheel in too_large
    ]
    for wheel in of_one_cell[:1]:
        described = describe_wheel(wheel)
        if described.record and described.record.torch_abi == "tied":
            torches = torches_required(each for each in described.requirements if not each.marker)
            cure = "" if combined else " With `combine = true`, one wheel serves every torch."
            notes.append(
                f"The wheel for PyPI pins torch{torches}, so pip replaces any other torch that a "
                f"user has.{cure}"
            )
    return list(of_one_cell), notes


def require_verified(wheel: Path) -> None:
    """Verify a relabelled copy of a wheel, and raise WrongWheelError if it fails.

    No archs are requested here, as the build has already checked the binaries against its request.
    """
    report = verify(wheel)
    if not report.ok:
        raise WrongWheelError("\n".join([f"{wheel.name}:", *map(str, report.failures)]))


def copy_for_pypi(file: Path, folder: Path, config: Config, env: Environment) -> Path:
    """Copy a file into `folder`, without a local version. Raise if PyPI would refuse it."""
    folder.mkdir(exist_ok=True)
    is_wheel = file.suffix == ".whl"
    if is_wheel and (version := parse_wheel_filename(file.name)[1]).local:
        copy = relabel(file, Version(version.public), folder, env)
    else:
        copy = Path(shutil.copy(file, folder))
    advice = f"{_SIZE_ADVICE} If PyPI has raised your limit, set pypi-size-limit."
    if config.combine and not config.pypi_cell:
        advice += " With pypi-cell, that cell's wheel goes to PyPI instead."
    require_size(copy, config.pypi_size_limit, "PyPI", advice)
    problem = "a local version" if "+" in copy.name else None
    if is_wheel:
        require_verified(copy)
        problem = problem or _refused_in(copy)
    if problem:
        raise WrongWheelError(
            f"PyPI would refuse {copy.name}, as it has {problem}.",
            "Change that, or leave out pypi-cell.",
            code="upload-limit",
        )
    return copy


def _refused_in(wheel: Path) -> str | None:
    """Return what PyPI would object to in a wheel's tags or requirements, or None."""
    described = describe_wheel(wheel)
    platforms = [tag.platform for tag in described.tags if tag.platform.startswith("linux_")]
    if platforms:
        return f"the platform tag {platforms[0]}"
    direct = [each for each in described.requirements if each.url]
    return f"a requirement by address, on {direct[0].name}" if direct else None


def require_size(file: Path, limit: int, place: str, advice: str = _SIZE_ADVICE) -> None:
    size = file.stat().st_size
    if size <= limit:
        return
    message = f"{file.name} is {size_text(size)}, and the limit for {place} is {size_text(limit)}."
    if file.suffix == ".whl":
        shares = verify(file).sizes.per_arch.items()
        message += "".join(f"\n  {arch}: {size_text(share)}" for arch, share in shares)
    raise WrongWheelError(message, advice, code="upload-limit")
