"""The reference kernels, declared once for the extension, the kernel-cache wheel and first use."""

from kernelwright.jit import Kernels

kernels = Kernels("kernelwright_ops", __file__)

_CPU = ["csrc/cpu/*.cpp"]
_CUDA = ["csrc/*.cu", "csrc/*.cpp"]
_OPTIONS = {
    "stable_abi": "2.10",
    "namespace": "kernelwright_ops",
    "extension": "kernelwright_ops._C",
}

# Both define the CPU's ops, so a process loads only one of them.
ops = kernels.add("ops", [*_CPU, *_CUDA], **_OPTIONS)
cpu_ops = kernels.add("cpu_ops", _CPU, **_OPTIONS)
