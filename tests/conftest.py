"""No test contacts PyTorch's own index. A stand-in on loopback serves instead."""

import base64
import contextlib
import hashlib
import http.server
import io
import os
import platform
import random
import re
import threading
import zipfile
from urllib.parse import quote, unquote

import pytest

from kernelwright.environment import Environment
from kernelwright.matrix import torch_builds
from kernelwright.provision.torch import choice
from kernelwright.versions import abi_tag, running_python


class StandIn(http.server.ThreadingHTTPServer):
    """It has PyPI under /simple and PyTorch's channels under /whl, and logs each request."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.files, self.requests = {}, []
        self.login, self.failures, self.serves_ranges = None, 0, True
        self.missing_status = 404

    def publish(self, channel, name, version, files=(), *, tag="py3-none-any", needs=(), size=0):
        info = f"{name.replace('-', '_')}-{version}"
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        members = {
            **dict(files),
            f"{name}/{version}.bin": random.Random(info).randbytes(size),
            f"{info}.dist-info/METADATA": metadata
            + "".join(f"Requires-Dist: {n}\n" for n in needs),
            f"{info}.dist-info/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: false\nTag: {tag}\n",
        }
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w") as archive:
            for member, text in members.items():
                archive.writestr(member, text)
            record = f"{info}.dist-info/RECORD"
            archive.writestr(record, "".join(f"{each},,\n" for each in (*members, record)))
        path = f"/{channel}/{info}-{tag}.whl"
        self.files[path] = content.getvalue()
        link = f"{quote(path)}#sha256={hashlib.sha256(self.files[path]).hexdigest()}"
        page = f"/{channel}/{name}/"
        self.files[page] = self.files.get(page, b"") + f'<a href="{link}">{info}</a><br/>'.encode()

    def publish_torch(self, channel, version, cuda, *, abi=None, needs=(), size=0, machine=None):
        abi = abi or abi_tag(running_python())
        files = {
            "torch/__init__.py": "",
            "torch/version.py": f"__version__ = {version!r}\ncuda = {cuda!r}\n",
        }
        tag = f"{abi.removesuffix('t')}-{abi}-manylinux_2_28_{machine or platform.machine()}"
        self.publish(channel, "torch", version, files, tag=tag, needs=needs, size=size)


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server, wanted = self.server, self.headers["Range"]
        server.requests.append((self.command, self.path, wanted))
        content = server.files.get(unquote(self.path))
        token = server.login and f"Basic {base64.b64encode(server.login.encode()).decode()}"
        # As on S3, a plus sign in a path stands for a space.
        if self.headers["User-Agent"].startswith("Python-urllib") or "+" in self.path:
            return self.answer(403)
        if token and self.headers["Authorization"] != token:
            return self.answer(401)
        if content is None:
            return self.answer(server.missing_status)
        if server.failures:
            server.failures -= 1
            return self.answer(503)
        if not (wanted and server.serves_ranges):
            return self.answer(200, content)
        first, last = map(int, re.fullmatch(r"bytes=(\d+)-(\d+)", wanted).groups())
        last = min(last, len(content) - 1)
        return self.answer(206, content[first : last + 1], f"bytes {first}-{last}/{len(content)}")

    do_HEAD = do_GET

    def answer(self, status, content=b"", part=None):
        self.send_response(status)
        self.send_header(
            "Content-Type", "text/html" if self.path[-1] == "/" else "binary/octet-stream"
        )
        self.send_header("Content-Length", str(len(content)))
        if self.server.serves_ranges:
            self.send_header("Accept-Ranges", "bytes")
        if part:
            self.send_header("Content-Range", part)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="session")
def refused():
    """Expects an error of this type and code. Each fact is a text or pattern that it must name."""

    @contextlib.contextmanager
    def expect(kind, code, *facts):
        with pytest.raises(kind) as caught:
            yield caught
        said = str(caught.value)
        assert caught.value.code == code, said
        for fact in facts:
            assert fact.search(said) if isinstance(fact, re.Pattern) else fact in said, (fact, said)

    return expect


@pytest.fixture
def on_x86_64(monkeypatch):
    """For tests of planning, as the ids of cells and the builds of torch depend on the machine."""
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")


@pytest.fixture
def stand_in():
    choice.ask_index.cache_clear()  # An earlier test may have had this port.
    with StandIn() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        server.publish("simple", "numpy", "2.0")
        yield server
        server.shutdown()


@pytest.fixture
def env_with(stand_in, tmp_path):
    """Makes an environment with a home of its own, in which every index is the stand-in."""

    def make(**variables):
        own = {
            "PATH": os.environ["PATH"],
            "HOME": str(tmp_path / "user"),
            "PIP_CONFIG_FILE": os.devnull,
            "KERNELWRIGHT_HOME": str(tmp_path / "home"),
            "UV_DEFAULT_INDEX": f"{stand_in.url}/simple",
            "KERNELWRIGHT_TORCH_INDEX": f"{stand_in.url}/whl",
        }
        return Environment(own | variables)

    return make


@pytest.fixture(scope="session", autouse=True)
def _no_real_pytorch_index(tmp_path_factory):
    empty = tmp_path_factory.mktemp("no-pytorch-index").as_uri()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(torch_builds.MIRROR_VARIABLE, empty)
        # This covers the tests that pass an environment of their own.
        patch.setattr(torch_builds, "PYTORCH_INDEX", empty)
        yield
