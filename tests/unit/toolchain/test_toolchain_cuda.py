import platform
from pathlib import Path

import pytest

from kernelwright.environment import Environment
from kernelwright.errors import InputError, ToolchainError
from kernelwright.files import link, write_atomically
from kernelwright.toolchain.toolkit import Toolkit, choose_toolkit, find_toolkits
from kernelwright.toolchain.torch import TorchInstall
from kernelwright.toolchain.view import toolkit_view
from kernelwright.versions import Release

TARGET = "targets/" + {"aarch64": "sbsa-linux"}.get(platform.machine(), "x86_64-linux")


@pytest.fixture(autouse=True)
def no_system_toolkits(monkeypatch, tmp_path):
    monkeypatch.setattr("kernelwright.toolchain.toolkit.SYSTEM_FOLDERS", (tmp_path / "local",))


def touch(root, *names):
    for name in names:
        write_atomically(root / name, str(root), executable=True)


def fake_toolkit(root, version="13.0.88", files=("include/cuda.h", "lib64/libcudart.so")):
    touch(root, "bin/nvcc.profile", *files)
    answer = f"echo 'release, V{version}'; echo '#$ _HERE_={root}/bin'" if version else "exit 1"
    write_atomically(root / "bin/nvcc", f"#!/bin/sh\n{answer}\n", executable=True)
    return root


def find(site_dirs=(), **variables):
    return find_toolkits(Environment({k: str(v) for k, v in variables.items()}), site_dirs)


def toolkit(version, origin="PATH"):
    return Toolkit(Path(f"/cuda-{version}"), Path("/nvcc"), version, (), (), (), origin)


def torch_for(cuda):
    return TorchInstall(Path("/site/torch"), "2.11.0", Release.of(cuda), None, True)


def test_every_place_is_searched_and_each_toolkit_listed_once(tmp_path):
    for name in ("home", "path", "conda", "site/nvidia/cu13", "local/cuda-12.8"):
        fake_toolkit(tmp_path / name)
    link(tmp_path / "local/cuda", "cuda-12.8")
    found = find(
        [tmp_path / "site"],
        CUDA_HOME=tmp_path / "home",
        PATH=f"{tmp_path}/home/bin:{tmp_path}/path/bin",
        CONDA_PREFIX=tmp_path / "conda",
    )
    origins = ["CUDA_HOME", "PATH", "CONDA_PREFIX", "pip", str(tmp_path / "local")]
    assert [each.origin for each in found] == origins


@pytest.mark.parametrize("kind", ["link", "wrapper"])
def test_the_real_root_is_found_behind_nvcc_on_path(tmp_path, kind):
    real = fake_toolkit(tmp_path / "real") / "bin/nvcc"
    if kind == "link":
        link(tmp_path / "bin/nvcc", real)
    else:
        write_atomically(tmp_path / "bin/nvcc", f'#!/bin/sh\nexec {real} "$@"', executable=True)
    (found,) = find(PATH=tmp_path / "bin")
    assert (found.root, found.nvcc) == (tmp_path / "real", real)


@pytest.mark.parametrize("variable", ["CUDA_HOME", "CUDA_PATH"])
def test_a_wrong_explicit_home_is_an_error_and_not_a_fallback(tmp_path, variable, refused):
    fake_toolkit(tmp_path / "good")
    with refused(InputError, "bad-cuda-home", f"{variable}={tmp_path}", "nvcc"):
        find(PATH=tmp_path / "good/bin", **{variable: tmp_path})


def test_a_toolkit_whose_nvcc_does_not_run_is_refused(tmp_path):
    with pytest.raises(InputError) as caught:
        find(CUDA_HOME=fake_toolkit(tmp_path, None))
    assert caught.value.code == "bad-cuda-home"


