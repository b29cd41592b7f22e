"""Put the parts together, with a CycloneDX bill of materials for each wheel.

The parts must be complete, intact and all from one sdist.
"""

import hashlib
import shutil
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from packaging.utils import canonicalize_name

from kernelwright.cell import Cell
from kernelwright.files import read_json, sha256_of, write_atomically, write_json
from kernelwright.project.combined_wheels import CHANNEL
from kernelwright.release import coverage, uploads
from kernelwright.release.parts import (
    IGNORE_ALL,
    RELEASE_FOLDER,
    RELEASE_FORMAT,
    RELEASE_NAME,
    SUMS_NAME,
    BuiltWheel,
    CheckedCell,
    IncompleteError,
    Parts,
    Source,
    require_replaceable,
)
from kernelwright.release.steps import Steps
from kernelwright.reporting import say
from kernelwright.text import size_text, some_of, table_text
from kernelwright.versions import Release
from kernelwright.wheel.archive import Archive, open_wheel
from kernelwright.wheel.description import Description

NO_GPU_NOTE = "Nothing in this release ran on a GPU."

_TEST_FIELDS = ("gpu", "capability", "driver", "torch", "counts")

Json = dict[str, Any]


def assemble(steps: Steps, out: Path, *, require_gpu: bool) -> None:
    """Write the release to `out`, which is replaced as a whole or not touched."""
    parts, config, source = steps.parts, steps.project.config, steps.source()
    of_cells = _each_file_once(parts.require_wheels(steps.cells, source))
    checks = _self_checks(parts, source)
    sources = _source_records(steps.cells, of_cells, checks)
    combined = _each_file_once(_combined_wheels(steps, source))
    wheels = [*of_cells, *combined]
    tests = _gpu_tests(parts, wheels, require_gpu)
    require_replaceable(out)
    with RELEASE_FOLDER.replacing(out) as folder:
        entries = [_add_wheel(each, parts, folder, source) for each in wheels]
        for entry in entries:
            entry["gpu_tests"] = tests.get(entry["sha256"], [])
            entry["sources"] = sources.get(entry["cell"], [])
        sdist_entry: Json | None = None
        pypi: list[Json] = []
        notes: list[str] = []
        # A nightly's sdist carries the version of a release, so it is not published.
        if source.tag:
            sdist = Path(shutil.copy(parts.source / source.file, folder))
            sdist_entry = _file_entry(sdist)
            named = uploads.pypi_cells(config, steps.cells)
            own = [
                folder / each.file for each in of_cells if each.cell in named and not each.companion
            ]
            joined = [folder / each.file for each in combined]
            chosen, notes = uploads.choose_for_pypi(joined, own, config)
            for file in [*chosen, sdist] if chosen else []:
                copy = uploads.copy_for_pypi(
                    file, folder / "pypi", config, steps.env_at(source.moment)
                )
                pypi.append({**_file_entry(copy), "copy_of": file.name})
        manifest = {
            "format": RELEASE_FORMAT,
            **{key: getattr(source, key) for key in ("name", "version", "commit", "tag")},
            "sdist": sdist_entry,
            "self_check": _self_check_summary(checks),
            "wheels": entries,
            "pypi": pypi,
            "notes": notes if tests else [*notes, NO_GPU_NOTE],
        }
        write_json(folder / RELEASE_NAME, manifest)
        files = sorted(filter(Path.is_file, folder.iterdir()))
        sums = "".join(f"{sha256_of(each)}  {each.name}\n" for each in files)
        write_atomically(folder / SUMS_NAME, sums)
        write_atomically(folder / ".gitignore", IGNORE_ALL)
    _say_summary(manifest, out)


def _say_summary(manifest: Json, out: Path) -> None:
    rows = []
    for each in manifest["wheels"]:
        gpus = sorted({str(test["gpu"]) for test in each["gpu_tests"]})
        rows.append((each["file"], size_text(each["size"]), ", ".join(gpus) or "no GPU"))
    say(f"\n{table_text(('wheel', 'size', 'tested on'), rows)}\n")
    say(f"{manifest['name']} {manifest['version']} is in {out}. Nothing was uploaded.")
    if manifest["pypi"]:
        say(f"The files for PyPI are in {out / 'pypi'}.")
    for note in manifest["notes"]:
        say(note)


