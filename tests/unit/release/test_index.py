"""The index and its landing page, from wheels that hold only metadata."""

import hashlib
import html
import json
import os
import re
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import unquote

import pytest

from kernelwright.cli import main
from kernelwright.environment import Environment
from kernelwright.files import sha256_of
from kernelwright.pipeline.dist import Dist
from kernelwright.record import RECORD_NAME, BuildRecord
from kernelwright.release.index import add_to_index
from kernelwright.release.index.catalogue import CATALOGUE_NAME
from kernelwright.wheel.archive import Member, pack

VARIANTS = [
    ("cu128.torch2.10", "12.8", "2.10.0", "torch==2.10.*", "8.0;9.0+PTX"),
    ("cu130", "13.0", "2.11.0", "torch>=2.11", "8.0+PTX"),
    ("cu130.hopper", "13.0", "2.11.0", "torch>=2.11", "9.0a"),
]


@pytest.fixture
def dist(tmp_path):
    def make(version="1.0", python=">=3.10", variants=VARIANTS):
        out = Dist(tmp_path / f"dist-{len(list(tmp_path.iterdir()))}")
        for label, cuda, torch, needs, archs in variants:
            facts = (cuda, cuda, "GCC", torch, cuda, "stable", "3.12", archs)
            record, stem = BuildRecord(label, label, *facts), f"my_ops-{version}+{label}"
            metadata = f"Name: My.Ops\nRequires-Python: {python}\nRequires-Dist: {needs}\n"
            members = {
                f"{stem}.dist-info/{name}": Member.of(text.encode())
                for name, text in (("METADATA", metadata), (RECORD_NAME, record.to_json()))
            }
            wheel = pack(tmp_path / f"{stem}-cp310-abi3-linux_x86_64.whl", members, Environment({}))
            out.publish(wheel, record, archs, "")
        return out.folder

    return make


@pytest.fixture
def site(tmp_path):
    return tmp_path / "site"


def index(dist, site, *options):
    return main(["index", str(dist), "--out", str(site), *options])


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_both_forms_list_the_files_with_their_hashes(dist, site):
    assert index(dist(), site) == 0
    assert json.loads((site / "cu130/index.json").read_text())["projects"] == [{"name": "my-ops"}]
    folder = site / "cu130/my-ops"
    (file,) = json.loads((folder / "index.json").read_text())["files"]
    wheel = folder / unquote(file["url"])
    metadata = hashlib.sha256((folder / f"{wheel.name}.metadata").read_bytes()).hexdigest()
    assert (file["hashes"]["sha256"], file["size"]) == (sha256_of(wheel), wheel.stat().st_size)
    assert file["core-metadata"] == {"sha256": metadata}
    page = (folder / "index.html").read_text()
    assert f'href="{file["url"]}#sha256={sha256_of(wheel)}"' in page
    assert f'data-core-metadata="sha256={metadata}"' in page
    assert 'data-requires-python="&gt;=3.10"' in page


def test_a_release_keeps_the_earlier_ones_whose_files_lie_elsewhere(dist, site):
    first = dist("1.9")
    assert index(first, site, "--base-url", "https://example.org/v1.9/") == 0
    assert not list(site.rglob("*.whl"))
    shutil.rmtree(first)
    assert index(dist("1.10"), site) == 0
    page = json.loads((site / "cu130/my-ops/index.json").read_text())
    assert page["versions"] == ["1.9+cu130", "1.10+cu130"]
    assert page["files"][1]["url"].startswith("https://example.org/v1.9/my_ops-1.9%2Bcu130-")


def test_runs_at_once_list_every_wheel(dist, site):
    folders, start = [dist(f"1.{minor}") for minor in range(6)], threading.Barrier(6)

    def add(folder):
        start.wait()
        add_to_index(folder, site, None, replace=False)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(add, folders))
    assert len(json.loads((site / CATALOGUE_NAME).read_text())["wheels"]) == 18
    for label, *_ in VARIANTS:
        assert (site / label / "my-ops/index.html").read_text().count("<a ") == 6


