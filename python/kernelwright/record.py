"""The build record that every wheel carries in its .dist-info folder."""

from __future__ import annotations

import dataclasses
import json
from dataclasses import dataclass, field
from typing import Any

from packaging.version import Version

from kernelwright.arch.sets import Arch, ArchSet
from kernelwright.cell import TorchAbi
from kernelwright.errors import InputError

RECORD_NAME = "kernelwright.json"
RECORD_FORMAT = 1


@dataclass(frozen=True)
class SourceArchs:
    """A source that was declared to hold other archs than the request."""

    #: The binary, by its path in the wheel.
    member: str
    source: str
    #: In canonical form.
    archs: str
    #: Short digests of the names of its kernels, between spaces.
    kernels: str = ""


@dataclass(frozen=True)
class RequiredLibrary:
    """A shared library that comes with one of the wheel's requirements, and so is not bundled."""

    #: As the binaries ask for it.
    name: str
    #: The wheel's own requirement that installs it, directly or through its requirements.
    requirement: str
    #: The file, relative to site-packages.
    path: str


@dataclass(frozen=True)
class BuildRecord:
    """What a wheel was built with and for. It holds no path, time or host name."""

    cell: str
    label: str
    #: The toolkit's release, such as "13.0", and nvcc's full version.
    cuda: str
    nvcc: str
    host_compiler: str
    #: The torch that was compiled against, and the CUDA release that it was built for.
    torch: str
    torch_cuda: str
    torch_abi: TorchAbi
    python: str
    #: The request, in canonical form.
    archs: str
    #: The oldest torch release that a stable-ABI binary runs on.
    stable_abi: str | None = None
    backend: str = "cuda"
    kernelwright: str = ""
    #: Every flag that was changed, and whatever else a reader should know about the build.
    notes: list[str] = field(default_factory=list)
    #: Whether each declared feature is on, and where each dependency was found.
    features: dict[str, bool] = field(default_factory=dict)
    dependencies: dict[str, str] = field(default_factory=dict)
    source_archs: list[SourceArchs] = field(default_factory=list)
    #: The settings of these names, so that the wheel can be judged without its project.
    prebuilt: list[str] = field(default_factory=list)
    external_libraries: list[str] = field(default_factory=list)
    required_libraries: list[RequiredLibrary] = field(default_factory=list)
    #: Whether that torch has the newer C++ string ABI. None if it is not known.
    cxx11_abi: bool | None = None
    #: The a and f targets of the project's own that stand in for plain ones in `archs`.
    specific_archs: str = ""

    @property
    def archs_served(self) -> str:
        """The archs that every kernel has. A specific target may run on fewer GPUs."""
        if not self.specific_archs:
            return self.archs
        specific = ArchSet.from_canonical(self.specific_archs)
        plain = ArchSet(*(frozenset(Arch(*a.capability) for a in kind) for kind in specific))
        return str(ArchSet.from_canonical(self.archs).minus(plain).union(specific))

    @property
    def only_calls_cuda(self) -> bool:
        """Whether it was built with `device-code = false`, and so for no archs."""
        return self.backend == "cuda" and not self.archs

    def to_dict(self) -> dict[str, Any]:
        return {"format": RECORD_FORMAT, **dataclasses.asdict(self)}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2) + "\n"

    @classmethod
    def from_json(cls, text: str | bytes, origin: str) -> BuildRecord:
        try:
            stored = json.loads(text)
            if stored["format"] > RECORD_FORMAT:
                raise InputError(
                    f"{origin} has format {stored['format']}, and this kernelwright reads up to "
                    f"{RECORD_FORMAT}.",
                    "Upgrade kernelwright.",
                    code="newer-format",
                )
            stored["source_archs"] = [
                SourceArchs(**each) for each in stored.get("source_archs", ())
            ]
            stored["required_libraries"] = [
                RequiredLibrary(**each) for each in stored.get("required_libraries", ())
            ]
            known = {each.name for each in dataclasses.fields(cls)}
            record = cls(**{key: value for key, value in stored.items() if key in known})
            record._check_types()
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise InputError(
                f"{origin} is not a valid build record: {error}", code="damaged-wheel"
            ) from None
        return record

    def _check_types(self) -> None:
        """Raise ValueError for a field that readers can't use. Anyone may have written a wheel."""
        lists = (self.prebuilt, self.external_libraries)
        if not all(isinstance(each, list) for each in lists):
            raise ValueError("a field that must be a list is not one")
        texts = [self.label, self.archs, self.specific_archs, self.cuda, self.torch, self.torch_abi]
        texts += [self.stable_abi or "", *self.prebuilt, *self.external_libraries]
        for entry in (*self.source_archs, *self.required_libraries):
            texts += vars(entry).values()
        if not all(isinstance(text, str) for text in texts):
            raise ValueError("a field that must be text is not")
        if self.torch_abi != "none":
            Version(self.torch)
            Version(self.stable_abi or "0")
