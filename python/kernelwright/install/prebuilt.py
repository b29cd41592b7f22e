"""Find a published wheel that works here. Names only decide which wheel is judged first."""

import functools
import heapq
import itertools
import re
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from kernelwright.compat import applies, cuda_in_label, torches_required
from kernelwright.devices import find_gpus
from kernelwright.environment import Environment
from kernelwright.errors import InputError, ProvisionError
from kernelwright.install.sources.order import Wanted
from kernelwright.install.sources.places import File, Offer, offers
from kernelwright.install.target.description import TargetEnvironment, capabilities_to_serve
from kernelwright.install.target.packages import Package, packages_in, visible_packages
from kernelwright.ownership import FolderKind, files_in, scratch_folder
from kernelwright.pipeline.absent_kernels import may_have_kernels
from kernelwright.provision.python_packages import uv
from kernelwright.provision.python_packages.index_settings import Access
from kernelwright.provision.torch.parts import TorchFinder
from kernelwright.record import RECORD_NAME, BuildRecord
from kernelwright.reporting import say
from kernelwright.verify import claims, linkage
from kernelwright.verify.gpus import DriverLevel, Gpu
from kernelwright.verify.judge import is_library, verify
from kernelwright.verify.report import Expectations
from kernelwright.verify.trial_load import started_probe, trial_load
from kernelwright.wheel.archive import file_member, pack
from kernelwright.wheel.contents import Binaries

#: Holds what one install has fetched.
SCRATCH = FolderKind("scratch folder of an install")

#: These say whether a wheel is well made. Whether it works here is for the others, and the load.
_ABOUT_CRAFT = {
    *(claims.NAMES, claims.RECORD, claims.PLATFORM, claims.TORCH_REQUIREMENT),
    *(linkage.RUN_PATHS, linkage.NEEDED, linkage.BUNDLED, linkage.OTHERS, linkage.PRIVATE_RUNTIME),
}
#: When so much has been unpacked in vain, only wheels that are named for this torch are fetched.
_PATIENCE_BYTES = 2 << 30


class Candidate(NamedTuple):
    """A wheel that has been fetched, and unpacked into `folder`."""

    file: File
    folder: Path
    package: Package
    binaries: Binaries
    record: BuildRecord | None

    @property
    def uses_torch(self) -> bool:
        return bool(self.record) or self.binaries.torch_use != "none"

    @property
    def is_for_gpus(self) -> bool:
        if self.record:
            return self.record.backend != "cpu"
        return any(may_have_kernels(each.path) for each in self.binaries.binaries.values())

    @property
    def ships_cuda_sources(self) -> bool:
        """Whether it has those in place of any binary. Beside one, they are a compiler's data."""
        return not self.binaries.binaries and any(self.folder.rglob("*.cu"))


@dataclass
class Found:
    """The result of a search for one package."""

    fitting: Candidate | None = None
    #: A wheel that works, but has no kernels. It serves unless the package should have some.
    without_kernels: Candidate | None = None
    #: The release to compile, with the way to its place.
    sdist: tuple[Wanted, Access] | None = None
    #: How many wheels of an extension did not fit, and how many of any kind could not be had.
    passed_over: int = 0
    unreadable: int = 0
    wasted_bytes: int = 0


