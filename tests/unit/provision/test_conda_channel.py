"""The real solver and installer, against a small channel on a loopback server."""

import hashlib
import http.server
import io
import json
import socket
import tarfile
import threading
import time
from pathlib import Path

import pytest

from kernelwright.environment import Environment
from kernelwright.errors import InputError, ProvisionError
from kernelwright.provision.conda.channel import CondaInstall, UnavailableError
from kernelwright.provision.conda.channel import install as install_from_channel
from kernelwright.provision.pins import UNLOCKED, Pins

INDEX = {"name": "tool", "version": "1", "build": "0", "build_number": 0, "subdir": "noarch"}
ARCHIVE = "tool-1-0.tar.bz2"


def package():
    paths = [{"_path": "bin/tool", "path_type": "hardlink", "size_in_bytes": 4}]
    members = {
        "info/index.json": json.dumps(INDEX),
        "info/paths.json": json.dumps({"paths": paths, "paths_version": 1}),
        "bin/tool": "tool",
    }
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:bz2") as archive:
        for name, text in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text.encode()))
    return packed.getvalue()


class Channel(http.server.ThreadingHTTPServer):
    """It hangs on the file that `hangs_on` names, and drips the one that `drips` names."""

    hangs_on = drips = None

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.closing = threading.Event()
        self.archive = package()
        self.record = {**INDEX, "sha256": hashlib.sha256(self.archive).hexdigest()}


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        channel, name = self.server, self.path.rpartition("/")[2]
        if channel.hangs_on in (name, "everything"):
            channel.closing.wait()
            return
        listed = {ARCHIVE: channel.record} if "noarch" in self.path else {}
        files = {
            "repodata.json": json.dumps({"packages": listed}).encode(),
            ARCHIVE: channel.archive,
        }
        if name not in files:
            self.send_error(404)
            return
        body = files[name]
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        dripped = 16 if name == channel.drips else 0
        for index in range(dripped):
            self.wfile.write(body[index : index + 1])
            time.sleep(0.4)
        self.wfile.write(body[dripped:])


@pytest.fixture
def channel():
    with Channel() as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


@pytest.fixture
def install(channel, tmp_path):
    def run(folder="prefix", timeout="60"):
        variables = {
            "HOME": str(tmp_path),
            "KERNELWRIGHT_CONDA_CHANNEL": f"http://me:secret@127.0.0.1:{channel.server_port}/forge",
            "KERNELWRIGHT_CONDA_TIMEOUT": timeout,
        }
        install_from_channel(["tool"], tmp_path / folder, Environment(variables))
        return (tmp_path / folder / "bin/tool").read_text()

    return run


@pytest.mark.parametrize("stage", ["everything", ARCHIVE])
def test_a_silent_mirror_is_named(channel, install, stage, refused):
    if len(channel.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 56)) < 56:
        pytest.skip("qemu-user doesn't tell how long a connection has been silent")
    channel.hangs_on = stage
    with refused(ProvisionError, "download-stalled", f"{channel.server_port}/forge") as raised:
        install(timeout="2")
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("stage", ["repodata.json", ARCHIVE])
def test_a_slow_download_may_outlast_the_timeout(channel, install, stage):
    channel.drips = stage
    assert install(timeout="3") == "tool"


def test_a_wrong_timeout_is_refused(install, refused):
    with refused(InputError, "bad-variable", "KERNELWRIGHT_CONDA_TIMEOUT"):
        install(timeout="soon")


def test_a_half_deleted_download_is_fetched_again_and_no_login_is_stored(install, tmp_path):
    install("first")
    (downloaded,) = tmp_path.glob(".cache/kernelwright/downloads/packages/*/bin/tool")
    downloaded.unlink()
    assert install("second") == "tool"
    files = filter(Path.is_file, tmp_path.rglob("*"))
    assert [each for each in files if b"me:secret" in each.read_bytes()] == []


@pytest.mark.parametrize("needs", ["__glibc >=2.29", "__linux >=5", "__cuda"])
def test_nothing_is_chosen_that_only_a_newer_machine_runs(channel, install, needs):
    channel.record["depends"] = [needs]
    with pytest.raises(UnavailableError):
        install()


def test_a_machine_with_an_older_glibc_is_told_so(install, monkeypatch, refused):
    monkeypatch.setattr("platform.libc_ver", lambda: ("glibc", "2.17"))
    with refused(ProvisionError, "unsupported-machine", "glibc 2.28", "glibc 2.17"):
        install()


def test_a_lock_reuses_an_install_only_if_it_has_those_packages(channel, tmp_path):
    url = f"http://127.0.0.1:{channel.server_port}/forge"
    env = Environment({"HOME": str(tmp_path), "KERNELWRIGHT_CONDA_CHANNEL": url})
    tool = CondaInstall(
        Path("t/tool"), [], "it", "bin/tool", lambda fetch: {"": fetch(["tool"], "")}
    )
    prefix, (package,) = tool.ensure(env, UNLOCKED)
    assert tool.ensure(env, Pins({"tool": [package]})) == (prefix, [package])
    other = Pins({"tool": [package._replace(sha256="0" * 64)]})
    assert tool.directory(env, other).folder != prefix
