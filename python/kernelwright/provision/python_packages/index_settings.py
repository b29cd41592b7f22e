"""The user's index and network settings, from uv's and pip's, with none of their other ones."""

import ast
import functools
import os
import re
import sys
from pathlib import Path
from typing import Any, NamedTuple

from kernelwright import process
from kernelwright.config import read_toml
from kernelwright.environment import Environment
from kernelwright.errors import InputError

# Each of these would change what is installed, or where.
_AMBIENT_VARIABLE = re.compile(
    r"PYTHON.*|VIRTUAL_ENV.*|CONDA_PREFIX.*|UV_((PYTHON|PROJECT|VENV_|WORKING_DIR).*|CONSTRAINT"
    r"|(PIP_)?SYSTEM_PYTHON|(NO_)?MANAGED_PYTHON|OVERRIDE|EXCLUDE|TORCH_BACKEND|COMPILE_BYTECODE"
    r"|REQUIRE_HASHES|NO_VERIFY_HASHES|RESOLUTION|PRERELEASE|FROZEN|LOCKED|NO_SOURCES|NO_CONFIG)"
)
#: The keys of a uv.toml that say where packages are, and how to reach and keep them.
_KEPT_KEY = re.compile(
    r".*(index|proxy|cache|concurrent|preview|tls|certs|exclude-newer).*"
    r"|find-links|keyring-provider|allow-insecure-host|offline|link-mode"
)
_PLACE_KEYS = ("index", "url", "index-url", "extra-index-url", "find-links", "cache-dir")
_PATH_VARIABLES = ("UV_CACHE_DIR", "SSL_CERT_FILE", "SSL_CLIENT_CERT")
#: The variables through which uv takes each of pip's network settings.
_FOR_PIP_SETTING = {
    "cert": ["SSL_CERT_FILE"],
    "client-cert": ["SSL_CLIENT_CERT"],
    "proxy": ["HTTP_PROXY", "HTTPS_PROXY"],
}
#: Holds the environment whose own pip.conf counts.
_PIP_PREFIX = "_KERNELWRIGHT_PIP_PREFIX"
_RUN_PIP = """
import os, runpy, sys
sys.prefix, sys.path[:] = sys.argv.pop(1), sys.argv.pop(1).split(os.pathsep)
runpy.run_module("pip", run_name="__main__")
"""


class Access(NamedTuple):
    """How uv reaches packages: the whole content of its uv.toml, and its variables."""

    settings: dict[str, Any]
    variables: dict[str, str]


def with_pip_of(prefix: Path, env: Environment) -> Environment:
    """Return `env` for installing into `prefix`, whose pip.conf then counts."""
    return Environment({**env.variables, _PIP_PREFIX: str(prefix)}, env.read_only)


def clean_variables(env: Environment) -> dict[str, str]:
    """Return the user's variables, but for those that point at another environment."""
    return {
        name: value
        for name, value in env.variables.items()
        if not _AMBIENT_VARIABLE.fullmatch(name)
    }


def user_access(env: Environment, *, with_extras: bool = True) -> Access:
    """Return the user's settings. Where uv is given an index, pip's indexes are left out."""
    settings, variables, pip = _uv_settings(env), clean_variables(env), _pip_settings(env)
    if env.switch("UV_NO_INDEX"):  # uv itself doesn't read it.
        settings["no-index"] = True
    in_variables = env.get("UV_DEFAULT_INDEX") or env.get("UV_INDEX_URL")
    defaults = [each for each in settings["index"] if each.get("default")]
    in_file = defaults or settings.get("index-url") or settings.get("no-index")
    follows_pip = not in_variables and (env.get("PIP_INDEX_URL") or not in_file)
    if "index-url" in pip and follows_pip:
        variables["UV_DEFAULT_INDEX"] = _absolute(pip["index-url"], Path.cwd())
    if Environment(pip).switch("no-index"):
        settings["no-index"] = with_extras = True
    if with_extras and follows_pip:
        for key in ("extra-index-url", "find-links"):
            places = _absolute(pip.get(key, "").split(), Path.cwd())
            # pip passes over a folder that is not there, and uv would stop.
            places = [each for each in places if "://" in each or os.path.exists(each)]
            settings[key] = [*settings.get(key, ()), *places]
        if "extra-index-url" in pip:
            settings.setdefault("index-strategy", "unsafe-best-match")  # That is pip's way.
    hosts = [*settings.get("allow-insecure-host", ()), *pip.get("trusted-host", "").split()]
    settings["allow-insecure-host"] = hosts
    if pip.get("keyring-provider") in ("subprocess", "import"):
        settings.setdefault("keyring-provider", "subprocess")
    for key, names in _FOR_PIP_SETTING.items():
        if key in pip:
            variables = dict.fromkeys(names, pip[key]) | variables
    for name in _PATH_VARIABLES:
        if variables.get(name):
            variables[name] = os.path.abspath(os.path.expanduser(variables[name]))
    return Access(settings, variables)


