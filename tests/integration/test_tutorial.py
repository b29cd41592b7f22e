"""Follow docs/tutorials/ship.md: write its files, and run its commands in one shell."""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from kernelwright import process

ROOT = Path(__file__).parents[2]
#: A block of code, and the paragraph before it.
BLOCK = re.compile(r"\n\n((?:.+\n)+)\n```(\w+)\n((?:.*\n)*?)```")


@pytest.mark.slow
def test_the_tutorial_ends_with_an_installed_wheel(tmp_path, environment, torch_env):
    checkout, folder = tmp_path / "checkout", tmp_path / "empty"
    # pip builds in the folder that it is given, so it gets a copy.
    shutil.copytree(ROOT / "python", checkout / "python")
    shutil.copytree(ROOT / "csrc", checkout / "csrc")
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, checkout)
    folder.mkdir()

    script, expected = [], []
    for paragraph, language, text in BLOCK.findall((ROOT / "docs/tutorials/ship.md").read_text()):
        if language != "console":
            script.append(f"printf %s {shlex.quote(text)} > {paragraph.split('`')[1]}")
            continue
        for line in text.splitlines():
            if line.startswith("$ "):
                script.append(line[2:].replace("/path/to/kernelwright", shlex.quote(str(checkout))))
            else:
                expected.append(line)
    # The new environment is lent a torch, so that pip need not fetch gigabytes.
    lent = shlex.quote("\n".join(map(str, torch_env.site_dirs)))
    lend_torch = f'echo {lent} > "$(echo "$VIRTUAL_ENV"/lib/*/site-packages)/torch.pth"'
    script.insert(script.index("pip install dist/cu*/*.whl"), lend_torch)

    path = os.pathsep.join([os.path.dirname(sys.executable), os.defpath])
    variables = {**environment.variables, "PATH": path}
    variables.pop("PYTHONPATH", None)
    done = process.capture(["bash", "-ec", "\n".join(script)], env=variables, cwd=folder)
    assert "Next: " in done.stdout
    assert expected and done.stdout.splitlines()[-len(expected) :] == expected
