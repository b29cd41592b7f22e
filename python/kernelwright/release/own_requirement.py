"""How other projects require this copy of kernelwright, which is on no package index."""

import ast
import importlib.metadata
import json
from pathlib import Path

from packaging.requirements import Requirement

import kernelwright
from kernelwright.errors import ConfigError, InputError
from kernelwright.project.declared import build_system, requires_kernelwright
from kernelwright.project.setup_script import read_setup_script
from kernelwright.reporting import say

_NAME = "kernelwright"


def own_requirement() -> str:
    """Return a requirement, by path or URL, for the running copy of kernelwright."""
    site = Path(kernelwright.__file__).resolve().parents[1]
    if site.name == "python" and site.with_name("pyproject.toml").is_file():
        return f"{_NAME} @ {site.parent.as_uri()}"
    for found in importlib.metadata.distributions(name=_NAME, path=[str(site)]):
        if text := found.read_text("direct_url.json"):
            origin = json.loads(text)
            url = origin["url"].partition("?")[0]  # It goes into files that are committed.
            if vcs := origin.get("vcs_info"):
                url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
            if "subdirectory" in origin:
                url += f"#subdirectory={origin['subdirectory']}"
            return f"{_NAME} @ {url}"
    raise InputError(
        "It is not recorded where this copy of kernelwright came from, so no file can require it.",
        "Install it from a path or a git URL.",
    )


def require_buildable(root: Path) -> None:
    """Raise ConfigError if the project's build imports kernelwright, and pip would not install it.

    A cell provides it unasked, so the release's own builds would not show that.
    """
    system = build_system(root)
    for each in system.requires:
        if "file://" in each:
            say(f"Other machines can't build the sdist, as it requires {each}. Use a git URL.")
    if requires_kernelwright(root):
        return
    folders = [root, *(root / each for each in system.backend_path)]
    if any((folder / _NAME / "__init__.py").is_file() for folder in folders):
        return  # The project carries its own copy.
    if system.backend.partition(".")[0] == _NAME:
        cause = "The project's build backend is kernelwright's"
    elif script := _script_that_imports_us(root):
        cause = f"{script.relative_to(root)} imports kernelwright"
    else:
        return

    requirement = own_requirement()
    if system.requires:
        advice = f'Add this to `requires` in pyproject.toml:\n\n    "{requirement}",'
    else:
        advice = f'Add this to pyproject.toml:\n\n[build-system]\nrequires = ["{requirement}"]'
    if "file://" in (Requirement(requirement).url or ""):
        advice += "\n\nOther machines can't reach that path, so put a git URL in its place."
    raise ConfigError(
        f"{cause}, but build-system.requires does not list it. Nobody could build the sdist.",
        advice,
        code="unbuildable-sdist",
    )


def _script_that_imports_us(root: Path) -> Path | None:
    """Return setup.py, or a module of the project's that it leads to, if that needs us."""
    scripts = [root / "setup.py"]
    for script in scripts:  # The list grows as modules are found.
        for module in _needed_modules(script):
            if module.partition(".")[0] == _NAME:
                return script
            stem = root.joinpath(*module.split("."))
            for local in (stem.with_suffix(".py"), stem / "__init__.py"):
                if local.is_file() and local not in scripts:
                    scripts.append(local)
    return None


def _needed_modules(script: Path) -> list[str]:
    """Return what a script imports by its full name, but for imports that have a fallback."""
    nodes = read_setup_script(script).nodes
    optional: set[ast.AST] = set()
    for node in nodes:
        if isinstance(node, ast.Try) and any(map(_falls_back, node.handlers)):
            optional.update(each for statement in node.body for each in ast.walk(statement))
    modules = []
    for node in nodes:
        if node in optional:
            continue
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            modules += [node.module, *(f"{node.module}.{alias.name}" for alias in node.names)]
    return modules


def _falls_back(handler: ast.ExceptHandler) -> bool:
    """Whether the script goes on after this handler."""
    last = handler.body[-1]
    return not isinstance(last, ast.Raise) and not ast.unparse(last).startswith("sys.exit(")
