"""What `install -e` was asked for. Every later rebuild is for the same request.

Its settings and variables may hold passwords. So they lie in a private file in the environment,
which an uninstall removes, and a variable is stored only if the build asks for it by name.
"""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kernelwright.develop.import_hook import REBUILDING
from kernelwright.environment import Environment
from kernelwright.errors import InputError
from kernelwright.files import digest, read_json, replacing, write_json
from kernelwright.launcher.settings import COMPILER_VARIABLES
from kernelwright.ownership import FolderKind

#: Holds the request, the record of the last build, its log and its objects.
EDITABLE_FOLDER = FolderKind("folder of an editable install")

REQUEST_NAME = "request.json"
_FORMAT = 2
_PRIVATE_FIELDS = ("settings", "variables", "withheld")
_INSTALL_AGAIN = "Run `kernelwright install -e` again."
#: The variables that compilers, build systems and we ourselves ask for, where no watcher sees it.
_TOOLS_VARIABLES = re.compile(
    rf"{COMPILER_VARIABLES}|CC|CXX|AR|(C|CXX|CPP|LD|MAKE|CUDA)FLAGS|CUDA_(HOME|PATH)|PYTHONPATH"
    r"|PKG_CONFIG_PATH|(CMAKE|SKBUILD)_\w+|\w*MAX_JOBS|UV_BREAK_SYSTEM_PACKAGES"
    r"|KERNELWRIGHT_(FAST|SELF_CHECK|SCCACHE|MAX_MEMORY|CACHE_SIZE|HOME_SIZE)"
)
#: 0.1.0 stored every variable but those that match this, in the name or the value.
_WITHHELD_BY_FIRST_FORMAT = r"(?i)TOKEN|SECRET|PASSW|CREDENTIAL|AUTH|(?:^|_)KEY|://[^/\s]+@"


class Request(NamedTuple):
    project: str
    #: The interpreter of the environment that the project is installed into.
    python: str
    archs: str
    system: bool
    debug: bool
    #: The settings from --config and --set.
    settings: Mapping[str, Any] = {}
    #: The stored variables of the install, so that a rebuild doesn't depend on who imports.
    variables: Mapping[str, str] = {}
    #: A digest of the name of each other variable that was set. None in a request of 0.1.0.
    withheld: Sequence[str] | None = None
    #: Holds the three fields above. It is empty until the project is installed.
    private_file: str = ""
    no_deps: bool = False

    @classmethod
    def read(cls, folder: Path, *, whole: bool = True) -> Request:
        """Return the request. Unless it is to be `whole`, its private file is not read."""
        fields = read_json(folder / REQUEST_NAME)
        if isinstance(fields, dict) and fields.pop("format", None) in (1, _FORMAT):
            file = fields.get("private_file")
            private = read_json(Path(file)) if whole and file is not None else {}
            if isinstance(private, dict):
                return cls(**fields, **private)
        message = f"The record of this editable install, in {folder}, is gone."
        raise InputError(message, _INSTALL_AGAIN, code="editable-record-gone")

    def write(self, folder: Path) -> None:
        fields = self._asdict()
        private = {name: fields.pop(name) for name in _PRIVATE_FIELDS}
        if self.private_file:
            with replacing(Path(self.private_file)) as scratch:
                scratch.touch(mode=0o600)
                scratch.write_text(json.dumps(private))
        write_json(folder / REQUEST_NAME, {"format": _FORMAT, **fields})

    def environment(self, current: Environment) -> Environment:
        """Return the variables of a rebuild.

        The importing process gives only those that were set for the install and are not stored,
        such as the login for an index.
        """
        lent = {}
        for name, value in current.variables.items():
            if self.withheld is None:
                if re.search(_WITHHELD_BY_FIRST_FORMAT, f"{name} {value}"):
                    lent[name] = value
            elif _disguised(name) in self.withheld:
                lent[name] = value
        return Environment({**lent, **self.variables, REBUILDING: "1"})

    def keeping(self, asked: Collection[str], env: Environment) -> Request:
        """Return the request to store after a build with `env` that `asked` for some names."""
        for name in sorted(asked):
            if name not in env.variables and _disguised(name) in (self.withheld or ()):
                raise InputError(
                    f"The build now asks for {name}. That was set when the project was installed, "
                    "but nothing asked for it then, so its value was not stored.",
                    f"Import once with {name} set. Or: {_INSTALL_AGAIN}",
                    code="variable-not-stored",
                )
        kept = {} if self.withheld is None else dict(self.variables)
        withheld = set(self.withheld or ())
        for name, value in env.variables.items():
            if name in asked or _TOOLS_VARIABLES.fullmatch(name):
                kept[name] = value
            else:
                withheld.add(_disguised(name))
        kept["KERNELWRIGHT_HOME"] = str(env.home.resolve())
        kept["KERNELWRIGHT_CACHE_DIR"] = str(env.cache_dir.resolve())
        return self._replace(variables=kept, withheld=sorted(withheld))


def editable_root(env: Environment) -> Path:
    return env.home.resolve() / "editable"


def folder_for(project: Path, prefix: Path, env: Environment) -> Path:
    """Return the folder of one checkout's install into one environment."""
    return editable_root(env) / digest(str(project))[:12] / digest(str(prefix))[:12]


def requests_in(prefix: Path, env: Environment) -> list[Request]:
    """Return the request of each editable that is installed in the environment at `prefix`."""
    requests = []
    for folder in sorted(editable_root(env).glob(f"*/{digest(str(prefix))[:12]}")):
        with contextlib.suppress(InputError):  # An uninstall took its private file.
            requests.append(Request.read(folder))
    return [each for each in requests if each.private_file]


def lock_of(folder: Path) -> Path:
    """Return the lock of a checkout, which all its installs share, as they write the same files."""
    return folder.parent / "lock"


def _disguised(name: str) -> str:
    return digest(name)[:12]
