"""Put the parts together, if they are complete, intact and all from one sdist."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from packaging.utils import parse_wheel_filename
from packaging.version import Version

from kernelwright.config import Config
from kernelwright.environment import Environment
from kernelwright.errors import InputError
from kernelwright.files import read_json, sha256_of, write_atomically, write_json
from kernelwright.gpu_testing.results import RESULTS_NAME
from kernelwright.release import limits
from kernelwright.release.parts import (
    Built,
    IncompleteError,
    Parts,
    SelfCheck,
    Source,
    is_intact,
    load,
)
from kernelwright.release.relabel import relabel
from kernelwright.release.sbom import bill_of_materials
from kernelwright.release.steps import Steps
from kernelwright.text import size_text, table_text
from kernelwright.wheel.archive import open_wheel

RELEASE_NAME = "release.json"
RELEASE_FORMAT = 1

_ABOUT_A_TEST = ("gpu", "capability", "driver", "torch", "counts")

Json = dict[str, Any]


def assemble(steps: Steps, out: Path, *, require_gpu: bool) -> Json:
    """Returns the manifest. `out` is replaced as a whole, or not touched."""
    parts, config, source = steps.parts, steps.project.config, steps.source()
    wheels = _complete(parts, [cell.id for cell in steps.cells], source)
    check = _self_check(parts, source)
    tests = _gpu_tests(parts, wheels, require_gpu)
    for_pypi = limits.pypi_cells(config, steps.cells) if source.tag else set()
    env = Environment({"SOURCE_DATE_EPOCH": str(source.moment), **steps.env.variables})
    with _replacing_folder(out) as folder:
        entries = [_add_wheel(each, parts, folder, source) for each in wheels]
        for entry in entries:
            entry["gpu_tests"] = tests.get(entry["sha256"], [])
        # A nightly's sdist carries the version of a release, so it is not published.
        sdist = Path(shutil.copy(parts.source / source.file, folder)) if source.tag else None
        chosen = [
            folder / each.file for each in wheels if each.cell in for_pypi and not each.companion
        ]
        manifest = {
            "format": RELEASE_FORMAT,
            **{key: getattr(source, key) for key in ("name", "version", "commit", "tag")},
            "sdist": _facts(sdist) if sdist else None,
            "self_check": {"cell": check.cell, "archs": check.archs},
            "wheels": entries,
            "pypi": _add_pypi([*chosen, sdist], config, env) if chosen and sdist else [],
        }
        write_json(folder / RELEASE_NAME, manifest)
        files = sorted(filter(Path.is_file, folder.iterdir()))
        write_atomically(
            folder / "SHA256SUMS", "".join(f"{sha256_of(each)}  {each.name}\n" for each in files)
        )
    return manifest


def summary(manifest: Json, out: Path) -> str:
    rows = [
        (
            each["file"],
            size_text(each["size"]),
            ", ".join(sorted({str(test["gpu"]) for test in each["gpu_tests"]})) or "no GPU",
        )
        for each in manifest["wheels"]
    ]
    lines = [table_text(("wheel", "size", "tested on"), rows), ""]
    lines.append(f"{manifest['name']} {manifest['version']} is in {out}. Nothing was uploaded.")
    if manifest["pypi"]:
        lines.append(f"The files for PyPI are in {out / 'pypi'}.")
    return "\n".join(lines)


def require_replaceable(out: Path) -> None:
    """Only an earlier release's own files may go."""
    if not out.exists():
        return
    if not out.is_dir():
        raise InputError(f"{out} is a file.", "Name a folder with --out.")
    listed = {"SHA256SUMS", ".gitignore"}
    with contextlib.suppress(OSError, UnicodeError):
        listed |= {line[66:] for line in (out / "SHA256SUMS").read_text("utf-8").splitlines()}
    if RELEASE_NAME in listed:
        listed |= {"pypi", RESULTS_NAME}
    if others := sorted({each.name for each in out.iterdir()} - listed):
        raise InputError(
            f"{out} holds {others[0]}, which is no part of a release.",
            "A release replaces its whole folder. Move that away, or choose another --out.",
        )


