"""Symbols against torch's and Python's exports, and torch's exports out of a package index."""

import hashlib
import http.server
import json
import re
import sys
import threading

import pytest

from kernelwright.binary.elf import read_elf
from kernelwright.binary.torch_exports import TorchExports
from kernelwright.provision.torch.parts import exports_of, write_stubs
from kernelwright.verify.report import TorchChoice

SHIM = 'extern "C" int {0}(); int use_{0}() {{ return {0}(); }}'.format
STRING = """
    #include <string>
    namespace c10 { std::string demangle(const char*); }
    int size() { return c10::demangle("").size(); }
"""
WARN = """
    #include <string>
    namespace c10 { struct Device { Device(const std::string&); }; }
    void parse() { c10::Device device{std::string("cuda")}; }
"""
OTHER_SIGNATURE = "namespace c10 { void demangle(int); } void f() { c10::demangle(1); }"
CUDA_CALL = (
    "namespace c10::cuda { int device_count(); } int f() { return c10::cuda::device_count(); }"
)


@pytest.fixture(scope="module")
def real(torch_env):
    """Options that resolve in the real torch."""
    choice = TorchChoice("as given", exports_of(torch_env.torch))
    return {"find_torches": lambda specifier, python, platform: [choice]}


@pytest.fixture(scope="module")
def linked(shop):
    """Links the names of libraries, as the real ones take seconds to read."""
    empty = {}

    def link(code, *names, flags=()):
        empty.update({name: shop.library(name=name) for name in names if name not in empty})
        return shop.library(code, "-std=c++17", *flags, *(empty[name] for name in names))

    return link


def test_a_missing_torch_symbol_is_named_with_its_cause(said, linked, real):
    assert " 1 " in said(linked(CUDA_CALL, "libtorch.so"), "torch-symbols", "passed", **real)
    unlinked = said(linked(CUDA_CALL, "libtorch_cpu.so"), "torch-symbols", **real)
    assert "c10::cuda::device_count()" in unlinked and "libc10_cuda.so" in unlinked
    changed = said(linked(OTHER_SIGNATURE, "libc10.so"), "torch-symbols", **real)
    assert "torch 2.11.0+cu130" in changed and "c10::demangle(int)" in changed
    assert said(linked(OTHER_SIGNATURE, "libc10.so"), "torch-symbols", "not-checked")


def test_a_changed_signature_is_shown_beside_the_one_that_torch_has(said, linked, real):
    code = "namespace c10::cuda { void set_device(float); } void f() { c10::cuda::set_device(1); }"
    message = said(linked(code, "libc10_cuda.so"), "torch-symbols", **real)
    assert "It has c10::cuda::set_device(signed char" in message


@pytest.mark.parametrize("code", [STRING, WARN], ids=["returned", "passed"])
def test_the_other_string_abi_is_caught(said, linked, real, code):
    old = linked(code, "libc10.so", flags=["-D_GLIBCXX_USE_CXX11_ABI=0"])
    facts = ["_GLIBCXX_USE_CXX11_ABI=0", "torch 2.11.0+cu130", " 1."]
    assert said(old, "string-abi", naming=facts, **real)
    assert said(linked(code, "libc10.so"), "string-abi", "passed", **real)


def test_a_folder_can_stand_for_a_torch(cli, linked, torch_env):
    library = linked(OTHER_SIGNATURE, "libc10.so")
    assert (
        "lacks c10::demangle"
        in cli("verify", library, "--torch", torch_env.torch.root, "--json", status=1).stdout
    )


def test_a_cuda_runtime_of_another_major_is_caught(said, linked, real):
    twelve, thirteen = (linked("", "libc10.so", f"libcudart.so.{major}") for major in (12, 13))
    facts = ["libcudart.so.12", "torch 2.11.0+cu130", "CUDA 13.0"]
    assert said(twelve, "cuda-runtime", naming=facts, **real)
    assert said(thirteen, "cuda-runtime", "passed", **real)


def test_a_source_left_out_of_the_link_is_caught_without_loading(said, shop):
    caller = shop.library("int helper(); int answer() { return helper(); }")
    assert "helper()" in said(caller, "own-symbols")
    both = shop.wheel({"pkg/a.so": caller, "pkg/b.so": shop.library("int helper() { return 1; }")})
    assert not said(both, "own-symbols")


