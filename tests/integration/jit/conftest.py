"""Fresh processes that load kernels, with the real toolchain and a cache of their own."""

import subprocess
import sys
import textwrap
from pathlib import Path

import ninja
import packaging
import pytest

import kernelwright

#: Fails a process that starts another, takes a lock or writes a file.
HANDS_OFF = """
import os, sys
def refuse(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if writes or event in ("subprocess.Popen", "fcntl.flock", "os.mkdir"):
        os.write(2, f"a hit did {event} {arguments}".encode())
        os._exit(3)
sys.dont_write_bytecode = True
sys.addaudithook(refuse)
"""
NO_COMPILER = {"CUDA_HOME": "", "CXX": "/nowhere/g++", "CC": "/nowhere/gcc", "PATH": "/nowhere"}


class User:
    def __init__(self, root, variables):
        self.root, self.variables, self.python = root, variables, sys.executable
        self.cache = Path(variables["KERNELWRIGHT_CACHE_DIR"])

    def start(self, *arguments, cwd=None, **variables):
        return subprocess.Popen(
            [self.python, *map(str, arguments)],
            env={**self.variables, **{name: str(text) for name, text in variables.items()}},
            cwd=cwd or self.root,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def run(self, *arguments, status=0, **variables):
        child = self.start(*arguments, **variables)
        stdout, stderr = child.communicate(timeout=900)
        assert child.returncode == status, stdout + stderr
        return subprocess.CompletedProcess(arguments, status, stdout, stderr)

    def code(self, text, *, hit=False, **variables):
        """With `hit`, there is no compiler, and the process must only read."""
        if hit:
            return self.run("-c", HANDS_OFF + textwrap.dedent(text), **NO_COMPILER | variables)
        return self.run("-c", textwrap.dedent(text), **variables)

    def loading(self, kernel="fill"):
        return (
            f"from demo._kernels import *; spec = {kernel}; "
            "print(spec.load().answer(), spec.served.route)"
        )

    def load(self, kernel="fill", **variables):
        """Such as "42 cache"."""
        return self.code(self.loading(kernel), **variables).stdout.strip()

    def refusal(self, code, kernel="fill", **variables):
        """The error that loading ends in, which must have this code."""
        text = f"import kernelwright.errors as e\nwith e.reported(): {self.loading(kernel)}"
        error = self.code(text, status=1, **variables).stderr
        assert error.endswith(f"Error code: {code}\n"), error
        return error

    def explain(self, kernel="fill", **variables):
        return self.code(f"from demo._kernels import *; print({kernel}.find())", **variables).stdout

    def warm(self, *arguments, **variables):
        done = self.run("-m", "kernelwright", "warm", *arguments, **variables)
        assert "Traceback" not in done.stderr
        return done

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(textwrap.dedent(text))

    def declare(self, text):
        with (self.root / "demo/_kernels.py").open("a") as file:
            file.write(textwrap.dedent(text) + "\n")

    def with_path(self, *folders):
        return ":".join([*map(str, folders), self.variables["PYTHONPATH"]])

    def torch_that_says(self, version, cuda):
        """An import path with only torch's version file, which is all that a search reads."""
        folder = f"torch-{version}-{cuda}"
        self.write(f"{folder}/torch/__init__.py", "")
        self.write(f"{folder}/torch/version.py", f"__version__ = {version!r}\ncuda = {cuda!r}\n")
        return self.with_path(self.root / folder)

    def shared_library(self, name, text):
        self.write("mocks/mock.c", text)
        command = [self.variables["CC"], "-shared", "-fPIC", "mock.c", "-o", name]
        subprocess.run(command, cwd=self.root / "mocks", check=True)
        return self.root / "mocks" / name

    @property
    def libraries(self):
        return sorted(self.cache.glob("compile-1/*/*.so"))


@pytest.fixture
def user(project, toolchain, environment, tmp_path):
    """Has a copy of tests/projects/declared, a toolkit for 9.0, and no GPU."""
    variables = {
        **{k: v for k, v in environment.variables.items() if not k.endswith("_ARCH_LIST")},
        "KERNELWRIGHT_CACHE_DIR": str(tmp_path / "cache"),
        "CUDA_HOME": str(toolchain.toolkit.root),
        "CC": toolchain.host.cc[0],
        "CXX": toolchain.host.cxx[0],
        "CUDA_VISIBLE_DEVICES": "",
        "TORCH_CUDA_ARCH_LIST": "9.0",
        "PYTHONPATH": str(tmp_path / "tool"),
        "PATH": f"{ninja.BIN_DIR}:{environment.variables['PATH']}",
    }
    # These alone, as their neighbours may belong to another Python environment.
    (tmp_path / "tool").mkdir()
    for package in (kernelwright, packaging):
        (tmp_path / "tool" / package.__name__).symlink_to(Path(package.__file__).parent)
    # Every test's cache is cold, but for the knowledge that nvcc and g++ work together.
    (environment.cache_dir / "probes").mkdir(parents=True, exist_ok=True)
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/probes").symlink_to(environment.cache_dir / "probes")
    return User(project("declared"), variables)


@pytest.fixture
def torch_user(user, torch_env):
    user.python = torch_env.python
    return user
