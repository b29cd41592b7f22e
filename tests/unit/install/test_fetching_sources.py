"""Each kind of source gives a folder with the project, and none of the project's code runs."""

import functools
import http.server
import shutil
import subprocess
import threading

import pytest

from kernelwright.cli import main
from kernelwright.environment import Environment
from kernelwright.errors import InputError, ProvisionError
from kernelwright.install.sources import opened

SCRIPT = "raise SystemExit(os.getenv('DEMO_FORCE_BUILD') == 'TRUE')"


@pytest.fixture
def shelf(tmp_path, monkeypatch):
    """A folder with sdists of demo 1.0 and 2.0, which is all that uv may look at."""
    for version, kind in (("1.0", "zip"), ("2.0", "gztar")):
        top = tmp_path / f"demo-{version}"
        top.mkdir()
        (top / "setup.py").write_text(f"{SCRIPT} # {version}")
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
            with pytest.raises(ProvisionError, match="SHA-256"):
                read(f"{url}#sha256={'0' * 64}")
        finally:
            server.shutdown()


def test_a_git_url_with_a_ref_a_submodule_and_a_subdirectory(shelf, tmp_path):
    git(tmp_path / "demo-1.0", "git init -q && git add . && git commit -qm inner")
    outer = tmp_path / "demo-2.0"
    git(outer, "git init -q && git submodule -q add ../demo-1.0 inner && git add .")
    git(outer, "git commit -qm old && git branch old/one && echo new > setup.py")
    git(outer, "git commit -qam new")
    url = f"git+{outer.as_uri()}"
    assert read(url) == "new\n"
    assert read(f"{url}@old/one").endswith("2.0")
    assert read(f"demo @ {url}#subdirectory=inner").endswith("1.0")
    for ending, said in (("@absent", "absent"), ("#subdirectory=..", "no subdirectory")):
        with pytest.raises(InputError, match=said):
            read(url + ending)


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("./absent", "is not a folder"),
        ("absent-1.0.tar.gz", "is not a folder or a file"),
        ("demo==3", "not on the package index"),
        ("demo-1.0-py3-none-any.whl", "is a wheel"),
        ("https://example.invalid/owner/repo", r"write git\+https"),
        (__file__, "is not an sdist"),
    ],
)
def test_a_wrong_source_is_explained(shelf, source, said):
    with pytest.raises(InputError, match=said):
        read(source)


def test_plan_applies_the_switches_of_a_fetched_source_and_says_so(shelf, capsys):
    assert main(["plan", "demo"]) == 0
    assert 'DEMO_FORCE_BUILD = "TRUE"' in capsys.readouterr().err
    assert main(["plan", "demo", "--set", "env.DEMO_FORCE_BUILD=0"]) == 0
    assert "DEMO_FORCE_BUILD" not in capsys.readouterr().err
