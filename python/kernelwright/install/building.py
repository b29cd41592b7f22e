"""Compile the sources of an install, each with the other packages that its build needs."""

import contextlib
import shutil
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from packaging.utils import canonicalize_name

from kernelwright.builder.diagnosis import missing_module
from kernelwright.config.loading import GivenSettings
from kernelwright.config.model import OutsideSettings
from kernelwright.data import table
from kernelwright.environment import Environment
from kernelwright.errors import ProvisionError
from kernelwright.files import sha256_of, write_atomically
from kernelwright.install import lazy
from kernelwright.install.choices import Choice, Chooser
from kernelwright.install.remedies import with_needed_settings, with_remedy
from kernelwright.install.sources.fetching import Source
from kernelwright.install.sources.order import Wanted
from kernelwright.install.target.description import TargetEnvironment, TargetRun, cell_for, dist_for
from kernelwright.install.target.packages import packages_in
from kernelwright.ownership import remove_recognised
from kernelwright.pipeline.absent_kernels import (
    NoKernelsError,
    PurePythonError,
    compiles_at_run_time,
)
from kernelwright.pipeline.status import Watch
from kernelwright.project.checkout.git import submodule_notes
from kernelwright.project.declared import build_requirements
from kernelwright.project.own_torch import declared_requirements
from kernelwright.project.planning import Project
from kernelwright.project.setup_script import read_setup_script
from kernelwright.provision.install_dir import InstallDir
from kernelwright.provision.python_packages.uv import parse_requirements
from kernelwright.reporting import say
from kernelwright.wheel.archive import open_wheel


@dataclass(frozen=True)
class Options:
    """How the packages of an install are built."""

    #: The list of --archs.
    archs: str | None = None
    system: bool = False
    given: GivenSettings = field(default_factory=lambda: GivenSettings({}, {}, {}))
    watch: Watch | None = None


