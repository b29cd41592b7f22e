"""Installing from, locking on and reading parts of PyTorch's index, with the real uv."""

import os
import platform
import re
import subprocess

import pytest

from kernelwright.cell import TorchSource
from kernelwright.cli import main
from kernelwright.errors import ProvisionError
from kernelwright.matrix.torch_builds import with_index
from kernelwright.provision.pins import UNLOCKED, Pins, package_in_pylock
from kernelwright.provision.python_packages import uv
from kernelwright.provision.python_packages.index_settings import torch_access
from kernelwright.provision.python_packages.wheel_parts import Located, fetch_files, locate
from kernelwright.provision.torch.full_install import provision_torch, requirement_of
from kernelwright.reporting import reporting_to
from kernelwright.versions import Release, running_python

PYTHON = running_python()


@pytest.fixture(autouse=True)
def _torches(stand_in):
    stand_in.publish_torch("simple", "2.11.0", "13.0")
    stand_in.publish_torch("whl/cu128", "2.11.0+cu128", "12.8", size=2 << 20)


def pins_of(source, env):
    wanted, access = [requirement_of(source), "numpy"], torch_access(source.index, env)
    return Pins(torch=list(map(package_in_pylock, uv.resolve(wanted, PYTHON, env, access=access))))


@pytest.mark.parametrize("is_locked", [False, True])
def test_the_labelled_build_is_installed(env_with, is_locked):
    env = env_with()
    source = with_index(TorchSource("2.11.0+cu128"), env)
    torch, packages = provision_torch(
        PYTHON, source, env, pins_of(source, env) if is_locked else UNLOCKED
    )
    assert torch.cuda == Release(12, 8)
    assert packages == ["numpy==2.0", "torch==2.11.0+cu128"]


def test_a_lock_reuses_a_torch_only_if_it_has_those_hashes(env_with, stand_in):
    env, source = env_with(), TorchSource("2.11.0")
    unlocked, pins = provision_torch(PYTHON, source, env, UNLOCKED), pins_of(source, env)
    stand_in.requests.clear()
    assert provision_torch(PYTHON, source, env, pins) == unlocked
    assert not stand_in.requests
    forged = [each._replace(sha256=("0" * 64,)) for each in pins.torch]
    with pytest.raises(ProvisionError) as raised:
        provision_torch(PYTHON, source, env, Pins(torch=forged))
    assert raised.value.code == "wrong-hash"


def test_a_named_index_may_answer_403_but_must_have_the_torch(env_with, stand_in):
    stand_in.missing_status = 403
    source = TorchSource("2.11.0", f"{stand_in.url}/whl/cu128")
    assert provision_torch(PYTHON, source, env_with(), UNLOCKED)[0].cuda == Release(12, 8)
    with pytest.raises(uv.NoSuchWheelError):
        provision_torch(PYTHON, TorchSource("2.11.0", f"{stand_in.url}/typo"), env_with(), UNLOCKED)


def test_a_wheel_on_a_page_without_hashes_is_fetched_once(env_with, stand_in):
    page, env = "/whl/cu128/torch/", env_with()
    stand_in.files[page] = re.sub(rb"#sha256=\w+", b"", stand_in.files[page])
    source = with_index(TorchSource("2.11.0+cu128"), env)
    locate([requirement_of(source)], PYTHON, source.index, env, with_needs=True)
    provision_torch(PYTHON, source, env, UNLOCKED)
    whole = [path for method, path, part in stand_in.requests if method == "GET" and not part]
    assert len([path for path in whole if "torch-" in path]) == 1


def test_verify_takes_its_torches_from_the_named_index(
    env_with, stand_in, tmp_path, monkeypatch, capsys
):
    def library(name, code, *flags):
        (tmp_path / "a.c").write_text(code)
        command = ["gcc", "-shared", "-fPIC", "a.c", "-o", name, *flags]
        subprocess.run(command, cwd=tmp_path, check=True)
        return (tmp_path / name).read_bytes()

    for version, symbol in (("2.11.0", "_ZN2at3oldEv"), ("2.11.1", "_ZN2at5newerEv")):
        files = {"torch/lib/libtorch_cpu.so": library("libtorch_cpu.so", f"void {symbol}() {{}}")}
        files["torch/version.py"] = f"__version__ = '{version}'\ncuda = '13.0'"
        stand_in.publish("own", "torch", version, files)
    code = "void _ZN2at5newerEv(); void call() { _ZN2at5newerEv(); }"
    files = {"ops/libops.so": library("libops.so", code, "-L.", "-ltorch_cpu")}
    tag = f"py3-none-linux_{platform.machine()}"
    stand_in.publish("mine", "ops", "1", files, tag=tag, needs=["torch==2.11.*"])
    wheel = tmp_path / f"ops-1-{tag}.whl"
    wheel.write_bytes(stand_in.files[f"/mine/{wheel.name}"])
    monkeypatch.setattr(os, "environ", dict(env_with().variables))
    assert main(["verify", str(wheel), f"--torch-index={stand_in.url}/own"]) == 1
    said = capsys.readouterr().out
    assert "2.11.0" in said and "2.11.1" in said and "newer" in said
    assert all(path.startswith("/own/") for _, path, _ in stand_in.requests)


@pytest.fixture
def read_version(stand_in, tmp_path):
    """Takes one file out of the wheel, and returns what was said and whether all was fetched."""

    def read(env, failures=0):
        source, said = with_index(TorchSource("2.11.0+cu128"), env), []
        (wheel,) = locate([requirement_of(source)], PYTHON, source.index, env)
        stand_in.requests.clear()
        stand_in.failures = failures
        with reporting_to(said.append):
            fetch_files(wheel, "torch/version.py".__eq__, tmp_path / "out", env)
        assert "12.8" in (tmp_path / "out/torch/version.py").read_text()
        return said, not all(part for _, _, part in stand_in.requests)

    return read


def test_ranges_are_read_despite_passing_failures(read_version, env_with):
    assert read_version(env_with(), failures=2) == ([], False)


@pytest.mark.parametrize("place", ["address", "netrc"])
def test_ranges_are_read_with_the_password(
    read_version, env_with, stand_in, tmp_path, monkeypatch, place
):
    stand_in.login = "me:p@ss"
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password p@ss")
    if place == "netrc":
        monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
        env = env_with(NETRC=str(tmp_path / "netrc"))
    else:
        env = env_with(KERNELWRIGHT_TORCH_INDEX=stand_in.url.replace("//", "//me:p%40ss@") + "/whl")
    assert read_version(env) == ([], False)


def test_a_password_goes_to_its_own_server_only(stand_in, env_with, tmp_path):
    stand_in.login, said = "me:secret", []
    wheel = Located("numpy", "2.0", [f"{stand_in.url}/simple/numpy-2.0-py3-none-any.whl"])
    env = env_with(UV_INDEX="http://me:secret@127.0.0.1:1/simple", UV_HTTP_RETRIES="0")
    with reporting_to(said.append), pytest.raises(ProvisionError):
        fetch_files(wheel, bool, tmp_path, env)
    assert "401" in said[0]


def test_fetching_a_whole_wheel_is_said(read_version, env_with, stand_in):
    stand_in.serves_ranges = False
    (said,), _ = read_version(env_with())
    assert "doesn't serve ranges" in said
