"""From what the settings ask for, such as a range, to exact builds of torch with their toolkits.

The lock file decides first. Our tables answer next, and an index is asked for what they can't know.
"""

import contextlib
import functools
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from kernelwright.cell import TorchSource
from kernelwright.compat import cuda_in_label, cuda_label
from kernelwright.config import Target
from kernelwright.config.values import LATEST, NIGHTLY, is_one_torch
from kernelwright.environment import Environment
from kernelwright.errors import ConfigError, ProvisionError
from kernelwright.matrix import torch_builds
from kernelwright.matrix.torch_builds import Pair, complete, usual_torch
from kernelwright.platforms import Platform
from kernelwright.provision.pins import LOCK_NAME, active_lock, locked_torches
from kernelwright.provision.python_packages.uv import NoSuchWheelError
from kernelwright.provision.python_packages.wheel_parts import Located, locate
from kernelwright.provision.torch.full_install import place_of
from kernelwright.versions import Release, known_torches

_OFFLINE_SWITCHES = ("UV_OFFLINE", "UV_NO_INDEX", "PIP_NO_INDEX")
_IMPATIENT = {"UV_HTTP_TIMEOUT": "5", "UV_HTTP_RETRIES": "1"}


class TorchAxis:
    """Chooses the builds of torch for one project and platform, and notes how it chose."""

    def __init__(
        self,
        project: Path,
        lock_folder: Path,
        platform: Platform,
        notes: list[str],
        env: Environment,
    ) -> None:
        self._project, self._lock_folder, self._platform = project, lock_folder, platform
        self.notes, self._env = notes, env

    def pairs_of(self, target: Target) -> list[Pair]:
        """Return the pairs that a target stands for, with the oldest torch first."""
        wanted = target.torch
        if target.torch_index or target.torch_wheel:
            return [complete(target, self._project, self._platform)]
        if wanted is None or is_one_torch(wanted):
            return [self._pair(wanted or usual_torch(target.cuda), target.cuda, is_named=True)]
        if wanted == NIGHTLY:
            cuda = target.cuda or _newest_usual_cuda()
            return [self._pair(self._newest_nightly(cuda), cuda, is_named=True)]
        versions = self._versions_in(SpecifierSet("" if wanted == LATEST else wanted))
        if not versions:
            oldest, *_, newest = known_torches()
            advice = [f"Releases from {oldest} to {newest} are known.", *self.notes]
            raise ConfigError(
                f"No release of torch is in the range {wanted}.",
                " ".join(advice),
                code="no-such-torch",
            )
        pairs = []
        for version in reversed(versions):
            pairs.append(self._pair(str(version), target.cuda, is_named=False))
            if wanted == LATEST and not pairs[-1].problem:
                return pairs[-1:]
        return pairs[:1] if wanted == LATEST else pairs[::-1]

    @functools.cached_property
    def _locked(self) -> list[tuple[Version, Release]]:
        lock = active_lock(self._lock_folder, self._env)
        return locked_torches(lock, self._platform) if lock else []

    def _versions_in(self, wanted: SpecifierSet) -> list[Version]:
        """Return the newest patch that the range admits of each minor release."""
        known = torch_builds.known_versions()
        if wanted and Version(f"{known[0].major}.{known[0].minor - 1}") in wanted:
            self.notes.append(f"A range starts at torch {known[0]}, the oldest that is supported.")
        locked = _newest_patches([Version(each.public) for each, _ in self._locked], wanted)
        if locked:
            self.notes.append(
                f"{LOCK_NAME} fixes the choice of torch. `kernelwright lock` looks for newer ones."
            )
            # An older release that the lock lacks stays in, so that the stale lock is noticed.
            older = [each for each in known if each < max(locked.values())]
            return sorted((_newest_patches(older, wanted) | locked).values())
        if torch_builds.may_admit_newer(wanted):
            known += self._newer_versions(wanted)
        return sorted(_newest_patches(known, wanted).values())

    def _newer_versions(self, wanted: SpecifierSet) -> list[Version]:
        """Return the newest patch of each release on the index that is newer than our tables."""
        versions = []
        wanted &= f">{torch_builds.known_versions()[-1]}"
        while (found := self._find(str(wanted))) and not Version(found.version).is_prerelease:
            version = Version(Version(found.version).public)
            versions.append(version)
            wanted &= f"<{version.major}.{version.minor}"
        return versions

    def _pair(self, version: str, cuda: Release | None, *, is_named: bool) -> Pair:
        """Pair one version with a CUDA. Indexes often lack other platforms, so there it asks."""
        pair = self._listed_pair(version, cuda, is_named=is_named)
        if pair.problem or not self._platform.tags or self._exists(pair.torch):
            return pair
        problem = f"{place_of(pair.torch)} has no CUDA build of torch {pair.torch.version}"
        return pair._replace(problem=f"For {self._platform}, {problem}.{self._those_that_exist}")

    def _exists(self, torch: TorchSource) -> bool:
        """Whether its index has this torch with CUDA. If that can't be asked, our tables serve."""
        if any(str(locked) == torch.version for locked, _ in self._locked):
            return True
        if not (torch.index or torch_builds.has_cuda_on_pypi(torch.release, torch.platform)):
            return False
        try:
            return bool(self._ask(f"=={torch.version}", torch.index))
        except ProvisionError:
            self.notes.append(
                f"An index could not be asked which torch it has for {self._platform}, so our "
                f"tables serve.{self._those_that_exist}"
            )
            return True

    @functools.cached_property
    def _those_that_exist(self) -> str:
        """A sentence that names the CUDA builds on the user's index, if it has any."""
        versions: list[str] = []
        with contextlib.suppress(ProvisionError):
            while found := self._ask(f"<{Release.of(versions[0])}" if versions else "", None):
                if not torch_builds.has_cuda_on_pypi(Release.of(found[0].version), self._platform):
                    break
                versions.insert(0, found[0].version)
        return f" The package index has CUDA builds of {', '.join(versions)}." if versions else ""

    def _listed_pair(self, version: str, cuda: Release | None, *, is_named: bool) -> Pair:
        """Pair one version with `cuda`, or else with the CUDA of its usual build."""
        parsed = Version(version)
        if parsed.local == "cpu":
            raise ConfigError(
                f"torch {version} has no CUDA, and every cell builds on one that has.",
                f"For a +cpu wheel, use torch {parsed.public} with the backend cpu.",
                code="wrong-torch-build",
            )
        if parsed.is_devrelease and not parsed.local:
            version += f"+{cuda_label(cuda or _newest_usual_cuda())}"
        cuda = cuda or cuda_in_label(version) or self._usual_cuda(parsed)
        pair = complete(Target(cuda, version), self._project, self._platform)
        built_for = cuda_in_label(version)
        if built_for and (Version(version), pair.cuda) in self._locked:
            return self._from_pytorch(pair, built_for)
        if Version(version).local:
            return pair._replace(torch=torch_builds.with_index(pair.torch, self._env))
        if pair.cuda == torch_builds.pypi_cuda(pair.torch.release, self._platform):
            return pair
        return self._other_build(pair, is_named=is_named)

    def _other_build(self, pair: Pair, *, is_named: bool) -> Pair:
        """Find the build for a pair which, by our tables, is not the one on PyPI."""
        version, release = Version(pair.torch.version), pair.torch.release
        on_pypi = torch_builds.pypi_cuda(release, self._platform)
        published = torch_builds.published_cudas(release, self._platform)
        for locked, cuda in self._locked:
            if cuda == pair.cuda and Version(locked.public) == version:
                return self._from_pytorch(pair, cuda) if locked.local else pair
        if pair.cuda in published:
            return self._from_pytorch(pair, pair.cuda)
        if release < min(known_torches()):
            return pair
        is_newer = release > max(known_torches())
        if is_newer:
            on_pypi = self._usual_cuda(version)
            if on_pypi == pair.cuda or (on_pypi is None and is_named):
                return pair._replace(pythons=self._pythons_of(version.public, None))
        if is_newer or self._env.get(torch_builds.MIRROR_VARIABLE):
            build = self._from_pytorch(pair, pair.cuda)
            if pythons := self._pythons_of(build.torch.version, build.torch.index):
                return build._replace(pythons=pythons)
        unknown = f"No build of torch {version} for CUDA {pair.cuda} is known"
        if is_named and on_pypi and on_pypi.major == pair.cuda.major:
            return pair._replace(note=f"{unknown}, so the one for CUDA {on_pypi} is used.")
        others = ", ".join(map(str, published or filter(None, [on_pypi]))) or "others"
        label = cuda_label(pair.cuda)
        return pair._replace(
            problem=f"{unknown}, only for {others}. If there is one, name it as {version}+{label}."
        )

    def _from_pytorch(self, pair: Pair, cuda: Release) -> Pair:
        return pair._replace(torch=torch_builds.from_pytorch(pair.torch, cuda, self._env))

    def _usual_cuda(self, version: Version) -> Release | None:
        """Return the CUDA of a release's usual build, if the tables, lock or index know it."""
        release = Release(version.major, version.minor)
        if release <= max(known_torches()):
            return torch_builds.usual_cuda(release, self._platform)
        for locked, cuda in sorted(self._locked):
            if Version(locked.public) == version:
                return cuda
        if found := self._find(f"=={version}"):
            for each in self._ask(f"=={version}", None, max(found.pythons, default=None)):
                if each.name.startswith(("cuda-toolkit", "nvidia-cuda-runtime")):
                    return Release.of(each.version)
        return None

    def _newest_nightly(self, cuda: Release) -> str:
        versions = [each for each, toolkit in self._locked if toolkit == cuda]
        if not any(each.is_devrelease for each in versions):
            index = torch_builds.pytorch_index(cuda, self._env, nightly=True)
            versions = [Version(each.version) for each in self._ask(">=0.dev0", index)[:1]]
        nightlies = [each for each in versions if each.is_devrelease]
        if not nightlies:
            raise ConfigError(
                f"PyTorch's index has no nightly for CUDA {cuda}.",
                "Name another CUDA version.",
                code="no-such-torch",
            )
        return str(max(nightlies))

    def _pythons_of(self, version: str, index: str | None) -> frozenset[Release]:
        found = self._find(f"=={version}", index)
        return found.pythons if found else frozenset()

    def _find(self, specifier: str, index: str | None = None) -> Located | None:
        """Return the newest torch in a range, or None, with a note if the index can't be asked."""
        try:
            return next(iter(self._ask(specifier, index)), None)
        except ProvisionError as error:
            newest = torch_builds.known_versions()[-1]
            self.notes.append(f"Our tables serve, which end at torch {newest}. {error.message}")
            return None

    def _ask(
        self, specifier: str, index: str | None, needs_for: Release | None = None
    ) -> list[Located]:
        for switch in _OFFLINE_SWITCHES:
            if self._env.switch(switch):
                raise ProvisionError(f"No index is asked, as {switch} is set.")
        variables = tuple({**_IMPATIENT, **self._env.variables}.items())
        answer = ask_index(specifier, index, needs_for, self._platform, variables)
        if isinstance(answer, ProvisionError):
            raise answer
        return answer


@functools.cache
def ask_index(
    specifier: str,
    index: str | None,
    needs_for: Release | None,
    platform: Platform,
    variables: tuple[tuple[str, str], ...],
) -> list[Located] | ProvisionError:
    """Return the newest torch in a range, with what it needs under a Python, or else the failure.

    It writes nothing. A process asks each question once, so that all its plans agree.
    """
    env = Environment(dict(variables), read_only=True)
    try:
        wanted, with_needs = [f"torch{specifier}"], bool(needs_for)
        return locate(wanted, needs_for, index, env, platform=platform, with_needs=with_needs)
    except NoSuchWheelError:
        return []
    except ProvisionError as error:
        return error


def _newest_patches(versions: list[Version], wanted: SpecifierSet) -> dict[Release, Version]:
    admitted = [each for each in sorted(versions) if each in wanted and not each.is_prerelease]
    return {Release(each.major, each.minor): each for each in admitted}


def _newest_usual_cuda() -> Release:
    return known_torches()[max(known_torches())].cuda
