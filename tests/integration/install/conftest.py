"""A user's environment, and small projects to install into it."""

import functools
import json
import shutil
import subprocess
import textwrap
import venv

import pytest

from kernelwright.files import write_atomically
from kernelwright.provision.python_packages import uv

#: It needs no torch, and so builds in seconds.
SCRIPT = """\
import os, subprocess, sys
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

class WithNvcc(build_ext):
    def build_extension(self, extension):
        output = self.get_ext_fullpath(extension.name)
        os.makedirs(os.path.dirname(output), exist_ok=True)
        command = ["nvcc", "-shared", "-Xcompiler=-fPIC", *flags, *extension.sources]
        subprocess.check_call([*command, "-o", output])

flags, modules = [], [Extension("{name}.libk", ["k.cu"])]
{steps}
setup(name="{name}", version="{version}", packages=["{name}"], install_requires={requires!r},
      ext_modules=modules, cmdclass={{"build_ext": WithNvcc}}, package_data={{"": ["*.cu"]}})
"""
PACKAGE = """\
import ctypes, pathlib
value = ctypes.CDLL(str(next(pathlib.Path(__file__).parent.glob("libk*.so")))).value()
"""
KERNEL = '__global__ void k() {}\nextern "C" int value() { return 42; }\n'


class User:
    """A venv that imports the real torch from a folder of another environment."""

    def __init__(self, prefix, torch_site, cli):
        venv.create(prefix, symlinks=True)
        self.prefix, self.site = prefix, uv.site_dir(prefix)
        (self.site / "torch.pth").write_text(str(torch_site))
        self.install = functools.partial(cli, "install", "--into", prefix, "--archs", "9.0")

    @property
    def packages(self):
        return list(uv.installed_packages([self.site]))

    def files(self):
        return {path: path.is_file() and path.read_bytes() for path in self.prefix.rglob("*")}

    def value(self, module):
        script = f"import {module}; print({module}.value)"
        return int(subprocess.check_output([self.prefix / "bin/python", "-B", "-c", script]))

    def origin(self, name):
        files = list(self.site.glob(f"{name}-*.dist-info/direct_url.json"))
        return json.loads(files[0].read_text()) if files else None


@pytest.fixture
def user(tmp_path, torch_env, cli):
    return User(tmp_path / "env", torch_env.torch.site_dir, cli)


@pytest.fixture(scope="session")
def write_extension():
    """Writes a project whose module has `value`. `steps` are lines for its setup.py."""

    def write(folder, name, version="1.0", *, requires=(), steps="", files=()):
        root = folder / f"{name}-{version}"
        facts = {"name": name, "version": version, "requires": list(requires)}
        texts = {
            "setup.py": SCRIPT.format(steps=textwrap.dedent(steps), **facts),
            "kernelwright.toml": 'torch-abi = "none"',
            f"{name}/__init__.py": PACKAGE,
            "k.cu": KERNEL,
            **dict(files),
        }
        for path, text in texts.items():
            write_atomically(root / path, textwrap.dedent(text))
        return root

    return write


@pytest.fixture
def extension(write_extension, tmp_path):
    return functools.partial(write_extension, tmp_path)


@pytest.fixture
def shelf(tmp_path):
    """A folder for --find-links."""
    (tmp_path / "shelf").mkdir()
    return tmp_path / "shelf"


@pytest.fixture
def publish(shelf):
    """Puts a project on the shelf as an sdist."""
    return lambda root: shutil.make_archive(shelf / root.name, "gztar", root.parent, root.name)
