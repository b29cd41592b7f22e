"""One install: choose how each package comes, build what must be built, and put all in place."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kernelwright.builder.diagnosis import missing_module
from kernelwright.environment import Environment
from kernelwright.install.building import Builder, Options
from kernelwright.install.choices import Choice, Chooser
from kernelwright.install.lazy import LAZY_NAME
from kernelwright.install.prebuilt import SCRATCH, Judge
from kernelwright.install.receipts import RECEIPT_NAME, receipt_of
from kernelwright.install.sources.order import Order, Wanted
from kernelwright.install.sources.places import everywhere
from kernelwright.install.target.description import TargetEnvironment
from kernelwright.install.target.import_check import ImportFailedError, modules_in, require_imports
from kernelwright.install.target.lending import lent_variables
from kernelwright.install.target.packages import ORIGIN_NAME
from kernelwright.install.target.shipment import Delivery, Shipment, install_all
from kernelwright.project.needed_settings import package_with
from kernelwright.reporting import reporting_to, say, to_nowhere

#: Gets what was asked for and every new extension, once they import. If it raises, they go again.
Finish = Callable[[Sequence[Choice]], object]


def install(
    order: Order,
    target: TargetEnvironment,
    options: Options,
    env: Environment,
    finish: Finish = len,
    *,
    dry_run: bool = False,
) -> None:
    """Install all that is ordered, or else nothing."""
    with _builder(order, target, options, env) as builder:
        asked = [builder.chooser.choose(each) for each in order.wanted]
        planned = builder.chooser.reached_from(asked)  # This says the plan before any long build.
        installer = _Installer(order, builder, finish)
        if dry_run:
            install_all(installer.shipment(asked, planned), target, env, dry_run=True)
            return
        # These come first, as a build may tell a name that another package requires.
        for choice in asked:
            builder.build(choice)
        installer.put_in_place(asked)
        used = {name for each in builder.chooser.by_name.values() for name in each.names}
    for name in sorted(options.given.by_package.keys() - used):
        say(f"Warning: [package.{name}] was not used, as no package has that name.")


def install_editable_wheel(
    wheel: Path,
    project: Path,
    order: Order,
    target: TargetEnvironment,
    options: Options,
    env: Environment,
) -> None:
    """Install the wheel that stands for a checkout, with all that it requires."""
    with _builder(order, target, options, env) as builder:
        choice = Choice(Wanted(), origin={"url": project.as_uri(), "dir_info": {"editable": True}})
        builder.take_wheel(choice, wheel)
        choice.folder = None  # So it is not imported, which would start a rebuild.
        _Installer(order, builder, len).put_in_place([choice])


@contextlib.contextmanager
def _builder(
    order: Order, target: TargetEnvironment, options: Options, env: Environment
) -> Iterator[Builder]:
    with tempfile.TemporaryDirectory(prefix="kernelwright-install-") as name:
        scratch = Path(name)
        SCRATCH.claim(scratch)
        chooser = Chooser(order, options.given, Judge(target, options.archs, scratch, env), env)
        yield Builder(chooser, target, options, scratch, env)


@dataclass
class _Installer:
    order: Order
    builder: Builder
    finish: Finish

    def put_in_place(self, asked: list[Choice]) -> None:
        builder = self.builder
        reached = builder.chooser.reached_from(asked, builder.build)
        check = functools.partial(self._check, asked, reached)
        try:
            install_all(self.shipment(asked, reached), builder.target, builder.env, check)
        except ImportFailedError as error:
            module = missing_module(error.message.rpartition("\n")[2])
            name = package_with(module or "")
            if not name or self.order.no_deps or any(each.name == name for each in asked):
                advice = f"Name the package that provides {module} too, or install that first."
                error.advice = advice if module else ""
                raise
            say(f"{name} is added, as it is imported without being required.")
            self.put_in_place([*asked, builder.chooser.choose(Wanted(name, role="listed"))])

    def shipment(self, asked: Sequence[Choice], reached: Sequence[Choice]) -> Shipment:
        ours = {each.name: self._delivery(each) for each in reached if each.is_ours}
        lines = []
        for choice in asked:
            by_name = replace(choice.wanted, name=choice.name, location="", hashes=())
            lines.append((by_name if choice.name in ours else choice.wanted).line)
        constraints = [each.line for each in self.order.constraints if each.name not in ours]
        access = everywhere(self.order, self.builder.env)
        return Shipment(lines, list(ours.values()), access, constraints, self.order.no_deps)

    def _delivery(self, choice: Choice) -> Delivery:
        assert choice.package
        notes: dict[str, object] = {ORIGIN_NAME: choice.origin}
        if choice.folder:
            settings = self.builder.chooser.settings_of(choice)
            settings |= {"system": True} if self.builder.options.system else {}
            notes[RECEIPT_NAME] = receipt_of(choice, self.order, settings)
        if choice.is_lazy:
            notes[LAZY_NAME] = {"format": 1}
        return Delivery(choice.package, choice.wheel.line if choice.wheel else "", notes)

    def _check(self, asked: list[Choice], reached: list[Choice], added: Collection[str]) -> None:
        target, options, env = self.builder.target, self.builder.options, self.builder.env
        installed = [each for each in reached if each.is_ours and each.name in added]
        modules, variables = [], env.variables
        for choice in installed:
            if choice.folder and choice.package:
                # Many an extension finds torch's libraries only if they are loaded already.
                requires_torch = any(each.name == "torch" for each in choice.package.requires)
                modules += ["torch"] if requires_torch or not choice.source else []
                modules += modules_in(choice.folder, choice.name)
        if self.builder.needs_lent_tools:
            with reporting_to(to_nowhere):
                variables = lent_variables(target, options.archs, env, system=options.system)
        require_imports(modules, target.python, variables, env)
        self.finish([*(each for each in asked if not each.is_ours), *installed])
