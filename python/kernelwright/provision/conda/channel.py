"""Installing conda-forge packages through py-rattler, with no conda on the machine."""

import functools
import json
import platform as this_machine
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kernelwright import process
from kernelwright.data import table
from kernelwright.environment import Environment
from kernelwright.errors import ProvisionError
from kernelwright.platforms import Platform
from kernelwright.provision.home import using_downloads
from kernelwright.provision.install_dir import InstallDir
from kernelwright.provision.pins import LOCK_NAME, RELOCK, CondaPackage, Pins, Prefixes
from kernelwright.reporting import masked
from kernelwright.versions import Release

_CHANNEL_VARIABLE = "KERNELWRIGHT_CONDA_CHANNEL"
_TIMEOUT_VARIABLE = "KERNELWRIGHT_CONDA_TIMEOUT"
_DEFAULT_TIMEOUT_SECONDS = 120
#: The kernel of AlmaLinux 8, on which manylinux_2_28 is based.
_OLDEST_KERNEL = "4.18"


#: Gives the packages that meet these specs, for this folder of an install.
Fetch = Callable[[Sequence[str], str], list[CondaPackage]]


class UnavailableError(ProvisionError):
    """The channel answered, but has no packages that fit."""

    code = "no-fitting-package"


class CondaInstall(NamedTuple):
    """How to install one tool from conda-forge, or to resolve it for the lock file."""

    #: The place under the home, such as toolchains/cuda-13.0. Its name is the key in a lock file.
    stem: Path
    #: These three are as for `InstallDir.named`.
    recipe: list[str]
    description: str
    essential: str
    #: Decides which packages the install holds, unless a lock file does.
    choose: Callable[[Fetch], Prefixes]
    #: Completes the install in this prefix, and returns the packages to record for it.
    finish: Callable[[Path, Prefixes], list[CondaPackage]] = lambda prefix, packages: packages[""]
    #: The platform of the main prefix, by default this machine's. Further ones are always native.
    platform: Platform | None = None

    def fetch(
        self, specs: Sequence[str], folder: str, prefix: Path | None, env: Environment
    ) -> list[CondaPackage]:
        """Install the packages of one of its folders. With no prefix, only list them."""
        return install(specs, prefix and prefix / folder, env, None if folder else self.platform)

    def directory(self, env: Environment, pins: Pins) -> InstallDir:
        """Return the install's folder. Under a lock, the usual one serves if it holds the same."""
        pinned, stem = pins.prefixes(self.stem.name), env.home / self.stem
        usual = InstallDir.named(stem, self.recipe, self.description, self.essential)
        if not pinned or _holds(usual, pinned):
            return usual
        recipe = [*self.recipe, *map(repr, pinned.items())]
        return InstallDir.named(stem, recipe, self.description, self.essential)

    def ensure(self, env: Environment, pins: Pins) -> tuple[Path, list[CondaPackage]]:
        """Install the tool unless it is there, and return its prefix and its packages."""
        directory = self.directory(env, pins)
        prefix = directory.folder

        def install_all() -> list[CondaPackage]:
            pinned = pins.prefixes(self.stem.name)
            fetch = functools.partial(self.fetch, prefix=prefix, env=env)
            for folder, packages in pinned.items():
                _install_exactly(packages, folder, fetch)
            return self.finish(prefix, pinned or self.choose(fetch))

        return prefix, [CondaPackage(*row) for row in directory.ensure(install_all, env)]


def _holds(directory: InstallDir, pinned: Prefixes) -> bool:
    """Whether an install has just the pinned packages. Of a further prefix it may record a part."""
    recorded = {CondaPackage(*row) for row in directory.contents() or ()}
    has_each_prefix = all(recorded.intersection(each) for each in pinned.values())
    return has_each_prefix and set(pinned[""]) <= recorded <= set().union(*pinned.values())


