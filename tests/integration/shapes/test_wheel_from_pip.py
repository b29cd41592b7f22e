"""A wheel that setup.py built outside any cell, loaded under its own torch and under another."""

import sys
import zipfile

from kernelwright import process

SETUP = """
from kernelwright import CppExtension, setup
names = ["pkg.sub._C", "alone"]
setup(name="tiny", version="1.0", packages=["pkg"],
      ext_modules=[CppExtension(name, ["f.cpp"]) for name in names])
"""
TIED = "namespace c10 { int GetCPUAllocator(); } int f() { return c10::GetCPUAllocator(); }"


def test_another_torch_is_named_beside_the_one_that_built_it(machine, project, tmp_path):
    root = project(files={"setup.py": SETUP, "f.cpp": TIED, "pkg/__init__.py": ""})
    wheel, _ = machine.hook(root, "build_wheel")
    assert (root / "pkg/__init__.py").read_text() == ""
    site = tmp_path / "site"
    zipfile.ZipFile(wheel).extractall(site)
    script = "import torch, alone, pkg.sub._C; print(alone.__file__)"
    assert machine.run(site, "-c", script).strip().endswith(".so")

    (site / "torch").mkdir()
    (site / "torch/__init__.py").write_text("")
    (site / "torch/version.py").write_text("__version__ = '2.10.0+cu128'\ncuda = '12.8'")

    def run(statement):
        code = f"import site; site.addsitedir('.'); {statement}"
        return process.capture([sys.executable, "-Sc", code], env={}, cwd=site, check=False)

    assert run("import pkg").status == 0
    library = next(site.glob("pkg/sub/_C*.so"))
    by_path = f"import ctypes; ctypes.CDLL({str(library)!r})"
    for statement in ("import pkg.sub._C", "import alone", by_path):
        said = run(statement).stderr.partition("ImportError: tiny 1.0 ")[2]
        assert "torch 2.10.0+cu128" in said and "built with torch 2.11.0" in said
