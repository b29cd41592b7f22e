"""Installing from, locking on and reading parts of PyTorch's index, with the real uv."""

import pytest

from kernelwright.cell import TorchSource
from kernelwright.matrix.torch_builds import with_index
from kernelwright.provision.pins import UNLOCKED, Pins, package_in_pylock
from kernelwright.provision.python_packages import uv
from kernelwright.provision.python_packages.http_reads import HttpReader
from kernelwright.provision.python_packages.wheel_parts import fetch_files, locate
from kernelwright.provision.torch.full_install import provision_torch, requirement_of
from kernelwright.versions import Release, running_python

PYTHON = running_python()


@pytest.fixture(autouse=True)
def _torches(stand_in):
    stand_in.publish_torch("simple", "2.11.0", "13.0")
    stand_in.publish_torch("whl/cu128", "2.11.0+cu128", "12.8", size=2 << 20)


@pytest.mark.parametrize("is_locked", [False, True])
def test_the_labelled_build_is_installed(env_with, is_locked):
    env, pins = env_with(), UNLOCKED
    source = with_index(TorchSource("2.11.0+cu128"), env)
    if is_locked:
        wanted = [requirement_of(source), "numpy"]
        entries = uv.resolve(wanted, PYTHON, env, *uv.index_options(source.index))
        pins = Pins(torch=list(map(package_in_pylock, entries)))
    torch, packages = provision_torch(PYTHON, source, env, pins)
    assert torch.cuda == Release(12, 8)
    assert packages == ["numpy==2.0", "torch==2.11.0+cu128"]


@pytest.fixture
def read_version(stand_in, tmp_path):
    """Takes one file out of the wheel, and returns what was said and whether all was fetched."""

    def read(env, failures=0):
        source, said = with_index(TorchSource("2.11.0+cu128"), env), []
        (wheel,) = locate(requirement_of(source), PYTHON, source.index, env)
        stand_in.requests.clear()
        stand_in.failures = failures
        fetch_files(wheel, "torch/version.py".__eq__, tmp_path / "out", env, said.append)
        assert "12.8" in (tmp_path / "out/torch/version.py").read_text()
        return said, not all(part for _, _, part in stand_in.requests)

    return read


def test_ranges_are_read_despite_passing_failures(read_version, env_with):
    assert read_version(env_with(), failures=2) == ([], False)


@pytest.mark.parametrize("place", ["address", "netrc"])
def test_ranges_are_read_with_the_password(read_version, env_with, stand_in, tmp_path, place):
    stand_in.login = "me:p@ss"
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password p@ss")
    if place == "netrc":
        env = env_with(NETRC=str(tmp_path / "netrc"))
    else:
        env = env_with(KERNELWRIGHT_TORCH_INDEX=stand_in.url.replace("//", "//me:p%40ss@") + "/whl")
    assert read_version(env) == ([], False)


def test_a_password_goes_to_its_own_server_only(stand_in):
    stand_in.login = "me:secret"
    with pytest.raises(OSError, match="401"):
        HttpReader(["http://me:secret@127.0.0.1:1/simple"]).get(f"{stand_in.url}/simple/torch/")


def test_fetching_a_whole_wheel_is_said(read_version, env_with, stand_in):
    stand_in.serves_ranges = False
    (said,), _ = read_version(env_with())
    assert "doesn't serve ranges" in said
