"""Reading a user's environment, and installing into it without touching its torch."""

import dataclasses
import venv
import zipfile

import pytest

from kernelwright.environment import Environment
from kernelwright.errors import ArchError, InputError, ToolchainError
from kernelwright.install.packages import install_wheel
from kernelwright.install.target import cell_for, find_target
from kernelwright.project.planning import Project
from kernelwright.provision.python_packages import uv
from kernelwright.versions import Release

NIGHTLY = "2.11.0a0+nv26"


def wheel(folder, name, version, *requires, files=None):
    info = f"{name}-{version}.dist-info"
    fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    members = {
        f"{info}/METADATA": "\n".join(fields + [f"Requires-Dist: {each}" for each in requires]),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any",
        **(files or {}),
    }
    members[f"{info}/RECORD"] = "".join(f"{each},,\n" for each in [*members, f"{info}/RECORD"])
    path = folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as archive:
        for member, text in members.items():
            archive.writestr(member, text)
    return path


@pytest.fixture
def env(tmp_path):
    own = {"UV_NO_INDEX": "1", "UV_FIND_LINKS": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    own |= {"UV_NO_CACHE": "1", "TORCH_CUDA_ARCH_LIST": "", "VIRTUAL_ENV": str(tmp_path / "env")}
    venv.create(tmp_path / "env", symlinks=True)
    return Environment({**Environment.current().variables, **own})


@pytest.fixture
def target(tmp_path, env):
    """An environment whose torch is on no index."""
    files = {
        "torch/__init__.py": "",
        "torch/version.py": f"__version__ = '{NIGHTLY}'\ncuda = '12.1'",
    }
    (tmp_path / "private").mkdir()
    wheel(tmp_path, "blas", "1")
    torch = wheel(tmp_path / "private", "torch", NIGHTLY, "blas==1", files=files)
    uv.run(["pip", "install", f"--python={tmp_path / 'env'}", torch], "install torch", env)
    return find_target(None, env)


def test_an_environment_without_torch_is_refused(tmp_path, env):
    with pytest.raises(InputError, match="There is no torch in"):
        find_target(tmp_path / "env/bin/python", env)
    with pytest.raises(InputError, match="neither an environment nor an interpreter"):
        find_target(tmp_path, env)


def test_the_cell_follows_the_torch_that_is_there(tmp_path, env, target):
    (tmp_path / "setup.py").write_text("")
    project = Project.at(tmp_path)
    cell = cell_for(target, project, "8.6", env)
    assert (cell.torch.version, cell.cuda, str(cell.archs)) == (NIGHTLY, (12, 4), "8.6")
    with pytest.raises(ArchError, match="No GPU is visible"):
        cell_for(target, project, None, env)
    for cuda, said in ((None, "without CUDA"), (Release(11, 8), "--system")):
        other = dataclasses.replace(target, torch=dataclasses.replace(target.torch, cuda=cuda))
        with pytest.raises(ToolchainError, match=said):
            cell_for(other, project, "8.6", env)


@pytest.mark.parametrize(("needs", "vision"), [("vision", "1"), ("vision>=2", "2")])
def test_requirements_are_installed_around_torch(tmp_path, env, target, needs, vision):
    wheel(tmp_path, "torch", "2.12.0")
    wheel(tmp_path, "blas", "2")
    wheel(tmp_path, "vision", "1", f"torch=={NIGHTLY}")
    wheel(tmp_path, "vision", "2", "torch==2.12.0")
    said = []
    install_wheel(wheel(tmp_path, "ops", "1", "torch", "blas>=2", needs), target, env, said.append)
    expected = ("blas==1", "ops==1", f"torch=={NIGHTLY}", f"vision=={vision}")
    assert uv.installed_packages([target.site_dir]) == expected
    assert any("another torch" in line for line in said) == (vision == "2")