def _install_exactly(packages: list[CondaPackage], folder: str, fetch: Fetch) -> None:
    specs = [
        f"{each.name} =={each.version} {each.build}[sha256={each.sha256}]" for each in packages
    ]
    try:
        others = set(fetch(specs, folder)) - set(packages)
    except UnavailableError as error:
        message = f"The channel lacks a package with the version and hash in {LOCK_NAME}"
        raise ProvisionError(f"{message}: {error.output}", RELOCK, code="not-in-lock") from None
    if others:
        names = ", ".join(sorted(f"{each.name} {each.version}" for each in others))
        raise ProvisionError(f"{LOCK_NAME} does not admit {names}.", RELOCK, code="not-in-lock")


def install(
    specs: Sequence[str], prefix: Path | None, env: Environment, platform: Platform | None = None
) -> list[CondaPackage]:
    """Install the packages that meet `specs`, and list them. With no prefix, only list them."""
    channel = env.get(_CHANNEL_VARIABLE) or "conda-forge"
    platform = platform or Platform.here()
    if prefix:
        _require_glibc()
    with tempfile.TemporaryDirectory(prefix="kernelwright-") as scratch:
        answer = _ask_worker(
            env,
            specs=specs,
            prefix=str(prefix or ""),
            channel=channel,
            cache=str(env.home / "downloads/packages"),
            # rattler stores each list with its address, and so with any login that this has.
            lists=str(env.home / "downloads/repodata") if masked(channel) == channel else scratch,
            subdir=platform.conda_subdir,
            machine=_baseline_machine(platform),
            patience=env.count(_TIMEOUT_VARIABLE) or _DEFAULT_TIMEOUT_SECONDS,
        )
    if "packages" in answer:
        return sorted(CondaPackage(*row) for row in answer["packages"])
    wanted = ", ".join(specs)
    if answer["error"] == "stalled":
        raise ProvisionError(
            f"The conda channel {channel} timed out: {answer['message']}.",
            f"Check the network and any mirror or proxy, or set {_CHANNEL_VARIABLE} to another "
            f"mirror. To wait longer, set {_TIMEOUT_VARIABLE} to a number of seconds.",
            code="download-stalled",
        )
    if answer["error"] == "SolverError":
        cause = answer["message"].partition("\n")[0]  # the rest lists every other version
        raise UnavailableError(
            f"{channel} can't supply {wanted}.\n{cause}",
            "Choose a version that it has, or build with an installed one in system mode.",
            cause,
        )
    raise ProvisionError(
        f"Could not install {wanted} from {channel}: {answer['message']}",
        f"Check the network and the free space in {env.home}. "
        f"To use a mirror of conda-forge, set {_CHANNEL_VARIABLE} to its URL or folder.",
    )


def _baseline_machine(platform: Platform) -> list[tuple[str, str, str]]:
    """The virtual packages to solve for, each as name, version and build.

    They describe the oldest machine that we support, and never this one, so that a lock file or
    a home suits every machine. There is no `__cuda`, as compiling needs no driver.
    """
    return [
        ("__unix", "0", "0"),
        ("__linux", _OLDEST_KERNEL, "0"),
        ("__glibc", table("pins")["glibc"], "0"),
        ("__archspec", "1", platform.machine),
    ]


def _require_glibc() -> None:
    needed = table("pins")["glibc"]
    library, version = this_machine.libc_ver()
    if library != "glibc" or Release.of(version) < Release.of(needed):
        found = f"{library} {version}".strip() or "another C library"
        raise ProvisionError(
            f"The toolchains need glibc {needed} or newer, and this machine has {found}.",
            "Build on a newer system or in a container, or use system mode.",
            code="unsupported-machine",
        )


def _ask_worker(env: Environment, **request: object) -> Any:
    worker = Path(__file__).with_name("rattler_worker.py")
    # Every user of the machine could read an argument.
    told = {"_REQUEST": json.dumps({**request, "import_path": list(map(str, sys.path))})}
    with using_downloads(env):
        done = process.capture(
            [sys.executable, "-I", worker], env={**env.variables, **told}, check=False
        )
    try:
        return json.loads(done.stdout)
    except ValueError:
        return {"error": "crash", "message": f"exit status {done.status}. {done.stderr[-500:]}"}