def test_a_page_that_was_edited_is_kept_beside_the_new_one(dist, site):
    index(dist("1.0"), site)
    (site / "index.html").write_text("mine")
    assert index(dist("1.1"), site) == 0
    assert [each.read_text() for each in site.rglob("*.edited-*")] == ["mine"]
    assert "1.1+cu130" in (site / "index.html").read_text()


def test_a_published_wheel_is_replaced_only_on_request(dist, site, capsys):
    same, changed = dist(), dist(python=">=3.11")
    index(same, site)
    before = snapshot(site)
    assert (index(same, site), index(changed, site)) == (0, 2)
    assert "Error code: already-published" in capsys.readouterr().err
    assert snapshot(site) == before
    assert index(changed, site, "--replace") == 0
    assert "&gt;=3.11" in (site / "cu130/my-ops/index.html").read_text()


def test_a_wheel_that_changed_after_it_was_verified_is_refused(dist, site):
    folder = dist()
    with next(folder.glob("cu130/*.whl")).open("ab") as wheel:
        wheel.write(b"\0")
    assert index(folder, site) == 1
    assert not site.exists()


@pytest.mark.parametrize("name", ["index.html", CATALOGUE_NAME])
def test_what_it_cannot_read_is_left_alone(dist, site, name):
    site.mkdir()
    (site / name).write_text("[1]")
    assert index(dist(), site) == 2
    assert snapshot(site) == {site / name: b"[1]"}


@pytest.mark.parametrize("url", ["files", "javascript:x", "https://a:b@example.org", "http://["])
def test_a_wrong_base_url_is_refused(dist, site, url):
    assert index(dist(), site, "--base-url", url) == 2


def test_a_folder_without_verified_wheels_is_refused(tmp_path, site, capsys):
    assert index(tmp_path / "nowhere", site) == 2
    assert "Error code: no-wheels" in capsys.readouterr().err


def test_metadata_stays_text(dist, site):
    variant = ("cu130", "13.0", "2.11.0", "torch===<b>", "9.0")
    assert index(dist(python='"><b>', variants=[variant]), site) == 0
    assert not any(b"<b>" in page.read_bytes() for page in site.rglob("*.html"))


def test_the_landing_page_in_a_browser(dist, site, tmp_path):
    if not (browser := shutil.which("chromium")):
        pytest.skip("needs chromium")
    for version in ("1.0", "1.1.dev5"):
        index(dist(version), site)
    cases = {
        ("2.10", "12.8", "8.6"): "'my-ops==1.0\\+cu128.torch2.10' .*/cu128.torch2.10/'.*natively",
        ("2.12", "13.0", "9.0"): "==1.0\\+cu130.hopper'.*natively",
        ("2.12", "13.2", "12.0"): "==1.0\\+cu130'.*through PTX",
        ("2.11", "13.0", "7.5"): "^Version 1.0 has no wheel for a 7.5 GPU",
        ("2.11", "12.8", "9.0"): "^Version 1.0 has no wheel for torch 2.11 with CUDA 12.8",
        ("2.9", "12.8", "9.0"): "^Version 1.0 has no wheel for torch 2.9",
    }
    visitor = f"""<script>document.title = {json.dumps(list(cases))}.map((choice) => {{
        [form.torch.value, form.cuda.value, form.gpu.value] = choice;
        form.gpu.dispatchEvent(new Event("change", {{bubbles: true}}));
        return byId("command").textContent + byId("note").textContent;
    }}).join("|")</script>"""
    (site / "visit.html").write_text((site / "index.html").read_text() + visitor)
    command = [browser, "--headless", "--disable-gpu", f"--user-data-dir={tmp_path / 'profile'}"]
    command += ["--no-first-run", "--disable-background-networking", "--disable-component-update"]
    command += ["--disable-quic", "--disable-sync", *["--no-sandbox"] * (os.geteuid() == 0)]
    command += ["--dump-dom", (site / "visit.html").as_uri()]
    page = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    answers = html.unescape(re.search("<title>(.*)</title>", page)[1]).split("|")
    for pattern, answer in zip(cases.values(), answers, strict=True):
        assert re.search(pattern, answer), answer
