"""The one way from a request for archs to the set that is built.

Cells, pip builds, JIT kernels, kernel-cache wheels and `verify` all resolve their lists here, so
that the same words mean the same archs to each of them.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

from kernelwright.arch.gpus import gpu_named, with_names_joined
from kernelwright.arch.lists import ArchSupport, PtxChoice, builtin_sets, read_arch, split_tokens
from kernelwright.arch.sets import Arch, ArchSet, Capability
from kernelwright.errors import ArchError, did_you_mean
from kernelwright.reporting import Reporter, say, to_nowhere
from kernelwright.versions import Release

#: Lists the capabilities of the visible GPUs. It is called only for the word "native".
FindDevices = Callable[[], Collection[Capability]]
#: Where a request can come from, best first. `config.archs.requested_archs` chooses.
Source = Literal["given", "variable", "gpus", "project", "default"]

_ANY_TOOLKIT = ArchSupport()


@dataclass(frozen=True)
class ArchRequest:
    """An arch list as someone wrote it, with all that gives its words a meaning.

    A request within a project comes from `Config.arch_request`, which adds the project's settings.
    """

    text: str
    #: The variable, option or key that `text` came from, for messages.
    origin: str
    devices: FindDevices = tuple
    #: The project's own sets, which overrule built-in sets of the same name.
    named: Mapping[str, str] = field(default_factory=dict, hash=False)
    ptx: PtxChoice = "as-listed"
    source: Source = "given"
    #: GPUs whose archs are added if nothing in the list runs on them.
    must_run_on: tuple[Capability, ...] = ()
    #: GPUs that get machine code of their own, as far as the toolkit can build it.
    should_run_on: tuple[Capability, ...] = ()

    @property
    def name(self) -> str | None:
        """The name of the set, if the list is nothing but that name."""
        name = " ".join(split_tokens(self.text)).lower()
        is_set = name in self.named or (name in builtin_sets() and "+" not in name)
        return name if name and is_set else None

    def resolve(self, toolkit: ArchSupport = _ANY_TOOLKIT, note: Reporter = to_nowhere) -> ArchSet:
        """Return the archs for `toolkit` to build.

        A built-in set loses the archs that the toolkit lacks, and `note` is told. Any other arch
        that it lacks is an error.
        """
        archs = self._read_list(self.text, self.origin, toolkit, note, ())
        for gpu in (*self.must_run_on, *self.should_run_on):
            is_needed = gpu in self.must_run_on and not archs.runs_on(gpu)
            is_wanted = gpu in self.should_run_on and not archs.runs_natively_on(gpu)
            if is_needed or (is_wanted and toolkit.builds(Arch(*gpu))):
                own = ArchSet(frozenset({Arch(*gpu)}))
                archs = archs.union(toolkit.require(own, "this machine's GPU"))
                note(f"{own} is added, for a GPU of this machine.")
        return self._with_chosen_ptx(archs)

    def resolve_aloud(self, toolkit: ArchSupport) -> ArchSet:
        """Resolve the request, and tell the user what will be built and why."""
        archs = self.resolve(toolkit, say)
        say(f"Building for {archs}, from {self.origin}.")
        return archs

    def expected_from(self, cuda: Release | None) -> ArchSet:
        """Return the archs that a binary from this CUDA release must hold to meet the request.

        An arch that this release can't build is no error here: the binary simply lacks it.
        """
        try:
            return self.resolve(ArchSupport(cuda))
        except ArchError:
            return self.resolve()

    def _read_list(
        self, text: str, origin: str, toolkit: ArchSupport, note: Reporter, inside: tuple[str, ...]
    ) -> ArchSet:
        """Read one list. In the sets named by `inside`, those names mean the built-in sets."""
        tokens = with_names_joined(split_tokens(text), self.named)
        if not tokens:
            raise ArchError(f"{origin} is empty.", 'List archs, such as "8.0 9.0+PTX".')
        archs = ArchSet()
        for token in tokens:
            name = token.lower().removesuffix("+ptx")
            if name in self.named and name not in inside:
                source = f"archs.{name}"
                part = self._read_list(self.named[name], source, toolkit, note, (*inside, name))
            elif name in builtin_sets():
                part = toolkit.narrow(name, origin, note)
            elif name == "native":
                part = toolkit.require(self._native(origin), origin)
            elif literal := read_arch(token):
                part = toolkit.require(literal, origin)
            elif (gpu := gpu_named(name)) and (own := read_arch(gpu[1])):
                part = toolkit.require(own, f"{origin} ({gpu[0]})")
            else:
                raise ArchError(f"{origin}: {token!r} is not a CUDA arch.", self._advice_for(token))
            archs = archs.union(part if name == token.lower() else part.with_highest_ptx())
        return archs

    def _advice_for(self, token: str) -> str:
        if token.lower().startswith("gfx") or gpu_named(token):
            return "That is an AMD target, and this is a list for CUDA."
        # A project that gives one plain list keeps it under an empty name.
        names = did_you_mean(token, {*self.named, *builtin_sets(), "native"} - {""})
        return f"Write archs like 8.0, sm_90a or 12.0+PTX, or name a GPU or a set. {names}"

    def _native(self, origin: str) -> ArchSet:
        found = frozenset(Arch(*capability) for capability in self.devices())
        if not found:
            raise ArchError(
                f"{origin} asks for 'native', but no GPU is visible on this machine.",
                'List the archs to build for, such as "8.0 9.0", or use "default".',
                code="no-gpu",
            )
        return ArchSet(found)

    def _with_chosen_ptx(self, archs: ArchSet) -> ArchSet:
        if self.ptx == "as-listed":
            return archs
        ptx_only = archs.ptx - archs.sass
        if self.ptx == "none":
            if ptx_only:
                raise ArchError(
                    f'{self.origin} lists an arch as PTX only, but ptx = "none".',
                    "Change one of the two.",
                )
            return ArchSet(archs.sass)
        # Only plain PTX runs on later GPUs, which is what it is shipped for.
        candidates = [arch for arch in archs.archs if not arch.suffix] or archs.archs
        chosen = max(candidates) if self.ptx == "highest" else min(candidates)
        return ArchSet(archs.sass, ptx_only | {chosen})
