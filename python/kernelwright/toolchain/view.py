"""An ordinary CUDA_HOME, made of links to a toolkit of any layout."""

import dataclasses
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from kernelwright.files import link, read_json, write_atomically, write_json
from kernelwright.ownership import is_inside, remove_recognised
from kernelwright.toolchain.toolkit import Toolkit

_FORMAT = 1
_STAMP = ".view.json"
_VERSIONED_LIBRARY = re.compile(r"(lib.+\.so)(\.\d+)+")
# A toolkit can share its folders with a conda environment or with /usr. The compilers and C
# libraries there must not shadow the ones that the build chose.
_CUDA_LIBRARY = re.compile(r"lib(cu(?!rl|ps|rses)|nv|npp|nccl|OpenCL|accinj)")
_CUDA_TOOL = re.compile(
    r"(__)?nv(?!cc$|cc\.profile$|im$)|cu(da|obj|\+\+)|(ptxas|fatbinary|bin2c|crt|tileiras)$"
    r"|compute-sanitizer|ncu|nsys"
)
_CUDA_HEADER_IN_USR = re.compile(
    r"cu(?!rl|ps|rses)|nv|npp|nccl|thrust|crt|cooperative_groups|mma\.h|sm_\d|fatbinary"
    r"|(builtin|channel|common|device|driver|host|library|math|surface|texture|vector)_"
)


def toolkit_view(toolkit: Toolkit, site_dirs: Sequence[Path], folder: Path) -> Toolkit:
    """Fill `folder` with links so that it can serve as CUDA_HOME, and return it as a toolkit.

    Torch's nvidia-* wheels in `site_dirs` supply the headers and libraries that the toolkit lacks.
    `add_nvcc` completes it.
    """
    links = _plan_links(toolkit, _wheel_roots(toolkit, site_dirs))
    stamp = {"format": _FORMAT, "version": toolkit.version, "links": links}
    previous = read_json(folder / _STAMP)
    if previous != stamp:
        _fill(folder, links, previous.get("links", {}) if isinstance(previous, dict) else {})
        versions = {name: {"version": toolkit.version} for name in ("cuda", "cuda_nvcc")}
        write_json(folder / "version.json", versions)
        write_json(folder / _STAMP, stamp)
    return dataclasses.replace(
        toolkit,
        root=folder,
        include_dirs=(folder / "include",),
        library_dirs=(folder / "lib64",),
        stub_dirs=(folder / "lib64/stubs",),
    )


def add_nvcc(view: Toolkit, shim: Path) -> None:
    """Put a copy of the shim at bin/nvcc. A link would lead scripts that resolve it astray."""
    write_atomically(view.root / "bin/nvcc", shim.read_bytes(), executable=True)


def _fill(folder: Path, links: dict[str, str], earlier: dict[str, str]) -> None:
    """Make `links` in the folder, and remove the `earlier` links that are not among them."""
    # Should this be killed, the next run knows every link that may exist.
    write_json(folder / _STAMP, {"format": _FORMAT, "links": earlier | links})
    for part in ("bin", "include", "lib64/stubs"):
        (folder / part).mkdir(parents=True, exist_ok=True)
    for name in earlier.keys() - links.keys():
        if is_inside(folder, folder / name):
            remove_recognised(folder / name, Path.is_symlink)
    for name, target in links.items():
        link(folder / name, target)


def _plan_links(toolkit: Toolkit, wheels: list[Path]) -> dict[str, str]:
    """Returns the target of each link, by the link's path in the view."""
    headers = _entries(toolkit.include_dirs)
    if Path("/usr/include") in toolkit.include_dirs:
        headers = _matching(headers, _CUDA_HEADER_IN_USR)
    parts = {
        "bin": _matching(_entries(toolkit.bin_dirs), _CUDA_TOOL),
        "include": _entries(wheel / "include" for wheel in wheels) | headers,
        "lib64": _libraries(wheel / "lib" for wheel in wheels) | _libraries(toolkit.library_dirs),
        "lib64/stubs": _libraries(toolkit.stub_dirs),
    }
    links = {f"{part}/{name}": path for part in parts for name, path in parts[part].items()}
    if (toolkit.root / "nvvm").is_dir():
        links["nvvm"] = str(toolkit.root / "nvvm")
    # meson looks only where NVIDIA's installer keeps the real folders.
    for name in toolkit.platform.cuda_targets:
        links[f"targets/{name}/include"] = "../../include"
        links[f"targets/{name}/lib"] = "../../lib64"
    return links | {"lib": "lib64"}


def _wheel_roots(toolkit: Toolkit, site_dirs: Sequence[Path]) -> list[Path]:
    """Returns folders such as nvidia/cu13 and nvidia/cublas that are of the toolkit's major."""
    major = toolkit.release.major
    roots = [root for site in site_dirs for root in sorted(site.glob("nvidia/*/"))]
    majors = {
        int(library.suffix[1:]) for root in roots for library in root.glob("lib/libcudart.so.??")
    }
    if majors and major not in majors:
        return []
    return [root for root in roots if not re.fullmatch(rf"cu(?!{major})\d+", root.name)]


def _libraries(folders: Iterable[Path]) -> dict[str, str]:
    """Returns the paths of CUDA's libraries by name, and by the unversioned name that -l needs."""
    found = _matching(_entries(folders), _CUDA_LIBRARY)
    for name in sorted(found):
        if versioned := _VERSIONED_LIBRARY.fullmatch(name):
            found.setdefault(versioned[1], found[name])
    return found


def _entries(folders: Iterable[Path]) -> dict[str, str]:
    """Returns the path of each name in `folders`. The first folder that has a name wins."""
    found: dict[str, str] = {}
    for folder in filter(os.path.isdir, folders):
        for name in sorted(os.listdir(folder)):
            if name not in ("__init__.py", "__pycache__"):
                found.setdefault(name, os.path.join(folder.absolute(), name))
    return found


def _matching(entries: dict[str, str], pattern: re.Pattern[str]) -> dict[str, str]:
    return {name: path for name, path in entries.items() if pattern.match(name)}
