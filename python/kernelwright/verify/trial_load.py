"""Load a wheel's libraries for real, with no GPU. This runs the wheel's code."""

import contextlib
import re
import signal
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from kernelwright import process
from kernelwright.binary.demangle import demangle
from kernelwright.binary.elf import MODULE_ENTRIES
from kernelwright.combine.layout import read_layout
from kernelwright.environment import Environment
from kernelwright.files import read_json, write_json
from kernelwright.verify import load_probe
from kernelwright.verify.report import Finding
from kernelwright.wheel.archive import installed_name, open_wheel
from kernelwright.wheel.contents import Contents
from kernelwright.wheel.libraries import matches, provider_of, stem_of

_HIDDEN_VARIABLES = ("PYTHON", "LD_", "TORCH_USE_RTLD_GLOBAL")

#: Takes a plan. Returns its results, or None and the last line that the process printed.
Probe = Callable[[dict[str, Any]], tuple[Any, str]]
CHECK = "trial-load"

# A combined wheel's loader says this.
_NOT_IN_THIS_BUILD = re.compile(r"^\w+Error: .+ is not part of \S+ \S+'s build ", re.MULTILINE)
_NOT_FOUND = re.compile(r"(\S+): cannot open shared object file")


@contextlib.contextmanager
def started_probe(python: Path, env: Environment, *, with_torch: bool) -> Iterator[Probe]:
    """Start `load_probe` under `python`, where it waits for one plan."""
    variables = {k: v for k, v in env.variables.items() if not k.startswith(_HIDDEN_VARIABLES)}
    variables["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory(prefix="kernelwright-") as name, ThreadPoolExecutor(1) as pool:
        plan_file, results_file = Path(name, "plan.json"), Path(name, "results.json")
        command: process.Command = [python.absolute(), "-I", load_probe.__file__]
        command = [*command, plan_file, results_file, *(["torch"] if with_torch else ())]
        running = pool.submit(process.capture, command, env=variables, cwd=name, check=False)

        def run(plan: dict[str, Any]) -> tuple[Any, str]:
            write_json(plan_file, plan)
            output = running.result().output
            return read_json(results_file), output.strip().rpartition("\n")[2]

        try:
            yield run
        finally:
            if not plan_file.exists():
                write_json(plan_file, None)


def trial_load(
    wheel: Path,
    python: Path,
    env: Environment,
    *,
    stub_dirs: Sequence[Path] = (),
    external: Sequence[str] = (),
    seconds: int = 60,
    torch_probe: Probe | None = None,
) -> list[Finding]:
    """Load each library under `python`, for up to `seconds`, and give a finding for each.

    `external` has globs for the libraries that the user's machine provides.
    torch is imported first unless the wheel neither uses nor requires it. `torch_probe` is a
    process that has begun to do so.
    """
    with open_wheel(wheel) as archive, tempfile.TemporaryDirectory(prefix="kernelwright-") as name:
        folder = Path(name)
        site = folder / "lib/python/site-packages"
        files = archive.install(site)
        # A combined wheel is loaded through its loaders, but its builds say what is needed.
        layout = read_layout(archive)
        loaders = layout.stored_as if layout else {}
        added = {*layout.loaders, layout.kernels} if layout else set()
        binaries = {m: path for m, path in files.items() if archive.is_elf(m) and m not in added}
        contents = Contents(archive, binaries)
        findings = [
            Finding(CHECK, "failed", f"Can't be read: {reason}.", member=member)
            for member, reason in contents.damaged.items()
        ]
        members = {loaders.get(each, each): each for each in _entry_points(contents, loaders)}
        if not members:
            return findings or [Finding(CHECK, "not-checked", "It has no library to load.")]
        plan = {
            "site": str(site),
            "seconds": seconds,
            "libraries": [
                {
                    "path": str(files[name]),
                    "module": _module_name(contents, member, name),
                    **_needs(contents, member, stub_dirs),
                }
                for name, member in members.items()
            ],
        }
        if torch_probe and contents.needs_torch:
            results, output = torch_probe(plan)
        else:
            with started_probe(python, env, with_torch=contents.needs_torch) as probe:
                results, output = probe(plan)
        if results is None:
            message = f"{python} failed before it could load the wheel: {output}"
            return [*findings, Finding(CHECK, "failed", message, "See that it can import torch.")]
        for member, result in zip(members, results, strict=True):
            result["output"] = demangle(result["output"].replace(f"{site}/", "").strip())
            findings.append(_judge(contents, member, result, external, seconds))
        return findings


def _entry_points(contents: Contents, loaders: Mapping[str, str]) -> list[str]:
    """Return the libraries to load. Dependencies are left out, as they may need their loader."""
    loaded = {member: contents.dependencies(member) for member in contents.binaries}
    libraries = [member for member, elf in contents.binaries.items() if not elf.is_program]
    return [
        member
        for member in libraries
        if _module_name(contents, member, loaders.get(member, member))
        or not any(member in loaded[other] and other not in loaded[member] for other in libraries)
    ]


def _module_name(contents: Contents, member: str, loaded_as: str) -> str | None:
    *packages, file = (installed_name(loaded_as) or loaded_as).split("/")
    name = file.partition(".")[0]
    exported = contents.binaries[member].exported
    importable = any(entry + name in exported for entry in MODULE_ENTRIES)
    return ".".join([*packages, name]) if importable else None


def _needs(contents: Contents, member: str, stub_dirs: Sequence[Path]) -> dict[str, Any]:
    loaded = [contents.binaries[each] for each in (member, *contents.dependencies(member))]
    drivers = {name for elf in loaded for name in elf.needed if provider_of(name) == "driver"}
    # A stub is named libcuda.so, but once loaded it answers to its soname, libcuda.so.1.
    stubs = [
        folder / file
        for driver in sorted(drivers)
        for folder in stub_dirs
        for file in (driver, f"{stem_of(driver)}.so")
    ]
    required = (contents.requirement_with(name) for elf in loaded for name in elf.needed)
    return {
        "required": sorted({each.path for each in required if each}),
        "stubs": [str(stub.absolute()) for stub in stubs if stub.is_file()],
    }


def _judge(
    contents: Contents, member: str, result: dict[str, Any], external: Sequence[str], seconds: int
) -> Finding:
    status, output = result["status"], result["output"]
    if not result["finished"]:
        message = f"Loading it {_ending(status, seconds)}. {output}".strip()
        advice = "Look at its static initialisers and its module's init function."
        return Finding(CHECK, "failed", message, advice, member)
    if status == load_probe.LOADED:
        return Finding(CHECK, "passed", "It loads, with every symbol resolved.", member=member)
    if status == load_probe.LACKS_PACKAGE:
        message = f"Its symbols resolve, but it imports a package that isn't installed: {output}"
        return Finding(CHECK, "not-checked", message, member=member)
    if _NOT_IN_THIS_BUILD.search(output):
        return Finding(CHECK, "note", "Only the builds for other torches have it.", member=member)
    absent = _NOT_FOUND.search(output)
    if absent and (provider_of(absent[1]) == "driver" or matches(absent[1], external)):
        message = f"It needs {absent[1]}, which this machine doesn't have."
        return Finding(CHECK, "not-checked", message, member=member)
    required = contents.requirement_with(absent[1]) if absent else None
    if required and required.path in result["not_installed"]:
        message = f"It needs {required.name}, and this Python has no {required.path}."
        return Finding(CHECK, "not-checked", message, f"Install {required.requirement}.", member)
    advice = ""
    if "undefined symbol" in output:
        advice = "A source or library is missing from the link, or it was built for another torch."
    return Finding(CHECK, "failed", f"It doesn't load: {output}", advice, member)


def _ending(status: int, seconds: int) -> str:
    if status == -signal.SIGALRM:
        return f"did not finish in {seconds} s"
    if status < 0:
        return f"crashed ({signal.strsignal(-status)})"
    return f"ended the process with status {status}"
