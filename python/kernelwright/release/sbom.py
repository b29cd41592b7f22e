"""A CycloneDX bill of materials for one wheel: what is in it, what it needs and what built it."""

from __future__ import annotations

import hashlib
import time
import uuid
from pathlib import Path
from typing import Any
from urllib.parse import quote

from packaging.utils import canonicalize_name

from kernelwright.release.parts import BuiltWheel, Source
from kernelwright.wheel.archive import Archive, open_wheel
from kernelwright.wheel.description import Description

#: Toolchain packages whose code can end up inside a binary, as archives or as templates.
_COMPILED_IN = ("cuda-cudart-static_", "cuda-cccl_", "libstdcxx-devel_", "libgcc-devel_")
_RECORDED = ("cell", "cuda", "nvcc", "host_compiler", "torch", "torch_abi", "python", "archs")

Component = dict[str, Any]


def bill_of_materials(wheel: Path, built: BuiltWheel, source: Source) -> dict[str, Any]:
    with open_wheel(wheel) as archive:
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


def _binaries(archive: Archive) -> list[Component]:
    """Return a component for each ELF file in the wheel, the project's own or bundled."""
    found = []
    for name in sorted(filter(archive.is_elf, archive.members)):
        hasher = hashlib.sha256()
        for chunk in archive.members[name].chunks():
            hasher.update(chunk)
        hashes = _hashes(hasher.hexdigest())
        found.append({"type": "file", "bom-ref": f"file:{name}", "name": name, "hashes": hashes})
    return found


def _requirements(archive: Archive) -> list[Component]:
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


def _from_pypi(name: str, version: str) -> Component:
    return _package(name, version, f"pkg:pypi/{canonicalize_name(name)}@{quote(version)}")


def _from_conda(name: str, version: str, build: str, sha256: str) -> Component:
    package = _package(name, version, f"pkg:conda/{name}@{quote(version)}?build={quote(build)}")
    return package | ({"hashes": _hashes(sha256)} if sha256 else {})


def _package(name: str, version: str, purl: str) -> Component:
    return {"type": "library", "bom-ref": purl, "name": name, "version": version, "purl": purl}


def _hashes(sha256: str) -> list[dict[str, str]]:
    return [{"alg": "SHA-256", "content": sha256}]
