"""Real toolchains and a real torch. They are installed once, under the user's KERNELWRIGHT_HOME."""

import sys

import pytest

from kernelwright.cell import TorchSource
from kernelwright.environment import Environment
from kernelwright.provision import provision_python_env, provision_toolchain
from kernelwright.versions import Release


@pytest.fixture(scope="session")
def environment(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")
    return Environment({**Environment.current().variables, "KERNELWRIGHT_CACHE_DIR": str(cache)})


@pytest.fixture(scope="session")
def toolchain(environment):
    return provision_toolchain(Release(13, 0), environment, print)


@pytest.fixture(scope="session")
def toolchain_12(environment):
    return provision_toolchain(Release(12, 8), environment, print)


@pytest.fixture(scope="session")
def torch_env(environment):
    python = Release(*sys.version_info[:2])
    return provision_python_env(
        python, TorchSource("2.11.0"), Release(13, 0), [], environment, print
    )
