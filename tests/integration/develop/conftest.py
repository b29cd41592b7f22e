"""A user's environment that has torch, and in which neither kernelwright nor CUDA is installed."""

import shutil
import sys

import pytest

from kernelwright import process
from kernelwright.files import digest
from kernelwright.provision.python_packages import uv


class User:
    def __init__(self, prefix, cli, environment):
        self.site = uv.site_dir(prefix)
        self.prefix, self._cli, self._variables = prefix, cli, environment.variables

    def install(self, root, *options, **keywords):
        arguments = ["install", "-e", root, "--into", self.prefix, "--archs", "9.0", *options]
        return self._cli(*arguments, KERNELWRIGHT_EDITABLE_TEST="set", **keywords)

    def run(self, code, *, fails=False, **variables):
        """Runs the code in a new process, far from the checkout."""
        command = [self.prefix / "bin/python", "-c", code]
        done = process.capture(command, env=self._variables | variables, cwd="/", check=False)
        assert bool(done.status) == fails, done.output
        return done


@pytest.fixture(scope="session")
def user(tmp_path_factory, cli, environment, torch_env):
    prefix = tmp_path_factory.mktemp("user") / "venv"
    uv.run(["venv", "--no-project", "--python", sys.executable, prefix], "make a venv", environment)
    (uv.site_dir(prefix) / "torch.pth").write_text(str(torch_env.torch.site_dir))
    yield User(prefix, cli, environment)
    for folder in environment.home.glob(f"editable/*/{digest(str(prefix))[:12]}"):
        shutil.rmtree(folder.parent)
