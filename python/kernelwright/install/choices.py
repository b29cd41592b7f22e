"""Decide how each package comes: as pip would bring it, as a wheel that we judged, or compiled."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename

from kernelwright.compat import applies
from kernelwright.config.loading import GivenSettings
from kernelwright.environment import Environment
from kernelwright.errors import InputError, ProvisionError, WrongWheelError
from kernelwright.install.lazy import LAZY_NAME
from kernelwright.install.prebuilt import Candidate, Found, Judge
from kernelwright.install.sources import facts, fetching
from kernelwright.install.sources.fetching import Source, without_login
from kernelwright.install.sources.known_names import is_taken_by_another, where_it_lives
from kernelwright.install.sources.order import EVERY_PACKAGE, KINDS, Order, Wanted
from kernelwright.install.sources.places import File, everywhere, named_places, own_index
from kernelwright.install.target.packages import (
    Package,
    is_for_another_torch,
    is_from,
)
from kernelwright.install.target.shipment import BUILT_WITH_TORCH
from kernelwright.reporting import say

#: A wheel would come out the same without these settings.
_NOT_ABOUT_THE_WHEEL = {"system", "fast"}


@dataclass
class Choice:
    """How one package comes. With neither a `wheel` nor a `source`, that is left to uv."""

    wanted: Wanted
    #: None if it was not looked at. Until a source is built, this is what it declares.
    package: Package | None = None
    source: Source | None = None
    #: The wheel that was judged or built.
    wheel: Wanted | None = None
    #: Its direct_url.json.
    origin: dict[str, Any] | None = None
    #: Where the files of a wheel of it lie unpacked.
    folder: Path | None = None
    #: For a source, the wheel without kernels that its makers publish.
    published: Candidate | None = None
    #: Whether the environment's own meets all that was asked of it so far.
    is_installed: bool = False
    #: Whether its wheel leaves kernels to their first call.
    is_lazy: bool = False

    @property
    def name(self) -> str:
        return self.package.name if self.package else self.wanted.name

    @property
    def names(self) -> set[str]:
        """What a user may call it, which includes the name of its folder or repository."""
        return {self.name, canonicalize_name(self.source.name if self.source else self.name)}

    @property
    def is_ours(self) -> bool:
        return bool(self.wheel or self.source)

    def take(self, candidate: Candidate) -> None:
        """Settle on a published wheel."""
        package, file = candidate.package, candidate.file
        self.package, self.folder, self.source = package, candidate.folder, None
        self.wheel = Wanted(package.name, location=file.url, hashes=file.hashes)
        say(f"{package.name} {package.version} is prebuilt: {without_login(file.url)}")


class Chooser:
    """Makes the choice for each name once, and says what it is."""

    def __init__(self, order: Order, given: GivenSettings, judge: Judge, env: Environment) -> None:
        self.order, self._given, self._judge, self._env = order, given, judge, env
        self._target = judge.target
        self._present = judge.present
        self.by_name: dict[str, Choice] = {}
        #: Whether a package that was asked for is lazy so far. Its requirements are finished too.
        self._finishes_lazy = False

    def choose(self, wanted: Wanted) -> Choice:
        if known := self.by_name.get(wanted.name):
            if not known.is_installed or self.is_met(wanted):
                return known
            del self.by_name[wanted.name]
        choice = self._decide(self.order.narrowed(wanted))
        self._finishes_lazy |= wanted.role != "required" and self._is_lazy(choice.name)
        earlier = self.by_name.setdefault(choice.name, choice) if choice.name else choice
        if earlier is not choice and earlier.wanted.location != wanted.location:
            if earlier.wanted.location:
                message = f"{choice.name} is asked for from two places."
                raise InputError(message, "Keep one.", code="bad-requirement")
            self.by_name[choice.name] = earlier = choice
        return earlier

    def reached_from(
        self, start: Sequence[Choice], prepare: Callable[[Choice], object] = id
    ) -> list[Choice]:
        """Return these choices, and those for all that they require.

        `prepare` gets each before its requirements are read, as only a build tells them for sure.
        """
        reached: dict[int, Choice] = {}
        seen = set()
        queue = [(each, each.wanted.extras) for each in start]
        for choice, extras in queue:  # The list grows as requirements are found.
            choice = self.by_name.get(choice.name, choice)
            if (id(choice), extras) in seen:
                continue
            seen.add((id(choice), extras))
            reached[id(choice)] = choice
            prepare(choice)
            for needed in choice.package.requires if choice.package else ():
                is_needed = any(applies(needed, self._target.release, it) for it in ("", *extras))
                if is_needed and not self.order.no_deps:
                    wanted = Wanted.of(needed, "required")
                    queue.append((self.choose(wanted), wanted.extras))
        return list(reached.values())

    def settings_of(self, choice: Choice) -> dict[str, Any]:
        """Return the user's settings for a package. The common ones are not for requirements."""
        return self._given.of(*sorted(choice.names), with_common=choice.wanted.role != "required")

    def _decide(self, wanted: Wanted) -> Choice:
        if wanted.name == "torch":
            return self._own_torch(wanted)
        if wanted.role != "named" and self.is_met(wanted):
            kept = Wanted(wanted.name, wanted.specifier, extras=wanted.extras, role=wanted.role)
            return Choice(kept, is_installed=True)
        if not wanted.location:
            return Choice(wanted) if wanted.name in BUILT_WITH_TORCH else self._from_places(wanted)
        file = File(wanted.location, wanted.hashes, everywhere(self.order, self._env))
        if file.name.endswith(".whl"):
            return self._from_wheel(wanted, file)
        source = fetching.fetch(wanted, self._new_folder(), self._target.release, self._env)
        return self._from_source(wanted, source)

    def _own_torch(self, wanted: Wanted) -> Choice:
        version = self._target.torch.version
        is_met = wanted.specifier.contains(version, prereleases=True) and not wanted.location
        if wanted.role != "required" and not is_met:
            raise ProvisionError(
                f"{wanted.line} is asked for, but your torch {version} is never replaced.",
                "Install that torch first, or leave the line out.",
                code="needs-another-torch",
            )
        return Choice(Wanted("torch", role=wanted.role))

    def is_met(self, wanted: Wanted) -> bool:
        """Whether the environment has such a package, which can work with its torch."""
        present = self._present.get(wanted.name)
        if present is None or not wanted.specifier.contains(present.version, prereleases=True):
            return False
        if is_for_another_torch(present, self._target.torch.version):
            return False
        is_to_finish = wanted.role != "required" or self._finishes_lazy
        if self._is_lazy(wanted.name) and is_to_finish and not self.order.lazy:
            return False
        return not wanted.location or is_from(present, wanted.location)

    def _is_lazy(self, name: str) -> bool:
        present = self._present.get(name)
        return bool(present and present.info and (present.info / LAZY_NAME).exists())

    def _from_wheel(self, wanted: Wanted, file: File) -> Choice:
        try:
            wanted = replace(wanted, name=parse_wheel_filename(file.name)[0])
        except InvalidWheelFilename as error:
            raise InputError(f"{error}.", KINDS, code="no-such-source") from None
        found = Found()
        self._judge.consider(wanted, file, found)
        candidate = found.fitting or found.without_kernels
        if candidate is None:
            advice = f"To look for another wheel, or to compile it, name just {wanted.name}."
            raise WrongWheelError(f"{file.name} doesn't fit.", advice, code="no-wheel-fits")
        choice = self._taking(wanted, candidate, is_judged=candidate is found.fitting)
        choice.origin = {"url": without_login(file.url), "archive_info": {}}
        return choice

    def _from_places(self, wanted: Wanted) -> Choice:
        """Look in the places that the order names, and then in the user's own index."""
        refusal = self._reason_to_compile(wanted)
        is_named, found = wanted.role == "named", Found()
        places = named_places(self.order, wanted.name, self._env)
        self._judge.search(wanted, places, found, refusal)
        if not (found.fitting or found.sdist):
            own = [own_index(self.order, self._env)]
            self._judge.search(wanted, own, found, refusal)
        if found.fitting:
            return self._taking(wanted, found.fitting, is_judged=True)

        # Beside wheels with kernels, one without is not what is wanted.
        modest = None if found.passed_over else found.without_kernels
        may_lack_kernels = modest and (is_named or modest.uses_torch or modest.ships_cuda_sources)
        if found.sdist and (may_lack_kernels or not modest):
            release, access = found.sdist
            python = self._target.release
            source = fetching.fetch_sdist(release, self._new_folder(), python, self._env, access)
            if not modest or self._is_better_than(modest, source, wanted):
                if modest:
                    say(f"Passed over {modest.file.name}: It has no kernels.")
                choice = self._from_source(wanted, source, is_extension=bool(found.passed_over))
                choice.published = modest
                return choice
        if modest:
            return self._taking(wanted, modest, is_judged=False)
        if not (is_named or found.passed_over or where_it_lives(wanted.name)):
            return Choice(wanted)  # uv explains it best.
        raise self._nothing_to_take(wanted, found, refusal)

    def _is_better_than(self, modest: Candidate, source: Source, wanted: Wanted) -> bool:
        """Whether compiling the sdist would add something to a wheel that has no kernels."""
        if facts.builds_kernels(source):
            return True
        if modest.uses_torch or not self._must_be_extension(wanted):
            return False
        return facts.is_extension(source) or bool(self._reason_to_compile(wanted))

    def _reason_to_compile(self, wanted: Wanted) -> str:
        if self.order.no_binary & {wanted.name, EVERY_PACKAGE}:
            return "--no-binary was given."
        if self.settings_of(Choice(wanted)).keys() - _NOT_ABOUT_THE_WHEEL:
            return "Your settings for it need a build."
        return ""

    def _nothing_to_take(self, wanted: Wanted, found: Found, refusal: str) -> Exception:
        text, advice = f"{wanted.name}{wanted.specifier}", where_it_lives(wanted.name)
        if not (found.passed_over or found.unreadable or refusal):
            message = (
                f"{text} is not a folder, and no index has it for Python {self._target.release}."
            )
            return InputError(message, advice or KINDS, code="no-such-source")
        return InputError(
            f"{text} has no sdist to compile. {refusal or 'None of its wheels fits.'}",
            advice or "Name its repository as git+URL.",
            code="no-sdist",
        )

    def _taking(self, wanted: Wanted, candidate: Candidate, *, is_judged: bool) -> Choice:
        """Return the choice of a wheel. One that is no extension is left to uv."""
        package = candidate.package
        choice = Choice(wanted, package, folder=candidate.folder)
        if is_judged or candidate.uses_torch:
            choice.take(candidate)
        elif self._must_be_extension(wanted):
            raise InputError(
                f"{package.name} {package.version} has no kernels, and doesn't link torch.",
                where_it_lives(package.name)
                or "If it is the package that you want, install it with pip.",
                code="no-sdist",
            )
        return choice

    def _must_be_extension(self, wanted: Wanted) -> bool:
        """Whether anything else under this name would be a mistake."""
        is_famous = not wanted.location and bool(where_it_lives(wanted.name))
        if wanted.role == "named":
            return is_famous or len(self.order.wanted) == 1
        return is_famous and is_taken_by_another(wanted.name)

    def _from_source(self, wanted: Wanted, source: Source, *, is_extension: bool = False) -> Choice:
        facts.require_project(source, wanted.location or wanted.name)
        package = facts.declared_package(source)
        if wanted.role == "named" or self._must_be_extension(wanted):
            facts.require_native_sources(source)
            is_native = facts.has_native_sources(source)
            is_extension = is_native or self._must_be_extension(wanted)
        if not (is_extension or facts.is_extension(source)):
            return Choice(wanted, package)
        if wanted.is_editable:
            message = f"{source.folder} is an extension, so it needs a command of its own."
            raise InputError(
                message, "Install it with `kernelwright install -e`.", code="bad-requirement"
            )
        place = f"the folder {source.folder.resolve()}"
        if source.is_fetched:
            place = source.origin["url"] if source.origin else f"the sdist of {package.version}"
        say(f"{package.name} is to be compiled from {place}")
        return Choice(wanted, package, source, origin=source.origin)

    def _new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(prefix="source-", dir=self._judge.scratch))