@dataclass
class Builder:
    chooser: Chooser
    target: TargetEnvironment
    options: Options
    scratch: Path
    env: Environment
    #: Whether one of the wheels leaves its kernels to be compiled at run time.
    needs_lent_tools: bool = False
    #: Each build begins once, so that two which need each other end in an error.
    _begun: set[int] = field(default_factory=set)
    #: The folders that each lazy build needs at its first calls.
    _needed_later: dict[int, list[Path]] = field(default_factory=dict)

    def build(self, choice: Choice) -> None:
        """Give a choice its wheel, if it has a source that was not compiled yet."""
        if not choice.source or id(choice) in self._begun:
            return
        self._begun.add(id(choice))
        try:
            wheel = self._compile(choice, choice.source)
        except NoKernelsError as error:
            if isinstance(error, PurePythonError) and choice.wanted.role == "required":
                say(f"Under this torch, {choice.name} has nothing to compile.")
                wheel = Path(tempfile.mkdtemp(dir=self.scratch), error.wheel_name)
                write_atomically(wheel, error.wheel_content)
                self.take_wheel(choice, wheel)
                return
            if not choice.published:
                raise
            say(f"{error}\nIts makers publish it without kernels too, so that wheel is taken.")
            choice.take(choice.published)
            return
        choice.is_lazy = self.chooser.order.lazy
        if choice.is_lazy:
            # It works on this machine alone, so nothing is left that could be published.
            kept, wheel = wheel, Path(shutil.copy(wheel, tempfile.mkdtemp(dir=self.scratch)))
            remove_recognised(kept, Path.is_file)
        self.take_wheel(choice, wheel)
        if choice.is_lazy:
            assert choice.package and choice.package.info
            info = self.target.site_dir / choice.package.info.name
            lazy.keep_tools_for(info, self._needed_later[id(choice)], self.env)
            say("Each source's kernels are compiled when one of them is first called.")
        else:
            say(f"Its wheel is kept at {wheel}")

    def take_wheel(self, choice: Choice, wheel: Path) -> None:
        """Make a wheel that was just built the choice for its name."""
        choice.folder = Path(tempfile.mkdtemp(prefix="built-", dir=self.scratch))
        with open_wheel(wheel) as archive:
            archive.install(choice.folder)
            (choice.package,) = (it for it in packages_in(choice.folder) if it.name == archive.name)
        choice.wheel = Wanted(choice.name, location=wheel.absolute().as_uri())
        self.chooser.by_name[choice.name] = choice

    def _compile(self, choice: Choice, source: Source) -> Path:
        """Build until it works, or until there is nothing more that could mend a failure."""
        target, env, options = self.target, self.env, self.options
        given = {"torch-pin": "override", **self.chooser.settings_of(choice)}
        system = options.system or given.get("system", False)
        project = Project.at(source.folder, OutsideSettings.of(source.folder, given))
        supplied = self._supplied_to(project, choice)
        say(f"\nCompiling {choice.name}")
        project = with_needed_settings(source.folder, given, target.torch.release, env)
        for note in submodule_notes(project.root):
            say(note)
        dist = dist_for(source.name, target, env)
        if dist.folder.is_dir():
            dist.folder.touch()  # One that is long unused is pruned.
        code = lazy.own_copy(env) if self.chooser.order.lazy else None
        later = lazy.lazy_command(code, target, env) if code else []
        while True:
            cell = cell_for(target, project, options.archs, env, system=system)
            run = TargetRun(
                project,
                dist,
                env,
                watch=options.watch,
                advice_if_long="" if later else lazy.ADVICE,
                target=target,
                supplied=supplied,
                lazy_command=later,
            )
            (outcome,) = run.build([cell])
            if outcome.entry:
                if code:
                    self._needed_later[id(choice)] = [code, run.tools(cell).toolchain.toolkit.root]
                wheel = dist.folder / outcome.entry.path
                self.needs_lent_tools |= not cell.archs and compiles_at_run_time(wheel)
                return wheel
            error = outcome.error
            assert error
            module = missing_module(error.message)
            more = self._supply(self._provider_of(module, project, choice)) if module else {}
            if more.keys() - supplied.keys():
                supplied = supplied | more
            elif mended := with_remedy(project, error, env):
                project = mended
            else:
                error.advice = f"{error.advice}\nFull log: {dist.log_of(cell.id)}".strip()
                raise error

    def _supplied_to(self, project: Project, own: Choice) -> dict[str, Path]:
        """Provide the extensions that a build requires or imports, which uv could not build."""
        python, supplied, choices = self.target.release, {}, []
        tools = {each.name for each in parse_requirements(table("pins")["build_tools"], python)}
        for needed in parse_requirements(build_requirements(project.root, project.config), python):
            wanted = Wanted.of(needed, "required")
            if needed.url and self.chooser.is_met(wanted):
                supplied[needed.name] = self.target.site_dir
            elif needed.name not in (*tools, "torch"):
                # Offline, the build's tools may still be there from an earlier run.
                with contextlib.suppress(ProvisionError):
                    choices.append(self.chooser.choose(wanted))
        for module in sorted(read_setup_script(project.root / "setup.py").modules):
            choices += self._providers(module.partition(".")[0], own)
        for choice in choices:
            supplied |= self._supply(choice) if choice.is_ours else {}
        return supplied

    def _provider_of(self, module: str, project: Project, own: Choice) -> Choice | None:
        """Return the package of this install, or the project's requirement, that has a module."""
        for needed in declared_requirements(project.root):
            if canonicalize_name(needed.name) == canonicalize_name(module):
                self.chooser.choose(Wanted.of(needed, "required"))
        return next(iter(self._providers(module, own)), None)

    def _providers(self, module: str, own: Choice) -> list[Choice]:
        if not module.isidentifier() or _provides(own, module):
            return []
        return [each for each in self.chooser.by_name.values() if _provides(each, module)]

    def _supply(self, choice: Choice | None) -> dict[str, Path]:
        """Return lasting folders with a package and its requirements, for a build to import."""
        supplied = {}
        for each in self.chooser.reached_from([choice], self.build) if choice else ():
            if each.folder and each.package and each.package.info:
                supplied[each.name] = _lasting_copy(each.folder, each.package.info, self.env)
        return supplied


def _provides(choice: Choice, module: str) -> bool:
    roots = [choice.folder] if choice.folder else []
    if choice.source and not roots:
        roots = [choice.source.folder / each for each in ("", "src", "python")]
    patterns = (f"{module}/__init__.py", f"{module}.py", f"{module}.*so")
    has_file = any(any(root.glob(pattern)) for root in roots for pattern in patterns)
    return has_file or choice.name == canonicalize_name(module)


def _lasting_copy(folder: Path, info: Path, env: Environment) -> Path:
    """Copy an unpacked wheel into the home, as a build that sees it must find its cache again."""
    name = info.name.removesuffix(".dist-info")
    stem, recipe = env.home / "envs" / f"supplied-{name}", [sha256_of(info / "RECORD")]
    directory = InstallDir.named(stem, recipe, f"{name} for a build that imports it", "site")
    directory.ensure(lambda: str(shutil.copytree(folder, directory.folder / "site")), env)
    return directory.folder / "site"
