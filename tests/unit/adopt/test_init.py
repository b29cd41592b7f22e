import json

import pytest

from kernelwright.cli import main
from kernelwright.config import Config
from kernelwright.project.needed_settings import needed_settings
from kernelwright.project.planning import Project

SCRIPT = """
import os, psutil, private_helper
if os.getenv("PKG_FORCE_BUILD", "FALSE") == "TRUE" or os.environ.get("FORCE_CUDA"):
    flags = ["-gencode", "arch=compute_80,code=sm_80", "-std=c++14"]
"""


def test_init_writes_the_switches_that_a_project_needs(tmp_path):
    (tmp_path / "setup.py").write_text(SCRIPT)
    assert main(["init", str(tmp_path)]) == 0
    config = Project.at(tmp_path).config
    assert dict(config.env) == {"FORCE_CUDA": "1", "PKG_FORCE_BUILD": "TRUE"}
    assert (config.arch_flags, config.cxx_std) == ("override", 17)
    assert list(config.build_requires) == ["psutil"]
    assert '"kernelwright @ ' in (tmp_path / "noxfile.py").read_text()


@pytest.mark.parametrize(("own", "oldest"), [(">=2.0", "2.6"), (">2.8.9", "2.9"), ("~=2.7", "2.7")])
def test_init_serves_each_torch_that_the_project_admits(tmp_path, capsys, monkeypatch, own, oldest):
    monkeypatch.setenv("UV_OFFLINE", "1")
    (tmp_path / "setup.py").write_text(f"{SCRIPT}setup(install_requires=['torch{own}'])")
    assert main(["init", str(tmp_path)]) == 0
    assert Project.at(tmp_path).config.combine
    capsys.readouterr()
    assert main(["plan", str(tmp_path), "--json", "--python=3.12"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["cells"][0]["torch"].startswith(f"{oldest}.")
    assert plan["dropped"] == []


@pytest.mark.parametrize(
    ("script", "combines"),
    [
        ("import torch.utils.cpp_extension as t\nt.CUDAExtension('a', ['a.cu'])", True),
        ("from kernelwright import SharedLibrary\nSharedLibrary('a', ['a.cu'])", False),
        ("import os\nos.system('make')", False),
    ],
)
def test_init_combines_only_what_is_tied_to_torch(tmp_path, script, combines):
    (tmp_path / "setup.py").write_text(script)
    assert main(["init", str(tmp_path)]) == 0
    assert Project.at(tmp_path).config.combine == combines


def test_init_overwrites_nothing(tmp_path, capsys):
    files = {"setup.py": SCRIPT, "noxfile.py": "# mine", "kernelwright.toml": "cxx-std = 20"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert main(["init", str(tmp_path)]) == 0
    assert {each.name: each.read_text() for each in tmp_path.iterdir()} == files
    assert "kernelwright.sessions.register()" in capsys.readouterr().out


@pytest.mark.parametrize("script", [b"def (", b"\0", b"\xff", b"'-I/research/inc'"])
def test_a_script_that_says_nothing_has_no_habits(tmp_path, script):
    (tmp_path / "setup.py").write_bytes(script)
    assert not needed_settings(tmp_path, Config())
