"""A repeat build finishes its wheel from the cache, unless something that it holds has changed."""

import zipfile

import pytest

from kernelwright import cli as command
from kernelwright.pipeline import finishing

SETUP = """
    from setuptools import Extension, setup

    extension = Extension("tiny._C", ["k.c"], libraries=["outer"], library_dirs=[{folder!r}])
    setup(name="tiny", version="1", packages=["tiny"], ext_modules=[extension])
"""
SETTINGS = """
targets = [{ cuda = "13.0", torch = "2.11.0" }]
torch-abi = "none"
device-code = false
"""
CODE = """
    int outer(void);
    int answer(void) { return outer(); }
"""


@pytest.fixture
def build(project, shop, environment, monkeypatch):
    """Build a project that links libouter, which needs libinner. Return the steps that ran."""
    inner = shop.library('extern "C" int inner() { return 1; }', name="libinner.so")
    code = 'extern "C" int inner(); extern "C" int outer() { return inner(); }'
    outer = shop.library(code, inner, f"-Wl,-rpath,{inner.parent}", name="libouter.so")
    setup = SETUP.format(folder=str(outer.parent))
    root = project(files={"setup.py": setup, "k.c": CODE, "tiny/__init__.py": ""})
    monkeypatch.setenv("KERNELWRIGHT_CACHE_DIR", str(environment.cache_dir))
    steps = []
    for name in ("repair", "verify"):
        step = getattr(finishing, name)

        def noting(*arguments, name=name, step=step, **keywords):
            steps.append(name)
            return step(*arguments, **keywords)

        monkeypatch.setattr(finishing, name, noting)

    def run(settings="", status=0):
        (root / "kernelwright.toml").write_text(SETTINGS + settings)
        steps.clear()
        assert command.main(["build", str(root)]) == status
        (wheel,) = root.glob("dist/*/*.whl")
        with zipfile.ZipFile(wheel) as archive:
            run.files = {name: archive.read(name) for name in archive.namelist()}
        return steps

    run.inner = inner
    return run


def test_an_external_library_is_left_out_and_a_repeat_is_served(build, capsys, monkeypatch):
    external = 'external-libraries = ["libouter*"]\n'
    assert build(external) == ["repair", "verify"]
    first = build.files
    assert not any("libouter" in name for name in first)
    capsys.readouterr()
    assert (build(external), build.files) == ([], first)
    assert "not-checked: trial-load" in capsys.readouterr().out
    assert build(external + 'max-wheel-size = "1K"', status=1) == ["repair", "verify"]
    assert "Error code: failed-verification" in "".join(capsys.readouterr())
    monkeypatch.setattr(finishing, "own_recipe", lambda env: "that of another release")
    assert build(external) == ["repair", "verify"]


def test_a_library_that_only_a_bundled_one_needs_is_never_stale(build, shop):
    assert build() == ["repair", "verify"]
    assert build() == ["repair"]
    code = 'extern "C" int inner() { return *"the new one"; } const char* text = "the new one";'
    build.inner.write_bytes(shop.library(code, name="libinner.so").read_bytes())
    assert build() == ["repair", "verify"]
    (inner,) = (content for name, content in build.files.items() if "libinner" in name)
    assert b"the new one" in inner
