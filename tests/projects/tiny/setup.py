from kernelwright import CUDAExtension, setup

setup(
    name="tiny-ops",
    version="1.0",
    python_requires=">=3.10",
    packages=["tiny_ops"],
    ext_modules=[CUDAExtension("tiny_ops._C", ["csrc/*.cu", "csrc/*.cpp"], stable_abi="2.10")],
)
