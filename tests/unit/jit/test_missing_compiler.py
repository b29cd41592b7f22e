from kernelwright.builder.compilers import kernel_compilers
from kernelwright.environment import Environment
from kernelwright.errors import ToolchainError
from kernelwright.toolchain.host import find_host_compiler


def test_a_kernel_offers_its_own_way_to_download_a_compiler(tmp_path, refused):
    env = Environment({"PATH": str(tmp_path), "KERNELWRIGHT_HOME": str(tmp_path)})
    with refused(ToolchainError, "no-compiler", "CXX", "`kernelwright build`"):
        find_host_compiler(env)
    with refused(ToolchainError, "no-compiler", "CXX", "KERNELWRIGHT_PROVISION=1") as raised:
        kernel_compilers(env, with_cuda=False, needs_torch=False)
    assert "kernelwright build" not in raised.value.advice
