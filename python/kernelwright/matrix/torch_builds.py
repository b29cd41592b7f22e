"""Which builds of torch exist, on which index, and for which toolkit and Python, by our tables."""

import os
from pathlib import Path
from typing import NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.utils import InvalidWheelFilename, parse_wheel_filename
from packaging.version import Version

from kernelwright.cell import TorchSource
from kernelwright.compat import cuda_in_label, cuda_label
from kernelwright.config import Target
from kernelwright.config.values import LATEST, NIGHTLY, is_one_torch
from kernelwright.data import table
from kernelwright.environment import Environment
from kernelwright.errors import ConfigError
from kernelwright.platforms import Platform, platform_in
from kernelwright.versions import FreeThreaded, Release, abi_tag, known_cudas, known_torches

PYTORCH_INDEX = "https://download.pytorch.org/whl"
MIRROR_VARIABLE = "KERNELWRIGHT_TORCH_INDEX"

_RECENT_RELEASES = 4
#: Before these releases, PyPI's torch for such a platform has no CUDA.
_FIRST_CUDA_ON_PYPI = {"aarch64": Release(2, 11)}


def known_versions() -> list[Version]:
    """Return every patch of each release in our tables, oldest first."""
    return sorted(
        Version(f"{release}.{patch}")
        for release, facts in known_torches().items()
        for patch in range(facts.newest_patch + 1)
    )


def may_admit_newer(wanted: SpecifierSet) -> bool:
    """Whether a range reaches beyond the newest torch in our tables."""
    newest = known_versions()[-1]
    for clause in wanted:
        is_cap = clause.operator in ("<", "<=", "==", "~=") and not clause.contains(newest)
        if is_cap and Version(clause.version.removesuffix(".*")) <= newest:
            return False
    return True


def torches_to_start_with(admitted: SpecifierSet) -> str:
    """Return a range of all that a project admits, or of the last few if it names no oldest."""
    versions = list(admitted.filter(known_versions()))
    if not versions:
        return torches_to_start_with(SpecifierSet())
    releases = sorted({Release(each.major, each.minor) for each in versions})
    names_oldest = any(each.operator not in ("<", "<=", "!=") for each in admitted)
    oldest = releases[0] if names_oldest else releases[-_RECENT_RELEASES:][0]
    # A lower bound is met by the newest patch of that release, so only the other clauses stay.
    others = sorted(str(each) for each in admitted if each.operator not in (">", ">="))
    return ",".join([f">={oldest}", *others]).replace("===", "==")


def published_cudas(release: Release, platform: Platform) -> tuple[Release, ...]:
    """Return the CUDA versions for which PyTorch builds this release."""
    facts = known_torches().get(release)
    if facts is None:
        return ()
    return facts.aarch64_cudas if platform.machine == "aarch64" else facts.cudas


def has_cuda_on_pypi(release: Release, platform: Platform) -> bool:
    return release >= _FIRST_CUDA_ON_PYPI.get(platform.machine, release)


def pypi_cuda(release: Release, platform: Platform) -> Release | None:
    """Return the CUDA of this release's build on PyPI, if it is known to have one."""
    facts = known_torches().get(release)
    return facts.cuda if facts and has_cuda_on_pypi(release, platform) else None


def usual_cuda(release: Release, platform: Platform) -> Release | None:
    """Return the CUDA that most users of this release have."""
    facts, published = known_torches().get(release), published_cudas(release, platform)
    if facts is None:
        return None
    return facts.cuda if facts.cuda in published else published[0]


def pytorch_index(cuda: Release, env: Environment, *, nightly: bool = False) -> str:
    """Return the address of PyTorch's own index for this CUDA, or of the user's mirror of it."""
    root = env.get(MIRROR_VARIABLE) or PYTORCH_INDEX
    if "://" not in root:
        root = Path(root).absolute().as_uri()
    channel = "/nightly" if nightly else ""
    return f"{root.rstrip('/')}{channel}/{cuda_label(cuda)}"


def from_pytorch(torch: TorchSource, cuda: Release, env: Environment) -> TorchSource:
    """Return the build of this torch for this CUDA that PyTorch's own index has."""
    parsed = Version(torch.version)
    index = pytorch_index(cuda, env, nightly=parsed.is_devrelease)
    return TorchSource(f"{parsed.public}+{cuda_label(cuda)}", index, platform=torch.platform)


def with_index(torch: TorchSource, env: Environment) -> TorchSource:
    """Say where a torch such as 2.11.0+cu128 comes from, unless it has a place already."""
    version = Version(torch.version)
    cuda = cuda_in_label(version.local or "")
    if torch.index or torch.wheel or cuda is None or version.local != cuda_label(cuda):
        return torch
    if cuda == pypi_cuda(torch.release, torch.platform) and not version.is_prerelease:
        return TorchSource(version.public, platform=torch.platform)
    return from_pytorch(torch, cuda, env)


