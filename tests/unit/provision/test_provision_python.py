import json
import sys

import pytest

from kernelwright.data import table
from kernelwright.environment import Environment
from kernelwright.errors import InputError, ProvisionError, ToolchainError
from kernelwright.files import write_atomically
from kernelwright.provision.conda.interpreter import find_interpreter
from kernelwright.provision.python_env import current_python_env, provision_python_env
from kernelwright.provision.python_packages.uv import parse_requirements, with_build_tools
from kernelwright.reporting import reporting_to
from kernelwright.toolchain.torch import TorchInstall
from kernelwright.versions import Release, running_python

PYTHON = Release(3, 12)
UNSET = dict.fromkeys(["debug", "stdlib", "path", "managed", "pytest", "torch", "gpu"], "")


@pytest.fixture
def merge(tmp_path):
    metadata = "Name: torch\nVersion: 2.16.0\nRequires-Dist: setuptools>=77.0.3\n"
    write_atomically(tmp_path / "torch-2.16.0.dist-info/METADATA", metadata)
    torch = TorchInstall(tmp_path / "torch", "2.16.0+cu132", Release(13, 2), None, True)

    def merged(*texts):
        said = []
        with reporting_to(said.append):
            return with_build_tools(parse_requirements(texts, PYTHON), PYTHON, torch), said

    return merged


def test_requirements_that_the_pins_meet_change_nothing(merge):
    assert merge("Setuptools>=61", "wheel", "torch>=2", "x; python_version < '3.12'") == merge()


@pytest.mark.parametrize("pin", ["setuptools==78.1.0", "setuptools>=84", "ninja<1.12"])
def test_a_projects_own_pin_wins(merge, pin):
    needed, said = merge(pin)
    assert pin in needed and not said
    assert not [each for each in needed if each in merge()[0] and each[:5] == pin[:5]]


@pytest.mark.parametrize(
    "text", ["setuptools<77", "setuptools==69.*", "setuptools~=75.1", "torch==2.4.0"]
)
def test_what_torch_rules_out_is_overridden_aloud(merge, text):
    needed, said = merge(text)
    assert needed == merge()[0]
    assert text in said[0]


@pytest.mark.parametrize("text", ["--index-url=x", "-e .", "a\n--no-deps", "", "a b"])
def test_an_option_is_not_a_requirement(text):
    with pytest.raises(InputError) as raised:
        parse_requirements([text], PYTHON)
    assert raised.value.code == "bad-requirement"


def test_our_pins_give_way_to_what_the_project_needs_indirectly(stand_in, env_with, tmp_path):
    for name, version in (pin.split(";")[0].split("==") for pin in table("pins")["build_tools"]):
        stand_in.publish("simple", name, version, needs=["packaging>=24"] * (name == "wheel"))
    stand_in.publish("simple", "wheel", "0.43")
    stand_in.publish("simple", "packaging", "23.2")
    stand_in.publish("simple", "helper", "1", needs=["packaging<24"])

    def provision(*wanted):
        return provision_python_env(running_python(), None, Release(13, 0), wanted, env_with())

    assert {"packaging==23.2", "wheel==0.43"} <= set(provision("helper").packages)
    local = tmp_path / "local-1-py3-none-any.whl"
    for text in ("old", "new"):
        stand_in.publish("unlisted", "local", "1", {"local.py": text})
        local.write_bytes(stand_in.files[f"/unlisted/{local.name}"])
        made = provision(f"local @ {local.as_uri()}")
        assert (made.site_dirs[0] / "local.py").read_text() == text
    with pytest.raises(ProvisionError) as raised:
        provision("helper", "packaging>=24")
    assert raised.value.code == "no-fitting-package" and "network" not in raised.value.advice


@pytest.mark.parametrize(
    ("implementation", "abi", "config", "usable"),
    [
        ("cpython", "", "#define SIZEOF_INT 4", True),
        ("cpython", "t", "", False),
        ("pypy", "", "", False),
        ("cpython", "", None, False),
        ("cpython", "", "#include <x86_64-linux-gnu/python3.99/pyconfig.h>", False),
    ],
)
def test_only_an_interpreter_that_can_build_is_used(tmp_path, implementation, abi, config, usable):
    program = tmp_path / ".pyenv/versions/3.99.0/bin/python3.99"
    facts = {"implementation": implementation, "version": f"3.99{abi}", "base": str(program)}
    facts |= dict.fromkeys(["prefix", "include", "site"], str(tmp_path))
    answer = json.dumps({**UNSET, **facts})
    write_atomically(program, f"#!/bin/sh\necho '{answer}'", executable=True)
    if config is not None:
        (tmp_path / "Python.h").touch()
        (tmp_path / "pyconfig.h").write_text(config)
    found = find_interpreter(Release(3, 99), Environment({"HOME": str(tmp_path)}))
    assert found == (program if usable else None)


def test_system_mode_needs_a_cuda_torch(tmp_path, monkeypatch, refused):
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    write_atomically(tmp_path / "torch/version.py", "__version__ = '2.11.0+cpu'")
    with refused(ToolchainError, "no-torch", "2.11.0+cpu"):
        current_python_env(Environment({}))
    write_atomically(tmp_path / "torch/version.py", "__version__ = '2.11.0'\ncuda = '13.0'")
    assert current_python_env(Environment({})).site_dirs[0] == tmp_path
