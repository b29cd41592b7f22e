"""Turn a freshly built wheel into a manylinux one that holds no trace of this machine."""

import contextlib
import csv
import glob
import importlib.metadata
import os
import posixpath
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from kernelwright import process
from kernelwright.binary.elf import read_elf
from kernelwright.binary.tables import DamagedBinaryError, section_named
from kernelwright.compat import applies
from kernelwright.environment import Environment
from kernelwright.errors import BuildError, WrongWheelError
from kernelwright.files import plain_alias
from kernelwright.platforms import Platform
from kernelwright.record import RequiredLibrary
from kernelwright.reporting import say
from kernelwright.versions import Release
from kernelwright.wheel.archive import Member, file_member, pack
from kernelwright.wheel.contents import Contents, read_contents, wanted_run_paths
from kernelwright.wheel.libraries import (
    TOO_NEW_ADVICE,
    graft_exclusions,
    provider_of,
    stem_of,
    too_new,
)

_NOT_FOUND = re.compile(r'required library "(.+?)" could not be located')
_PURELIB = re.compile(r"^[^/]+\.data/purelib/")
_AMBIENT = ("AUDITWHEEL_", "PYTHON", "LD_")
#: auditwheel repairs any platform's wheel, but accepts only the tags of the machine that it sees.
_AUDITWHEEL = (
    "import platform, sys; machine = sys.argv.pop(1); platform.machine = lambda: machine; "
    "from auditwheel.main import main; sys.exit(main())"
)
_LIBRARY_NAME = re.compile(r".+\.so(\.[\d.]+)?")


def repair(
    wheel: Path,
    out_dir: Path,
    *,
    tools: Path,
    strip: Path | None,
    platform: str | None,
    library_dirs: Sequence[Path] = (),
    exclude: Sequence[str] = (),
    required: Mapping[str, RequiredLibrary],
    env: Environment,
) -> Path:
    """Strip, graft, retag and set run paths. With no `platform`, take the oldest true tag.

    `tools` holds auditwheel and patchelf. The result is not compressed: `stamp` does that, once.
    `required` has the libraries that the wheel's requirements bring.
    """
    variables = _tool_variables(env, tools, library_dirs)
    with tempfile.TemporaryDirectory(prefix="kernelwright-") as folder:
        scratch = Path(folder)
        with read_contents(wheel) as built:
            _refuse_unrepairable(built, platform)
            options = _auditwheel_options(built, platform, [*exclude, *map(glob.escape, required)])
            for elf in built.binaries.values():
                # Stripping can break a file that patchelf has edited, and those come stripped.
                if strip and section_named(elf.sections, ".symtab"):
                    process.capture([strip, "--strip-unneeded", elf.path], env=variables)
            stripped = _repack(built, scratch, env)
            own_members = {_outside_purelib(member) for member in built.binaries}
        audited = _run_auditwheel(
            stripped, built.platform, scratch / "audited", tools, options, variables
        )
        with read_contents(audited) as repaired:
            for member in sorted(repaired.binaries.keys() - own_members):
                say(f"Bundled {member}")
            for member, elf in repaired.binaries.items():
                wanted = wanted_run_paths(repaired, member, required)
                if wanted != list(elf.run_paths):
                    # Setting a path wipes the old text from the file, and removing one doesn't.
                    options = ["--force-rpath", "--set-rpath", ":".join(wanted) or "$ORIGIN"]
                    process.capture([tools / "patchelf", *options, elf.path], env=variables)
            return _repack(repaired, out_dir, env)


