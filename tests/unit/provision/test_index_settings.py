"""An index that pip or uv can reach is reached, however the user has set it up."""

import shutil
import ssl
import subprocess

import pytest

from kernelwright.cell import TorchSource
from kernelwright.environment import Environment
from kernelwright.files import write_atomically
from kernelwright.install.sources.fetching import opened
from kernelwright.provision.pins import UNLOCKED
from kernelwright.provision.python_packages import uv
from kernelwright.provision.python_packages.index_settings import user_access, with_pip_of
from kernelwright.provision.torch.full_install import provision_torch
from kernelwright.versions import running_python

#: These outweigh what this machine's own pip.conf may say.
BLANKS = "[install]\nextra-index-url =\nfind-links =\n"


@pytest.fixture
def env(env_with, stand_in, tmp_path):
    """No index is named, and only the stand-in can be reached. It has an sdist."""
    write_atomically(tmp_path / "own-1/setup.py", "private")
    sdist = shutil.make_archive(tmp_path / "own-1", "gztar", tmp_path, "own-1")
    stand_in.files["/own-1.tar.gz"] = (tmp_path / sdist).read_bytes()
    stand_in.files["/simple/own/"] = b'<a href="/own-1.tar.gz">own-1.tar.gz</a>'
    write_atomically(tmp_path / "blanks.conf", BLANKS)
    variables = env_with(
        UV_DEFAULT_INDEX="",
        PIP_CONFIG_FILE=str(tmp_path / "blanks.conf"),
        XDG_CONFIG_DIRS=str(tmp_path / "xdg"),
        HTTPS_PROXY=stand_in.url,
    ).variables
    return with_pip_of(tmp_path / "venv", Environment({k: v for k, v in variables.items() if v}))


def fetched(env):
    with opened("own", env) as source:
        return (source.folder / "setup.py").read_text()


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("venv/pip.conf", "[global]\nquiet = 1\nindex-url = {}"),
        ("xdg/pip/pip.conf", "[install]\nindex_url = {}"),
        ("xdg/uv/uv.toml", "[[index]]\nurl = '{}'\ndefault = true"),
        ("user/.config/uv/uv.toml", "[pip]\nindex-url = '{}'"),
    ],
)
def test_an_sdist_comes_from_a_private_index_with_a_login(env, stand_in, tmp_path, file, text):
    stand_in.login = "me:secret"
    write_atomically(tmp_path / "user/.config/uv/uv.toml", "link-mode = 'copy'")
    index = stand_in.url.replace("//", "//me:secret@") + "/simple"
    write_atomically(tmp_path / file, text.format(index))
    assert fetched(env) == "private"


def test_a_login_in_uvs_own_store_serves(env, stand_in):
    stand_in.login = "me:secret"
    env = Environment({**env.variables, "UV_DEFAULT_INDEX": f"{stand_in.url}/simple"})
    uv.run(["auth", "login", "--username=me", "--password=secret", stand_in.url], "log in", env)
    assert fetched(env) == "private"


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("venv/pip.conf", "[install]\ncert = {}/cert"),
        ("venv/pip.conf", "[install]\ntrusted-host = other 127.0.0.1"),
        ("xdg/uv/uv.toml", "allow-insecure-host = ['127.0.0.1']"),
        ("REQUESTS_CA_BUNDLE", "{}/cert"),
    ],
)
def test_an_index_with_a_certificate_of_its_own(env, stand_in, tmp_path, file, text):
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=index "
        "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE "
        "-keyout key -out cert"
    )
    subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert", tmp_path / "key")

    def accept():
        connection, address = stand_in.socket.accept()
        return context.wrap_socket(connection, server_side=True), address

    stand_in.get_request = accept
    write_atomically(tmp_path / file, text.format(tmp_path))
    index = stand_in.url.replace("http:", "https:") + "/simple"
    own = {file: text.format(tmp_path)} if file.isupper() else {}
    env = Environment({**env.variables, **own, "PIP_INDEX_URL": index, "NO_PROXY": "127.0.0.1"})
    assert fetched(env) == "private"


def test_pips_extra_index_counts_wherever_its_first_one_does(env, stand_in, tmp_path):
    write_atomically(tmp_path / "xdg/uv/uv.toml", f"index-url = '{stand_in.url}/other'")
    own = {
        "PIP_INDEX_URL": f"{stand_in.url}/public",
        "PIP_EXTRA_INDEX_URL": f"{stand_in.url}/simple",
    }
    assert fetched(Environment({**env.variables, **own})) == "private"


def test_uv_sees_no_ambient_environment(env):
    ambient = {"PYTHONPATH": "/x", "VIRTUAL_ENV": "/v", "UV_OVERRIDE": "o"}
    variables = user_access(Environment({**env.variables, **ambient})).variables
    assert not ambient.keys() & variables.keys()


def test_only_a_cells_own_settings_choose_its_torch(env, stand_in, tmp_path):
    stand_in.publish_torch("simple", "2.11.0", "13.0")
    stand_in.publish_torch("extra", "2.11.0+cpu", None)
    stand_in.publish("extra", "addon", "1")
    text = "torch-backend = 'cpu'\n[pip]\ntorch-backend = 'cpu'\ntarget = 'elsewhere'"
    write_atomically(tmp_path / "user/.config/uv/uv.toml", text)
    own = {
        "PIP_INDEX_URL": f"{stand_in.url}/simple",
        "PIP_EXTRA_INDEX_URL": f"{stand_in.url}/extra",
    }
    env = Environment({**env.variables, **own, "UV_TORCH_BACKEND": "cpu"})
    _, packages = provision_torch(running_python(), TorchSource("2.11.0"), env, UNLOCKED)
    assert "torch==2.11.0" in packages
    assert [each["name"] for each in uv.resolve(["addon"], running_python(), env)] == ["addon"]
