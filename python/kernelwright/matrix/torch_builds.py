"""Which builds of torch PyTorch publishes, and on which index, as far as our tables know."""

from __future__ import annotations

import platform
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from kernelwright.cell import TorchSource
from kernelwright.compat import cuda_in_label, cuda_label
from kernelwright.environment import Environment
from kernelwright.versions import Release, known_torches

PYTORCH_INDEX = "https://download.pytorch.org/whl"
MIRROR_VARIABLE = "KERNELWRIGHT_TORCH_INDEX"

_RECENT_RELEASES = 4
#: Before this release, PyPI's torch for aarch64 has no CUDA.
_FIRST_AARCH64_CUDA_ON_PYPI = Release(2, 11)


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


def published_cudas(release: Release) -> tuple[Release, ...]:
    """Return the CUDA versions for which PyTorch builds this release for this kind of machine."""
    facts = known_torches().get(release)
    if facts is None:
        return ()
    return facts.aarch64_cudas if platform.machine() == "aarch64" else facts.cudas


def pypi_cuda(release: Release) -> Release | None:
    """Return the CUDA of this release's build on PyPI, if it is known to have one."""
    facts = known_torches().get(release)
    lacks_cuda = platform.machine() == "aarch64" and release < _FIRST_AARCH64_CUDA_ON_PYPI
    return facts.cuda if facts and not lacks_cuda else None


def usual_cuda(release: Release) -> Release | None:
    """Return the CUDA that most users of this release have, on this kind of machine."""
    facts, published = known_torches().get(release), published_cudas(release)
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


def from_pytorch(version: str, cuda: Release, env: Environment) -> TorchSource:
    """Return the build of this version for this CUDA that PyTorch's own index has."""
    parsed = Version(version)
    index = pytorch_index(cuda, env, nightly=parsed.is_devrelease)
    return TorchSource(f"{parsed.public}+{cuda_label(cuda)}", index)


def with_index(torch: TorchSource, env: Environment) -> TorchSource:
    """Say where a torch such as 2.11.0+cu128 comes from, unless it has a place already."""
    version = Version(torch.version)
    cuda = cuda_in_label(version.local or "")
    if torch.index or torch.wheel or cuda is None or version.local != cuda_label(cuda):
        return torch
    if cuda == pypi_cuda(torch.release) and not version.is_prerelease:
        return TorchSource(version.public)
    return from_pytorch(torch.version, cuda, env)
