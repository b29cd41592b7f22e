"""What people expect of an installer: several sources, their requirements, and all or nothing."""

import os
import signal
import subprocess
import sys
import time

import pytest

from kernelwright.verify.judge import verify

IMPORTS_BASE = "import base\nflags = [f'-DVALUE={base.value + 1}']"
USES_VALUE = {"k.cu": '__global__ void k() {}\nextern "C" int value() { return VALUE; }'}


def commit(root):
    author = "-c user.name=test -c user.email=test@example.org"
    commands = f"git init -q && git add -A && git {author} commit -qm edit && git rev-parse HEAD"
    return subprocess.check_output(commands, shell=True, cwd=root, text=True).strip()


def test_requirements_that_are_extensions_are_built_in_the_order_that_they_need(
    user, extension, publish, shelf, stand_in, tmp_path
):
    publish(extension("base"))
    by_url = extension("linked")
    revision = commit(by_url)
    requires = ["base", f"linked @ git+{by_url.as_uri()}"]
    top = extension("top", requires=requires, steps=IMPORTS_BASE, files=USES_VALUE)
    stand_in.publish("simple", "plain", "3", needs=["deep"])
    publish(extension("deep"))
    file = tmp_path / "requirements.txt"
    file.write_text(f"-f {shelf}\n--index-url {stand_in.url}/simple\ntorch>=2\nplain\n")

    before = user.files()
    planned = user.install(top, "-r", file, "--dry-run").stdout
    assert user.files() == before and "Compiling" not in planned
    said = user.install(top, "-r", file).stdout
    assert user.packages == ["base==1.0", "deep==1.0", "linked==1.0", "plain==3", "top==1.0"]
    assert all(f" + {each}\n" in text for each in user.packages for text in (planned, said))
    assert user.value("top") == 43
    assert user.origin("top") == {"url": top.as_uri(), "dir_info": {}}
    assert user.origin("linked")["vcs_info"]["commit_id"] == revision
    assert user.origin("base") is None

    again = user.install(top).stdout
    assert "Installed 1 package\n" in again and "linked" not in again


def test_no_deps_installs_only_what_is_named(user, extension):
    user.install(extension("alone", requires=["no-such-package-anywhere"]), "--no-deps")
    assert user.packages == ["alone==1.0"]


@pytest.mark.parametrize("fault", ["import absent_module", "import os; os.abort()"])
def test_a_failed_import_leaves_the_environment_as_it_was(user, extension, fault):
    user.install(extension("demo"))
    before = user.files()
    broken = extension("demo", "2.0", files={"demo/__init__.py": fault})
    user.install(broken, status=1, code="import-failed")
    assert user.files() == before


def test_an_import_that_only_lacks_a_gpu_is_let_off(user, extension):
    package = "raise RuntimeError('Found no NVIDIA driver on your system.')"
    root = extension("demo", files={"demo/__init__.py": package})
    assert "not checked" in user.install(root, CUDA_VISIBLE_DEVICES="").stdout
    assert user.packages == ["demo==1.0"]


def test_a_kill_during_the_import_is_undone_by_the_next_command(
    user, extension, environment, tmp_path
):
    user.install(first := extension("demo"))
    before, sign = user.files(), tmp_path / "importing"
    package = f"import time; open({str(sign)!r}, 'w'); time.sleep(600)"
    root = extension("demo", "2.0", files={"demo/__init__.py": package})
    command = [sys.executable, "-m", "kernelwright", *user.install.args, root]
    with subprocess.Popen(command, env=environment.variables, start_new_session=True) as child:
        while not sign.exists() and child.poll() is None:
            time.sleep(0.05)
        os.killpg(child.pid, signal.SIGKILL)
    assert user.packages == ["demo==2.0"]
    user.install(first, "--dry-run")
    assert user.files() == before


def test_rebuild_takes_the_same_sources_and_settings_to_other_gpus(user, extension, publish, shelf):
    steps = "flags = ['-DVALUE=' + os.environ['TILE']]"
    root = extension("tuned", steps=steps, files=USES_VALUE)
    commit(root)
    publish(extension("listed"))
    settings = ["--set=env.TILE=8", "--set=env.HF_TOKEN=hf_SECRET_value"]
    user.install(f"git+{root.as_uri()}", "listed", "-f", shelf, *settings)
    assert not any(b"SECRET" in content for content in user.files().values() if content)
    (root / "k.cu").write_text("This is a later commit.")
    commit(root)
    publish(extension("listed", "2.0"))
    user.install("-e", checkout := extension("edited"))
    assert user.origin("edited") == {"url": checkout.as_uri(), "dir_info": {"editable": True}}

    user.install("--rebuild", "--archs", "8.0")
    assert user.packages == ["edited==1.0", "listed==1.0", "tuned==1.0"]
    assert user.value("tuned") == 8
    libraries = [*user.site.glob("*/libk*.so"), *checkout.glob("edited/*.so")]
    assert [str(verify(each).archs) for each in libraries] == ["8.0"] * 3


@pytest.mark.parametrize("name", ["unheard", "apex"])
def test_a_download_without_native_sources_is_never_run(
    user, project, publish, shelf, cli, tmp_path, name
):
    sign = tmp_path / "ran"
    sdist = publish(project(files={"setup.py": f"open({str(sign)!r}, 'w')"}, folder=f"{name}-1"))
    refusal = {"status": 2, "code": "no-sdist", "UV_NO_INDEX": 1}
    said = user.install(name, "-f", shelf, **refusal).stderr
    assert ("git+https://github.com/NVIDIA/apex" in said) == (name == "apex")
    cli("build", sdist, status=2, code="no-sdist")
    if name == "apex":
        (tmp_path / "requirements.txt").write_text(name)
        user.install("-r", tmp_path / "requirements.txt", "-f", shelf, **refusal)
    assert not sign.exists()


def test_a_project_in_a_subfolder_is_pointed_to(user, write_extension, tmp_path):
    write_extension(tmp_path / "whole/bindings", "demo")
    commit(tmp_path / "whole")
    url = f"git+{tmp_path.as_uri()}/whole"
    said = user.install(url, status=2, code="no-project").stderr
    assert f"{url}#subdirectory=bindings/demo-1.0" in said


def test_a_line_that_asks_for_another_torch_is_refused(user, tmp_path):
    (tmp_path / "requirements.txt").write_text("torch==2.1")
    user.install("-r", tmp_path / "requirements.txt", status=1, code="needs-another-torch")


def test_a_hash_that_cannot_be_checked_is_refused(user, extension, tmp_path):
    line = f"demo @ {extension('demo').as_uri()} --hash=sha256:{'0' * 64}"
    (tmp_path / "requirements.txt").write_text(line)
    user.install("-r", tmp_path / "requirements.txt", status=2, code="bad-requirement")
    assert user.packages == []


def test_an_editables_requirements_come_from_the_places_that_are_named(
    user, extension, publish, shelf
):
    publish(extension("kernelwright_test_base"))
    user.install("-e", extension("demo", requires=["kernelwright-test-base"]), "-f", shelf)
    assert user.packages == ["demo==1.0", "kernelwright-test-base==1.0"]