@dataclass
class Judge:
    """Judges wheels for one environment."""

    target: TargetEnvironment
    #: The list of --archs.
    archs: str | None
    scratch: Path
    env: Environment

    @functools.cached_property
    def present(self) -> dict[str, Package]:
        """The packages that the environment has."""
        return visible_packages(self.target)

    def search(self, wanted: Wanted, places: Sequence[Access], found: Found, refusal: str) -> None:
        """Add to `found` what the places have, from the newest release down to one with an sdist.

        `refusal` is a reason to take no extension's wheel at all.
        """
        each_place = [offers(wanted, access, self.target, self.env) for access in places]
        merged = heapq.merge(*each_place, key=_release_of, reverse=True)
        for _, group in itertools.groupby(merged, _release_of):
            release = list(group)
            for file in self._likeliest_first(it for offer in release for it in offer.wheels):
                is_long_shot = found.wasted_bytes > _PATIENCE_BYTES and not self._names_torch(file)
                if is_long_shot:
                    say(f"Passed over {file.name}: it was not fetched, as so many have not fitted.")
                elif not (refusal and found.passed_over):  # One showed that it is an extension.
                    self.consider(wanted, file, found, refusal)
                if found.fitting:
                    return
            for offer in release:
                if offer.sdist and not found.sdist:
                    exactly, hashes = f"==={offer.version}", wanted.hashes or offer.sdist.hashes
                    sdist = Wanted(wanted.name, SpecifierSet(exactly), hashes=hashes)
                    found.sdist = sdist, offer.sdist.access
            if found.without_kernels or any(offer.sdist for offer in release):
                return

    def consider(self, wanted: Wanted, file: File, found: Found, refusal: str = "") -> None:
        """Fetch a wheel, and note in `found` what it is good for.

        NVIDIA's libraries have kernels too, so those make an extension only of what the user named.
        """
        file = file._replace(hashes=wanted.hashes or file.hashes)
        try:
            candidate = self._fetched(wanted.name, file)
        except (InputError, ProvisionError) as error:
            found.unreadable += 1
            say(f"Passed over {file.name}: {' '.join(error.message.split())}")
            return
        is_for_gpus = (candidate.uses_torch or wanted.role == "named") and candidate.is_for_gpus
        is_extension = candidate.uses_torch or is_for_gpus
        if is_extension and (reason := refusal or self._misfit(candidate, is_for_gpus)):
            say(f"Passed over {file.name}: {reason}")
            binaries = candidate.binaries.binaries.values()
            found.passed_over += 1
            found.wasted_bytes += sum(each.path.stat().st_size for each in binaries)
            SCRATCH.remove_inside(self.scratch, candidate.folder)
        elif is_for_gpus:
            found.fitting = candidate
        elif not found.without_kernels:
            found.without_kernels = candidate

    def _fetched(self, name: str, file: File) -> Candidate:
        """Have uv unpack a wheel, as it alone knows the user's logins, proxies and certificates."""
        folder = Path(tempfile.mkdtemp(prefix="wheel-", dir=self.scratch))
        command = [
            "pip",
            "install",
            "--no-deps",
            f"--python={self.target.python}",
            f"--target={folder}",
        ]
        line = Wanted(name, location=file.url, hashes=file.hashes).line
        uv.run(command, "fetch it", self.env, requirements=[line], access=file.access)
        package = next((each for each in packages_in(folder) if each.name == name), None)
        if package is None or package.info is None:
            raise InputError("Its metadata can't be read.")
        files = {member: folder / member for member in files_in(folder)}
        binaries = Binaries({member: path for member, path in files.items() if is_library(path)})
        stored = package.info / RECORD_NAME
        record = (
            BuildRecord.from_json(stored.read_bytes(), RECORD_NAME) if stored.exists() else None
        )
        return Candidate(file, folder, package, binaries, record)

    def _misfit(self, candidate: Candidate, is_for_gpus: bool) -> str:
        """Return why a wheel would not work here, or nothing if it does."""
        torch, env, python = self.target.torch, self.env, self.target.python
        needs = [each for each in candidate.package.requires if applies(each, self.target.release)]
        if not (pin := torches_required(needs)).contains(torch.version, prereleases=True):
            return f"It requires torch{pin}, and you have {torch.version}."
        expect = Expectations(find_torches=TorchFinder([torch], None, env))
        if is_for_gpus:
            expect = replace(expect, gpus=self._machine[0], driver=self._machine[1])
        files = {name: candidate.folder / name for name in files_in(candidate.folder)}
        members = {name: file_member(path) for name, path in files.items()}
        with (
            scratch_folder(self.scratch, "packed-") as folder,
            started_probe(python, env, with_torch=candidate.uses_torch) as probe,
        ):
            try:
                wheel = pack(folder / candidate.file.name, members, env, compress=False)
                report = verify(wheel, expect)
            except InputError as error:
                return error.message
            if failure := next(
                (it for it in report.failures if it.check not in _ABOUT_CRAFT), None
            ):
                return replace(failure, advice="").text
            is_unproven = candidate.binaries.torch_use == "tied" and not candidate.record
            if is_unproven and self._names_torch(candidate.file) is False:
                # Classes change their layout between releases, and no symbol shows that.
                return f"It calls torch's C++, and its version is not for torch {torch.release}."
            # A library that is absent now may come with a requirement. The last import will tell.
            external = list(candidate.record.external_libraries if candidate.record else ())
            external += ["*"] if any(each.name not in self.present for each in needs) else []
            ready = probe if candidate.uses_torch else None
            loaded = trial_load(wheel, python, env, external=external, torch_probe=ready)
        failure = next((each for each in loaded if each.status == "failed"), None)
        return replace(failure, advice="").text if failure else ""

    @functools.cached_property
    def _machine(self) -> tuple[list[Gpu], DriverLevel | None]:
        here = find_gpus(self.env)
        capabilities = capabilities_to_serve(self.target, self.archs, here, self.env)
        names = {device.capability: device.name for device in here.devices}
        driver = DriverLevel(str(here.driver), here.driver.cuda) if here.driver else None
        return [Gpu(names.get(each, ""), each) for each in capabilities], driver

    def _likeliest_first(self, files: Iterable[File]) -> list[File]:
        def unlikeliness(file: File) -> tuple[int, int, bool]:
            cuda = cuda_in_label(re.sub(r"(cu\d{3})", r" \1 ", file.name))
            own = self.target.torch.cuda
            names_cuda = cuda and own and cuda.major == own.major
            rank = {True: 0, None: 1, False: 2}
            return rank[self._names_torch(file)], rank[names_cuda], file.name.endswith("-any.whl")

        return sorted(files, key=unlikeliness)

    def _names_torch(self, file: File) -> bool | None:
        """Whether a label such as torch2.11 or pt211 names this torch. None if there is no such."""
        label, (major, minor) = file.name.partition("-")[2], self.target.torch.release
        if not re.search(r"(?:torch|pt)[._]?\d", label):
            return None
        return bool(re.search(rf"(?:torch|pt)[._]?{major}[._]?{minor}(?:\d?(?!\d))", label))


def _release_of(offer: Offer) -> Version:
    return Version(offer.version.public)
