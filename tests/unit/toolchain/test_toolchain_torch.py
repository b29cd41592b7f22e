import pytest

from kernelwright.errors import ToolchainError
from kernelwright.files import write_atomically
from kernelwright.toolchain.torch import find_torch
from kernelwright.versions import Release


def test_torch_is_read_without_running_it(tmp_path):
    text = "raise SystemExit\n__version__ = '2.6.0+cu124'\ncuda: str = '12.4'\nhip = None\n"
    write_atomically(tmp_path / "torch/version.py", text)
    torch = find_torch([tmp_path / "missing", tmp_path])
    assert (torch.release, torch.cuda, torch.hip) == (Release(2, 6), Release(12, 4), None)
    assert torch.cxx11_abi
    config = tmp_path / "torch/share/cmake/Torch/TorchConfig.cmake"
    write_atomically(config, 'set(TORCH_CXX_FLAGS "-D_GLIBCXX_USE_CXX11_ABI=0")')
    assert not find_torch([tmp_path]).cxx11_abi


def test_a_folder_named_torch_is_not_torch(tmp_path):
    (tmp_path / "torch").mkdir()
    assert find_torch([tmp_path]) is None


@pytest.mark.parametrize("text", ["", "def (", "\0", "__version__ = 2", "__version__ = 'x'"])
def test_a_damaged_torch_is_explained(tmp_path, text, refused):
    write_atomically(tmp_path / "torch/version.py", text)
    with refused(ToolchainError, "broken-torch", "version.py"):
        find_torch([tmp_path])