def other_certificates(env: Environment) -> list[dict[str, str]]:
    """Return uv's variables for each set of certificates that pip trusts, and uv may not."""
    files = [
        _pip_settings(env).get("cert"),
        *map(env.get, ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")),
    ]
    named = [{"SSL_CERT_FILE": _absolute(each, Path.cwd())} for each in files if each]
    return [*named, {"UV_SYSTEM_CERTS": "1"}]


def torch_access(index: str | None, env: Environment) -> Access:
    """Return the settings for fetching a torch, with `index` before the user's own.

    pip's extra indexes and links are left out, as they often hold a torch of another build.
    """
    settings, variables = user_access(env, with_extras=False)
    if index:
        # PyTorch's index and its mirrors lie on S3, which answers 403 for a missing page.
        first = {"url": _absolute(index, Path.cwd()), "ignore-error-codes": [403]}
        settings["index"] = [first, *settings["index"]]
        variables |= {"UV_INDEX_STRATEGY": "first-index"}
        variables.pop("UV_INDEX", None)
    return Access(settings, variables)


def _uv_settings(env: Environment) -> dict[str, Any]:
    """Return the keys that we keep of the files that uv would read, merged as uv merges them.

    uv can't be left to read them, as no option switches a setting such as torch-backend off.
    """
    user = Path(env.get("XDG_CONFIG_HOME") or Path(env.get("HOME") or "~", ".config").expanduser())
    folders = [*(env.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":"), "/etc"]
    system = [Path(each, "uv/uv.toml") for each in folders if os.path.isfile(f"{each}/uv/uv.toml")]
    files = [] if env.switch("UV_NO_CONFIG") else [user / "uv/uv.toml", *system[:1]]
    if named := env.get("UV_CONFIG_FILE"):
        if not os.path.isfile(named):
            raise InputError(f"UV_CONFIG_FILE names {named}, which is not a file.")
        files = [Path(named).absolute()]
    settings: dict[str, Any] = {"index": []}
    for file in files:
        document = read_toml(file) or {}
        for key, value in [*document.get("pip", {}).items(), *document.items()]:
            if key in _PLACE_KEYS:
                value = _absolute(value, file.parent)
            if _KEPT_KEY.fullmatch(key) and not key.startswith("emit-"):
                if isinstance(value, list):
                    value = [*settings.pop(key, ()), *value]
                settings.setdefault(key, value)
    return settings


def _absolute(value: Any, folder: Path) -> Any:
    """Return a setting with each path in it made absolute, as uv runs in another folder."""
    if isinstance(value, list):
        return [_absolute(each, folder) for each in value]
    if isinstance(value, dict):
        return {**value, "url": _absolute(value.get("url", ""), folder)}
    return value if "://" in value else str(folder / os.path.expanduser(value))


def _pip_settings(env: Environment) -> dict[str, str]:
    prefix = env.get(_PIP_PREFIX) or env.get("VIRTUAL_ENV") or env.get("CONDA_PREFIX")
    own = [each for each in env.variables.items() if each[0].startswith(("PIP_", "XDG_", "HOME"))]
    return _ask_pip(prefix or sys.prefix, tuple(own))


@functools.cache
def _ask_pip(prefix: str, variables: tuple[tuple[str, str], ...]) -> dict[str, str]:
    """Return the settings that `pip install` would have in the environment at `prefix`."""
    # The environment may have no pip, or too old a Python for ours. -vv outweighs a `quiet`.
    import_path = os.pathsep.join(map(str, sys.path))
    command = [sys.executable, "-IB", "-c", _RUN_PIP, prefix, import_path, "config", "list", "-vv"]
    done = process.capture(command, env=dict(variables), check=False)
    if done.status:
        raise InputError(f"pip can't read its settings:\n{done.output.strip()}")
    settings = {}
    for section in ("global", "install", ":env:"):
        for key, text in re.findall(rf"^{section}\.([\w-]+)=(.*)$", done.stdout, re.MULTILINE):
            settings[key] = ast.literal_eval(text)
    return {key: value for key, value in settings.items() if value}
