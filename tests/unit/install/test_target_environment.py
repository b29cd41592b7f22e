"""Reading a user's environment, and installing into it without touching its torch."""

import compileall
import dataclasses
import errno
import importlib.metadata
import itertools
import os
import shutil
import subprocess
import venv
import zipfile

import pytest

from kernelwright.environment import Environment
from kernelwright.errors import ArchError, InputError, ProvisionError, ToolchainError
from kernelwright.files import write_atomically
from kernelwright.install.sources.order import Order
from kernelwright.install.sources.places import everywhere
from kernelwright.install.target.description import cell_for, find_target
from kernelwright.install.target.packages import package_of
from kernelwright.install.target.shipment import Delivery, Shipment, install_all
from kernelwright.install.target.staging import stage_in, swap, undo_unfinished
from kernelwright.project.planning import Project
from kernelwright.provision.python_packages import uv
from kernelwright.reporting import reporting_to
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


def test_an_environment_without_torch_is_refused(tmp_path, env, refused):
    with refused(InputError, "no-torch"):
        find_target(tmp_path / "env/bin/python", env)
    with refused(InputError, "no-environment", str(tmp_path)):
        find_target(tmp_path, env)


def test_the_cell_follows_the_torch_that_is_there(tmp_path, env, target, refused):
    (tmp_path / "setup.py").write_text("")
    project = Project.at(tmp_path)
    cell = cell_for(target, project, "8.6", env)
    assert (cell.torch.version, cell.cuda, str(cell.archs)) == (NIGHTLY, (12, 4), "8.6")
    with refused(ArchError, "no-gpu", "--archs"):
        cell_for(target, project, None, env)
    for cuda, code, facts in (
        (None, "wrong-torch-build", [NIGHTLY]),
        (Release(11, 8), "no-toolkit", ["11.8", "--system"]),
    ):
        other = dataclasses.replace(target, torch=dataclasses.replace(target.torch, cuda=cuda))
        with refused(ToolchainError, code, *facts):
            cell_for(other, project, "8.6", env)


def put(env, place, *wheels):
    uv.run(["pip", "install", "--no-deps", place, *wheels], "install", env)


def install_wheel(wheel, target, env, extras=()):
    (found,) = importlib.metadata.distributions(path=[str(wheel)])
    delivery = Delivery(package_of(found), f"{found.name} @ {wheel.as_uri()}")
    wanted = [f"{found.name}[{','.join(extras)}]"]
    install_all(Shipment(wanted, [delivery], everywhere(Order(), env)), target, env)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def install(tmp_path, env, target):
    """Installs ops with these requirements, and returns the target's own packages and the text."""
    wheel(tmp_path, "torch", "2.12.0")
    wheel(tmp_path, "blas", "2")
    wheel(tmp_path, "vision", "1", f"torch=={NIGHTLY}")
    wheel(tmp_path, "vision", "2", "torch==2.12.0")

    def run(*requires, version="1", files=None, extras=()):
        ops, said = wheel(tmp_path / "private", "ops", version, *requires, files=files), []
        with reporting_to(said.append):
            install_wheel(ops, find_target(None, env), env, extras)
        own = set(uv.installed_packages([target.site_dir]))
        return sorted(own - {"blas==1", f"torch=={NIGHTLY}"}), " ".join(said)

    return run


def test_what_is_added_fits_the_torch_and_leaves_its_libraries(install):
    found, said = install("torch==2.1", "blas>=2", "vision; extra == 'see'", extras=["see"])
    assert found == ["ops==1", "vision==1"]
    assert "requires blas>=2, but 1 is installed" in said


@pytest.mark.parametrize(
    ("needs", "code"), [("vision>=2", "needs-another-torch"), ("absent", "no-fitting-package")]
)
def test_a_requirement_that_cannot_be_met_changes_nothing(install, target, needs, code):
    install(files={"ops.py": "old"})
    before = contents(target.prefix)
    with pytest.raises(ProvisionError) as raised:
        install(needs, version="2")
    assert raised.value.code == code and "network" not in raised.value.advice
    assert contents(target.prefix) == before


def test_packages_in_a_parent_site_are_not_shadowed(install, target, tmp_path, env):
    parent = tmp_path / "parent"
    put(env, f"--target={parent}", wheel(tmp_path / "private", "vision", "0.5", "torch==2.0"))
    (target.site_dir / "parent.pth").write_text(str(parent))
    assert install("vision")[0] == ["ops==1"]
    assert install("vision>=1")[0] == ["ops==1", "vision==1"]
    assert uv.installed_packages([parent]) == ("vision==0.5",)


def test_what_an_interrupted_pip_left_is_not_taken_for_a_package(install, target):
    write_atomically(target.site_dir / "~ision-1.dist-info/METADATA", "Name: vision\nVersion: 1")
    install("vision")
    assert (target.site_dir / "vision-1.dist-info").is_dir()