def test_an_abi3_claim_is_checked_and_a_needless_python_axis_is_told(said, shop):
    limited, late, full = (
        {"pkg/k.abi3.so": shop.library(SHIM(name))}
        for name in ("PyLong_FromLong", "PyType_GetName", "PyFrame_GetBack")
    )
    abi3, tied = (f"cp310-{abi}-{shop.platform}" for abi in ("abi3", "cp310"))
    assert said(shop.wheel(limited, abi3), "abi3", "passed")
    assert said(shop.wheel(late, abi3), "abi3", naming=["PyType_GetName", "Python 3.11"])
    outside = said(shop.wheel(full, abi3), "abi3")
    assert "PyFrame_GetBack" in outside and "Python 3." not in outside  # No later tag would do.
    assert "could drop the Python axis" in said(shop.wheel(limited, tied), "python-axis", "note")
    assert "PyFrame_GetBack" in said(shop.wheel(full, tied), "python-axis", "note")


def test_a_needless_torch_axis_is_told(said, shop):
    def note(code):
        wheel = shop.wheel({"pkg/k.so": shop.library(code)}, requires=["torch==2.11.*"])
        return said(wheel, "torch-axis", "note")

    assert 'torch-abi = "stable"' in note(SHIM("aoti_torch_dtype_float32"))
    assert "c10::demangle(int)" in note(OTHER_SIGNATURE)


def test_a_private_copy_of_the_streams_is_caught_even_when_stripped(said, shop):
    source = shop.path("streams.cpp")
    source.write_text(
        "#include <sstream>\nint f() { std::stringstream s; s << 1; return s.get(); }"
    )

    def library(*flags):
        target = shop.path("k.so")
        shop.run(*shop.toolchain.host.cxx, "-shared", "-fPIC", "-s", source, *flags, "-o", target)
        return target

    check = "private-libstdc++"
    assert said(library("-static-libstdc++"), check)
    hidden = library("-static-libstdc++", "-Wl,--exclude-libs,ALL")
    assert said(hidden, check, "warning", naming=["locales", "streams"])
    assert said(shop.library(source.read_text()), check, "passed")


class Index(http.server.ThreadingHTTPServer):
    """A package index with two small releases of torch, of which the later has one more symbol."""

    def __init__(self, wheels):
        super().__init__(("127.0.0.1", 0), Handler)
        self.wheels = {wheel.name: wheel.read_bytes() for wheel in wheels}
        self.serves_ranges, self.whole_downloads = True, 0


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        wheels, name = self.server.wheels, self.path.strip("/").rpartition("/")[2]
        links = (
            f'<a href="/{n}#sha256={hashlib.sha256(w).hexdigest()}">{n}</a>'
            for n, w in wheels.items()
        )
        content = "".join(links).encode() if name == "torch" else wheels.get(name, b"")
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        part = asked and self.server.serves_ranges
        self.send_response(206 if part else 200 if content else 404)
        if part:
            self.send_header("Content-Range", f"bytes {asked[1]}-{asked[2]}/{len(content)}")
            content = content[int(asked[1]) : int(asked[2]) + 1]
        if self.server.serves_ranges:
            self.send_header("Accept-Ranges", "bytes")
        self.send_header("Content-Type", "text/html")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command == "GET":
            self.server.whole_downloads += name in wheels and not part
            self.wfile.write(content)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture(scope="module")
def torches(shop):
    def release(version, *names):
        code = "".join(f'extern "C" int {name}() {{ return 0; }}' for name in names)
        files = {
            "torch/version.py": f"__version__ = '{version}'\ncuda = '13.0'\n",
            "torch/lib/libtorch_cpu.so": shop.library(code, name="libtorch_cpu.so"),
        }
        return shop.wheel(files, f"py3-none-{shop.platform}", name="torch", version=version)

    return [release("2.10.0", "torch_old"), release("2.11.0", "torch_old", "torch_new")]