def _tool_variables(env: Environment, tools: Path, library_dirs: Sequence[Path]) -> dict[str, str]:
    variables = {key: text for key, text in env.variables.items() if not key.startswith(_AMBIENT)}
    variables["PATH"] = os.pathsep.join([str(plain_alias(tools)), env.get("PATH") or os.defpath])
    # The linker may have found a library through LD_LIBRARY_PATH, so auditwheel looks there too.
    searched = [*(str(plain_alias(each)) for each in library_dirs), env.get("LD_LIBRARY_PATH")]
    variables["AUDITWHEEL_LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, searched))
    return variables


def _refuse_unrepairable(built: Contents, platform: str | None) -> None:
    name = built.archive.path.name
    for member, reason in built.damaged.items():
        raise WrongWheelError(f"{member} in {name} is damaged: {reason}.")
    if not built.binaries:
        raise WrongWheelError(
            f"{name} holds no compiled code.",
            "See whether setup.py skips its extensions without a GPU, or hides compile errors.",
            code="no-compiled-code",
        )
    for member, elf in built.binaries.items():
        if platform and (versions := too_new(elf, platform)):
            raise WrongWheelError(
                f"{member} needs {', '.join(versions)}, which {platform} doesn't have.",
                TOO_NEW_ADVICE,
                code="too-new-for-tag",
            )


def _auditwheel_options(built: Contents, platform: str | None, exclude: Sequence[str]) -> list[str]:
    # Without torch, nothing else brings the CUDA runtime, and it is small.
    patterns = graft_exclusions(but="libcudart" if built.torch_use == "none" else "")
    # What the wheel already holds gets a run path, where auditwheel would add a second copy.
    patterns += map(glob.escape, filter(built.members_named, sorted(built.needed_libraries)))
    options = [f"--exclude={pattern}" for pattern in (*patterns, *exclude)]
    return [*options, f"--plat={platform or 'auto'}", "--only-plat", "--zip-compression-level=0"]


def _run_auditwheel(
    wheel: Path,
    machine: Platform,
    out_dir: Path,
    tools: Path,
    options: list[str],
    variables: process.Variables,
) -> Path:
    auditwheel: process.Command = [tools / "python", "-Ic", _AUDITWHEEL, str(machine)]
    command: process.Command = [*auditwheel, "repair", *options, "-w", out_dir, wheel]
    done = process.capture(command, env=variables, cwd=wheel.parent, check=False)
    written = list(out_dir.glob("*.whl"))
    if not done.status and len(written) == 1:
        return written[0]
    if missing := _NOT_FOUND.search(done.output):
        raise WrongWheelError(
            f"{wheel.name} needs {missing[1]}, which was not found and so can't be bundled.",
            "Add its folder to LD_LIBRARY_PATH, or exclude it if another package provides it.",
            code="library-not-found",
        )
    reason = done.output.strip().rpartition("\n")[2]
    if "too-recent versioned symbols" in reason:
        raise WrongWheelError(
            f"A library that {wheel.name} must bundle is too new for its tag: {reason}",
            TOO_NEW_ADVICE,
            code="too-new-for-tag",
        )
    raise BuildError(f"auditwheel could not repair {wheel.name}: {reason}")


def _repack(contents: Contents, out_dir: Path, env: Environment) -> Path:
    changed = {member: file_member(elf.path) for member, elf in contents.binaries.items()}
    name = contents.archive.path.name
    members: dict[str, Member] = {}
    for member, content in (contents.archive.members | changed).items():
        moved = _outside_purelib(member)
        if moved in members:
            raise WrongWheelError(f"{name} would install two files as {moved}.", "Keep one.")
        members[moved] = content
    return pack(out_dir / name, members, env, compress=False)


def _outside_purelib(member: str) -> str:
    """Move a member of the purelib folder to the top, which installs to the same place.

    setuptools puts a whole package there when a wheel without extensions is marked as not pure,
    and auditwheel takes no binary in that folder.
    """
    return _PURELIB.sub("", member)


def libraries_of_requirements(
    contents: Contents, site_dirs: Sequence[Path], python: Release
) -> dict[str, RequiredLibrary]:
    """Return, by name, the libraries that the wheel's requirements installed in `site_dirs`.

    A bundled copy of one would be loaded beside the requirement's, with state of its own.
    It is empty if the wheel needs no library that would otherwise be bundled.
    """
    needed = contents.needed_libraries
    unknown = {
        name for name in needed if not provider_of(name) and not contents.members_named(name)
    }
    if not unknown:
        return {}
    unknown_stems = set(map(stem_of, unknown))
    found: dict[str, RequiredLibrary] = {}
    for own, requirement, package in _installed(contents, site_dirs, python):
        for path in _libraries_in(package):
            name = posixpath.basename(path)
            if name not in unknown and stem_of(name) in unknown_stems:
                # A wheel holds no links, so its libfoo.so may be what is needed as libfoo.so.1.
                with contextlib.suppress(DamagedBinaryError, OSError):
                    name = read_elf(Path(str(package.locate_file(path)))).soname or name
            if name in found or provider_of(name) or contents.members_named(name):
                continue
            found[name] = RequiredLibrary(name, own, path)
            is_admitted = requirement.specifier.contains(package.version, prereleases=True)
            if name in unknown and not is_admitted:
                say(
                    f"Warning: {name} is checked in {requirement.name} {package.version}, which "
                    f"the build has, but users get {requirement}. Build with a version that fits."
                )
    return found


def _installed(
    contents: Contents, site_dirs: Sequence[Path], python: Release
) -> Iterator[tuple[str, Requirement, importlib.metadata.Distribution]]:
    """Yield each installed package that the requirements lead to, the nearest first.

    With it come the name of the requirement that leads there, and the one that names it.
    """
    search_path = [str(folder) for folder in site_dirs]
    queue: list[tuple[str, Requirement, str]] = [
        (canonicalize_name(each.name), each, "") for each in contents.requirements
    ]
    seen = set()
    for own, requirement, extra in queue:
        if not applies(requirement, python, extra, contents.platform):
            continue
        key = (canonicalize_name(requirement.name), frozenset(requirement.extras))
        if key in seen:
            continue
        seen.add(key)
        candidates = importlib.metadata.distributions(name=requirement.name, path=search_path)
        package = next(iter(candidates), None)
        if package is None:
            continue
        yield own, requirement, package
        for text in package.requires or ():
            # An old package's metadata is no fault of this project.
            with contextlib.suppress(InvalidRequirement):
                further = Requirement(text)
                queue += [(own, further, extra) for extra in sorted(requirement.extras) or [""]]


def _libraries_in(package: importlib.metadata.Distribution) -> Iterator[str]:
    """Yield a package's libraries, except auditwheel's copies, whose names keep changing."""
    rows = csv.reader((package.read_text("RECORD") or "").splitlines())
    for path, *_ in filter(None, rows):
        folder, name = posixpath.split(path)
        is_private = folder.endswith(".libs")
        if _LIBRARY_NAME.fullmatch(name) and not is_private and not posixpath.isabs(path):
            yield posixpath.normpath(path)