def test_a_package_is_replaced_only_if_forced_and_as_its_users_allow(
    install, target, tmp_path, env
):
    arrays = [wheel(tmp_path, "array", version) for version in "123"]
    texts = [wheel(tmp_path, "text", version) for version in "12"]
    put(
        env,
        f"--python={target.prefix}",
        arrays[0],
        texts[0],
        wheel(tmp_path, "sci", "1", "array<3"),
    )
    wheel(tmp_path, "tool", "1", "text")
    wheel(tmp_path, "tool", "2", "text>=2")
    found, said = install("tool", "array>=2")
    assert found == ["array==2", "ops==1", "sci==1", "text==1", "tool==1"]
    assert " - array==1  + array==2" in said and "Warning" not in said


def test_a_new_version_leaves_nothing_of_the_old_and_its_scripts_run(install, target):
    install(files={"ops/__init__.py": "", "ops/gone/a.py": ""})
    compileall.compile_dir(target.site_dir / "ops", quiet=1)
    scripts = {"ops-2.dist-info/entry_points.txt": "[console_scripts]\nhello = ops:main"}
    files = {"ops/__init__.py": "def main(): print(2)", **scripts}
    assert install(version="2", files=files)[0] == ["ops==2"]
    assert os.listdir(target.site_dir / "ops") == ["__init__.py"]
    assert subprocess.check_output([target.prefix / "bin/hello"]) == b"2\n"
    (installed,) = importlib.metadata.distributions(name="ops", path=[str(target.site_dir)])
    assert all(each.locate().is_file() for each in installed.files)


def test_torchvision_is_the_build_for_this_torch_and_no_token_stays(
    target, stand_in, env_with, tmp_path
):
    (target.site_dir / "torch/version.py").write_text("__version__ = '2.11.0+cu128'\ncuda = '12.8'")
    stand_in.publish("simple", "torchvision", "0.26.0")
    stand_in.publish("whl/cu128", "torchvision", "0.26.0+cu128")
    path = "/simple/numpy-2.0-py3-none-any.whl"
    stand_in.files[f"{path}?token=SECRET"] = stand_in.files[path]
    url = stand_in.url.replace("//", "//me:SECRET@") + f"{path}?token=SECRET"
    env = env_with()
    ops = wheel(tmp_path, "ops", "1", "torchvision", f"numpy @ {url}")
    install_wheel(ops, find_target(target.prefix, env), env)
    assert "torchvision==0.26.0+cu128" in uv.installed_packages([target.site_dir])
    origin = (target.site_dir / "numpy-2.0.dist-info/direct_url.json").read_text()
    assert path in origin and "SECRET" not in origin


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_swap_that_ends_at_any_move_is_undone(tmp_path, monkeypatch, is_killed, refused):
    site, real_move = tmp_path / "site", shutil.move
    old = [site / name for name in ("a/x.py", "b", "c/deep/y.py", "a-1.dist-info/RECORD")]
    places = [site / name for name in ("a/x.py", "b/z.py", "c", "../bin/a", "a-2.dist-info/RECORD")]
    places = [place.resolve() for place in places]
    for path in old:
        write_atomically(path, "old")
    before = contents(tmp_path)

    def swap_until(limit):
        moves = itertools.count()

        def move(*arguments):
            if next(moves) == limit:
                if is_killed:
                    os._exit(0)
                raise OSError(errno.ENOSPC, "No space left on device")
            real_move(*arguments)

        with monkeypatch.context() as patch, stage_in(site) as stage:
            patch.setattr(shutil, "move", move)
            new = {place: stage / f"new{number}" for number, place in enumerate(places)}
            for file in new.values():
                file.write_text("new")
            swap(stage, old, new)

    for limit in range(len(old) + len(places)):
        if not is_killed:
            with refused(ProvisionError, "disk-full", "No space left"):
                swap_until(limit)
        elif child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
            undo_unfinished(site)
        else:
            try:
                swap_until(limit)
            finally:
                os._exit(1)
        assert contents(tmp_path) == before
    swap_until(None)
    assert {path for path, text in contents(tmp_path).items() if text} == set(places)


def test_a_venv_in_the_working_folder_wins_over_condas_base_alone(
    target, env, tmp_path, monkeypatch
):
    write_atomically(tmp_path / "project/sub/file", "")
    (tmp_path / "project/.venv").symlink_to(target.prefix)
    monkeypatch.chdir(tmp_path / "project/sub")
    in_conda = {**env.variables, "VIRTUAL_ENV": "", "CONDA_PREFIX": str(tmp_path / "conda")}
    found = find_target(None, Environment(in_conda | {"CONDA_DEFAULT_ENV": "base"}))
    assert found.prefix == tmp_path / "project/.venv"
    with pytest.raises(InputError, match="conda is neither"):
        find_target(None, Environment(in_conda | {"CONDA_DEFAULT_ENV": "train"}))
