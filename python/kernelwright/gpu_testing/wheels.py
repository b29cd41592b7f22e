"""Find built wheels, and tell which of them can be tested on this machine."""

import platform
from pathlib import Path

from packaging import tags

from kernelwright.arch.sets import ArchSet
from kernelwright.combine.layout import build_for, read_layout
from kernelwright.compat import applies, gpu_misfit, is_torch, torch_build_needed
from kernelwright.devices import Device, Driver
from kernelwright.errors import InputError
from kernelwright.platforms import Platform, platform_in
from kernelwright.record import BuildRecord
from kernelwright.toolchain.torch import TorchInstall
from kernelwright.versions import Release
from kernelwright.wheel.archive import Archive, open_wheel
from kernelwright.wheel.contents import read_contents
from kernelwright.wheel.description import Description


class CombinedBuild(Description):
    """A combined wheel, as it is under the torch of one of its builds."""

    def __init__(self, archive: Archive, record: BuildRecord, builds: list[BuildRecord]) -> None:
        super().__init__(archive)
        self.record, self.builds = record, builds


def find_wheels(folder: Path) -> list[Description]:
    """Describe each wheel under `folder`, and a combined one once for each of its builds."""
    found: list[Description] = []
    for path in sorted(filter(Path.is_file, folder.rglob("*.whl"))):
        with open_wheel(path) as archive:
            if layout := read_layout(archive):
                found += [CombinedBuild(archive, each, layout.records) for each in layout.records]
            else:
                found.append(Description(archive))
    if not found:
        raise InputError(
            f"There is no wheel under {folder}.",
            "Run `kernelwright build` first, or name the folder that holds them with --wheels.",
            code="no-wheels",
        )
    return found


def title_of(wheel: Description) -> str:
    if isinstance(wheel, CombinedBuild) and wheel.record:
        return f"{wheel.path.name} [{wheel.record.label}]"
    return wheel.path.name


def platform_of(wheel: Description) -> Platform:
    return platform_in(wheel.path.name) or Platform.here()


def host_misfit(wheel: Description, *, may_emulate: bool = False) -> str | None:
    """Return why a wheel can't be tested here, whatever the GPU, or None if it can."""
    if wheel.record is None:
        return "it has no build record, so kernelwright did not build it"
    tops = {name.partition("/")[0] for name in wheel.member_names}
    packages = [top for top in tops if not top.endswith((".dist-info", ".libs"))]
    if packages and all(each.endswith("_kernel_cache") for each in packages):
        return "it is a kernel-cache wheel, which has no tests of its own"
    platforms = {tag.platform for tag in wheel.tags}
    is_emulated = may_emulate and not platform_of(wheel).is_here
    if not is_emulated and platforms.isdisjoint(["any", *tags.platform_tags()]):
        return f"it is for {', '.join(sorted(platforms))}, which this machine is not"
    return None


def machine_misfit(wheel: Description, device: Device, driver: Driver) -> str | None:
    """Return why a wheel can't be tested on this GPU and driver, or None if it can."""
    if misfit := host_misfit(wheel):
        return misfit
    assert wheel.record is not None
    if wheel.record.backend != "cuda":
        return f"it is a {wheel.record.backend} build"
    cuda = Release.of(wheel.record.cuda)
    archs = ArchSet.from_canonical(wheel.record.archs_served)
    return gpu_misfit(archs, cuda, device.capability, driver.cuda)


def system_misfit(wheel: Description, torch: TorchInstall | None) -> str | None:
    """Return why the running interpreter and its torch can't test a wheel, or None if they can."""
    python = platform.python_version()
    if wheel.tags.isdisjoint(tags.sys_tags()):
        wanted = ", ".join(sorted({f"{tag.interpreter}-{tag.abi}" for tag in wheel.tags}))
        return f"it is for {wanted}, and this is Python {python}"
    if not wheel.requires_python.contains(python, prereleases=True):
        return f"it needs Python {wheel.requires_python}, and this is {python}"

    record = wheel.record
    assert record is not None
    needs = [each for each in wheel.requirements if is_torch(each) and applies(each)]
    if torch is None:
        needs_torch = needs or record.torch_abi != "none"
        return "it needs torch, and this Python has none" if needs_torch else None
    for need in needs:
        if not need.specifier.contains(torch.version, prereleases=True):
            return f"it needs torch{need.specifier}, and this Python has {torch.version}"
    if record.torch_abi == "none":
        return None
    if isinstance(wheel, CombinedBuild):
        taken = build_for(wheel.builds, torch.version, str(torch.cuda) if torch.cuda else None)
        return None if taken == record else f"torch {torch.version} does not take this build"
    if record.backend == "cpu":
        return None
    if torch.cuda is None:
        return f"it needs a CUDA build of torch, which {torch.version} is not"
    with read_contents(wheel.path) as contents:
        shares_runtime = contents.shares_runtime
    cuda, is_tied = Release.of(record.cuda), record.torch_abi == "tied"
    needed = torch_build_needed(cuda, is_tied=is_tied, shares_runtime=shares_runtime)
    if needed not in ("CUDA", f"CUDA {torch.cuda.major}"):
        return f"it needs a torch for {needed}, and this Python's is for {torch.cuda}"
    return None