def _complete(parts: Parts, cell_ids: Sequence[str], source: Source) -> list[Built]:
    wheels: dict[str, Built] = {}
    problems = []
    for cell_id in cell_ids:
        built = load(Built, parts.built_of(cell_id))
        if problem := _problem(built, parts.built_of(cell_id).parent, source):
            problems.append(f"  {cell_id}: {problem}")
        # Cells for several Pythons can give one abi3 wheel.
        elif built and wheels.setdefault(built.file, built).sha256 != built.sha256:
            wheels[built.file] = min(wheels[built.file], built, key=_python)
    if problems:
        raise IncompleteError(
            "\n".join([f"{len(problems)} of {len(cell_ids)} cells are missing:", *problems]),
            "Nothing was assembled. Run `kernelwright release --step build`.",
        )
    return list(wheels.values())


def _python(built: Built) -> Version:
    return Version(built.record["python"])


def _problem(built: Built | None, folder: Path, source: Source) -> str | None:
    if built is None:
        return "it was not built"
    if built.source != source.sha256:
        return "it was built from another sdist"
    if not is_intact(folder, built):
        return f"{built.file} is gone, or has changed since it was verified"
    if parse_wheel_filename(built.file)[1].public != Version(source.version).public:
        return f"{built.file} is not of version {source.version}"
    return None


def _self_check(parts: Parts, source: Source) -> SelfCheck:
    check = load(SelfCheck, parts.self_check)
    if check is None or check.source != source.sha256:
        raise IncompleteError(
            "The self-check has not passed on this sdist.",
            "Nothing was assembled. Run `kernelwright release --step self-check`.",
        )
    return check


def _gpu_tests(parts: Parts, wheels: Sequence[Built], required: bool) -> dict[str, list[Json]]:
    """By the wheel's SHA-256, so that a result counts only for the bytes that were tested."""
    files = {each.sha256: each.file for each in wheels}
    passed: dict[str, list[Json]] = {}
    for result in _results(parts.wheels):
        if result.get("sha256") not in files:
            continue
        if result.get("passed") is not True:
            raise IncompleteError(
                f"{files[result['sha256']]} failed on {result.get('gpu')}: {result.get('problem')}",
                "Nothing was assembled.",
            )
        passed.setdefault(result["sha256"], []).append({k: result.get(k) for k in _ABOUT_A_TEST})
    if required and not passed:
        raise IncompleteError(
            "--require-gpu was given, but none of these wheels has passed on a GPU.",
            "Run `kernelwright release --step test --require-gpu` on a machine that has one.",
        )
    return passed


def _results(folder: Path) -> Iterator[Json]:
    for path in sorted(folder.rglob("gpu-tests*.json")):
        match read_json(path):
            case {"results": [*results]} if all(isinstance(each, dict) for each in results):
                yield from results
            case _:
                raise IncompleteError(f"{path} is damaged.", "Remove it and test again.")


def _add_wheel(built: Built, parts: Parts, folder: Path, source: Source) -> Json:
    wheel = Path(shutil.copy(parts.built_of(built.cell).with_name(built.file), folder))
    limits.require_fit_for_github(wheel)
    sbom = folder / f"{wheel.name}.cdx.json"
    write_json(sbom, bill_of_materials(wheel, built, source))
    with open_wheel(wheel) as archive:  # an index that links here promises this file
        write_atomically(
            folder / f"{wheel.name}.metadata", archive.read_metadata("METADATA") or b""
        )
    about = {"cell": built.cell, "channel": built.record["label"], "archs": built.archs}
    return {
        **_facts(wheel),
        **about,
        "locked": built.locked,
        "sbom": sbom.name,
        "record": built.record,
    }


def _add_pypi(files: Sequence[Path], config: Config, env: Environment) -> list[Json]:
    entries = []
    for file in files:
        (folder := file.with_name("pypi")).mkdir(exist_ok=True)
        if file.suffix == ".whl":
            copy = relabel(file, Version(parse_wheel_filename(file.name)[1].public), folder, env)
        else:
            copy = Path(shutil.copy(file, folder))
        limits.require_fit_for_pypi(copy, config)
        entries.append({**_facts(copy), "copy_of": file.name})
    return entries


def _facts(file: Path) -> Json:
    return {"file": file.name, "sha256": sha256_of(file), "size": file.stat().st_size}


@contextlib.contextmanager
def _replacing_folder(out: Path) -> Iterator[Path]:
    require_replaceable(out)
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".release-", dir=out.parent) as scratch:
        write_atomically(Path(scratch, ".gitignore"), "*\n")
        (new := Path(scratch, "new")).mkdir()
        yield new
        write_atomically(new / ".gitignore", "*\n")
        if out.exists():
            out.rename(Path(scratch, "old"))
        new.rename(out)