def _each_file_once(wheels: Sequence[BuiltWheel]) -> list[BuiltWheel]:
    """Cells for several Pythons can give one abi3 wheel. Return the oldest Python's of each."""
    by_file: dict[str, BuiltWheel] = {}
    for built in wheels:
        first = by_file.get(built.file, built)
        by_file[built.file] = min(first, built, key=lambda each: Release.of(each.record["python"]))
    return list(by_file.values())


def _combined_wheels(steps: Steps, source: Source) -> list[BuiltWheel]:
    wheels = []
    for combination in steps.combinations:
        if not (combined := steps.parts.combined(combination, source)):
            raise IncompleteError(
                f"{combination.id} is missing, or is not made of the present wheels of its cells.",
                "Run `kernelwright release --step combine`.",
            )
        wheels.append(combined)
    return wheels


def _self_checks(parts: Parts, source: Source) -> list[CheckedCell]:
    passed = parts.self_checks(source).values()
    if not passed:
        raise IncompleteError(
            "The self-check has not passed on this sdist.",
            "Nothing was assembled. Run `kernelwright release --step self-check`.",
            code="unchecked-sources",
        )
    try:
        return [CheckedCell(**each) for check in passed for each in check.cells]
    except TypeError:
        raise IncompleteError(
            f"A self-check in {parts.wheels} is damaged.", "Remove it and check again."
        ) from None


def _source_records(
    cells: Sequence[Cell], wheels: Sequence[BuiltWheel], checks: Sequence[CheckedCell]
) -> dict[str, list[Json]]:
    """Return how each wheel's sources were compiled, by cell id.

    Raise if a source was compiled the fast way and no self-check covers it.
    """
    by_id = {cell.id: cell for cell in cells}
    records, problems = {}, []
    for built in wheels:
        cell = by_id[built.cell]
        records[built.cell] = coverage.source_records(cell, built, checks)
        if missing := coverage.unchecked_sources(cell, built, checks):
            torch = built.record["torch"]
            problems.append(f"  {built.cell}, under torch {torch}: {some_of(missing, 5)}")
    if problems:
        heading = "These sources were neither compiled plain nor checked against the plain compile:"
        raise IncompleteError(
            "\n".join([heading, *problems]),
            "Nothing was assembled. Run `kernelwright release --step self-check` where the built "
            "wheels are among the parts.",
            code="unchecked-sources",
        )
    return records


def _self_check_summary(checks: Sequence[CheckedCell]) -> Json:
    cells = [{"cell": each.cell, "archs": each.archs, "torch": each.torch} for each in checks]
    first = cells[0] if cells else {}
    return {"cell": first.get("cell"), "archs": first.get("archs"), "cells": cells}


def _gpu_tests(parts: Parts, wheels: Sequence[BuiltWheel], required: bool) -> dict[str, list[Json]]:
    """Return the passed GPU tests of each wheel, and raise if any failed.

    The key is the wheel's SHA-256, so that a result counts only for the bytes that were tested.
    """
    files = {each.sha256: each.file for each in wheels}
    results: list[Json] = []
    for path in sorted(parts.wheels.rglob("gpu-tests*.json")):
        match read_json(path):
            case {"results": [*found]} if all(isinstance(each, dict) for each in found):
                results += [each for each in found if each.get("sha256") in files]
            case _:
                raise IncompleteError(f"{path} is damaged.", "Remove it and test again.")
    passed: dict[str, list[Json]] = {}
    for result in results:
        if result.get("passed") is not True:
            raise IncompleteError(
                f"{files[result['sha256']]} failed on {result.get('gpu')}: {result.get('problem')}",
                "Nothing was assembled.",
                code="tests-failed",
            )
        passed.setdefault(result["sha256"], []).append({k: result.get(k) for k in _TEST_FIELDS})
    if required and not passed:
        raise IncompleteError(
            "--require-gpu was given, but none of these wheels has passed on a GPU.",
            "Run `kernelwright release --step test --require-gpu` on a machine that has one.",
            code="no-gpu",
        )
    return passed


