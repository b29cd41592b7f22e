"""Write the settings, noxfile and GitHub workflows of a project. No existing file is touched."""

import ast
import itertools
import json
import re
import sys
import textwrap
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.requirements import Requirement

from kernelwright.arch.lists import builtin_sets
from kernelwright.config.loading import CONFIG_NAME, has_settings
from kernelwright.data import table
from kernelwright.environment import Environment
from kernelwright.errors import InputError
from kernelwright.matrix.torch_builds import torches_to_start_with
from kernelwright.project.checkout.git import submodule_notes
from kernelwright.project.needed_settings import needed_settings
from kernelwright.project.own_torch import own_torch_range
from kernelwright.project.planning import Project, outside_own_range
from kernelwright.project.setup_script import read_setup_script
from kernelwright.release.own_requirement import own_requirement
from kernelwright.reporting import say
from kernelwright.versions import Release, running_python

WORKFLOW_FOLDER = ".github/workflows"

_REGISTER = "import kernelwright.sessions\n\nkernelwright.sessions.register()\n"
_TORCH_EXTENSIONS = ("CUDAExtension", "CppExtension")
#: This tells the workflows that we wrote from a project's own.
_SIGNATURE = "Written by `kernelwright init --workflow`."
_TEMPLATES = Path(__file__).with_name("workflows")
#: On a line of its own, a slot stands for the file of that name in workflows/fragments.
_SLOT = re.compile(r"@(\w+)@")
_SLOT_ON_ITS_OWN_LINE = re.compile(r"^( *)@(\w+)@\n", re.MULTILINE)


def adopt(folder: Path, env: Environment) -> None:
    """Write the settings and the noxfile, each unless the project has one."""
    project = Project.at(folder)
    noxfile = project.root / "noxfile.py"
    dependencies = json.dumps(["nox", own_requirement()], ensure_ascii=False)
    script = f"# /// script\n# dependencies = {dependencies}\n# ///\n{_REGISTER}"
    if has_settings(project.root):
        say("Kept the project's settings.")
    else:
        _create(project.root / CONFIG_NAME, _settings(project))
    if not _create(noxfile, script) and b"kernelwright" not in noxfile.read_bytes():
        say(f"Add this to it:\n\n{script}")
    for note in [*outside_own_range(Project.at(folder), env), *submodule_notes(project.root)]:
        say(note)
    say("Next: `kernelwright plan` lists the cells, and `nox -s build` builds them.")


def _settings(project: Project) -> str:
    own_range = own_torch_range(project.root)
    torches = torches_to_start_with(own_range)
    lines = [f'python = ["{running_python()}"]', f'torch = "{torches}"']
    # A project counts as tied when in doubt, but one that doesn't use torch can't be combined.
    nodes = read_setup_script(project.root / "setup.py").nodes
    called = [ast.unparse(node.func) for node in nodes if isinstance(node, ast.Call)]
    uses_torch = own_range or any(name.endswith(_TORCH_EXTENSIONS) for name in called)
    if uses_torch and project.binding.torch_abi == "tied" and project.config.kernel_cache is None:
        lines += ["", "# One wheel holds the builds for all these torches.", "combine = true"]
    for setting in needed_settings(project.root, project.config):
        lines += ["", f"# {setting.reason}", setting.as_toml()]
    # The same archs as a plain list would rule out the torches whose CUDA lacks the newest.
    meaning = f'# That is "{builtin_sets()["default"]}", as far as each CUDA can build it.'
    return "\n".join([*lines, "", "[archs]", meaning, 'default = "default"', ""])


def add_workflows(folder: Path) -> None:
    """Write the workflows for releases and pull requests into the project's repository."""
    root = folder.resolve()
    top = next((each for each in (root, *root.parents) if (each / ".git").exists()), root)
    requirement = own_requirement()
    origin = urlsplit(Requirement(requirement).url or "")
    is_local = origin.scheme.endswith("file")
    if origin.scheme == "file" and (path := Path(unquote(origin.path))).is_relative_to(top):
        requirement, is_local = _from_top(path, top), False
    python, written = Release(*sys.version_info[:2]), []
    for name in ("release", "pull-request"):
        text = workflow_text(name, requirement, _from_top(root, top), python)
        if _create(_place_for(name, top / WORKFLOW_FOLDER), text):
            written.append(name)
    if "release" in written:
        say("To test releases on a GPU, put a runner's label in the variable GPU_RUNNER.")
    if written and is_local:
        say("A runner can't reach this kernelwright: set KERNELWRIGHT there to a git URL.")


def workflow_text(name: str, requirement: str, project: str, python: Release) -> str:
    """Return a workflow for the project at this path, with kernelwright from `requirement`."""
    slots = {"signature": _SIGNATURE, **table("pins")["actions"]}
    for key, text in (("requirement", requirement), ("project", project), ("python", str(python))):
        if "${{" in text or not text.isprintable():
            raise InputError(
                f"{text!r} can't stand in a workflow, as GitHub would not read it as text.",
                "Rename it.",
            )
        slots[key] = json.dumps(text, ensure_ascii=False)  # JSON's quoting is valid YAML.

    def fragment(found: re.Match[str]) -> str:
        lines = (_TEMPLATES / f"fragments/{found[2]}.yml").read_text("utf-8")
        return textwrap.indent(lines, found[1])

    whole = _SLOT_ON_ITS_OWN_LINE.sub(fragment, (_TEMPLATES / f"{name}.yml").read_text("utf-8"))
    return _SLOT.sub(lambda found: slots[found[1]], whole)


def _place_for(name: str, folder: Path) -> Path:
    """Return the first path for this workflow that none of the project's own has taken."""
    numbered = (f"kernelwright-{name}-{number}" for number in itertools.count(2))
    stems = itertools.chain([name, f"kernelwright-{name}"], numbered)
    path = folder / f"{next(stems)}.yml"
    while path.exists() and not (path.is_file() and _SIGNATURE.encode() in path.read_bytes()):
        path = folder / f"{next(stems)}.yml"
    return path


def _from_top(path: Path, top: Path) -> str:
    """Return `path` relative to `top`, with a dot in front so that pip takes it for a path."""
    return "." if path == top else f"./{path.relative_to(top)}"


def _create(path: Path, text: str) -> bool:
    """Write a file unless it exists, and return whether it was written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        say(f"Kept {path}.")
        return False
    say(f"Wrote {path}.")
    return True
