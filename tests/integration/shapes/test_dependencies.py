"""The ready-made dependencies, with NVIDIA's real CUTLASS wheel."""

import sys

import pytest

from kernelwright import process


@pytest.fixture(scope="module")
def with_cutlass(machine, tmp_path_factory):
    """A PYTHONPATH that holds NVIDIA's wheel."""
    folder = tmp_path_factory.mktemp("cutlass")
    install = ["pip", "install", "--no-deps", "--target", folder, "nvidia-cutlass==4.2.0.0"]
    process.capture([sys.executable, "-m", "uv", *install], env=machine.variables)
    return f"{machine.variables['PYTHONPATH']}:{folder}"


def test_cutlass_is_found_in_nvidias_wheel(machine, project, declaring, with_cutlass):
    source = """
        #include <cutlass/version.h>
        #include <cutlass/util/exceptions.h>
        #include <gemm_kernel_utils.h>
        extern "C" int major() { return CUTLASS_MAJOR * KERNELWRIGHT_HAS_CUTLASS_FMHA; }
        """
    extension = "SharedLibrary('libtiny', 'k.cu', dependencies=[CUTLASS_UTIL, CUTLASS_FMHA])"
    root = project(files=declaring(extension, k_cu=source))
    error = machine.build(root, fails=True)
    assert "Error code: missing-dependency" in error and "nvidia-cutlass" in error
    log = machine.build(root, PYTHONPATH=with_cutlass)
    assert "Using cutlass from site-packages/cutlass_library/source." in log
    assert machine.call(root / "libtiny.so", "major") == 4


def test_a_checkout_of_torch_lends_only_its_attention_headers(
    machine, project, declaring, with_cutlass
):
    source = """
        #include <ATen/native/transformers/cuda/mem_eff_attention/kernel_forward.h>
        #if __has_include(<ATen/Neighbour.h>)
        #error "the checkout would shadow the installed torch"
        #endif
        extern "C" int origin() { return FROM_CHECKOUT; }
        """
    checkout = {
        "pytorch/aten/src/ATen/Neighbour.h": "",
        "pytorch/aten/src/ATen/native/transformers/cuda/mem_eff_attention/kernel_forward.h": (
            "#define FROM_CHECKOUT 6"
        ),
    }
    extension = "SharedLibrary('libtiny', 'k.cpp', cuda=True, dependencies=[MEM_EFF_ATTENTION])"
    root = project(files=declaring(extension, k_cpp=source) | checkout)
    machine.build(root, PYTHONPATH=with_cutlass, KERNELWRIGHT_MEM_EFF_ATTENTION_PATH="pytorch")
    assert machine.call(root / "libtiny.so", "origin") == 6


@pytest.mark.slow
def test_torchs_installed_attention_headers_compile(machine, project, declaring, with_cutlass):
    source = """
        #include <tuple>  // torch's header uses it without saying so
        #include <ATen/native/transformers/cuda/mem_eff_attention/kernel_forward.h>
        using Attention = PyTorchMemEffAttention::AttentionKernel<
            cutlass::half_t, cutlass::arch::Sm80, true, 64, 64, 64>;
        __global__ void attend(Attention::Params params) {
          if (params.advance_to_block()) Attention::attention_kernel(params);
        }
        """
    extension = "CUDAExtension('_tiny', 'k.cu', dependencies=[MEM_EFF_ATTENTION])"
    root = project(files=declaring(extension, k_cu=source))
    machine.build(root, PYTHONPATH=with_cutlass)
    (library,) = root.glob("_tiny*.so")
    assert list(machine.archs_of_kernels(library).values()) == ["9.0"]