@pytest.fixture
def index(torches):
    with Index(torches) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def symbols(cli, index, tmp_path):
    """The findings about torch's symbols, from a new home and our own index."""

    def run(wheel, *options, status=0):
        done = cli(
            *("verify", wheel, "--json", *options),
            status=status,
            KERNELWRIGHT_HOME=tmp_path / "home",
            UV_DEFAULT_INDEX=f"http://127.0.0.1:{index.server_port}/simple",
            UV_NO_CACHE=1,
            UV_NO_CONFIG=1,
        )
        findings = json.loads(done.stdout)["findings"]
        return [f"{f['status']}: {f['message']}" for f in findings if f["check"] == "torch-symbols"]

    return run


@pytest.fixture(scope="module")
def too_low_a_floor(shop, linked):
    library = linked(SHIM("torch_old") + SHIM("torch_new"), "libtorch_cpu.so")
    wheel = shop.wheel({"pkg/k.so": library}, requires=["torch>=2.10"])
    return shop.repair(wheel)


@pytest.mark.parametrize("serves_ranges", [True, False])
def test_the_oldest_and_newest_torch_are_read_once(symbols, index, too_low_a_floor, serves_ranges):
    index.serves_ranges = serves_ranges
    expected = [
        "failed: torch 2.10.0 lacks torch_new.",
        "passed: All 2 resolve in torch 2.11.0 (the newest that it admits).",
    ]
    assert symbols(too_low_a_floor, status=1) == expected
    assert bool(index.whole_downloads) != serves_ranges
    index.wheels = {}
    assert symbols(too_low_a_floor, status=1) == expected


@pytest.mark.slow
def test_a_torch_can_be_named_and_one_out_of_reach_is_not_checked(
    symbols, torches, too_low_a_floor
):
    assert symbols(too_low_a_floor, "--offline")[0].startswith("not-checked")
    assert symbols(too_low_a_floor, "--torch=2.12", "--strict", status=1)[0].startswith(
        "not-checked"
    )
    assert symbols(too_low_a_floor, "--torch=2.11") == [
        "passed: All 2 resolve in torch 2.11.0 (as given)."
    ]
    (finding, *_) = symbols(too_low_a_floor, "--torch", torches[0], status=1)
    assert finding.startswith("failed") and "torch_new" in finding


def test_verify_runs_the_wheels_code_only_when_asked(cli, shop):
    trace = shop.path("ran")
    code = f'#include <stdio.h>\nFILE* made = fopen("{trace}", "w");'
    wheel = shop.repair(shop.wheel({"pkg/k.so": shop.library(code)}))
    cli("verify", wheel)
    assert not trace.exists()
    assert "It loads" in cli("verify", wheel, "--load", sys.executable).stdout
    assert trace.exists()


def test_stubs_offer_what_the_real_libraries_do(shop, torch_env, tmp_path):
    real = exports_of(torch_env.torch)
    small = {name: real.libraries[name] for name in ("libc10_cuda.so", "libc10.so")}
    TorchExports(real.version, real.cuda, small).save(tmp_path / "saved")
    write_stubs(TorchExports.load(tmp_path / "saved"), tmp_path, shop.toolchain.host, shop.env)
    stub = read_elf(tmp_path / "libc10_cuda.so")
    assert (stub.soname, stub.needed) == ("libc10_cuda.so", ("libc10.so",))
    for name, library in small.items():
        stub = read_elf(tmp_path / name)
        assert {
            each for each in library.exported - stub.exported if library.types.get(each) != 0
        } == set()
        assert stub.data_types.items() <= library.types.items()
    (tmp_path / "saved").write_bytes(b"\x1f\x8b cut short")
    assert TorchExports.load(tmp_path / "saved") is None


def test_linking_torch_alone_brings_no_private_libstdcxx(said, launcher, torch_env):
    build = launcher()
    (build.project / "plain.cpp").write_text("int answer() { return 42; }")
    build.run("g++", "-fPIC", "-c", "plain.cpp", "-o", "plain.o")
    build.run(
        "g++", "-shared", "plain.o", f"-L{torch_env.torch.library_dir}", "-ltorch_cpu", "-o", "k.so"
    )
    assert said(build.project / "k.so", "private-libstdc++", "passed")