DEFAULT_TARGET = Target(cuda=Release(13, 0))


class Pair(NamedTuple):
    """A toolkit and the build of torch that goes with it."""

    cuda: Release
    torch: TorchSource
    #: Why it makes no cell, if PyTorch publishes no such build.
    problem: str = ""
    #: What the user should know about its cells.
    note: str = ""
    #: The Pythons that an index has it for, where our tables don't tell.
    pythons: frozenset[Release] = frozenset()


def complete(target: Target, project: Path, platform: Platform | None = None) -> Pair:
    """Fill in what a target with one exact torch leaves out, from our tables alone."""
    wheel = project / os.path.expanduser(target.torch_wheel) if target.torch_wheel else None
    version = target.torch or (_version_of(wheel) if wheel else usual_torch(target.cuda))
    torch = TorchSource(version, target.torch_index, wheel, platform or Platform.here())
    cuda = target.cuda or _cuda_of(torch)
    if cuda is None:
        raise ConfigError(f"The CUDA version of torch {version} is not known.", "Name it as well.")
    if cuda < known_cudas()[-1] and cuda not in known_cudas():
        known = ", ".join(map(str, known_cudas()))
        raise ConfigError(f"CUDA {cuda} can't be provisioned.", f"Choose from {known}.")
    return Pair(cuda, torch)


def misfit(pair: Pair, python: Release, stable_abi: Release | None) -> str | None:
    """Say why this toolkit, torch and Python can't make a cell, if our tables know a reason."""
    torch, built_for = pair.torch, _cuda_of(pair.torch)
    facts = known_torches().get(torch.release)
    if pair.problem:
        return pair.problem
    if pair.pythons and python not in pair.pythons:
        listed = ", ".join(sorted(map(str, pair.pythons)))
        return f"torch {torch.version} exists for Python {listed}, not {python}."
    if built_for and built_for.major != pair.cuda.major:
        return (
            f"torch {torch.version} is built for CUDA {built_for}, not {pair.cuda}. "
            "Name another build of it with torch-index or torch-wheel."
        )
    if facts and not torch.wheel and not facts.oldest_python <= python <= facts.newest_python:
        span = f"{facts.oldest_python} to {facts.newest_python}"
        return f"torch {torch.release} exists for Python {span}, not {python}."
    is_free_threaded = isinstance(python, FreeThreaded)
    if facts and not torch.wheel and is_free_threaded and python < facts.oldest_free_threaded:
        return f"torch {torch.release} does not exist for Python {python}."
    if torch.wheel and not _is_for(torch.wheel, python):
        return f"{torch.wheel.name} is not for Python {python}."
    if torch.wheel and platform_in(torch.wheel.name) not in (None, torch.platform):
        return f"{torch.wheel.name} is not for {torch.platform}."
    if stable_abi and torch.release < stable_abi:
        return f"The project targets the stable ABI of torch {stable_abi}, after {torch.release}."
    return None


def is_selected(torch: TorchSource, wanted: str) -> bool:
    """Whether this torch is one that a version, a range or `nightly` picks out."""
    version = Version(torch.version)
    if is_one_torch(wanted):
        return wanted in (torch.version, version.public, str(torch.release), f"{version.public}.0")
    if wanted == NIGHTLY:
        return version.is_devrelease
    # A nightly counts as the release that it leads to.
    return wanted != LATEST and version.base_version in SpecifierSet(wanted)


def _cuda_of(torch: TorchSource) -> Release | None:
    if labelled := cuda_in_label(f"{torch.version} {torch.index} {torch.wheel}"):
        return labelled
    facts = known_torches().get(torch.release)
    return facts.cuda if facts and not (torch.index or torch.wheel) else None


def usual_torch(cuda: Release | None) -> str:
    """Return the torch for a target that names only its CUDA."""
    usual = {Release.of(each): torch for each, torch in table("pins")["usual_torch"].items()}
    fitting = [each for each in usual if cuda and each.major == cuda.major]
    if not cuda or not fitting:
        raise ConfigError(f"No torch is known for CUDA {cuda or 'of no version'}.", "Name one.")
    return str(usual[max((each for each in fitting if each <= cuda), default=min(fitting))])


def _is_for(wheel: Path, python: Release) -> bool:
    is_free_threaded = f"-cp3{python.minor}t-" in wheel.name
    return f"-{abi_tag(python)}-" in wheel.name and is_free_threaded == isinstance(
        python, FreeThreaded
    )


def _version_of(wheel: Path) -> str:
    try:
        return str(parse_wheel_filename(wheel.name)[1])
    except InvalidWheelFilename as error:
        raise ConfigError(f"torch-wheel: {error}.", "Keep the wheel's own file name.") from None