def _add_wheel(built: BuiltWheel, parts: Parts, folder: Path, source: Source) -> Json:
    """Copy a wheel into the release with its SBOM and metadata, and return its manifest entry."""
    wheel = Path(shutil.copy(parts.path_of(built), folder))
    uploads.require_size(wheel, uploads.GITHUB_SIZE_LIMIT, "a file of a GitHub release")
    sbom = folder / f"{wheel.name}.cdx.json"
    with open_wheel(wheel) as archive:
        write_json(sbom, _bill_of_materials(archive, built, source))
        # An index that links here promises this file.
        write_atomically(Path(f"{wheel}.metadata"), archive.read_metadata("METADATA") or b"")
    about = {"cell": built.cell, "channel": built.record["label"], "archs": built.archs}
    combined = {"channel": CHANNEL, "combines": list(built.combines)} if built.combines else {}
    return {
        **_file_entry(wheel),
        **about,
        **combined,
        "locked": built.locked,
        "sbom": sbom.name,
        "record": built.record,
    }


def _file_entry(file: Path) -> Json:
    return {"file": file.name, "sha256": sha256_of(file), "size": file.stat().st_size}


#: Toolchain packages whose code can end up inside a binary, as archives or as templates.
_COMPILED_IN = ("cuda-cudart-static_", "cuda-cccl_", "libstdcxx-devel_", "libgcc-devel_")
_RECORDED = ("cell", "cuda", "nvcc", "host_compiler", "torch", "torch_abi", "python", "archs")


def _bill_of_materials(archive: Archive, built: BuiltWheel, source: Source) -> Json:
    subject = _from_pypi(archive.name, str(archive.version))
    components = [*_binaries(archive), *_requirements(archive)]
    subject["hashes"] = _hashes(built.sha256)
    facts = {key: built.record.get(key) for key in _RECORDED} | {"commit": source.commit}
    subject["properties"] = [
        {"name": f"kernelwright:{key}", "value": str(value)}
        for key, value in facts.items()
        if value
    ]
    toolchain = [_from_conda(*row) for row in built.toolchain]
    compiled_in = [each for each in toolchain if each["name"].startswith(_COMPILED_IN)]
    components += compiled_in
    tools = [each for each in toolchain if each not in compiled_in]
    tools += [_from_pypi(*each.split("==")) for each in built.python_packages]
    own = {"type": "application", "name": "kernelwright", "version": built.record["kernelwright"]}
    return {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "serialNumber": uuid.UUID(built.sha256[:32], version=4).urn,
        "version": 1,
        "metadata": {
            "timestamp": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(source.moment)),
            "component": subject,
            "tools": {"components": [own]},
        },
        "components": components,
        "dependencies": [
            {"ref": subject["bom-ref"], "dependsOn": [each["bom-ref"] for each in components]}
        ],
        "formulation": [
            {"components": [each for each in tools if each["bom-ref"] != subject["bom-ref"]]}
        ],
    }


def _binaries(archive: Archive) -> list[Json]:
    """Return a component for each ELF file in the wheel, the project's own or bundled."""
    found = []
    for name in sorted(filter(archive.is_elf, archive.members)):
        hasher = hashlib.sha256()
        for chunk in archive.members[name].chunks():
            hasher.update(chunk)
        hashes = _hashes(hasher.hexdigest())
        found.append({"type": "file", "bom-ref": f"file:{name}", "name": name, "hashes": hashes})
    return found


def _requirements(archive: Archive) -> list[Json]:
    """Return a component for each requirement, with no version: the installer chooses that."""
    requirements = {str(each): each for each in Description(archive).requirements}
    return [
        {
            "type": "library",
            "bom-ref": f"requires:{text}",
            "name": canonicalize_name(needed.name),
            "purl": f"pkg:pypi/{canonicalize_name(needed.name)}",
            "scope": "optional" if "extra" in str(needed.marker) else "required",
            "description": f"Not in the wheel. It requires {text}",
        }
        for text, needed in sorted(requirements.items())
    ]


def _from_pypi(name: str, version: str) -> Json:
    return _package(name, version, f"pkg:pypi/{canonicalize_name(name)}@{quote(version)}")


def _from_conda(name: str, version: str, build: str, sha256: str) -> Json:
    package = _package(name, version, f"pkg:conda/{name}@{quote(version)}?build={quote(build)}")
    return package | ({"hashes": _hashes(sha256)} if sha256 else {})


def _package(name: str, version: str, purl: str) -> Json:
    return {"type": "library", "bom-ref": purl, "name": name, "version": version, "purl": purl}


def _hashes(sha256: str) -> list[dict[str, str]]:
    return [{"alg": "SHA-256", "content": sha256}]
