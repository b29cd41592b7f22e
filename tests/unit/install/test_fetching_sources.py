"""Each kind of source gives a folder with the project, and none of the project's code runs."""

import functools
import http.server
import os
import shutil
import subprocess
import threading
from pathlib import Path

import pytest

from kernelwright.cli import main
from kernelwright.environment import Environment
from kernelwright.errors import InputError, ProvisionError
from kernelwright.files import write_atomically
from kernelwright.install.sources.fetching import opened

SCRIPT = "raise SystemExit(os.getenv('DEMO_FORCE_BUILD') == 'TRUE')"


@pytest.fixture
def shelf(tmp_path, monkeypatch):
    """A folder with sdists of demo 1.0 and 2.0, which is all that uv may look at."""
    for version, kind in (("1.0", "zip"), ("2.0", "gztar")):
        top = tmp_path / f"demo-{version}"
        top.mkdir()
        (top / "setup.py").write_text(f"{SCRIPT} # {version}")
        (top / "kernel.cu").touch()
        shutil.make_archive(tmp_path / "shelf" / top.name, kind, tmp_path, top.name)
    monkeypatch.setenv("UV_NO_INDEX", "1")
    monkeypatch.setenv("UV_FIND_LINKS", str(tmp_path / "shelf"))
    return tmp_path / "shelf"


def read(source, name="setup.py"):
    with opened(str(source), Environment.current()) as found:
        text = (found.folder / name).read_text()
    assert not found.folder.exists()
    return text


def git(folder, command):
    setup = "git -c user.name=Test -c user.email=test@example.invalid -c protocol.file.allow=always"
    subprocess.run(command.replace("git ", f"{setup} "), shell=True, cwd=folder, check=True)


def test_a_requirement_or_an_sdist(shelf):
    assert read("Demo").endswith("2.0")
    assert read("demo<2").endswith("1.0")
    assert read(shelf / "demo-1.0.zip").endswith("1.0")
    assert read(f"demo @ {shelf.as_uri()}/demo-2.0.tar.gz").endswith("2.0")


def test_a_download_is_held_to_its_hash(shelf):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=shelf)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/demo-2.0.tar.gz"
        try:
            assert read(url).endswith("2.0")
            with pytest.raises(ProvisionError) as raised:
                read(f"{url}#sha256={'0' * 64}")
            assert raised.value.code == "wrong-hash"
        finally:
            server.shutdown()


def test_a_git_url_with_a_ref_a_submodule_and_a_subdirectory(shelf, tmp_path, refused):
    git(tmp_path / "demo-1.0", "git init -q && git add . && git commit -qm inner")
    outer = tmp_path / "demo-2.0"
    git(outer, "git init -q && git submodule -q add ../demo-1.0 inner && git add .")
    git(outer, "git commit -qm old && git branch old/one && echo new > setup.py")
    git(outer, "git commit -qam new")
    url = f"git+{outer.as_uri()}"
    assert read(url) == "new\n"
    assert read(f"{url}@old/one").endswith("2.0")
    assert read(f"demo @ {url}#subdirectory=inner").endswith("1.0")
    for ending, fact in (("@absent", "absent"), ("#subdirectory=..", ".. ")):
        with refused(InputError, "no-such-source", fact):
            read(url + ending)


@pytest.mark.parametrize(
    ("source", "code"),
    [
        ("./absent", "no-such-source"),
        ("absent-1.0.tar.gz", "no-such-source"),
        ("demo==3", "no-such-source"),
        ("demo-1.0-py3-none-any.whl", "no-such-source"),
        ("https://example.invalid/demo-1.0-py3-none-any.whl", "no-sdist"),
        ("https://example.invalid/owner/repo", "no-sdist"),
        (__file__, "no-sdist"),
    ],
)
def test_a_wrong_source_is_explained(shelf, source, code):
    with pytest.raises(InputError) as raised:
        read(source)
    assert raised.value.code == code


def test_an_archive_keeps_its_modes_and_runs_no_backend_of_its_own(shelf, stand_in, tmp_path):
    top, trace = tmp_path / "a b-1.0", tmp_path / "ran"
    table = "[build-system]\nrequires = []\nbuild-backend = 'shutil'\nbackend-path = ['.']"
    write_atomically(top / "in/pyproject.toml", f"{table}\n[project]\nname = 'c'\nversion = '2'")
    write_atomically(top / "in/shutil.py", f"open({str(trace)!r}, 'w')")
    write_atomically(top / "tool", "", executable=True)
    for kind in ("zip", "gztar"):
        archive = Path(shutil.make_archive(top, kind, tmp_path, top.name))
        stand_in.files[f"/{archive.name}"] = archive.read_bytes()
        for url in (archive.as_uri(), f"{stand_in.url}/{archive.name}"):
            with opened(f"{url}#subdirectory=in", Environment.current()) as found:
                assert os.access(found.folder / "../tool", os.X_OK)
    assert not trace.exists()


def test_plan_applies_the_switches_of_a_fetched_source_and_says_so(shelf, capsys):
    assert main(["plan", "demo"]) == 0
    assert 'DEMO_FORCE_BUILD = "TRUE"' in capsys.readouterr().err
    assert main(["plan", "demo", "--set", "env.DEMO_FORCE_BUILD=0"]) == 0
    assert "DEMO_FORCE_BUILD" not in capsys.readouterr().err
