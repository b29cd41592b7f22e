from kernelwright import CUDAExtension, setup

setup(
    ext_modules=[
        CUDAExtension("kernelwright_ops._C", ["csrc/*.cu", "csrc/*.cpp"], stable_abi="2.10"),
    ],
)
