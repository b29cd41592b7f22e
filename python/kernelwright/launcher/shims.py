"""Small scripts that stand in for nvcc, cc and c++, and hand over to the launcher."""

import os
import shlex
import shutil
import sys
from pathlib import Path

from kernelwright.files import write_if_changed, write_json
from kernelwright.launcher.settings import Settings

SETTINGS_NAME = "settings.json"

_PROGRAMS = {"nvcc": "nvcc", "hipcc": "hipcc", "gcc": "cc", "cc": "cc", "g++": "cxx", "c++": "cxx"}
_START = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from kernelwright.launcher.main import main; main(*sys.argv[2:])"
)
_CACHES = ("buildcache", "ccache", "kache", "sccache")
_CACHE_STAND_IN = """\
#!/bin/sh
case "$1" in
  -* | "") exec {real} "$@" ;;
  *) exec "$@" ;;
esac
"""


def write_shims(settings: Settings) -> Path:
    """Return the folder that holds gcc, g++, cc and c++, and nvcc or hipcc if there is one."""
    folder = Path(settings.folder)
    write_json(folder / SETTINGS_NAME, settings._asdict())
    package_parent = Path(__file__).parents[2]
    for name, tool in _PROGRAMS.items():
        if not getattr(settings, tool):
            continue
        # Isolated and without site, Python starts quickly and the project can't reach into it.
        command = [sys.executable, "-I", "-S", "-X", "utf8", "-c", _START, str(package_parent)]
        words = shlex.join([*command, str(folder / SETTINGS_NAME), tool])
        write_if_changed(folder / "bin" / name, f'#!/bin/sh\nexec {words} "$@"\n', executable=True)
    return folder / "bin"


def bypassing_caches(programs: list[Path], folder: Path) -> list[Path]:
    """Return `programs`, the parts of PATH, led by `folder` if they have a compiler cache.

    meson and many CMake projects put one before the compiler. sccache refuses our shims, and any
    hit would hide a compile from the journal. So the folder has a stand-in for each, which runs a
    compiler directly, and leaves an option such as --version to the real program.
    """
    search_path = os.pathsep.join(map(str, programs))
    found = {name: real for name in _CACHES if (real := shutil.which(name, path=search_path))}
    for name, real in found.items():
        script = _CACHE_STAND_IN.format(real=shlex.quote(os.path.abspath(real)))
        write_if_changed(folder / name, script, executable=True)
    return [folder, *programs] if found else programs
