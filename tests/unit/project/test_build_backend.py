import os
import sys
from pathlib import Path

from kernelwright.project.build_backend import call_hook

BACKEND = """
import warnings

def build_wheel(out, *settings):
    warnings.warn("warned of https://me:hunter2@example.org")
    print("fetched https://me:hunter2@example.org")
    return "a.whl"
"""


def test_a_backends_output_and_warnings_are_masked(tmp_path, recwarn):
    (tmp_path / "own.py").write_text(BACKEND)
    settings = '[build-system]\nbuild-backend = "own"\nbackend-path = ["."]'
    (tmp_path / "pyproject.toml").write_text(settings)
    out, lines, python = tmp_path / "out", [], Path(sys.executable)
    built = call_hook("build_wheel", tmp_path, out, {}, lines.append, python, os.environ)
    assert built == out / "a.whl"
    assert lines == ["fetched https://***@example.org", "warned of https://***@example.org"]
    assert not recwarn