def test_conda_layout_leaves_out_the_environments_other_files(tmp_path):
    names = ["include/cccl/cub/cub.cuh", "lib/stubs/libcuda.so"]
    fake_toolkit(tmp_path, files=["include/zlib.h", *(f"{TARGET}/{name}" for name in names)])
    (found,) = find(CONDA_PREFIX=tmp_path)
    target = tmp_path / TARGET
    assert found.include_dirs == (target / "include", target / "include/cccl")
    assert found.library_dirs == (target / "lib",)
    assert found.stub_dirs == (target / "lib/stubs",)


def test_the_toolkit_that_matches_torch_wins():
    toolkits = [toolkit("13.0.88"), toolkit("12.9.1"), toolkit("12.8.93")]
    choice = choose_toolkit(toolkits, torch_for("12.8"))
    assert (choice.toolkit, choice.warnings) == (toolkits[2], ())
    assert choose_toolkit(toolkits, None).toolkit == toolkits[0]
    assert choose_toolkit(toolkits, torch_for("12.8"), Release(12, 9)).toolkit == toolkits[1]


def test_a_minor_difference_warns_and_cuda_home_is_kept():
    toolkits = [toolkit("12.6.3", "CUDA_HOME"), toolkit("12.8.93")]
    choice = choose_toolkit(toolkits, torch_for("12.8"))
    assert choice.toolkit == toolkits[0]
    assert "12.6.3" in choice.warnings[0] and "12.8" in choice.warnings[0]


@pytest.mark.parametrize("origin", ["PATH", "CUDA_HOME"])
def test_a_major_mismatch_names_both_versions_and_their_origins(origin):
    with pytest.raises(ToolchainError) as caught:
        choose_toolkit([toolkit("13.0.88", origin)], torch_for("12.8"))
    assert caught.value.code == "toolkit-mismatch"
    assert all(part in str(caught.value) for part in ("13.0.88", origin, "12.8", "/site/torch"))


def test_a_missing_toolkit_is_an_error(refused):
    with refused(ToolchainError, "no-toolkit"):
        choose_toolkit([], None)
    with refused(ToolchainError, "toolkit-mismatch", "12.4", "13.0.88"):
        choose_toolkit([toolkit("13.0.88")], None, Release(12, 4))


def test_a_view_is_an_ordinary_toolkit_whose_own_files_win(tmp_path):
    own = ["include/cuda.h", "include/cccl/cub/cub.cuh", "lib/libcudart.so.13", "bin/ptxas"]
    root = fake_toolkit(tmp_path / "pip", files=[*own, "bin/python", "lib/libstdc++.so"])
    wheel = tmp_path / "site/nvidia/cu13"
    touch(wheel, "include/cuda.h", "include/cublas.h", "lib/libcublas.so.13", "lib/libcudart.so.13")
    view = toolkit_view(find(CUDA_HOME=root)[0], [tmp_path / "site"], tmp_path / "view")
    for name in ("include/cuda.h", "include/cub/cub.cuh", "lib64/libcudart.so", "bin/ptxas"):
        assert (view.root / name).read_text() == str(root)
    for name in ("include/cublas.h", "lib/libcublas.so"):
        assert (view.root / name).read_text() == str(wheel)
    assert [path.name for path in (view.root / "bin").iterdir()] == ["ptxas"]
    assert not (view.root / "lib64/libstdc++.so").exists()
    assert view.nvcc == root / "bin/nvcc"


def test_a_view_drops_stale_links_and_never_mixes_majors(tmp_path):
    (found,) = find(CUDA_HOME=fake_toolkit(tmp_path / "cuda"))
    touch(tmp_path / "new/nvidia/cu13", "include/cublas.h")
    touch(tmp_path / "old/nvidia", "cublas/include/cublas.h", "cuda_runtime/lib/libcudart.so.12")
    folder = tmp_path / "view"
    toolkit_view(found, [tmp_path / "new"], folder)
    touch(folder, "bin/nvcc")
    assert (folder / "include/cublas.h").exists()
    toolkit_view(found, [tmp_path / "old"], folder)
    assert not (folder / "include/cublas.h").exists()
    assert (folder / "bin/nvcc").exists()
