"""A release refuses an sdist whose build imports kernelwright without requiring it."""

import pytest

from kernelwright.cli import main
from kernelwright.errors import ConfigError
from kernelwright.release.own_requirement import own_requirement, require_buildable
from kernelwright.reporting import reporting_to

OURS = own_requirement()
ON_OUR_API = "from kernelwright import setup\n"
GUARDED = "try:\n    import kernelwright\nexcept ImportError:\n    "
OTHERS_ONLY = '[build-system]\nrequires = ["setuptools", "kernelwright-extras"]\n'
OUR_BACKEND = f'{OTHERS_ONLY}build-backend = "kernelwright.backend"\n'


def check(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    require_buildable(root)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"setup.py": ON_OUR_API, "pyproject.toml": OTHERS_ONLY}, "setup.py"),
        ({"setup.py": "import kernelwright.extension as k"}, "setup.py"),
        ({"setup.py": f"{GUARDED}raise SystemExit('Install it')"}, "setup.py"),
        ({"setup.py": "from tools import a", "tools/a.py": ON_OUR_API}, "tools/a.py"),
        ({"pyproject.toml": OUR_BACKEND}, "backend"),
    ],
)
def test_it_is_refused_with_the_requirement(tmp_path, files, cause, refused):
    with refused(ConfigError, "unbuildable-sdist", cause) as caught:
        check(tmp_path, files)
    assert f'"{OURS}"' in caught.value.advice


@pytest.mark.parametrize(
    "files",
    [
        {"setup.py": "import setuptools, loop", "loop.py": "import loop, setup"},
        {"setup.py": f"{GUARDED}kernelwright = None"},
        {"pyproject.toml": f'{OUR_BACKEND}backend-path = ["a"]', "a/kernelwright/__init__.py": ""},
    ],
    ids=["stock", "optional", "own-copy"],
)
def test_a_project_that_builds_without_us_passes(tmp_path, files):
    check(tmp_path, files)


def test_the_advice_is_the_cure(tmp_path, capsys):
    (tmp_path / "setup.py").write_text(ON_OUR_API)
    assert main(["release", str(tmp_path)]) == 2
    lines = capsys.readouterr().err.split("\n\n")[1]
    (tmp_path / "pyproject.toml").write_text(lines)
    assert main(["release", str(tmp_path)]) == 2
    assert "Error code: no-commit" in capsys.readouterr().err


def test_a_requirement_that_only_this_machine_has_is_named(tmp_path):
    local, said = "kernelwright @ file:///somewhere", []
    with reporting_to(said.append):
        check(tmp_path, {"pyproject.toml": f'[build-system]\nrequires = ["torch", "{local}"]'})
    assert [local in line for line in said] == [True]
